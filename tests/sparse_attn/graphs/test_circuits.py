import itertools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from sparse_attn import (
    SparseTransformer,
    ablate_edges,
    attribute_edges,
    convert,
    find_circuit,
    patch_edges,
    record_paths,
)

from ..models import WIDTH, Wired, encoder, translator


def edges_in(model, *inputs):
    with record_paths(model, edges=True) as record:
        model(*inputs)
    return record.edges


def test_ablating_zeroes_the_weights_and_blocks_nest():
    layer = convert(nn.MultiheadAttention(WIDTH, 2, bias=False, batch_first=True), gate_bias=0.3).eval()
    x, other = torch.randn(2, 3, 5, WIDTH)

    def messages(x):
        values = (x @ layer.in_proj_weight[-WIDTH:].T).unflatten(2, (2, 4))
        return torch.einsum("bhij,bjhd->bhijd", layer(x, x, x, average_attn_weights=False)[1], values)

    expected = messages(x)
    expected[:, 0, :, 1:3] = messages(other)[:, 0, :, 1:3]
    expected[:, :, 3, 2] = 0
    with (
        patch_edges(layer, [(0, 0, None, slice(1, 3))], lambda: layer(other, other, other)),
        ablate_edges(layer, [(0, None, 3, 2)]),
    ):
        found = layer(x, x, x)[0]
    torch.testing.assert_close(found, layer.out_proj(expected.sum(3).transpose(1, 2).flatten(2)))


def test_renormalizing_equals_masking_in_stock_attention():
    dense, x = nn.MultiheadAttention(WIDTH, 2, batch_first=True), torch.randn(3, 5, WIDTH)
    mask = torch.zeros(3, 2, 5, 5, dtype=torch.bool)
    mask[:, 1, 3, 0] = mask[:, 0, :, 1:3] = True
    expected = dense(x, x, x, attn_mask=mask.flatten(0, 1))
    with ablate_edges(convert(dense), [(0, 1, 3, 0), (None, 0, None, [1, 2])], renormalize=True):
        torch.testing.assert_close(dense(x, x, x), expected)
    assert not torch.allclose(dense(x, x, x)[0], expected[0])


def test_a_recording_shows_the_ablation_and_no_influence_is_left():
    model, x = encoder(bias=0.5).eval(), torch.randn(2, 5, WIDTH)
    edges = edges_in(model, x)
    with (
        record_paths(model, matrix=True) as record,
        ablate_edges(model, [(None, None, None, 2)], renormalize=True),
    ):
        before, after = model(x), model(x + (torch.arange(5) == 2)[:, None] * torch.randn(WIDTH))
    others = [0, 1, 3, 4]
    torch.testing.assert_close(before[:, others], after[:, others])
    assert not record.path_matrix[:, others, 2].any()
    with ablate_edges(model, edges.select(layer=0, head=1), complement=True, renormalize=True):
        assert edges_in(model, x).tolist(1) == edges.select(layer=0, head=1).tolist(1)


def test_patching_a_head_replaces_its_output():
    model, (x, other), seen = encoder(2).eval(), torch.randn(2, 3, 5, WIDTH), []
    merge = model.layers[1].self_attn.out_proj
    merge.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model(x)
    with patch_edges(model, [(1, 0)], lambda: model(other)):
        model(x)
    own, source, patched = seen
    torch.testing.assert_close(patched[..., :4], source[..., :4])
    assert torch.equal(patched[..., 4:], own[..., 4:])


def test_a_context_token_can_be_cut_off():
    stack, (x, context) = SparseTransformer(WIDTH, 2, 2).eval(), torch.randn(2, 16, 3, WIDTH)
    with ablate_edges(stack, [(None, None, None, 5)], renormalize=True):
        result = stack(x, context, matrix=True)
    torch.testing.assert_close(result.tokens, stack(x, context[:, :2]).tokens)
    assert not result.path_matrix[..., 5].any()


@pytest.mark.parametrize("patching", [False, True])
@pytest.mark.parametrize("options", [{}, {"normalize": "all"}, {"add_zero_attn": True}, {"gate_bias": 1e4}])
def test_attribution_is_exact_where_the_metric_is_linear(options, patching):
    model, (x, other) = Wired(lambda f, x: f(0, x), **options), torch.randn(2, 1, 4, WIDTH)
    direction, source = torch.randn(4, WIDTH), (lambda: model(other)) if patching else None

    def metric():
        return (model(x) * direction).sum()

    with torch.inference_mode():
        edges = attribute_edges(model.requires_grad_(False), metric, source)
    assert model.training
    model.eval()
    for place in itertools.product([0], range(2), range(4), range(4)):
        with patch_edges(model, [place], source) if patching else ablate_edges(model, [place]):
            changed = metric()
        assert edges.scores[0][place].item() == pytest.approx((metric() - changed).item(), abs=1e-4)
    assert edges.top(2).tolist() == edges.tolist()[:2]
    assert edges.scores[0][edges.tolist()[0]] == edges.scores[0].max()


def test_attribution_is_the_first_order_effect_through_later_layers():
    model, (x, y) = translator().double().eval(), torch.randn(2, 1, 3, WIDTH, dtype=torch.float64)
    near = x + 1e-6 * torch.randn_like(x)

    def metric():
        return model(x, y)[..., 0].sum()

    edges = attribute_edges(model, metric, lambda: model(near, y))
    for layer, *place in edges.top(8).tolist():
        with patch_edges(model, [(layer, *place)], lambda: model(near, y)):
            changed = metric()
        assert edges.scores[layer][0, *place].item() == pytest.approx((metric() - changed).item(), rel=1e-3)


def relay():
    """Head 0 copies feature 0 from the previous token. The rest of the attention only adds faint noise."""
    model = Wired(lambda f, x: f(1, f(0, x)), gate_bias=1e4)
    for layer in model.layers[:2]:
        layer.in_proj_weight.data *= 1e-3
        layer.out_proj.weight.data *= 1e-3
        layer.in_proj_weight.data[:4, 4:] = 50 * torch.eye(4).roll(-1, 0)
        layer.in_proj_weight.data[8:12, 4:] = torch.eye(4)
        layer.in_proj_weight.data[16, 0] = layer.out_proj.weight.data[0, 0] = 1
    return model.eval()


@pytest.mark.parametrize("patching", [False, True])
@pytest.mark.parametrize("sign", [1, -1])
def test_it_finds_a_planted_circuit(sign, patching):
    model, blank = relay(), torch.cat([torch.zeros(3, 4, 4), torch.eye(4).expand(3, 4, 4)], 2)
    x = blank.clone()
    x[:, 1, 0] = torch.tensor([1.0, 2.0, 3.0])
    source = (lambda: model(blank[:1])) if patching else None
    circuit = find_circuit(model, lambda: sign * model(x)[:, 3, 0].mean(), source=source)
    assert sorted(circuit.tolist()) == [(0, 0, 2, 1), (1, 0, 3, 2)]
    assert (circuit.full, circuit.empty, circuit.share) == pytest.approx((2 * sign, 0, 1), abs=0.01)


@pytest.mark.parametrize("keep", [0, 0.5, 0.95])
def test_the_share_is_measured_and_no_edge_can_be_spared(keep):
    model, x = encoder(2, bias=0.3).eval(), torch.randn(1, 4, WIDTH)
    wanted = model(x).detach()

    def metric():
        return (model(x) - wanted)[:, -1].square().sum()

    def share(edges):
        with ablate_edges(model, edges, complement=True):
            return 1 - metric().item() / circuit.empty

    circuit = find_circuit(model, metric, keep)
    places = circuit.tolist()
    assert share(circuit) == pytest.approx(circuit.share, abs=1e-5)
    assert circuit.share >= keep
    assert (len(places) > 0) == (keep > 0)
    for layer, *place in places:
        without = share(set(places) - {(layer, *place)})
        assert without < keep
        fall = (without - circuit.share) * circuit.empty
        assert circuit.scores[layer][0, *place].item() == pytest.approx(fall, abs=1e-4)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_hugging_face_models(name):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 20, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
    more = {"num_key_value_heads": 2, "intermediate_size": 16} if name == "llama" else {}
    config = transformers.AutoConfig.for_model(name, **sizes, **more, initializer_range=0.3)
    model = convert(transformers.AutoModelForCausalLM.from_config(config), gate_bias=0.0).eval()
    ids = torch.randint(20, (1, 4))
    circuit = find_circuit(model, lambda: model(ids).logits[0, -1, 3], keep=0.8)
    with ablate_edges(model, circuit, complement=True):
        assert model(ids).logits[0, -1, 3].item() == pytest.approx(circuit.metric)
    assert 0 < circuit.count() < edges_in(model, ids).count()
    with ablate_edges(model, [(0, 1), (1, None, None, 0)]):
        cache = model(ids[:, :3]).past_key_values
        torch.testing.assert_close(model(ids[:, 3:], past_key_values=cache).logits, model(ids).logits[:, 3:])
    with ablate_edges(model, [(0, 1, 0)]), pytest.raises(ValueError, match="use_cache=False"):
        model(ids[:, 3:], past_key_values=cache)


def test_misuse():
    model, x = encoder(2), torch.randn(2, 4, WIDTH, requires_grad=True)
    for edges, error, message in [
        ([(2, 0)], IndexError, "layer must be an index from 0 to 1"),
        ([(0, 0, 0, 4)], IndexError, "key must be an index from 0 to 3"),
        ((0, 1), TypeError, r"list of \(layer, head, query, key\)"),
        (edges_in(model, x[:, :3]), ValueError, "as many tokens"),
        (edges_in(encoder(3), x), ValueError, "have 3 layers"),
        (edges_in(encoder(1), x), ValueError, "have 1 layers"),
    ]:
        with pytest.raises(error, match=message), ablate_edges(model, edges):
            model(x)
    with ablate_edges(model, [(0,)]), pytest.raises(RuntimeError, match="checkpointing"):
        checkpoint(model, x, use_reentrant=False)
    with patch_edges(model, [(0,)], lambda: model(x[:, :3])), pytest.raises(ValueError, match="same numbers"):
        model(x)
    with ablate_edges(model, [(0,)]), pytest.raises(RuntimeError, match="outside ablate_edges"):
        attribute_edges(model, lambda: model(x).sum())
    for metric, message in [
        (lambda: model(x), "Take its mean"),
        (lambda: x.sum(), "must call the model"),
        (lambda: (model(x) + model(x)).sum(), "only once"),
        (lambda: model(x).argmax().float(), "no gradient"),
        (lambda: model(x).sum() * torch.nan, "must be finite"),
    ]:
        with pytest.raises(ValueError, match=message):
            attribute_edges(model, metric)
    with pytest.raises(ValueError, match="with all edges and with none"):
        find_circuit(model, lambda: 0 * model(x).sum())
