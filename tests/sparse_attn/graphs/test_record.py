import contextlib
import gc
import math
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from sparse_attn import SparseTransformer, record_paths

from ..models import WIDTH, Wired, count, decoder, edges_of, encoder, padding, translator

modes = pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])


def tokens(*lengths):
    return [torch.randn(2, length, WIDTH) for length in lengths]


def check(model, inputs, wiring, lengths, mode=torch.enable_grad, real=1, **arguments):
    for matrix in (True, False):
        expected = count(edges_of(model, *inputs, **arguments), wiring, *lengths) * real
        with mode(), record_paths(model, matrix) as record:
            model(*inputs, **arguments)
        assert torch.equal(record.path_matrix, expected) if matrix else record.path_matrix is None
        assert record.path_loss == expected.sum((1, 2)).mean()
        torch.testing.assert_close(record.log_path_loss, expected.sum((1, 2)).log().mean())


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


@pytest.mark.parametrize("lengths", [(6, 1), (5, 5)])
def test_pooling_by_attention(lengths):
    check(Wired(lambda f, x, y: f(1, y, f(0, x))), tokens(*lengths), "ec", lengths)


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
        (lambda f, x: x, "saw no sparse attention"),
    ],
)
def test_wiring_that_it_cannot_count(wiring, message):
    model = Wired(wiring)
    with record_paths(model), pytest.raises(RuntimeError, match=message):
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
    stack = SparseTransformer(WIDTH, 1, 1)
    with record_paths(stack), pytest.raises(RuntimeError, match="context tokens"):
        stack(x, x)
