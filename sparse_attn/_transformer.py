"""SPARTAN (Lei et al., 2025): a residual stack of sparse attention that counts its paths."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sparse_attn._block import Block
from sparse_attn._call import accumulation_dtype
from sparse_attn._fusion import run_fused
from sparse_attn._layer import SparseCausalAttention
from sparse_attn.ops import checks


class TransformerResult(NamedTuple):
    """What `SparseTransformer` returns."""

    tokens: Tensor
    """[B, N, E], zero at padding."""
    path_loss: Tensor
    """The sum of the path matrix, as a mean over the batch. With no edge it is the number of tokens."""
    logit_loss: Tensor
    """The logit penalty, as a mean over the batch and the layers. It is least, 2, when all logits are 0."""
    path_matrix: Tensor | None
    """[B, N, N + C]: entry [i, j] counts the paths from token j, or context token j - N, to token i."""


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
            if vars(self.blocks[0].attention).get("_recorder"):
                raise RuntimeError("record_paths cannot follow context tokens. Use the stack's own result")
        sources = count if context is None else count + context.shape[1]
        attn_mask = _open_to_context("attn_mask", attn_mask, [torch.bool, *checks.FLOATS], count, sources)
        key_padding = _open_to_context("padding_mask", padding_mask, [torch.bool], count, sources)

        starts = tokens.new_ones(sources, dtype=accumulation_dtype(tokens.dtype))
        paths = (starts.diag() if matrix else starts[:, None]).expand(batch, -1, -1)
        if key_padding is not None:
            checks.check_shape("padding_mask", key_padding, B=batch, N=sources)
            # Padding may hold anything, and a weight of zero would not stop a NaN.
            paths = paths.masked_fill(key_padding[..., None], 0)
            tokens = tokens.masked_fill(key_padding[:, :count, None], 0)
            context = None if context is None else context.masked_fill(key_padding[:, count:, None], 0)

        arguments = tokens, context, paths, attn_mask, key_padding
        tokens, paths, penalty = run_fused(self.blocks, *arguments) or self._run_blocks(*arguments)
        if key_padding is not None:
            tokens = tokens.masked_fill(key_padding[:, :count, None], 0)
        size = max(batch, 1)
        return TransformerResult(
            tokens, (paths.sum((1, 2)) / size).sum(), (penalty / size).sum(), paths if matrix else None
        )

    def _run_blocks(
        self,
        tokens: Tensor,
        context: Tensor | None,
        paths: Tensor,
        attn_mask: Tensor | None,
        key_padding: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        count, penalties = tokens.shape[1], []
        for block in self.blocks:
            tokens, arriving, penalty, _ = block(
                tokens,
                context,
                paths=paths,
                key_padding_mask=key_padding,
                query_padding_mask=None if key_padding is None else key_padding[:, :count],
                attn_mask=attn_mask,
            )
            paths = paths + (arriving if context is None else F.pad(arriving, (0, 0, 0, context.shape[1])))
            penalties.append(penalty)
        return tokens, paths[:, :count], (torch.stack(penalties) / len(penalties)).sum(0)


def _open_to_context(
    name: str, mask: Tensor | None, dtypes: list[torch.dtype], count: int, sources: int
) -> Tensor | None:
    if mask is None:
        return None
    checks.check_tensor(name, mask, dtypes)
    return F.pad(mask, (0, sources - count)) if mask.ndim > 0 and mask.shape[-1] == count else mask
