"""Peak memory as the operating system sees it, so that a kernel's own scratch counts too."""

import ctypes
import gc
import re
from collections.abc import Callable
from pathlib import Path


def peak_mebibytes(function: Callable[[], object]) -> float | None:
    """How far the resident memory rises during one call. None without Linux and glibc."""
    gc.collect()
    try:
        ctypes.CDLL(None).malloc_trim(0)  # Freed memory that stayed resident would hide the rise.
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    except (AttributeError, OSError):
        return None
    before = _status("VmRSS")
    result = function()
    peak = _status("VmHWM")
    del result
    return max(peak - before, 0) / 1024


def _status(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])
