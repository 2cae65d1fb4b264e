import networkx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure

from sparse_attn import SparseTransformer, attribute_edges, record_paths

from ..models import WIDTH, Wired, edges_of, encoder, translator


def record(model, *inputs, **arguments):
    with torch.no_grad(), record_paths(model.eval(), matrix=True, edges=True) as found:
        model(*inputs, **arguments)
    return found


@given(st.integers(1, 20), st.booleans())
def test_they_are_those_of_the_attention_weights(length, training):
    model, x = encoder(2).train(training), torch.randn(3, length, WIDTH)
    expected = edges_of(model, x)
    with record_paths(model, edges=True) as found:
        model(x)
    edges = found.edges
    assert edges.names == ["layers.0.self_attn", "layers.1.self_attn"]
    assert all(torch.equal(own.sum(1).float(), other) for own, other in zip(edges, expected, strict=True))
    assert edges.count() == sum(part.sum() for part in expected)
    assert (edges.packed[0].shape, edges.packed[0].dtype) == ((3, 2, length, -(-length // 8)), torch.uint8)
    assert torch.equal((edges.packed[1][..., -1] >> (length - 1) % 8).bool(), edges[1][..., -1])


def test_choosing_and_combining():
    causal = torch.ones(4, 4).triu(1).bool()
    edges = record(encoder(2, gates="open"), torch.randn(3, 4, WIDTH), mask=causal).edges
    assert repr(edges) == "Edges(120 edges, 100.0% of the pairs, in 4 of 4 heads)"
    last, first_key = edges.select(layer=-1, head=[1], query=slice(2, None)), edges.select(key=0)
    assert (last & first_key).tolist() == [(1, 1, 2, 0), (1, 1, 3, 0)]
    assert ((last | first_key).count(), (last - first_key).count()) == (3 * 21, 3 * 5)
    assert (last.heads, last.density) == ([(1, 1)], pytest.approx(7 / 40))
    with pytest.raises(IndexError, match="head must be an index from 0 to 1"):
        edges.select(head=2)
    with pytest.raises(ValueError, match="different calls"):
        edges & record(encoder(2), torch.randn(3, 5, WIDTH)).edges
    with pytest.raises(ValueError, match="no scores"):
        edges.top(1)


@pytest.mark.parametrize(
    ("build", "lengths", "outputs"),
    [
        (lambda: encoder(2), [4], range(4)),
        (translator, [3, 3], range(3, 6)),
        (lambda: SparseTransformer(WIDTH, 2, 2), [3, 2], range(3)),
        (lambda: Wired(lambda f, x: f(0, f(0, x)), add_bias_kv=True), [4], range(4)),
    ],
    ids=["stack", "encoder-decoder", "context", "shared, with a learnt key"],
)
def test_the_graph_has_the_paths_of_the_matrix(build, lengths, outputs):
    found = record(build(), *(torch.randn(2, length, WIDTH) for length in lengths))
    graph, paths = found.edges.to_networkx("abcdef"[: sum(lengths)], sequence=1), {}
    for node in networkx.topological_sort(graph):
        arriving = [paths[parent] for parent, _ in graph.in_edges(node)]
        paths[node] = sum(arriving) if arriving else torch.eye(sum(lengths))[node[1]]
    assert torch.equal(torch.stack([paths[len(found.edges), n] for n in outputs]), found.path_matrix[1])
    assert graph.nodes[0, 2] == {"level": 0, "position": 2, "token": "c"}


@pytest.mark.parametrize("wiring", [lambda f, x: f(0, x) + f(1, x), lambda f, x: f(1, f(0, x)[:, :2])])
def test_edges_are_recorded_where_paths_cannot_be_counted(wiring):
    found = record(Wired(wiring), torch.randn(2, 5, WIDTH))
    assert found.edges.names == ["layers.0", "layers.1"]
    with pytest.raises(RuntimeError, match="one stack of layers"):
        _ = found.path_loss
    with pytest.raises(ValueError, match="do not form a stack"):
        found.edges.to_networkx()


def test_drawing():
    model, x, tokens = encoder(2), torch.randn(1, 4, WIDTH), ["$", r"$\x$", "_", "word"]
    edges = attribute_edges(model, lambda: model(x)[0, -1, 0]).top(5)
    ax = edges.draw(tokens, ax=Figure().subplots())
    ax.figure.draw_without_rendering()
    assert [label.get_text() for label in ax.get_xticklabels()] == tokens
    drawn = sorted(line.round().tolist() for line in ax.collections[1].get_segments())
    assert drawn == sorted([[e.key, e.layer], [e.query, e.layer + 1]] for e in edges.tolist())
    assert len(ax.get_legend().get_texts()) == len(edges.heads)
    edges.top(0).draw(torch.arange(4), ax=ax).figure.draw_without_rendering()
    assert ax.get_xticklabels()[3].get_text() == "3"
    with pytest.raises(ValueError, match="each of the 4 tokens"):
        edges.draw(tokens[:3])
