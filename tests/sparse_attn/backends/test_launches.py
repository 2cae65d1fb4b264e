"""What a call launches on a GPU. Each launch costs a small call about as much as its kernel does."""

import pytest
import torch

from bench.small_calls import launches

pytestmark = pytest.mark.usefixtures("triton_kernel")


@pytest.mark.parametrize(
    ("backend", "shape", "backward"),
    [
        ("cuda", (5, 1, 7, 32), ["backward"]),
        ("cuda", (5, 4, 7, 32), ["backward", "finish"]),
        ("triton", (2, 1, 64, 32), ["by_keys"]),
        ("triton", (2, 4, 130, 64), ["prepare", "by_keys", "finish"]),
    ],
)
def test_no_operation_of_torch_but_the_seed(backend, shape, backward):
    assert launches(backend, shape, torch.bfloat16)[0] == ["randint", "forward", "finish", *backward]
