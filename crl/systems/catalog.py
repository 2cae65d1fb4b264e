"""Run a system by name."""

from dataclasses import replace
from numbers import Real

import numpy as np

from crl.systems import (
    bounce,
    dual_particle,
    genes,
    local_particle,
    motor,
    oscillator,
    predator_prey,
    rotors,
    springs,
    tanks,
    wind,
)
from crl.systems.simulation import Simulation
from crl.validation import check_integer

_MODULES = {
    "dual_particle": dual_particle,
    "local_particle": local_particle,
    "springs": springs,
    "bounce": bounce,
    "predator_prey": predator_prey,
    "motor": motor,
    "oscillator": oscillator,
    "rotors": rotors,
    "genes": genes,
    "wind": wind,
    "tanks": tanks,
}

SYSTEMS: tuple[str, ...] = tuple(_MODULES)
"""The names that `simulate` takes."""


_TRAJECTORIES_FOR_SCALE = 500


def simulate(
    system: str,
    n_trajectories: int,
    *,
    n_steps: int | None = None,
    seed: int = 0,
    measurement_noise: float = 0.0,
    process_noise: float = 0.0,
) -> Simulation:
    """Simulate trajectories, each with its own parameters and starting state.

    Parameters
    ----------
    system : str
        One of `SYSTEMS`.
    n_trajectories : int
    n_steps : int, optional
        The length of the time axis, starting frame included. Each system has its own default.
    seed : int
        The same arguments give the same simulation. No global generator is used.
    measurement_noise : float
        Gaussian noise that is added to the record, as a share of each variable's standard deviation.
    process_noise : float
        Gaussian noise that is added to the state after each step, and so changes all later frames. It is a
        share of the standard deviation of each variable's step.

    Examples
    --------
    >>> springs = simulate("springs", 100)
    >>> springs.states.shape, springs.parameters.shape, springs.graphs.shape
    ((100, 24, 4, 4), (100, 6), (100, 23, 4, 10))
    """
    if system not in SYSTEMS:
        raise ValueError(f"Unknown system {system!r}. Choose one of: {', '.join(SYSTEMS)}.")
    module = _MODULES[system]
    if n_steps is None:
        n_steps = module.N_STEPS
    check_integer("n_trajectories", n_trajectories, minimum=1)
    check_integer("n_steps", n_steps, minimum=module.LAG + 1)
    check_integer("seed", seed, minimum=0)
    for name, share in (("measurement_noise", measurement_noise), ("process_noise", process_noise)):
        if not isinstance(share, Real) or not 0 <= share <= 1:
            raise ValueError(f"{name} must be a share from 0 to 1, such as 0.05, got {share!r}.")
    if not (measurement_noise or process_noise):
        return module.run(np.random.default_rng(seed), n_trajectories, n_steps, None)

    # The noise has one size for all seeds and lengths, and leaves each seed its parameters and starts.
    clean = module.run(np.random.default_rng(0), _TRAJECTORIES_FOR_SCALE, module.N_STEPS, None).states
    kicks, errors = np.random.default_rng([seed, 1]).standard_normal(
        (2, n_trajectories, n_steps, *clean.shape[2:])
    )
    kicks *= process_noise * np.diff(clean, axis=1).std((0, 1))
    simulation = module.run(np.random.default_rng(seed), n_trajectories, n_steps, kicks)
    measured = simulation.states + measurement_noise * clean.std((0, 1)) * errors
    return replace(simulation, states=measured.astype(np.float32))
