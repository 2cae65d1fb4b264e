"""Chooses between the one-step model and rollouts, where the data allows both.

The measure is how closely each reproduces whole held-out recordings, from their parameters and their start.
The error of a single step would always favour the one-step model on smooth curves, even where its parameters
mean nothing.
"""

from collections.abc import Sequence

import numpy as np
import torch

from crl.parameters.curves.model import CurveModel
from crl.parameters.encoder import Encoder
from crl.parameters.measurements import Measurements, root_mean_square
from crl.parameters.pca import fill_by_pca
from crl.parameters.scaling import Scaling
from crl.parameters.steps import as_tokens
from crl.parameters.transitions import Sizes, Transitions
from crl.parameters.trust import Fold
from crl.parameters.warm_up import warm_up
from crl.training import Trainer

MOST_VARIABLES = 6  # With more, trying rollouts takes longer than the whole one-step fit.
_TRIAL_STEPS, _MOST_TRIED, _MOST_HELD_OUT = 150, 500, 50
_HOPELESS = 0.7  # In units of each variable's spread, as are all errors here.
# Shares of PCA's error. With several tokens less is asked, since that model's graphs separate the parameters.
_ENOUGH_WITH_A_GRAPH, _ENOUGH_ALONE = 0.7, 0.1
# How much more error rollouts may have. They do not start from a measured frame, and they model the noise.
_SLACK_WITH_A_GRAPH, _SLACK_ALONE = 1.1, 2.0
_WORST = 5.0
_STEERED = 0.3  # The share of the steps. An input that is held for two of them still counts.


def is_steered(even: Measurements) -> bool:
    """Whether several variables are driven by an input that keeps changing.

    A controller needs single steps.
    """
    changes = np.concatenate([np.diff(u[:-1], axis=0) != 0 for u in even.inputs])
    return even.values[0].shape[1] > 1 and bool((changes.mean(0) > _STEERED).any())


def try_one_step(
    even: Measurements, sizes: Sizes, state_lag: int, max_steps: int
) -> tuple[float | None, str]:
    """The error that rollouts have to beat, or else None and the reason not to try them."""
    if sizes.outputs > MOST_VARIABLES:
        return None, f"there are over {MOST_VARIABLES} variables"
    rank = torch.randperm(int(even.groups.max()) + 1).numpy()[even.groups]
    count = max(1, min(_MOST_HELD_OUT, (rank.max() + 1) // 4))
    held = even.select(np.flatnonzero(rank < count))
    train = even.select(np.flatnonzero((rank >= count) & (rank < _MOST_TRIED)))

    def by_pca(size: int) -> float:
        return _error(held, fill_by_pca(train, held, size), even)

    if by_pca(sizes.params + 2 * sizes.outputs) > _HOPELESS:
        return None, "no few numbers describe a whole recording"
    error = _error(held, _simulate(train, held, sizes, state_lag, max_steps), even)
    share = error / max(by_pca(sizes.params), 1e-12)
    if share < (_ENOUGH_WITH_A_GRAPH if sizes.tokens > 1 else _ENOUGH_ALONE):
        return None, f"it reproduces held-out recordings with {share:.0%} of PCA's error"
    return error, ""


def prefers_rollouts(folds: Sequence[Fold], data: Measurements, to_beat: float) -> tuple[bool, str]:
    errors = [
        _error(held, model.curves(held), data) for model, _, held, _ in folds if isinstance(model, CurveModel)
    ]
    error = root_mean_square(np.array(errors))
    slack = _SLACK_WITH_A_GRAPH if folds[0].model.sizes.tokens > 1 else _SLACK_ALONE
    if error < min(_HOPELESS, slack * to_beat):
        return (
            True,
            f"it reproduces held-out recordings with {error / to_beat:.0%} of the one-step model's error",
        )
    return (
        False,
        "rollouts reproduce held-out recordings badly"
        if error >= _HOPELESS
        else "rollouts reproduce held-out recordings worse",
    )


def _error(held: Measurements, found: list[np.ndarray], whole: Measurements) -> float:
    errors = held.errors(found, [np.ones(len(t), bool) for t in held.times]) / whole.spread()
    return root_mean_square(errors.clip(-_WORST, _WORST))


def _simulate(
    train: Measurements, held: Measurements, sizes: Sizes, state_lag: int, max_steps: int
) -> list[np.ndarray]:
    """With the encoder's own network, after a short training."""
    lag, scaling = sizes.lag, Scaling.fit(*as_tokens(train, sizes), sizes.lag, state_lag)
    learnt, tried = (scaling.transitions(*as_tokens(part, sizes), part.groups) for part in (train, held))
    encoder = Encoder(sizes)
    warm_up(
        encoder,
        learnt,
        tried.thin(torch.arange(tried.n_recordings), 100),
        Trainer(),
        min(_TRIAL_STEPS, max_steps),
    )
    params, (states, inputs) = encoder.infer(tried).mean[held.groups], as_tokens(held, sizes)
    drives = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, inputs)), batch_first=True).mT.numpy()
    frames = list(np.stack([x[:lag] for x in states], 1))
    low, high = (
        scaling.states.center[..., 0] + sign * 4 * _WORST * scaling.states.spread[..., 0] for sign in (-1, 1)
    )
    for t in range(drives.shape[2] - lag + 1):
        tokens, known, linear = scaling.read(np.stack(frames[-lag:], -1), drives[..., t : t + lag])
        with torch.no_grad():
            evidence = encoder(Transitions(tokens, known, torch.zeros(linear.shape), torch.ones(len(held))))
        change = ((params[:, None] @ evidence.slopes)[:, 0] - evidence.residual).numpy().reshape(linear.shape)
        frames.append(np.nan_to_num(frames[-1] + linear + scaling.unit * change).clip(low, high))
    whole = np.stack(frames, 1).reshape(len(held), len(frames), -1)
    return [x[: len(t)] for x, t in zip(whole, held.times, strict=True)]
