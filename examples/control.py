"""Learns a family of pendulums from Gymnasium episodes, and then steers new ones while it identifies them.

Each pendulum has a mass and a length of its own, and must hold a series of angles near the upright. The same
model-predictive controller runs with four models. docs/tutorial-control.md walks through it.
"""

import argparse
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import gymnasium
import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

import crl

MASSES, LENGTHS = (0.4, 2.0), (0.6, 1.4)
TORQUE, STEP, TOP_SPEED = 15.0, 0.1, 30.0
FALLEN = 1.5  # The angle at which an episode is lost.
EPISODE, HOLD = 60, 15  # Its steps, and those at one goal.
HORIZON, ITERATIONS = 4, 2
SPEED_COST, CHANGE_COST = 0.05, 0.002  # Weights beside the angle's error, before squaring.

Step = Callable[[Tensor, Tensor, Tensor], Tensor]  # From states, parameters and torques to the next states.


class Pendulums:
    """Several of Gymnasium's pendulums side by side. A state is the angle from the upright, and its speed."""

    def __init__(self, count: int, seed: int) -> None:
        self.rng = np.random.default_rng(seed)
        lowest, highest = np.log([MASSES, LENGTHS]).T
        self.constants = np.exp(self.rng.uniform(lowest, highest, (count, 2)))
        self.worlds: list[Any] = [gymnasium.make("Pendulum-v1").unwrapped for _ in range(count)]
        for world, (mass, length) in zip(self.worlds, self.constants, strict=True):
            world.m, world.l, world.max_torque, world.max_speed, world.dt = (
                mass,
                length,
                TORQUE,
                TOP_SPEED,
                STEP,
            )
        self.states = np.zeros((count, 2))
        self.reset(np.ones(count, bool))

    def reset(self, chosen: np.ndarray, reach: float = 0.3) -> None:
        for n in np.flatnonzero(chosen):
            options = {"x_init": reach, "y_init": 3 * reach}
            self.states[n] = _state(
                self.worlds[n].reset(seed=int(self.rng.integers(2**31)), options=options)[0]
            )

    def step(self, torques: np.ndarray) -> None:
        self.states = np.array(
            [_state(world.step([torque])[0]) for world, torque in zip(self.worlds, torques, strict=True)]
        )


def _state(observation: np.ndarray) -> list[float]:
    cosine, sine, speed = observation
    return [np.arctan2(sine, cosine), speed]


class Log(NamedTuple):
    states: np.ndarray  # [pendulum, time, 2]
    torques: np.ndarray  # [pendulum, time]
    dones: np.ndarray  # [pendulum, time]: whether a reset follows that frame.


def collect(count: int, seed: int, steps: int = 60) -> Log:
    """A rough feedback law with much noise, which keeps them up for a while. One that has fallen is reset."""
    pendulums, rows = Pendulums(count, seed), []
    for _ in range(steps):
        states = pendulums.states.copy()
        torques = (-states @ [8, 0.8] + pendulums.rng.normal(0, 3, count)).clip(-TORQUE, TORQUE)
        rows.append((states, torques, dones := np.abs(states[:, 0]) > FALLEN))
        pendulums.step(torques)
        pendulums.reset(dones, 0.8)
    return Log(*(np.stack(part, 1) for part in zip(*rows, strict=True)))


class Model(Protocol):
    def step(self, states: Tensor, params: Tensor, torques: Tensor) -> Tensor: ...

    def start(self, pendulums: Pendulums) -> Tensor:
        """The parameters before any step was seen."""

    def observe(self, states: np.ndarray, torques: np.ndarray, following: np.ndarray) -> Tensor:
        """The parameters after one more transition."""


class WorldModel:
    def __init__(self, log: Log, seed: int, steps: int) -> None:
        self.model = crl.ParameterVAE(2, lag=1, seed=seed, max_steps=steps).fit(
            log.states, inputs=log.torques, dones=log.dones
        )
        self.dynamics = self.model.dynamics()

    def step(self, states: Tensor, params: Tensor, torques: Tensor) -> Tensor:
        return self.dynamics(states[:, None], params, torques[:, None, None])

    def start(self, pendulums: Pendulums) -> Tensor:
        self.tracker = self.model.tracker()
        return torch.tensor(self.tracker.params).expand(len(pendulums.states), -1)

    def observe(self, states: np.ndarray, torques: np.ndarray, following: np.ndarray) -> Tensor:
        return torch.tensor(self.tracker.update(states, following, torques))


class TrueModel:
    def step(self, states: Tensor, params: Tensor, torques: Tensor) -> Tensor:
        (angle, speed), (mass, length) = states.T, params.T
        speed = speed + STEP * (15 / length * angle.sin() + 3 / (mass * length**2) * torques)
        return torch.stack([angle + STEP * speed, speed], 1)

    def start(self, pendulums: Pendulums) -> Tensor:
        self.params = torch.tensor(pendulums.constants)
        return self.params

    def observe(self, states: np.ndarray, torques: np.ndarray, following: np.ndarray) -> Tensor:
        return self.params


class Perceptron:
    """Two hidden layers of 128. With `latents`, it also fits so many numbers to each pendulum."""

    def __init__(self, log: Log, latents: int, seed: int, steps: int) -> None:
        torch.manual_seed(seed)
        owners, times = np.nonzero(~log.dones[:, :-1])
        states, following, torques = (
            torch.tensor(part)
            for part in (log.states[owners, times], log.states[owners, times + 1], log.torques[owners, times])
        )
        self.spread, self.unit, self.latents = states.std(0), (following - states).std(0), latents
        self.network = nn.Sequential(
            nn.Linear(3 + latents, 128), nn.SiLU(), nn.Linear(128, 128), nn.SiLU(), nn.Linear(128, 2)
        )
        codes = nn.Parameter(0.01 * torch.randn(len(log.states), latents))
        optimizer = torch.optim.Adam([{"params": list(self.network.parameters())}, {"params": [codes]}])
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [5e-3, 3e-2], total_steps=steps)
        for rows in torch.randint(len(states), (steps, 256)):
            own = codes[owners[rows]]
            loss = self._errors(states[rows], own, torques[rows], following[rows]).square().mean()
            optimizer.zero_grad()
            (loss + 1e-4 * own.square().sum(1).mean()).backward()
            optimizer.step()
            schedule.step()
        self.network.requires_grad_(False)
        self.prior = codes.detach().mean(0).double()

    def step(self, states: Tensor, params: Tensor, torques: Tensor) -> Tensor:
        known = torch.cat([states / self.spread, params, torques[:, None] / (TORQUE / 3)], 1)
        return states + self.unit * self.network(known.float())

    def start(self, pendulums: Pendulums) -> Tensor:
        self.params, self.seen = self.prior.repeat(len(pendulums.states), 1), list[list[Tensor]]()
        return self.params

    def observe(self, states: np.ndarray, torques: np.ndarray, following: np.ndarray) -> Tensor:
        """Gauss-Newton steps on all the transitions so far."""
        self.seen.append(list(map(torch.tensor, (states, torques, following))))
        before, pushes, after = (torch.stack(part, 1).flatten(0, 1) for part in zip(*self.seen, strict=True))

        def errors(params: Tensor) -> Tensor:
            own = self._errors(before, params.repeat_interleave(len(self.seen), 0), pushes, after)
            return torch.cat([own.view(len(params), -1), 0.01 * (params - self.prior)], 1)

        for _ in range(3 * bool(self.latents)):
            now = errors(self.params)
            slopes = torch.stack(
                [(errors(self.params + nudge) - now) / 1e-2 for nudge in 1e-2 * torch.eye(self.latents)], 2
            )
            self.params = self.params - torch.linalg.lstsq(slopes, now[..., None]).solution[..., 0].clamp(
                -0.5, 0.5
            )
        return self.params

    def _errors(self, states: Tensor, params: Tensor, torques: Tensor, following: Tensor) -> Tensor:
        return (self.step(states, params, torques) - following) / self.unit


def plan(step: Step, states: Tensor, params: Tensor, goals: Tensor, torques: Tensor) -> Tensor:
    """Improves `torques` [pendulum, time] by Gauss-Newton steps, with the gradients of the model."""
    count, terms = len(states), 2 * HORIZON
    changes = CHANGE_COST * torch.eye(HORIZON, dtype=torch.float64).diff(dim=0)
    for _ in range(ITERATIONS):
        # Each term of the cost has a copy of the plan, so that one backward pass gives the whole Jacobian.
        plans = torques.repeat(terms, 1).requires_grad_()
        now, errors = states.repeat(terms, 1), []
        for torque in plans.T:
            now = step(now, params.repeat(terms, 1), torque)
            errors += [now[:, 0] - goals.repeat(terms), SPEED_COST * now[:, 1]]
        own = torch.stack(errors).view(terms, terms, count).diagonal()
        slopes = torch.autograd.grad(own.sum(), plans)[0].view(terms, count, HORIZON).transpose(0, 1)
        curvature = slopes.mT @ slopes + changes.T @ changes + 1e-7 * torch.eye(HORIZON)
        gradient = slopes.mT @ own.detach()[..., None] + changes.T @ changes @ torques[..., None]
        torques = (torques - torch.linalg.solve(curvature, gradient)[..., 0]).clamp(-TORQUE, TORQUE)
    return torques


def control(model: Model, count: int, seed: int) -> dict[str, float]:
    """The return is minus the sum of the squared errors of the angle.

    A fallen pendulum stays at its last cost.
    """
    pendulums = Pendulums(count, seed)
    goals = pendulums.rng.uniform(-0.5, 0.5, (EPISODE // HOLD, count)).repeat(HOLD, 0)
    params, torques = model.start(pendulums), torch.zeros(count, HORIZON, dtype=torch.float64)
    costs, fallen, total = np.zeros(count), np.zeros(count, bool), 0.0
    for goal in goals:
        states = pendulums.states.copy()
        torques = plan(model.step, torch.tensor(states), params, torch.tensor(goal), torques)
        pendulums.step(pushes := torques[:, 0].numpy())
        params = model.observe(states, pushes, pendulums.states)
        costs = np.where(fallen, costs, (pendulums.states[:, 0] - goal) ** 2)
        fallen |= np.abs(pendulums.states[:, 0]) > FALLEN
        pendulums.reset(fallen)
        total, torques = total - costs.mean(), torch.cat([torques[:, 1:], torques[:, -1:]], 1)
    return {"return": total, "fallen": float(fallen.mean())}


def main(arguments: Sequence[str] | None = None) -> pd.DataFrame:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--episodes", type=int, default=300, help="to learn from")
    parser.add_argument("--systems", type=int, default=50, help="to control")
    parser.add_argument(
        "--steps", type=int, default=3000, help="of training; the perceptrons take three times as many"
    )
    options, rows = parser.parse_args(arguments), []
    for seed in options.seeds:
        log = collect(options.episodes, seed)
        models: dict[str, Model] = {
            "true model": TrueModel(),
            "ParameterVAE": WorldModel(log, seed, options.steps),
            "MLP with a latent": Perceptron(log, 2, seed, 3 * options.steps),
            "pooled MLP": Perceptron(log, 0, seed, 3 * options.steps),
        }
        table = pd.DataFrame(
            [
                {"seed": seed, "model": name, **control(model, options.systems, 1000 + seed)}
                for name, model in models.items()
            ]
        )
        best, *_, pooled = table["return"]
        rows.append(table.assign(**{"share of the way": (table["return"] - pooled) / (best - pooled)}))
        print(rows[-1].round(3).to_string(index=False), flush=True)
    return pd.concat(rows)


if __name__ == "__main__":
    main()
