"""A replacement for nn.MultiheadAttention."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sparse_attn._call import AttentionResult, Operands, Options
from sparse_attn._gates import Gated, Site, run, with_weights
from sparse_attn.backends import masking, reference
from sparse_attn.ops import checks
from sparse_attn.ops.masks import allow_one_more_key, merge_masks


class SparseCausalAttention(Gated, nn.MultiheadAttention):
    """Attention over a learnt graph, with the arguments, call and weights of nn.MultiheadAttention.

    "Causal" refers to that graph. Autoregressive masking is the call's `is_causal`.

    Args:
        gate_scale: Multiplies q·k in the gate.
        gate_bias: Added in the gate: a number, or a tensor [] or [num_heads]. It becomes a buffer, to which
            a number may be assigned to anneal it. An nn.Parameter is learnt.
        gates: "sample", "threshold" or "open". None samples in `train()`; in `eval()` it thresholds and
            gives true derivatives.
        normalize: The softmax runs over the "kept" edges, or over "all" allowed pairs.
        relative: Measures q·k in the gate from the best in its row, as in `sparse_attention`.
        backend: As in `sparse_attention`.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        gate_scale: float = 1.0,
        gate_bias: float | Tensor = 0.0,
        gates: str | None = None,
        normalize: str = "kept",
        relative: bool = False,
        backend: str = "auto",
    ) -> None:
        if checks.check_integer("embed_dim", embed_dim, 1) % checks.check_integer("num_heads", num_heads, 1):
            raise ValueError(f"embed_dim ({embed_dim}) must be a multiple of num_heads ({num_heads})")
        dropout = checks.check_number("dropout", dropout, 0, 1)
        super().__init__(
            embed_dim,
            num_heads,
            dropout,
            bias,
            add_bias_kv,
            add_zero_attn,
            kdim,
            vdim,
            batch_first,
            device,
            dtype,
        )
        self._configure(
            self.out_proj.weight,
            gate_scale=checks.check_number("gate_scale", gate_scale),
            gate_bias=gate_bias,
            gates=gates,
            normalize=normalize,
            relative=relative,
            backend=backend,
        )
        self._close_fast_path()

    def _close_fast_path(self) -> None:
        """In eval(), nn.TransformerEncoderLayer would read the weights and skip a layer without hooks."""
        if _be_called not in self._forward_pre_hooks.values():
            self.register_forward_pre_hook(_be_called)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # Pickles of release 0.1 closed the fast path by clearing this flag, which PEFT reads too.
        self._qkv_same_embed_dim = self.kdim == self.vdim == self.embed_dim
        self._close_fast_path()

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
        *,
        _attend: Callable[..., Tensor] | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """As in nn.MultiheadAttention. The weights take memory and time quadratic in the length."""
        if _attend is not None:
            return _attend(query, key, value, key_padding_mask, attn_mask, is_causal), None
        if isinstance(query, Tensor) and query.is_nested:
            if not (query is key is value and self.batch_first and key_padding_mask is attn_mask is None):
                raise TypeError(
                    "A nested query must be the key and value too, batch-first and unmasked. Pad it"
                )
            return self._forward_nested(query, need_weights, average_attn_weights, is_causal)
        checks.check_tensor("query", query, checks.FLOATS)
        unbatched, batch_axis = query.ndim == 2, 0 if self.batch_first else 1
        if unbatched:
            for name, tensor in (("key", key), ("value", value)):
                checks.check_tensor(name, tensor, checks.FLOATS)
                checks.check_shape(name, tensor, Nk=None, E=None)
            same = key is query
            query, value = query.unsqueeze(batch_axis), value.unsqueeze(batch_axis)
            key = query if same else key.unsqueeze(batch_axis)
            key_padding_mask = None if key_padding_mask is None else key_padding_mask[None]
        x, options = self._prepare(self._project(query, key, value), key_padding_mask, attn_mask, is_causal)
        options = options._replace(penalty=False, return_edges=bool(need_weights))
        result = self._run(x, options, query, key, key_padding_mask)
        if result.edges is None:
            out, weights = result.out, None
        elif average_attn_weights:
            out, weights = result.out, reference.weights(x, options, result.edges).mean(1)
        else:
            out, weights = with_weights(x, options, result)
        out = self._merge_heads(out)
        if unbatched:
            return out.squeeze(batch_axis), None if weights is None else weights[0]
        return out, weights

    def _forward_nested(
        self, tokens: Tensor, need_weights: bool, average: bool, is_causal: bool
    ) -> tuple[Tensor, Tensor | None]:
        """In eval(), nn.TransformerEncoder turns a padded batch into a nested tensor."""
        lengths, x = [len(sequence) for sequence in tokens.unbind()], torch.nested.to_padded_tensor(tokens, 0)
        padding = torch.arange(x.shape[1], device=x.device) >= torch.tensor(lengths, device=x.device)[:, None]
        out, weights = SparseCausalAttention.forward(
            self, x, x, x, padding, need_weights, None, average, is_causal
        )
        rows = [sequence[:length] for sequence, length in zip(out, lengths, strict=True)]
        return torch.nested.as_nested_tensor(rows, layout=tokens.layout), weights

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        paths: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        query_padding_mask: Tensor | None = None,
        attn_mask: Tensor | None = None,
        is_causal: bool = False,
        return_edges: bool = False,
    ) -> AttentionResult:
        """Like the call, for batched input, but also returns what the sparsity losses need.

        `out` is the layer's output. `paths` [B, Nk, R] and the other results are those of
        `sparse_attention`, and are always batch-first. `query_padding_mask` [B, Nq] is True for padding.
        The layer's hooks run, and see a call without weights.
        """
        wanted = paths, query_padding_mask, return_edges
        if not are_hooked(self):
            return self._attend(*wanted, query, key, value, key_padding_mask, attn_mask, is_causal)
        results = []

        def keep(*call: Any) -> Tensor:
            results.append(self._attend(*wanted, *call))
            return results[0].out

        masks = {"key_padding_mask": key_padding_mask, "attn_mask": attn_mask, "is_causal": is_causal}
        out = self(query, key, value, need_weights=False, **masks, _attend=keep)[0]
        return AttentionResult(out, *results[0][1:])

    def _attend(
        self,
        paths: Tensor | None,
        query_padding_mask: Tensor | None,
        return_edges: bool,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None,
        attn_mask: Tensor | None,
        is_causal: bool,
    ) -> AttentionResult:
        x, options = self._prepare(self._project(query, key, value), key_padding_mask, attn_mask, is_causal)
        if paths is not None and self.bias_k is not None:
            paths = F.pad(paths, (0, 0, 0, 1))  # The learnt key starts no path.
        if query_padding_mask is not None:
            checks.check_tensor("query_padding_mask", query_padding_mask, [torch.bool], x.q.device)
            checks.check_shape("query_padding_mask", query_padding_mask, B=x.q.shape[0], Nq=x.q.shape[2])
            x = x._replace(query_mask=~query_padding_mask)
        options = options._replace(return_edges=return_edges)
        result = self._run(x._replace(paths=paths), options, query, key, key_padding_mask)
        return result._replace(out=self._merge_heads(result.out))

    def _prepare(
        self,
        projected: list[Tensor],
        key_padding_mask: Tensor | None,
        attn_mask: Tensor | None,
        is_causal: bool,
    ) -> tuple[Operands, Options]:
        q, k, v = projected
        keys = k.shape[1]
        if self.bias_k is not None and self.bias_v is not None:
            k, v = (
                torch.cat([t, b.to(t.dtype).expand(len(t), 1, -1)], 1)
                for t, b in ((k, self.bias_k), (v, self.bias_v))
            )
            if is_causal and attn_mask is None:  # Every query sees the learnt key, although it comes last.
                attn_mask = torch.ones(q.shape[1], keys, dtype=torch.bool, device=q.device).triu(1)
        q, k, v = (t.unflatten(-1, (self.num_heads, self.head_dim)).transpose(1, 2) for t in (q, k, v))
        mask = merge_masks(attn_mask, key_padding_mask, q, keys)
        if mask is not None and self.bias_k is not None:
            mask = allow_one_more_key(mask)

        dense = Options(
            is_causal=bool(is_causal) and attn_mask is None,  # Beside a mask it is only a hint.
            dropout_p=self.dropout if self.training else 0.0,
            scale=self.head_dim**-0.5,
            add_zero_attn=bool(self.add_zero_attn),
        )
        return self._gate(q, k, v, mask, dense)

    def _check_tokens(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        def check(name: str, tensor: Tensor, batch: int | None, tokens: int | None, width: int) -> None:
            checks.check_tensor(name, tensor, checks.FLOATS)
            leading = {"B": batch, "N": tokens} if self.batch_first else {"N": tokens, "B": batch}
            checks.check_shape(name, tensor, **leading, E=width)

        check("query", query, None, None, self.embed_dim)
        batch = query.shape[0 if self.batch_first else 1]
        check("key", key, batch, None, self.kdim)
        check("value", value, batch, key.shape[1 if self.batch_first else 0], self.vdim)

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """Returns q, k and v as [B, N, E]."""
        self._check_tokens(query, key, value)
        packed, bias = self.in_proj_weight, self.in_proj_bias
        if packed is not None and query is key and key is value:
            projected = list(F.linear(query, packed, bias).chunk(3, -1))
        else:
            weights = (
                (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)
                if packed is None
                else packed.chunk(3)
            )
            biases = (None,) * 3 if bias is None else bias.chunk(3)
            projected = [F.linear(*args) for args in zip((query, key, value), weights, biases, strict=True)]
        return projected if self.batch_first else [t.transpose(0, 1) for t in projected]

    def _run(
        self, x: Operands, options: Options, query: Tensor, key: Tensor, key_padding: Tensor | None
    ) -> AttentionResult:
        if (recorder := self._recorder) is None:
            return run(x, options, self.backend)
        if key_padding is not None and key_padding.dtype != torch.bool:
            key_padding = ~masking.allowed_by(key_padding) | masking.negligible(key_padding)
        crossing = not _holds(key, query, 1 if self.batch_first else 0)
        site = Site(crossing, key_padding, int(self.bias_k is not None))
        return recorder.attend(masking.forbid_negligible(x, options), options, self.backend, site)

    def _merge_heads(self, out: Tensor) -> Tensor:
        return self.out_proj(out.permute((0, 2, 1, 3) if self.batch_first else (2, 0, 1, 3)).flatten(2))

    def extra_repr(self) -> str:
        return f"{self.embed_dim}, {self.num_heads}, gates={self.gates!r}, normalize={self.normalize!r}"


def _be_called(*_: Any) -> None:
    """A hook that does nothing. See `_close_fast_path`."""


def are_hooked(*modules: nn.Module) -> bool:
    """Whether calling one of `modules` would do more than run its forward."""
    everywhere = nn.modules.module
    if everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks:
        return True
    if everywhere._global_backward_hooks or everywhere._global_backward_pre_hooks:
        return True
    for module in modules:
        if module._forward_hooks or module._backward_hooks or module._backward_pre_hooks:
            return True
        for hook in module._forward_pre_hooks.values():
            if hook is not _be_called:
                return True
    return False


def _holds(key: Tensor, query: Tensor, axis: int) -> bool:
    """Whether the keys are the queries, or begin or end with them. Compiled code cannot look at values."""
    count, extra = query.shape[axis], key.shape[axis] - query.shape[axis]
    if key is query or torch.compiler.is_compiling() or extra < 0:
        return key is query
    return any(torch.equal(key.narrow(axis, start, count), query) for start in {0, extra})
