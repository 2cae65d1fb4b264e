"""Records the sparsity losses of a model that was not written to return them."""

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from sparse_attn._call import AttentionResult, Operands, Options
from sparse_attn._distributed import mean_over_ranks
from sparse_attn._gates import Gated, Site, gated_layers, run
from sparse_attn.graphs.counting import PathCount, unhooked
from sparse_attn.ops import checks


class PathRecord:
    """What `record_paths` yields. The losses are scalars: means over the batch and the model's calls."""

    def __init__(self) -> None:
        self._sums: Tensor | None = None  # The three losses and the number of calls, in float64.
        self._matrix: Tensor | None = None
        self._dtype = torch.float32

    @property
    def path_loss(self) -> Tensor:
        """The sum of the path matrix. In deep, open models it overflows: use `log_path_loss` there."""
        loss = self._mean(0)
        if loss.is_cpu and not torch.compiler.is_compiling() and loss.isinf():
            warnings.warn("path_loss overflows. Use log_path_loss", RuntimeWarning, stacklevel=2)
        return loss

    @property
    def log_path_loss(self) -> Tensor:
        """The mean of the logarithm of each sequence's path count."""
        return self._mean(1)

    @property
    def logit_loss(self) -> Tensor:
        """The logit penalty, as a mean over the layers too."""
        return self._mean(2)

    @property
    def path_matrix(self) -> Tensor | None:
        """[B, N_out, N_in] of the last call, if it was asked for: the paths from token j to token i."""
        self._mean(0)
        return self._matrix

    def _mean(self, index: int) -> Tensor:
        if self._sums is None:
            raise RuntimeError("Nothing was recorded. Call the model within the record_paths block")
        return (self._sums[index] / self._sums[3]).to(self._dtype)


class _Recorder:
    def __init__(self, matrix: bool, parallel: DistributedDataParallel | None) -> None:
        self.record, self.matrix, self.parallel = PathRecord(), matrix, parallel
        self.count: PathCount | None = None

    def call(self, forward: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        if self.count is not None or _is_recomputing():
            return forward(*args, **kwargs)
        self.count = count = PathCount(self.matrix)
        try:
            output = forward(*args, **kwargs)
        finally:
            self.count = None
        with unhooked():
            *losses, self.record._matrix = count.finish()
            sums = torch.stack([*losses, torch.ones_like(losses[0])])
            if self.parallel is not None and torch.is_grad_enabled():
                sums = mean_over_ranks(sums, self.parallel.process_group)
        self.record._dtype = count.exponent.dtype
        self.record._sums = sums if self.record._sums is None else self.record._sums + sums
        return output

    def attend(self, x: Operands, options: Options, backend: str, site: Site) -> AttentionResult:
        if self.count is None:
            if _is_recomputing():
                return run(x, options, backend)
            raise RuntimeError(
                "A recorded layer ran outside a call of the model. Pass record_paths the module that you call"
            )
        if _is_in_a_function():
            raise RuntimeError(
                "record_paths cannot follow reentrant checkpointing, which hides the layer from autograd. "
                "Use use_reentrant=False"
            )
        return self.count.attend(x, options, backend, site)


@contextmanager
def record_paths(model: nn.Module, matrix: bool = False) -> Iterator[PathRecord]:
    """Counts the paths through every call of `model` within the block, and collects the logit penalty.

    The model must be a residual stack of sparse layers, or an encoder and its decoder, whose source tokens
    come first among the columns. docs/converting.md says what else it takes and refuses.

    Args:
        model: The module that you call. With DistributedDataParallel, the losses of a call with gradients
            are means over all ranks.
        matrix: Also keeps the path matrix, which takes memory quadratic in the length.

    Yields:
        A record with `path_loss`, `log_path_loss`, `logit_loss` and `path_matrix`. It outlasts the block.
    """
    layers = gated_layers(model)
    checks.check_flags(matrix=matrix)
    for name, module in model.named_modules():
        if isinstance(module, nn.MultiheadAttention) and not isinstance(module, Gated):
            raise ValueError(f"record_paths cannot count the dense attention {name}. Convert the whole model")
        if isinstance(module, nn.DataParallel):
            raise TypeError("record_paths does not support nn.DataParallel. Use DistributedDataParallel")
    if any(layer._recorder is not None for layer in layers):
        raise RuntimeError("These layers are being recorded already. record_paths blocks do not nest")
    wrappers = [module for module in model.modules() if isinstance(module, DistributedDataParallel)]
    recorder = _Recorder(matrix, wrappers[0] if wrappers else None)
    forward, own = model.forward, vars(model).get("forward")

    # Not a hook: torch.compile would not notice one coming and going.
    @functools.wraps(forward)
    def recorded(*args: Any, **kwargs: Any) -> Any:
        return recorder.call(forward, args, kwargs)

    vars(model)["forward"] = recorded
    for layer in layers:
        vars(layer)["_recorder"] = recorder
    try:
        yield recorder.record
    finally:
        for layer in layers:
            del vars(layer)["_recorder"]
        del vars(model)["forward"]
        if own is not None:
            vars(model)["forward"] = own


def _is_recomputing() -> bool:
    """Checkpointing runs forward again during backward."""
    return not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1


def _is_in_a_function() -> bool:
    """The forward of an autograd.Function turns off forward-mode gradients, which no_grad does not."""
    if torch.compiler.is_compiling():
        return False
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
