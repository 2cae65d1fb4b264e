import copy
import pickle

import pytest
import torch
from torch import nn

from sparse_attn import SparseCausalAttention, convert, set_gate_bias

from ..models import padding

pytestmark = pytest.mark.filterwarnings("ignore:.*nested.tensor")


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("batch_first", "norm_first"), [(True, False), (False, True)])
def test_a_converted_transformer_computes_what_it_did(batch_first, norm_first, training, mode):
    dense = nn.Transformer(8, 2, 2, 2, 16, 0.0, batch_first=batch_first, norm_first=norm_first)
    sparse = convert(copy.deepcopy(dense.train(training)))
    inputs = [torch.randn(2, n, 8).transpose(0, 1 - batch_first) for n in (6, 5)]
    masks = dict.fromkeys(("src_key_padding_mask", "memory_key_padding_mask"), padding(6, 3))
    masks["tgt_mask"] = nn.Transformer.generate_square_subsequent_mask(5)
    with mode():
        torch.testing.assert_close(sparse(*inputs, **masks), dense(*inputs, **masks))
    assert sum(type(module) is SparseCausalAttention for module in sparse.modules()) == 6
    sparse.load_state_dict(dense.state_dict(), strict=True)


@pytest.mark.parametrize("masks", [{}, {"src_key_padding_mask": padding(5, 3)}])
def test_no_fast_path_skips_the_layer(masks):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, batch_first=True), 2).eval()
    set_gate_bias(convert(model), -torch.inf)
    x = torch.randn(2, 5, 8)
    with torch.no_grad():
        torch.testing.assert_close(model(x, **masks)[:, :1], model(x[:, :1]))


def test_a_single_layer_takes_the_nested_tensors_of_its_encoder():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, batch_first=True), 2).eval()
    convert(model.layers[0], gate_bias=0.0)
    x, mask = torch.randn(2, 5, 8), padding(5, 3)
    padded = model(x, src_key_padding_mask=mask)  # With gradients, the encoder does not nest.
    with torch.no_grad():
        torch.testing.assert_close(model(x, src_key_padding_mask=mask), padded * ~mask[..., None])


def test_parameters_hooks_sharing_and_the_generator_stay():
    layer, calls = nn.MultiheadAttention(8, 2, kdim=3, vdim=4, dtype=torch.float64).eval(), []
    layer.register_forward_hook(lambda *_: calls.append(1))
    layer.q_proj_weight.requires_grad_(False)
    model, before = nn.ModuleDict({"a": layer, "b": layer}), list(layer.parameters())
    state = torch.get_rng_state()
    assert convert(model, normalize="all") is model
    assert torch.equal(state, torch.get_rng_state())
    assert model["a"] is model["b"]
    assert list(map(id, model.parameters())) == list(map(id, before))
    assert (layer.training, layer.q_proj_weight.requires_grad, layer.normalize) == (False, False, "all")
    assert (layer.gate_scale, layer.gate_bias.dtype) == (0.5, torch.float64)
    inputs = [torch.randn(5, width, dtype=torch.float64) for width in (8, 3, 4)]
    out = layer(*inputs)[0]
    assert calls == [1]
    layer._forward_hooks.clear()
    assert torch.equal(pickle.loads(pickle.dumps(layer))(*inputs)[0], out)


def test_lowering_the_bias_closes_edges_gradually():
    layer, x, shares = convert(nn.MultiheadAttention(8, 2)), torch.randn(40, 8), []
    for bias in (1e4, 2, 0, -2, -1e4):
        set_gate_bias(layer, bias)
        shares.append((layer(x, x, x, average_attn_weights=False)[1] > 0).float().mean().item())
    assert shares == pytest.approx([1, 0.86, 0.5, 0.14, 0], abs=0.04)


def test_refusals_leave_the_model_alone():
    class Custom(nn.MultiheadAttention):
        pass

    model = nn.Sequential(nn.MultiheadAttention(8, 2), Custom(8, 2))
    with pytest.raises(TypeError, match="Cannot convert 1: this Custom"):
        convert(model)
    model[1] = nn.MultiheadAttention(8, 4)
    with pytest.raises(ValueError, match=r"^gate_bias "):
        convert(model, gate_bias=torch.zeros(2))
    assert [type(layer) for layer in model] == [nn.MultiheadAttention] * 2
    with pytest.raises(ValueError, match="Call convert"):
        set_gate_bias(model, 0)
    with pytest.raises(ValueError, match="sparse already"):
        convert(convert(model))
    with pytest.raises(ValueError, match="nothing to convert in Linear"):
        convert(nn.Linear(2, 2))
    with pytest.raises(TypeError, match=r"^model "):
        convert("bert")
