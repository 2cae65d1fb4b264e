"""Holds a GPU kernel against the reference before "auto" first relies on it.

Triton compiles other code for each combination of options, so each kind of call gets a check of its own.
"""

import threading
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparse_attn._call import Operands, Options
from sparse_attn.backends import gpu, reference, results
from sparse_attn.backends.modes import constant_when_compiled

# Of a result's largest value. They are there to catch a broken kernel, and so are well above its rounding.
_COARSE, _FINE = 0.03, 1e-3
_MOST_FLIPPED = 2e-3  # The share of the edges that may lie within rounding of their draw.
_TILE_SIZES = (16, 32, 64, 128)
_SEVERAL_TILES = 256

_verdicts: dict[tuple[Any, ...], bool] = {}


class Kind(NamedTuple):
    """What decides which code a call runs."""

    kernel: str
    device: torch.device
    dtype: torch.dtype
    gates: str
    normalize: str
    queries: int
    keys: int
    depth: int
    value_depth: int
    columns: int
    mask: torch.dtype | None
    masks_queries: bool
    grouped: bool
    causal: bool
    windowed: bool
    capped: bool
    drops_out: bool
    straight_through: bool
    add_zero_attn: bool
    penalty: bool
    fixed_bias: bool
    trains: bool
    trains_mask: bool


def passes_self_check(kernel: str, x: Operands, options: Options) -> bool:
    (_, heads, queries, depth), (_, key_heads, keys, value_depth) = x.q.shape, x.v.shape
    (least, most), dtype, multiple = options.band(), x.q.dtype, gpu.DEPTH_MULTIPLE
    # Under torch.compile the sizes may be symbols. Branching on them gives constants.
    return _passes(
        kernel,
        x.q.device,
        dtype,
        options.gates,
        options.normalize,
        _like(queries),
        gpu.KEYS_PER_SLAB + _SEVERAL_TILES if keys > gpu.KEYS_PER_SLAB else _like(keys),
        _rounded_up(depth, multiple),
        _rounded_up(value_depth, multiple),
        0 if x.paths is None else 1 if x.paths.shape[2] == 1 else 2,
        None if x.attn_mask is None else x.attn_mask.dtype,
        x.query_mask is not None,
        _settled(heads != key_heads),
        most is not None,
        least is not None,
        _settled(options.softcap > 0),
        _settled(options.dropout_p > 0),
        options.straight_through,
        options.add_zero_attn,
        options.penalty,
        not isinstance(x.gate_bias, Tensor),
        torch.is_grad_enabled(),
        x.trains_mask(),
    )


def _settled(condition: bool) -> bool:
    return True if condition else False  # noqa: SIM210


def _rounded_up(depth: int, multiple: int) -> int:
    rounded = multiple
    while rounded < depth and rounded < gpu.MOST_DEPTH:
        rounded += multiple
    return rounded


def _like(tokens: int) -> int:
    """A length that takes the same kind of tiles, and fills its last one if `tokens` does."""
    for size in _TILE_SIZES:
        if tokens <= size:
            return size if tokens == size else size - 3
    return _SEVERAL_TILES if tokens % _TILE_SIZES[-1] == 0 else _SEVERAL_TILES - 59


@constant_when_compiled
def _passes(*fields: Any) -> bool:
    key = (*fields, torch.are_deterministic_algorithms_enabled())
    if (verdict := _verdicts.get(key)) is not None:
        return verdict
    kind = Kind(*fields)
    if kind.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return True  # Reading a result would break the capture. The usual warm-up has checked it.
    # A new thread has none of the caller's modes: autocast, fake tensors, checkpointing's hooks.
    faults: list[str] = []
    thread = threading.Thread(target=_check, args=(kind, faults))
    thread.start()
    thread.join()
    _verdicts[key] = not faults
    if faults:
        message = (
            f'sparse_attn will not use backend="{kind.kernel.partition("-")[0]}" for calls like this one, in '
            f"{kind.dtype} on {kind.device}: {faults[0]}"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=7)
    return not faults


def _check(kind: Kind, faults: list[str]) -> None:
    try:
        faults += (f"its {name} differs from the reference" for name in _mismatches(kind))
    except Exception as error:  # A compiler or a driver may raise anything.
        faults.append(f"it raised {error!r}")


def _example(kind: Kind) -> tuple[Operands, Options, list[Tensor]]:
    """A call of that kind on the CPU, whose products are inexact, and its upstream gradients."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int, dtype: torch.dtype = kind.dtype, size: float = 1.0) -> Tensor:
        return (size * torch.randn(shape, generator=generator, dtype=torch.float32)).to(dtype)

    queries, keys, spread, sums = kind.queries, kind.keys, kind.depth**-0.25, torch.float32
    batch, heads, key_heads = 3 if keys <= 32 else 1, 2, 1 if kind.grouped else 2
    mask = None if kind.mask is None else draw(1, heads, queries, keys, dtype=sums)
    if mask is not None:
        mask = mask > -1 if kind.mask == torch.bool else mask.masked_fill(mask < -1, -torch.inf).to(kind.mask)
    x = Operands(
        draw(batch, heads, queries, kind.depth, size=spread),
        draw(batch, key_heads, keys, kind.depth, size=spread),
        draw(batch, key_heads, keys, kind.value_depth),
        draw(batch, keys, kind.columns, dtype=sums) if kind.columns else None,
        0.25 if kind.fixed_bias else draw(heads, dtype=sums, size=0.5),
        mask,
        draw(batch, queries) > -1 if kind.masks_queries else None,
        torch.tensor(1, device="cpu") if kind.gates == "sample" or kind.drops_out else None,
    )
    options = Options(
        **{name: getattr(kind, name) for name in Options._fields if name in Kind._fields},
        is_causal=kind.causal,
        query_offset=max(keys - queries, 0),
        dropout_p=0.1 * kind.drops_out,
        scale=0.5,
        return_edges=True,
        window_size=(2 * keys // 3 if kind.windowed else -1, -1),
        softcap=2.0 * kind.capped,
    )
    # Under these, each entry of v's gradient sums a few weights, and the paths' gradient counts edges.
    # So a single edge on which the two passes disagree shows.
    out_grad = torch.arange(queries)[:, None] % kind.value_depth == torch.arange(kind.value_depth)
    upstream = [
        out_grad.to(kind.dtype).repeat(batch, heads, 1, 1),
        torch.ones(batch, queries, kind.columns, dtype=sums),
        torch.full((batch,), 0.01 * queries * keys, dtype=sums),
    ]
    return x, options, upstream


def _mismatches(kind: Kind) -> Iterator[str]:
    x, options, upstream = _example(kind)
    found = _run_kernel(kind, x, options, upstream)
    edges = results.unpack_edges(found.pop("edges"), kind.keys)
    exact = x.to(torch.float64)
    drawn: Any = reference.attend(exact, options).edges
    if (edges != drawn).sum() > 1 + _MOST_FLIPPED * edges.numel():
        yield "edges"
    leaves = {
        name: leaf.requires_grad_()
        for name, leaf in zip(results.Gradients._fields, exact, strict=False)
        if name in found and isinstance(leaf, Tensor)
    }
    outputs = reference.attend(exact, options, edges)[:3]
    expected = dict(zip(results.ForwardResult._fields, outputs, strict=False))
    if leaves:
        total: Any = sum((y * g).sum() for y, g in zip(outputs, upstream, strict=True) if y is not None)
        expected |= zip(
            leaves, torch.autograd.grad(total, [*leaves.values()], materialize_grads=True), strict=True
        )
    tolerance = _FINE if kind.dtype == torch.float32 and kind.kernel != "triton-tf32" else _COARSE
    for name, value in found.items():
        wanted: Any = expected[name]
        size = (
            wanted.abs() + 1e-5
            if name == "v_grad"
            else wanted.abs().max().clamp(min=name == "gate_bias_grad")
        )
        if not ((value - wanted).abs() <= (0 if name == "paths_grad" else tolerance * size)).all():
            yield name


def _run_kernel(kind: Kind, x: Operands, options: Options, upstream: list[Tensor]) -> dict[str, Tensor]:
    """Without autograd, whose thread for this GPU may be the very one that waits for the check."""
    x = Operands._make(part.to(kind.device) if isinstance(part, Tensor) else part for part in x)
    passes = gpu.Passes(kind.kernel)
    result = passes.forward(x, options)
    found = {name: getattr(result, name) for name in ("out", "paths_out", "penalty", "edges")}
    if kind.trains:
        saved, keeps_edges = result.saved(), kind.keys <= gpu.KEYS_PER_SLAB and kind.gates != "open"
        given = (y if y is None else g.to(kind.device) for y, g in zip(result, upstream, strict=False))
        wanted = results.Upstream._make([*given, not kind.fixed_bias, kind.trains_mask])
        found |= passes.backward(
            x, options, saved if keeps_edges else saved._replace(edges=None), wanted
        )._asdict()
    return {name: part.cpu() for name, part in found.items() if part is not None}
