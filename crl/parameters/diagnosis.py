"""How far to trust a fit, judged without ground truth."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from crl.parameters.identifiability import Identifiability
from crl.storage.encoding import Tree
from crl.validation import Floats

LEAST_RECORDINGS = 8  # With fewer, chance alone gives high rank correlations.
LEAST_GAIN = 0.01
LEAST_HALF_AGREEMENT = 0.6  # Each half has only half of the evidence, so this asks less than the next.
LEAST_RESTART_AGREEMENT = 0.9
MOST_FEEDBACK = 0.98
# A measured curve often shows its size from the start.
MOST_START_DEPENDENCE = {"one_step": 0.5, "rollout": 0.9}
_MODELS = {"one_step": "the one-step model", "rollout": "the rollout model"}


class Doubt(Enum):
    """A check that a parameter fails."""

    NOT_IDENTIFIABLE = auto()
    POOR_FIT = auto()
    FEW_RECORDINGS = auto()
    SINGLE_RESTART = auto()
    RESTARTS_DISAGREE = auto()
    HALVES_DISAGREE = auto()
    DEPENDS_ON_START = auto()


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis:
    """Figures on a fit. Print it, or read `verdict`, for the same in words.

    Attributes
    ----------
    identifiability : Identifiability
        The graphical criterion, on the edges that are frequent and that all restarts share.
    gain : float
        The share of the held-out squared error that the parameters remove, against the same decoder
        retrained without them. They are taken from one half of a recording, and tried on the other.
    half_agreement : array, ``[parameter]``
        The rank correlation between the values from the first and the second half of each recording.
    start_dependence : array, ``[parameter]``
        The share of a parameter's variance that a recording's first state predicts.
    restart_agreement : array, ``[parameter]``, or None after a single restart
        The lowest rank correlation with the matching parameter of another restart.
    n_recordings : int
        How many recordings the last three rest on: held-out ones if there are enough, and otherwise all.
    stop_reason : str or None
        Why training stopped early, if it did.
    kind : "one_step" or "rollout"
    reason : str
        Why that was taken.
    error, pca_error : array, ``[variable]``, or None in a model of format 1
        The root mean square error on hidden points of held-out recordings, in the user's units, and that of
        PCA with as many components as there are parameters.
    feedback : array, ``[input]``, or None
        The share of an input's variance that the state predicts. Near 1, its own effect cannot be told.
    resets : int
        How many unmarked resets the fit found, and left out.
    """

    identifiability: Identifiability
    gain: float
    half_agreement: Floats
    start_dependence: Floats
    restart_agreement: Floats | None
    n_recordings: int
    stop_reason: str | None
    kind: str = "one_step"
    reason: str = ""
    error: Floats | None = None
    pca_error: Floats | None = None
    feedback: Floats | None = None
    resets: int = 0

    @property
    def good_fit(self) -> bool:
        """Whether training ended well, and at least one parameter passes every check."""
        return bool(self.trusted.any())

    @property
    def trusted(self) -> np.ndarray:
        """Bool ``[parameter]``: which parameters pass every check."""
        return np.array([not self.doubts(i) for i in range(len(self.half_agreement))])

    def doubts(self, i: int) -> list[Doubt]:
        """The checks that parameter `i` fails."""
        if self.identifiability.unused[i]:
            return [Doubt.NOT_IDENTIFIABLE]
        enough, restarts = self.n_recordings >= LEAST_RECORDINGS, self.restart_agreement
        failed = {
            # With rollouts, a blend is the one that moves the curves most, and so is well defined.
            Doubt.NOT_IDENTIFIABLE: self.kind == "one_step" and not self.identifiability.identifiable[i],
            Doubt.POOR_FIT: self.stop_reason or self.gain < LEAST_GAIN,
            Doubt.FEW_RECORDINGS: not enough,
            Doubt.SINGLE_RESTART: enough and restarts is None,
            Doubt.RESTARTS_DISAGREE: enough
            and restarts is not None
            and restarts[i] < LEAST_RESTART_AGREEMENT,
            Doubt.HALVES_DISAGREE: enough and self.half_agreement[i] < LEAST_HALF_AGREEMENT,
            Doubt.DEPENDS_ON_START: enough and self.start_dependence[i] > MOST_START_DEPENDENCE[self.kind],
        }
        return [doubt for doubt, fails in failed.items() if fails]

    @property
    def verdict(self) -> str:
        """The whole diagnosis in words, as `print` shows it."""
        lines = [*self.describe_fit(), *self.describe_choice()]
        for i in range(len(self.half_agreement)):
            kind = "identifiable" if self.identifiability.identifiable[i] else "a blend of constants"
            doubts = self.describe_doubts(i) or f"{kind}, and the same in both halves and all restarts"
            lines.append(f"parameter {i}: {doubts}.")
        lines.append("Each value holds only up to a monotone map: its sign, scale and zero mean nothing.")
        return "\n".join(lines)

    def describe_fit(self) -> list[str]:
        """Sentences on the fit as a whole."""
        lines = [f"Training stopped early: {self.stop_reason}."] if self.stop_reason else []
        if self.resets:
            lines.append(
                f"The fit left out {self.resets} step{'s' * (self.resets > 1)} in which most variables "
                "jump, as in a reset. If such jumps belong to the dynamics, pass find_resets=False, or "
                "--keep-jumps."
            )
        for n in () if self.feedback is None else np.flatnonzero(self.feedback > MOST_FEEDBACK):
            lines.append(
                f"The effect of input {n} cannot be told from that of the state, which predicts it, as "
                "under a feedback law. Rollouts under other inputs mean little. Record with some noise "
                "added to that input."
            )
        if self.gain < LEAST_GAIN:
            return [*lines, "Cannot tell: the parameters do not improve predictions on held-out recordings."]
        return [*lines, f"The parameters remove {self.gain:.1%} of the error on held-out recordings."]

    def describe_choice(self) -> list[str]:
        """A sentence on which model the fit took. A model of format 1 has none."""
        return [f"The fit took {_MODELS[self.kind]}, because {self.reason}."] if self.reason else []

    def describe_errors(self, names: Sequence[str]) -> str:
        """Beside those of PCA. It is empty for a model of format 1."""
        if self.error is None or self.pca_error is None:
            return ""
        size, ratios = len(self.half_agreement), (self.error + 1e-300) / (self.pca_error + 1e-300)
        start = "On hidden points of held-out recordings, the fit's error"
        rival = f"PCA with {size} component{'s' * (size > 1)}"
        if len(names) == 1:
            figures = f"in {names[0]} is {self.error[0]:.3g}, and that of {rival} is {self.pca_error[0]:.3g}."
        else:
            figures = f"is typically {np.median(ratios):.2g} times that of {rival}."
        return f"{start} {figures}" + " PCA does better." * bool(np.median(ratios) > 1)

    def describe_doubts(self, i: int) -> str:
        """`doubts(i)` in words. It is empty for a trusted parameter."""
        restarts = math.nan if self.restart_agreement is None else self.restart_agreement[i]
        halves = self.half_agreement[i]
        words = {
            Doubt.NOT_IDENTIFIABLE: self.identifiability.describe_one(i),
            Doubt.POOR_FIT: "not to be relied on",
            Doubt.FEW_RECORDINGS: f"cannot tell from only {self.n_recordings} recordings",
            Doubt.SINGLE_RESTART: (
                "cannot tell whether another restart would agree (set n_restarts to 2 or more)"
            ),
            Doubt.RESTARTS_DISAGREE: f"restarts disagree (correlation {restarts:.2f})",
            Doubt.HALVES_DISAGREE: f"the halves of a recording disagree (correlation {halves:.2f})",
            Doubt.DEPENDS_ON_START: f"the starting state predicts {self.start_dependence[i]:.0%} of it",
        }
        return "; ".join(words[doubt] for doubt in self.doubts(i))

    def __repr__(self) -> str:
        return self.verdict

    def to_tree(self) -> Tree:
        criterion = self.identifiability
        return {
            "identifiability": {
                "identifiable": criterion.identifiable,
                "unused": criterion.unused,
                "undecided": criterion.undecided,
                "mixed_with": criterion.mixed_with,
            },
            "gain": self.gain,
            "half_agreement": self.half_agreement,
            "start_dependence": self.start_dependence,
            "restart_agreement": self.restart_agreement,
            "n_recordings": self.n_recordings,
            "stop_reason": self.stop_reason,
            "dynamics": self.kind,
            "reason": self.reason,
            "error": self.error,
            "pca_error": self.pca_error,
            "feedback": self.feedback,
            "resets": self.resets,
        }

    @classmethod
    def from_tree(cls, tree: Tree) -> "Diagnosis":
        saved = tree["identifiability"]
        return cls(
            Identifiability(saved["identifiable"], saved["unused"], saved["undecided"], saved["mixed_with"]),
            tree["gain"],
            tree["half_agreement"],
            tree["start_dependence"],
            tree["restart_agreement"],
            tree["n_recordings"],
            tree["stop_reason"],
            tree["dynamics"],
            tree["reason"],
            tree["error"],
            tree["pca_error"],
            tree["feedback"],
            tree["resets"],
        )
