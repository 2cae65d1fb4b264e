import pytest
import torch

import sparse_attn
from sparse_attn import sparse_attention
from sparse_attn._call import Operands, Options
from sparse_attn.backends.cpu import extension
from sparse_attn.ops import autograd, choice

from ..devices import DEVICE, move
from ..problems import make_problem

BAD = {
    "q": [
        None,
        [1.0],
        torch.zeros(3, 7, 8),
        torch.zeros(2, 3, 7, 8).int(),
        torch.zeros(2, 3, 7, 8).to_sparse(),
    ],
    "k": [
        torch.zeros(2, 1, 7, 8),
        torch.zeros(2, 3, 7, 9),
        torch.zeros(1, 3, 7, 8),
        torch.zeros(2, 3, 7, 8).double(),
    ],
    "v": [torch.zeros(2, 3, 6, 8), torch.zeros(2, 3, 7, 8, device="meta")],
    "paths": [torch.ones(2, 7), torch.ones(2, 6, 1), torch.ones(2, 7, 1).half()],
    "attn_mask": [torch.ones(7, 6), torch.ones(1, 2, 3, 7, 7), torch.ones(7, 7).long(), True],
    "query_mask": [torch.ones(2, 7), torch.ones(7).bool()],
    "is_causal": ["no", None, 0],
    "query_offset": [-1, 1.5, 0.0, False, 2**40],
    "window_size": [3, (1, 2, 3), (-2, 0), (1.0, 2), (2**40, 0), None],
    "enable_gqa": [1, None],
    "softcap": [-1.0, float("nan"), float("inf"), 1e-40, None],
    "dropout_p": [-0.1, 1.1, float("nan"), "0.1"],
    "scale": [float("inf"), float("nan"), torch.ones(())],
    "gate_scale": [None, float("nan")],
    "gate_bias": [
        torch.zeros(2),
        torch.zeros(3, 1),
        torch.zeros(3).long(),
        float("nan"),
        torch.tensor(torch.nan),
    ],
    "gates": ["closed", None, ["open"]],
    "normalize": ["none"],
    "seed": [1.5, 2**64, torch.zeros(2).long(), torch.zeros(())],
    "backend": ["gpu"],
}


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize(("name", "value"), [(name, value) for name in BAD for value in BAD[name]])
def test_the_error_names_the_argument(backend, name, value):
    sparse_attention(**make_problem(), backend=backend)  # What was checked before must not excuse this call.
    with pytest.raises((TypeError, ValueError), match=f"^{name} "):
        sparse_attention(**{**make_problem(), "backend": backend, name: value})


def test_freed_storage_is_not_read():
    call = make_problem()
    call["k"].untyped_storage().resize_(8)
    with pytest.raises(ValueError, match="k has had its storage freed"):
        sparse_attention(**call, backend="cpu")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("k", torch.zeros(2, 3, 7, 4)),
        ("paths", torch.zeros(2, 3, 2)),
        ("gate_bias", torch.zeros(2)),
        ("query_mask", torch.ones(2, 7)),
        ("attn_mask", torch.ones(7, 7)),
    ],
)
def test_the_registered_operator_checks_its_own_input(kernel, name, value):
    x = Operands(*make_problem().values(), None, None, None)._replace(**{name: value})
    x = Operands._make(move(x, torch.device("cpu") if kernel == "cpu" else DEVICE))
    with pytest.raises(ValueError, match=f"{name} has (the wrong|too few)"):
        autograd.forward(
            *x, *autograd.to_arguments(kernel, x._replace(gate_bias=0.0), Options(gates="open"))[len(x) :]
        )


def test_a_named_back_end_says_why_it_cannot_serve():
    with pytest.raises(ValueError, match="q is on meta"):
        sparse_attention(**{name: x.to("meta") for name, x in make_problem().items()}, backend="cpu")


def test_the_extension_is_built():
    assert "cpu" in sparse_attn.available_backends(), extension.PROBLEM


def test_without_the_extension_auto_warns_once_and_cpu_raises(monkeypatch, recwarn):
    call = {**make_problem(), "seed": 0}
    expected = sparse_attention(**call, backend="reference")
    monkeypatch.setattr(extension, "PROBLEM", "it is damaged")
    monkeypatch.setattr(choice, "_warned", set())
    for _ in range(2):
        torch.testing.assert_close(sparse_attention(**call), expected)
    assert ["it is damaged" in str(warning.message) for warning in recwarn] == [True]
    assert "cpu" not in sparse_attn.available_backends()
    with pytest.raises(RuntimeError, match="it is damaged"):
        sparse_attention(**call, backend="cpu")
