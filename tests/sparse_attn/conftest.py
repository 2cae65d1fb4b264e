import pytest

from sparse_attn.backends.cpu import extension

# Without the extension there are no instruction sets, and its tests must fail, not vanish.
KERNELS = [
    f"cpu-{name}-{layout}"
    for name in extension.INSTRUCTION_SETS or ["missing"]
    for layout in ("tiled", "tiny")
]


def select(name, monkeypatch):
    backend, *variant = name.split("-")
    if variant:
        monkeypatch.setattr(extension, "instruction_set", variant[0])
        monkeypatch.setattr(extension, "layout", variant[1])  # Past 32 tokens, "tiny" means tiled.
    return backend


@pytest.fixture(params=KERNELS)
def kernel(request, monkeypatch):
    """The name of a fused back end, set to each of its variants in turn."""
    return select(request.param, monkeypatch)


@pytest.fixture(params=["reference", *KERNELS])
def backend(request, monkeypatch):
    return select(request.param, monkeypatch)


@pytest.fixture(autouse=True)
def _poison_results(monkeypatch):
    """Fills results with NaN, and watches for the rerun in float64, which would hide an unwritten one."""
    run = extension.run
    written = {
        "forward": ("out", "paths_out", "penalty", "softmax", "pair_count"),
        "backward": ("q_grad", "k_grad", "v_grad", "paths_grad", "gate_bias_grad"),
    }

    def poisoned(direction, tensors, options):
        for name in written[direction]:
            if tensors[name] is not None:
                tensors[name].fill_(float("nan"))
        finite = run(direction, tensors, options)
        poisoned.overflows += not finite
        return finite

    poisoned.overflows = 0
    monkeypatch.setattr(extension, "run", poisoned)
