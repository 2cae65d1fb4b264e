"""How "auto" chooses on a GPU. Without one, the emulated kernels stand in."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from sparse_attn import available_backends, sparse_attention
from sparse_attn.backends import FUSED, gpu, self_check
from sparse_attn.ops import choice

from ..devices import DEVICE
from ..problems import make_problem


def problem(*sizes, **options):
    return {name: x.to(DEVICE) for name, x in make_problem(1, 1, *sizes, **options).items()}


@pytest.fixture
def launched(cuda_kernel, triton_kernel, monkeypatch):
    """The kernels that have run forward."""
    monkeypatch.setattr(choice, "_device_type", lambda _: "cuda")
    monkeypatch.setattr(choice, "_warned", set())
    monkeypatch.setattr(self_check, "_verdicts", {})
    kernels, forward = [], gpu.Passes.forward
    monkeypatch.setattr(
        gpu.Passes, "forward", lambda self, *a: kernels.append(self._kernel) or forward(self, *a)
    )
    return kernels


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("keys", "kernel"), [(16, "cuda"), (17, "triton")])
def test_the_length_decides_and_the_check_runs_once(launched, keys, kernel, dtype, recwarn):
    for _ in range(2):
        sparse_attention(**problem(3, keys, dtype=dtype))
    assert launched == [kernel] * 3
    assert not [warning for warning in recwarn if "sparse_attn" in str(warning.message)]
    assert kernel in available_backends()


@pytest.mark.parametrize(
    ("options", "backend", "reason"),
    [
        ({"dtype": torch.float64}, "cuda", "64 tokens"),
        ({"dtype": torch.float64}, "triton", "float64"),
        ({"depth": 257}, "triton", "depth"),
    ],
)
def test_what_neither_serves_goes_to_the_reference(launched, options, backend, reason):
    call = problem(3, 65, **options)
    with pytest.warns(RuntimeWarning, match=f"quadratic.*{reason}"):
        assert sparse_attention(**call).out.isfinite().all()
    assert not launched
    with pytest.raises(ValueError, match=reason):
        sparse_attention(**call, backend=backend)


@pytest.mark.parametrize(
    ("factor", "message"), [(1.1, "k_grad differs"), (torch.nan, "k_grad differs"), (None, "TypeError")]
)
def test_a_faulty_kernel_is_passed_over_with_one_warning(launched, monkeypatch, factor, message):
    backward = gpu.Passes.backward

    def faulty(self, *arguments):
        gradients = backward(self, *arguments)
        return gradients._replace(k_grad=gradients.k_grad * (factor if self._kernel == "cuda" else 1))

    monkeypatch.setattr(gpu.Passes, "backward", faulty)
    with pytest.warns(RuntimeWarning, match=f'not use backend="cuda".*{message}') as caught:
        [sparse_attention(**problem(3)) for _ in range(2)]
    assert sum("not use" in str(warning.message) for warning in caught) == 1
    assert launched == ["cuda", "triton", "triton", "triton"]


@pytest.mark.parametrize("paths", [True, False])
def test_one_edge_on_which_the_passes_disagree_is_caught(launched, monkeypatch, paths):
    backward = gpu.Passes.backward

    def faulty(self, x, options, saved, upstream):
        saved = saved._replace(edges=saved.edges.clone())
        saved.edges[0, 0, -1, -1] ^= 1  # In the last tile.
        return backward(self, x, options, saved, upstream)

    monkeypatch.setattr(gpu.Passes, "backward", faulty)
    call = problem(30, 150, dtype=torch.bfloat16)
    with pytest.warns(RuntimeWarning, match='not use backend="triton".*differs'):
        sparse_attention(**{**call, "paths": call["paths"] if paths else None})
    assert launched == ["triton"]


def test_products_that_lose_bits_are_caught(launched, monkeypatch):
    forward = gpu.Passes.forward
    monkeypatch.setattr(
        gpu.Passes, "forward", lambda self, x, o: forward(self, x._replace(q=x.q.bfloat16().float()), o)
    )
    with pytest.warns(RuntimeWarning, match="will not use"):
        sparse_attention(**problem(3))


KINDS = {
    "slabs": {"keys": 70, "is_causal": True},
    "everything": {"keys": 40, "window_size": (9, 9), "softcap": 2.0, "dropout_p": 0.1, "gate_bias": 0.5},
    "bare": {"keys": 20, "gates": "open", "normalize": "all", "penalty": False, "paths": None},
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_a_sound_kernel_passes_the_check_of_each_kind(launched, monkeypatch, kind, dtype, recwarn):
    monkeypatch.setattr(gpu, "KEYS_PER_SLAB", 64)
    options = dict(KINDS[kind])
    call = problem(9, keys := options.pop("keys"), dtype=dtype) | options
    if kind == "everything":
        call["q"], call["enable_gqa"] = call["q"].repeat(1, 2, 1, 1), True
        call["attn_mask"] = torch.randn(keys, dtype=dtype, device=DEVICE, requires_grad=True)
        call["query_mask"] = torch.ones(1, 9, dtype=torch.bool, device=DEVICE)
    sparse_attention(**call)
    with torch.no_grad():
        sparse_attention(**call)
    assert launched == ["triton"] * 4
    assert not [warning for warning in recwarn if "sparse_attn" in str(warning.message)]


def test_without_triton_the_cuda_kernel_takes_what_it_can(launched, monkeypatch):
    monkeypatch.setitem(FUSED, "triton", FUSED["triton"]._replace(problem=lambda: "it is not installed"))
    sparse_attention(**problem(64))
    with pytest.warns(RuntimeWarning, match="a window.*not installed") as caught:
        [sparse_attention(**problem(9), window_size=(1, 1)) for _ in range(2)]
    assert (launched, len(caught)) == (["cuda", "cuda"], 1)


def test_the_check_leaves_no_trace_in_the_callers_state(launched):
    x, state = problem(3)["q"].requires_grad_(), torch.get_rng_state()
    with torch.autocast(DEVICE.type, torch.bfloat16):
        out = checkpoint(lambda x: sparse_attention(x, x, x, seed=0).out, x, use_reentrant=False)
    assert torch.autograd.grad(out.sum(), x)[0].any()
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(("tokens", "kernel"), [(5, "cuda"), (65, "triton")])
def test_a_first_use_under_torch_compile(launched, tokens, kernel):
    def attend(x):
        return sparse_attention(x[:, :, :3], x, x, seed=0).out.sum()

    torch.compiler.reset()
    x = problem(tokens)["q"].requires_grad_()
    found, expected = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=True)(x), attend(x)
    assert launched == [kernel] * 3
    torch.testing.assert_close(*(torch.autograd.grad(loss, x) for loss in (found, expected)))


def test_tf32_only_when_torch_allows_it(launched):
    sparse_attention(**problem(3), backend="triton")
    torch.set_float32_matmul_precision("high")
    try:
        sparse_attention(**problem(3), backend="triton")
    finally:
        torch.set_float32_matmul_precision("highest")
    assert launched == ["triton", "triton-tf32"]
