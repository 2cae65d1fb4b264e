"""Opens a saved model of either kind."""

import os
from pathlib import Path
from typing import Any

from crl.estimator import Estimator
from crl.mechanisms.estimator import MechanismMoE
from crl.parameters.estimator import ParameterVAE
from crl.storage import archive
from crl.storage.encoding import Tree

_KINDS: dict[str, type[Estimator]] = {ParameterVAE._KIND: ParameterVAE, MechanismMoE._KIND: MechanismMoE}


def load(path: str | os.PathLike[str]) -> Any:
    """Opens a model that `save` wrote, or that of a run's folder. It is always on the CPU."""
    source = Path(path) / archive.MODEL_FILE if Path(path).is_dir() else Path(path)
    kind, tree = archive.read(source)
    if kind not in _KINDS:
        raise ValueError(f"{source} holds a {kind}, and no finished model.")
    try:
        return _KINDS[kind]._from_tree(tree)
    except (KeyError, TypeError, ValueError, RuntimeError, IndexError, AttributeError) as error:
        raise archive.damaged(source, error) from None


def take_apart(model: Estimator) -> tuple[str, Tree]:
    """The kind and the tree of the model's archive, for a caller that writes it together with other files."""
    return model._KIND, model._to_tree()
