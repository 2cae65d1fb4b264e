"""The edges that a user forbids or requires, laid out as the graph is."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from crl.parameters.decoders import FORBIDDEN, REQUIRED
from crl.parameters.transitions import Sizes
from crl.validation.edges import edge_rules

PARAMETERS = "parameters"  # As a source, it stands for all of them: which is which is not known before a fit.


def as_rules(
    forbid: Any, require: Any, names: list[str] | None, input_names: list[str] | None, sizes: Sizes
) -> Tensor | None:
    """[token, token + parameter + input], or None if there is no rule."""
    tokens = names or [f"x{n}" for n in range(sizes.tokens)]
    inputs = input_names or [f"u{n}" for n in range(sizes.inputs)]
    forbidden, required = edge_rules(forbid, require, [*tokens, *inputs, PARAMETERS], tokens)
    if (own := forbidden.diagonal()).any():
        raise ValueError(
            f"{tokens[own.argmax()]!r} always depends on its own past, so that cannot be forbidden."
        )
    if not (forbidden | required).any():
        return None
    columns = np.r_[: sizes.tokens, [-1] * sizes.params, sizes.tokens : sizes.tokens + sizes.inputs]
    return torch.tensor((FORBIDDEN * forbidden + REQUIRED * required)[:, columns], dtype=torch.int8)
