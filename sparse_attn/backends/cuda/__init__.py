"""The CUDA back end, for few tokens and for GPUs without Triton."""

from sparse_attn._call import AttentionResult, Operands, Options
from sparse_attn.backends import gpu
from sparse_attn.backends.cuda import library
from sparse_attn.backends.modes import constant_when_compiled
from sparse_attn.backends.record import Backend, Run
from sparse_attn.backends.self_check import passes_self_check

MOST_TOKENS = 64
# Up to here a tile of Triton would be partly padding, and this kernel is the cheaper to launch.
_FEW_TOKENS = 16


@constant_when_compiled
def _problem() -> str | None:
    return library.problem()


def _refusal(x: Operands, options: Options) -> str | None:
    (_, heads, queries, _), (_, key_heads, keys, _) = x.q.shape, x.k.shape
    if queries > MOST_TOKENS or keys > MOST_TOKENS:
        return f"it has more than {MOST_TOKENS} tokens"
    if heads != key_heads or options.softcap or options.window_size != (-1, -1):
        return "it has grouped queries, a window or a soft cap"
    if x.trains_mask():
        return "attn_mask needs a gradient"
    return gpu.refusal(x, library.emulated, (7, 5))


def _attend(x: Operands, options: Options, run: Run) -> AttentionResult:
    return run("cuda", x, options, True)


def _leads(x: Operands) -> bool:
    return x.q.shape[2] <= _FEW_TOKENS and x.k.shape[2] <= _FEW_TOKENS


def _trusted(x: Operands, options: Options) -> bool:
    return passes_self_check("cuda", x, options)


BACKEND = Backend("cuda", "cuda", {"cuda": gpu.Passes("cuda")}, _problem, _refusal, _attend, _leads, _trusted)
