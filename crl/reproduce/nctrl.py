"""The poster's baseline, NCTRL (Song et al., 2023), which finds regimes without labels and only switches.

NCTRL takes its regimes from an autoregressive hidden Markov model of the observations. Its VAE receives those
regimes and gives nothing back, so it bears on no weight and is left out.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn

from crl.mechanisms.switching import hard_switching, soft_switching
from crl.reproduce.least_squares import LinearLatents
from crl.training import Trainer, isolated
from crl.validation import Floats

_WIDTH, _STRETCH, _BATCH, _MOST_SCORED = 64, 40, 12, 1000
_STEPS, _RATE, _HELD_OUT_SHARE, _MOST_HELD_OUT = 1000, 0.005, 0.15, 50
# A logit. Were it learnt, the states would flicker to fit the shape of the noise, and find no regime.
_STAY = 10.0


class _HiddenMarkovModel(nn.Module):
    """One perceptron gives every state's Gaussian for the next frame."""

    def __init__(self, sources: int, features: int, states: int) -> None:
        super().__init__()
        self.emissions = nn.Sequential(
            nn.Linear(sources, _WIDTH),
            nn.LeakyReLU(0.2),
            nn.Linear(_WIDTH, _WIDTH),
            nn.LeakyReLU(0.2),
            nn.Linear(_WIDTH, states * 2 * features),
        )
        self.moves = (_STAY * torch.eye(states)).log_softmax(1)

    def log_likelihood(self, past: Tensor, present: Tensor) -> Tensor:
        """From [stretch, time, ...] to [stretch, time, state], up to a constant."""
        mean, log_scale = self.emissions(past).unflatten(2, (len(self.moves), 2, -1)).unbind(3)
        return -(((present[:, :, None] - mean) / log_scale.exp()).square() / 2 + log_scale).sum(3)

    def forward(self, past: Tensor, present: Tensor, pooled: bool) -> Tensor:
        """The negative log-likelihood of a step, with the states summed out or, if `pooled`, under each."""
        if pooled:
            return -self.log_likelihood(past, present).mean()
        total, *later = self.log_likelihood(past, present).unbind(1)
        for step in later:
            total = (total[..., None] + self.moves).logsumexp(1) + step
        return -total.logsumexp(1).mean() / past.shape[1]


class NCTRL:
    """It trains on stretches of consecutive steps. The labels then only name the states that it has found.

    `accuracy` is the share of the training steps whose stretch is likeliest under their own regime's state.
    """

    def __init__(self, latents: LinearLatents, seed: int) -> None:
        self._latents, states = latents, latents.regimes.max() + 1
        steps = np.arange(len(latents.past) // _STRETCH * _STRETCH).reshape(-1, _STRETCH)
        steps = np.random.default_rng(seed).permutation(steps)
        held = min(max(int(_HELD_OUT_SHARE * len(steps)), 1), _MOST_HELD_OUT)
        with isolated(seed):
            past, present = (torch.tensor(part[steps]).float() for part in (latents.past, latents.present))
            self._model = model = _HiddenMarkovModel(past.shape[2], present.shape[2], states)

            def loss(pooled: bool, _: None) -> Tensor:
                batch = torch.randint(held, len(steps), (_BATCH,))
                return model(past[batch], present[batch], pooled)

            def evaluate(pooled: bool) -> dict[str, float]:
                return {"score": model(past[:held], present[:held], pooled).item()}

            # All states first learn from all the data, or the one that starts best would take it all.
            for pooled in (True, False):
                calls = partial(loss, pooled), partial(evaluate, pooled)
                Trainer().run("regimes", model, *calls, steps=_STEPS, rate=_RATE)

        steps, counts = steps[:_MOST_SCORED], np.zeros((states, states))
        found = self._log_likelihood(latents.past[steps], latents.present[steps]).sum(1).argmax(1)
        np.add.at(counts, (latents.regimes[steps], found[:, None]), 1)
        regimes, self._states = linear_sum_assignment(counts, maximize=True)
        self.accuracy = counts[regimes, self._states].sum() / counts.sum()

    def mixing(self, x: Any, inputs: Any = None, active: Any = None) -> dict[str, Floats]:
        """The weights [time, regime]: the most probable path, and each regime's probability."""
        past, present, chosen, unseen = self._latents.read_path(x, inputs, active)
        evidence = self._log_likelihood(past, present)[..., self._states[chosen]]
        evidence = np.pad(evidence, ((0, 0), (unseen, 0), (0, 0)))
        return {"nctrl": hard_switching(evidence), "nctrl, soft": soft_switching(evidence)}

    @torch.no_grad()
    def _log_likelihood(self, past: Floats, present: Floats) -> Floats:
        parts = (torch.tensor(part, dtype=torch.float32) for part in (past, present))
        return self._model.log_likelihood(*parts).double().numpy()
