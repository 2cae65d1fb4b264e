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
    def from_tree(cls, tree: Tree | None) -> "Design":
        return cls() if tree is None else cls(tree["independent"], tree["by_state"], tree["rules"])


def find_rules(
    forbid: Any, require: Any, latents: list[str], inputs: list[str], lag: int, learnt: bool
) -> NDArray[np.int8] | None:
    """A rule on a latent holds for all of its delays. `learnt` says that the latents are not the columns."""
    pairs = [*edge_pairs(forbid, "forbid"), *edge_pairs(require, "require")]
    if not pairs:
        return None
    names = [end for pair in pairs for end in pair if isinstance(end, str) and end not in latents + inputs]
    if learnt and names:
        raise ValueError(
            f"forbid or require names {names[0]!r}, but the latents are learnt, so no column's name belongs "
            'to any of them. Pass encoder="identity" to make each column a latent.'
            + (f" The inputs are {inputs}." if inputs else "")
        )
    forbidden, required = edge_rules(forbid, require, latents + inputs, latents)
    history, drives = np.split(required.astype(np.int8) - forbidden, [len(latents)], 1)
    return np.hstack([*[history] * lag, drives])
