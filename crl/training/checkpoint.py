"""Checkpoints, from which an interrupted fit goes on to the same result.

All that a fit does between its phases of training is quick and repeatable. So it is simply run again, and
each phase picks up the state that it had reached.
"""

import copy
import time
from pathlib import Path
from typing import Any

from crl.storage import archive
from crl.training.devices import generators
from crl.training.phase import Callback, Phase

SECONDS_BETWEEN_WRITES = 5.0


class Checkpoint(Callback):
    def __init__(self, path: Path, problem: Any, writes: bool) -> None:
        """`problem` is everything on which the fit depends. Of several ranks, one `writes`."""
        self.path, self.writes, self.problem = path, writes, archive.fingerprint(problem)
        self.phases: list[dict[str, Any]] = []
        self.phases_begun, self.written_at = 0, -SECONDS_BETWEEN_WRITES
        if not path.parent.is_dir():
            raise ValueError(f"The checkpoint's folder {path.parent} does not exist.")
        if path.exists():
            kind, tree = archive.read(path)
            if kind != "checkpoint" or tree["problem"] != self.problem:
                raise ValueError(
                    f"{path} is no checkpoint of this data, these settings and this number of processes. "
                    "Repeat those, or delete it to start again."
                )
            self.phases = tree["phases"]

    def before_phase(self, phase: Phase) -> None:
        self.phases_begun += 1
        if self.phases_begun > len(self.phases):
            return
        saved = self.phases[self.phases_begun - 1]
        if _shapes(saved["phase"]["good"]) == _shapes(phase.module.state_dict()):
            _restore(phase, copy.deepcopy(saved))
        else:  # The release that wrote it trained something else from here on.
            del self.phases[self.phases_begun - 1 :]

    def after_evaluation(self, phase: Phase) -> None:
        if self._is_due():
            self._keep(phase)

    def after_phase(self, phase: Phase) -> None:
        self._keep(phase)

    def _is_due(self) -> bool:
        return self.writes and time.monotonic() - self.written_at >= SECONDS_BETWEEN_WRITES

    def _keep(self, phase: Phase) -> None:
        self.phases[self.phases_begun - 1 :] = [copy.deepcopy(_to_tree(phase))]
        if self._is_due():
            archive.write(self.path, "checkpoint", {"problem": self.problem, "phases": self.phases})
            self.written_at = time.monotonic()


def _shapes(weights: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    """Without the settings of the gates, which format 1 lacks."""
    return {name: tuple(weight.shape) for name, weight in weights.items() if "_extra_state" not in name}


def _to_tree(phase: Phase) -> dict[str, Any]:
    """The keys are the format."""
    return {
        "phase": {
            "rate": phase.rate,
            "lowest": phase.best_score,
            "best": phase.best_weights,
            "good": phase.last_finite_weights,
            "scores": phase.scores,
            "step": phase.step,
            "setbacks": phase.setbacks,
            "over": phase.over,
        },
        "trainer": [phase.log.history, phase.log.steps, phase.log.stop_reason],
        "generators": [generator.get_state() for generator in generators()],
        "optimizer": None if phase.over else phase.optimizer.state_dict(),
        "memory": None if phase.loss_state is None else phase.loss_state.state_dict(),
    }


def _restore(phase: Phase, tree: dict[str, Any]) -> None:
    saved = tree["phase"]
    phase.rate, phase.step, phase.setbacks = saved["rate"], saved["step"], saved["setbacks"]
    phase.best_score, phase.scores = saved["lowest"], saved["scores"]
    phase.best_weights, phase.last_finite_weights = saved["best"], saved["good"]
    phase.resumed, phase.over = True, saved["over"]
    phase.log.history, phase.log.steps, phase.log.stop_reason = tree["trainer"]
    phase.module.eval().load_state_dict(phase.last_finite_weights)
    if not phase.over:
        phase.optimizer.load_state_dict(tree["optimizer"])
    if phase.loss_state is not None:
        phase.loss_state.load_state_dict(tree["memory"])
    for generator, reached in zip(generators(), tree["generators"], strict=False):
        generator.set_state(reached)
