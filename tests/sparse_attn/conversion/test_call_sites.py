"""Modules that call scaled_dot_product_attention themselves."""

import copy
import functools
import io
import logging
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as renamed
from torch.utils.checkpoint import checkpoint

from sparse_attn import conversion_report, convert, record_paths, set_gate_bias, sparse_attention


def heads(x, count=2):
    return x.unflatten(2, (count, -1)).transpose(1, 2)


def merged(x):
    return x.transpose(1, 2).flatten(2)


def helper(x):
    return merged(renamed(query=heads(x), key=heads(x), value=heads(x)))


class Causal(nn.Module):
    """As in nanoGPT and timm, with a flag for attention that is written out."""

    def __init__(self, flash=True):
        super().__init__()
        self.qkv, self.flash, self.n_head = nn.Linear(8, 24), flash, 2

    def forward(self, x):
        q, k, v = map(heads, self.qkv(x).chunk(3, 2))
        if self.flash:
            return x + merged(torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True))
        future = torch.full((x.shape[1],) * 2, -torch.inf).triu(1)
        return x + merged((q @ k.mT / 2 + future).softmax(-1) @ v)


class Twice(nn.Module):
    def forward(self, x):
        x = x + helper(x)
        return x + merged(F.scaled_dot_product_attention(*[heads(x, 4)] * 3, None, 0.0, True, scale=0.3))


class Branches(nn.Module):
    def forward(self, x):
        if x.shape[1] > 3:
            return x + helper(x)
        return x + helper(2 * x)


class Loop(nn.Module):
    def forward(self, x):
        for _ in range(3):
            x = x + helper(x)
        return torch.cat([helper(part) for part in x.split(1)])


class Stored(nn.Module):
    def __init__(self):
        super().__init__()
        self.attend = functools.partial(F.scaled_dot_product_attention, is_causal=True)

    def forward(self, x):
        return self.attend(x, x, x)


class Processor:
    def __call__(self, x):
        return helper(x)


class Delegating(nn.Module):
    def __init__(self):
        super().__init__()
        self.processor = Processor()

    @torch.autocast("cpu", enabled=False)
    def forward(self, x):
        return self.processor(x)


class Inheriting(Causal):
    def forward(self, x):
        return helper(super().forward(x))


class Importing(nn.Module):
    def forward(self, x):
        from torch.nn import functional

        return functional.scaled_dot_product_attention(x, x, x)


class Checkpointing(Causal):
    reentrant = None

    def attend(self, x):
        return helper(self.qkv(x))

    def forward(self, x):
        if self.reentrant is None:
            return self.attend(x)
        return checkpoint(self.attend, x, use_reentrant=self.reentrant)


class Passing(nn.Module):
    def forward(self, *args, **kwargs):
        return F.scaled_dot_product_attention(*args, **kwargs)


class ByHandAttention(nn.Module):
    def forward(self, x):
        return (x @ x.mT).softmax(-1) @ x


SITES = {
    Causal: 1, Twice: 2, Branches: 1, Loop: 2, Stored: 1, Delegating: 1, Inheriting: 2, Importing: 1,
    Checkpointing: 1,
}  # fmt: skip


@pytest.fixture
def x():
    return torch.randn(2, 6, 8)


@pytest.mark.parametrize("kind", SITES)
def test_every_call_gets_gates(kind, x):
    dense = kind().eval()
    expected, sparse = dense(x), convert(copy.deepcopy(dense))
    assert isinstance(sparse, kind)
    assert len(conversion_report(sparse).sparse) == SITES[kind]
    torch.testing.assert_close(sparse(x), expected)
    for gates in sparse.sparse_gates:
        set_gate_bias(sparse, torch.inf)
        set_gate_bias(gates, -1.0)
        assert not torch.allclose(sparse(x), expected, atol=1e-3)
    assert torch.equal(dense(x), expected)
    for clone in (copy.deepcopy(sparse), pickle.loads(pickle.dumps(sparse))):
        assert torch.equal(clone(x), sparse(x))


def test_each_site_has_its_own_heads_and_depth(x):
    model = convert(Twice()).eval()
    first, second = torch.tensor([-1.0, 0.5]), torch.linspace(-1, 1, 4)
    set_gate_bias(model.sparse_gates[0], first)
    set_gate_bias(model.sparse_gates[1], second)
    attend = functools.partial(sparse_attention, gates="threshold")
    y = x + merged(attend(*[heads(x)] * 3, gate_scale=0.5, gate_bias=first).out)
    y = y + merged(
        attend(*[heads(y, 4)] * 3, is_causal=True, scale=0.3, gate_scale=2**-0.5, gate_bias=second).out
    )
    torch.testing.assert_close(model(x), y)
    other = convert(Twice()).eval()
    other.load_state_dict(model.state_dict())
    assert torch.equal(other(x), model(x))


@settings(max_examples=60)
@given(st.lists(st.integers(1, 3), max_size=3), st.sampled_from([None, torch.bool, torch.float32]), st.data())
def test_any_shapes_that_sdpa_takes(leading, mask_type, data):
    def broadcast():
        return [size if data.draw(st.booleans()) else 1 for size in leading][data.draw(st.integers(0, 1)) :]

    q, keys = torch.randn(*leading, 3, 4), broadcast()
    call = {"query": q, "key": torch.randn(*keys, 5, 4), "value": torch.randn(*keys, 5, 2)}
    if mask_type:
        call["attn_mask"] = torch.randn(*broadcast(), 3, 5).to(mask_type)
    torch.testing.assert_close(convert(Passing(), gates="open")(**call), Passing()(**call))


@pytest.mark.parametrize("batch", [(), (2,), (2, 3)])
def test_grouped_queries_and_a_causal_bias(batch):
    q, k = torch.randn(*batch, 4, 3, 8), torch.randn(*batch, 2, 5, 8)
    for call in ({"is_causal": True}, {"attn_mask": causal_lower_right(3, 5)}):
        found, expected = (
            model(q, k, k, enable_gqa=True, **call) for model in (convert(Passing()), Passing())
        )
        torch.testing.assert_close(found, expected)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Causal, Twice])
def test_compiled_calls_draw_the_same_edges(kind, x):
    def step(call):
        torch.manual_seed(1)
        with record_paths(model) as record:
            loss = call(x).square().sum() + record.log_path_loss
        return loss, torch.autograd.grad(loss, x)

    model, x = convert(nn.Sequential(kind(), kind()), gate_bias=0.0), x.requires_grad_()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(step(compiled), step(model))


@pytest.mark.slow
def test_a_graph_break_keeps_the_gates_in_order(x):
    class Breaking(nn.Module):
        def forward(self, x):
            x = x + helper(x)
            torch._dynamo.graph_break()
            return x + helper(x)

    model = convert(Breaking()).eval()
    set_gate_bias(model.sparse_gates[1], -1.0)
    torch.testing.assert_close(torch.compile(model, backend="eager")(x), model(x))


@pytest.mark.slow
def test_a_model_that_was_compiled_before_it_was_converted(x):
    model = nn.Sequential(Causal()).eval()
    compiled = torch.compile(model, backend="eager")
    dense = compiled(x)
    convert(compiled, gate_bias=0.0)
    torch.testing.assert_close(compiled(x), model(x))
    assert not torch.allclose(model(x), dense)


def test_paths_pass_through_call_sites_and_stock_layers(x):
    model = convert(nn.Sequential(Causal(), nn.TransformerEncoderLayer(8, 2, 8, batch_first=True))).eval()
    with record_paths(model, matrix=True) as record:
        model(x)
    ones, eye = torch.ones(6, 6), torch.eye(6)
    assert torch.equal(record.path_matrix[0], (2 * ones + eye) @ (2 * ones.tril() + eye))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_gates_or_is_refused(reentrant, x):
    class Closing(nn.Module):
        def forward(self, x):
            return checkpoint(helper, x, use_reentrant=reentrant)

    model, gradients = convert(Checkpointing(), gate_bias=0.0), []
    for model.reentrant in (None, reentrant):
        torch.manual_seed(1)
        model(leaf := x.clone().requires_grad_()).square().sum().backward()
        gradients.append(leaf.grad)
    torch.testing.assert_close(*gradients)
    with pytest.raises(RuntimeError, match="Make that function a method"):
        convert(Closing())(leaf)


def test_the_branch_that_is_written_out_is_never_taken_in_silence(x):
    model = convert(Causal(flash=False), gate_bias=-torch.inf)
    assert torch.equal(model(x), x)
    model.flash = False
    with pytest.raises(RuntimeError, match="Causal was converted, but took a branch"):
        model(x)


def test_the_report_names_what_stays_dense(caplog):
    model = nn.Sequential(Causal(), Causal(), ByHandAttention(), nn.Linear(8, 8))
    assert list(conversion_report(model).dense) == ["0", "1", "2"]
    with (
        caplog.at_level(logging.INFO),
        pytest.warns(UserWarning, match=r"2 \(ByHandAttention\) .* stays dense"),
    ):
        convert(model)
    assert str(conversion_report(model)).splitlines() == [
        "2 sparse and 1 dense attention layers",
        "sparse: *.sparse_gates.* (2)",
        "dense:  2: ByHandAttention writes its attention out by hand",
    ]
    assert "2 sparse and 1 dense" in caplog.text
    with pytest.raises(ValueError, match=r"ByHandAttention.*Let it call scaled_dot_product_attention"):
        convert(ByHandAttention())


def test_a_refusal_changes_nothing():
    def saved():
        torch.save(model, file := io.BytesIO())
        return file.getvalue()

    model = nn.ModuleList([Causal(flash=False), nn.MultiheadAttention(8, 2), Causal()])
    model[2].forward = helper
    before = saved()
    with pytest.raises(TypeError, match="Cannot convert 2: this Causal has had its forward replaced"):
        convert(model)
    with pytest.raises(ValueError, match=r"gate_bias must have shape \[H=2\]"):
        convert(model, gate_bias=torch.zeros(3))
    assert saved() == before
