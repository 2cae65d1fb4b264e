"""Lets the tests, which are written for CPU tensors, run the GPU kernels: on a GPU, or under emulation."""

import dataclasses
import math
import subprocess

import pytest
import torch

from sparse_attn._call import AttentionResult, Operands
from sparse_attn.backends import FUSED
from sparse_attn.backends.cuda import library
from sparse_attn.backends.results import ForwardResult, Gradients

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
# Without a GPU: the most blocks of 64 threads, or tiles of 32 × 32 pairs, that a call may take.
MOST_EMULATED = {"cuda": 300, "triton": 12}

NOT_ON_CUDA = pytest.mark.not_on("cuda")
TRITON_NEEDS_A_GPU = pytest.mark.not_emulated("triton")
LONG = [NOT_ON_CUDA, TRITON_NEEDS_A_GPU]  # For more than 64 tokens, in more tiles than are emulated.


def compile_emulated(root, sources, output, *flags):
    emulator, kernel = root / "tests" / "csrc" / "cuda_emulator.h", root / "csrc" / "cuda" / "kernel.cu"
    command = ["c++", "-std=c++17", "-pthread", "-Wall", "-Wextra", "-Wshadow", "-Werror", *flags]
    subprocess.run([*command, "-include", emulator, "-x", "c++", kernel, *sources, "-o", output], check=True)
    return output


def build_emulated_cuda(root, folder):
    return library.load(str(compile_emulated(root, [], folder / "emulated.so", "-O0", "-shared", "-fPIC")))


def hasten_the_interpreter(monkeypatch):
    """Spares Triton's interpreter half of its work, none of which has an effect."""
    from triton.runtime import interpreter

    launch, patch, patched = interpreter.GridExecutor.__call__, interpreter._patch_lang, set()

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    def patch_once(function):
        """It patches the language at every call of a device function, though it restores it once a launch."""
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    # It repeats all integer arithmetic in 64 bits, for an assertion that it only makes under `debug`.
    builder = interpreter.interpreter_builder
    options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    monkeypatch.setattr(builder, "options", options)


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
    return (Move.apply(x, device) if torch.is_tensor(x) and x.device != device else x for x in parts)


def taking_cpu_tensors(name, limited):
    """The back end, which now moves a call to its device, and ends a test that is beyond it."""
    backend = FUSED[name]

    def attend(x, options, run):
        x = Operands._make(move(x, DEVICE))
        if refusal := backend.refusal(x, options):
            if DEVICE.type == "cuda":  # What a kernel takes also depends on the card.
                pytest.skip(refusal)
            pytest.fail(f'{refusal}. Mark the case not_on("{name}")')
        (batch, heads, queries, _), keys = x.q.shape, x.k.shape[2]
        work = batch * heads * math.ceil(queries / 32) * math.ceil(keys / 32)
        if limited and DEVICE.type == "cpu" and work > MOST_EMULATED[name]:
            pytest.fail(f'Too large to emulate. Mark the case many_tiles or not_emulated("{name}")')
        return AttentionResult._make(move(backend.attend(x, options, run), torch.device("cpu")))

    return backend._replace(refusal=lambda *_: None, attend=attend)


def poison(tensors, names):
    """The CPU kernel adds to the mask's gradient, which it is given as zeros."""
    for name in names:
        if tensors.get(name) is not None and not (name == "mask_grad" and "q" not in tensors):
            tensors[name].fill_(torch.nan if tensors[name].is_floating_point() else -1)


def poisoning(launch):
    """Wraps a GPU kernel's pass, so that its results start as NaN, and its edges as all there."""

    def poisoned(call):
        poison(call.tensors, (ForwardResult if launch.__name__ == "forward" else Gradients)._fields)
        return launch(call)

    return poisoned
