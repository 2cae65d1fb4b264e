"""Compiles what a call would launch, for a GPU that is not there, and prints one line of JSON a kernel.

usage: triton_compiler.py ARCHITECTURE OPTIONS PRECISION:DEPTH...     (without TRITON_INTERPRET)
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

from sparse_attn._call import Operands, Options
from sparse_attn.backends import gpu, results

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "tf32": torch.float32, "ieee": torch.float32}


class AbsentGpu:
    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def report(kernel, case):
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True
        )
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    products = sorted(set(re.findall(r"\b((?:wg)?mma)\S*\.(bf16|f16|tf32)\b", kernel.asm["ptx"])))
    figures = {
        "registers": registers,
        "spilled": stack,
        "shared": kernel.metadata.shared,
        "products": products,
    }
    print(json.dumps({"case": case, "kernel": kernel.name, **figures}), flush=True)


def make_call(kind, dtype, depth):
    """With "everything" on, a kernel needs the most registers. "least" takes the other branches."""
    q = torch.zeros(1, 1 if kind == "least" else 2, 1 if kind == "least" else 128, depth, dtype=dtype)
    x = Operands(q, q, q, None, torch.zeros(q.shape[1]), None, None, torch.tensor(0))
    if kind == "least":
        x = x._replace(seed=None, attn_mask=torch.ones(1, 1, 1, 1).bool())
        return x, Options(gates="open", normalize="all", straight_through=False, penalty=False)
    x = x._replace(
        paths=torch.zeros(1, 128, 32),
        attn_mask=torch.zeros(1, 2, 128, 128, dtype=dtype),
        query_mask=torch.ones(1, 128).bool(),
    )
    return x, Options(
        is_causal=True, query_offset=2**31, dropout_p=0.1, add_zero_attn=True, return_edges=True
    )


def main():
    triton.runtime.driver.set_active(AbsentGpu())
    run = triton.JITFunction.run
    for case in sys.argv[3:]:
        triton.JITFunction.run = lambda *a, case=case, **k: report(run(*a, **{**k, "warmup": True}), case)
        precision, depth = case.split(":")
        x, options = make_call(sys.argv[2], DTYPES[precision], int(depth))
        passes = gpu.Passes("triton-tf32" if precision == "tf32" else "triton")
        result = passes.forward(x, options)
        upstream = results.Upstream(result.out, *(part if part.numel() else None for part in result[1:3]))
        passes.backward(x, options, result.saved(), upstream)


if __name__ == "__main__":
    main()
