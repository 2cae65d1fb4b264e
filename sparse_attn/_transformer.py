"""SPARTAN (Lei et al., 2025): a residual stack of sparse attention that counts its paths."""

import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sparse_attn._block import Block
from sparse_attn._call import accumulation_dtype
from sparse_attn._fusion import run_fused
from sparse_attn._layer import SparseCausalAttention
from sparse_attn.ops import checks
from sparse_attn.ops.counts import PLAIN_BITS, STEEPEST_BITS, Counts, Totals, batch_mean


class _Fields(NamedTuple):
    tokens: Tensor
    path_loss: Tensor
    logit_loss: Tensor
    path_matrix: Tensor | None


class TransformerResult(_Fields):
    """What `SparseTransformer` returns: a named tuple of four fields, and `log_path_loss` beside them.

    Attributes:
        tokens: [B, N, E], zero at padding.
        path_loss: The sum of the path matrix, as a mean over the batch. With no edge it is the number of
            tokens. Beyond 2^30 paths its gradient is that of 2^30 times their logarithm, so that an
            optimiser's state cannot overflow.
        logit_loss: The logit penalty, as a mean over the batch and the layers. It is least, 2, when all
            logits are 0.
        path_matrix: [B, N, N + C] if it was asked for. Entry [i, j] counts the paths from token j, or
            context token j - N, to token i.
    """

    _totals: Totals | None = None

    @property
    def log_path_loss(self) -> Tensor:
        """The mean of the logarithm of each sequence's path count. It is finite at any depth."""
        # A wrapper that rebuilds the tuple from its four fields leaves only their mean count.
        return (self._totals or Totals(self.path_loss.reshape(-1), None)).log_loss()


class SparseTransformer(nn.Module):
    """Pre-norm blocks of `SparseCausalAttention` and a per-token MLP. Tokens meet only along the edges.

    It adds no positions: give each token an embedding of its own.

    Args:
        embed_dim: The width of a token.
        num_heads: Heads are parallel edges.
        num_layers: The number of blocks.
        dim_feedforward: The MLP's hidden width, 4 × embed_dim by default.
        dropout: On the attention weights and on both residual branches.

    The other arguments go to each `SparseCausalAttention`. Assign to `gate_bias` or `gates` to set them all.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        num_layers: int,
        dim_feedforward: int | None = None,
        dropout: float = 0.0,
        *,
        gate_scale: float = 1.0,
        gate_bias: float | Tensor = 0.0,
        gates: str | None = None,
        normalize: str = "kept",
        add_zero_attn: bool = False,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.embed_dim = checks.check_integer("embed_dim", embed_dim, 1)
        hidden = (
            4 * embed_dim
            if dim_feedforward is None
            else checks.check_integer("dim_feedforward", dim_feedforward, 1)
        )
        self.blocks = nn.ModuleList()
        for _ in range(checks.check_integer("num_layers", num_layers, 1)):
            attention = SparseCausalAttention(
                embed_dim,
                num_heads,
                dropout,
                add_zero_attn=add_zero_attn,
                batch_first=True,
                device=device,
                dtype=dtype,
                gate_scale=gate_scale,
                gate_bias=gate_bias,
                gates=gates,
                normalize=normalize,
                backend=backend,
            )
            self.blocks.append(Block(attention, hidden, device=device, dtype=dtype))

    def _layers(self) -> list[SparseCausalAttention]:
        return [module for module in self.modules() if isinstance(module, SparseCausalAttention)]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("gate_bias", "gates"):
            object.__setattr__(self, name, value)  # nn.Module would keep a Parameter from the setter.
        else:
            super().__setattr__(name, value)

    @property
    def gate_bias(self) -> Tensor:
        """That of the first layer."""
        return self._layers()[0].gate_bias

    @gate_bias.setter
    def gate_bias(self, value: float | Tensor) -> None:
        for layer in self._layers():
            layer.gate_bias = value

    @property
    def gates(self) -> str | None:
        """Those of the first layer."""
        return self._layers()[0].gates

    @gates.setter
    def gates(self, value: str | None) -> None:
        for layer in self._layers():
            layer.gates = value

    def forward(
        self,
        tokens: Tensor,
        context: Tensor | None = None,
        padding_mask: Tensor | None = None,
        attn_mask: Tensor | None = None,
        matrix: bool = False,
    ) -> TransformerResult:
        """Runs the stack.

        Args:
            tokens: [B, N, E].
            context: [B, C, E]. Tokens that are read and never updated, such as parameters or actions.
            padding_mask: Bool [B, N] or [B, N + C], True for padding. Padding starts and receives no path.
            attn_mask: [N, N + C] or [B * num_heads, N, N + C], as in nn.MultiheadAttention: True forbids.
                With N columns it leaves the context open.
            matrix: Also returns the path matrix, which takes memory quadratic in N.
        """
        checks.check_tensor("tokens", tokens, checks.FLOATS)
        checks.check_shape("tokens", tokens, B=None, N=None, E=self.embed_dim)
        batch, count, _ = tokens.shape
        if context is not None:
            checks.check_tensor("context", context, checks.FLOATS, tokens.device)
            checks.check_shape("context", context, B=batch, C=None, E=self.embed_dim)
        sources = count if context is None else count + context.shape[1]
        attn_mask = _open_to_context("attn_mask", attn_mask, [torch.bool, *checks.FLOATS], count, sources)
        key_padding = _open_to_context("padding_mask", padding_mask, [torch.bool], count, sources)

        like = tokens.new_empty(0, dtype=accumulation_dtype(tokens.dtype))
        counts = Counts.start(like, batch, sources, matrix, deep=self._may_exceed(PLAIN_BITS, sources))
        if key_padding is not None:
            checks.check_shape("padding_mask", key_padding, B=batch, N=sources)
            # Padding may hold anything, and a weight of zero would not stop a NaN.
            counts = counts.holding(counts.values.masked_fill(key_padding[..., None], 0))
            tokens = tokens.masked_fill(key_padding[:, :count, None], 0)
            context = None if context is None else context.masked_fill(key_padding[:, count:, None], 0)

        masks = attn_mask, key_padding
        if counts.exponent is None and (
            fused := run_fused(self.blocks, tokens, context, counts.values, *masks)
        ):
            tokens, counts, penalty = fused[0], counts.holding(fused[1]), fused[2]
        else:
            tokens, counts, penalty = self._run_blocks(tokens, context, counts, *masks)
        if key_padding is not None:
            tokens = tokens.masked_fill(key_padding[:, :count, None], 0)
        totals = counts.totals()
        if (
            not (self.training or torch.compiler.is_compiling())
            and totals.counts.requires_grad
            and not self.gates
        ):
            totals.counts.register_hook(_warn_of_no_gradient)
        path_loss = totals.loss() if self._may_exceed(STEEPEST_BITS, sources) else batch_mean(totals.counts)
        result = TransformerResult(
            tokens, path_loss, batch_mean(penalty), counts.matrix() if matrix else None
        )
        result._totals = totals
        return result

    def _may_exceed(self, bits: int, sources: int) -> bool:
        """Whether there can be more than 2^bits paths. With all edges open there are N·(H·N + 1)^L."""
        heads = next(
            module.num_heads for module in self.modules() if isinstance(module, SparseCausalAttention)
        )
        return heads * sources + 1 > int((heads * 2.0**bits) ** (1 / (len(self.blocks) + 1)))

    def _run_blocks(
        self,
        tokens: Tensor,
        context: Tensor | None,
        counts: Counts,
        attn_mask: Tensor | None,
        key_padding: Tensor | None,
    ) -> tuple[Tensor, Counts, Tensor]:
        count, penalties = tokens.shape[1], []
        for block in self.blocks:
            tokens, arriving, penalty, _ = block(
                tokens,
                context,
                paths=counts.values,
                key_padding_mask=key_padding,
                query_padding_mask=None if key_padding is None else key_padding[:, :count],
                attn_mask=attn_mask,
            )
            arriving = arriving if context is None else F.pad(arriving, (0, 0, 0, context.shape[1]))
            counts = counts.plus(counts.holding(arriving))
            penalties.append(penalty)
        return (
            tokens,
            counts.holding(counts.values[:, :count]),
            (torch.stack(penalties) / len(penalties)).sum(0),
        )


def _warn_of_no_gradient(grad: Tensor) -> None:
    message = 'In eval() the path loss has no gradient. Call train(), or set gates="threshold" on the stack'
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def _open_to_context(
    name: str, mask: Tensor | None, dtypes: list[torch.dtype], count: int, sources: int
) -> Tensor | None:
    if mask is None:
        return None
    checks.check_tensor(name, mask, dtypes)
    return F.pad(mask, (0, sources - count)) if mask.ndim > 0 and mask.shape[-1] == count else mask
