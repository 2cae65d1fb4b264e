"""ParameterVAE, the estimator that users call."""

import math
import os
import warnings
from collections.abc import Sequence
from numbers import Real
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.utils.validation import check_is_fitted

from crl.estimator import Estimator, with_weights
from crl.parameters import fitting
from crl.parameters.architecture import DECODERS, ENCODERS, Architecture
from crl.parameters.diagnosis import Diagnosis
from crl.parameters.lag import choose_lag
from crl.parameters.network import Network
from crl.parameters.outcome import Settings
from crl.parameters.rollout import check_start, roll_out
from crl.parameters.rules import as_rules
from crl.parameters.scaling import Scaling
from crl.parameters.transitions import Sizes, Transitions
from crl.storage.encoding import Tree
from crl.validation import (
    Floats,
    check_choice,
    check_groups,
    check_inputs,
    check_integer,
    check_trajectories,
)
from crl.validation.edges import Edges, check_names, column_names

_LAYOUT = "[trajectory, time, variable] or [trajectory, time, object, feature]"
_LEAST_RECORDINGS = 4
_FARTHEST = 1e6  # In standard deviations of the data that was fitted.


class ParameterVAE(Estimator):
    """Finds the hidden constants that differ between trajectories of one system, and where each one acts.

    It needs no equations and no true values. docs/parameters.md is its guide.

    Parameters
    ----------
    n_params : int
        How many constants to look for. Spare ones come out as unused, and always 0.
    decoder : {"spartan", "vcd", "transformer", "mlp"}
        SPARTAN learns a graph for every state, and VCD one for all. The other two have no graph.
    lag : int or "auto"
        How many frames a step reads: 1 for a full state, 2 for positions alone. Use the least that serves.
    seed : int
        Fixes the random start and the order of the batches.
    recipe : {"default", "paper"}
        How to train. In the paper's recipe the encoder learns only through the decoder.
    encoder : {"auto", "least_squares", "mlp", "cnn"}
        The last two are the paper's, and need its recipe. "auto" is "mlp" there, and otherwise least squares.
    normalize : {"all", "kept"}
        Whether the softmax of the paper's SPARTAN runs over all tokens, as in its equation 7, or over those
        with an edge.
    forbid, require : list of (source, target) pairs
        Edges that the graph never has, or always has. A variable is given by its name or index. A source may
        also be an input, or "parameters" for all of those.
    n_restarts : int
        Independent fits. The best on held-out recordings is kept, and `diagnose` compares it with the rest.
    max_steps : int
        The most training steps in a phase. The default recipe takes fewer on most systems.
    kl_weight : float
        The weight of the KL divergence in the paper's recipe. The default recipe's encoder always uses 1.
    logit_weight : float
        Scales the penalty on attention logits, whose weight follows a schedule in the joint phases.
    verbose : bool
        Shows progress bars.
    device : str
        Where `fit` trains: "cpu" or "cuda". The fitted model is kept on the CPU.

    Attributes
    ----------
    lag_ : int
    used_ : bool array, ``[n_params]``
        False for the spare parameters.
    history_ : DataFrame
        Held-out figures along the training of the restart that was kept.
    """

    _KIND = "ParameterVAE"
    _ADDED_SETTINGS: ClassVar[Tree] = {"encoder": "auto", "normalize": "all", "forbid": (), "require": ()}

    def __init__(
        self,
        n_params: int = 3,
        decoder: str = "spartan",
        lag: int | Literal["auto"] = "auto",
        seed: int = 0,
        *,
        recipe: str = "default",
        encoder: str = "auto",
        normalize: str = "all",
        forbid: Edges = (),
        require: Edges = (),
        n_restarts: int = 2,
        max_steps: int = 3000,
        kl_weight: float = 1e-6,
        logit_weight: float = 1e-6,
        verbose: bool = False,
        device: str = "cpu",
    ) -> None:
        self.n_params = n_params
        self.decoder = decoder
        self.lag = lag
        self.seed = seed
        self.recipe = recipe
        self.encoder = encoder
        self.normalize = normalize
        self.forbid = forbid
        self.require = require
        self.n_restarts = n_restarts
        self.max_steps = max_steps
        self.kl_weight = kl_weight
        self.logit_weight = logit_weight
        self.verbose = verbose
        self.device = device

    def fit(
        self,
        X: Any,
        inputs: Any = None,
        groups: Any = None,
        *,
        names: Sequence[str] | None = None,
        input_names: Sequence[str] | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        distributed: bool = False,
    ) -> Self:
        """Learns the system.

        Parameters
        ----------
        X : array, tensor, or list of trajectories of any lengths
            ``[trajectory, time, variable]`` or ``[trajectory, time, object, feature]``, evenly sampled and in
            any units. Each variable, or each object, is a token.
        inputs : ``[trajectory, time, input]``, optional
            Known drives. Frame ``t`` drives the step from ``t`` to ``t + 1``.
        groups : ``[trajectory]``, optional
            Trajectories with the same label are windows of one recording. They share their parameters, and
            are held out together.
        names, input_names : list of str, optional
            Of the tokens and the inputs, for `forbid` and `require`. DataFrames give their columns' names.
        checkpoint : path, optional
            A file that follows the training. An interrupted fit goes on from it, to the same result.
        distributed : bool
            Shares each batch among the ranks of torch.distributed, which must all make this call alike.
        """
        settings, architecture = self._check_settings()
        trajectories = check_trajectories(X, "X", [2, 3], _LAYOUT)
        states = _as_tokens(trajectories, least=2 + (1 if self.lag == "auto" else self.lag))
        drives = check_inputs(inputs, [len(x) for x in states])
        recordings = check_groups(groups, len(states))
        if (count := recordings.max() + 1) < (least := max(_LEAST_RECORDINGS, self.n_params + 2)):
            raise ValueError(
                f"X has {count} {'trajectories' if groups is None else 'groups'}. Parameters are what "
                f"differs between recordings, and finding {self.n_params} takes at least {least}."
            )
        _check_changes(trajectories)

        _, tokens, features = states[0].shape
        sizes = Sizes(tokens, features, 1, drives[0].shape[1], int(self.n_params))
        names = check_names(column_names(X) if names is None else names, tokens, "names")
        input_names = column_names(inputs) if input_names is None else input_names
        input_names = check_names(input_names, sizes.inputs, "input_names")
        rules = as_rules(self.forbid, self.require, names, input_names, sizes)

        def build() -> Network:
            network = architecture.build(sizes._replace(lag=lag))
            network.decoder.rules = None if rules is None else rules.to(torch.get_default_device())
            return network

        lag = choose_lag(states, drives) if self.lag == "auto" else int(self.lag)
        scaling = Scaling.fit(_as_tokens(trajectories, least=lag + 2), drives, lag)
        expected = fitting.expected_steps(self.recipe, self.n_restarts, self.max_steps)
        data = [states, drives, recordings, *([] if rules is None else [rules])]
        with self._training(data, expected, checkpoint, distributed) as job:
            steps = scaling.transitions(states, drives, recordings)
            result = fitting.fit(steps, build, self.recipe, self.n_restarts, settings, job)

        self._frame, self._scaling = trajectories[0].shape[1:], scaling
        self._network, self._diagnosis = result.network.cpu(), result.diagnosis
        self.lag_, self.used_ = scaling.lag, ~result.diagnosis.identifiability.unused
        self._finish_fit(result.history, result.diagnosis.stop_reason)
        return self

    def transform(self, X: Any, inputs: Any = None, return_std: bool = False, *, groups: Any = None) -> Any:
        """Returns the parameters ``[trajectory, n_params]``, and with `return_std` their uncertainties too.

        Each has about zero mean and unit variance over the fitted data, so an uncertainty near 1 says that
        the trajectory does not show it. Trajectories in one of `groups` pool their evidence.
        """
        with self._predicting():
            steps, recordings = self._read(X, inputs, groups)
            posterior = self._network.infer(steps)
        params = posterior.mean.double().numpy()[recordings]
        if not return_std:
            return params
        return params, posterior.covariance.diagonal(dim1=1, dim2=2).sqrt().double().numpy()[recordings]

    def fit_transform(self, X: Any, inputs: Any = None, groups: Any = None) -> Floats:
        """`fit`, and then `transform` of the same trajectories."""
        return self.fit(X, inputs, groups).transform(X, inputs, groups=groups)

    def local_graphs(self, X: Any, inputs: Any = None) -> Any:
        """Returns bool ``[trajectory, time - lag, token, token + n_params + n_inputs]``.

        Entry ``[n, t, i, j]`` says whether token i of frame ``t + lag`` depends on column j. Trajectories of
        unequal length give a list.
        """
        with self._predicting():
            steps, _ = self._read(X, inputs)
            graph = self._network.predict(steps).graph
        assert graph is not None
        graphs = np.split(graph.numpy(), steps.starts[1:].tolist())
        return np.stack(graphs) if len(steps.counts.unique()) == 1 else graphs

    def rollout(self, x0: Any, params: Any, steps: int, inputs: Any = None) -> Floats:
        """Returns the `steps` frames that would follow `x0` under `params`: ``[trajectory, steps, ...]``.

        Parameters
        ----------
        x0 : ``[trajectory, lag, ...]``
            The first frames, such as ``X[:, :model.lag_]``.
        params : ``[trajectory, n_params]``
            In the units of `transform`.
        steps : int
        inputs : ``[trajectory, time, input]``, optional
            From the first frame of `x0` on, for at least ``lag + steps - 1`` frames.

        Notes
        -----
        An argument without its trajectory axis serves all trajectories. If none has one, nor has the result.
        """
        with self._predicting():
            start = check_start(x0, params, steps, inputs, self._frame, self._network.decoder.sizes)
            frames = roll_out(self._network, self._scaling, start).reshape(-1, steps, *self._frame)
        return frames if start.batched else frames[0]

    def diagnose(self) -> Diagnosis:
        """Says what to trust, without ground truth. Print the result."""
        check_is_fitted(self)
        return self._diagnosis

    def _settings_to_tree(self) -> Tree:
        return {
            "decoder": self.decoder,
            "kl_weight": self.kl_weight,
            "lag": self.lag,
            "logit_weight": self.logit_weight,
            "max_steps": self.max_steps,
            "n_params": self.n_params,
            "n_restarts": self.n_restarts,
            "recipe": self.recipe,
            "seed": self.seed,
            "encoder": self.encoder,
            "normalize": self.normalize,
            **self._edges_to_tree(),
        }

    def _fit_to_tree(self) -> Tree:
        """The settings may have been changed since the fit, so the network names its own kind."""
        decoder = self._network.decoder
        return {
            "frame": self._frame,
            "architecture": Architecture.of(self._network).to_tree(),
            "rules": decoder.rules,
            "sizes": decoder.sizes.to_tree(),
            "network": self._network.state_dict(),
            "scaling": self._scaling.to_tree(),
            "diagnosis": self._diagnosis.to_tree(),
        }

    def _fit_from_tree(self, tree: Tree) -> None:
        network = Architecture(**tree["architecture"]).build(Sizes.from_tree(tree["sizes"]))
        network.decoder.rules = tree["rules"]
        self._frame, self._scaling = tuple(tree["frame"]), Scaling.from_tree(tree["scaling"])
        self._network = with_weights(network, tree["network"])
        self._diagnosis = Diagnosis.from_tree(tree["diagnosis"])
        self.lag_, self.used_ = self._scaling.lag, ~self._diagnosis.identifiability.unused

    def _check_settings(self) -> tuple[Settings, Architecture]:
        check_choice("decoder", self.decoder, DECODERS)
        check_choice("encoder", self.encoder, ["auto", *ENCODERS])
        check_choice("normalize", self.normalize, ["all", "kept"])
        check_choice("recipe", self.recipe, fitting.RECIPES)
        check_integer("n_params", self.n_params, minimum=1)
        self._check_shared_settings()
        if self.lag != "auto":
            check_integer('lag, unless it is "auto",', self.lag, minimum=1)
        for name in ("kl_weight", "logit_weight"):
            if not isinstance(weight := getattr(self, name), Real) or not 0 <= float(weight) < math.inf:
                raise ValueError(f"{name} must be a finite number, 0 or more, got {weight!r}.")
        architecture = Architecture.from_settings(self.recipe, self.encoder, self.decoder, self.normalize)
        if any(self._edges_to_tree().values()) and not architecture.takes_rules:
            raise ValueError(
                'forbid and require need a decoder whose edges are direct: "vcd", or "spartan" in the '
                f"default recipe. These settings have decoder={self.decoder!r} and recipe={self.recipe!r}."
            )
        return Settings(self.max_steps, float(self.kl_weight), float(self.logit_weight)), architecture

    def _read(self, X: Any, inputs: Any, groups: Any = None) -> tuple[Transitions, NDArray[np.intp]]:
        trajectories = check_trajectories(X, "X", [2, 3], _LAYOUT)
        if (frame := trajectories[0].shape[1:]) != self._frame:
            raise ValueError(f"A frame of X has shape {list(frame)}, but the fit had {list(self._frame)}.")
        states = _as_tokens(trajectories, least=self.lag_ + 1)
        drives = check_inputs(inputs, [len(x) for x in states], self._network.decoder.sizes.inputs)
        recordings = check_groups(groups, len(states))
        steps = self._scaling.transitions(states, drives, recordings)
        if any((part.abs() > _FARTHEST).any() for part in (steps.states, steps.inputs)):
            raise ValueError("X or inputs lies far outside the fitted data. Are the units the same?")
        return steps, recordings


def _as_tokens(trajectories: list[Floats], least: int) -> list[Floats]:
    for n, x in enumerate(trajectories):
        if len(x) < least:
            raise ValueError(f"X[{n}] has too few time steps: {len(x)}, where each needs at least {least}.")
    return [x.reshape(*x.shape[:2], -1) for x in trajectories]


def _check_changes(trajectories: list[Floats]) -> None:
    changes = np.any([np.ptp(x, axis=0) > 0 for x in trajectories], 0)
    if not changes.any():
        raise ValueError("Every variable of X is constant in time, so there are no dynamics to learn.")
    if not changes.all():
        names = ", ".join(f"X[..., {', '.join(map(str, index))}]" for index in np.argwhere(~changes))
        warnings.warn(f"Constant in time, and so read but not predicted: {names}.", stacklevel=3)
