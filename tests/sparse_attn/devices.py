"""Lets the tests, which are written for CPU tensors, run the GPU kernels: on a GPU, or under emulation."""

import math
import subprocess

import pytest
import torch

from sparse_attn._call import AttentionResult, Operands
from sparse_attn.backends.cuda import library
from sparse_attn.backends.fused import FUSED

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
# Without a GPU: the most blocks of 64 threads, or tiles of 32 × 32 pairs, that a call may take.
MOST_EMULATED = {"cuda": 300, "triton": 12}


def compile_emulated(root, sources, output, *flags):
    emulator, kernel = root / "tests" / "csrc" / "cuda_emulator.h", root / "csrc" / "cuda" / "kernel.cu"
    command = ["c++", "-std=c++17", "-pthread", "-Wall", "-Wextra", "-Wshadow", "-Werror", *flags]
    subprocess.run([*command, "-include", emulator, "-x", "c++", kernel, *sources, "-o", output], check=True)
    return output


def build_emulated_cuda(root, folder):
    return library.load(str(compile_emulated(root, [], folder / "emulated.so", "-O0", "-shared", "-fPIC")))


class Move(torch.autograd.Function):
    """To another device with the very same strides, in both directions."""

    @staticmethod
    def forward(ctx, tensor, device):
        ctx.device = tensor.device
        ctx.set_materialize_grads(False)
        return moved(tensor, device)

    @staticmethod
    def backward(ctx, gradient):
        return None if gradient is None else moved(gradient, ctx.device), None


def moved(tensor, device):
    whole = tensor.as_strided([tensor.untyped_storage().nbytes() // tensor.element_size()], [1], 0)
    return whole.to(device).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def move(parts, device):
    return (x if x is None or x.device == device else Move.apply(x, device) for x in parts)


def taking_cpu_tensors(name):
    """The back end, which now moves a call to its device, and skips one that is beyond it."""
    backend = FUSED[name]

    def attend(x, options):
        x = Operands._make(move(x, DEVICE))
        if refusal := backend.refusal(x):
            pytest.skip(refusal)
        (batch, heads, queries, _), keys = x.q.shape, x.k.shape[2]
        work = batch * heads * math.ceil(queries / 32) * math.ceil(keys / 32)
        if DEVICE.type == "cpu" and work > MOST_EMULATED[name]:
            pytest.skip("too large to emulate")
        return AttentionResult._make(move(backend.attend(x, options), torch.device("cpu")))

    return backend._replace(refusal=lambda _: None, attend=attend)


def poisoning(launch):
    """Wraps a kernel's pass, so that its results start as NaN."""
    written = {
        "forward": ("out", "softmax", "paths_shares", "penalty_shares"),
        "backward": ("q_grad", "k_grad", "v_grad", "paths_grad_shares"),
    }

    def poisoned(kernel, tensors, options):
        for name in set(written[launch.__name__]) & set(tensors):
            tensors[name].fill_(torch.nan)
        return launch(kernel, tensors, options)

    return poisoned
