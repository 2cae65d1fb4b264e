"""One phase of training: how far it has come, and the hooks through which callbacks follow it."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor, nn

from crl.training.soap import Soap

Figures = dict[str, float]
Loss = Callable[[Any], Tensor]
Anneal = Callable[[float], Hashable]


class LossState(Protocol):
    """What a loss carries from step to step, besides the module. A checkpoint must hold it too."""

    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any], /) -> Any: ...


@dataclass
class Log:
    """What the phases of one fit have done so far."""

    history: list[dict[str, float | str]] = field(default_factory=list)
    steps: int = 0
    stop_reason: str | None = None


@dataclass
class Phase:
    title: str
    log: Log
    module: nn.Module
    optimizer: Soap
    loss_state: LossState | None
    rate: float
    best_score: float = math.nan
    best_weights: dict[str, Tensor] = field(default_factory=dict)
    last_finite_weights: dict[str, Tensor] = field(default_factory=dict)
    scores: list[float] = field(default_factory=list)
    step: int = 0
    setbacks: int = 0  # How often a loss that was not finite sent it back.
    resumed: bool = False
    over: bool = False


class Callback:
    """Runs between steps, and so may read values and wait for the device."""

    def before_phase(self, phase: Phase) -> None:
        """It may move the phase on to where an earlier run had come, and then sets `resumed`."""

    def after_step(self, phase: Phase) -> None:
        pass

    def adjust_figures(self, figures: Figures) -> Figures:
        """Gets an evaluation's figures before the loop acts on them."""
        return figures

    def after_evaluation(self, phase: Phase) -> None:
        """The score was finite, the phase goes on, and the module holds `last_finite_weights`."""

    def after_phase(self, phase: Phase) -> None:
        """The module holds the weights that are kept, as does `last_finite_weights`."""
