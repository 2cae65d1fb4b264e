"""What a set of edges knows of each layer."""

from typing import NamedTuple

from torch import Tensor

from sparse_attn._call import Operands, Options
from sparse_attn._gates import Site
from sparse_attn.backends import masking


class Layer(NamedTuple):
    """One call of an attention layer."""

    name: str
    keys: int
    learnt_keys: int  # The last keys, which are no tokens.
    pairs: Tensor  # How many the masks allow, in all heads of an average sequence.
    columns: tuple[int, int] | None  # Where its queries and keys begin among all tokens, if that is known.


def describe(name: str, x: Operands, options: Options, site: Site) -> Layer:
    allowed = masking.allowed_pairs(x, options)
    pairs = allowed.sum() / max(len(allowed), 1) * (x.q.shape[1] // max(allowed.shape[1], 1))
    return Layer(
        name, x.k.shape[2], site.learnt_keys, pairs * (x.k.shape[2] // max(allowed.shape[3], 1)), None
    )
