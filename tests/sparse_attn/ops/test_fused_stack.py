import copy
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from sparse_attn import SparseTransformer, _fusion
from sparse_attn.backends.cpu import extension
from sparse_attn.ops import stack as kernel


def make(width=12, heads=2, layers=2, hidden=20, **options):
    stack = SparseTransformer(width, heads, layers, hidden, **options)
    for parameter in stack.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return stack


def unfused(stack):
    stack = copy.deepcopy(stack)
    stack.blocks[0].register_forward_hook(lambda *_: None)
    return stack


def is_fused(stack, x):
    return "Fused" in type(stack(x).tokens.grad_fn).__name__


def results(stack, x, count=None, **arguments):
    """Every result, and the gradients of a loss that weighs each entry of them differently."""
    torch.manual_seed(1)
    x = x.detach().requires_grad_()
    context = None if count in (None, x.shape[1]) else x[:, count:]
    parts = [part for part in stack(x[:, :count], context, **arguments) if part is not None]
    loss = sum((part * torch.randn(part.shape)).sum() for part in parts)
    return [*parts, *torch.autograd.grad(loss, [x, *stack.parameters()])]


@pytest.mark.filterwarnings("ignore:In eval")
@pytest.mark.parametrize("instruction_set", extension.INSTRUCTION_SETS or ["missing"])
@pytest.mark.parametrize("seed", range(24))
def test_it_is_as_accurate_as_the_blocks(instruction_set, monkeypatch, seed):
    monkeypatch.setattr(extension, "instruction_set", instruction_set)
    monkeypatch.setattr(_fusion, "_MOST_WASTED", 2**40)
    pick, calls = random.Random(seed).choice, []
    monkeypatch.setattr(kernel, "reference", lambda *_: pytest.fail("the kernel gave up"))
    monkeypatch.setattr(kernel, "apply", lambda *call, apply=kernel.apply: calls.append(1) or apply(*call))
    # A LayerNorm of three features is so ill-conditioned that one rounding says nothing about another.
    batch, heads, depth = pick([5, 1, 16, 35]), pick([2, 1, 3]), pick([5, 16, 11])
    count, sources = pick([(4, 7), (1, 1), (1, 3), (5, 5), (11, 11), (29, 32)])
    options = {
        "gates": pick([None, "sample", "threshold", "open"]),
        "normalize": pick(["kept", "all"]),
        "add_zero_attn": pick([False, True]),
        "gate_scale": 0.3,
        "gate_bias": nn.Parameter(torch.randn(pick([(heads,), ()]))),
    }
    stack = make(heads * depth, heads, pick([2, 1, 3]), pick([37, 2, 64]), **options).train(
        pick([True, False])
    )
    shape = pick([(batch * heads, count, sources), (count, sources), (count, count)])
    arguments = {
        "attn_mask": pick([torch.randn(shape), torch.rand(shape) < 0.3, None]),
        "padding_mask": pick([torch.rand(batch, sources) < 0.2, None]),
        "matrix": pick([True, False]),
    }
    x = torch.randn(heads * depth, sources, batch).permute(2, 1, 0)
    x = pick([x.contiguous(), x])
    found = results(stack, x, count, **arguments), results(unfused(stack), x, count, **arguments)
    exact = results(stack.double(), x.double(), count, **arguments)
    assert len(calls) == 1
    for fused, plain, true in zip(*found, exact, strict=True):
        floor = 64 * torch.finfo(torch.float32).eps * max(1, true.abs().max())
        assert (fused - true).abs().max() <= 3 * (plain - true).abs().max() + floor


def test_the_same_bits_on_any_number_of_threads_and_in_any_batch(set_threads):
    stack, x, found = make(), torch.randn(300, 5, 12), []
    for threads in (1, 2, 5):
        set_threads(threads)
        found.append(results(stack, x, 3))
    torch.testing.assert_close(found[1:], [found[0]] * 2, rtol=0, atol=0)
    with torch.inference_mode():
        assert torch.equal(stack.eval()(x[7:20]).tokens, stack(x).tokens[7:20])


@pytest.mark.parametrize("fault", ["logits", "tokens", "nan"])
def test_overflow_and_nan_give_what_the_blocks_give(fault):
    stack, x = make(), torch.randn(3, 5, 12)
    if fault == "logits":
        stack.blocks[0].attention.in_proj_weight.data[:24] *= 1e20
    else:
        x[1, 2, 3] = 1e30 if fault == "tokens" else torch.nan
    torch.testing.assert_close(
        results(stack, x, 3), results(unfused(stack), x, 3), equal_nan=True, rtol=1e-4, atol=1e-5
    )


def test_vectorised_jacobians_and_second_derivatives():
    stack, x = make().eval(), torch.randn(2, 3, 12, requires_grad=True)
    jacobians = [
        torch.autograd.functional.jacobian(lambda x: stack(x).tokens, x, vectorize=vectorize)
        for vectorize in (True, False)
    ]
    torch.testing.assert_close(*jacobians, rtol=1e-4, atol=1e-5)
    (grad,) = torch.autograd.grad(stack(x).tokens.square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        grad.sum().backward()


def test_the_bias_may_be_annealed_and_the_result_changed_before_backward():
    stack, x, grads = make(), torch.randn(2, 3, 12, requires_grad=True), []
    for later in (0.0, 9.0):
        torch.manual_seed(1)
        stack.gate_bias = 0.0
        result = stack(x)
        stack.gate_bias = later
        grads.append(torch.autograd.grad(result.tokens.mul_(2).sum() + result.path_loss, x))
    torch.testing.assert_close(*grads, rtol=0, atol=0)


CHANGES = {
    "hook": lambda block: block.attention.out_proj.register_forward_hook(lambda *_: None),
    "backward hook": lambda block: block.feedforward.register_full_backward_pre_hook(lambda *_: None),
    "activation": lambda block: block.feedforward.__setitem__(2, nn.ReLU()),
    "approximation": lambda block: block.feedforward.__setitem__(2, nn.GELU("tanh")),
    "no bias": lambda block: block.feedforward.__setitem__(0, nn.LayerNorm(12, bias=False)),
    "parametrisation": lambda block: nn.utils.parametrizations.weight_norm(block.attention.out_proj),
    "dropout": lambda block: setattr(block.attention, "dropout", 0.1),
    "reference": lambda block: setattr(block.attention, "backend", "reference"),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_changed_block_is_called_as_it_is(change):
    stack, x = make(), torch.randn(2, 3, 12)
    assert is_fused(stack, x)
    change(stack.blocks[1])
    assert not is_fused(stack, x)


def test_global_hooks_see_the_parts():
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(type(module))):
        make()(torch.randn(2, 3, 12))
    assert seen.count(nn.GELU) == 2


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("gates", "some"),
        ("normalize", "none"),
        ("gate_scale", torch.nan),
        ("gate_bias", torch.tensor(torch.nan)),
    ],
)
@pytest.mark.parametrize("gates", ["sample", "open"])
def test_bad_settings_are_refused_by_name(name, value, gates):
    stack = make(gates=gates)
    setattr(stack.blocks[1].attention, name, value)
    with pytest.raises(ValueError, match=f"^{name} "):
        stack(torch.randn(2, 3, 12))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_accumulation_and_frozen_or_shared_blocks(reentrant):
    stack, x, found = make(layers=3), torch.randn(4, 3, 12, requires_grad=True), []
    stack.blocks[2] = stack.blocks[1]
    stack.blocks[0].feedforward.requires_grad_(False)
    assert is_fused(stack, x)
    for model in (stack, unfused(stack)):
        torch.manual_seed(1)
        for step in range(3):
            if step == 1:
                model.zero_grad(set_to_none=False)
            parts = checkpoint(lambda x, model=model: model(x)[:3], x, use_reentrant=reentrant)
            sum(part.square().mean().log() for part in parts).backward()
        found.append([parameter.grad for parameter in model.parameters()])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)
