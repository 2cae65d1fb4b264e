import numpy as np
import pytest

from crl.systems import (
    PATHS,
    BalancedWindowProcess,
    CartPole,
    ContactProcess,
    SparseProcess,
    WindowProcess,
    cart_pole,
    mixing_path,
)
from crl.systems.latent import leak


@pytest.mark.parametrize("family", PATHS)
def test_paths_lie_on_the_simplex_and_visit_each_active_regime(family):
    path = mixing_path(family)
    np.testing.assert_allclose(path.sum(1), 1)
    assert path.min() == 0
    assert (path.max(0) > 0.6).tolist() == [True, False, True, False, True]


def test_windows_follow_the_published_equation():
    process, weights = WindowProcess(), np.array([0.2, 0, 0.5, 0, 0.3])
    sample = process.along([weights], 20_000)
    older, newer, z = sample.latents[:, 0].transpose(1, 0, 2)
    first = process._first + np.tensordot(weights, process._changes, 1)
    noise = np.minimum(z, 5 * z) - leak(newer @ first) - leak(older @ process._second)
    np.testing.assert_allclose(np.cov(np.c_[older, newer, noise / 0.1].T), np.eye(24), atol=0.04)
    np.testing.assert_allclose(np.linalg.norm([process._first, process._second], axis=1), 1)
    one, other = process._rotations
    np.testing.assert_allclose(leak(leak(z) @ one) @ other, sample.observations[:, 0, 2], atol=1e-5)


@pytest.mark.parametrize("kind", [WindowProcess, SparseProcess])
def test_each_regime_changes_one_entry_of_its_own(kind):
    changes = kind(4, 8)._changes
    assert changes.sum((1, 2)).tolist() == [0.5] * 8
    assert changes.sum(0).max() == 0.5


@pytest.mark.parametrize("seed", range(3))
def test_sparse_graphs_are_the_dependencies(seed):
    process = SparseProcess(seed=seed)
    assert process.graphs.sum((1, 2)).tolist() == [25] * 5
    for regime, graph in enumerate(process.graphs):
        newer, older = np.split(np.eye(16), 2, 1)
        first, second = process._drives(older, newer, np.eye(5)[[regime] * 16])
        np.testing.assert_array_equal((first + second).T != 0, graph)
    assert process.pure(5).latents[:, 50:].std((0, 1)).min() > 0.5  # The oscillations last.


def test_balanced_histories_are_standardised_at_every_step():
    process, path = BalancedWindowProcess(), mixing_path("linear", 4)
    history = process.along(path, 7).latents[:, :, :2]
    np.testing.assert_allclose(history.mean(0), 0, atol=1e-6)
    np.testing.assert_allclose(history.std(0), 1, atol=1e-6)
    np.testing.assert_array_equal(process.along(path).latents, WindowProcess().along(path).latents)


@pytest.mark.parametrize("regime", range(3))
def test_the_contacts_graphs_are_the_derivatives(regime):
    process = ContactProcess(seed=regime)
    z = process.pure(1).latents[:1].astype(float)
    history, weights = np.c_[z[0, 1:-1], z[0, :-2]], np.eye(3)[regime]

    def step(history):
        return process._step(history[:, 4:], history[:, :4], weights)

    changes = np.stack([step(history + 1e-7 * nudge) - step(history) for nudge in np.eye(8)], -1)
    graphs = process.local_graphs(z)[0, :, regime]
    np.testing.assert_array_equal(np.abs(changes) > 1e-10, graphs)
    np.testing.assert_array_equal(graphs.any(0), process.graphs[regime])
    np.testing.assert_array_equal(graphs.all(0), np.tile(np.eye(4), 2))


def test_the_shaker_drives_the_next_frame():
    process = ContactProcess(noise=0.02)
    sample = process.along(np.tile([0.5, 0.2, 0.3], (5000, 1)))
    z, shakes = sample.latents[0], sample.inputs[0]
    jolts = z[2:] - process._step(z[:-2], z[1:-1], np.array([0.5, 0.2, 0.3])) - shakes[1:-1]
    np.testing.assert_allclose(np.cov(jolts.T / 0.02), np.eye(4), atol=0.07)


def test_impurity_is_a_mixture():
    process = WindowProcess()
    even, one, other = (process.pure(4, impurity=share).latents for share in (0.8, 0, 0.4))
    np.testing.assert_array_equal(
        even, process._run(np.full((20, 3, 5), 0.2), np.random.default_rng([0, 1])).latents
    )
    assert not np.array_equal(one, other)


def test_the_free_cart_pole_keeps_its_energy_and_momentum():
    state, rates, mass, pole = np.array([[0.0, 0.3]]), np.array([[0.5, 0.0]]), 1.0, 0.1

    def invariants():
        (speed, spin), cosine = rates[0], np.cos(state[0, 1])
        energy = (mass + pole) * speed**2 / 2 + pole * (speed * spin * cosine + 2 / 3 * spin**2 + 10 * cosine)
        return energy, (mass + pole) * speed + pole * spin * cosine

    before = invariants()
    for _ in range(4000):
        rates += 2e-4 * cart_pole.accelerations(state, rates, 0, 10, mass)
        state += 2e-4 * rates
    assert state[0, 1] > 1
    np.testing.assert_allclose(invariants(), before, rtol=2e-3)


def test_the_pole_stays_up_and_the_frames_show_it():
    sample = CartPole().pure(5)
    assert sample.observations.shape == (15, 100, 20, 48)
    assert np.abs(sample.latents[..., 1]).max() < 1
    assert abs(np.corrcoef(sample.latents.reshape(-1, 2).T)[0, 1]) < 0.7
    frame = cart_pole.render(np.array([1.1, 0.5]))
    assert frame[15] @ np.arange(48) / frame[15].sum() == pytest.approx(29, abs=0.01)
    assert frame[8].argmax() == 33


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mixing_path("spiral"), "Unknown path"),
        (lambda: mixing_path("linear", active=[0, 7]), "below 5"),
        (lambda: WindowProcess(mixing="cubic"), "mixing must be"),
        (lambda: SparseProcess(noise=0), "noise must be a positive"),
        (lambda: ContactProcess().local_graphs(np.zeros((9, 4))), r"\[sequence, time, 4\]"),
        (lambda: WindowProcess().along(np.eye(3)), r"\[time, 5\]"),
        (lambda: WindowProcess().along(2 * np.eye(5)), "sum to 1"),
        (lambda: SparseProcess().pure(1, impurity=2), "between 0 and 1"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
