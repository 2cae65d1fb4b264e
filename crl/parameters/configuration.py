"""The settings of ParameterVAE: their defaults, their checks and how they are saved."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import ClassVar, Literal

import numpy as np

from crl.estimator import Estimator
from crl.parameters import fitting
from crl.parameters.architecture import DECODERS, ENCODERS, Architecture
from crl.parameters.curves.model import CurveModel
from crl.parameters.outcome import Settings
from crl.parameters.steps import StepModel
from crl.storage.encoding import Tree
from crl.validation import check_choice, check_integer
from crl.validation.edges import Edges

MODELS: dict[str, type[StepModel | CurveModel]] = {"one_step": StepModel, "rollout": CurveModel}


class Configurable(Estimator):
    """`ParameterVAE` describes each setting."""

    _ADDED_SETTINGS: ClassVar[Tree] = {
        "encoder": "auto",
        "normalize": "all",
        "forbid": (),
        "require": (),
        "kind": "auto",
        "log_scale": False,
        "find_resets": True,
    }

    def __init__(
        self,
        n_params: int | Literal["auto"] = 3,
        decoder: str = "spartan",
        lag: int | Literal["auto"] = "auto",
        seed: int = 0,
        *,
        kind: str = "auto",
        log_scale: bool | Sequence[str | int] = False,
        find_resets: bool = True,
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
        self.kind = kind
        self.log_scale = log_scale
        self.find_resets = find_resets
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

    @property
    def _needs_steps(self) -> bool:
        return self.kind == "one_step" or self.recipe != "default" or self.decoder != "spartan"

    @property
    def _needs_rollouts(self) -> bool:
        return self.kind == "rollout" or self._log_scale_to_tree() not in (False, [])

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
        check_choice("kind", self.kind, ["auto", *MODELS])
        if self._needs_steps and self._needs_rollouts:
            raise ValueError(
                'log_scale and kind="rollout" need the rollout model, which has only the default decoder '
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
            "kind": self.kind,
            "log_scale": self._log_scale_to_tree(),
            "find_resets": bool(self.find_resets),
        }
