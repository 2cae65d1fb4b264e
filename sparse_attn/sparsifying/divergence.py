"""How far a model's outputs have moved from the dense model's."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

Batch = Mapping[str, Any]
Divergence = Callable[[Any, Any, Batch], Tensor]


class Readout:
    """Finds the logits among a model's outputs, or else its first tensor."""

    def __init__(self, model: nn.Module) -> None:
        tables = (module for module in model.modules() if isinstance(module, nn.Embedding))
        heads = {module.out_features for module in model.modules() if isinstance(module, nn.Linear)}
        self.vocabularies = {table.num_embeddings for table in tables if table.num_embeddings in heads}
        self.vocabularies -= {
            module.in_features for module in model.modules() if isinstance(module, nn.Linear)
        }

    def divergence(self, output: Any, dense: Any, batch: Batch) -> Tensor:
        """The mean KL divergence of logits, or else half the squared error over the squared size."""
        (found, are_logits), (wanted, _) = self._rows(output, batch), self._rows(dense, batch)
        if are_logits:
            return F.kl_div(found.log_softmax(1), wanted.softmax(1), reduction="sum") / max(len(found), 1)
        return (found - wanted).square().sum() / (2 * _squared_size(wanted))

    def probe(self, output: Any, batch: Batch, generator: torch.Generator) -> Tensor:
        """A random number whose squared change is twice the divergence, on average (Fisher information)."""
        rows, are_logits = self._rows(output, batch)
        if are_logits:
            levels = torch.rand(len(rows), 1, generator=generator).to(rows)
            drawn = torch.searchsorted(rows.detach().softmax(1).cumsum(1), levels)[:, 0]
            total = F.cross_entropy(rows, drawn.clamp(max=rows.shape[1] - 1), reduction="sum")
            return total / max(len(rows), 1) ** 0.5
        noise = torch.randn(rows.shape, generator=generator).to(rows)
        return (rows * noise).sum() / _squared_size(rows.detach()).sqrt()

    def _rows(self, output: Any, batch: Batch) -> tuple[Tensor, bool]:
        """[rows, width] without padding, and whether they are logits."""
        named = output if isinstance(output, Mapping) else {}
        if "start_logits" in named and "end_logits" in named:
            return torch.cat([named["start_logits"], named["end_logits"]]).float(), True
        tensors = [x for x in tree_leaves(named.get("logits", output)) if isinstance(x, Tensor) and x.ndim]
        rows = next((x for x in tensors if x.is_floating_point()), None)
        if rows is None:
            raise TypeError(
                f"The model must return a floating-point tensor, but gave a {type(output).__name__}"
            )
        # Logits of one class are a score. A plain tensor holds logits if it is as wide as a vocabulary.
        are_logits = rows.shape[-1] > 1 if "logits" in named else rows.shape[-1] in self.vocabularies
        real = batch.get(
            "decoder_attention_mask" if "encoder_last_hidden_state" in named else "attention_mask"
        )
        if isinstance(real, Tensor) and real.shape == rows.shape[:-1] and not real.all():
            rows = rows[real.bool()]
        return rows.reshape(-1, rows.shape[-1]).to(torch.promote_types(rows.dtype, torch.float32)), are_logits


def _squared_size(rows: Tensor) -> Tensor:
    return rows.square().sum().clamp(min=1e-30)
