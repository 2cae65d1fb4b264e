"""The reference against the definition, written out one pair at a time."""

import itertools
import math

import pytest
import torch

from sparse_attn import sparse_attention
from sparse_attn.backends import philox

from ..problems import differentiate, make_problem


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


@pytest.mark.parametrize("add_zero_attn", [False, True])
@pytest.mark.parametrize("normalize", ["kept", "all"])
def test_values_and_surrogate_follow_the_definition(normalize, add_zero_attn):
    call = make_problem(2, 2, 5, 4, 3, dtype=torch.float64)
    mask = torch.randn(5, 4).double().masked_fill(torch.rand(5, 4) < 0.3, -1e4)
    call |= {"attn_mask": mask, "scale": 0.7, "gate_scale": 1.3, "dropout_p": 0.25, "seed": 3}
    call |= {
        "normalize": normalize,
        "add_zero_attn": add_zero_attn,
        "backend": "reference",
        "return_edges": True,
    }
    found, upstream = differentiate(call)
    q, k, v, paths, bias = (call[name] for name in ("q", "k", "v", "paths", "gate_bias"))
    u, dropout_u = (philox.uniforms(torch.tensor(3), stream, (2, 2, 5, 4), 0) for stream in (0, 2**31))

    expected = {
        name: torch.zeros_like(found[name]) for name in ("out", "paths", "logit_penalty", "dgate_bias")
    }
    for b, h, i in itertools.product(range(2), range(2), range(5)):
        keys = [j for j in range(4) if mask[i, j] > -9984]
        z = {j: float(q[b, h, i] @ k[b, h, j]) for j in keys}
        probability = {j: sigmoid(1.3 * z[j] + bias[h]) for j in keys}
        kept = [j for j in keys if u[b, h, i, j] < probability[j]]
        w = {j: math.exp(0.7 * z[j] + mask[i, j]) for j in keys}
        value = {j: v[b, h, j] * (dropout_u[b, h, i, j] >= 0.25) / 0.75 for j in keys}
        total = sum(w[j] for j in (kept if normalize == "kept" else keys)) + add_zero_attn
        out = sum((w[j] * value[j] / total for j in kept), torch.zeros(3))
        assert found["edges"][b, h, i].nonzero().flatten().tolist() == kept
        expected["out"][b, h, i] = out
        expected["paths"][b, i] += paths[b, kept].sum(0)
        expected["logit_penalty"][b] += sum(2 * math.cosh(1.3 * z[j]) for j in keys) / (
            2 * (mask > -9984).sum().item()
        )
        for j in keys:
            if normalize == "all":
                effect = w[j] / total * value[j]
            else:
                effect = w[j] / (total if j in kept else total + w[j]) * (value[j] - out)
            edge_grad = upstream["out"][b, h, i] @ effect + upstream["paths"][b, i] @ paths[b, j]
            expected["dgate_bias"][h] += probability[j] * (1 - probability[j]) * edge_grad
    torch.testing.assert_close({name: found[name] for name in expected}, expected)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("normalize", ["kept", "all"])
def test_true_derivative_matches_finite_differences(backend, normalize):
    def function(q, k, v, paths):
        options = {"seed": 1, "straight_through": False, "dropout_p": 0.2, "normalize": normalize}
        return sparse_attention(q, k, v, paths=paths, backend=backend, **options)[:3]

    inputs = [x.requires_grad_() for x in make_problem(1, 2, 4, 5, 3, dtype=torch.float64).values()]
    assert torch.autograd.gradcheck(function, inputs[:4])


@pytest.mark.parametrize("backend", ["reference", "auto"])
def test_jacobian_under_torch_func_is_zero_off_the_edges(backend):
    q, k, v, *_ = make_problem(1, 1, 6).values()
    options = {"gates": "threshold", "straight_through": False, "backend": backend}
    edges = sparse_attention(q, k, v, return_edges=True, **options).edges[0, 0]
    for jacobian in (torch.func.jacrev, torch.func.jacfwd):
        slopes = jacobian(lambda v: sparse_attention(q, k, v, **options).out[0, 0])(v)
        assert torch.equal(slopes[:, :, 0, 0].abs().sum((1, 3)) > 0, edges)


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [  # The known answers published with Random123, for Philox4x32-7.
        ([0] * 4, 0, [0x5F6FB709, 0x0D893F64, 0x4F121F81, 0x4F730A48]),
        ([2**32 - 1] * 4, -1, [0x5207DDC2, 0x45165E59, 0x4D8EE751, 0x8C52F662]),
        (
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            0x299F31D0A4093822,
            [0x4DFCCABA, 0x190A87F0, 0xC47362BA, 0xB6B5242A],
        ),
    ],
)
def test_generator_is_philox(counter, key, expected):
    assert [int(word) for word in philox.scramble(list(torch.tensor(counter)), torch.tensor(key))] == expected
