"""Holds a model's path matrix against what its outputs really depend on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sparse_attn._gates import gated_layers
from sparse_attn._transformer import SparseTransformer
from sparse_attn.graphs.record import record_paths
from sparse_attn.graphs.watching import evaluating
from sparse_attn.ops import checks

_NUDGE = 1e-3  # Of the inputs' root mean square.


@dataclass(frozen=True, repr=False)
class GraphCheck:
    """What `check_graph` returns. It is true if nothing leaks. The matrices are [B, N_out, N_in]."""

    path_matrix: Tensor
    jacobian: Tensor
    """The size of a random projection of each block of the Jacobian."""
    effect: Tensor
    """The largest change of each output token, when one input token is nudged."""
    rerouted: Tensor
    """True where the nudge flipped a gate on the way to that output, so that its effect proves nothing."""

    @property
    def flipped(self) -> Tensor:
        """Bool [B, N_in]: the nudge flipped a gate."""
        return self.rerouted.any(1)

    @property
    def leaks(self) -> Tensor:
        """True where there is no path, and yet the output depends on the input."""
        moved = (self.effect != 0) & ~self.rerouted
        return (self.path_matrix == 0) & ((self.jacobian != 0) | moved)

    @property
    def ok(self) -> bool:
        return not self.leaks.any()

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        absent = int((self.path_matrix == 0).sum())
        if self.ok:
            return f"GraphCheck(ok: none of the {absent} pairs without a path shows a dependence)"
        batch, row, column = self.leaks.nonzero()[0].tolist()
        return (
            f"GraphCheck(leaks: {int(self.leaks.sum())} of the {absent} pairs without a path, such as output "
            f"{row} on input {column} in sequence {batch})"
        )


def check_graph(
    model: nn.Module, x: Tensor | Sequence[Tensor], *more: Tensor, **arguments: Any
) -> GraphCheck:
    """Tests the promise that an output does not depend on an input from which it has no path.

    It runs the model in eval(), with thresholded gates, once for each input token, and runs backward once
    for each output token. The model is left as it was.

    Args:
        model: Takes tokens and returns tokens, alone or first in a tuple.
        x: Floating-point tokens [B, N, E], or [N, B, E] for layers that are not batch-first. A Hugging Face
            text model also takes its token ids.
        more: The target's tokens for an encoder-decoder, or the context of a `SparseTransformer`. They may
            also come with `x`, in a tuple.
        arguments: Passed to the model, for masks.
    """
    inputs: list[Any] = [*x, *more] if isinstance(x, tuple | list) else [x, *more]
    with evaluating(model), torch.inference_mode(False), torch.no_grad():
        probe = _Probe(model, inputs, arguments)
        with torch.enable_grad():
            tokens = [part.detach().clone().requires_grad_() for part in probe.inputs]
            output, matrix = probe(tokens)
        generator = torch.Generator(output.device).manual_seed(0)

        def noise(like: Tensor) -> Tensor:
            return torch.empty_like(like).normal_(generator=generator)

        rows = []
        for row in range(output.shape[1]):
            upstream = torch.zeros_like(output)
            upstream[:, row] = noise(output[:, row])
            grads: Sequence[Tensor] = [torch.zeros_like(part) for part in tokens]
            if output.requires_grad:  # Not if the model runs under no_grad. The nudges still test it.
                grads = torch.autograd.grad(
                    output, tokens, upstream, retain_graph=True, materialize_grads=True
                )
            rows.append(torch.cat([grad.abs().flatten(2).amax(2) for grad in grads], 1))

        # Some layers round differently without gradients, so the nudges get a baseline of their own.
        (output, matrix), effects, rerouted = probe(tokens), [], []
        for index, part in enumerate(tokens):
            size = max(_NUDGE, 4 * torch.finfo(part.dtype).eps) * (part.square().mean().sqrt().item() or 1.0)
            for column in range(part.shape[1]):
                nudged = [other.clone() for other in tokens]
                nudged[index][:, column] += size * noise(part[:, column])
                moved, graph = probe(nudged)
                effects.append((moved - output).abs().flatten(2).amax(2))
                rerouted.append((graph != matrix).any(2))
    return GraphCheck(matrix, torch.stack(rows, 1), torch.stack(effects, 2), torch.stack(rerouted, 2))


class _Probe:
    """The model as a map from batch-first tokens to batch-first tokens and their path matrix."""

    def __init__(self, model: Any, inputs: list[Tensor], arguments: dict[str, Any]) -> None:
        self.model, self.arguments = model, arguments
        self.embeds = hasattr(model, "get_input_embeddings") and len(inputs) == 1
        if self.embeds and isinstance(inputs[0], Tensor) and not inputs[0].is_floating_point():
            inputs = [model.get_input_embeddings()(inputs[0])]
        for part in inputs:
            checks.check_tensor("x", part, checks.FLOATS)
            if part.ndim != 3 or not part.numel():
                raise ValueError(
                    f"x must be tokens [B, N, E], but has shape {list(part.shape)}. Check the part of the "
                    "model that goes from tokens to tokens"
                )
        self.axis = int(not getattr(gated_layers(model)[0], "batch_first", True))
        self.inputs = [part.transpose(0, self.axis) for part in inputs]

    def __call__(self, tokens: list[Tensor]) -> tuple[Tensor, Tensor]:
        given = [part.transpose(0, self.axis) for part in tokens]
        if isinstance(self.model, SparseTransformer):
            output, _, _, matrix = self.model(*given, **self.arguments, matrix=True)
        else:
            with record_paths(self.model, matrix=True) as record:
                if self.embeds:
                    output = self.model(inputs_embeds=given[0], **self.arguments)
                else:
                    output = self.model(*given, **self.arguments)
            output, matrix = output if isinstance(output, Tensor) else output[0], record.path_matrix
        output = (output[..., None] if output.ndim == 2 else output).transpose(0, self.axis)
        found = [*output.shape[:2], sum(part.shape[1] for part in tokens)]
        if found != list(matrix.shape):
            raise ValueError(
                f"The path matrix is {list(matrix.shape)}, but the model's inputs and outputs make {found}. "
                "Check the part of the model that goes from tokens to tokens, with the source first"
            )
        if not output.isfinite().all():
            raise ValueError("The model's output is not finite for this x")
        return output, matrix.detach()
