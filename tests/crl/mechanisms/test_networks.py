import numpy as np
import pytest
import torch
from scipy.stats import t as student

from crl.mechanisms.design import Design
from crl.mechanisms.experts import DEGREES_OF_FREEDOM, EdgeGates, Prediction
from crl.mechanisms.flow import Flow, MonotoneSpline
from crl.mechanisms.network import Network
from crl.mechanisms.preprocessing import choose_encoder, fit_preprocessor
from crl.mechanisms.windows import Batch, Windows, split, window_ends
from crl.training import Trainer


def shaken(module):
    with torch.no_grad():
        for parameter in module.parameters():
            if parameter.requires_grad:
                parameter.add_(0.5 * torch.randn_like(parameter))
    return module.double()


@pytest.mark.parametrize("seed", range(5))
def test_the_flow_cost_is_minus_its_log_determinant(seed):
    torch.manual_seed(seed)
    flow, x = shaken(Flow(3, 4)), 2 * torch.randn(3, 1, dtype=torch.float64)
    jacobian = torch.autograd.functional.jacobian(lambda x: flow(x)[0], x).view(3, 3)
    torch.testing.assert_close(flow(x)[1][0], -torch.linalg.slogdet(jacobian).logabsdet)


def test_a_spline_rises_whatever_the_order_of_its_knots():
    spline = shaken(MonotoneSpline(50))
    spline.knots.data.normal_(), spline.log_slopes.data.normal_(std=2)
    assert (spline(torch.linspace(-9, 9, 400, dtype=torch.float64).repeat(50, 1))[0].diff() > 0).all()


def test_the_likelihood_is_students_t():
    target, shift, log_scale = torch.randn(3, 20, dtype=torch.float64)
    expected = student.logpdf(0, DEGREES_OF_FREEDOM) - student.logpdf(
        target, DEGREES_OF_FREEDOM, shift, log_scale.exp()
    )
    np.testing.assert_allclose(Prediction(shift, log_scale).negative_log_likelihood(target), expected)


def test_the_step_likelihood_integrates_to_one():
    network, grid = shaken(Network(Flow(1, 2), 2, 1, 1, 0)), torch.linspace(-12, 12, 900, dtype=torch.float64)

    def density(x):
        frames = torch.stack([x, x.new_tensor(0.3)]).view(1, 2, 1, 1).repeat(1, 1, 2, 1)
        return (
            student.logpdf(0, DEGREES_OF_FREEDOM) - network(Batch(frames, frames[:0, 0]), "open").step
        ).exp()

    network.experts.changes.data.zero_(), network.experts.log_scale_changes.data.zero_()
    with torch.no_grad():
        total = torch.trapezoid(torch.stack([density(x) for x in grid.sinh()]), grid.sinh())
    assert total.item() == pytest.approx(1, abs=0.01)


def test_the_reader_passes_exactly_its_edges_on_the_fused_kernel():
    reader, sources = EdgeGates(2, 3, 7), torch.randn(2, 7, 5)
    reader.attention.backend = "cpu"
    reader.own.data.normal_()
    read, edges, _ = reader(sources, "threshold")
    graphs = reader.logits > 0
    assert not read[~graphs].any()
    torch.testing.assert_close(read, graphs[..., None] * sources[:, None], rtol=5e-3, atol=0)
    assert edges.item() == graphs.sum().item() / 2


def test_a_window_trains_only_its_own_expert():
    network, frames = Network(Flow(2, 1), 3, 2, 2, 0), torch.randn(2, 3, 3, 4)
    other = frames.clone()
    other[:, :, 1] += 1
    first, second = (
        torch.autograd.grad(network(Batch(x, x[:0, 0]), "threshold").step, network.experts.changes)[0]
        for x in (frames, other)
    )
    assert [torch.equal(a, b) for a, b in zip(first, second, strict=True)] == [True, False, True]


def test_independent_experts_share_no_weight():
    network, frames = Network(Flow(2, 1), 3, 2, 2, 0, Design(independent=True)), torch.randn(2, 3, 3, 4)
    other, weights = frames.clone(), [network.experts.first, network.experts.second]
    other[:, :, 1] += 1
    first, second = (
        torch.autograd.grad(network(Batch(x, x[:0, 0]), "threshold").step, weights) for x in (frames, other)
    )
    for one, another in zip(first, second, strict=True):
        assert [torch.equal(a, b) for a, b in zip(one, another, strict=True)] == [True, False, True]


def test_windows_stay_within_their_sequences():
    ends, sequences = window_ends(np.array([3, 5]), 2)
    assert (ends.tolist(), sequences.tolist()) == ([2, 5, 6, 7], [0, 1, 1, 1])
    frames = torch.arange(8.0)[:, None]
    batch = Windows(frames, -frames, 2, torch.zeros(1), []).cut(torch.tensor([[5]]))
    assert (batch.frames.flatten().tolist(), batch.inputs.item()) == ([5, 4, 3], -5)


@pytest.mark.parametrize("seed", range(5))
def test_groups_are_held_out_whole_even_across_regimes(seed):
    torch.manual_seed(seed)
    lengths, regimes, groups = np.full(40, 12), np.arange(40) % 2, np.arange(40) // 4
    train, held_out = split(lengths, regimes, groups, 2)
    assert sorted(torch.cat([*train, *held_out]).tolist()) == window_ends(lengths, 2)[0].tolist()
    assert all(len(ends) for ends in held_out)
    assert not set(groups[torch.cat(train) // 12]) & set(groups[torch.cat(held_out) // 12])


def test_a_single_recording_gives_its_end():
    _, held_out = split(np.array([102, 102]), np.arange(2), np.arange(2), 2)
    assert held_out[0].tolist() == list(range(87, 102))


def test_the_encoder_is_chosen_from_the_data():
    rng = np.random.default_rng(0)
    angle = rng.uniform(0, 6, (6000, 1))
    flat, curved = angle * rng.normal(size=9), np.sin(angle * np.arange(1, 10))
    assert choose_encoder(flat, (9,), 1) == choose_encoder(curved[:500], (9,), 1) == "invertible"
    assert choose_encoder(curved, (9,), 1) == "vae"
    assert choose_encoder(flat, (3, 3), 1) == "convolutional"


def test_only_rounded_or_projected_data_is_jittered():
    rows = np.random.default_rng(0).normal(size=(5000, 2))

    def jitter(rows):
        return fit_preprocessor(rows, rows.shape[1:], 2, "invertible", Trainer(), 0).jitter

    assert jitter(rows).max() < 1e-3
    np.testing.assert_allclose(jitter((5 * rows).round()), 0.1, rtol=0.05)
    wide = np.repeat(rows, 10, 1) + 0.3 * np.random.default_rng(1).normal(size=(5000, 20))
    np.testing.assert_allclose(jitter(wide), 0.3 / np.sqrt(10), rtol=0.05)
