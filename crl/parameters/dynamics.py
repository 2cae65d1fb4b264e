"""One step of the one-step model, in the user's units, as a module with gradients."""

import copy

import numpy as np
import torch
from scipy.linalg import block_diag
from torch import Tensor, nn

from crl.parameters import likelihood
from crl.parameters.decoders import AdditiveSpartan, Decoder
from crl.parameters.frozen import MOST_SOURCES, FrozenSpartan
from crl.parameters.scaling import Scaling, as_differences
from sparse_attn.ops import recurrence


class Dynamics(nn.Module):
    """Maps `(history, params, inputs)` to the next frame. `ParameterVAE.dynamics` makes one.

    `history` is ``[batch, lag, ...]`` with the oldest frame first, and `params` is ``[batch, n_params]``.
    `inputs` is ``[batch, lag, input]``, for the same frames, so its last row drives this step. The result has
    the dtype of `history`, and gradients with respect to all three. An edge that opens or closes makes a
    small jump, which has no gradient.

    It scales in float64, since a variable may sit on an offset that float32 cannot resolve. Call `float()`
    for a device without float64. Its weights are frozen, and `train()` does not make it draw its gates.
    """

    reading: Tensor  # With `offsets`, the map that `_fold` gives.
    offsets: Tensor
    unit: Tensor  # [token, feature]
    centre: Tensor  # [variable], of the fitted data.
    spread: Tensor
    remix: Tensor  # With `shift`, the affine map from the parameters to what the decoder reads.
    shift: Tensor

    def __init__(self, decoder: Decoder, remix: Tensor, scaling: Scaling, frame: tuple[int, ...]) -> None:
        super().__init__()
        self.sizes, self.frame = decoder.sizes, frame
        small = type(decoder) is AdditiveSpartan and self.sizes.tokens + self.sizes.inputs <= MOST_SOURCES
        self.decoder = (
            FrozenSpartan(decoder) if small and isinstance(decoder, AdditiveSpartan) else _Whole(decoder)
        )
        for name, array in zip(("reading", "offsets"), _fold(scaling), strict=True):
            self.register_buffer(name, torch.tensor(array).contiguous())
        self.register_buffer("unit", torch.tensor(scaling.unit))
        self.register_buffer("centre", torch.tensor(scaling.states.center[..., 0]).flatten())
        self.register_buffer("spread", torch.tensor(scaling.states.spread[..., 0]).flatten())
        # A product's rounding depends on the layout, which a saved model does not keep.
        self.register_buffer("remix", remix[1:].detach().clone(memory_format=torch.contiguous_format))
        self.register_buffer("shift", remix[0].detach().clone(memory_format=torch.contiguous_format))
        self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> "Dynamics":
        return super().train(False)

    def forward(self, history: Tensor, params: Tensor, inputs: Tensor | None = None) -> Tensor:
        """Returns the next frame, ``[batch, ...]``."""
        sizes, batch = self.sizes, history.shape[0]
        shapes = (batch, sizes.lag, *self.frame), (batch, sizes.params), (batch, sizes.lag, sizes.inputs)
        inputs = history.new_empty(batch, sizes.lag, 0) if inputs is None else inputs
        if (history.shape, params.shape, inputs.shape) != shapes:
            raise ValueError(
                f"history, params and inputs must have the shapes {[list(shape) for shape in shapes]}, but "
                f"have {[list(part.shape) for part in (history, params, inputs)]}."
            )
        kind, rows = self.unit.dtype, history.flatten(2) if history.ndim > 3 else history
        frame = self.unroll(_cast(rows, kind), self.prepare(params), _cast(inputs, kind))
        return _cast(frame.view(batch, *self.frame), history.dtype if history.is_floating_point() else kind)

    def prepare(self, params: Tensor) -> Tensor:
        """The parameters as `step` takes them."""
        remix = self.remix
        return torch.addmm(self.shift, _cast(params, remix.dtype), remix)

    def step(self, history: Tensor, prepared: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From [batch, lag, variable] to the next frame [batch, variable], unchecked.

        Also returns the log-scale of its noise, and the standardised sources [batch, source, row].
        """
        sizes, unit = self.sizes, self.unit
        read = torch.addmm(self.offsets, torch.cat([history, inputs], 2).flatten(1), self.reading)
        sources = read[:, sizes.outputs :].to(prepared.dtype).view(len(read), sizes.tokens + sizes.inputs, -1)
        cell = self._cell()
        mean, log_scale = (
            self.decoder(sources, prepared) if cell is None else recurrence.predict(cell, sources, prepared)
        )
        return torch.addcmul(read[:, : sizes.outputs], unit.view(-1), mean.flatten(1)), log_scale, sources

    def unroll(self, history: Tensor, prepared: Tensor, inputs: Tensor) -> Tensor:
        """As `step`, for as long as `inputs` [batch, lag + step - 1, input] lasts.

        Returns [batch, step, variable].
        """
        if (cell := self._cell()) is not None and recurrence.can_unroll(cell, history, prepared, inputs):
            return recurrence.unroll(cell, history, prepared, inputs, self._unroll_plainly)
        return self._unroll_plainly(history, prepared, inputs)

    def _unroll_plainly(self, history: Tensor, prepared: Tensor, inputs: Tensor) -> Tensor:
        frames = []
        for t in range(inputs.shape[1] - self.sizes.lag + 1):
            frames.append(self.step(history, prepared, inputs[:, t : t + self.sizes.lag])[0][:, None])
            history = torch.cat([history[:, 1:], frames[-1]], 1)
        return torch.cat(frames, 1)

    def _cell(self) -> recurrence.Cell | None:
        decoder = self.decoder
        return (
            decoder.cell(self.reading, self.offsets, self.unit)
            if isinstance(decoder, FrozenSpartan)
            else None
        )

    def noise(self, log_scale: Tensor) -> Tensor:
        """[batch, variable], in the user's units."""
        return (self.unit * likelihood.variance(log_scale).sqrt()).flatten(1)


class _Whole(nn.Module):
    """Any decoder, with the arguments of `recurrence.predict`."""

    def __init__(self, decoder: Decoder) -> None:
        super().__init__()
        self.decoder = copy.deepcopy(decoder)
        for name, buffer in self.decoder.named_buffers():
            if name.endswith(".gate_bias"):
                buffer.copy_(decoder.gate_bias)
        self.decoder.settled = True

    def forward(self, sources: Tensor, params: Tensor) -> tuple[Tensor, Tensor]:
        sizes = self.decoder.sizes
        states, inputs = sources[:, : sizes.tokens, :-1], sources[:, sizes.tokens :, : sizes.lag]
        prediction = self.decoder(states.contiguous(), inputs.contiguous(), params)
        return prediction.mean, prediction.log_scale


def _cast(x: Tensor, kind: torch.dtype) -> Tensor:
    """`Tensor.to` takes microseconds to tell which of its forms is meant, even where it does nothing."""
    return x if x.dtype == kind else x.type(kind)


def _fold(scaling: Scaling) -> tuple[np.ndarray, np.ndarray]:
    """One affine map from [frame, variable and input] to the next frame by inertia, and the sources' rows."""
    (tokens, features), lag, inputs = scaling.unit.shape, scaling.lag, len(scaling.inputs.center)
    differences, own = as_differences(np.eye(lag)), features * lag
    blocks, offsets = [], []
    for standard in (scaling.states, scaling.inputs):
        for center, spread in zip(standard.center, standard.spread, strict=True):
            block = np.kron(np.eye(center.size // lag), differences) / spread.ravel()
            blocks.append(np.pad(block, ((0, 0), (0, own + 1 - center.size))))
            offsets.append(np.concatenate([-(center / spread).ravel(), np.zeros(own - center.size), [1]]))
    rows, row_offsets = block_diag(*blocks), np.concatenate(offsets)  # From [variable, frame].
    inertia = np.pad(block_diag(*scaling.inertia), ((0, inputs * (own + 1)), (0, 0)))
    last = np.kron(np.eye(tokens * features + inputs, tokens * features), np.eye(lag)[:, -1:])
    matrix = np.hstack([last + rows @ inertia, rows]).reshape(-1, lag, tokens * features + rows.shape[1])
    return matrix.swapaxes(0, 1).reshape(len(rows), -1), np.concatenate([row_offsets @ inertia, row_offsets])
