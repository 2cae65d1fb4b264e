"""Replays the parts of a training step as CUDA graphs.

A step is hundreds of tiny kernels, and launching them one by one takes far longer than running them.
"""

import sys
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Protocol

import torch

Work = Callable[[], None]

_WARM_UP_CALLS = 3


class Recorder(Protocol):
    def warm_up(self, work: Work, /) -> None:
        """Does the work, and so sets up the libraries and the state that it needs."""

    def capture(self, work: Work, /) -> Work:
        """Returns what does the work again on the same memory. It changes no tensor, even if it raises."""


class Graphs:
    """Calls a function a few times, captures it, and replays it from then on. Every call counts.

    A replay skips the function's Python. So the function must not read a tensor's value, and all that differs
    between its calls must be in its arguments, or in tensors that are updated in place.
    Without a recorder, and once a capture has failed, it just calls the function.
    """

    def __init__(self, recorder: Recorder | None = None) -> None:
        self._recorder = recorder
        self._calls: Counter[Hashable] = Counter()
        self._replays: dict[Hashable, Work] = {}

    def run(self, function: Callable[..., None], *arguments: Hashable) -> None:
        key = function, arguments
        if self._recorder is None:
            function(*arguments)
        elif key in self._replays:
            self._replays[key]()
        elif self._calls[key] < _WARM_UP_CALLS:
            self._calls[key] += 1
            self._recorder.warm_up(partial(function, *arguments))
        else:
            self._capture(self._recorder, key, partial(function, *arguments))
            self.run(function, *arguments)

    def clear(self) -> None:
        """Frees the graphs. Call it before any tensor that they use is replaced."""
        self._calls.clear()
        self._replays.clear()

    def _capture(self, recorder: Recorder, key: Hashable, work: Work) -> None:
        unrelated = sys.exception()
        try:
            self._replays[key] = recorder.capture(work)
        except RuntimeError as error:
            self._recorder = None
            self.clear()
            first: BaseException = error
            while first.__context__ and first.__context__ is not unrelated:
                first = first.__context__  # Ending a broken capture raises as well, and hides the cause.
            cause = str(first).partition("\n")[0]
            message = f"Training goes on without CUDA graphs, and so more slowly. Capture failed: {cause}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)


class CudaRecorder:
    """PyTorch's recipe: warm up on a side stream, and then capture on it."""

    def __init__(self, device: torch.device) -> None:
        self._index, self._stream = device.index, torch.cuda.Stream(device)

    def warm_up(self, work: Work) -> None:
        main = torch.cuda.current_stream(self._index)
        self._stream.wait_stream(main)
        try:
            with torch.cuda.stream(self._stream), _without_magma():
                work()
        finally:
            main.wait_stream(self._stream)

    def capture(self, work: Work) -> Work:
        graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
        generator = torch.cuda.default_generators[self._index]
        before = generator.clone_state()
        try:
            with (
                torch.cuda.stream(self._stream),  # `graph` leaves its stream current if the capture breaks.
                _without_magma(),
                torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"),
                _refusing_to_wait(),
            ):
                work()
        except BaseException:
            # A capture that CUDA has invalidated can leave the generator and the allocator in capture mode.
            generator.graphsafe_set_state(before)
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self._index, pool)
            raise
        return graph.replay


def recorder_for(device: torch.device) -> Recorder | None:
    return CudaRecorder(device) if device.type == "cuda" else None


@contextmanager
def _without_magma() -> Iterator[None]:
    """Left to itself, torch factorises batches of matrices wider than 16 with MAGMA, which waits."""
    choose = torch.backends.cuda.preferred_linalg_library
    with _setting(choose, choose(), "cusolver"):
        yield


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """Makes torch raise before a call that would wait for the GPU, so that the capture can end cleanly."""
    with _setting(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode(), "error"):
        yield


@contextmanager
def _setting(choose: Callable[..., object], old: object, new: object) -> Iterator[None]:
    with warnings.catch_warnings(action="ignore"):  # torch says that these settings are experimental.
        choose(new)
    try:
        yield
    finally:
        choose(old)
