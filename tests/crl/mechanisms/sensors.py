"""A simulated sensor on people who sit, stand, walk and hop.

Sitting and standing differ only by an offset.
"""

import numpy as np

NAMES = np.array(["hop", "sit", "stand", "walk"])
ORDER = ["stand", "sit", "walk", "hop", "sit", "stand", "hop", "walk"]


def person(seed, order=ORDER, frames=250):
    """A recording [time, 3] and its labels. Each person has an offset, a pace and a vigour of their own."""
    rng, parts = np.random.default_rng(seed), []
    offset, (pace, vigour) = 0.25 * rng.normal(size=3), np.exp(0.1 * rng.normal(size=2))
    for name in order:
        x = 0.02 * vigour * rng.normal(size=(frames, 3)) + offset + 0.03 * rng.normal(size=3)
        x[:, 0] += 0.6 * (name == "sit")
        if name in ("walk", "hop"):
            phase = np.cumsum(rng.normal(0.3 * pace, 0.02, frames))[:, None] + [0, 1, 2] * np.array(
                1 if name == "walk" else -1
            )
            x += vigour * (np.sin(phase) + 0.3 * np.sin(3 * phase) + 0.1 * rng.normal(size=x.shape))
        parts.append(x)
    return np.concatenate(parts), np.repeat(order, frames)
