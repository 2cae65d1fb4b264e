"""Fitted estimators as trees. A change to any field here needs a new format version, and a migration."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import nn

from crl.mechanisms import autoencoder
from crl.mechanisms import diagnosis as mechanism_diagnosis
from crl.mechanisms import network as mechanism_network
from crl.mechanisms.estimator import MechanismMoE
from crl.mechanisms.flow import Flow
from crl.mechanisms.front import Front, Units
from crl.mechanisms.mixing import Centroids
from crl.mechanisms.model import Preparation
from crl.mechanisms.sequences import Format
from crl.parameters.diagnosis import Diagnosis
from crl.parameters.estimator import ParameterVAE
from crl.parameters.fitting import DECODERS, build_network
from crl.parameters.identifiability import Identifiability
from crl.parameters.scaling import Scaling, Standard
from crl.parameters.transitions import Sizes
from crl.saving import archive
from crl.training import isolated


def save(model: ParameterVAE | MechanismMoE, path: str | os.PathLike[str]) -> None:
    target = Path(path)
    if target.is_dir() or not target.parent.is_dir():
        raise ValueError(f"Cannot save to {target}. Name a file in a folder that exists.")
    archive.write(target, *take_apart(model))


def take_apart(model: ParameterVAE | MechanismMoE) -> tuple[str, dict[str, Any]]:
    """The kind and the tree of the model's archive."""
    settings = {**model.get_params(), "device": "cpu"}
    tree = {"settings": settings, "history": model.history_.to_dict("list")}
    if isinstance(model, ParameterVAE):
        return "ParameterVAE", tree | _take_parameters_apart(model)
    return "MechanismMoE", tree | _take_mechanisms_apart(model)


def load(path: str | os.PathLike[str]) -> Any:
    """Opens a model that `save` wrote, or that of a run's folder. It is always on the CPU."""
    source = Path(path) / archive.MODEL_FILE if Path(path).is_dir() else Path(path)
    kind, tree = archive.read(source)
    builders = {"ParameterVAE": _build_parameters, "MechanismMoE": _build_mechanisms}
    if kind not in builders:
        raise ValueError(f"{source} holds a {kind}, and no finished model.")
    try:
        with isolated(0):
            model = builders[kind](tree)
        model.history_ = pd.DataFrame(tree["history"])
    except (KeyError, TypeError, ValueError, RuntimeError, IndexError, AttributeError) as error:
        raise archive.damaged(source, error) from None
    return model


def _fields(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {field.name: _fields(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if hasattr(value, "_asdict"):
        return {name: _fields(part) for name, part in value._asdict().items()}
    return value.state_dict() if isinstance(value, nn.Module) else value


def _filled(module: Any, state: dict[str, Any]) -> Any:
    module.load_state_dict(state)
    return module.eval()


def _take_parameters_apart(model: ParameterVAE) -> dict[str, Any]:
    """The settings may have been changed since the fit, so the network names its own kind."""
    decoder = model._network.decoder
    names = [name for name, kind in DECODERS.items() if type(decoder) is kind]
    return {
        "frame": model._frame,
        "architecture": [names[0], "paper"] if names else ["spartan", "default"],
        "sizes": _fields(decoder.sizes),
        **{name: _fields(getattr(model, f"_{name}")) for name in ("network", "scaling", "diagnosis")},
    }


def _build_parameters(tree: dict[str, Any]) -> Any:
    model, scaling, diagnosis = ParameterVAE(**tree["settings"]), tree["scaling"], tree["diagnosis"]
    decoder, recipe = tree["architecture"]
    model._network = _filled(build_network(decoder, recipe, Sizes(**tree["sizes"])), tree["network"])
    model._scaling = Scaling(**scaling | {name: Standard(**scaling[name]) for name in ("states", "inputs")})
    criterion = Identifiability(**diagnosis["identifiability"])
    model._diagnosis = Diagnosis(**diagnosis | {"identifiability": criterion})
    model._frame, model.lag_, model.used_ = tuple(tree["frame"]), scaling["lag"], ~criterion.unused
    return model


def _take_mechanisms_apart(model: MechanismMoE) -> dict[str, Any]:
    encoder = model._network.encoder
    parts = ("format", "prepare", "network", "centroids", "paces", "usual", "diagnosis")
    return {
        "regimes": model.regimes_.tolist(),
        "encoder": model.encoder_,
        "latents": model._network.experts.reader.shape[1],
        "rounds": len(encoder.bends) if isinstance(encoder, Flow) else 0,
        **{name: _fields(getattr(model, f"_{name}")) for name in parts},
    }


def _build_mechanisms(tree: dict[str, Any]) -> Any:
    model, latents, front = MechanismMoE(**tree["settings"]), tree["latents"], tree["prepare"]["front"]
    model._format = form = Format(**tree["format"] | {"frame": tuple(tree["format"]["frame"])})
    if front["compressor"] is not None:
        front["compressor"] = _filled(autoencoder.convolutional(form.frame, latents), front["compressor"])
    front = Front(**front | {name: Units(**front[name]) for name in ("units", "code_units")})
    model._prepare = Preparation(front, Units(**tree["prepare"]["input_units"]), form.lag)
    encoder = Flow(latents, tree["rounds"]) if tree["rounds"] else autoencoder.dense(len(front.blur), latents)
    network = mechanism_network.Network(encoder, len(tree["regimes"]), latents, form.lag, form.n_inputs)
    model._network = _filled(network, tree["network"]).requires_grad_(False)
    model._centroids, model._paces = Centroids(**tree["centroids"]), Centroids(**tree["paces"])
    model._usual = mechanism_diagnosis.Usual(**tree["usual"])
    alike = [tuple(pair) for pair in tree["diagnosis"]["alike"]]
    model._diagnosis = mechanism_diagnosis.Diagnosis(**tree["diagnosis"] | {"alike": alike})
    model.regimes_, model.encoder_ = np.array(tree["regimes"]), tree["encoder"]
    return model
