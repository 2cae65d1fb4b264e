"""Times what a fitted model does: rollouts beside a perceptron's, and `mixing`. It prints Markdown.

The weights do not bear on the time of a rollout, so the fits are short.
"""

import time
import warnings
from collections.abc import Callable, Iterator
from statistics import median

import numpy as np
import torch
from torch import nn

import crl

from .markdown import machine, milliseconds, table
from .timing import in_turns

STEPS, HOUR = 20, 180_000


def pendulums(count: int) -> tuple[np.ndarray, np.ndarray]:
    """The cosine, sine and speed of driven pendulums, and their torques."""
    rng, frames = np.random.default_rng(0), []
    (length, angle, speed), torques = (
        rng.uniform(0.7, 1.3, (3, count)),
        rng.uniform(-2, 2, (count, STEPS + 1, 1)),
    )
    for torque in torques[..., 0].T:
        frames.append(np.column_stack([np.cos(angle), np.sin(angle), speed]))
        speed = speed + 0.05 * (15 * np.sin(angle) + 3 * torque / length) / length
        angle = angle + 0.05 * speed
    return np.stack(frames, 1), torques


def rollouts(model: crl.ParameterVAE, batch: int, gradients: bool) -> list[str]:
    """One call of `rollout`, and a loop over `dynamics()`, beside the same loop over a perceptron."""
    states, torques = (torch.tensor(part).float() for part in pendulums(batch))
    params, pushes, dynamics = torch.zeros(batch, 2), torques.requires_grad_(gradients), model.dynamics()
    network = nn.Sequential(nn.Linear(6, 128), nn.SiLU(), nn.Linear(128, 128), nn.SiLU(), nn.Linear(128, 3))
    network.requires_grad_(False)

    def loop(step: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> torch.Tensor:
        frames = [states[:, 0]]
        for t in range(STEPS):
            frames.append(step(frames[-1], pushes[:, t]))
        return torch.stack(frames[1:], 1)

    def timed(roll: Callable[[], torch.Tensor]) -> Callable[[], object]:
        return (lambda: torch.autograd.grad(roll().sum(), pushes)) if gradients else torch.no_grad()(roll)

    rolls = {
        "rollout": lambda: model.rollout(states[:, :1], params, STEPS, pushes),
        "module": lambda: loop(lambda x, push: dynamics(x[:, None], params, push[:, None])),
        "perceptron": lambda: loop(lambda x, push: x + network(torch.cat([x, params, push], 1))),
    }
    times = in_turns({name: timed(roll) for name, roll in rolls.items()}, settles=True)
    *ours, other = map(median, times.values())
    ratios = [f"{own / other:.2f}" for own in ours]
    return [str(batch), "yes" if gradients else "no", *map(milliseconds, (*ours, other)), *ratios]


def mixing() -> Iterator[list[str]]:
    """On oscillators that switch every 1,000 frames, with more noise than the experts were fitted to."""
    for regimes, lengths in ((3, [6000]), (12, [6000, HOUR]), (48, [6000])):
        process, rng = crl.systems.SparseProcess(n_regimes=regimes), np.random.default_rng(0)
        train = process.pure(4)
        model = crl.MechanismMoE(n_restarts=1, max_steps=60).fit(train.observations, train.regimes)
        for frames in lengths:
            x = process.along(
                np.eye(regimes)[rng.integers(regimes, size=frames // 1000)].repeat(1000, 0)
            ).observations[0]
            x, seconds = x + 0.1 * rng.normal(size=x.shape), []
            for part, causal in ((x, False), (x[:2000], True)):
                start = time.perf_counter()
                model.mixing(part, causal=causal)
                seconds.append(time.perf_counter() - start)
            yield [str(regimes), f"{frames:,}", f"{seconds[0]:.2f}", milliseconds(seconds[1] / 2000)]


def main() -> None:
    warnings.simplefilter("ignore")
    lines = [machine(), "", *table(["regimes", "frames", "mixing, s", "causal, ms a frame"], list(mixing()))]
    states, torques = pendulums(100)
    model = crl.ParameterVAE(2, lag=1, n_restarts=1, max_steps=50).fit(states, inputs=torques)
    torch.set_num_threads(1)
    rows = [rollouts(model, batch, gradients) for gradients in (False, True) for batch in (1, 500)]
    header = ["batch", "gradients", "rollout, ms", "module, ms", "perceptron, ms"]
    header += ["rollout's ratio", "module's ratio"]
    print("\n".join([*lines, "", f"{STEPS} steps, on one thread:", "", *table(header, rows)]))


if __name__ == "__main__":
    main()
