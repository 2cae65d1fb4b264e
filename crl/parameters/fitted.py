"""What the estimator asks of either kind of model, once it is fitted."""

from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from crl.parameters.measurements import Measurements
from crl.parameters.rollout import Start
from crl.parameters.transitions import Sizes
from crl.validation import Floats


class Reading(NamedTuple):
    """Each has a row for every trajectory. Those of one group share their parameters."""

    params: Floats
    std: Floats
    misfit: Floats  # The size of its errors, in the model's own measure.


class Band(NamedTuple):
    """An expected value, between the limits of a new measurement."""

    mean: list[Floats]
    lower: list[Floats]
    upper: list[Floats]


class Rates(NamedTuple):
    """Samples of how fast the variables change, with a row for each."""

    rates: Floats  # [sample, variable]
    states: Floats  # [sample, variable, order]: each value, and those of its own rates that the model reads.
    inputs: Floats  # [sample, input, delay]
    times: Floats | None  # If the model reads them.
    owner: np.ndarray  # The trajectory.


class Fitted(Protocol):
    @property
    def sizes(self) -> Sizes: ...

    def read(self, data: Measurements) -> Reading: ...

    def fill(self, data: Measurements, width: float) -> Band:
        """Every row of `data`. The limits lie `width` standard deviations from the mean."""

    def graphs(self, data: Measurements) -> list[np.ndarray]:
        """bool [step, token, token + parameter + input] for each trajectory."""

    def roll_out(self, start: Start, times: Floats | None) -> Tensor:
        """[trajectory, step, variable]"""

    def rates(self, data: Measurements) -> Rates: ...
