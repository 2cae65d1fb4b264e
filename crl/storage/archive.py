"""A tree of plain values and arrays in one safetensors file. docs/recordings.md describes the format."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from crl.storage.atomic import replacing
from crl.storage.encoding import decode, encode, sha256
from crl.storage.locking import locked
from crl.storage.migrations import upgrade

VERSION = 3
MODEL_FILE = "model.safetensors"  # In a run's folder.
_SECONDS_TO_WAIT = 10  # Several ranks may save one model to one file, each in its turn.
_LONGEST_HEADER = 100_000_000  # The limit of safetensors, in bytes.


def write(path: Path, kind: str, tree: Any) -> None:
    content = serialise(kind, tree)
    with locked([path], _SECONDS_TO_WAIT):
        if path.exists() and is_foreign(path):
            raise ValueError(
                f"{path} was not saved by crl, or is damaged beyond recognition, so it is never replaced. "
                "Choose another name, or delete it."
            )
        with replacing(path) as partial:
            partial.write_bytes(content)


def serialise(kind: str, tree: Any) -> bytes:
    arrays: dict[str, np.ndarray] = {}
    text = json.dumps(encode(tree, "", arrays), allow_nan=False)
    metadata = {"format": "crl", "version": str(VERSION), "kind": kind, "json": text}
    return safetensors.numpy.save(arrays, {**metadata, "sha256": sha256(text, arrays)})


def read(path: Path) -> tuple[str, Any]:
    """Returns the kind and the tree, in the current version. Its tensors are on the CPU."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    try:
        with safetensors.safe_open(path, "np") as file:
            metadata, arrays = file.metadata() or {}, {}
            if metadata.get("format") == "crl" and (version := int(metadata["version"])) <= VERSION:
                arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
                if metadata["sha256"] != sha256(metadata["json"], arrays):
                    raise ValueError("its checksum does not match")
                kind, tree = metadata["kind"], decode(json.loads(metadata["json"]), arrays)
                return kind, upgrade(kind, tree, version, VERSION)
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise damaged(path, error) from None
    if metadata.get("format") != "crl":
        raise ValueError(f"{path} was not saved by crl.")
    raise newer(path, version)


def checksum(path: Path) -> str:
    """Of a file that `read` accepts."""
    with safetensors.safe_open(path, "np") as file:
        return file.metadata()["sha256"]


def kind_of(path: Path) -> str | None:
    """None for a file that crl did not save. It searches the header, so as to know a damaged one too."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = file.read(length) if length <= _LONGEST_HEADER else b""
    found = re.search(rb'"kind":"(\w+)"', header)
    return found[1].decode() if found and b'"format":"crl"' in header else None


def is_foreign(path: Path) -> bool:
    """Whether replacing a file could lose anything but an archive. Its name proves nothing.

    An empty file holds nothing, and nor does a safetensors file that ends within its header.
    """
    with path.open("rb") as file:
        start = file.read(9)
    length, size = int.from_bytes(start[:8], "little"), path.stat().st_size
    ends_in_header = start[8:] == b"{" and size - 8 < length <= _LONGEST_HEADER
    return bool(size) and not ends_in_header and kind_of(path) is None


def is_safetensors(path: Path) -> bool:
    try:
        with safetensors.safe_open(path, "np"):
            return True
    except safetensors.SafetensorError:
        return False


def damaged(path: Path, error: Exception) -> ValueError:
    return ValueError(f"{path} is damaged, or was not saved by crl ({error}). Restore a copy, or fit again.")


def newer(path: Path, version: int) -> ValueError:
    return ValueError(
        f"{path} has format version {version}, and this release reads up to {VERSION}. Upgrade it."
    )


def fingerprint(tree: Any) -> str:
    arrays: dict[str, np.ndarray] = {}
    return sha256(json.dumps(encode(tree, "", arrays)), arrays)
