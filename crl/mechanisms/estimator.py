"""MechanismMoE, the estimator that users call."""

import os
import warnings
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from crl.estimator import Estimator
from crl.mechanisms import learning, mixing, segments, switching
from crl.mechanisms.design import Design, find_rules
from crl.mechanisms.diagnosis import Diagnosis
from crl.mechanisms.discovery import discover
from crl.mechanisms.evidence import Evidence, Recording
from crl.mechanisms.filtering import Filter
from crl.mechanisms.fitted import Fitted
from crl.mechanisms.fitting import expected_steps
from crl.mechanisms.following import Course, follow
from crl.mechanisms.labels import Labels, as_several, cut, read_labels
from crl.mechanisms.preprocessing import choose_encoder
from crl.mechanisms.sequences import Format, Sequences, by_sequence, check_active, check_jump_rate
from crl.mechanisms.stream import Stream
from crl.storage.encoding import Tree
from crl.training import Trainer
from crl.validation import Floats, check_choice, check_groups, check_integer
from crl.validation.edges import Edges, check_names, column_names

_ENCODERS = ("auto", "invertible", "vae", "convolutional", "identity")
_SWITCHING = {"hard_switching": switching.hard_switching, "soft_switching": switching.soft_switching}
_MOST_SOURCES, MOST_REGIMES = 256, 64


class MechanismMoE(Estimator):
    """Learns a system's regimes from recordings of each, and then follows its drifts and switches.

    It needs no equations and no recording of a transition. docs/mechanisms.md is its guide.

    Parameters
    ----------
    n_latents : int
        How many variables describe a frame. At most the number of columns.
    lag : int
        How many frames a step reads.
    seed : int
        Fixes the random start and the order of the batches.
    n_regimes : int, optional
        Finds this many regimes in recordings without labels, and names them 0, 1 and so on.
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
    latent_names_ : list of str, or None
        The columns' names, where the columns are the latents.
    history_ : DataFrame
        The held-out negative log-likelihood and the edges a regime, along the training.
    """

    _KIND = "MechanismMoE"
    _ADDED_SETTINGS: ClassVar[Tree] = {
        "experts": "shared",
        "gates": "fixed",
        "forbid": (),
        "require": (),
        "n_regimes": None,
    }

    def __init__(
        self,
        n_latents: int = 8,
        lag: int = 2,
        seed: int = 0,
        *,
        n_regimes: int | None = None,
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
        self.n_regimes = n_regimes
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
        regimes: Any = None,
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
            ``[sequence, time, height, width]``, with or without a last axis of channels. One long recording
            may be ``[time, observation]``. NaN marks a missing value.
        regimes : ``[sequence]``, ``[sequence, time]`` or DataFrame
            A str or an int for each sequence, or for each frame. Frames with None, NaN or "" are not learnt
            from. A DataFrame holds intervals, with the columns start, end, regime and, for several sequences,
            sequence. They count frames, and `end` is the first frame after. Leave it out to use `n_regimes`.
        inputs : ``[sequence, time, input]``, optional
            Known drives. Frame ``t`` drives the step from ``t`` to ``t + 1``.
        groups : ``[sequence]``, optional
            Sequences with the same label are held out together. Label them by person, if you can.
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
        check_choice("encoder", self.encoder, _ENCODERS)
        X, regimes, inputs = as_several(X, regimes, inputs)
        form, whole = Format.read_first(X, inputs, lag)
        if self.encoder == "identity":
            latents = whole.rows.shape[1]
        self._check_sizes(form, latents)
        names = check_names(names, whole.rows.shape[1], "names") or column_names(X)
        input_names = check_names(input_names, form.n_inputs, "input_names") or column_names(inputs)
        design, groups = (
            self._check_design(form, latents, names, input_names),
            check_groups(groups, len(whole.lengths)),
        )
        labels, codes = self._label(form, whole, regimes)
        stretches = cut(whole, codes, lag + 1)
        counts = np.bincount(stretches.regimes, stretches.sequences.lengths - lag, len(labels))
        self._check_regimes(dict(zip(labels.tolist(), counts, strict=True)))
        sequences, groups = learning.for_the_network(stretches, lag), groups[stretches.sources]
        complete = sequences.rows[~np.isnan(sequences.rows).any(1)]
        kind = choose_encoder(complete, form.frame, latents) if self.encoder == "auto" else self.encoder
        task = learning.Task(form, design, kind, latents, int(self.n_restarts), int(self.max_steps))

        data: list[Any] = [sequences, stretches.regimes, groups]
        if design.rules is not None or kind == "vae":  # No checkpoint of another network may be resumed.
            data.append(design.to_tree())
        expected = expected_steps(kind, task.restarts, task.steps, design)
        with self._training(data, expected, checkpoint, distributed) as job:
            trainer = Trainer("Best start: ", job)
            fitted, diagnosis, held_out = learning.train(
                task, sequences, stretches.regimes, groups, labels.tolist(), trainer
            )
        self._fitted, self._diagnosis = learning.finish(
            fitted, diagnosis, stretches, groups, held_out, labels.tolist()
        )
        self.regimes_, self.encoder_, self.latent_names_ = labels, kind, names if kind == "identity" else None
        self._finish_fit(trainer.history, trainer.stop_reason)
        return self

    def transform(self, X: Any) -> Any:
        """Returns the latents ``[sequence, time, n_latents]``, or a list for sequences of unequal length.

        Each holds only up to a monotone map, and their order means nothing. A frame that lacks a value gets
        NaN.
        """
        check_is_fitted(self)
        sequences = self._fitted.format.read_frames(X)
        return by_sequence(self._fitted.latents(sequences), sequences.lengths)

    def mixing(
        self,
        x: Any,
        inputs: Any = None,
        active: Any = None,
        method: str = "experts",
        return_std: bool = False,
        *,
        causal: bool = False,
        jump_rate: float | str = "auto",
        window: int | None = None,
    ) -> Any:
        """Returns the regimes' weights ``[time, regime]``. Each row is not negative and sums to 1.

        Parameters
        ----------
        x : array
            One recording ``[time, observation]``, several that share a path ``[recording, time,
            observation]``, or independent windows ``[recording, time, lag + 1, observation]``. NaN marks a
            missing value, and may fill whole columns.
        inputs : array, optional
            With the leading axes of `x`.
        active : list of labels, optional
            The regimes that may take part, in the order of the columns. The default is `regimes_`.
        method : {"experts", "centroid", "hard_switching", "soft_switching"}
            The first uses all the evidence. "centroid" is the poster's least squares on the latents' means.
            The last two are baselines that can only switch between the experts: a hidden Markov model's best
            path, and its posterior.
        return_std : bool
            Also returns each weight's standard error.
        causal : bool
            Uses for each frame only that frame and earlier ones, as `stream` does.
        jump_rate : float or "auto"
            The sudden changes that you expect in a frame, such as 0.001. With 0, the weights only drift.
        window : int, optional
            For "centroid", smooths with a moving average of this many frames. The default is a penalty on
            roughness, whose strength is chosen from the recording.
        """
        check_is_fitted(self)
        check_choice("method", method, ("experts", "centroid", *_SWITCHING))
        if window is not None and check_integer("window", window, minimum=1) and method != "centroid":
            raise ValueError(f'window serves method="centroid" only, and method is {method!r}.')
        if (causal or check_jump_rate(jump_rate) is not None) and method != "experts":
            raise ValueError(f'causal and jump_rate serve method="experts" only, and method is {method!r}.')
        if return_std and method in _SWITCHING:
            raise ValueError(f'{method} has no error bars. Use "experts" or "centroid" with return_std.')
        chosen = check_active(active, self.regimes_.tolist())
        recording, sequences = self._fitted.read_path(x, inputs, causal)
        if method == "experts":
            weights, std = self._follow(recording, chosen, causal, jump_rate)[:2]
            return (weights, std) if return_std else weights
        forecasts = recording.forecasts.among(chosen)
        if not forecasts.complete.any():
            raise ValueError(f'{method} needs frames without a missing value. Use method="experts".')
        if method in _SWITCHING:
            return _SWITCHING[method](
                np.pad(forecasts.log_likelihood(), ((0, 0), (recording.unseen, 0), (0, 0)))
            )
        latents = self._fitted.latents(sequences).reshape(
            len(forecasts.shift), recording.frames, -1, forecasts.shift.shape[2]
        )
        weights, variance = mixing.by_centroids(
            latents[:, :, -1], self._fitted.evidence.centroids.among(chosen), window
        )
        return (weights, np.sqrt(variance)) if return_std else weights

    def segments(
        self,
        x: Any,
        inputs: Any = None,
        active: Any = None,
        *,
        causal: bool = False,
        jump_rate: float | str = "auto",
    ) -> pd.DataFrame:
        """Returns a row for each stretch of one regime, and for each transition. It reads as `mixing` does.

        `start` is its first frame, and `end` the first after it. `regime` is the label of the regime that
        leads, and `confidence` its mean weight. Where the lead passes on gradually, the frames in which no
        weight reaches 0.8 are a "transition". `from` and `to` then name the regimes at its ends, and
        `confidence` is the probability that the frames hold a mixture.
        """
        check_is_fitted(self)
        chosen = check_active(active, self.regimes_.tolist())
        course = self._follow(self._fitted.read_path(x, inputs, causal)[0], chosen, causal, jump_rate)
        return segments.tabulate(course, self.regimes_[chosen].tolist())

    def stream(self, active: Any = None, *, jump_rate: float | str = "auto") -> Stream:
        """Returns an object whose `update` takes frames as they arrive, and gives their weights."""
        check_is_fitted(self)
        labels = self.regimes_.tolist()
        return Stream(self._fitted, labels, check_active(active, labels), check_jump_rate(jump_rate))

    def score(self, X: Any, regimes: Any = None, inputs: Any = None) -> float:
        """Returns the log-likelihood of new recordings under the experts, in nats a step. Higher is better.

        It takes what `fit` takes. Without `regimes`, a hidden Markov model sums over them. Scores compare
        fits to the same data. For pictures, they compare only recordings under one fit.
        """
        check_is_fitted(self)
        X, regimes, inputs = as_several(X, regimes, inputs)
        sequences, known = self._fitted.format.read_steps(X, inputs), self.regimes_.tolist()
        if regimes is None:
            return self._fitted.log_likelihood(sequences, None)
        labels, codes = read_labels(regimes, sequences.lengths)
        if unknown := [label for label in labels.tolist() if label not in known]:
            raise ValueError(f"regimes holds the unknown regime {unknown[0]!r}. The fit had {known}.")
        stretches = cut(sequences, codes, self._fitted.format.lag + 1)
        if not len(stretches.regimes):
            raise ValueError(
                f"No label lasts for the {self._fitted.format.lag + 1} frames that a step needs."
            )
        places = np.array([known.index(label) for label in labels.tolist()])
        return self._fitted.log_likelihood(stretches.sequences, places[stretches.regimes])

    def graphs(self) -> Floats:
        """Returns each edge's probability, ``[regime, latent, (delay - 1) * n_latents + source]``.

        The model reads an edge whose probability is above 0.5, and is blind to the others. With
        `gates="state"` these are the edges that can open.
        """
        with self._predicting():
            logits = self._fitted.network.experts.reader.ruled_logits
        return logits[..., : self._fitted.format.lag * logits.shape[1]].double().sigmoid().numpy()

    def local_graphs(self, X: Any, inputs: Any = None) -> Any:
        """Returns the edges that each regime would read at each step, or a list for unequal lengths.

        The array is bool ``[sequence, time - lag, regime, latent, (delay - 1) * n_latents + source]``.
        Step ``t`` gives frame ``t + lag``. Unless `gates="state"`, every step has the edges of `graphs`.
        """
        check_is_fitted(self)
        sequences, lag = self._fitted.format.read_steps(X, inputs), self._fitted.format.lag
        edges = self._fitted.open_edges(sequences)
        return by_sequence(edges[..., : lag * edges.shape[2]], sequences.lengths - lag)

    def diagnose(self, x: Any = None, inputs: Any = None, active: Any = None) -> Diagnosis:
        """Says what to trust, and warns of each doubt. Print the result.

        Given a recording as for `mixing`, it also marks the frames that no mixture of the `active` regimes
        explains.
        """
        check_is_fitted(self)
        diagnosis, chosen = self._diagnosis, check_active(active, self.regimes_.tolist())
        if x is not None:
            recording = self._fitted.read_path(x, inputs)[0]
            outside = self._outside(recording, chosen)
            diagnosis = diagnosis.with_recording(outside, len(recording.forecasts.shift))
        for doubt in diagnosis.warnings:
            warnings.warn(doubt, stacklevel=2)
        return diagnosis

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_network" in state:  # A pickle of release 0.1.0 holds the parts one by one.
            state = {"latent_names_": None} | state
            form, preparation, network, usual = map(state.pop, ("_format", "_prepare", "_network", "_usual"))
            evidence = Evidence(state.pop("_centroids"), state.pop("_paces"))
            state["_fitted"] = Fitted(form, Design(), preparation, network, evidence, usual)
        super().__setstate__(state)

    def _follow(
        self, recording: Recording, chosen: list[int], causal: bool, jump_rate: float | str
    ) -> Course:
        evidence, rate = self._fitted.evidence.among(chosen), check_jump_rate(jump_rate)
        recording = recording._replace(forecasts=recording.forecasts.among(chosen))
        if causal:
            return Filter(evidence, len(recording.forecasts.shift), rate).update(recording)
        return follow(evidence, recording, rate)

    def _outside(self, recording: Recording, chosen: list[int], known: Course | None = None) -> np.ndarray:
        """Also where the regimes that are not chosen would lead. `known` is the course among all regimes."""
        evidence = self._fitted.evidence
        course = known or follow(evidence, recording)
        unlike = self._fitted.normal_range.outside(recording.forecasts, evidence, course)
        return unlike | (course.weights[:, chosen].sum(1) < 0.5)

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
            "n_regimes": self.n_regimes,
        }

    def _fit_to_tree(self) -> Tree:
        return {
            "regimes": self.regimes_.tolist(),
            "encoder": self.encoder_,
            "latent_names": self.latent_names_,
            "diagnosis": self._diagnosis.to_tree(),
            "held_out_loss": self._diagnosis.held_out_loss,
            **self._fitted.to_tree(),
        }

    def _fit_from_tree(self, tree: Tree) -> None:
        self._fitted = Fitted.from_tree(tree)
        self._diagnosis = Diagnosis.from_tree(tree["diagnosis"], tree["held_out_loss"], tree["regimes"])
        self.regimes_, self.encoder_, self.latent_names_ = (
            np.array(tree["regimes"]),
            tree["encoder"],
            tree["latent_names"],
        )

    def _label(self, form: Format, sequences: Sequences, regimes: Any) -> Labels:
        if (
            self.n_regimes is not None
            and check_integer("n_regimes", self.n_regimes, minimum=2) > MOST_REGIMES
        ):
            raise ValueError(f"n_regimes is {self.n_regimes}, and the limit is {MOST_REGIMES}.")
        if regimes is not None:
            labels = read_labels(regimes, sequences.lengths)
            if self.n_regimes not in (None, len(labels.names)):
                raise ValueError(
                    f"n_regimes is {self.n_regimes}, but there are {len(labels.names)} labels. Leave one of "
                    "the two out."
                )
            return labels
        if self.n_regimes is None:
            raise ValueError("Pass regimes to fit, or set n_regimes to find them without labels.")
        if len(form.frame) > 1:
            raise ValueError("Pictures need labels. Pass regimes, or flatten each picture into columns.")
        return discover(sequences, self.n_regimes, self.seed)

    def _check_design(
        self, form: Format, latents: int, names: list[str] | None, input_names: list[str] | None
    ) -> Design:
        check_choice("experts", self.experts, ("shared", "independent"))
        check_choice("gates", self.gates, ("fixed", "state"))
        learnt = self.encoder != "identity"
        variables = latents if learnt else names or latents, input_names or form.n_inputs
        rules = find_rules(self.forbid, self.require, *variables, form.lag, learnt)
        return Design(self.experts == "independent", self.gates == "state", rules)

    def _check_regimes(self, windows: dict[Any, float]) -> None:
        if len(windows) < 2:
            raise ValueError(
                f"There is only one regime, {next(iter(windows))!r}. A mixture needs recordings of two or "
                "more."
            )
        for label, count in windows.items():
            if count < learning.LEAST_WINDOWS:
                raise ValueError(
                    f"The regime {label!r} has only {count:.0f} steps after the first {self.lag} frames of "
                    f"its sequences. Record at least {learning.LEAST_WINDOWS}, and better several hundred."
                )

    def _check_sizes(self, form: Format, latents: int) -> None:
        if latents > (columns := np.prod(form.frame)):
            raise ValueError(f"X has only {columns} columns. Set n_latents to {columns} or fewer.")
        if (sources := self.lag * latents + form.n_inputs) > _MOST_SOURCES:
            counted = "columns" if self.encoder == "identity" else "n_latents"
            raise ValueError(f"lag × {counted} + inputs is {sources}. Lower it to {_MOST_SOURCES} or less.")
        if self.encoder == "convolutional" and len(form.frame) < 2:
            raise ValueError('encoder="convolutional" needs pictures: X as [sequence, time, height, width].')
