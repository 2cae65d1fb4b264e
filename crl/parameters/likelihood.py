"""The noise model: Student's t, with a scale that a network predicts for each state."""

from torch import Tensor

from crl.training import student_t

DEGREES_OF_FREEDOM = 20
# In units of a step's typical size. Without a floor, noise-free data would reward precision without end.
FINEST_SCALE = 0.02
FLOOR_SHARE = 0.8  # Of the root mean squared error. It is below 1, so that the noise can still vary.


def variance(log_scale: Tensor, floor: float | Tensor = FINEST_SCALE) -> Tensor:
    return (2 * log_scale.clamp(-20, 4)).exp() + floor**2


def floor_for(squared_errors: Tensor, present: Tensor | None = None) -> Tensor:
    """The least noise to assume for each variable, given its errors [step, ...].

    With less, the many steps that are easy to predict outweigh rare events, and a parameter that shows only
    in those is never found. It also keeps an overconfident network from scoring worse than an ignorant one.
    `present` [step] leaves the padding out of errors [step, variable].
    """
    squares = squared_errors.detach()
    mean = squares.mean(0) if present is None else (squares * present[:, None]).sum(0) / present.sum()
    return (FLOOR_SHARE * mean.sqrt()).clamp(FINEST_SCALE, 1)


def negative_log_likelihood(squared_error: Tensor, variance: Tensor) -> Tensor:
    return student_t.negative_log_likelihood(squared_error, DEGREES_OF_FREEDOM, variance)


def balanced_mean(nll: Tensor, variance: Tensor, power: float = 1.0, present: Tensor | None = None) -> Tensor:
    """The β-NLL of Seitzer et al. (2022): weighs each term by its scale, to that power.

    Under the plain likelihood a network calls what is hard to predict noise, and stops learning it.
    `present` [step] leaves the padding out of terms [step, variable].
    """
    weight = variance.detach() ** (power / 2)
    if present is not None:
        weight = weight * present[:, None]
    return (nll * weight).sum() / weight.sum()
