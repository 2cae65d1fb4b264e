"""MechanismMoE, the estimator that users call."""

import os
import warnings
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.utils.validation import check_is_fitted

from crl.estimator import Estimator, with_weights
from crl.mechanisms import mixing, old_pickles, switching
from crl.mechanisms.assessment import diagnose, find_centroids
from crl.mechanisms.design import Design, find_rules
from crl.mechanisms.diagnosis import Diagnosis
from crl.mechanisms.fitting import Fitter, expected_steps, new_encoder
from crl.mechanisms.flow import Flow
from crl.mechanisms.front import Preprocessor, Units
from crl.mechanisms.mixing import Centroids, Forecasts
from crl.mechanisms.model import Preparation, encode, forecast, open_edges
from crl.mechanisms.network import Network
from crl.mechanisms.outliers import NormalRange
from crl.mechanisms.preprocessing import choose_encoder, fit_preprocessor
from crl.mechanisms.sequences import Format, by_sequence, check_active, check_regimes
from crl.mechanisms.windows import Windows, split, window_ends
from crl.storage.encoding import Tree
from crl.training import Trainer
from crl.validation import Floats, check_choice, check_groups, check_integer
from crl.validation.edges import Edges, check_names, column_names

_ENCODERS = ("auto", "invertible", "vae", "convolutional", "identity")
_SWITCHING = {"hard_switching": switching.hard_switching, "soft_switching": switching.soft_switching}
_LEAST_WINDOWS, _MOST_SURVEYED = 20, 2000
_MOST_SOURCES = 256


class MechanismMoE(Estimator):
    """Learns a system's regimes from recordings of each, and then follows its drift between them.

    It needs no equations and no recording of a transition. docs/mechanisms.md is its guide.

    Parameters
    ----------
    n_latents : int
        How many variables describe a frame. At most the number of columns.
    lag : int
        How many frames a step reads.
    seed : int
        Fixes the random start and the order of the batches.
    encoder : {"auto", "invertible", "vae", "convolutional", "identity"}
        "auto" is convolutional for pictures. Otherwise it is invertible, behind a projection onto `n_latents`
        principal components, unless those lose much and there is enough data for the VAE. "identity" makes
        each column a latent, whatever `n_latents` is, so that the graphs are between your own variables.
    experts : {"shared", "independent"}
        Whether the regimes share their networks, and differ by sparse changes, or each has its own.
    gates : {"fixed", "state"}
        With "state", a regime's edges can open and close from step to step. See `local_graphs`.
    forbid, require : lists of (source, target) pairs
        Edges that no regime has, or that all have at every step, over all delays. A variable is an index, in
        which the inputs follow the latents, or a name. A column's name needs `encoder="identity"`.
    n_restarts : int
        Short starts, of which the most likely on held-out data is trained on.
    max_steps : int
        The steps of the main phase of training. The others take shares of it.
    verbose : bool
        Shows progress bars.
    device : str
        Where `fit` trains: "cpu" or "cuda". The fitted model is kept on the CPU.

    Attributes
    ----------
    regimes_ : array
        The labels, sorted.
    encoder_ : str
    history_ : DataFrame
        The held-out negative log-likelihood and the edges a regime, along the training.
    """

    _KIND = "MechanismMoE"
    _ADDED_SETTINGS: ClassVar[Tree] = {"experts": "shared", "gates": "fixed", "forbid": (), "require": ()}

    def __init__(
        self,
        n_latents: int = 8,
        lag: int = 2,
        seed: int = 0,
        *,
        encoder: str = "auto",
        experts: str = "shared",
        gates: str = "fixed",
        forbid: Edges = (),
        require: Edges = (),
        n_restarts: int = 6,
        max_steps: int = 1500,
        verbose: bool = False,
        device: str = "cpu",
    ) -> None:
        self.n_latents = n_latents
        self.lag = lag
        self.seed = seed
        self.encoder = encoder
        self.experts = experts
        self.gates = gates
        self.forbid = forbid
        self.require = require
        self.n_restarts = n_restarts
        self.max_steps = max_steps
        self.verbose = verbose
        self.device = device

    def fit(
        self,
        X: Any,
        regimes: Any,
        inputs: Any = None,
        groups: Any = None,
        *,
        names: Sequence[str] | None = None,
        input_names: Sequence[str] | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        distributed: bool = False,
    ) -> Self:
        """Learns the latents, and an expert for each regime.

        Parameters
        ----------
        X : array, tensor, or list of sequences of any lengths
            ``[sequence, time, observation]``, evenly sampled and in any units. Pictures are
            ``[sequence, time, height, width]``, with or without a last axis of channels.
        regimes : ``[sequence]``
            A str or an int for each. A sequence stays in its regime throughout.
        inputs : ``[sequence, time, input]``, optional
            Known drives. Frame ``t`` drives the step from ``t`` to ``t + 1``.
        groups : ``[sequence]``, optional
            Sequences with the same label are held out together.
        names, input_names : lists of str, optional
            For `forbid` and `require`. The default is the columns' names, where the sequences are DataFrames.
        checkpoint : path, optional
            A file that follows the training. An interrupted fit goes on from it, to the same result.
        distributed : bool
            Shares each batch among the ranks of torch.distributed, which must all make this call alike.
        """
        latents = check_integer("n_latents", self.n_latents, minimum=1)
        lag = check_integer("lag", self.lag, minimum=1)
        self._check_shared_settings()
        restarts, steps = int(self.n_restarts), int(self.max_steps)
        check_choice("encoder", self.encoder, _ENCODERS)
        form, sequences = Format.read_first(X, inputs, lag)
        if self.encoder == "identity":
            latents = sequences.rows.shape[1]
        labels, numbers = check_regimes(regimes, len(sequences.lengths))
        recordings = check_groups(groups, len(numbers))
        counts = np.bincount(numbers, sequences.lengths - lag)
        self._check_sizes(form, latents, dict(zip(labels.tolist(), counts, strict=True)))
        names = check_names(names, sequences.rows.shape[1], "names") or column_names(X)
        input_names = check_names(input_names, form.n_inputs, "input_names") or column_names(inputs)
        design = self._check_design(form, latents, names, input_names)
        kind = choose_encoder(sequences.rows, form.frame, latents) if self.encoder == "auto" else self.encoder

        expected = expected_steps(kind, restarts, steps, design)
        data: list[Any] = [sequences, numbers, recordings]
        if design.rules is not None or kind == "vae":  # No checkpoint of another network may be resumed.
            data.append(design.to_tree())
        with self._training(data, expected, checkpoint, distributed) as job:
            trainer = Trainer("Best start: ", job)
            preprocessor = fit_preprocessor(sequences.rows, form.frame, latents, kind, trainer, 2 * steps)
            preparation = Preparation(preprocessor, Units.fit(sequences.inputs), lag)
            windows, reconstruction_error = preparation(sequences, "X")
            train, held_out = (
                windows._replace(ends=ends) for ends in split(sequences.lengths, numbers, recordings, lag)
            )
            fitter = Fitter(train, held_out, len(numbers) / counts.sum(), steps, kind, design)
            network = fitter.fit(latents, restarts, trainer)

            def survey(part: Windows) -> list[Forecasts]:
                return [
                    forecast(network, part, reconstruction_error, ends[None, :_MOST_SURVEYED])
                    for ends in part.ends
                ]

            centroids = find_centroids([encode(network, train.frames[ends]) for ends in train.ends])
            seen, unseen = survey(train), survey(held_out)

        self._diagnosis = diagnose(
            unseen, centroids, labels.tolist(), trainer.stop_reason, trainer.best_score
        )
        self._format, self._preparation, self._network = form, preparation, network.cpu()
        if preprocessor.compressor is not None:
            preprocessor.compressor.cpu()
        self._centroids, self._step_sizes = (
            centroids,
            find_centroids([part.log_step_size[0] for part in seen]),
        )
        self._normal_range = NormalRange.fit([*seen, *unseen], centroids)
        self.regimes_, self.encoder_, self._design = labels, kind, design
        self._finish_fit(trainer.history, trainer.stop_reason)
        return self

    def transform(self, X: Any) -> Any:
        """Returns the latents ``[sequence, time, n_latents]``, or a list for sequences of unequal length.

        Each holds only up to a monotone map, and their order means nothing.
        """
        with self._predicting():
            rows, _, lengths = self._format.read_frames(X)
            latents = encode(
                self._network, torch.from_numpy(self._preparation.preprocessor(rows, "X")[0]).float()
            )
        return by_sequence(latents, lengths)

    def mixing(
        self,
        x: Any,
        inputs: Any = None,
        active: Any = None,
        method: str = "experts",
        return_std: bool = False,
        *,
        window: int | None = None,
    ) -> Any:
        """Returns the regimes' weights ``[time, regime]``. Each row is not negative and sums to 1.

        Parameters
        ----------
        x : array
            One recording ``[time, observation]``, several that share a path ``[recording, time,
            observation]``, or independent windows ``[recording, time, lag + 1, observation]``.
        inputs : array, optional
            With the leading axes of `x`.
        active : list of labels, optional
            The regimes that may take part, in the order of the columns. The default is `regimes_`.
        method : {"experts", "centroid", "hard_switching", "soft_switching"}
            "centroid" is the poster's least squares on the latents' means. The last two are baselines that
            can only switch between regimes: a hidden Markov model's best path, and its posterior.
        return_std : bool
            Also returns each weight's standard error. It leaves out the error of the fit itself.
        window : int, optional
            For "centroid", smooths with a moving average of this many frames. The default is a penalty on
            roughness, whose strength is chosen from the recording.
        """
        check_is_fitted(self)
        check_choice("method", method, ("experts", "centroid", *_SWITCHING))
        if window is not None and check_integer("window", window, minimum=1) and method != "centroid":
            raise ValueError(f'window serves method="centroid" only, and method is {method!r}.')
        if return_std and method in _SWITCHING:
            raise ValueError(f'{method} has no error bars. Use "experts" or "centroid" with return_std.')
        chosen = check_active(active, self.regimes_.tolist())
        forecasts, latents = self._forecast(x, inputs)
        forecasts, centroids = forecasts.among(chosen), self._centroids.among(chosen)
        unseen = latents.shape[1] - forecasts.reconstruction_error.shape[1]
        if method in _SWITCHING:
            return _SWITCHING[method](np.pad(forecasts.log_likelihood(), ((0, 0), (unseen, 0), (0, 0))))
        if window is not None:
            weights, variance = mixing.by_centroid_window(latents, centroids, window)
            return (weights, np.sqrt(variance)) if return_std else weights
        if method == "centroid":
            weights, smoother = mixing.by_centroids(latents, centroids)
        else:
            weights, smoother = mixing.by_experts(
                forecasts, centroids, self._step_sizes.among(chosen), unseen
            )
        return (weights, np.sqrt(smoother.variance())) if return_std else weights

    def graphs(self) -> Floats:
        """Returns each edge's probability, ``[regime, latent, (delay - 1) * n_latents + source]``.

        The model reads an edge whose probability is above 0.5, and is blind to the others. With
        `gates="state"` these are the edges that can open.
        """
        with self._predicting():
            logits = self._network.experts.reader.ruled_logits
        return logits[..., : self._format.lag * logits.shape[1]].double().sigmoid().numpy()

    def local_graphs(self, X: Any, inputs: Any = None) -> Any:
        """Returns the edges that each regime would read at each step, or a list for unequal lengths.

        The array is bool ``[sequence, time - lag, regime, latent, (delay - 1) * n_latents + source]``.
        Step ``t`` gives frame ``t + lag``. Unless `gates="state"`, every step has the edges of `graphs`.
        """
        with self._predicting():
            sequences, lag = self._format.read_steps(X, inputs), self._format.lag
            ends = torch.from_numpy(window_ends(sequences.lengths, lag)[0])
            edges = open_edges(self._network, self._preparation(sequences, "X")[0], ends)
        return by_sequence(edges[..., : lag * edges.shape[2]], sequences.lengths - lag)

    def diagnose(self, x: Any = None, inputs: Any = None) -> Diagnosis:
        """Says what to trust, and warns of each doubt. Print the result.

        Given a recording as for `mixing`, it also marks the frames that no mixture explains.
        """
        check_is_fitted(self)
        diagnosis = self._diagnosis
        if x is not None:
            forecasts, latents = self._forecast(x, inputs)
            unseen = latents.shape[1] - forecasts.reconstruction_error.shape[1]
            weights, _ = mixing.by_experts(forecasts, self._centroids, self._step_sizes, unseen)
            outside = self._normal_range.outside(forecasts, self._centroids, weights)
            diagnosis = diagnosis.with_recording(outside, len(latents))
        for doubt in diagnosis.warnings:
            warnings.warn(doubt, stacklevel=2)
        return diagnosis

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(old_pickles.rename_attributes(state))

    def _settings_to_tree(self) -> Tree:
        return {
            "encoder": self.encoder,
            "lag": self.lag,
            "max_steps": self.max_steps,
            "n_latents": self.n_latents,
            "n_restarts": self.n_restarts,
            "seed": self.seed,
            "experts": self.experts,
            "gates": self.gates,
            **self._edges_to_tree(),
        }

    def _fit_to_tree(self) -> Tree:
        encoder, (preprocessor, input_units, lag) = self._network.encoder, self._preparation
        return {
            "regimes": self.regimes_.tolist(),
            "encoder": self.encoder_,
            "latents": self._network.experts.reader.shape[1],
            "rounds": len(encoder.bends) if isinstance(encoder, Flow) else 0,
            "kinked": any(isinstance(part, torch.nn.PReLU) for part in encoder.modules()),
            "design": self._design.to_tree(),
            "format": self._format.to_tree(),
            "prepare": {"front": preprocessor.to_tree(), "input_units": input_units.to_tree(), "lag": lag},
            "network": self._network.state_dict(),
            "centroids": self._centroids.to_tree(),
            "paces": self._step_sizes.to_tree(),
            "usual": self._normal_range.to_tree(),
            "diagnosis": self._diagnosis.to_tree(),
            "held_out_loss": self._diagnosis.held_out_loss,
        }

    def _fit_from_tree(self, tree: Tree) -> None:
        form, latents, rounds = Format.from_tree(tree["format"]), tree["latents"], tree["rounds"]
        preprocessor = Preprocessor.from_tree(tree["prepare"]["front"], form.frame, latents)
        features, self._design = len(preprocessor.jitter), Design.from_tree(tree["design"])
        encoder = new_encoder(tree["encoder"], features, latents, rounds, tree["kinked"])
        network = Network(encoder, len(tree["regimes"]), latents, form.lag, form.n_inputs, self._design)
        self._format, self._network = form, with_weights(network, tree["network"]).requires_grad_(False)
        self._preparation = Preparation(
            preprocessor, Units.from_tree(tree["prepare"]["input_units"]), form.lag
        )
        self._centroids = Centroids.from_tree(tree["centroids"])
        self._step_sizes = Centroids.from_tree(tree["paces"])
        self._normal_range = NormalRange.from_tree(tree["usual"])
        self._diagnosis = Diagnosis.from_tree(tree["diagnosis"], tree["held_out_loss"])
        self.regimes_, self.encoder_ = np.array(tree["regimes"]), tree["encoder"]

    def _forecast(self, x: Any, inputs: Any) -> tuple[Forecasts, Floats]:
        """Also returns the latents at every time step, which may start before the first window ends."""
        sequences, recordings, unseen = self._format.read_path(x, inputs)
        with self._predicting():
            windows, reconstruction_error = self._preparation(sequences, "x")
            ends = torch.from_numpy(window_ends(sequences.lengths, windows.lag)[0]).view(recordings, -1)
            forecasts = forecast(self._network, windows, reconstruction_error, ends)
            if not unseen:
                return forecasts, forecasts.latents
            return forecasts, encode(self._network, windows.frames).reshape(
                recordings, sequences.lengths[0], -1
            )

    def _check_design(
        self, form: Format, latents: int, names: list[str] | None, input_names: list[str] | None
    ) -> Design:
        check_choice("experts", self.experts, ("shared", "independent"))
        check_choice("gates", self.gates, ("fixed", "state"))
        learnt = self.encoder != "identity"
        variables = latents if learnt else names or latents, input_names or form.n_inputs
        rules = find_rules(self.forbid, self.require, *variables, form.lag, learnt)
        return Design(self.experts == "independent", self.gates == "state", rules)

    def _check_sizes(self, form: Format, latents: int, windows: dict[Any, float]) -> None:
        for label, count in windows.items():
            if count < _LEAST_WINDOWS:
                raise ValueError(
                    f"The regime {label!r} has only {count:.0f} steps after the first {self.lag} frames of "
                    f"its sequences. Record at least {_LEAST_WINDOWS}, and better several hundred."
                )
        if latents > (columns := np.prod(form.frame)):
            raise ValueError(f"X has only {columns} columns. Set n_latents to {columns} or fewer.")
        if (sources := self.lag * latents + form.n_inputs) > _MOST_SOURCES:
            counted = "columns" if self.encoder == "identity" else "n_latents"
            raise ValueError(f"lag × {counted} + inputs is {sources}. Lower it to {_MOST_SOURCES} or less.")
        if self.encoder == "convolutional" and len(form.frame) < 2:
            raise ValueError('encoder="convolutional" needs pictures: X as [sequence, time, height, width].')
