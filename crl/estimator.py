"""What the estimators share: the checks of their settings, seeds, devices, checkpoints and saving."""

import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

import pandas as pd
import torch
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from crl.storage import archive
from crl.storage.encoding import Tree
from crl.training import check_device, isolated
from crl.training.job import Job, start_job
from crl.validation import check_integer
from crl.validation.edges import Edges, edge_pairs

Module = TypeVar("Module", bound=torch.nn.Module)


class Estimator(BaseEstimator, ABC):
    """A subclass trains within `_training`, answers within `_predicting`, and gives and takes a tree.

    A tree holds plain values and arrays. Its keys are the file format, and stay when the code's names change.
    """

    _KIND: ClassVar[str]  # What its archives say that they hold.
    # The settings that format 1 lacks, at the values that its fits had. At these, a checkpoint omits them.
    _ADDED_SETTINGS: ClassVar[Tree]

    seed: int
    n_restarts: int
    max_steps: int
    verbose: bool
    device: str
    forbid: Edges
    require: Edges
    history_: pd.DataFrame

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(self._ADDED_SETTINGS | state)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the fitted model to one file, which `crl.load` opens."""
        tree, target = self._to_tree(), Path(path)
        if target.is_dir() or not target.parent.is_dir():
            raise ValueError(f"Cannot save to {target}. Name a file in a folder that exists.")
        archive.write(target, self._KIND, tree)

    @abstractmethod
    def _settings_to_tree(self) -> Tree:
        """The constructor's keywords that bear on the result. A checkpoint hashes them in this order."""

    @abstractmethod
    def _fit_to_tree(self) -> Tree:
        """All that was learnt, but for `history_`."""

    @abstractmethod
    def _fit_from_tree(self, tree: Tree) -> None:
        """The inverse of `_fit_to_tree`."""

    def _to_tree(self) -> Tree:
        check_is_fitted(self)
        settings = {**self._settings_to_tree(), "verbose": self.verbose, "device": "cpu"}
        return {"settings": settings, "history": self.history_.to_dict("list"), **self._fit_to_tree()}

    @classmethod
    def _from_tree(cls, tree: Tree) -> Self:
        model = cls(**tree["settings"])
        model.set_params(**model._edges_to_tree())  # JSON has turned the pairs into lists.
        with isolated(0):  # A new network draws its weights.
            model._fit_from_tree(tree)
        model.history_ = pd.DataFrame(tree["history"])
        return model

    def _edges_to_tree(self) -> Tree:
        return {name: edge_pairs(getattr(self, name), name) or () for name in ("forbid", "require")}

    def _check_shared_settings(self) -> None:
        check_integer("n_restarts", self.n_restarts, minimum=1)
        check_integer("max_steps", self.max_steps, minimum=1)
        check_integer("seed", self.seed, minimum=0)
        check_device(self.device)

    @contextmanager
    def _training(
        self,
        data: list[Any],
        expected_steps: int,
        checkpoint: str | os.PathLike[str] | None,
        distributed: bool,
    ) -> Iterator[Job]:
        """Seeds the fit, on its device. A checkpoint serves only the same `data` and settings."""
        usual = self._ADDED_SETTINGS.items()
        problem = [dict(item for item in self._settings_to_tree().items() if item not in usual), data]
        with (
            isolated(self.seed, check_device(self.device)),
            start_job(problem, expected_steps, self.verbose, checkpoint, distributed) as job,
        ):
            yield job

    def _finish_fit(self, history: list[dict[str, float | str]], stop_reason: str | None) -> None:
        self.history_ = pd.DataFrame(history)
        if stop_reason:
            message = f"Training stopped because {stop_reason}. The last good weights were kept."
            warnings.warn(message, ConvergenceWarning, stacklevel=3)

    @contextmanager
    def _predicting(self) -> Iterator[None]:
        """Keeps the caller's autocast, default dtype and device from an answer, and spares their seed."""
        check_is_fitted(self)
        with isolated(0), torch.no_grad():
            yield


def with_weights(module: Module, state: Tree) -> Module:
    module.load_state_dict(state)
    return module.eval()
