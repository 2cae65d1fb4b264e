"""Where the path matrix is zero, the output does not depend on the input."""

import pytest
import torch

from sparse_attn import SparseTransformer, check_graph, record_paths

from ..devices import LONG
from ..models import WIDTH, Wired, encoder, padding, translator


@pytest.mark.parametrize("length", [7, pytest.param(70, marks=LONG)])
def test_a_small_change_leaves_unreached_outputs_exactly_as_they_were(length, backend):
    model, x = (
        encoder(2, bias=-0.8 if length < 10 else -1.8, backend=backend).eval(),
        torch.randn(2, length, 8),
    )
    with torch.no_grad(), record_paths(model, matrix=True) as record:
        before, reached = model(x), record.path_matrix[:, :, 3] > 0
        x[:, 3] += 1e-4 * torch.randn(2, WIDTH)
        changed = (model(x) != before).any(-1)
    assert 2 < reached.sum() < 2 * length - 2
    assert torch.equal(changed, reached)


@pytest.mark.parametrize(
    ("build", "lengths", "arguments"),
    [
        (lambda: encoder(2, bias=-0.8, gates="sample"), [6], {"src_key_padding_mask": padding(6, 4, 5)}),
        (lambda: translator(bias=-0.8), [6, 4], {}),
        (lambda: SparseTransformer(WIDTH, 1, 2, gate_bias=-1), [4, 2], {}),
    ],
    ids=["padded", "encoder-decoder", "context"],
)
def test_check_graph_passes_honest_models(build, lengths, arguments):
    model, inputs = build(), [torch.randn(3, length, WIDTH) for length in lengths]
    state = repr(model), torch.get_rng_state()
    check = check_graph(model, inputs, **arguments)
    assert check
    assert "ok" in repr(check)
    assert (check.path_matrix == 0).any()
    assert torch.equal(check.jacobian > 0, check.path_matrix > 0)
    assert all(module.training for module in model.modules())
    assert repr(model) == state[0]
    assert torch.equal(torch.get_rng_state(), state[1])


def test_check_graph_takes_tokens_first():
    with torch.inference_mode():
        x = torch.randn(5, 2, WIDTH)
    assert check_graph(encoder(1, batch_first=False), x).path_matrix.shape == (2, 5, 5)


@pytest.mark.parametrize(
    "build",
    [
        lambda: Wired(lambda f, x: f(0, x + x.roll(1, 1))),
        lambda: Wired(lambda f, x: f(0, x + x.roll(1, 1).detach())),
        lambda: Wired(lambda f, x: f(0, x + x.roll(1, 1)).detach()),
        lambda: encoder(1, normalize="all"),
    ],
    ids=["mixing outside attention", "hidden from autograd", "no gradient at all", "softmax over all keys"],
)
def test_check_graph_finds_leaks(build):
    check = check_graph(build(), torch.randn(3, 6, WIDTH))
    assert not check
    assert f"leaks: {check.leaks.sum()} of" in repr(check)


def test_a_flipped_gate_excuses_only_the_outputs_behind_it():
    """Token 1 mixes into token 2 unseen. The smallest nudge of it also decides whether it reads itself."""
    model = Wired(lambda f, x: f(0, x) + x.roll(1, 1).detach() * (torch.arange(3) == 2)[:, None])
    layer, x = model.layers[0], torch.randn(8, 3, WIDTH)
    layer.in_proj_weight.data = torch.eye(WIDTH).repeat(3, 1) * torch.tensor([1.0] + [0.0] * 7)
    x[..., 0], layer.gate_bias = torch.tensor([0.0, 1.0, 0.0]), -1.0
    check = check_graph(model, x)
    assert check.flipped[:, 1].any()
    assert check.leaks[:, 2, 1].all()


def test_check_graph_names_what_is_not_tokens():
    with pytest.raises(ValueError, match=r"^x must be tokens"):
        check_graph(encoder(), torch.randn(5, WIDTH))
    with pytest.raises(ValueError, match="from tokens to tokens"):
        check_graph(Wired(lambda f, x: f(0, x).mean(1)), torch.randn(2, 5, WIDTH))
