"""Trains all members of the ensemble at once, each by the marginal likelihood of its own recordings."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from crl.parameters.align import sparsest_remix
from crl.parameters.curves.evidence import (
    CANDIDATES,
    Belief,
    Ensemble,
    Evidence,
    Linearised,
    linearise,
    weigh,
)
from crl.parameters.curves.network import Rollouts
from crl.parameters.curves.noise import Noise
from crl.parameters.curves.units import Batch
from crl.parameters.decoders import FREE
from crl.parameters.outcome import NLL
from crl.training import Figures, Trainer, constant

_STEPS, _STEPS_FOR_MANY, _MANY = 300, 600, 64  # Recordings.
_RATE = 0.02
_BATCH, _CURVES_IN_A_BATCH = 16, 64  # Recordings, and their variables.
# Shares of the steps. The gates are sampled in that share of the last.
_PHASES, _SAMPLED = (0.4, 0.3, 0.3), 0.5
_EDGE_PRICE = 0.01  # In nats for each value of the edge's token.
_SHRINKAGE = 0.1  # Likewise, for a unit of the weights on an edge. It empties the edges that are idle.
_DOUBTFUL = 0.15  # Likewise. An edge that is worth more stays, with the logit below.
_SETTLED, _MOST_EDGES_TRIED = 40.0, 120
_NOISE_STEPS = 25
_SMALL_START = -3.0


class _Learner(nn.Module):
    """Keeps each recording's posterior from one visit to the next."""

    mean: Tensor
    root: Tensor

    def __init__(self, ensemble: Ensemble, recordings: int) -> None:
        super().__init__()
        self.rollouts = ensemble.rollouts
        self.noise = Noise(self.rollouts.members, self.rollouts.sizes.outputs, tied=True)
        mean = torch.zeros(
            ensemble.rollouts.members, recordings, ensemble.rollouts.latents, dtype=torch.float64
        )
        self.register_buffer("mean", mean)
        self.register_buffer("root", torch.diag_embed(mean + 0.5))

    @torch.no_grad()
    def align(self) -> None:
        """Turns the parameters so that each acts on few tokens. No curve changes, and nor does the prior."""
        tokens, count, weights = (
            self.rollouts.sizes.tokens,
            self.rollouts.sizes.params,
            self.rollouts.parameter_weights(),
        )
        for member in self.rollouts.free[:, 0].nonzero()[:, 0] if tokens > 1 and count > 1 else ():
            by_token = torch.cat([w[member].unflatten(0, (tokens, -1)) for w in weights], 1)
            slopes = torch.linalg.qr(by_token).R.permute(2, 0, 1)  # Fewer numbers, with the same norms.
            left, _, right = torch.linalg.svd(nn.functional.normalize(sparsest_remix(slopes[None])))
            turn = left @ right
            for weight in weights:
                weight[member] = weight[member] @ turn.T
            self.mean[member, :, :count] = self.mean[member, :, :count] @ turn.T.double()
            self.root[member, :, :count] = turn.double() @ self.root[member, :, :count]


def count_steps(recordings: int, max_steps: int) -> int:
    return min(_STEPS if recordings < _MANY else _STEPS_FOR_MANY, max_steps)


def train(ensemble: Ensemble, batch: Batch, shown: Tensor, trainer: Trainer, max_steps: int) -> None:
    """`shown` is bool [member, recording]."""
    rollouts, learner = ensemble.rollouts, _Learner(ensemble, shown.shape[1])
    counts, members = shown.sum(1), torch.arange(len(shown))[:, None]
    size = min(_BATCH, max(4, _CURVES_IN_A_BATCH // rollouts.sizes.outputs), int(counts.min()))
    values = batch.seen.sum().item() / len(batch.seen)  # Of a recording.
    with torch.no_grad():
        first, widest, common = _starts(batch)
        # A member without parameters would learn to blow up a difference between starts that is only noise.
        rollouts.free[:, rollouts.sizes.params :].view(len(shown), len(common), -1)[:, common] = (
            rollouts.free[:, :1, None]
        )
        log_starts = rollouts.log_starts.view(len(shown), rollouts.sizes.outputs, -1).copy_(first).detach()

    def draw(count: int) -> Tensor:
        return torch.multinomial(shown.float(), count, replacement=count > size)

    def loss(stage: str) -> Tensor:
        gates = "open" if stage == "shrink" else stage
        chosen, edges = draw(size), rollouts.edges(gates)
        part = batch.take(chosen)
        log_starts.copy_(log_starts.minimum(first if stage == "open" else widest))
        # In a fixed frame, the curves could bend unseen between its axes.
        turn = torch.linalg.qr(torch.randn(learner.root.shape[2:], dtype=torch.float64)).Q
        belief = Belief(learner.mean[members, chosen], learner.root[members, chosen] @ turn)
        evidence = weigh(learner.noise, linearise(rollouts, belief, part, edges), part)
        if gates != "sample":  # A dropped edge would throw the posteriors far off.
            learner.mean[members, chosen], learner.root[members, chosen] = evidence.belief
        else:
            whole = (edges == rollouts.edges()).all((1, 2))
            for kept, new in zip((learner.mean, learner.root), evidence.belief, strict=True):
                kept[members[whole], chosen[whole]] = new[whole]
        prior = (rollouts.decay() + learner.noise.decay()) / counts
        cost = _SHRINKAGE * rollouts.strengths() if stage == "shrink" else _EDGE_PRICE * edges.sum((1, 2))
        return ((evidence.loss.mean(1) + prior) / values + cost / rollouts.sizes.tokens).sum()

    surveyed = draw(size)
    survey = batch.take(surveyed)

    def weigh_survey(edges: Tensor) -> Evidence:
        belief = Belief(learner.mean[members, surveyed], learner.root[members, surveyed])
        return weigh(learner.noise, linearise(rollouts, belief, survey, edges), survey)

    def evaluate() -> Figures:
        """On a few of the recordings that the first member trains on."""
        evidence = weigh_survey(edges := rollouts.edges())
        return {
            "error": (evidence.curve - survey.values)[0][survey.seen[0]].square().mean().item(),
            NLL: evidence.loss[0].mean().item() / values,
            "paths": edges[0].sum().item() - rollouts.sizes.tokens,
            "score": evidence.loss.mean().item() / values,
        }

    steps = count_steps(shown.shape[1], max_steps)
    run = partial(trainer.run, module=learner, loss=loss, evaluate=evaluate, rate=_RATE, keep_best=False)
    shares = [math.ceil(share * steps) for share in _PHASES]
    run("open", steps=shares[0], schedule=constant, anneal=lambda _: "open")
    learner.align()
    run("shrink", steps=shares[1], schedule=lambda done: 1 - done / 2, anneal=lambda _: "shrink")
    _set_gates(rollouts, lambda edges: weigh_survey(edges).loss.mean(1) / values)
    run(
        "prune",
        steps=shares[2],
        schedule=lambda done: (1 - done) / 2,
        anneal=lambda done: "sample" if done < _SAMPLED else "threshold",
    )
    spread_out = torch.stack(
        [own.nonzero()[torch.arange(CANDIDATES) % len(own.nonzero()), 0] for own in shown]
    )
    ensemble.candidates.copy_(learner.mean[members, spread_out])
    with torch.no_grad():
        usual = learner.noise.weights.view(learner.noise.shape)[:1]
        ensemble.noise.weights.view(ensemble.noise.shape)[:, :, :, :1, :-1] = usual[..., :-1]


@torch.no_grad()
def _set_gates(rollouts: Rollouts, loss: Callable[[Tensor], Tensor]) -> None:
    """Leaves to chance only the edges without which a member does little worse.

    A gate's gradient is a linear guess of what the edge is worth. Where its loss would wreck the rollout,
    that guess is so wild that it can close the edge.
    """
    free, whole = (rollouts.rules == FREE).nonzero(), rollouts.edges("open")
    doubtful, usual = torch.zeros_like(whole, dtype=torch.bool), loss(whole)
    for token, source in free if len(free) <= _MOST_EDGES_TRIED else ():
        without = whole.clone()
        without[:, token, source] = 0
        doubtful[:, token, source] = loss(without) - usual < _DOUBTFUL / rollouts.sizes.tokens
    rollouts.set_logits(torch.where(doubtful, 0.0, _SETTLED))


def fit_noise(noise: Noise, parts: list[tuple[Linearised, Batch]], max_steps: int) -> None:
    """To the curves of recordings that their members did not see. It may now take any shape."""
    optimizer = torch.optim.LBFGS(
        noise.train().parameters(), max_iter=min(_NOISE_STEPS, max_steps), line_search_fn="strong_wolfe"
    )
    values = sum(batch.seen.sum() for _, batch in parts)

    def objective() -> Tensor:
        optimizer.zero_grad()
        loss = (sum(weigh(noise, *part).loss.sum() for part in parts) + noise.decay().sum()) / values
        loss.backward()
        return loss

    optimizer.step(objective)
    noise.eval()


def _starts(batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """The logarithm of the starts' spread at first and at most, [variable, 1], and which have a course.

    Where the recordings follow a common course, the parameters get the first pick of what differs.
    """
    known, starts = batch.seen[..., 0], batch.values[..., 0]
    spread = starts.where(known, starts.sum(0) / known.sum(0).clamp(min=1)).std(0)
    course = (batch.values * batch.seen).sum(0) / batch.seen.sum(0).clamp(min=1)
    common = ((course * batch.seen).square().sum((0, 2)) / batch.seen.sum((0, 2))) > 0.15 + 1 / len(starts)
    widest = (spread + 1e-3).log().float()[:, None]
    return torch.where(common[:, None], widest.clamp(max=_SMALL_START), widest), widest, common
