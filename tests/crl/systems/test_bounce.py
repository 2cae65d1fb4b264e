import numpy as np
import pytest
from numpy.testing import assert_allclose

from crl.systems import bounce, simulate
from crl.systems.bounce import DT, RADIUS_PER_MASS


@pytest.fixture(scope="module")
def simulation():
    return simulate("bounce", 300)


def box_with(*balls):
    """Return one box that holds `balls`, with the others at rest along its floor."""
    resting = [[0.1 + 0.2 * i, 0.1, 0, 0] for i in range(len(balls), bounce.N_BALLS)]
    return np.array([[*balls, *resting]], dtype=float)


def test_energy_is_conserved(simulation):
    energy = np.einsum("nb,ntbf->nt", simulation.parameters, simulation.states[..., 2:] ** 2)
    assert_allclose(energy / energy[:, :1], 1, rtol=1e-5)


def test_momentum_is_conserved_away_from_the_walls():
    rng = np.random.default_rng(0)
    mass = rng.uniform(0.9, 1.1, (200, 5))
    cross = 0.5 + 0.135 * np.array([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]])
    velocity = rng.uniform(-1.5, 1.5, (200, 5, 2))
    after = bounce.step(np.concatenate([np.broadcast_to(cross, velocity.shape), velocity], axis=-1), mass)
    change = after[..., 2:] - velocity
    assert change.any(axis=(1, 2)).mean() > 0.5
    assert_allclose(np.einsum("nb,nbf->nf", mass, change), 0, atol=1e-12)


def test_balls_stay_apart_and_inside_the_box(simulation):
    position, radius = simulation.states[..., :2], RADIUS_PER_MASS * simulation.parameters[:, None]
    assert np.all(np.minimum(position, 1 - position) > radius[..., None] - 1e-6)
    i, j = np.triu_indices(bounce.N_BALLS, k=1)
    distance = np.linalg.norm(position[:, :, i] - position[:, :, j], axis=-1)
    assert np.all(distance > radius[..., i] + radius[..., j] - 1e-6)


def test_a_head_on_collision_happens_at_its_exact_time():
    contact = RADIUS_PER_MASS * (1.5 + 0.5)
    before = box_with([0.4 - DT / 4, 0.6, 1, 0], [0.4 + contact, 0.6, 0, 0])
    after = bounce.step(before, np.array([[1.5, 0.5, 1, 1, 1]]))
    # The speeds become (m1 - m2) / (m1 + m2) and 2·m1 / (m1 + m2), for three quarters of the step.
    expected = box_with([0.4 + 0.5 * 0.75 * DT, 0.6, 0.5, 0], [0.4 + contact + 1.5 * 0.75 * DT, 0.6, 1.5, 0])
    assert_allclose(after, expected, atol=1e-12)


def test_a_ball_sent_into_a_corner_comes_back():
    place = 1 - RADIUS_PER_MASS - DT / 2
    after = bounce.step(box_with([place, place, 1, 1]), np.ones((1, 5)))
    assert_allclose(after, box_with([place, place, -1, -1]), atol=1e-12)


def test_running_backwards_retraces_a_step(simulation):
    reverse = np.array([1, 1, -1, -1])
    state, mass = simulation.states[:, 0].astype(float), simulation.parameters.astype(float)
    assert_allclose(bounce.step(bounce.step(state, mass) * reverse, mass) * reverse, state, atol=1e-9)


def test_influence_follows_the_order_of_collisions(simulation):
    # If a hits b and b then hits c, c depends on a but a does not depend on c.
    between_balls = simulation.graphs[..., : bounce.N_BALLS]
    assert np.any(between_balls & ~between_balls.swapaxes(-1, -2))


def test_collisions_are_rare_in_a_step_and_common_in_a_trajectory(simulation):
    collides = simulation.graphs[..., bounce.N_BALLS :].any(axis=-1)
    assert 0.1 < collides.mean() < 0.2
    assert np.mean(collides.sum(axis=1) >= 3) > 0.97


def test_masses_are_a_truncated_normal(simulation):
    mass = simulation.parameters
    assert 0.4 <= mass.min() < mass.max() <= 1.6
    assert (mass.mean(), mass.std()) == pytest.approx((1, 0.2), abs=0.02)


def test_a_ball_wider_than_the_box_is_refused():
    with pytest.raises(ValueError, match="wedged"):
        bounce.step(box_with([0.5, 0.5, 1, 0]), np.array([[20.0, 1, 1, 1, 1]]))
