"""What a fused back end tells the operator about itself."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from sparse_attn._call import AttentionResult, Operands, Options
from sparse_attn.backends.results import ForwardResult, Gradients, Saved, Upstream

# Runs the named passes under autograd. The flag says whether forward keeps its edges for backward.
Run = Callable[[str, Operands, Options, bool], AttentionResult]


class Passes(Protocol):
    def forward(self, x: Operands, options: Options) -> ForwardResult: ...
    def backward(self, x: Operands, options: Options, saved: Saved, upstream: Upstream) -> Gradients: ...


class Backend(NamedTuple):
    name: str
    device_type: str
    passes: dict[str, Passes]  # By names that are unique among all back ends.
    problem: Callable[[], str | None]  # Why it is unavailable, if it is.
    refusal: Callable[[Operands, Options], str | None]  # Why it cannot serve a call, if it cannot.
    attend: Callable[[Operands, Options, Run], AttentionResult]  # Fits a call to its passes, and runs them.
    leads: Callable[[Operands], bool] = lambda _: False  # Whether "auto" tries it before the others.
    trusted: Callable[[Operands, Options], bool] = lambda *_: True  # Whether "auto" may rely on it.
    takes_relative: Callable[[Operands, Options], bool] = lambda *_: False  # Without `ops.relative.fold`.
