import contextlib
import copy
import gc
import inspect
import math
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.nn.utils import parametrize

from sparse_attn import SparseTransformer, record_paths

from ..models import WIDTH, Wired, count, decoder, edges_of, encoder, padding, translator

modes = pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])


def tokens(*lengths):
    return [torch.randn(2, length, WIDTH) for length in lengths]


def check(model, inputs, wiring, lengths, mode=torch.enable_grad, real=1, **arguments):
    for matrix in (True, False):
        expected = count(edges_of(model, *inputs, **arguments), wiring, *lengths)
        with mode(), record_paths(model, matrix) as record:
            model(*inputs, **arguments)
        assert torch.equal(record.path_matrix, expected) if matrix else record.path_matrix is None
        assert record.path_loss == (expected * real).sum((1, 2)).mean()
        torch.testing.assert_close(record.log_path_loss, (expected * real).sum((1, 2)).log().mean())


@given(st.integers(1, 4), st.integers(1, 40), st.booleans(), st.booleans())
def test_stacks(layers, length, batch_first, training):
    x = torch.randn(2, length, WIDTH).transpose(0, 1 - batch_first)
    check(encoder(layers, batch_first, bias=-1).train(training), [x], "e" * layers, (length, 0))


@modes
@pytest.mark.parametrize("lengths", [(6, 4), (5, 5)])
@pytest.mark.parametrize(
    ("build", "wiring", "target_first"),
    [
        (translator, "eedcdc", False),
        (decoder, "dcdc", True),
        (lambda: Wired(lambda f, x, y: f(2, keys=f(0, f(0, x)), x=f(1, y))), "eedc", False),
        (lambda: Wired(lambda f, x, y: f(0, f(1, f(0, y, x)), x)), "cdc", False),
    ],
    ids=["transformer", "decoder", "by hand", "perceiver"],
)
def test_encoder_decoders(build, wiring, target_first, lengths, mode):
    inputs = tokens(*lengths)
    check(build(), inputs[::-1] if target_first else inputs, wiring, lengths, mode)


def through_a_buffer(x):
    buffer = torch.zeros(x.shape)
    view = buffer[:]
    buffer[:, 0].add_(x[:, 0])
    buffer[:, 1:] = x[:, 1:]
    return view


@modes
@pytest.mark.parametrize("lengths", [(6, 1), (5, 5)])
@pytest.mark.parametrize(
    "wiring",
    [
        lambda f, x, y: f(2, y, f(1, f(0, x))),
        lambda f, x, y: f(2, y, f(1, torch.no_grad()(f)(0, x)).detach()),
        lambda f, x, y: f(2, y, through_a_buffer(f(1, through_a_buffer(f(0, x))))),
        lambda f, x, y: (lambda z: f(2, y.to(z) + z.new_zeros(()), z))(f(1, f(0, x))),
        lambda f, x, y: f(2, y, f(1, torch.from_numpy(f(0, x).detach().numpy()))),
    ],
    ids=["plain", "frozen", "in place", "shapes alone", "outside torch"],
)
def test_pooling_by_attention(wiring, lengths, mode):
    check(Wired(wiring), tokens(*lengths), "eec", lengths, mode)


def test_a_decoder_whose_tokens_come_from_nowhere():
    x, y = tokens(5, 5)
    check(Wired(lambda f, x: f(2, f(1, y), z) if (z := f(0, x)) is not None else None), [x], "edc", (5, 5))


@pytest.mark.slow
def test_compiled_code_is_followed_too():
    def compiled(wiring):
        torch.compiler.reset()
        model = Wired(wiring)
        model.compile(fullgraph=True, backend="eager")
        return model

    model, inputs = compiled(lambda f, x, y: f(2, y, f(1, f(0, x)))).eval(), tokens(5, 5)
    with torch.no_grad(), record_paths(model, matrix=True, edges=True) as record:
        model(*inputs)
    assert torch.equal(record.path_matrix, count([e.sum(1).float() for e in record.edges], "eec", 5, 5))
    model = compiled(lambda f, x: f(0, x) + f(1, x))
    with record_paths(model), pytest.raises(RuntimeError, match="does not follow"):
        model(inputs[0])


@pytest.mark.slow
def test_layers_that_are_compiled_one_by_one_share_their_code():
    torch.compiler.reset()
    model, counter = encoder(5, gates="open"), CompileCounter()
    for layer in model.layers:
        layer.compile(backend=counter, fullgraph=True)
    with record_paths(model) as record:
        model(*tokens(2))
    assert record.path_loss == 2 * 5**5
    assert counter.frame_count <= 3


@modes
def test_context_tokens(mode):
    stack, (x, context) = SparseTransformer(WIDTH, 2, 3), tokens(6, 2)
    with mode(), record_paths(stack, matrix=True, edges=True) as record:
        own = stack(x, context, padding_mask=padding(6, 4), matrix=True)
    assert torch.equal(record.path_matrix, own.path_matrix)
    assert record.path_loss == own.path_loss
    torch.testing.assert_close(record.logit_loss, own.logit_loss)
    assert record.edges[2].shape == (2, 2, 6, 8)


def test_context_that_an_encoder_made():
    model = Wired(lambda f, x, y: model.stack(x, f(0, y), matrix=True))
    model.stack = SparseTransformer(WIDTH, 2, 2)
    with record_paths(model, matrix=True, edges=True) as record:
        own = model(*tokens(4, 3)).path_matrix
    encoded = torch.eye(3) + record.edges[0].sum(1)
    assert torch.equal(record.path_matrix, torch.cat([own[..., :4], own[..., 4:] @ encoded], 2))


@modes
def test_a_shared_layer_counts_at_each_use(mode):
    check(Wired(lambda f, x: f(0, f(0, f(0, x)))), tokens(5), "eee", (5, 0), mode)


def test_keys_that_equal_the_queries_are_self_attention():
    check(Wired(lambda f, x: f(1, f(0, x, x.clone()))), tokens(5), "ee", (5, 0), torch.no_grad)


def test_learnt_and_zero_keys_start_no_path():
    model = Wired(lambda f, x: f(1, f(0, x)), add_bias_kv=True, add_zero_attn=True, gates="open")
    with record_paths(model) as record:
        model(*tokens(5))
    assert record.path_loss == 5 * 11**2


@modes
def test_padded_encoder_decoder(mode):
    source, target = padding(5, 2), padding(3, 5)
    masks = {
        "src_key_padding_mask": source,
        "memory_key_padding_mask": source,
        "tgt_key_padding_mask": target,
    }
    check(translator(), tokens(5, 5), "eedcdc", (5, 5), mode, ~target[..., None], **masks)


def test_padding_changes_no_loss_and_recording_no_output():
    model, (x,) = encoder().eval(), tokens(7)
    with record_paths(model) as padded:
        out = model(x, src_key_padding_mask=padding(4, 4, 7)[:2])
    with record_paths(model) as bare:
        model(x[:, :4])
    assert padded.path_loss == bare.path_loss
    torch.testing.assert_close(padded.logit_loss, bare.logit_loss)
    assert torch.equal(out, model(x, src_key_padding_mask=padding(4, 4, 7)[:2]))


def test_losses_and_gradients_equal_those_of_the_stack():
    stack, (x,), results = SparseTransformer(WIDTH, 2, 3), tokens(6), []
    with record_paths(stack) as record:
        own = stack(x, padding_mask=padding(6, 4))
    for losses in (record, own):
        total = losses.path_loss + losses.logit_loss
        weights = [block.attention.in_proj_weight for block in stack.blocks]
        results.append([total, *torch.autograd.grad(total, weights, retain_graph=True)])
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-3)


def test_each_call_starts_afresh():
    model = encoder(2, gates="open")
    with record_paths(model, matrix=True) as record:
        model(torch.randn(3, WIDTH))
        model.forward(*tokens(4))
    assert record.path_loss == (3 * 7**2 + 4 * 9**2) / 2
    assert record.path_matrix.shape == (2, 4, 4)


@pytest.mark.parametrize("layers", [14, 40])
def test_counts_beyond_float32(layers):
    model, x = encoder(layers, bias=8).eval(), torch.randn(1, 256, WIDTH)
    with record_paths(model.train(), matrix=True) as record:
        model(x, mask=torch.zeros(256, 256).bool().index_fill(1, torch.tensor(0), True))
    expected = math.log(255) + layers * math.log(511)
    assert record.log_path_loss.item() == pytest.approx(expected, rel=2e-3)
    grad = torch.autograd.grad(record.log_path_loss, model.layers[0].self_attn.in_proj_weight)[0]
    assert grad.isfinite().all()
    assert grad.any()
    assert not record.path_matrix[0, 1:, 0].any()
    assert record.path_matrix[0, :, 1:].isinf().all() == (layers == 40)
    with pytest.warns(RuntimeWarning, match="Use log_path_loss"):
        assert record.path_loss.isinf()


def test_small_counts_survive_beside_huge_ones():
    model, short = encoder(40, gates="open"), torch.arange(64) < 1
    with torch.no_grad(), record_paths(model, matrix=True) as record:
        model(torch.randn(1, 64, WIDTH), mask=short[:, None] != short)
    assert record.path_matrix[0, 0, 0].item() == pytest.approx(3**40, rel=1e-5)
    assert torch.equal(record.path_matrix[0] > 0, short[:, None] == short)


def test_a_decoder_that_reads_nothing_of_a_deep_encoder():
    def wiring(f, x, y):
        for _ in range(40):
            x = nn.functional.normalize(f(0, x), dim=-1)
        return f(1, y, x)

    model = Wired(wiring, gate_bias=100)
    model.layers[1].gate_bias = -100
    with torch.no_grad(), record_paths(model) as record:
        model(*tokens(64, 3))
    assert record.path_loss == 3


def test_in_eval_the_path_loss_trains_the_gates_and_other_gradients_stay_true():
    model, (x,) = encoder().eval(), tokens(5)
    weight = model.layers[0].self_attn.in_proj_weight

    def gradients():
        with record_paths(model) as record:
            error = model(x)[..., 0].sum()
        losses = error + record.log_path_loss, error
        return [torch.autograd.grad(loss, weight, retain_graph=True)[0] for loss in losses]

    with_paths, without = gradients()
    torch.testing.assert_close(without, torch.autograd.grad(model(x)[..., 0].sum(), weight)[0])
    for layer in model.layers:
        layer.self_attn.gates = "threshold"
    torch.testing.assert_close(with_paths, gradients()[0])


def test_each_thread_has_its_own_recording():
    model, inputs = encoder(gates="open"), tokens(3, 4, 5)

    def recorded(x):
        with record_paths(model) as record:
            model(x)
        return record.path_loss

    def meanwhile(*_):
        handle.remove()
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(model, inputs[1]).result().shape == inputs[1].shape
            assert pool.submit(recorded, inputs[2]).result() == 5 * 11**3

    handle = model.layers[1].register_forward_pre_hook(meanwhile)
    assert recorded(inputs[0]) == 3 * 7**3


@pytest.mark.slow
def test_code_that_another_thread_compiled_does_not_pass_the_recording_by():
    torch.compiler.reset()
    model, (x,) = encoder(1, gates="open"), tokens(3)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    with record_paths(model) as record, ThreadPoolExecutor(1) as pool:
        pool.submit(compiled, x).result()
        compiled(x)
        pool.submit(compiled, x[:, :2]).result()
    assert record.path_loss == 3 * 7


@pytest.mark.parametrize("snapshot", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_made_within_the_block_is_free_of_it(snapshot):
    model, (x,) = encoder(gates="open"), tokens(4)
    signature = inspect.signature(model.forward)
    with record_paths(model) as record:
        out = model(x)
        kept = snapshot(model)
        kept(x[:, :2])
        assert inspect.signature(model.forward) == signature
    assert record.path_loss == 4 * 9**3
    assert set(vars(kept)) == set(vars(model))
    model.layers[0].linear1.weight.data.zero_()
    with record_paths(kept) as again:
        assert torch.equal(kept(x), out)
    assert again.path_loss == record.path_loss


def test_a_module_that_copies_itself():
    layer, (x,) = encoder(1).eval().layers[0].self_attn, tokens(4)
    parametrize.register_parametrization(layer, "in_proj_weight", nn.Tanh())
    with record_paths(layer):
        out, kept = layer(x, x, x)[0], copy.deepcopy(layer)
    layer.out_proj.weight.data.zero_()
    assert torch.equal(kept(x, x, x)[0], out)


def test_nothing_outlives_the_record():
    model = encoder()
    before = [set(vars(module)) for module in model.modules()]
    with contextlib.suppress(KeyError), record_paths(model, matrix=True) as record:
        model(*tokens(4))
        matrix = weakref.ref(record.path_matrix)
        raise KeyError
    gc.disable()
    del record
    alive = matrix() is not None
    gc.enable()
    assert not alive
    assert before == [set(vars(module)) for module in model.modules()]


@modes
@pytest.mark.parametrize(
    ("wiring", "message"),
    [
        (lambda f, x: f(0, x) + f(1, x), "does not follow"),
        (lambda f, x: f(0, x) + f(1, x) + f(2, x), "third sequence"),
        (lambda f, x: f(1, f(0, x)[:, :2]), "number of tokens changes"),
        (lambda f, x: f(1, f(0, x)[:1]), "batches of different sizes"),
        (lambda f, x: f(0, x[:, -1:], x), "key-value cache"),
        (lambda f, x: f(1, f(0, x, x[:, :2] + 1), x[:, :3] + 1), "third sequence"),
        (lambda f, x: (lambda y: f(1, y + 1, y))(f(0, x)), "share a stack"),
        (lambda f, x: (lambda y: f(2, f(1, y), y + 1))(f(0, x)), "earlier state"),
        (lambda f, x: x, "saw no sparse attention"),
    ],
)
def test_wiring_that_it_cannot_count(wiring, message, mode):
    model = Wired(wiring)
    with mode(), record_paths(model), pytest.raises(RuntimeError, match=message):
        model(*tokens(5))


def test_misuse():
    model, (x,) = encoder(), tokens(3)
    with record_paths(model) as record:
        with pytest.raises(RuntimeError, match="Nothing was recorded"):
            _ = record.path_loss
        with pytest.raises(RuntimeError, match="outside a call"):
            model.layers[0](x)
        with pytest.raises(RuntimeError, match="do not nest"), record_paths(model.layers[0]):
            pass
    with pytest.raises(TypeError, match="DataParallel"), record_paths(nn.DataParallel(model)):
        pass
    model.layers[1].self_attn = nn.MultiheadAttention(WIDTH, 2)
    with pytest.raises(ValueError, match=r"dense attention layers\.1\.self_attn"), record_paths(model):
        pass
