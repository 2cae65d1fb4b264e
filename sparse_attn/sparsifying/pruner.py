"""What `sparsify` and the Trainer's callback share: the teacher, the margins, the loss and the best model."""

import math
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from sparse_attn._constraint import LossConstraint
from sparse_attn._gates import Gated, gated_layers
from sparse_attn.graphs.watching import evaluating, layer_name, watch
from sparse_attn.ops import checks
from sparse_attn.sparsifying.batches import size_of
from sparse_attn.sparsifying.calibration import Curves
from sparse_attn.sparsifying.divergence import Batch, Divergence, Readout
from sparse_attn.sparsifying.passes import Counted, Dense

_SHARPNESS = 4.0  # Of the gate's logit over the softmax's score. The surrogate gradient reaches 1/4 or so.
_MARGIN_RATE = 0.02  # Of the margins' logarithms.
_MOST_CALIBRATED, _MOST_HELD_BYTES = 16, 2**29
SEARCHES, _MOST_SEARCHES, _CLOSE = 4, 10, 0.94  # A search ends within this share of the tolerance.
_WARM_UP_STEPS, _STEPS_PER_HELD_OUT_BATCH = 10, 12
_OPEN, _MOST_DAMPING = 1e4, 3.0


class Score(NamedTuple):
    density: float
    divergence: float


class Pruner:
    """The weights that the model has now are the dense model's. `weights` are those that will change."""

    def __init__(
        self, model: nn.Module, weights: Mapping[str, Tensor], tolerance: float, divergence: Divergence | None
    ) -> None:
        gated_layers(model)
        self.tolerance = checks.check_number("tolerance", tolerance, 1e-12, 1e12)
        if divergence is not None and not callable(divergence):
            raise TypeError("divergence must be a function of the output, the dense output and the batch")
        self.model, self.weights, self.readout = model, dict(weights), Readout(model)
        self.divergence = divergence or self.readout.divergence
        self.layers = {layer_name(name): m for name, m in model.named_modules() if isinstance(m, Gated)}
        self.dense = self._copy_weights()
        self.held_out: list[tuple[Batch, Any]] = []  # With the dense model's outputs.
        self.log_margins: dict[str, Tensor] = {}
        self.best: dict[str, Any] = {"weights": self.dense, "log_margins": {}, "score": (1.0, 0.0)}
        # The divergence falls about as the square of the density rises, which gives the multiplier's start.
        limits = (0.005 / tolerance, 50 / tolerance)
        self.constraint = LossConstraint(
            tolerance, rate=0.03, multiplier=0.5 / tolerance, limits=limits, synchronize=False, robust=False
        )

    def hold_out(self, batches: Iterable[Batch], seconds: float = math.inf) -> None:
        """Takes as many as fit in the time and in memory."""
        end, self.held_out = time.monotonic() + seconds, []
        for batch in batches:
            arguments = self._arguments(batch)
            self.held_out.append((batch, dense := self._teach(arguments)))
            itself = self.divergence(dense, dense, arguments)
            if not isinstance(itself, Tensor) or itself.ndim or not itself.isfinite():
                raise ValueError(
                    f"The dense output's divergence from itself must be a finite scalar: {itself}"
                )
            if time.monotonic() > end or size_of(self.held_out) > _MOST_HELD_BYTES:
                break

    def calibrate(self, batches: Iterable[Batch], seconds: float = math.inf) -> None:
        """Makes the gates relative, with the narrowest margins that hold without training."""
        end, curves, generator = time.monotonic() + seconds, Curves(), torch.Generator().manual_seed(0)
        for batch in batches:
            arguments, dense = self._arguments(batch), Dense(curves.observe)
            with evaluating(self.model), watch(self.model, dense), torch.enable_grad():
                probe = self.readout.probe(self.model(**arguments), arguments, generator)
            if not probe.requires_grad:
                raise ValueError("The model's output has no gradient by its attention. Does it use no_grad?")
            torch.autograd.grad(probe, dense.outputs, allow_unused=True)
            curves.batches += 1
            if curves.batches == _MOST_CALIBRATED or time.monotonic() > end:
                break
        self._adopt({name: _SHARPNESS * scale for name, scale in curves.scales.items()}, curves.margins(0))

        def narrow(by: float) -> None:
            self._set({name: m.log() for name, m in curves.margins(self.tolerance * math.exp(by)).items()})

        self._search(narrow, slope=1.0)
        self._set(self.best["log_margins"] or self.log_margins)

    def loss(self, batch: Batch) -> tuple[Tensor, Score]:
        """The logarithm of the density, under the constraint on the divergence."""
        arguments = self._arguments(batch)
        dense = self._teach(arguments)
        counted = Counted({name: _SHARPNESS * margin.exp() for name, margin in self.log_margins.items()})
        with evaluating(self.model), watch(self.model, counted), torch.enable_grad():
            divergence = self.divergence(self.model(**arguments), dense, arguments)
            density = counted.edges.clamp(min=1) / counted.pairs.clamp(min=1)
            # Dividing by the multiplier keeps the gradient's size steady, and by the tolerance near 1.
            unit = self.constraint.to(density.device).multiplier * self.tolerance
            # The multiplier only sums the violations. Alone, it swings about its level for hundreds of steps.
            damping = (1 + self.constraint.violation).clamp(1 / _MOST_DAMPING, _MOST_DAMPING) ** 2
            loss = self.constraint(density.log() / damping, divergence) / unit
            return loss, Score(density.item(), divergence.item())

    def step(self, done: int, share: float) -> None:
        """Moves the margins by their gradients, after `done` steps and that share of the run."""
        if all(m.grad is None or m.grad.isfinite().all() for m in self.log_margins.values()):
            self.optimizer.param_groups[0]["lr"] = pace(done, share) * _MARGIN_RATE
            self.optimizer.step()
        self.optimizer.zero_grad()
        self._set(self.log_margins)

    def is_due(self, done: int) -> bool:
        """Whether to evaluate, which then takes a few hundredths of the time."""
        return done % (_STEPS_PER_HELD_OUT_BATCH * len(self.held_out)) == 0

    @torch.no_grad()
    def evaluate(self) -> Score:
        """On the held-out batches. It keeps the model if that is the sparsest yet to hold."""
        counted = Counted()
        with evaluating(self.model), watch(self.model, counted):
            calls = ((self._arguments(batch), dense) for batch, dense in self.held_out)
            found = [float(self.divergence(self.model(**x), dense, x)) for x, dense in calls]
        score = Score(float(counted.edges / counted.pairs.clamp(min=1)), sum(found) / len(found))
        if score.divergence <= self.tolerance and score.density < self.best["score"][0]:
            self.best = {
                "weights": self._copy_weights(),
                "log_margins": self._margins(),
                "score": tuple(score),
            }
        return score

    def finish(self, trained: bool) -> Score:
        """Scales the margins to meet the tolerance, and leaves the model as the sparsest that held it."""
        start = self._margins()
        held = not trained or self._search(
            lambda by: self._set({n: m - by for n, m in start.items()}), slope=4.0
        )
        score = self.restore_best()
        if score.density == 1:
            message = (
                f"No edge could be removed within the tolerance of {self.tolerance:g}. The model stays dense"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        elif not held:
            message = (
                f"Training could not hold the tolerance of {self.tolerance:g}, so the model is the "
                f"sparsest one that did, with {score.density:.1%} of its edges. Lower the learning rate"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        return score

    def restore_best(self) -> Score:
        self._load_weights(self.best["weights"])
        self.model.eval()
        self._set(self.best["log_margins"] or dict.fromkeys(self.log_margins, torch.tensor(math.log(_OPEN))))
        return Score(*self.best["score"])

    def state_dict(self) -> dict[str, Any]:
        return {
            "gate_scales": {name: self.layers[name].gate_scale for name in self.log_margins},
            "log_margins": self._margins(),
            "weights": self._copy_weights(),
            "dense": self.dense,
            "best": self.best,
            "optimizer": self.optimizer.state_dict(),
            "constraint": self.constraint.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._adopt(state["gate_scales"], state["log_margins"])
        self._set(state["log_margins"])
        self._load_weights(state["weights"])
        self.dense, self.best = state["dense"], state["best"]
        self.optimizer.load_state_dict(state["optimizer"])
        self.constraint.load_state_dict(state["constraint"])

    def _search(self, narrow: Callable[[float], None], slope: float) -> bool:
        """Returns whether any narrowing held. `slope` guesses how fast the divergence's logarithm rises."""
        holds, fails, at, last = -math.inf, math.inf, 0.0, None
        for attempt in range(1, _MOST_SEARCHES + 1):
            narrow(at)
            ratio = self.evaluate().divergence / self.tolerance
            holds, fails = (at, fails) if ratio <= 1 else (holds, at)
            if _CLOSE <= ratio <= 1 or (attempt >= SEARCHES and holds > -math.inf):
                break
            excess = 5.0 if math.isnan(ratio) else math.log(min(max(ratio / _CLOSE**0.5, 1e-2), 1e2))
            if last is not None:
                slope = min(max((excess - last[1]) / (at - last[0]), slope / 3), slope * 3)
            last, at = (at, excess), at - excess / slope
            at = at if holds < at < fails else (holds + fails) / 2
        return holds > -math.inf

    def _adopt(self, gate_scales: Mapping[str, float], like: Mapping[str, Tensor]) -> None:
        """A layer that no batch reached stays as it was."""
        for name, scale in gate_scales.items():
            layer = self.layers[name]
            layer.gate_scale, layer.relative = scale, True
            layer.gates = None if layer.gates == "open" else layer.gates
            # A buffer of its own: layers may have shared a learnt bias.
            bias = layer.gate_bias.detach().new_full(like[name].shape, _OPEN)
            layer._configure(bias, gate_bias=bias, backend=layer.backend, **layer.settings._asdict())
            self.log_margins[name] = torch.zeros_like(bias, dtype=torch.float32, requires_grad=True)
        self.optimizer = torch.optim.Adam(self.log_margins.values(), betas=(0.9, 0.99))

    @torch.no_grad()
    def _set(self, log_margins: Mapping[str, Tensor]) -> None:
        for name, value in log_margins.items():
            margin = self.log_margins[name].copy_(value).clamp_(-math.log(_OPEN), math.log(_OPEN))
            self.layers[name].gate_bias.copy_(_SHARPNESS * margin.exp())

    def _margins(self) -> dict[str, Tensor]:
        return {name: margin.detach().clone() for name, margin in self.log_margins.items()}

    def _copy_weights(self) -> dict[str, Tensor]:
        return {name: weight.detach().clone() for name, weight in self.weights.items()}

    @torch.no_grad()
    def _load_weights(self, saved: Mapping[str, Tensor]) -> None:
        for name, weight in self.weights.items():
            weight.copy_(saved[name])

    @torch.no_grad()
    def _teach(self, arguments: Batch) -> Any:
        self.dense = {name: saved.to(self.weights[name]) for name, saved in self.dense.items()}
        with evaluating(self.model), watch(self.model, Dense()):
            return torch.func.functional_call(self.model, self.dense, (), dict(arguments))

    def _arguments(self, batch: Batch) -> Batch:
        """On the model's device. Of Hugging Face's models, only an encoder-decoder needs its labels."""
        device = next(self.model.parameters(), torch.empty(0)).device
        arguments = tree_map_only(Tensor, lambda tensor: tensor.to(device), dict(batch))
        if not getattr(getattr(self.model, "config", None), "is_encoder_decoder", True):
            arguments.pop("labels", None)
        return arguments


def pace(done: int, share: float) -> float:
    """The share of the full learning rate."""
    return min((done + 1) / _WARM_UP_STEPS, 1 - share)


def trainable(model: nn.Module) -> dict[str, Tensor]:
    """The weights that need a gradient, without the gates' biases."""
    biases = {id(layer.gate_bias) for layer in gated_layers(model)}
    return {name: w for name, w in model.named_parameters() if w.requires_grad and id(w) not in biases}
