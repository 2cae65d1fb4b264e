"""Logs of driven springs, as a controls engineer would have them."""

import numpy as np


def springs(count, seed, steps=31, delay=0, law=None, resets=0.0, gains=(0.5, 2), push=2.0):
    """A stiffness and an input's gain, which both act on the speed alone."""
    rng = np.random.default_rng(seed)
    truth = np.column_stack([rng.uniform(0.5, 3, count), rng.uniform(*gains, count)])
    X, U, dones = (
        [rng.normal(size=(count, 2))],
        rng.uniform(-push, push, (count, steps)),
        rng.random((count, steps)) < resets,
    )
    for t in range(steps):
        x, v = X[-1].T
        U[:, t] = U[:, t] if law is None else law(x, v)
        v = v + 0.1 * (-truth[:, 0] * x - 0.1 * v + truth[:, 1] * U[:, t - delay] * (t >= delay))
        X.append(np.where(dones[:, t, None], rng.normal(size=(count, 2)), np.c_[x + 0.1 * v, v]))
    return np.stack(X[:-1], 1), U, dones, truth
