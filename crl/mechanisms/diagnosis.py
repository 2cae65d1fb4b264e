"""How far to trust the regimes' weights, judged without ground truth."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crl.mechanisms import old_pickles
from crl.storage.encoding import Tree

WANTED_ERROR = 0.1  # Of a weight, in `steps_needed`.
_MOST_STEPS = 1e4  # No drift is slow enough to average over more.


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
        if self.steps_needed > _MOST_STEPS and not self.alike:
            doubts.append("Cannot tell some mixtures apart by their dynamics. Name fewer regimes in active.")
        if self.outside is not None and self.outside.any():
            doubts.append(
                f"{self.outside.sum()} of {len(self.outside)} frames lie outside the regimes' mixtures, "
                "and their weights mean little."
            )
        return doubts

    def describe_experts(self) -> list[str]:
        """Sentences on the default method, which uses the dynamics."""
        lines = self.warnings or ["Every regime can be told from the others on held-out data."]
        if self.steps_needed <= _MOST_STEPS:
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
        }

    @classmethod
    def from_tree(cls, tree: Tree, held_out_loss: float | None) -> "Diagnosis":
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
        )


__getattr__ = old_pickles.renamed_classes(__name__)
