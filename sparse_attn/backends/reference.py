"""The definition of the operator, in plain PyTorch. It runs on any device, and under torch.func."""

import contextlib
import math

import torch
from torch import Tensor
from torch.nn import functional as F

from sparse_attn._call import AttentionResult, Operands, Options, accumulation_dtype
from sparse_attn.backends import masking, philox
from sparse_attn.backends.modes import can_look_at

PENALTY_KNEE = 20.0


def attend(operands: Operands, options: Options, edges: Tensor | None = None) -> AttentionResult:
    """Given `edges`, it takes those for the gates' decisions."""
    dtype = operands.q.dtype
    if can_look_at(operands.q) and operands.bias_per_head().isnan().any():
        raise ValueError("gate_bias is NaN")
    sums = accumulation_dtype(dtype)
    with without_autocast(operands.q):
        out, paths, penalty, edges = _attend(operands.to(_working_dtype(operands, options)), options, edges)
    return AttentionResult(
        out.to(dtype),
        None if paths is None else paths.to(sums),
        None if penalty is None else penalty.to(sums),
        edges if options.return_edges else None,
    )


def _attend(x: Operands, options: Options, given: Tensor | None) -> AttentionResult:
    x, allowed = _spell_out(x, options)
    product = x.q @ x.k.mT
    logit = options.gate_scale * (product - _best(product, allowed) if options.relative else product)
    gate = logit + x.bias_per_head()[:, None, None]
    edges = allowed & (_decide(gate, x.seed, options) if given is None else given)

    score = _score(product, x.attn_mask, allowed, options)
    share, log_denominator = _softmax(score, edges if options.normalize == "kept" else allowed, options)
    dropout = _dropout(score, x.seed, options)
    adjacency = edges.to(score.dtype)
    out = (adjacency * share * dropout) @ x.v

    if options.straight_through:
        # Zero in value, with derivative σ'(g): whatever multiplies it below is dL/dA.
        probability = torch.sigmoid(gate)
        nudge = torch.where(allowed, probability - probability.detach(), 0)
        adjacency = adjacency + nudge
        effect = share.detach()
        if options.normalize == "kept":
            # Adding a dropped edge would give it the share w / (Z + w), at the others' expense.
            effect = torch.where(edges, effect, torch.sigmoid(score - log_denominator).detach())
            out = out - (nudge * effect).sum(-1, keepdim=True) * out.detach()
        out = out + (nudge * effect * dropout) @ x.v.detach()

    paths = None if x.paths is None else adjacency.sum(1) @ x.paths
    return AttentionResult(out, paths, _penalty(logit, allowed) if options.penalty else None, edges)


def weights(operands: Operands, options: Options, edges: Tensor) -> Tensor:
    """A·w·m / Z for the edges that a back end found: [B, H, Nq, Nk], and a last column for add_zero_attn."""
    operands = masking.forbid_negligible(operands, options)
    with without_autocast(operands.q):
        x, allowed = _spell_out(operands.to(_working_dtype(operands, options)), options)
        score = _score(x.q @ x.k.mT, x.attn_mask, allowed, options)
        share, log_denominator = _softmax(score, edges if options.normalize == "kept" else allowed, options)
        kept = edges * share * _dropout(score, x.seed, options)
        if options.add_zero_attn:
            kept = torch.cat([kept, torch.exp(-log_denominator)], -1)
        return kept.to(operands.q.dtype)


def _spell_out(x: Operands, options: Options) -> tuple[Operands, Tensor]:
    """Gives every head its own keys and values, and finds the allowed pairs [B, H, Nq, Nk]."""
    if x.k.shape[1] != x.q.shape[1]:
        k, v = (tensor.repeat_interleave(x.q.shape[1] // x.k.shape[1], 1) for tensor in (x.k, x.v))
        x = x._replace(k=k, v=v)
    allowed = masking.allowed_pairs(x, options).expand(*x.q.shape[:3], x.k.shape[2])
    if masking.may_hide_tokens(x, options):
        x = masking.clear_hidden(x, allowed.any(3), allowed.any(2))
    return x, allowed


def _best(product: Tensor, allowed: Tensor) -> Tensor:
    """Each row's largest allowed product, or 0 if it has none."""
    candidates = F.pad(torch.where(allowed, product, -math.inf), (0, 1), value=-math.inf)
    return torch.where(allowed.any(-1, keepdim=True), candidates.max(-1, keepdim=True).values, 0)


def _decide(gate: Tensor, seed: Tensor | None, options: Options) -> Tensor:
    """Negated comparisons keep the edge of a NaN, so that it reaches the output."""
    if options.gates == "open":
        return torch.ones_like(gate, dtype=torch.bool)
    if options.gates == "threshold":
        return ~(gate <= 0)
    assert seed is not None
    return ~(
        philox.uniforms(seed, philox.GATE_STREAM, gate.shape, options.query_offset) >= torch.sigmoid(gate)
    )


def _score(product: Tensor, mask: Tensor | None, allowed: Tensor, options: Options) -> Tensor:
    score = options.scale * product
    if options.softcap:
        score = options.softcap * torch.tanh(score / options.softcap)
    return score if mask is None or mask.dtype == torch.bool else score + torch.where(allowed, mask, 0)


def _softmax(score: Tensor, counted: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    """Returns w / Z, which is 0 outside `counted`, and log Z."""
    score = torch.where(counted, score, -math.inf)
    # One more key of score 0 is the 1 of add_zero_attn. It also gives an empty row something to normalise.
    empty = ~counted.any(-1, keepdim=True)
    extra = torch.zeros_like(empty, dtype=score.dtype)
    score = torch.cat([score, extra if options.add_zero_attn else torch.where(empty, extra, -math.inf)], -1)
    log_denominator = score.logsumexp(-1, keepdim=True)
    if not options.add_zero_attn:
        log_denominator = torch.where(empty, -math.inf, log_denominator)
    return score.softmax(-1)[..., :-1], log_denominator


def _dropout(score: Tensor, seed: Tensor | None, options: Options) -> Tensor | float:
    p = options.dropout_p
    if p == 0:
        return 1.0
    assert seed is not None
    draws = philox.uniforms(seed, philox.DROPOUT_STREAM, score.shape, options.query_offset)
    # Rounding p up to the grid of the draws makes the comparison exact in float32.
    return (draws >= math.ceil(p * 2**24) / 2**24).to(score.dtype) * (1 / (1 - p) if p < 1 else 0)


def _penalty(logit: Tensor, allowed: Tensor) -> Tensor:
    logit = torch.where(allowed, logit, 0)
    near = logit.clamp(-PENALTY_KNEE, PENALTY_KNEE)
    terms = 2 * near.cosh() + 2 * math.sinh(PENALTY_KNEE) * (logit - near).abs()
    count = allowed.sum((1, 2, 3), keepdim=True).clamp(min=1)
    return torch.where(allowed, terms / count, 0).sum((1, 2, 3))


def _working_dtype(x: Operands, options: Options) -> torch.dtype:
    """Float32 at least, and float64 for inputs whose products could overflow it."""
    if can_look_at(x.q):
        size = max(1, abs(options.scale), abs(options.gate_scale))
        tensors = [x.q, x.k, x.v] if x.paths is None else [x.q, x.k, x.v, x.paths]
        if any((tensor.detach().float().abs() > 1e10 / size).any() for tensor in tensors):
            return torch.float64
    return accumulation_dtype(x.q.dtype)


def without_autocast(x: Tensor) -> contextlib.AbstractContextManager:
    return contextlib.nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)
