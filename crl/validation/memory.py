"""Tells a lack of memory from other errors."""

import errno
import re

# As worded by torch on the CPU and on GPUs, C++, HDF5, zlib, expat and pandas' parser.
_WORDINGS = re.compile(
    r"out of memory|can(?:'t|not) allocate memory|not enough memory|bad_alloc|bad allocation|_ALLOC_FAILED"
    r"|memory allocation failed|Error -4 while",
    re.IGNORECASE,
)


def out_of_memory(error: BaseException) -> bool:
    """Few libraries raise MemoryError. A plain ValueError is about the input, and may quote any text."""
    if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM):
        return True
    return type(error) is not ValueError and _WORDINGS.search(str(error)) is not None
