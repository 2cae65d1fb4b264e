"""A ParameterVAE that keeps its encoder as it was along the way, to be scored once the fit is over."""

import copy
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from crl.metrics import nonlinear_mcc
from crl.parameters.encoder import Encoder
from crl.parameters.estimator import ParameterVAE
from crl.parameters.network import Network
from crl.parameters.plain_encoders import PlainEncoder
from crl.parameters.steps import StepModel
from crl.systems import Simulation
from crl.training.job import Job
from crl.training.phase import Callback, Phase
from crl.validation import Floats

_STEPS_BETWEEN_SNAPSHOTS = 250


class Snapshot(NamedTuple):
    phase: str
    seconds: float  # Of processor time, since training began.
    encoder: Encoder | PlainEncoder
    original: Encoder | PlainEncoder


class Tracker(Callback):
    """It sees no truth, and changes nothing but the back end of the attention."""

    def __init__(self, backend: str) -> None:
        self.backend, self.start, self.snapshots = backend, time.process_time(), list[Snapshot]()

    def before_phase(self, phase: Phase) -> None:
        for module in phase.module.modules():
            if hasattr(module, "backend"):
                module.backend = self.backend  # type: ignore[assignment]

    def after_step(self, phase: Phase) -> None:
        if isinstance(phase.module, Network) and phase.step % _STEPS_BETWEEN_SNAPSHOTS == 0:
            self.after_phase(phase)

    def after_phase(self, phase: Phase) -> None:
        encoder = phase.module.encoder if isinstance(phase.module, Network) else phase.module
        if isinstance(encoder, Encoder | PlainEncoder) and phase.title.startswith("Restart"):
            name, seconds = phase.title.split(": ")[1], time.process_time() - self.start
            self.snapshots.append(Snapshot(name, seconds, copy.deepcopy(encoder).eval(), encoder))


class TrackedVAE(ParameterVAE):
    """`snapshots` are those of the restart that was kept."""

    backend = "auto"

    @contextmanager
    def _training(self, *arguments: Any, **keywords: Any) -> Iterator[Job]:
        with super()._training(*arguments, **keywords) as job:
            self._tracker = Tracker(self.backend)
            job.callbacks.append(self._tracker)
            yield job

    @property
    def _steps(self) -> StepModel:
        assert isinstance(self._model, StepModel)
        return self._model

    @property
    def snapshots(self) -> list[Snapshot]:
        return [
            snapshot
            for snapshot in self._tracker.snapshots
            if snapshot.original is self._steps.network.encoder
        ]

    def read_with(self, encoder: Encoder | PlainEncoder, test: Simulation) -> Floats:
        with self._predicting():
            return (
                encoder.infer(self._steps.transitions(self._read(test.states, test.inputs)))
                .mean.double()
                .numpy()
            )

    def mcc_of(self, encoder: Encoder | PlainEncoder, test: Simulation) -> float:
        return nonlinear_mcc(test.parameters, self.read_with(encoder, test))

    def mcc_by_phase(self, test: Simulation) -> dict[str, float]:
        """After the default recipe's phases. An aligned encoder is the final one, without the warp."""
        encoders = {snapshot.phase: snapshot.encoder for snapshot in self.snapshots}
        stages = {name: encoders[name] for name in ("bilinear", "sharpen")} | {
            "align": self._steps.network.encoder
        }
        return {f"after {name}": self.mcc_of(encoder, test) for name, encoder in stages.items()}

    def seconds_to(self, mcc: float, test: Simulation) -> float:
        """When the MCC rose to that level for good. Infinite if it ended below."""
        seconds = float("inf")
        for snapshot in reversed(self.snapshots):
            if self.mcc_of(snapshot.encoder, test) < mcc:
                break
            seconds = snapshot.seconds
        return seconds
