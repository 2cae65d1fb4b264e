"""Compiles the Triton kernels for a GPU that need not be there, and reports on their machine code.

The digest covers the instructions alone, so a tidying that leaves it unchanged has changed nothing.
"""

import argparse
import hashlib
import json
import re
import subprocess
import tempfile
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from sparse_attn._call import Operands, Options
from sparse_attn.backends import gpu, results

from .markdown import table

FLAGS = {
    "causal": "is_causal",
    "window": "window_size",
    "softcap": "softcap",
    "grouped": "enable_gqa",
    "dropout": "dropout_p",
    "mask": "an additive mask, a query mask, and a bias for each head",
    "padding": "a bool mask of the keys alone",
    "learnt": "gradients for that mask and that bias",
    "matrix": "several columns of paths",
    "bare": "open gates, and neither paths nor penalty",
    "tf32": "one TF32 product in place of three",
    "repeatable": "torch.use_deterministic_algorithms",
    "slabs": "backward finds the edges again",
}
CASES = ["bfloat16,4096,64", "bfloat16,2048,128", "float32,512,64", "bfloat16,64,32", "float32,11,32"]
_WARP, _INSTRUCTION_BYTES = 32, 16


class Report(NamedTuple):
    case: str
    kernel: str
    registers: int
    spilled: int  # Bytes a thread.
    shared: int  # Bytes.
    per_pair: float  # Instructions, in the shortest of the main loops. It is 0 where they were not counted.
    products: list[str]  # The types that the tensor cores multiply.
    digest: str


class _AcceptedError(Exception):
    """Ends a compilation after its front end."""


class _AbsentGpu:
    def __init__(self, architecture: int) -> None:
        self.get_current_target = lambda: GPUTarget("cuda", architecture, _WARP)
        self.get_current_device = lambda: architecture  # Triton keeps its compiled kernels by device.
        self.get_current_stream = lambda _: 0


def inspect(case: str, architecture: int, stage: str = "code") -> list[Report]:
    """What both passes of a call would launch."""
    dtype, tokens, depth, *flags = case.split(",")
    if unknown := set(flags) - set(FLAGS):
        raise ValueError(f"There is no flag {min(unknown)!r}. Choose from {', '.join(FLAGS)}.")
    x, options = _call(getattr(torch, dtype), int(tokens), int(depth), flags)
    passes, run, reports = (
        gpu.Passes("triton-tf32" if "tf32" in flags else "triton"),
        triton.JITFunction.run,
        [],
    )

    def compile_only(*positional: Any, **named: Any) -> None:
        try:
            reports.append(
                _report(case, run(*positional, **{**named, "warmup": True}), named, stage == "code")
            )
        except _AcceptedError:
            reports.append(Report(case, positional[0].fn.__name__, 0, 0, 0, 0, [], ""))

    def translate_only(*arguments: Any) -> None:
        translate(*arguments)
        raise _AcceptedError

    translate = ASTSource.make_ir

    triton.runtime.driver.set_active(_AbsentGpu(architecture))
    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(ASTSource, "make_ir", translate_only if stage == "front-end" else translate),
        mock.patch.object(gpu, "capability", return_value=divmod(architecture, 10)),
        mock.patch.object(torch, "are_deterministic_algorithms_enabled", return_value="repeatable" in flags),
    ):
        result = passes.forward(x, options._replace(return_edges=not {"slabs", "bare"} & set(flags)))
        wanted = "learnt" in flags
        upstream = results.Upstream(
            result.out, result.paths_out, result.penalty, wanted, wanted and "mask" in flags
        )
        passes.backward(x, options, result.saved(), upstream)
    return reports


def _call(dtype: torch.dtype, tokens: int, depth: int, flags: list[str]) -> tuple[Operands, Options]:
    q = torch.empty(2, 2, tokens, depth, dtype=dtype)
    k = torch.empty_like(q[:, :1]) if "grouped" in flags else q
    paths = torch.empty(2, tokens, 32 if "matrix" in flags else 1)
    x = Operands(q, k, k, paths, 0.0, None, None, torch.tensor(0))
    if "mask" in flags:
        mask, rows = torch.empty(1, 2, tokens, tokens, dtype=dtype), torch.empty(2, tokens, dtype=torch.bool)
        x = x._replace(gate_bias=torch.empty(2), attn_mask=mask, query_mask=rows)
    if "padding" in flags and "mask" not in flags:
        x = x._replace(attn_mask=torch.empty(2, 1, 1, tokens, dtype=torch.bool))
    options = Options(
        is_causal="causal" in flags,
        window_size=(256 if "window" in flags else -1, -1),
        softcap=30.0 * ("softcap" in flags),
        dropout_p=0.1 * ("dropout" in flags),
    )
    if "bare" in flags:
        options = options._replace(gates="open", normalize="all", straight_through=False, penalty=False)
        x = x._replace(paths=None, seed=x.seed if options.dropout_p else None)
    return x, options


def _report(case: str, kernel: Any, arguments: dict[str, Any], disassembles: bool) -> Report:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", *["-sass"] * disassembles, file.name]
        dump = subprocess.check_output(command, text=True)
    registers, spilled = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", dump)[0])
    code = [(int(at, 16), text) for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", dump)]
    per_pair = 0.0
    if "ROWS" in arguments:
        pairs = arguments["ROWS"] * arguments["KEYS"] / (_WARP * arguments["num_warps"])  # Of one thread.
        jumps = ((at, re.search(r"\bBRA\b.*(0x[0-9a-f]+)", text)) for at, text in code)
        loops = [(at - int(jump[1], 16)) // _INSTRUCTION_BYTES + 1 for at, jump in jumps if jump]
        per_pair = min((length for length in loops if length > 25 * pairs), default=len(code)) / pairs
    products = sorted(set(re.findall(r"\b(?:wg)?mma\S*\.(bf16|f16|tf32)\b", kernel.asm["ptx"])))
    digest = hashlib.sha256(repr(code).encode()).hexdigest()[:8] if code else ""
    return Report(case, kernel.name, registers, spilled, kernel.metadata.shared, per_pair, products, digest)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.machine_code", description=__doc__)
    flags = "; ".join(f"{flag}: {meaning}" for flag, meaning in FLAGS.items())
    parser.add_argument("cases", nargs="*", default=CASES, help=f"DTYPE,TOKENS,DEPTH[,FLAG...]. {flags}")
    parser.add_argument("--architectures", default="80,86,90", help="compute capabilities, such as 86,90")
    parser.add_argument("--json", action="store_true", help="print one line of JSON for each kernel")
    parser.add_argument(
        "--stage", choices=["front-end", "usage", "code"], default="code", help="where to stop"
    )
    arguments = parser.parse_args()
    if triton.knobs.runtime.interpret:
        parser.error("the interpreter compiles nothing. Unset TRITON_INTERPRET")
    for architecture in map(int, arguments.architectures.split(",")):
        reports = [
            report for case in arguments.cases for report in inspect(case, architecture, arguments.stage)
        ]
        if arguments.json:
            print(*(json.dumps(report._asdict()) for report in reports), sep="\n")
            continue
        header = [
            "case",
            "kernel",
            "registers",
            "spilled bytes",
            "shared KiB",
            "instructions a pair",
            "digest",
        ]
        rows = [
            [
                r.case,
                r.kernel,
                str(r.registers),
                str(r.spilled),
                f"{r.shared / 1024:.0f}",
                f"{r.per_pair:.0f}",
                r.digest,
            ]
            for r in reports
            if r.kernel not in ("prepare", "finish")
        ]
        print(
            f"**sm_{architecture}**, Triton {triton.__version__}",
            "",
            *table(header, rows),
            "",
            sep="\n",
            flush=True,
        )


if __name__ == "__main__":
    main()
