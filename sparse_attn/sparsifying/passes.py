"""Calls of a model with its gates open, or with its edges counted."""

import functools
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from sparse_attn._call import AttentionResult, Operands, Options, accumulation_dtype
from sparse_attn._gates import Site
from sparse_attn.backends import masking
from sparse_attn.graphs.interventions import Numbering
from sparse_attn.graphs.watching import Place, Run


class Pass(Numbering):
    """Lets `attend` make each call of a layer."""

    depth = 1

    def __init__(self) -> None:
        super().__init__("sparsify")

    def wrap(self, inner: Run, place: Place, site: Site) -> Run:
        self.number()
        return functools.partial(self.attend, inner, place.name, site)

    def attend(
        self, run: Run, name: str, site: Site, x: Operands, options: Options, backend: str
    ) -> AttentionResult:
        raise NotImplementedError


class Dense(Pass):
    """Opens every gate. `observe` may see each call, and the gradient of its output."""

    def __init__(self, observe: Callable[[str, Operands, Options, Tensor], None] | None = None) -> None:
        super().__init__()
        self.observe = observe
        self.outputs: list[Tensor] = []

    def attend(
        self, run: Run, name: str, site: Site, x: Operands, options: Options, backend: str
    ) -> AttentionResult:
        options = options._replace(gates="open", relative=False)
        result = run(x, options, backend)
        if self.observe is None:
            return result
        # Also where the weights are frozen.
        out = result.out if result.out.requires_grad else result.out.detach().requires_grad_()
        out.register_hook(functools.partial(self.observe, name, _without_padding(x, site), options))
        self.outputs.append(out)
        return result._replace(out=out)


class Counted(Pass):
    """Thresholds the gates, with a surrogate gradient. `biases` take the place of the layers' own."""

    def __init__(self, biases: Mapping[str, Tensor] | None = None) -> None:
        super().__init__()
        self.biases = biases or {}
        self.edges = self.pairs = torch.zeros(())

    def attend(
        self, run: Run, name: str, site: Site, x: Operands, options: Options, backend: str
    ) -> AttentionResult:
        (batch, heads, queries, _), keys = x.q.shape, x.k.shape[2]
        ones = x.q.new_ones(batch, keys, 1, dtype=accumulation_dtype(x.q.dtype))
        paths = ones if x.paths is None else torch.cat([ones, x.paths], 2)
        counting = x._replace(paths=paths, gate_bias=self.biases.get(name, x.gate_bias))
        result = run(counting, options._replace(gates="threshold", straight_through=True), backend)
        assert result.paths is not None
        allowed = masking.allowed_pairs(_without_padding(x, site), options)
        pairs = allowed.sum(3).expand(batch, heads, queries).sum(1)
        self.edges = self.edges + (result.paths[..., 0] * (pairs > 0)).sum()
        self.pairs = self.pairs + pairs.sum()
        return result._replace(paths=None if x.paths is None else result.paths[..., 1:])


def _without_padding(x: Operands, site: Site) -> Operands:
    """In self-attention, the keys' padding is that of the queries too."""
    if site.crossing or site.key_padding is None or site.key_padding.shape[1] != x.q.shape[2]:
        return x
    return x._replace(
        query_mask=~site.key_padding if x.query_mask is None else x.query_mask & ~site.key_padding
    )
