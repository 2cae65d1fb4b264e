"""Tells which attention of a model is sparse, and which is dense."""

import enum
import re
from collections import defaultdict
from dataclasses import dataclass

from torch import nn

from sparse_attn._gates import Gated
from sparse_attn.conversion import bytecode
from sparse_attn.ops import checks

_INTERFACE = "ALL_ATTENTION_FUNCTIONS"
_SOFTMAXES = {"softmax", "Softmax"}
_PRODUCTS = {"@", "matmul", "bmm", "baddbmm", "einsum"}
_KERNELS = re.compile(
    r"flash_attn\w*_func|flex_attention|memory_efficient_attention|multi_head_attention_forward"
)


class Kind(enum.Enum):
    """How a module attends."""

    LAYER = "is an nn.MultiheadAttention"
    INTERFACE = "uses the attention interface of Transformers"
    CALLS = "calls scaled_dot_product_attention"
    BY_HAND = "writes its attention out by hand"
    OTHER = "has another kind of attention"

    @property
    def is_convertible(self) -> bool:
        return self not in (Kind.BY_HAND, Kind.OTHER)


def kind_of(module: nn.Module) -> Kind | None:
    """None if the module has no dense attention, apart from any in its submodules."""
    if isinstance(module, Gated) or "sparse_gates" in module._modules:
        return None
    if isinstance(module, nn.MultiheadAttention):
        return Kind.LAYER
    own: type = type(module)
    if bytecode.indexes(own, _INTERFACE):
        return Kind.INTERFACE
    if bytecode.count_sdpa_calls(module):
        return Kind.CALLS
    names = bytecode.names_used(own)
    if "sparse_attention" in names:
        return None
    if _INTERFACE in names or (names & _SOFTMAXES and names & _PRODUCTS and _has_keys(module, names)):
        return Kind.BY_HAND
    if any(map(_KERNELS.fullmatch, names)):
        return Kind.OTHER
    named = own.__name__.endswith("Attention") and "forward" in bytecode.methods(own)
    inner = (part for part in module.modules() if part is not module)
    return (
        Kind.OTHER if named and not any(isinstance(part, Gated) or kind_of(part) for part in inner) else None
    )


def _has_keys(module: nn.Module, names: frozenset[str]) -> bool:
    """The router of a mixture of experts has a softmax and a product too, but no keys to transpose."""
    return bool(
        re.search("att(n|en)", type(module).__name__.lower()) or names & {"transpose", "mT", "permute"}
    )


@dataclass(frozen=True, repr=False)
class ConversionReport:
    """What `conversion_report` returns. It prints as a summary. The keys are names from `named_modules`."""

    sparse: dict[str, nn.Module]
    """The module that holds the gates of each sparse attention, as `gate_bias`, `gates` and so on."""
    dense: dict[str, str]
    """Each module whose attention is dense, with its class and how it attends."""

    def __repr__(self) -> str:
        lines = [f"{len(self.sparse)} sparse and {len(self.dense)} dense attention layers"]
        alike = defaultdict(list)
        for name, note in (dict.fromkeys(self.sparse, "") | self.dense).items():
            alike[re.sub(r"\b\d+\b", "*", name), note].append(name or "the model")
        for (pattern, note), names in alike.items():
            label = names[0] if len(names) == 1 else f"{pattern} ({len(names)})"
            lines.append(f"dense:  {label}: {note}" if note else f"sparse: {label}")
        return "\n".join(lines)


def conversion_report(model: nn.Module) -> ConversionReport:
    """Lists the sparse and the dense attention of `model`, before or after `convert`."""
    checks.check_module("model", model)
    report = ConversionReport({}, {})
    for name, module in model.named_modules():
        if isinstance(module, Gated):
            report.sparse[name] = module
        elif kind := kind_of(module):
            report.dense[name] = f"{type(module).__name__} {kind.value}"
    return report
