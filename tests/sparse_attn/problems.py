"""Random calls of the operator, and the one check of their results."""

from unittest import mock

import torch

from sparse_attn import sparse_attention
from sparse_attn.backends import philox, reference
from sparse_attn.backends.cpu import extension

DIFFERENTIABLE = ("q", "k", "v", "paths", "gate_bias", "attn_mask")


def make_problem(
    batch=2, heads=3, queries=7, keys=None, depth=8, value_depth=None, columns=2, dtype=torch.float32
):
    keys = queries if keys is None else keys
    sums = torch.float64 if dtype == torch.float64 else torch.float32
    spread = max(depth, 1) ** -0.25
    return {
        "q": (torch.randn(batch, heads, queries, depth) * spread).to(dtype),
        "k": (torch.randn(batch, heads, keys, depth) * spread).to(dtype),
        "v": torch.randn(batch, heads, keys, depth if value_depth is None else value_depth).to(dtype),
        "paths": torch.rand(batch, keys, columns).to(sums),
        "gate_bias": torch.randn(heads).to(sums),
    }


def differentiate(call, upstream=None):
    """Returns the results and gradients by name, and the upstream gradients that it used."""
    leaves = {
        name: call[name].detach().requires_grad_()
        for name in DIFFERENTIABLE
        if torch.is_tensor(call.get(name)) and (name != "attn_mask" or call[name].requires_grad)
    }
    result = sparse_attention(**{**call, **leaves})
    outputs = {name: part for name, part in result._asdict().items() if part is not None and name != "edges"}
    if upstream is None:
        upstream = {name: torch.randn(part.shape).to(part.dtype) for name, part in outputs.items()}
    gradients = torch.autograd.grad(
        [outputs[name] for name in upstream],
        list(leaves.values()),
        [grad.to(outputs[name].dtype) for name, grad in upstream.items()],
        materialize_grads=True,
    )
    found = {name: part.detach() for name, part in outputs.items()}
    return {
        **found,
        **{f"d{n}": g for n, g in zip(leaves, gradients, strict=True)},
        "edges": result.edges,
    }, upstream


def repeated(tensor, heads):
    return tensor.repeat_interleave(heads // tensor.shape[1], 1)


def in_float64(call):
    return {n: x.double() if torch.is_tensor(x) and x.is_floating_point() else x for n, x in call.items()}


def reference_given(edges, call, upstream):
    with mock.patch.object(reference, "_decide", return_value=edges):
        return differentiate({**call, "backend": "reference"}, upstream)[0]


def check_edges(edges, call):
    """An edge may differ from the float64 reference's only where its gate is within rounding of the draw."""
    exact = in_float64(call)
    differs = edges != sparse_attention(**{**exact, "backend": "reference"}).edges
    if not differs.any():
        return
    bias = torch.as_tensor(exact.get("gate_bias", 0.0)).reshape(-1, 1, 1)
    gate = exact.get("gate_scale", 1) * exact["q"] @ repeated(exact["k"], edges.shape[1]).mT + bias
    level = 0.5
    if call.get("gates", "sample") == "sample":
        level = philox.uniforms(torch.tensor(call["seed"]), 0, gate.shape, call.get("query_offset", 0))
    assert (gate.sigmoid() - level).abs()[differs].max() < 2e-6


def check(call, upstream=None, overflows=False):
    """Given the edges, the error is within twice that of PyTorch (gradients: three times), plus a floor."""
    call = {"seed": 7, **call, "return_edges": True}
    found, upstream = differentiate(call, upstream)
    assert overflows or not extension.run.overflows
    edges = found.pop("edges")
    check_edges(edges, call)
    exact, plain = (reference_given(edges, given, upstream) for given in (in_float64(call), call))
    if call["backend"] == "triton" and call["q"].element_size() == 2 and "dgate_bias" in plain:
        # The reference works in float32, and this result is never rounded to half. Tensor cores round the
        # weights that it is summed from, as PyTorch does when it really works in half precision.
        with mock.patch.object(reference, "_working_dtype", return_value=call["q"].dtype):
            plain["dgate_bias"] = reference_given(edges, call, upstream)["dgate_bias"]
    # A score's gradient is ⟨dout, m·v⟩ - ⟨dout, out⟩, which is 0 in a row with one edge. The bias's
    # gradient is one sum over every pair, whose rounding errors add up like a random walk.
    out_dot = max((upstream.get("out", 0) * exact["out"]).sum(-1).abs().flatten().tolist(), default=0)
    cancelling = {
        "dq": out_dot,
        "dk": out_dot,
        "dattn_mask": out_dot,
        "dgate_bias": edges[:, 0].numel() ** 0.5,
    }
    for name, value in found.items():
        assert (value.shape, value.dtype) == (plain[name].shape, plain[name].dtype), name
        if value.numel() == 0:
            continue
        # The floor is a few roundings of the largest value, or of the terms that cancel in it.
        terms = max(1, cancelling.get(name, 1))
        roundings = 1 if value.element_size() == 2 else 8 if value.dtype == torch.float32 else 64
        floor = roundings * torch.finfo(value.dtype).eps * max(exact[name].abs().max(), terms)
        limit = (3 if name.startswith("d") else 2) * (plain[name] - exact[name]).abs().max() + floor
        error = (value - exact[name]).abs().max()
        assert error <= limit, f"{name} is off by {error:.3g}, above {limit:.3g}"
    return {**found, "edges": edges}
