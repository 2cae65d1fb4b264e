"""The one training loop."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from crl.training.job import Job
from crl.training.phase import Anneal, Figures, Log, Loss, LossState, Phase
from crl.training.step import Step

_WARM_UP_STEPS = 20  # The optimiser's first estimates of variances and eigenbases are poor.
_SETBACKS_ALLOWED = 3
# An evaluation waits for the device, so a phase has few of them, within these bounds on the steps between.
_EVALUATIONS, _SHORTEST_INTERVAL, _LONGEST_INTERVAL = 20, 10, 100


def constant(_: float) -> float:
    return 1.0


def hold_then_decay(fraction: float) -> float:
    return min(1.0, 2 * (1 - fraction))


class Trainer(Log):
    """Runs the phases of one fit, and records them.

    After a loss or gradient that is not finite, it goes back to the last good weights with half the learning
    rate. If that keeps happening it keeps those weights, sets `stop_reason`, and skips all later phases.
    Looking means waiting for the device, so it notices up to 20 steps late, but before it keeps any weights.
    """

    def __init__(self, label: str = "", job: Job | None = None) -> None:
        super().__init__()
        self.label, self.job = label, job or Job()
        self.best_score = math.nan  # In the last phase. Under `keep_best` it is that of the weights kept.

    def run(
        self,
        name: str,
        module: nn.Module,
        loss: Loss,
        evaluate: Callable[[], Figures],
        *,
        steps: int,
        rate: float,
        schedule: Callable[[float], float] = hold_then_decay,
        anneal: Anneal | None = None,
        keep_best: bool = True,
        keep_best_from: float = 0.0,
        finished: Callable[[Sequence[float]], bool] | None = None,
        loss_state: LossState | None = None,
    ) -> int:
        """Trains `module`, leaves it in `eval()`, and returns the number of steps taken.

        Args:
            loss, anneal: As `Step` takes them.
            evaluate: Figures on held-out data, among them a "score", which is better when lower.
            schedule: From the fraction of the phase done to the factor on `rate`.
            keep_best: Ends with the weights that scored best, which may be those that it began with.
            keep_best_from: The share of the phase before which no score counts as the best.
            finished: Given the scores so far, says whether to end early.
            loss_state: What `loss` carries from step to step.
        """
        step, callbacks = Step(module, loss, anneal, self.job), self.job.callbacks
        phase = Phase(self.label + name, self, module, step.optimizer, loss_state, rate)
        for callback in callbacks:
            callback.before_phase(phase)
        if not phase.resumed:
            phase.best_weights = phase.last_finite_weights = _snapshot(module)
            phase.best_score = self._evaluate(module, evaluate)["score"]

        interval = max(_SHORTEST_INTERVAL, min(_LONGEST_INTERVAL, steps // _EVALUATIONS))
        while phase.step < steps and not phase.over and not self.stop_reason:
            fraction = phase.step / steps
            factor = min((phase.step + 1) / _WARM_UP_STEPS, schedule(fraction))
            if fraction < keep_best_from:
                phase.best_score = math.inf
            finite = step.take(fraction, phase.rate * factor)
            phase.step, self.steps = phase.step + 1, self.steps + 1
            for callback in callbacks:
                callback.after_step(phase)
            due = phase.step % interval == 0 or phase.step == steps
            if finite and not due:
                continue
            if not (finite and step.all_finite() and self._record(name, phase, evaluate)):
                self._go_back(name, phase, step)
            elif finished and finished(phase.scores):
                break
            else:
                for callback in callbacks:
                    callback.after_evaluation(phase)

        if not phase.over:
            self._end(phase, phase.best_weights if keep_best else phase.last_finite_weights)
        self.best_score = phase.best_score
        return phase.step

    def _evaluate(self, module: nn.Module, evaluate: Callable[[], Figures]) -> Figures:
        module.eval()
        with torch.no_grad():
            figures = evaluate()
        for callback in self.job.callbacks:
            figures = callback.adjust_figures(figures)
        return figures

    def _record(self, name: str, phase: Phase, evaluate: Callable[[], Figures]) -> bool:
        """Evaluates the weights, and notes them if their score is finite. Returns whether it is."""
        figures = self._evaluate(phase.module, evaluate)
        if not math.isfinite(score := figures["score"]):
            return False
        phase.last_finite_weights = _snapshot(phase.module)
        if not score > phase.best_score:  # Which is NaN if the phase began with such a score.
            phase.best_weights, phase.best_score = phase.last_finite_weights, score
        phase.scores.append(score)
        self.history.append({"phase": name, "step": self.steps, **figures})
        return True

    def _go_back(self, name: str, phase: Phase, step: Step) -> None:
        phase.module.load_state_dict(phase.last_finite_weights)
        step.reset()
        phase.optimizer, phase.rate, phase.setbacks = step.optimizer, phase.rate / 2, phase.setbacks + 1
        if phase.setbacks > _SETBACKS_ALLOWED:
            self.stop_reason = f'the loss was not finite {phase.setbacks} times in the phase "{name}"'

    def _end(self, phase: Phase, kept: dict[str, Tensor]) -> None:
        phase.last_finite_weights, phase.best_weights, phase.over = kept, {}, True
        phase.module.eval().load_state_dict(kept)
        for callback in self.job.callbacks:
            callback.after_phase(phase)


def _snapshot(module: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}
