"""Recordings and circuits of attention that shows only its queries, keys and values."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from sparse_attn import ablate_edges, check_graph, convert, find_circuit, record_paths

from ..models import WIDTH, count


class Direct(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.kv = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 2 * WIDTH)

    def forward(self, x, keys=None):
        parts = self.q(x), *self.kv(x if keys is None else keys).chunk(2, 2)
        q, k, v = (part.unflatten(2, (2, -1)).transpose(1, 2) for part in parts)
        return x + F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


class Model(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.wiring, self.attention = wiring, Direct()

    def forward(self, x, y):
        return self.wiring(self.attention, x, y)


@pytest.mark.parametrize("lengths", [(4, 4), (5, 3)])
@pytest.mark.parametrize(
    ("wiring", "letters"),
    [
        (lambda f, x, y: f(y, f(f(x))), "eec"),
        (lambda f, x, y: (lambda z: f(f(f(y), z)))(f(x)), "edcd"),
        (lambda f, x, y: f(f(f(y, x)), x), "cdc"),
    ],
)
def test_cross_attention_is_known_by_the_flow_of_data(wiring, letters, lengths):
    model = convert(Model(wiring), gate_bias=-0.1).eval()
    x, y = torch.randn(2, sum(lengths), WIDTH).split(lengths, 1)
    with torch.no_grad(), record_paths(model, matrix=True, edges=True) as record:
        model(x, y)
    assert record.edges.names == ["attention"] * len(letters)
    assert torch.equal(record.path_matrix, count([e.sum(1).float() for e in record.edges], letters, *lengths))
    assert check_graph(model, x, y)


def test_a_circuit_of_direct_calls():
    model, (x, y) = convert(Model(lambda f, x, y: f(y, f(x)))), torch.randn(2, 1, 3, WIDTH)
    circuit = find_circuit(model, lambda: model(x, y)[0, 0, 0])
    with ablate_edges(model, circuit, complement=True):
        assert model(x, y)[0, 0, 0].item() == pytest.approx(circuit.metric)
    assert circuit.select(layer=1).count() == circuit.select(layer=1, query=0).count() > 0
