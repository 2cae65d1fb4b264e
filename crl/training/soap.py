"""SOAP (Vyas et al., 2024): Adam in the eigenbases of each weight matrix's gradient covariances.

These models are small and must fit to a fraction of a percent, which is where it pays most over Adam. So that
a step takes few operations, all gradients lie in one buffer, and matrices of one shape form one batch.
All state is updated in place, so that a CUDA graph can hold on to it.
"""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

_MOMENTUM, _VARIANCE_DECAY, _COVARIANCE_DECAY = 0.9, 0.99, 0.97
_STEPS_PER_BASIS = 20
_LARGEST_SIDE = 512  # Beyond it the eigenbasis costs more than it gains.


class Soap:
    """Leading axes of a weight count separate matrices. Vectors and large matrices get plain Adam."""

    _steps: int
    _trained: list[Any]
    _parts: list[Tensor]  # The buffer, in the shapes of the trained parameters.
    _buffer: Tensor
    _step_size: Tensor  # Alike for all entries: a GPU fuses lists only if their shapes match.
    _step_sizes: list[Tensor]
    _mean: Tensor
    _variance: Tensor
    _batches: list["_Batch"]

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self.parameters = sorted((p for p in parameters if p.numel()), key=_matrix_shape)
        self._arrange([])

    def collect(self) -> Tensor:
        """Moves the parameters' gradients into one vector, which the caller may change before `step`."""
        active = [n for n, parameter in enumerate(self.parameters) if parameter.grad is not None]
        if active != self._active:
            self._arrange(active)
        if active:
            torch._foreach_copy_(self._parts, [parameter.grad for parameter in self._trained])
        for parameter in self._trained:
            parameter.grad = None
        return self._buffer

    @property
    def renewal_is_next(self) -> bool:
        """Whether the next step renews the eigenbases, which waits for the device and needs finite values."""
        step = self._steps + 1
        return step in (1, 3, 10) or step % _STEPS_PER_BASIS == 0

    @torch.no_grad()
    def step(self, rate: float, run: Callable[..., None] = operator.call) -> None:
        """Moves against the collected gradient. `run` calls the parts that only compute."""
        renews, step = self.renewal_is_next, self._steps + 1
        self._steps = step
        if self._batches and (step < _STEPS_PER_BASIS or step % 2 == 0):
            run(self._update_covariances, 1.0 if step == 1 else 1 - _COVARIANCE_DECAY)
        if renews:
            for batch in self._batches:
                batch.renew_bases()
        if self._trained:
            self._step_size.fill_(-rate * math.sqrt(1 - _VARIANCE_DECAY**step) / (1 - _MOMENTUM**step))
            run(self._move)

    def _update_covariances(self, share: float) -> None:
        for batch in self._batches:
            batch.update_covariances(share)

    def _move(self) -> None:
        """Turns the buffer from the gradient into the direction, and moves along it."""
        for batch in self._batches:
            batch.rotate()
        self._mean.lerp_(self._buffer, 1 - _MOMENTUM)
        self._variance.lerp_(self._buffer.square_(), 1 - _VARIANCE_DECAY)
        torch.div(self._mean, torch.sqrt(self._variance, out=self._buffer).add_(1e-12), out=self._buffer)
        for batch in self._batches:
            batch.rotate_back()
        torch._foreach_addcmul_(self._trained, self._parts, self._step_sizes)

    def state_dict(self) -> dict[str, Any]:
        batches = [[batch.covariances, batch.bases] for batch in self._batches]
        return {"active": self._active, "steps": self._steps, "moments": self._moments, "batches": batches}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._arrange(state["active"])
        self._steps = state["steps"]
        self._moments.copy_(state["moments"])
        for batch, parts in zip(self._batches, state["batches"], strict=True):
            batch.covariances, batch.bases = ([x.to(self._buffer) for x in part] for part in parts)

    def _arrange(self, active: list[int]) -> None:
        self._active, self._steps, self._trained = active, 0, [self.parameters[n] for n in active]
        sizes = [parameter.numel() for parameter in self._trained]
        self._buffer = self.parameters[0].new_zeros(sum(sizes))
        self._moments = self._buffer.new_zeros(2, sum(sizes))
        self._mean, self._variance = self._moments
        self._step_size = torch.zeros_like(self._buffer)
        self._parts, self._step_sizes = (
            [part.view_as(p) for part, p in zip(x.split(sizes), self._trained, strict=True)]
            for x in (self._buffer, self._step_size)
        )
        totals: dict[tuple[int, ...], int] = {}
        for parameter in self._trained:
            totals[_matrix_shape(parameter)] = totals.get(_matrix_shape(parameter), 0) + parameter.numel()
        parts = (x.split(list(totals.values())) for x in (self._buffer, self._mean, self._variance))
        self._batches = [
            _Batch(*(x.view(-1, *shape) for x in three))
            for shape, *three in zip(totals, *parts, strict=True)
            if shape
        ]


class _Batch:
    """Views of the matrices of one shape. Their moments are kept in the eigenbases."""

    def __init__(self, values: Tensor, mean: Tensor, variance: Tensor) -> None:
        self.values, self.mean, self.variance, self.between = values, mean, variance, torch.empty_like(values)
        self.covariances = [values.new_zeros(len(values), side, side) for side in values.shape[1:]]
        self.bases = [torch.zeros_like(covariance) for covariance in self.covariances]

    def update_covariances(self, share: float) -> None:
        for covariance, x in zip(self.covariances, (self.values, self.values.mT), strict=True):
            covariance.baddbmm_(x, x.mT, beta=1 - share, alpha=share)

    def rotate(self) -> None:
        rows, columns = self.bases
        torch.bmm(torch.bmm(rows.mT, self.values, out=self.between), columns, out=self.values)

    def rotate_back(self) -> None:
        rows, columns = self.bases
        torch.bmm(torch.bmm(rows, self.values, out=self.between), columns.mT, out=self.values)

    def renew_bases(self) -> None:
        """The variances are carried over as those of independent coordinates."""
        # On the CPU, since a GPU takes milliseconds for each of these small matrices, one after the other.
        rows, columns = (_eigenbasis(covariance.cpu()).to(covariance) for covariance in self.covariances)
        left, right = rows.mT @ self.bases[0], self.bases[1].mT @ columns
        self.mean.copy_(left @ self.mean @ right)
        self.variance.copy_(left.square() @ self.variance @ right.square())
        torch._foreach_copy_(self.bases, [rows, columns])


def _matrix_shape(parameter: Tensor) -> tuple[int, ...]:
    shape = tuple(parameter.shape[-2:])
    return shape if len(shape) == 2 and max(shape) <= _LARGEST_SIDE else ()


def _eigenbasis(covariance: Tensor) -> Tensor:
    trace = covariance.diagonal(dim1=-2, dim2=-1).sum(-1)[..., None, None]
    matrix = covariance / (trace + 1e-30) + 1e-7 * torch.eye(covariance.shape[-1], device=covariance.device)
    try:
        return torch.linalg.eigh(matrix).eigenvectors.contiguous()
    except torch.linalg.LinAlgError:  # In float32 LAPACK can fail on many equal eigenvalues.
        return torch.linalg.eigh(matrix.double()).eigenvectors.to(matrix).contiguous()
