"""Holds a GPU back end against the reference, on a tiny problem, before "auto" first relies on it."""

import threading
import warnings

import torch

from sparse_attn._call import Operands, Options
from sparse_attn.backends import gpu, reference, results
from sparse_attn.backends.fused import constant_when_compiled

_OPTIONS = Options(is_causal=True, query_offset=20, dropout_p=0.1, scale=0.25, return_edges=True)
_TOLERANCE = 0.03  # Of a result's largest value. It is there to catch a broken kernel, and fits bfloat16.

_verdicts: dict[tuple[str, torch.device, torch.dtype], bool] = {}


@constant_when_compiled
def passes_self_check(kernel: str, device: torch.device, dtype: torch.dtype) -> bool:
    key = kernel, device, dtype
    if key not in _verdicts:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return True  # Reading a result would break the capture. The usual warm-up has checked it.
        # A new thread has none of the caller's modes: autocast, fake tensors, checkpointing's hooks.
        faults: list[str] = []
        thread = threading.Thread(target=_check, args=(*key, faults))
        thread.start()
        thread.join()
        _verdicts[key] = not faults
        if faults:
            message = f'sparse_attn will not use backend="{kernel}" for {dtype} on {device}: {faults[0]}'
            warnings.warn(message, RuntimeWarning, stacklevel=5)
    return _verdicts[key]


def _check(kernel: str, device: torch.device, dtype: torch.dtype, faults: list[str]) -> None:
    try:
        faults += [f"its {name} differs from the reference" for name in _mismatches(kernel, device, dtype)]
    except Exception as error:  # A compiler or a driver may raise anything.
        faults.append(f"it raised {error!r}")


def _mismatches(kernel: str, device: torch.device, dtype: torch.dtype) -> list[str]:
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int, dtype: torch.dtype = dtype) -> torch.Tensor:
        """Multiples of 1/4, whose products are exact in every precision."""
        return (torch.randint(-3, 4, shape, generator=generator) / 4).to(dtype)

    sums = torch.float32
    leaves = [
        draw(1, 2, 19, 16),
        draw(1, 2, 37, 16),
        draw(1, 2, 37, 16),
        draw(1, 37, 1, dtype=sums),
        draw(2, dtype=sums),
    ]
    upstream = [draw(1, 2, 19, 16), draw(1, 19, 1, dtype=sums), torch.full((1,), 100, dtype=sums)]
    x = Operands._make([*(leaf.requires_grad_() for leaf in leaves), None, None, torch.tensor(1)])
    *outputs, edges = (part for part in reference.attend(x, _OPTIONS) if part is not None)
    expected = [edges, *outputs, *torch.autograd.grad(outputs, leaves, upstream)]

    x = Operands._make(None if part is None else part.detach().to(device) for part in x)
    passes = gpu.Passes(kernel)
    result = passes.forward(x, _OPTIONS)
    gradients = passes.backward(
        x, _OPTIONS, result.saved(), results.Upstream._make(g.to(device) for g in upstream)
    )
    found = [results.unpack_edges(result.edges, 37), *result[:3], *gradients]
    names = ["edges", *result._fields[:3], *gradients._fields]
    return [
        name
        for name, a, b in zip(names, found, expected, strict=True)
        if not (a.cpu().float() - b.float()).abs().max() <= _TOLERANCE * b.float().abs().max()
    ]
