"""Times inference at 2,048 tokens against dense SDPA, and prints Markdown: python -m bench.inference

It counts the CPU time of one thread. The whole model has the shape of distilgpt2, and random weights.
"""

import copy
import functools
import time
from collections.abc import Callable, Iterator
from statistics import median

import torch
import transformers
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from sparse_attn import convert, record_paths, set_gate_bias, sparse_attention

from .markdown import machine, table
from .timing import in_turns

TOKENS, HEADS, DEPTH, LAYERS = 2048, 12, 64, 6
DENSITIES = (0.02, 0.05, 0.15, 1.0)
MARGIN = 0.3  # It leaves the whole model about 2% of its edges.
Step = Callable[[], object]


def row(label: str, density: float, tokens: int, steps: dict[str, Step], seconds: float) -> list[str]:
    times = in_turns(steps, seconds, clock=time.process_time)
    ratio = median(a / b for a, b in zip(times["dense"], times["sparse"], strict=True))
    return [
        label,
        f"{density:.1%}",
        *(f"{tokens / median(own):,.0f}" for own in times.values()),
        f"{ratio:.2f}",
    ]


def bias_for(density: float, q: Tensor, k: Tensor, causal: bool, relative: bool) -> float:
    products = q[0, :2] @ k[0, :2].mT
    allowed = torch.ones_like(products, dtype=torch.bool).tril(0 if causal else TOKENS)
    if relative:
        products = products - products.masked_fill(~allowed, -torch.inf).amax(2, keepdim=True)
    return 1e4 if density == 1 else -products[allowed].quantile(1 - density).item()


def attention(label: str, queries: int, layers: int, causal: bool, relative: bool) -> Iterator[list[str]]:
    """A decoder passes through the caches of all its layers in turn, so the processor's cache holds none."""
    calls = [[torch.randn(1, HEADS, n, DEPTH) for n in (queries, TOKENS, TOKENS)] for _ in range(layers)]
    if queries == 1:  # Queries of one length let one bias give about the same density in every head.
        calls = [[q * DEPTH**0.5 / q.norm(dim=3, keepdim=True), k, v] for q, k, v in calls]

    def through(attend: Callable[..., object]) -> Step:
        return lambda: [attend(*call, is_causal=causal) for call in calls]

    for density in DENSITIES if relative else DENSITIES[:1]:
        q, k = (torch.cat([call[n] for call in calls], 1) for n in (0, 1))
        bias = bias_for(density, q, k, causal, relative)
        sparse = functools.partial(
            sparse_attention, gates="threshold", gate_bias=bias, relative=relative, penalty=False
        )
        found = [sparse(*call, is_causal=causal, return_edges=True).edges for call in calls]
        edges = sum(int(part.sum()) for part in found if part is not None)
        pairs = layers * HEADS * queries * ((TOKENS + 1) / 2 if causal else TOKENS)
        steps = {"dense": through(scaled_dot_product_attention), "sparse": through(sparse)}
        yield row(label, edges / pairs, queries * layers, steps, 1)


def whole_model() -> Iterator[list[str]]:
    config = transformers.GPT2Config(n_layer=LAYERS, n_positions=TOKENS)
    dense = transformers.GPT2LMHeadModel(config).eval()
    models = {"dense": dense, "sparse": convert(copy.deepcopy(dense), relative=True)}
    ids = torch.randint(config.vocab_size, (1, TOKENS))
    set_gate_bias(models["sparse"], MARGIN)
    with record_paths(models["sparse"], edges=True) as record:
        models["sparse"](ids, use_cache=False, logits_to_keep=1)
    assert record.edges is not None
    prefill = {name: functools.partial(m, ids[:, :-1], logits_to_keep=1) for name, m in models.items()}
    yield row("whole model, prefill", record.edges.density, TOKENS - 1, dict(prefill), 0)

    def decode(name: str, cache: transformers.Cache) -> None:
        models[name](ids[:, -1:], past_key_values=cache)
        cache.crop(-1)

    steps = {name: functools.partial(decode, name, step().past_key_values) for name, step in prefill.items()}
    yield row("whole model, decoding", record.edges.density, 1, dict(steps), 4)


@torch.no_grad()
def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    rows = [
        *attention("prefill, causal", TOKENS, 1, True, True),
        *attention("prefill, causal, plain gates", TOKENS, 1, True, False),
        *attention("prefill, full, plain gates", TOKENS, 1, False, False),
        *attention("decoding", 1, LAYERS, False, True),
        *attention("decoding, plain gates", 1, LAYERS, False, False),
        *whole_model(),
    ]
    print(
        machine(),
        "",
        f"Tokens a second of CPU time, in one layer of {HEADS} heads of depth {DEPTH}.",
        sep="\n",
    )
    print("Gates are relative unless they are called plain. The speed-up is the median within a turn.\n")
    print(*table(["case", "edges", "dense SDPA", "sparse", "speed-up"], rows), sep="\n")


if __name__ == "__main__":
    main()
