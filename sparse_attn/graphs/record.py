"""Records the sparsity losses and the graph of a model that was not written to return them."""

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from sparse_attn._call import AttentionResult, Operands, Options, accumulation_dtype
from sparse_attn._distributed import mean_over_ranks
from sparse_attn._gates import Gated, Site
from sparse_attn.graphs.counting import Losses, PathCount
from sparse_attn.graphs.edges import Edges, pack
from sparse_attn.graphs.layers import Layer, describe
from sparse_attn.graphs.lineage import Lineage, can_follow
from sparse_attn.graphs.watching import Place, Run, Watcher, is_in_a_function, is_watched, unhooked, watch
from sparse_attn.graphs.wiring import Wiring, WiringError
from sparse_attn.ops import checks


class PathRecord:
    """What `record_paths` yields. The losses are scalars: means over the batch and the model's calls."""

    def __init__(self) -> None:
        self._sums: Losses | None = None
        self._calls: Tensor | None = None  # A number would be compiled into the code.
        self._matrix: Tensor | None = None
        self._edges: tuple[list[Layer], list[Tensor]] | None = None
        self._uncountable: str | None = None
        self._dtype = torch.float32

    @property
    def path_loss(self) -> Tensor:
        """The sum of the path matrix, without the rows of padding.

        Beyond 2^30 paths its gradient is that of 2^30 times their logarithm, so that an optimiser's state
        cannot overflow.
        """
        loss = self._mean(self._counted().paths[0])
        if loss.is_cpu and not torch.compiler.is_compiling() and loss.isinf():
            warnings.warn("path_loss overflows. Use log_path_loss", RuntimeWarning, stacklevel=2)
        return loss

    @property
    def log_path_loss(self) -> Tensor:
        """The mean of the logarithm of each sequence's path count. It is finite at any depth."""
        return self._mean(self._counted().paths[1])

    @property
    def logit_loss(self) -> Tensor:
        """The logit penalty, as a mean over the layers too."""
        return self._mean(self._counted().penalty)

    @property
    def path_matrix(self) -> Tensor | None:
        """[B, N_out, N_in] of the last call, if it was asked for: the paths from token j to token i."""
        self._counted()
        return self._matrix

    @property
    def edges(self) -> Edges | None:
        """The edges of the last call, by layer and head, if they were asked for."""
        if self._edges is None:
            self._counted()
            return None
        return Edges(*self._edges)

    def _counted(self) -> Losses:
        if self._uncountable is not None:
            raise RuntimeError(self._uncountable)
        if self._sums is None:
            raise RuntimeError(
                "Nothing was recorded. Call the model within the record_paths block, in the same thread"
            )
        return self._sums

    def _mean(self, total: Tensor) -> Tensor:
        assert self._calls is not None
        return (total / self._calls).to(self._dtype)

    def _add(self, losses: Losses) -> None:
        calls = torch.ones_like(losses.penalty)
        if self._sums is not None and self._calls is not None:
            losses = Losses(self._sums.paths + losses.paths, self._sums.penalty + losses.penalty)
            calls = self._calls + calls
        self._sums, self._calls = losses, calls


class _Recorder(Watcher):
    what, depth = "record_paths", 1

    def __init__(self, model: nn.Module, matrix: bool, edges: bool) -> None:
        self.record, self.matrix, self.keeps_edges = PathRecord(), matrix, edges
        self.model, self.parallel = model, None
        self.count: PathCount | None = None
        self.lineage: Lineage | None = None
        self.layers: list[Layer] = []
        self.packed: list[Tensor] = []
        for name, module in model.named_modules():
            if isinstance(module, nn.DataParallel):
                raise TypeError("record_paths does not support nn.DataParallel. Use DistributedDataParallel")
            if isinstance(module, DistributedDataParallel):
                self.parallel = self.parallel or module
            if isinstance(module, nn.MultiheadAttention) and not isinstance(module, Gated):
                message = f"record_paths cannot count the dense attention {name}. Convert the whole model"
                if not edges:
                    raise ValueError(message)
                self.record._uncountable = message

    def call(self, forward: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        self.lineage = Lineage((args, kwargs)) if can_follow(self.model) else None
        self.count, self.layers, self.packed = (
            PathCount(Wiring(self.matrix, self.lineage, self.keeps_edges)),
            [],
            [],
        )
        try:
            if self.lineage is None:
                output = forward(*args, **kwargs)
            else:
                with self.lineage:
                    output = forward(*args, **kwargs)
            self._finish()
        finally:
            self.count = self.lineage = None
        return output

    def wrap(self, inner: Run, place: Place, site: Site) -> Run:
        if is_in_a_function():
            raise RuntimeError(
                "record_paths cannot follow reentrant checkpointing, which hides the layer from autograd. "
                "Use use_reentrant=False"
            )
        # Only if needed: code that is compiled layer by layer would be compiled anew for each name.
        name = place.name if self.keeps_edges else ""
        return functools.partial(self._unfollowed, inner, name, place.takes_context, site)

    def _unfollowed(self, *arguments: Any) -> AttentionResult:
        with nullcontext() if self.lineage is None else self.lineage.paused():
            return self._attend(*arguments)

    def _attend(
        self,
        run: Run,
        name: str,
        takes_context: bool,
        site: Site,
        x: Operands,
        options: Options,
        backend: str,
    ) -> AttentionResult:
        self.record._dtype = accumulation_dtype(x.q.dtype)
        if not self.keeps_edges:
            assert self.count is not None
            return self.count.attend(run, x, options, backend, site, takes_context)
        result, asked = None, options._replace(return_edges=True)
        if self.count is not None:
            try:
                result = self.count.attend(run, x, asked, backend, site, takes_context)
            except WiringError as error:
                self.count, self.record._uncountable = None, str(error)
        if result is None:
            result = run(x, asked, backend)
        assert result.edges is not None
        self.layers.append(describe(name, x, options, site))
        self.packed.append(pack(result.edges))
        return result if options.return_edges else result._replace(edges=None)

    def _finish(self) -> None:
        if self.keeps_edges:
            self.record._edges = self.layers, self.packed
        if self.count is None:
            return
        with unhooked():
            try:
                losses, self.record._matrix = self.count.finish()
            except WiringError as error:
                if not self.keeps_edges:
                    raise
                self.record._uncountable = str(error)
                return
            if self.parallel is not None and torch.is_grad_enabled():
                losses = Losses(*(mean_over_ranks(loss, self.parallel.process_group) for loss in losses))
            self.record._add(losses)
        if self.keeps_edges:
            columns = self.count.wiring.columns()
            self.layers[:] = [
                Layer(*layer[:-1], own) for layer, own in zip(self.layers, columns, strict=True)
            ]


@contextmanager
def record_paths(model: nn.Module, matrix: bool = False, edges: bool = False) -> Iterator[PathRecord]:
    """Counts the paths through this thread's calls of `model` in the block, and collects the logit penalty.

    The model must be a residual stack of sparse layers, or an encoder and its decoder, whose source tokens
    come first among the columns. docs/circuits.md says what else it takes and refuses.

    Args:
        model: The module that you call. With DistributedDataParallel, the losses of a call with gradients
            are means over all ranks.
        matrix: Also keeps the path matrix, which takes memory quadratic in the length.
        edges: Also keeps each layer's edges, at one bit a pair and head. That works for any model: where
            the paths cannot be counted, only reading them raises the error.

    Yields:
        A record with `path_loss`, `log_path_loss`, `logit_loss`, `path_matrix` and `edges`. It outlasts the
        block.
    """
    checks.check_flags(matrix=matrix, edges=edges)
    if is_watched(model, _Recorder):
        raise RuntimeError("These layers are being recorded already. record_paths blocks do not nest")
    recorder = _Recorder(model, matrix, edges)
    with watch(model, recorder):
        yield recorder.record
