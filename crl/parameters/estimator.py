"""ParameterVAE, the estimator that users call."""

import math
import os
import warnings
from collections.abc import Sequence
from functools import partial
from numbers import Real
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
import pandas as pd
from sklearn.base import TransformerMixin
from sklearn.utils.validation import check_is_fitted

from crl.estimator import Estimator
from crl.parameters import arguments, fitting, lattice, search
from crl.parameters.architecture import DECODERS, ENCODERS, Architecture
from crl.parameters.arguments import Schema
from crl.parameters.calibration import Calibration, calibrate
from crl.parameters.curves.model import CurveModel
from crl.parameters.curves.training import count_steps
from crl.parameters.diagnosis import Diagnosis
from crl.parameters.equations import Equation, find_equations
from crl.parameters.measurements import Measurements, root_mean_square
from crl.parameters.outcome import Settings
from crl.parameters.rollout import check_start
from crl.parameters.rules import as_rules
from crl.parameters.steps import StepModel, as_tokens
from crl.parameters.transitions import Sizes
from crl.parameters.trust import Fold, Norms, width_for
from crl.storage.encoding import Tree
from crl.storage.migrations import norms_of_version_1
from crl.validation import Floats, as_floats, check_choice, check_integer
from crl.validation.edges import Edges

_LEAST_RECORDINGS = 4
_FRAMES_FOR_ANY_LAG = 6
_MODELS: dict[str, type[StepModel | CurveModel]] = {"one_step": StepModel, "rollout": CurveModel}
_ROUTED = {"inputs": True, "times": True}


class Forecast(NamedTuple):
    """`times` is ``[trajectory, time]``. The others are ``[trajectory, time, ...]``, in the user's units."""

    times: Floats
    mean: Floats
    lower: Floats
    upper: Floats


class ParameterVAE(TransformerMixin, Estimator, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """Finds the hidden constants that differ between trajectories of one system, and where each one acts.

    It needs no equations and no true values. docs/parameters.md is its guide.

    Parameters
    ----------
    n_params : int or "auto"
        How many constants to look for. Spare ones come out as unused, and always 0. "auto" fits one more at
        a time, up to 8, for as long as that helps on held-out recordings.
    decoder : {"spartan", "vcd", "transformer", "mlp"}
        SPARTAN learns a graph for every state, and VCD one for all. The other two have no graph.
    lag : int or "auto"
        How many frames a step reads: 1 for a full state, 2 for positions alone. Use the least that serves.
    seed : int
        Fixes the random start and the order of the batches.
    dynamics : {"auto", "one_step", "rollout"}
        The one-step model takes each frame as the exact state. The rollout model takes frames as noisy
        measurements of a hidden one, at any times. "auto" chooses on held-out recordings, unless `lag`,
        `decoder` or `recipe` asks for the first, or the data needs the second.
    log_scale : bool, or list of names or indices
        The positive variables that are modelled by their logarithm. It needs the rollout model.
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
    dynamics_ : "one_step" or "rollout"
    n_params_, lag_ : int
    used_ : bool array, ``[n_params]``
        False for the spare parameters.
    history_ : DataFrame
        Figures along the training. The one-step model's are held out, and of the restart that was kept.
    """

    _KIND = "ParameterVAE"
    _ADDED_SETTINGS: ClassVar[Tree] = {
        "encoder": "auto",
        "normalize": "all",
        "forbid": (),
        "require": (),
        "dynamics": "auto",
        "log_scale": False,
    }
    __metadata_request__fit: ClassVar[Tree] = _ROUTED
    __metadata_request__transform: ClassVar[Tree] = _ROUTED
    __metadata_request__score: ClassVar[Tree] = _ROUTED

    def __init__(
        self,
        n_params: int | Literal["auto"] = 3,
        decoder: str = "spartan",
        lag: int | Literal["auto"] = "auto",
        seed: int = 0,
        *,
        dynamics: str = "auto",
        log_scale: bool | Sequence[str | int] = False,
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
        self.dynamics = dynamics
        self.log_scale = log_scale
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

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle of format 1 holds the parts of a one-step model."""
        if "_network" in state:
            model = state["_model"] = StepModel(state.pop("_network"), state.pop("_scaling"))
            errors = list(state["history_"].get("error", []))
            state["_schema"] = Schema(state.pop("_frame"), model.sizes.inputs)
            state["_norms"] = Norms(**norms_of_version_1(errors, model.sizes.params))
            state |= {"dynamics_": "one_step", "n_params_": model.sizes.params}
        super().__setstate__(state)

    def fit(
        self,
        X: Any,
        y: Any = None,
        groups: Any = None,
        *,
        inputs: Any = None,
        times: Any = None,
        names: Sequence[str] | None = None,
        input_names: Sequence[str] | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        distributed: bool = False,
    ) -> Self:
        """Learns the system.

        Parameters
        ----------
        X : array, tensor, or list of trajectories of any lengths
            ``[trajectory, time, variable]`` or ``[trajectory, time, object, feature]``, in any units, with
            NaN for what is missing. Each variable, or each object, is a token.
        y : optional
            `inputs` may stand here. Targets, which a Pipeline passes, are ignored.
        groups : ``[trajectory]``, optional
            Trajectories with the same label are windows of one recording. They share their parameters, and
            are held out together.
        inputs : ``[trajectory, time, input]``, optional
            Known drives. Each holds from its own frame to the next. To the rollout model, one that is 0 or
            NaN in all but a few single frames is an event, such as a dose.
        times : ``[trajectory, time]`` or ``[time]``, optional
            When each frame was recorded, padded with NaN. By default the frames are evenly spaced.
        names, input_names : list of str, optional
            Of the tokens and the inputs. DataFrames give their columns' names, and are matched by them.
        checkpoint : path, optional
            A file that follows the training. An interrupted fit goes on from it, to the same result.
        distributed : bool
            Shares each batch among the ranks of torch.distributed, which must all make this call alike.
        """
        self._check_settings()
        inputs = arguments.inputs_in_place_of_y(X, y, inputs)
        data, schema = arguments.read_first(X, inputs, times, groups, names, input_names)
        least = self.lag + 2 if self.lag != "auto" else _FRAMES_FOR_ANY_LAG
        if self._needs_steps and self.lag == "auto" and not any(np.isnan(x).any() for x in data.values):
            least = 3
        even, obstacle = lattice.even_view(data, least)
        self._fit(data, even, obstacle, schema, checkpoint, distributed)
        return self

    def transform(
        self, X: Any, inputs: Any = None, return_std: bool = False, *, times: Any = None, groups: Any = None
    ) -> Any:
        """Returns the parameters ``[trajectory, n_params]``, and with `return_std` their uncertainties too.

        Each has about zero mean and unit variance over the fitted data, so an uncertainty near 1 says that
        the trajectory does not show it. It grows with the misfit, and is at least 1 for a trajectory that
        `assess` calls outside. Trajectories in one of `groups` pool their evidence.
        """
        with self._predicting():
            data = self._read(X, inputs, times, groups)
            params, std, _ = self._norms.judge(self._model.read(data), data)[0]
        return (params, std) if return_std else params

    def fit_transform(
        self, X: Any, y: Any = None, groups: Any = None, *, inputs: Any = None, times: Any = None, **more: Any
    ) -> Floats:
        """`fit`, and then `transform` of the same trajectories."""
        inputs = arguments.inputs_in_place_of_y(X, y, inputs)
        self.fit(X, None, groups, inputs=inputs, times=times, **more)
        return self.transform(X, inputs, times=times, groups=groups)

    def assess(self, X: Any, inputs: Any = None, *, times: Any = None, groups: Any = None) -> pd.DataFrame:
        """Says how well the model fits each trajectory.

        `misfit` is the size of its errors, as a multiple of what is usual in held-out recordings. It is
        `outside` if that is far above the usual, or if a parameter lies far beyond the fitted ones.
        """
        with self._predicting():
            data = self._read(X, inputs, times, groups)
            reading, outside = self._norms.judge(self._model.read(data), data)
        return pd.DataFrame({"misfit": reading.misfit, "outside": outside})

    def reconstruct(self, X: Any, inputs: Any = None, *, times: Any = None) -> Any:
        """Returns `X` with every point filled in from the fit. Padding, whose time is NaN, stays NaN.

        The rollout model also takes the noise out of the measured points. The one-step model keeps them.
        """
        with self._predicting():
            data = self._read(X, inputs, times)
            return arguments.shaped_like(X, self._schema, data, self._model.fill(data, 0).mean)

    def forecast(
        self,
        X: Any,
        ahead: Any,
        inputs: Any = None,
        *,
        times: Any = None,
        future_inputs: Any = None,
        level: float = 0.95,
    ) -> Forecast:
        """Continues partial recordings, with a band that should hold a share `level` of new measurements.

        Parameters
        ----------
        X, inputs, times
            As in `fit`.
        ahead : int, or times ``[time]`` or ``[trajectory, time]``
            A number of the usual steps, or the later times to forecast.
        future_inputs : ``[trajectory, time, input]``, optional
            At those times. By default the last inputs hold, and no event happens.
        """
        with self._predicting():
            known = self._read(X, inputs, times)
            data, rows = arguments.with_future(known, ahead, future_inputs, self._model.step)
            band = self._model.fill(data, self._norms.widening * width_for(level))
        future, *found = (
            np.stack([x[own] for x, own in zip(part, rows, strict=True)]) for part in (data.times, *band)
        )
        return Forecast(future, *(x.reshape(*future.shape, *self._schema.frame) for x in found))

    def score(self, X: Any, y: Any = None, *, inputs: Any = None, times: Any = None) -> float:
        """Minus the root mean square error on hidden points, in units of each variable's spread in `X`.

        Every third frame is hidden and filled in, for each of the three ways to do so. Higher is better.
        """
        with self._predicting():
            data, errors = self._read(X, arguments.inputs_in_place_of_y(X, y, inputs), times), []
            for rows in (data.every(3, phase) for phase in range(3)):
                errors.append(data.errors(self._model.fill(data.hide(rows), 0).mean, rows))
        return -root_mean_square(np.concatenate(errors) / data.spread())

    def equations(
        self, X: Any, inputs: Any = None, *, times: Any = None, max_terms: int = 5
    ) -> list[Equation]:
        """A short formula for each variable's rate of change in these recordings, over its learnt parents."""
        check_integer("max_terms", max_terms, minimum=1)
        with self._predicting():
            return find_equations(self._model, self._read(X, inputs, times), self._schema, max_terms)

    def calibrate(
        self, X: Any, values: Any, inputs: Any = None, *, times: Any = None, parameter: int | None = None
    ) -> Calibration:
        """Returns the map from the result of `transform` to a quantity in physical units.

        `values` has that quantity for each trajectory, or NaN. It takes three known ones. Unless you name the
        `parameter`, the map reads the one that best predicts them, or all if that is clearly better.
        """
        params = self.transform(X, inputs, times=times)
        return calibrate(
            params, values, [int(n) for n in np.flatnonzero(self.used_) if parameter in (None, n)]
        )

    def local_graphs(self, X: Any, inputs: Any = None, *, times: Any = None) -> Any:
        """Returns bool ``[trajectory, time - lag, token, token + n_params + n_inputs]``.

        Entry ``[n, t, i, j]`` says whether token i of frame ``t + lag`` depends on column j. Trajectories of
        unequal length give a list. The rollout model has the same graph at all times.
        """
        with self._predicting():
            graphs = self._model.graphs(self._read(X, inputs, times))
        return np.stack(graphs) if len(set(map(len, graphs))) == 1 else graphs

    def rollout(self, x0: Any, params: Any, steps: int, inputs: Any = None, *, times: Any = None) -> Floats:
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
        times : ``[lag + steps]``, optional
            Of `x0` and the frames that follow. By default they are the usual step apart.

        Notes
        -----
        An argument without its trajectory axis serves all trajectories. If none has one, nor has the result.
        """
        with self._predicting():
            start = check_start(
                x0, params, steps, inputs, self._schema.frame, self._model.sizes, self.dynamics_ == "rollout"
            )
            times = None if times is None else as_floats(times, "times")
            if times is not None and (times.shape != (self.lag_ + steps,) or (np.diff(times) < 0).any()):
                raise ValueError(
                    f"times must be {self.lag_ + steps} rising numbers: those of x0 and of each step."
                )
            frames = self._model.roll_out(start, times).reshape(-1, steps, *self._schema.frame)
        return frames if start.batched else frames[0]

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """The names of the columns of `transform`."""
        check_is_fitted(self)
        return np.array([f"parameter_{n}" for n in range(self.n_params_)], object)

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
            "dynamics": self.dynamics,
            "log_scale": self._log_scale_to_tree(),
        }

    def _fit_to_tree(self) -> Tree:
        return {
            "schema": self._schema.to_tree(),
            "model": self._model.to_tree(),
            "diagnosis": self._diagnosis.to_tree(),
            "norms": self._norms.to_tree(),
        }

    def _fit_from_tree(self, tree: Tree) -> None:
        diagnosis = Diagnosis.from_tree(tree["diagnosis"])
        model = _MODELS[diagnosis.dynamics].from_tree(tree["model"])
        self._adopt(Schema.from_tree(tree["schema"]), model, diagnosis, Norms(**tree["norms"]))

    def _adopt(
        self, schema: Schema, model: StepModel | CurveModel, diagnosis: Diagnosis, norms: Norms
    ) -> None:
        self._schema, self._model, self._diagnosis, self._norms = schema, model, diagnosis, norms
        self.dynamics_, self.n_params_ = diagnosis.dynamics, model.sizes.params
        self.lag_, self.used_ = model.sizes.lag, ~diagnosis.identifiability.unused

    @property
    def _needs_steps(self) -> bool:
        return self.dynamics == "one_step" or self.recipe != "default" or self.decoder != "spartan"

    @property
    def _needs_rollouts(self) -> bool:
        return self.dynamics == "rollout" or self._log_scale_to_tree() not in (False, [])

    def _fit(
        self,
        recorded: Measurements | None,
        even: Measurements | None,
        obstacle: str,
        schema: Schema,
        checkpoint: str | os.PathLike[str] | None,
        distributed: bool,
    ) -> list[Fold]:
        """Takes the data as each model would read it. `obstacle` says why one cannot."""
        (settings, architecture), data = self._check_settings(), recorded or even
        assert data is not None
        _check_data(data, 1 if self.n_params == "auto" else self.n_params, schema)
        if self._needs_steps and even is None:
            raise ValueError(
                f"These settings need the one-step model, but {obstacle}. Resample the recordings with "
                "crl.io.read, or leave dynamics, decoder and recipe at their defaults."
            )
        if self._needs_rollouts:
            even, obstacle = None, "the settings ask for it"
        elif even is not None and (self._needs_steps or self.lag != "auto"):
            recorded, obstacle = None, "the settings ask for it"

        lag, count = (0 if size == "auto" else int(size) for size in (self.lag, self.n_params))
        sizes = Sizes(schema.frame[0], math.prod(schema.frame[1:]), lag, schema.n_inputs, count)
        rules = partial(as_rules, self.forbid, self.require, schema.names, schema.input_names)
        hashed = [] if even is None else [*as_tokens(even, sizes), even.groups]
        hashed += [] if (ruled := rules(sizes)) is None else [ruled]
        if recorded is not None and even is None:
            hashed += [recorded.values, recorded.times, recorded.inputs, recorded.groups]
        logarithmic = arguments.on_log_scale(self.log_scale, schema)
        problem = search.Problem(
            recorded,
            even,
            obstacle,
            sizes,
            rules,
            logarithmic,
            architecture,
            self.recipe,
            self.n_restarts,
            settings,
            self.seed,
        )
        expected = fitting.expected_steps(self.recipe, self.n_restarts, self.max_steps)
        with self._training(
            hashed, expected if even else count_steps(len(data), self.max_steps), checkpoint, distributed
        ) as job:
            solution, norms = search.solve(problem, job)
        if isinstance(solution.model, StepModel):
            schema = schema._replace(timed=False, schedule=None)
        self._adopt(schema, solution.model, solution.diagnosis, norms)
        self._finish_fit(solution.history, solution.diagnosis.stop_reason)
        return solution.folds

    def _log_scale_to_tree(self) -> bool | list[str | int]:
        if isinstance(self.log_scale, bool):
            return self.log_scale
        if not np.iterable(self.log_scale):
            raise TypeError(f"log_scale must be True, False or a list of variables, got {self.log_scale!r}.")
        names = [self.log_scale] if isinstance(self.log_scale, str) else self.log_scale
        return [str(name) if isinstance(name, str) else int(name) for name in names]

    def _check_settings(self) -> tuple[Settings, Architecture]:
        check_choice("decoder", self.decoder, DECODERS)
        check_choice("encoder", self.encoder, ["auto", *ENCODERS])
        check_choice("normalize", self.normalize, ["all", "kept"])
        check_choice("recipe", self.recipe, fitting.RECIPES)
        check_choice("dynamics", self.dynamics, ["auto", *_MODELS])
        if self._needs_steps and self._needs_rollouts:
            raise ValueError(
                'log_scale and dynamics="rollout" need the rollout model, which has only the default decoder '
                "and recipe. Leave out the settings of the other model."
            )
        if self.n_params != "auto":
            check_integer('n_params, unless it is "auto",', self.n_params, minimum=1)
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

    def _read(self, X: Any, inputs: Any, times: Any = None, groups: Any = None) -> Measurements:
        return arguments.read_like(self._schema, X, inputs, times, groups, self._model.step)


def _check_data(data: Measurements, n_params: int, schema: Schema) -> None:
    if (count := data.groups.max() + 1) < (least := max(_LEAST_RECORDINGS, n_params + 2)):
        raise ValueError(
            f"X has {count} {'trajectories' if count == len(data) else 'groups'}. Parameters are what "
            f"differs between recordings, and finding {n_params} takes at least {least}."
        )
    changes = np.any([np.fmax.reduce(x) > np.fmin.reduce(x) for x in data.values], 0).reshape(schema.frame)
    if not changes.any() or all(t[0] == t[-1] for t in data.times):
        raise ValueError("Every variable of X is constant in time, so there are no dynamics to learn.")
    if not changes.all():
        names = ", ".join(f"X[..., {', '.join(map(str, index))}]" for index in np.argwhere(~changes))
        warnings.warn(f"Constant in time, and so read but not predicted: {names}.", stacklevel=4)
