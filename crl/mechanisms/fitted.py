"""All that a fit has learnt, and the way from checked frames to what the experts make of them."""

import copy
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import logsumexp
from torch import Tensor

from crl.estimator import with_weights
from crl.mechanisms import chain
from crl.mechanisms.design import Design
from crl.mechanisms.evidence import Evidence, Recording
from crl.mechanisms.fitting import new_encoder
from crl.mechanisms.flow import Flow
from crl.mechanisms.front import Preprocessor, Units
from crl.mechanisms.mixing import Forecasts
from crl.mechanisms.model import Preparation, encode, forecast, log_normaliser, open_edges
from crl.mechanisms.network import Network
from crl.mechanisms.outliers import NormalRange
from crl.mechanisms.sequences import Format, Sequences
from crl.mechanisms.windows import window_ends
from crl.storage.encoding import Tree
from crl.training import isolated
from crl.validation import Floats


class Fitted(NamedTuple):
    format: Format
    design: Design
    preparation: Preparation
    network: Network
    evidence: Evidence
    normal_range: NormalRange

    def precise(self) -> "Fitted":
        """With a network in float64.

        A filter would magnify the rounding that depends on the size of a batch.
        """
        return self._replace(network=copy.deepcopy(self.network).double())

    def gains(self) -> Tensor:
        with isolated(0), torch.no_grad():
            return self.network.gains()

    def latents(self, sequences: Sequences) -> Floats:
        """[frame, latent], and NaN for a frame that lacks a value."""
        with isolated(0), torch.no_grad():
            windows, lost = self.preparation(sequences._replace(inputs=self._no_inputs(sequences)), "X")
            return np.where(np.isnan(lost)[:, None], np.nan, encode(self.network, windows.frames))

    def forecast(self, sequences: Sequences, recordings: int, gains: Tensor | None = None) -> Forecasts:
        """The windows of all sequences are shared out evenly among the `recordings`."""
        with isolated(0), torch.no_grad():
            ends = torch.from_numpy(window_ends(sequences.lengths, self.format.lag)[0]).view(recordings, -1)
            (windows, lost), kind = self.preparation(sequences, "x"), self.network.whitening.dtype
            windows = windows._replace(frames=windows.frames.to(kind), inputs=windows.inputs.to(kind))
            return forecast(self.network, windows, lost, ends, gains)

    def read_path(self, x: Any, inputs: Any, causal: bool = False) -> tuple[Recording, Sequences]:
        sequences, count, unseen = self.format.read_path(x, inputs)
        rows = sequences.rows.reshape(count, sequences.lengths[0], -1) if unseen else None
        forecasts = (self.precise() if causal else self).forecast(sequences, count)
        if not forecasts.complete.any() and (
            rows is None or not self.evidence.signatures or np.isnan(rows).all()
        ):
            raise ValueError(
                f"x has no {self.format.lag + 1} frames in a row without a missing value, which this model "
                "needs. Fill the gaps, or fit it without the columns that are missing."
            )
        return Recording(forecasts, rows, unseen), sequences

    def open_edges(self, sequences: Sequences) -> np.ndarray:
        """As `model.open_edges`, for every window."""
        if np.isnan(sequences.rows).any() and self.design.by_state:
            raise ValueError(
                "X has missing values, and the gates need the whole state. Fill them, or cut X there."
            )
        with isolated(0), torch.no_grad():
            ends = torch.from_numpy(window_ends(sequences.lengths, self.format.lag)[0])
            return open_edges(self.network, self.preparation(sequences, "X")[0], ends)

    def log_likelihood(self, sequences: Sequences, regimes: np.ndarray | None) -> float:
        """The mean over the complete steps, in each sequence's regime or else under a chain of regimes."""
        forecasts = self.forecast(sequences, 1)
        (ends, owners), complete = window_ends(sequences.lengths, self.format.lag), forecasts.complete[0] > 0
        if not complete.any():
            raise ValueError(f"X has no {self.format.lag + 1} frames in a row without a missing value.")
        with isolated(0), torch.no_grad():
            windows, lost = self.preparation(sequences, "X")
            frames, lost = windows.frames[ends[complete]], lost[ends[complete]]
            constant = log_normaliser(self.network, self.preparation.preprocessor, frames, lost).mean()
        pure = forecasts.log_likelihood()[0]
        if regimes is None:
            steps = logsumexp(
                pure, 1, chain.foresight(pure, chain.USUAL_RATE, np.diff(owners, prepend=-1) > 0)
            )
        else:
            steps = pure[np.arange(len(pure)), regimes[owners]]
        return float(steps[complete].mean() + constant)

    def to_tree(self) -> Tree:
        encoder, (preprocessor, input_units, lag) = self.network.encoder, self.preparation
        return {
            "latents": self.network.experts.reader.shape[1],
            "rounds": len(encoder.bends) if isinstance(encoder, Flow) else 0,
            "kinked": any(isinstance(part, torch.nn.PReLU) for part in encoder.modules()),
            "design": self.design.to_tree(),
            "format": self.format.to_tree(),
            "prepare": {"front": preprocessor.to_tree(), "input_units": input_units.to_tree(), "lag": lag},
            "network": self.network.state_dict(),
            "usual": self.normal_range.to_tree(),
            **self.evidence.to_tree(),
        }

    @classmethod
    def from_tree(cls, tree: Tree) -> "Fitted":
        form, latents, design = (
            Format.from_tree(tree["format"]),
            tree["latents"],
            Design.from_tree(tree["design"]),
        )
        preprocessor = Preprocessor.from_tree(tree["prepare"]["front"], form.frame, latents)
        encoder = new_encoder(
            tree["encoder"], len(preprocessor.jitter), latents, tree["rounds"], tree["kinked"]
        )
        network = Network(encoder, len(tree["regimes"]), latents, form.lag, form.n_inputs, design)
        return cls(
            form,
            design,
            Preparation(preprocessor, Units.from_tree(tree["prepare"]["input_units"]), form.lag),
            with_weights(network, tree["network"]).requires_grad_(False),
            Evidence.from_tree(tree),
            NormalRange.from_tree(tree["usual"]),
        )

    def _no_inputs(self, sequences: Sequences) -> Floats:
        return np.tile(self.preparation.input_units.mean, (len(sequences.rows), 1))
