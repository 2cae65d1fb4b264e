"""A recorded training step gives the same losses and gradients however PyTorch runs it."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from sparse_attn import LossConstraint, record_paths, set_gate_bias

from ..models import WIDTH, Wired, encoder, padding, translator


def step(model, inputs, call=None, backward_inside=False, **arguments):
    torch.manual_seed(1)
    model.zero_grad()
    with record_paths(model) as record:
        loss = (
            (model if call is None else call)(*inputs, **arguments)[..., 0].sum()
            + record.log_path_loss
            + record.logit_loss
        )
        if backward_inside:
            loss.backward()
    if not backward_inside:
        loss.backward()
    return [record.path_loss, record.logit_loss, *(parameter.grad for parameter in model.parameters())]


@pytest.mark.parametrize("backward_inside", [False, True])
@pytest.mark.parametrize("scope", ["layers", "model"])
def test_checkpointing(scope, backward_inside):
    model, inputs, masks = translator(), torch.randn(2, 2, 5, WIDTH), {"tgt_key_padding_mask": padding(5, 3)}
    expected, call = step(model, inputs, **masks), None
    if scope == "model":
        call = functools.partial(checkpoint, model, use_reentrant=False)
    else:
        for layer in (*model.encoder.layers, *model.decoder.layers):
            layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
    torch.testing.assert_close(step(model, inputs, call, backward_inside, **masks), expected)


@pytest.mark.slow
def test_checkpointing_within_compiled_code():
    again = functools.partial(checkpoint, use_reentrant=False)
    model, x = Wired(lambda f, x: again(f, 1, again(f, 0, x))), torch.randn(2, 5, WIDTH)
    del model.layers[2]
    torch.testing.assert_close(step(model, [x], torch.compile(model, backend="aot_eager")), step(model, [x]))


def test_reentrant_checkpointing_is_refused():
    model, x = encoder(), torch.randn(2, 5, WIDTH, requires_grad=True)
    with record_paths(model), pytest.raises(RuntimeError, match="use_reentrant=False"):
        checkpoint(model, x, use_reentrant=True)


def test_autocast_keeps_the_counts_exact():
    model = encoder(gates="open")
    with torch.autocast("cpu", torch.bfloat16):
        paths, penalty, *grads = step(model, [torch.randn(2, 9, WIDTH)])
    assert paths == 9 * 19**3
    assert paths.dtype == penalty.dtype == torch.float32
    assert all(grad.isfinite().all() for grad in grads)


@pytest.mark.slow
@pytest.mark.parametrize("recorded", ["the compiled model", "the original"])
def test_compiled_without_recompiling(recorded):
    torch.compiler.reset()
    model, inputs, masks = translator(), torch.randn(2, 2, 5, WIDTH), {"tgt_key_padding_mask": padding(5, 3)}
    del model.encoder.layers[1], model.decoder.layers[1]
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    for bias in (2.0, 1.0, -0.5):
        set_gate_bias(model, bias)
        found = step(model if recorded == "the original" else compiled, inputs, compiled, **masks)
        torch.testing.assert_close(found, step(model, inputs, **masks))
    assert counter.frame_count == 1


@pytest.mark.slow
def test_compiled_code_notices_a_block_begin_and_end():
    torch.compiler.reset()
    model, x = encoder(1, gates="open"), torch.randn(2, 5, WIDTH)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    out = compiled(x)
    with record_paths(model) as record:
        for _ in range(12):  # More than the compiler's limit on recompilations.
            compiled(x)
    assert torch.equal(compiled(x), out)
    assert record.path_loss == 5 * 11


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.13", reason="its compiler cannot follow a change of `forward`")
def test_a_block_within_compiled_code():
    def count(x):
        with record_paths(model) as record:
            model(x)
        return record.path_loss

    model = encoder(1, gates="open")
    assert torch.compile(count, fullgraph=True, backend="eager")(torch.randn(2, 5, WIDTH)) == 5 * 11


def train(model, x):
    constraint, optimizer = LossConstraint(0.5), torch.optim.SGD(model.parameters(), 1e-4)
    for _ in range(3):
        optimizer.zero_grad()
        with record_paths(model) as record:
            error = model(x)[..., 0].square().mean()
        loss = constraint(record.log_path_loss, error + record.logit_loss)
        loss.backward()
        optimizer.step()
    return [value.detach() for value in (loss, record.path_loss, constraint.multiplier, *model.parameters())]


def problem():
    torch.manual_seed(0)
    return encoder(2, gates="threshold").double(), torch.randn(4, 5, WIDTH, dtype=torch.float64)


def train_a_rank(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    model, x = problem()
    torch.save(train(DistributedDataParallel(model), x.chunk(2)[rank]), folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.slow
def test_two_ranks_equal_one_process(tmp_path, monkeypatch, root):
    monkeypatch.syspath_prepend(root)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(train_a_rank, (tmp_path,), nprocs=2)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, train(*problem()))
