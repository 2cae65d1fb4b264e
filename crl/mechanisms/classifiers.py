"""The two methods that a user would try first, on each channel's running mean and log-spread."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.stats import multivariate_normal
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from crl.mechanisms import chain
from crl.mechanisms.channels import Describer
from crl.validation import Floats

_MOST_SAMPLES, _RIDGE = 20_000, 1e-2
_SAMPLES_A_SPAN = 4  # Neighbouring windows overlap, and counting each in full makes the HMM flicker.


class Classifiers:
    """Linear discriminant analysis, and a hidden Markov model with a Gaussian for each regime.

    They see the same channels over the same span as the signatures do.
    """

    def __init__(self, describer: Describer, stretches: Sequence[Floats], regimes: NDArray[np.intp]) -> None:
        self._describer = describer
        rows, labels = [], []
        for regime in range(regimes.max() + 1):
            own = [stretches[n] for n in np.flatnonzero(regimes == regime).tolist()]
            features = describer.sample(own, _MOST_SAMPLES // (regimes.max() + 1))
            rows.append(np.hstack([features.location, features.noise[:, : features.location.shape[1]]]))
            labels += [regime] * len(rows[-1])
        self._centre = np.ma.masked_invalid(np.concatenate(rows)).mean(0).filled(0)
        rows = [np.nan_to_num(own - self._centre) for own in rows]
        self._discriminant = LinearDiscriminantAnalysis("lsqr", _RIDGE / 10).fit(np.concatenate(rows), labels)
        ridge = np.diag(_RIDGE * np.mean([own.var(0) for own in rows], 0) + 1e-9)
        self._gaussians = [
            multivariate_normal(own.mean(0), np.cov(own.T, ddof=0) + ridge, True) for own in rows
        ]

    def predict(self, recording: Floats) -> dict[str, NDArray[np.intp]]:
        location, noise, _ = self._describer(recording)
        rows = np.nan_to_num(np.hstack([location, noise[:, : location.shape[1]]]) - self._centre)
        evidence = np.column_stack([gaussian.logpdf(rows) for gaussian in self._gaussians])
        smoothed = chain.posterior(evidence * _SAMPLES_A_SPAN / self._describer.span, chain.USUAL_RATE)
        return {"LDA": self._discriminant.predict(rows), "HMM": smoothed.argmax(1)}
