"""The reference, and the kernels. Each kernel's package exports one record, and `FUSED` holds them."""

from sparse_attn.backends import cpu, cuda, triton

FUSED = {backend.name: backend for backend in (cpu.BACKEND, triton.BACKEND, cuda.BACKEND)}
BACKENDS = ("auto", "reference", *FUSED)


def available_backends() -> list[str]:
    """The names that `backend=` can take in this installation, besides "auto"."""
    return ["reference", *(name for name, backend in FUSED.items() if not backend.problem())]
