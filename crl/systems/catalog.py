"""Run a system by name."""

import numpy as np

from crl.systems import bounce, dual_particle, local_particle, motor, oscillator, predator_prey, springs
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
}

SYSTEMS: tuple[str, ...] = tuple(_MODULES)
"""The names that `simulate` takes."""


def simulate(system: str, n_trajectories: int, *, n_steps: int | None = None, seed: int = 0) -> Simulation:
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
    return module.run(np.random.default_rng(seed), n_trajectories, n_steps)
