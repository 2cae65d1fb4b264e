"""The choices that shape the experts, among them the edges that users forbid or require."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from crl.storage.encoding import Tree
from crl.validation.edges import edge_pairs, edge_rules


class Design(NamedTuple):
    independent: bool = False  # Whether each regime has networks of its own.
    by_state: bool = False  # Whether the state opens and closes the edges.
    rules: NDArray[np.int8] | None = None  # [latent, source]: -1 if forbidden, 1 if required, and else 0.

    def to_tree(self) -> Tree:
        return {"independent": self.independent, "by_state": self.by_state, "rules": self.rules}

    @classmethod
    def from_tree(cls, tree: Tree) -> "Design":
        return cls(tree["independent"], tree["by_state"], tree["rules"])


def find_rules(
    forbid: Any, require: Any, latents: list[str] | int, inputs: list[str] | int, lag: int, learnt: bool
) -> NDArray[np.int8] | None:
    """`latents` and `inputs` are names, or else counts. `learnt` says that the latents are not the columns.

    A rule on a latent holds for all of its delays.
    """
    pairs = [*edge_pairs(forbid, "forbid"), *edge_pairs(require, "require")]
    if not pairs:
        return None
    targets, drives = _names(latents, "latent"), _names(inputs, "input")
    unknown = [end for pair in pairs for end in pair if isinstance(end, str) and end not in targets + drives]
    if unknown and learnt:
        raise ValueError(
            f"forbid or require names {unknown[0]!r}, but the latents are learnt, so no column's name "
            'belongs to any of them. Pass encoder="identity" to make each column a latent.'
            + (f" The inputs are {drives}." if drives else "")
        )
    if unknown and isinstance(latents, int):
        raise ValueError(
            f"forbid or require names {unknown[0]!r}, but the columns have no names. "
            "Pass DataFrames to fit, or names=[...]."
        )
    forbidden, required = edge_rules(forbid, require, targets + drives, targets)
    history, driven = np.split(required.astype(np.int8) - forbidden, [len(targets)], 1)
    return np.hstack([*[history] * lag, driven])


def _names(given: list[str] | int, kind: str) -> list[str]:
    return [f"{kind} {n}" for n in range(given)] if isinstance(given, int) else given
