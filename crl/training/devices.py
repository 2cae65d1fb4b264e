"""The device, generators and modes under which a model computes."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

_CPU = torch.device("cpu")


def check_device(name: str | torch.device) -> torch.device:
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise ValueError(f'device must be "cpu", "cuda" or one such as "cuda:1", got {name!r}.')
    if device.type == "cpu":
        return _CPU
    if (device.index or 0) >= (count := torch.cuda.device_count()):
        raise ValueError(f'device is {name!r}, but torch sees {count} GPUs. Use device="cpu".')
    torch.cuda.init()
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


@contextmanager
def isolated(seed: int, device: torch.device = _CPU) -> Iterator[None]:
    """Seeds a fit, shields it from the caller's modes and dtype, and leaves their generators as they were.

    Within it, new tensors are made on `device`.
    """
    gpus = [device.index] if device.type == "cuda" else []
    with (
        device if device != torch.get_default_device() else nullcontext(),
        torch.random.fork_rng(gpus),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
    ):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[n] for n in gpus)):
            generator.manual_seed(int(seed) % 2**64)
        dtype = torch.get_default_dtype()
        torch.set_default_dtype(torch.float32)
        try:
            yield
        finally:
            torch.set_default_dtype(dtype)


def generators() -> list[torch.Generator]:
    """Those that a fit draws from, within `isolated`."""
    device = torch.get_default_device()
    gpus = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *gpus]
