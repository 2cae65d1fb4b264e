import copy
import pickle

import pytest
import torch
from torch import nn

from sparse_attn import SparseCausalAttention, SparseTransformer


def twins(**arguments):
    theirs = nn.MultiheadAttention(12, 3, **arguments)
    for parameter in theirs.parameters():
        nn.init.normal_(parameter, std=0.3)
    ours = SparseCausalAttention(12, 3, **arguments, gates="open")
    ours.load_state_dict(theirs.state_dict(), strict=True)
    return ours, theirs


def make_masks(kind, batch):
    forbidden, padding = torch.rand(5, 6) < 0.3, torch.rand(*batch, 6) < 0.3
    forbidden[:, 0] = padding[..., 0] = False  # PyTorch gives NaN for an empty row.
    return {
        "none": {},
        "bool": {"attn_mask": forbidden, "key_padding_mask": padding},
        "padding": {"key_padding_mask": padding},
        "additive": {
            "attn_mask": torch.randn(3 * (batch or [1])[0], 5, 6),
            "key_padding_mask": padding * -3.0,
        },
        "causal": {"attn_mask": torch.ones(5, 6).triu(1).bool(), "is_causal": True},
    }[kind]


@pytest.mark.parametrize("masks", ["none", "bool", "padding", "additive", "causal"])
@pytest.mark.parametrize("order", ["batch first", "tokens first", "unbatched"])
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"bias": False},
        {"kdim": 4, "vdim": 7},
        {"add_bias_kv": True},
        {"add_zero_attn": True, "add_bias_kv": True},
    ],
    ids=str,
)
def test_open_gates_equal_multihead_attention(arguments, order, masks):
    ours, theirs = twins(**arguments, batch_first=order == "batch first")
    batch = [] if order == "unbatched" else [2]
    inputs = [torch.randn(*batch, n, width) for n, width in ((5, 12), (6, ours.kdim), (6, ours.vdim))]
    inputs = [x.transpose(0, 1) if order == "tokens first" else x for x in inputs]
    call = {**make_masks(masks, batch), "average_attn_weights": masks == "none"}
    found, expected = ours(*inputs, **call), theirs(*inputs, **call)
    torch.testing.assert_close(found, expected)
    gradients = [
        torch.autograd.grad(out.sum() + weights.square().sum(), list(layer.parameters()))
        for layer, (out, weights) in ((ours, found), (theirs, expected))
    ]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


def test_it_samples_in_training_and_thresholds_in_eval():
    layer, x = SparseCausalAttention(12, 3, batch_first=True), torch.randn(2, 9, 12)
    assert not torch.equal(layer(x, x, x)[0], layer(x, x, x)[0])
    layer.eval()
    q, k, _ = nn.functional.linear(x, layer.in_proj_weight).unflatten(-1, (3, 3, 4)).permute(2, 0, 3, 1, 4)
    assert torch.equal(layer.attend(x, x, x, return_edges=True).edges, q @ k.mT > 0)
    layer.double()
    assert torch.autograd.gradcheck(lambda x: layer(x, x, x)[0], x[:1, :4].double().requires_grad_())


@pytest.mark.parametrize("gates", ["sample", "threshold"])
def test_chosen_gates_keep_their_surrogate_gradient_in_eval(gates):
    layer = SparseCausalAttention(12, 3, gates=gates, gate_bias=nn.Parameter(torch.zeros(3))).eval()
    x = torch.randn(9, 2, 12)
    layer(x, x, x)[0].square().sum().backward()
    assert layer.gate_bias.grad.all()


def test_dropout_is_for_training_alone():
    (ours, theirs), x = twins(dropout=1.0), torch.randn(9, 2, 12)
    for training in (False, True):
        torch.testing.assert_close(ours.train(training)(x, x, x), theirs.train(training)(x, x, x))


def test_normalising_over_all_pairs_only_removes_dense_weights():
    (ours, theirs), x = twins(), torch.randn(9, 2, 12)
    ours.gates, ours.normalize = "threshold", "all"
    sparse, dense = (layer(x, x, x, average_attn_weights=False)[1] for layer in (ours, theirs))
    torch.testing.assert_close(sparse, dense * ours.attend(x, x, x, return_edges=True).edges)


def test_no_path_starts_at_the_learnt_key_or_ends_at_padding():
    layer, x = SparseCausalAttention(12, 3, add_bias_kv=True), torch.randn(9, 2, 12)
    padding = torch.arange(9) >= torch.tensor([[9], [5]])
    paths = torch.eye(9).expand(2, 9, 9)
    result = layer.attend(x, x, x, paths=paths, query_padding_mask=padding, return_edges=True)
    assert torch.equal(result.paths, result.edges[..., :9].sum(1).float())
    assert torch.equal(result.paths.any(2), ~padding)


def test_weights_explain_the_output_and_do_not_change_it():
    layer, x = SparseCausalAttention(4, 1, dropout=0.3, bias=False, batch_first=True), torch.randn(2, 9, 4)
    results = []
    for need_weights in (True, False):
        torch.manual_seed(1)
        results.append(layer(x, x, x, need_weights=need_weights))
    (out, weights), (same_out, no_weights) = results
    assert torch.equal(out, same_out)
    assert no_weights is None
    torch.testing.assert_close(out, layer.out_proj(weights @ x @ layer.in_proj_weight[8:].T))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_copies_after_a_training_step(clone):
    layer, x = SparseCausalAttention(12, 3, gate_bias=nn.Parameter(torch.zeros(3))), torch.randn(9, 2, 12)
    layer(x, x, x)[0].square().sum().backward()
    torch.optim.SGD(layer.parameters(), 0.1).step()
    assert layer.gate_bias.all()
    assert torch.equal(clone(layer).eval()(x, x, x)[0], layer.eval()(x, x, x)[0])


def test_an_assigned_bias_travels_with_the_checkpoint():
    layer, other = SparseCausalAttention(12, 3), SparseCausalAttention(12, 3)
    layer.gate_bias = 4
    other.load_state_dict(layer.state_dict())
    assert other.gate_bias == 4


def test_annealing_before_backward_changes_no_gradient():
    layer, x = SparseCausalAttention(12, 3), torch.randn(9, 2, 12, requires_grad=True)
    loss = layer(x, x, x)[0].sum()
    before = torch.autograd.grad(loss, x, retain_graph=True)
    layer.gate_bias = 4
    torch.testing.assert_close(torch.autograd.grad(loss, x), before, rtol=0, atol=0)


def test_a_stock_encoder_layer_does_not_skip_it_in_eval():
    block = nn.TransformerEncoderLayer(12, 2, batch_first=True).eval()
    block.self_attn = SparseCausalAttention(12, 2, batch_first=True, gate_bias=-1e4).eval()
    x = torch.randn(1, 5, 12)
    with torch.no_grad():
        torch.testing.assert_close(block(x)[:, :1], block(x[:, :1]))


def test_a_stack_runs_the_hooks_of_its_layers():
    stack, tokens, shapes = SparseTransformer(8, 2, 1).eval(), torch.randn(16, 5, 8), []
    attention, expected = stack.blocks[0].attention, stack(tokens)
    attention.register_forward_pre_hook(lambda _, inputs: shapes.extend(x.shape for x in inputs))
    attention.register_full_backward_hook(lambda *_: shapes.append("backward"))
    result = stack(tokens)
    torch.testing.assert_close(result, expected)
    (result.tokens.sum() + result.logit_loss).backward()
    assert shapes == [tokens.shape] * 3 + ["backward"]
    attention.register_forward_hook(lambda _, __, output: (0 * output[0], None))
    ablated = stack(tokens)
    torch.testing.assert_close(ablated.tokens, tokens + stack.blocks[0].feedforward(tokens))
    assert ablated.path_loss == expected.path_loss


def test_each_heads_weights_have_the_gradient_of_the_output():
    layer, x = SparseCausalAttention(4, 1, bias=False, batch_first=True), torch.randn(2, 9, 4)
    (out, weights), direction = layer(x, x, x, average_attn_weights=False), torch.randn(2, 9, 4)
    values = layer.out_proj(x @ layer.in_proj_weight[8:].T)
    torch.testing.assert_close(torch.autograd.grad(out, weights, direction)[0][:, 0], direction @ values.mT)


def test_ranks_draw_different_edges(monkeypatch):
    layer, x, outs = SparseCausalAttention(12, 3), torch.randn(9, 2, 12), []
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    for rank in (0, 1):
        monkeypatch.setattr(torch.distributed, "get_rank", lambda rank=rank: rank)
        torch.manual_seed(0)
        outs.append(layer(x, x, x)[0])
    assert not torch.equal(*outs)


@pytest.mark.parametrize(
    ("name", "value"),
    [("embed_dim", 10), ("num_heads", 0), ("dropout", 2), ("gates", "shut"), ("gate_bias", torch.zeros(2))],
)
def test_bad_settings(name, value):
    with pytest.raises(ValueError, match=f"^{name} "):
        SparseCausalAttention(**{"embed_dim": 12, "num_heads": 3, name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("query", torch.zeros(5, 2, 11)),
        ("key", torch.zeros(5, 3, 12)),
        ("value", torch.zeros(4, 2, 12)),
        ("attn_mask", torch.zeros(2, 5, 5)),
        ("key_padding_mask", torch.zeros(5, 2).bool()),
    ],
)
def test_bad_calls(name, value):
    call = dict.fromkeys(("query", "key", "value"), torch.zeros(5, 2, 12))
    with pytest.raises(ValueError, match=f"^{name} "):
        SparseCausalAttention(12, 3)(**{**call, name: value})
