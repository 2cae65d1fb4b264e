"""ParameterVAE, the estimator that users call."""

import math
import os
import warnings
from collections.abc import Sequence
from functools import partial
from numbers import Real
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import TransformerMixin
from sklearn.utils.validation import check_is_fitted

from crl.parameters import arguments, fitting, lattice, search
from crl.parameters.arguments import Schema
from crl.parameters.calibration import Calibration, calibrate
from crl.parameters.configuration import MODELS, Configurable
from crl.parameters.curves.model import CurveModel
from crl.parameters.curves.training import count_steps
from crl.parameters.diagnosis import Diagnosis
from crl.parameters.dynamics import Dynamics
from crl.parameters.encoder import Encoder
from crl.parameters.equations import Equation, find_equations
from crl.parameters.fitted import Reading
from crl.parameters.measurements import Measurements, root_mean_square
from crl.parameters.rollout import check_start
from crl.parameters.rules import as_rules
from crl.parameters.steps import StepModel, as_tokens
from crl.parameters.tracker import Tracker
from crl.parameters.transitions import Sizes
from crl.parameters.trust import Fold, Norms, width_for
from crl.storage.encoding import Tree
from crl.storage.migrations import norms_of_version_1
from crl.validation import Floats, as_floats, check_integer

_LEAST_RECORDINGS = 4
_REFINING_SHARE = 0.2  # Of `max_steps`, for each network in `partial_fit`.
_ROUTED = {"inputs": True, "times": True}


class Forecast(NamedTuple):
    """`times` is ``[trajectory, time]``. The others are ``[trajectory, time, ...]``, in the user's units."""

    times: Floats
    mean: Floats
    lower: Floats
    upper: Floats


class ParameterVAE(TransformerMixin, Configurable, auto_wrap_output_keys=None):  # type: ignore[call-arg]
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
    kind : {"auto", "one_step", "rollout"}
        The one-step model takes each frame as the exact state. The rollout model takes frames as noisy
        measurements of a hidden one, at any times. "auto" chooses on held-out recordings, unless `lag`,
        `decoder` or `recipe` asks for the first, or the data needs the second.
    log_scale : bool, or list of names or indices
        The positive variables that are modelled by their logarithm. It needs the rollout model.
    find_resets : bool
        Leaves out of the fit the steps in which most variables jump at once, though `dones` does not mark
        them.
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
    kind_ : "one_step" or "rollout"
    n_params_, lag_ : int
    used_ : bool array, ``[n_params]``
        False for the spare parameters.
    history_ : DataFrame
        Figures along the training. The one-step model's are held out, and of the restart that was kept.
    """

    _KIND = "ParameterVAE"
    __metadata_request__fit: ClassVar[Tree] = _ROUTED
    __metadata_request__transform: ClassVar[Tree] = _ROUTED
    __metadata_request__score: ClassVar[Tree] = _ROUTED

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle of format 1 holds the parts of a one-step model."""
        if "_network" in state:
            model = state["_model"] = StepModel(state.pop("_network"), state.pop("_scaling"))
            errors = list(state["history_"].get("error", []))
            state["_schema"] = Schema(state.pop("_frame"), model.sizes.inputs)
            state["_norms"] = Norms(**norms_of_version_1(errors, model.sizes.params))
            state |= {"kind_": "one_step", "n_params_": model.sizes.params}
        super().__setstate__(state)

    def fit(
        self,
        X: Any,
        y: Any = None,
        groups: Any = None,
        *,
        inputs: Any = None,
        times: Any = None,
        dones: Any = None,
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
            NaN in all but a few single frames is an event, such as a dose. A single input may be
            ``[trajectory, time]``.
        times : ``[trajectory, time]`` or ``[time]``, optional
            When each frame was recorded, padded with NaN. By default the frames are evenly spaced.
        dones : bool ``[trajectory, time]``, optional
            True at the last frame before a reset. The parameters stay the same across it.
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
        least = self.lag + 2 if self.lag != "auto" else search.FRAMES_FOR_ANY_LAG
        if self._needs_steps and self.lag == "auto" and not any(np.isnan(x).any() for x in data.values):
            least = 3
        if dones is None:
            self._fit(data, *lattice.even_view(data, least), schema, checkpoint, distributed)
        else:
            self._fit(
                None,
                arguments.episodes(data, dones, least),
                "dones marks resets",
                schema,
                checkpoint,
                distributed,
            )
        return self

    def partial_fit(
        self,
        X: Any,
        y: Any = None,
        groups: Any = None,
        *,
        inputs: Any = None,
        dones: Any = None,
        steps: int | None = None,
    ) -> Self:
        """Trains on, and each parameter keeps its meaning. The first call is a `fit` of the one-step model.

        Pass the whole buffer, with the new trajectories last. The arguments are those of `fit`. Each network
        takes `steps` steps, by default a fifth of `max_steps`.
        """
        inputs = arguments.inputs_in_place_of_y(X, y, inputs)
        if not hasattr(self, "_model"):
            return self.fit(
                X,
                None,
                groups,
                inputs=inputs,
                dones=[np.zeros(len(x)) for x in X] if dones is None else dones,
            )
        model = self._step_model("partial_fit", linear=True)
        self._check_settings()
        steps = (
            math.ceil(_REFINING_SHARE * self.max_steps)
            if steps is None
            else check_integer("steps", steps, minimum=1)
        )
        even = arguments.episodes(self._read(X, inputs, None, groups), dones, self.lag_ + 2)
        _check_data(even, self.n_params_, self._schema)
        with self._training([], steps * (2 + len(model.rivals)), None, False) as job:
            solution, norms = search.continue_with(
                model, self._diagnosis, even, self.find_resets, steps, self.seed, job
            )
        self._adopt(self._schema, solution.model, solution.diagnosis, norms)
        done = float(self.history_["step"].max()) if len(self.history_) else 0
        history = [row | {"step": int(float(row["step"]) + done)} for row in solution.history]
        self._finish_fit([*self.history_.to_dict("records"), *history], solution.diagnosis.stop_reason)
        return self

    def transform(
        self,
        X: Any,
        inputs: Any = None,
        return_std: bool = False,
        *,
        times: Any = None,
        groups: Any = None,
        dones: Any = None,
    ) -> Any:
        """Returns the parameters ``[trajectory, n_params]``, and with `return_std` their uncertainties too.

        Each has about zero mean and unit variance over the fitted data, so an uncertainty near 1 says that
        the trajectory does not show it. It grows with the misfit, and is at least 1 for a trajectory that
        `assess` calls outside. Trajectories in one of `groups` pool their evidence.
        """
        with self._predicting():
            params, std, _ = self._judge(X, inputs, times, groups, dones)[0]
        return (params, std) if return_std else params

    def fit_transform(
        self, X: Any, y: Any = None, groups: Any = None, *, inputs: Any = None, times: Any = None, **more: Any
    ) -> Floats:
        """`fit`, and then `transform` of the same trajectories."""
        inputs = arguments.inputs_in_place_of_y(X, y, inputs)
        self.fit(X, None, groups, inputs=inputs, times=times, **more)
        return self.transform(X, inputs, times=times, groups=groups, dones=more.get("dones"))

    def assess(
        self, X: Any, inputs: Any = None, *, times: Any = None, groups: Any = None, dones: Any = None
    ) -> pd.DataFrame:
        """Says how well the model fits each trajectory.

        `misfit` is the size of its errors, as a multiple of what is usual in held-out recordings. It is
        `outside` if that is far above the usual, or if a parameter lies far beyond the fitted ones.
        """
        with self._predicting():
            reading, outside = self._judge(X, inputs, times, groups, dones)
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

    def rollout(
        self,
        x0: Any,
        params: Any,
        steps: int,
        inputs: Any = None,
        *,
        times: Any = None,
        n_samples: int | None = None,
        std: Any = None,
        seed: int = 0,
    ) -> Any:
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
        n_samples : int, optional
            Draws so many futures, ``[sample, trajectory, steps, ...]``, from the parameters' uncertainty, the
            noise and the restarts. Their spread is calibrated on held-out recordings.
        std : ``[trajectory, n_params]``, optional
            That uncertainty, as `transform` or a tracker gives it. The default is that of a fitted recording.
        seed : int
            Fixes the draws.

        Notes
        -----
        An argument without its trajectory axis serves all trajectories. If none has one, nor has the result.
        The result is an array, or a tensor with gradients if an argument is a tensor that needs them.
        """
        check_is_fitted(self)
        if std is not None and n_samples is None:
            raise ValueError("std serves only drawn futures. Pass n_samples as well.")
        frame, missing = self._schema.frame, self.kind_ == "rollout"
        start, batched = check_start(x0, params, std, steps, inputs, frame, self._model.sizes, missing)
        times = None if times is None else as_floats(times, "times")
        if times is not None and (times.shape != (self.lag_ + steps,) or (np.diff(times) < 0).any()):
            raise ValueError(
                f"times must be {self.lag_ + steps} rising numbers: those of x0 and of each step."
            )
        model = self._step_model("A rollout with gradients") if start.needs_gradients else self._model
        with self._predicting(), torch.set_grad_enabled(start.needs_gradients):
            if n_samples is None:
                frames = model.roll_out(start, times)
            else:
                counts = (
                    check_integer("n_samples", n_samples, minimum=1),
                    check_integer("seed", seed, minimum=0),
                )
                frames = self._step_model("n_samples").sample(start, times, *counts)
        frames = frames.unflatten(-1, frame) if batched else frames.select(-3, 0).unflatten(-1, frame)
        if not start.needs_gradients:
            return frames.numpy()
        return frames.to(next(x for x in (x0, params, inputs, std) if getattr(x, "requires_grad", False)))

    def dynamics(self) -> Dynamics:
        """Returns a torch module from `(history, params, inputs)` to the next frame.

        It is a copy of its own.
        """
        return self._step_model("dynamics()").dynamics(self._schema.frame)

    def tracker(self, forget: float = 0.0) -> Tracker:
        """Returns an object whose `update` takes one transition at a time, and gives the parameters so far.

        At each transition, a share `forget` of the earlier evidence is lost. With 0.05, it follows a change
        within a few dozen steps. A later fit does not change the tracker.
        """
        model = self._step_model("tracker()", linear=True)
        if isinstance(forget, bool) or not isinstance(forget, Real) or not 0 <= float(forget) < 1:
            raise ValueError(f"forget must be a share from 0 to below 1, such as 0.05, got {forget!r}.")
        return Tracker(model.network, model.scaling, self._schema.frame, float(forget))

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """The names of the columns of `transform`."""
        check_is_fitted(self)
        return np.array([f"parameter_{n}" for n in range(self.n_params_)], object)

    def diagnose(self) -> Diagnosis:
        """Says what to trust, without ground truth. Print the result."""
        check_is_fitted(self)
        return self._diagnosis

    def _fit_to_tree(self) -> Tree:
        return {
            "schema": self._schema.to_tree(),
            "model": self._model.to_tree(),
            "diagnosis": self._diagnosis.to_tree(),
            "norms": self._norms.to_tree(),
        }

    def _fit_from_tree(self, tree: Tree) -> None:
        diagnosis = Diagnosis.from_tree(tree["diagnosis"])
        model = MODELS[diagnosis.kind].from_tree(tree["model"])
        self._adopt(Schema.from_tree(tree["schema"]), model, diagnosis, Norms(**tree["norms"]))

    def _adopt(
        self, schema: Schema, model: StepModel | CurveModel, diagnosis: Diagnosis, norms: Norms
    ) -> None:
        self._schema, self._model, self._diagnosis, self._norms = schema, model, diagnosis, norms
        self.kind_, self.n_params_ = diagnosis.kind, model.sizes.params
        self.lag_, self.used_ = model.sizes.lag, ~diagnosis.identifiability.unused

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
                "crl.io.read, or leave kind, decoder and recipe at their defaults."
            )
        if self._needs_rollouts and recorded is None:
            raise ValueError(
                f"These settings need the rollout model, but {obstacle}. Leave out kind and log_scale."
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
            self.find_resets,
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

    def _step_model(self, method: str, linear: bool = False) -> StepModel:
        """`linear` asks for the encoder that is a least-squares fit."""
        check_is_fitted(self)
        if not isinstance(self._model, StepModel):
            raise ValueError(
                f"{method} needs the one-step model, and this fit took the rollout model, whose state is "
                "hidden. "
                'Fit with kind="one_step", or use forecast.'
            )
        if linear and not isinstance(self._model.network.encoder, Encoder):
            raise ValueError(f'{method} needs the default encoder. Fit with encoder="least_squares".')
        return self._model

    def _judge(self, X: Any, inputs: Any, times: Any, groups: Any, dones: Any) -> tuple[Reading, np.ndarray]:
        data = self._read(X, inputs, times, groups)
        parts, firsts = arguments.cut_at_resets(data, dones)
        return self._norms.judge(Reading(*(part[firsts] for part in self._model.read(parts))), data)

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
