"""How far to trust the regimes' weights, judged without ground truth."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from crl.mechanisms import old_pickles
from crl.storage.encoding import Tree

WANTED_ERROR = 0.1  # Of a weight, in `steps_needed`.
_MOST_STEPS = 1e4  # No drift is slow enough to average over more.
MODEL = "MechanismMoE"  # Its name among the methods of a check.
_BEATEN = 0.01  # The accuracy by which a baseline must lead, to raise a doubt.
_CONFUSED = 0.25  # The share of two regimes' frames that go to each other, from which they count as alike.


class Check(NamedTuple):
    """How the model and two baselines label stretches that none of them was fitted to.

    Attributes
    ----------
    confusion : dict from methods to int arrays, ``[true regime, found regime]``
        The frames, for "MechanismMoE", "LDA" and "HMM".
    whole_groups : bool
        Whether no group of these stretches was trained on. If not, a new person will be harder.
    """

    confusion: dict[str, NDArray[np.intp]]
    whole_groups: bool

    @classmethod
    def of(
        cls, truth: NDArray[np.intp], found: dict[str, NDArray[np.intp]], regimes: int, whole_groups: bool
    ) -> "Check":
        counts = {
            name: np.bincount(truth * regimes + own, minlength=regimes**2) for name, own in found.items()
        }
        return cls({name: own.reshape(regimes, regimes) for name, own in counts.items()}, whole_groups)

    @property
    def accuracy(self) -> dict[str, float]:
        """Each method's share of the frames that are right."""
        return {name: float(counts.trace() / counts.sum()) for name, counts in self.confusion.items()}

    @property
    def shares(self) -> NDArray[np.float64]:
        """The model's confusion matrix, as shares of each true regime's frames."""
        return self.confusion[MODEL] / self.confusion[MODEL].sum(1, keepdims=True).clip(1)

    def confused(self, labels: list[Any]) -> list[tuple[Any, Any]]:
        pairs = np.argwhere(np.triu(self.shares + self.shares.T, 1) / 2 > _CONFUSED)
        return [(labels[a], labels[b]) for a, b in pairs]

    def describe(self) -> str:
        figures = ", ".join(f"{name} {share:.1%}" for name, share in self.accuracy.items())
        return f"Held-out frames that are labelled right: {figures}."


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis:
    """Figures on a fit. Print it, or read `verdict`, for the same in words.

    The first seven concern the centroid estimator, with B the differences between the regimes' mean latents.

    Attributes
    ----------
    sigma_min : float
        The least singular value of B, or 0 with more than ``n_latents + 1`` regimes.
    noise : float
        ε̄, the mean distance of a frame's latents from their regime's mean. Averaging recordings lowers it.
    approximation : float
        δ, the furthest that a regime's held-out mean lies from its fitted one.
    effective_snr : float
        ``sigma_min / (noise + approximation)``.
    bound : float
        Its inverse: the poster's bound on the error of one step's weights, before smoothing.
    rank : int
        How many of B's singular values exceed δ.
    rank_condition : bool
        Whether that is all ``n_regimes - 1``.
    steps_needed : float
        How many steps the experts need to fix every weight within 0.1.
    alike : list of pairs of labels
        Regimes that held-out data does not tell apart.
    outside : bool array, ``[time]``, or None without a recording
        The frames that no mixture of the regimes explains.
    stop_reason : str or None
        Why training stopped early, if it did.
    held_out_loss : float or None
        The held-out negative log-likelihood of the weights that were kept, in nats a step. It is None for a
        model that was saved without it.
    check : Check or None
        The accuracy and the confusion matrix on held-out stretches, beside those of LDA and an HMM. It is
        None for pictures, for sequences of a few frames, and for a model that was saved without it.
    experts_hold : bool
        Whether the experts describe the held-out data. If not, the weights rest mostly on the signatures.
    regimes : list
        The labels, in the order of the check's rows.
    """

    sigma_min: float
    noise: float
    approximation: float
    rank: int
    rank_condition: bool
    steps_needed: float
    alike: list[tuple[Any, Any]]
    stop_reason: str | None
    outside: NDArray[np.bool_] | None = None
    held_out_loss: float | None = None
    check: Check | None = None
    experts_hold: bool = True
    regimes: list[Any] | None = None

    @property
    def effective_snr(self) -> float:
        return self.sigma_min / (self.noise + self.approximation)

    @property
    def bound(self) -> float:
        return 1 / self.effective_snr if self.sigma_min else math.inf

    @property
    def warnings(self) -> list[str]:
        """The reasons for doubt, as sentences."""
        doubts = [f"Training stopped early: {self.stop_reason}."] if self.stop_reason else []
        for a, b in self.alike:
            doubts.append(f"Cannot tell the regimes {a!r} and {b!r} apart. Merge them, or record more.")
        if self.check is not None and self.regimes is not None:
            accuracy = self.check.accuracy
            if accuracy[best := max(accuracy, key=accuracy.__getitem__)] > accuracy[MODEL] + _BEATEN:
                doubts.append(
                    f"A simpler method wins on held-out stretches: {best} labels {accuracy[best]:.0%} of the "
                    f"frames right, and the model {accuracy[MODEL]:.0%}."
                )
            missed = (self.check.shares.diagonal() < 0.5) & self.check.confusion[MODEL].any(1)
            if names := ", ".join(
                repr(label) for label, lost in zip(self.regimes, missed, strict=True) if lost
            ):
                doubts.append(f"Most held-out frames of {names} go to other regimes.")
        if self.steps_needed > _MOST_STEPS and self.experts_hold and not self.alike:
            doubts.append("Cannot tell some mixtures apart by their dynamics. Name fewer regimes in active.")
        if self.outside is not None and self.outside.any():
            doubts.append(
                f"{self.outside.sum()} of {len(self.outside)} frames lie outside the regimes' mixtures, "
                "and their weights mean little."
            )
        return doubts

    def describe_experts(self) -> list[str]:
        """Sentences on the default method."""
        lines = self.warnings or ["Every regime can be told from the others on held-out data."]
        if self.check is not None:
            lines.append(self.check.describe())
        if not self.experts_hold:
            lines.append(
                "The experts do not describe these recordings in full, so the weights rest mostly on each "
                "regime's location, noise and linear dynamics."
            )
        elif self.steps_needed <= _MOST_STEPS:
            steps = math.ceil(self.steps_needed)
            lines.append(
                f"The experts need about {steps} step{'s' * (steps > 1)} "
                f"to fix the weights within {WANTED_ERROR}."
            )
        return lines

    @property
    def verdict(self) -> str:
        """The whole diagnosis in words, as `print` shows it."""
        lines = self.describe_experts()
        condition = "holds" if self.rank_condition else "fails, so name only a few regimes in active"
        lines.append(
            f"For the centroid method, σ_min is {self.sigma_min:.2g}, the effective SNR "
            f"{self.effective_snr:.2g} and the bound on one step's error {self.bound:.2g}. "
            f"The rank condition {condition}."
        )
        return "\n".join(lines)

    def __repr__(self) -> str:
        return self.verdict

    def with_recording(self, outside: NDArray[np.bool_], recordings: int) -> "Diagnosis":
        return replace(self, outside=outside, noise=self.noise / math.sqrt(recordings))

    def to_tree(self) -> Tree:
        return {
            "sigma_min": self.sigma_min,
            "noise": self.noise,
            "approximation": self.approximation,
            "rank": self.rank,
            "rank_condition": self.rank_condition,
            "steps_needed": self.steps_needed,
            "alike": self.alike,
            "stop_reason": self.stop_reason,
            "outside": self.outside,
            "check": self.check
            and {"confusion": self.check.confusion, "whole_groups": self.check.whole_groups},
            "experts_hold": self.experts_hold,
        }

    @classmethod
    def from_tree(cls, tree: Tree, held_out_loss: float | None, regimes: list[Any]) -> "Diagnosis":
        return cls(
            tree["sigma_min"],
            tree["noise"],
            tree["approximation"],
            tree["rank"],
            tree["rank_condition"],
            tree["steps_needed"],
            [(a, b) for a, b in tree["alike"]],
            tree["stop_reason"],
            tree["outside"],
            held_out_loss,
            tree["check"] and Check(tree["check"]["confusion"], tree["check"]["whole_groups"]),
            tree["experts_hold"],
            regimes,
        )


__getattr__ = old_pickles.renamed_classes(__name__)
