"""Stage 1: short restarts with every edge open, and then the best of them is fitted and pruned."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from crl.mechanisms.autoencoder import LEAST_NOISE, dense
from crl.mechanisms.design import Design
from crl.mechanisms.flow import Flow, Identity
from crl.mechanisms.network import VAE_HISTORY_WEIGHT, Network
from crl.mechanisms.windows import Windows
from crl.training import Figures, Trainer, constant, hold_then_decay

_WINDOWS_A_STEP = 240  # It divides evenly among 2 to 6, 8, 10 or 12 regimes.
_WINDOWS_SCORED = 1500  # So that an evaluation costs only a few training steps.
_ROUNDS = 4  # Of the deep flows. Each can undo one nonlinear layer of the observations.
_DEPTH_PRICE = 0.25  # Nats a latent. A flow of one round extrapolates better, so a deep one must earn it.
_LEAST_HISTORY_WEIGHT = 0.2  # In long sequences few histories are new, but their density steadies the flow.
# Keypoints are nearly linear in what moves, so no kink fixes their rotation. As in ICA, a history that counts
# as independent does. After the start it counts little, or it would mix variables that are truly correlated.
_INDEPENDENT_HISTORY_WEIGHT = 0.04
_LEAST_SHRINKAGE = 0.03  # However much data there is, sparsity must still choose the latents' rotation.
_LEAST_EDGE_PRICE = 0.005  # Nats a window.
# A VAE whose decoder may be precise from the start locks in its first latents, which are mixed.
_FIRST_NOISE = 0.15
_GAUGE_WEIGHT = 0.1  # It fixes what the likelihood leaves free, so it need not be strong.
_LOGIT_WEIGHT = 1e-5  # Just enough to keep a gate from saturating, where it would get no gradient.
_SHRINKAGE = 2  # Over the root of the number of windows, as a lasso's threshold follows the standard error.


class _Phase(NamedTuple):
    name: str
    share: float  # Of `max_steps`.
    rate: float
    gates: str
    schedule: Callable[[float], float] = hold_then_decay
    by_state: bool = False


_START = _Phase("start", 1 / 3, 0.02, "open", constant)
_UNMIX = _Phase("unmix", 3, 0.02, "open", constant)  # A VAE's last pair of latents parts slowly.
_FIT = _Phase("fit", 1, 0.015, "open")
_PRUNE = _Phase("prune", 1 / 3, 0.003, "sample", constant)
_POLISH = _Phase("polish", 1 / 3, 0.003, "threshold")
_GATE = _Phase("gate", 2 / 3, 0.015, "sample", by_state=True)
_SETTLE = _Phase("settle", 1 / 3, 0.003, "threshold", by_state=True)


def expected_steps(kind: str, n_restarts: int, max_steps: int, design: Design) -> int:
    shares = [
        _START.share * len(_depths(kind, n_restarts)),
        *(phase.share for phase in _phases(kind, design)),
    ]
    return math.ceil(max_steps * (sum(shares) + 2 * (kind == "convolutional")))


def _depths(kind: str, n_restarts: int) -> list[int]:
    """The rounds of each start's flow, or 0 without one. The columns themselves leave nothing to restart."""
    return {"vae": [0] * n_restarts, "identity": [0]}.get(kind, [_ROUNDS] * n_restarts + [1])


def _phases(kind: str, design: Design) -> list[_Phase]:
    return [_UNMIX] * (kind == "vae") + [_FIT, _PRUNE, _POLISH] + [_GATE, _SETTLE] * design.by_state


class Fitter:
    """`first_share` is the share of the windows that start a sequence, whose history is new evidence."""

    def __init__(
        self, train: Windows, held_out: Windows, first_share: float, max_steps: int, kind: str, design: Design
    ) -> None:
        self.kind, self.pictures, self.design = kind, kind == "convolutional", design
        self.train, self.max_steps, self.regimes = train, max_steps, len(train.ends)
        self.held_out = held_out.spread(math.ceil(_WINDOWS_SCORED / self.regimes))
        self.history_weight = max(first_share, _LEAST_HISTORY_WEIGHT)
        count = sum(map(len, train.ends))
        self.shrinkage = _SHRINKAGE / math.sqrt(count)
        self.edge_price = max(_LEAST_EDGE_PRICE, math.log(count) / count)
        self.least_noise = torch.zeros(())

    def fit(self, n_latents: int, n_restarts: int, trainer: Trainer) -> Network:
        """Leaves in `trainer` the history of the restart that was kept."""
        features, inputs = self.train.frames.shape[1], self.train.inputs.shape[1]
        starts: list[tuple[float, Network, Trainer]] = []
        for rounds in _depths(self.kind, n_restarts):
            encoder = new_encoder(self.kind, features, n_latents, rounds)
            network = Network(encoder, self.regimes, n_latents, self.train.lag, inputs, self.design)
            attempt = Trainer(f"Restart {len(starts) + 1}: ", trainer.job)
            attempt.steps = trainer.steps
            network.whitening.requires_grad_(not self.pictures)
            self._run(_START, network, attempt)
            score = self._evaluate(network, _START)["score"] + _DEPTH_PRICE * n_latents * (rounds > 1)
            starts.append((score if math.isfinite(score) else math.inf, network, attempt))
        _, network, attempt = min(starts, key=lambda start: (bool(start[2].stop_reason), start[0]))
        trainer.history += attempt.history
        trainer.steps, trainer.stop_reason = attempt.steps, trainer.stop_reason or attempt.stop_reason
        for phase in _phases(self.kind, self.design):
            if phase is _SETTLE:
                self._hold_useful_edges_open(network, trainer)
            self._run(phase, network, trainer)
        return network.requires_grad_(False)

    def _run(self, phase: _Phase, network: Network, trainer: Trainer) -> None:
        reader = network.experts.reader
        reader.shared.requires_grad_(phase is _PRUNE and not self.design.independent)
        reader.own.requires_grad_(phase is _PRUNE)
        network.encoder.requires_grad_(phase is not _GATE)

        def anneal(fraction: float) -> None:
            sharpness = {_START: 0.0, _UNMIX: 0.0, _FIT: min(2 * fraction, 1)}.get(phase, 1.0)
            self.least_noise.fill_(_FIRST_NOISE * (LEAST_NOISE / _FIRST_NOISE) ** sharpness)

        anneal(0)
        trainer.run(
            phase.name,
            network,
            lambda _: self._loss(network, phase, trainer.job.ranks.share(_WINDOWS_A_STEP)),
            lambda: self._evaluate(network, phase),
            steps=math.ceil(phase.share * self.max_steps),
            rate=phase.rate,
            schedule=phase.schedule,
            anneal=anneal,
            keep_best=phase.gates != "sample",
        )

    @torch.no_grad()
    def _hold_useful_edges_open(self, network: Network, trainer: Trainer) -> None:
        """The price of a gate also closes weak edges that are always there. Held-out data finds them."""
        assert network.state_gates is not None
        steady = network.state_gates.steady
        before, tried = steady.clone(), []
        gated = network(self.held_out, "threshold", True).by_latent
        for variable in range(steady.shape[1]):
            steady[:, variable] = True
            tried.append(gated - network(self.held_out, "threshold", True).by_latent)
            steady.copy_(before)
        steady |= trainer.job.ranks.mean(torch.stack(tried, 1)) > 0

    def _loss(self, network: Network, phase: _Phase, windows: int) -> Tensor:
        batch = self.train.draw(math.ceil(windows / self.regimes))
        losses = network(batch, phase.gates, phase.by_state, self.least_noise)
        shrinkage = self.shrinkage if phase.gates == "threshold" else max(self.shrinkage, _LEAST_SHRINKAGE)
        penalty = shrinkage * network.experts.complexity() + _GAUGE_WEIGHT * losses.gauge
        # At first the history counts in full: its density guides the flow past poor optima.
        full = phase is _START and self.kind == "invertible"
        history_weight = 1.0 if full else self._history_weight(phase)
        gates = self.edge_price * losses.edges + _LOGIT_WEIGHT * losses.logits
        return losses.step + history_weight * losses.history + penalty + gates

    def _evaluate(self, network: Network, phase: _Phase) -> Figures:
        gates = "open" if phase.gates == "open" else "threshold"
        losses = network(self.held_out, gates, phase.by_state, self.least_noise)
        edges = (network.experts.reader.ruled_logits > 0).sum().item() / self.regimes
        return {"score": (losses.step + self._history_weight(phase) * losses.history).item(), "edges": edges}

    def _history_weight(self, phase: _Phase) -> float:
        if self.pictures and phase is not _START:
            return _INDEPENDENT_HISTORY_WEIGHT
        return {"vae": VAE_HISTORY_WEIGHT, "identity": 0.0}.get(self.kind, self.history_weight)


def new_encoder(kind: str, features: int, latents: int, rounds: int, kinked: bool = True) -> nn.Module:
    if kind == "vae":
        return dense(features, latents, kinked)
    return Identity() if kind == "identity" else Flow(latents, rounds)
