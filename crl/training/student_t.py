"""The noise of both models: Student's t, which is near normal, and forgiving of a glitch."""

from typing import Any, TypeVar

import numpy as np
import torch

from crl.validation import Floats

Values = TypeVar("Values", torch.Tensor, Floats)


def negative_log_likelihood(
    squared_error: Values, degrees_of_freedom: float, variance: Values | None = None
) -> Values:
    """Of each value, up to a constant. `variance` is the square of the scale, and 1 by default."""
    library: Any = torch if isinstance(squared_error, torch.Tensor) else np
    width = degrees_of_freedom if variance is None else degrees_of_freedom * variance
    misfit = (degrees_of_freedom + 1) / 2 * library.log1p(squared_error / width)
    return misfit if variance is None else misfit + library.log(variance) / 2
