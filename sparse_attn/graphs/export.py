"""Turns edges into a NetworkX graph, and draws that. `import sparse_attn` does not load this file."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import networkx  # type: ignore[import-untyped]
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D

from sparse_attn.graphs.layers import Layer

_MOST_IN_LEGEND = 20


def to_networkx(
    layers: list[Layer],
    shapes: Sequence[Sequence[int]],
    edges: Sequence[tuple[tuple[int, int, int, int], float | None]],
    tokens: Sequence[Any] | None,
) -> networkx.MultiDiGraph:
    queries, keys = [], []
    for layer, shape in zip(layers, shapes, strict=True):
        if layer.columns is None:
            raise ValueError(
                "These layers do not form a stack, so it is unknown which token each of them reads. Use "
                "tolist(), or record one stack alone"
            )
        queries.append(range(layer.columns[0], layer.columns[0] + shape[2]))
        keys.append(range(layer.columns[1], layer.columns[1] + layer.keys - layer.learnt_keys))
    count = max(span.stop for span in queries + keys)
    labels = [
        str(getattr(token, "item", lambda t=token: t)())
        for token in (range(count) if tokens is None else tokens)
    ]
    if len(labels) != count:
        raise ValueError(f"tokens must label each of the {count} tokens, but has {len(labels)} labels")

    graph = networkx.MultiDiGraph(heads=[shape[1] for shape in shapes])
    latest = [(0, position) for position in range(count)]
    graph.add_nodes_from(latest)
    read = []
    for index, updated in enumerate(queries):
        read.append([latest[position] for position in keys[index]])
        for position in updated:
            graph.add_edge(latest[position], (index + 1, position), kind="residual")
            latest[position] = (index + 1, position)
    for (level, position), attributes in graph.nodes.items():
        attributes.update(level=level, position=position, token=labels[position])
    for (index, head, query, key), score in edges:
        if key < len(keys[index]):  # A learnt key is no token.
            attributes = {"layer": index, "head": head, **({} if score is None else {"score": score})}
            graph.add_edge(
                read[index][key], (index + 1, queries[index][query]), kind="attention", **attributes
            )
    return graph


def draw(graph: networkx.MultiDiGraph, ax: Axes | None) -> Axes:
    labels = [data["token"] for (level, _), data in graph.nodes.items() if level == 0]
    depth = max(level for level, _ in graph)
    if ax is None:
        from matplotlib import pyplot

        size = min(2.5 + 0.4 * len(labels), 30), min(1.5 + 0.9 * depth, 30)
        ax = pyplot.subplots(figsize=size, layout="constrained")[1]
    lines = [((a[::-1], b[::-1]), data) for a, b, data in graph.edges(data=True)]
    attention = [(line, data) for line, data in lines if data["kind"] == "attention"]
    ax.add_collection(
        LineCollection([line for line, data in lines if data["kind"] == "residual"], colors="0.88", zorder=1)
    )

    heads = sorted({(data["layer"], data["head"]) for _, data in attention})
    # Where there are colours enough, a head has the same one in every picture of its model.
    every = [(layer, head) for layer, count in enumerate(graph.graph["heads"]) for head in range(count)]
    coloured = every if len(every) <= 10 else heads
    palette = colormaps["tab10" if len(coloured) <= 10 else "tab20"]
    colours = {head: palette(index % palette.N) for index, head in enumerate(coloured)}
    shifts: dict[tuple[int, int], float] = {}  # So that the heads of a layer do not hide each other's edges.
    for _, group in itertools.groupby(heads, operator.itemgetter(0)):
        own = list(group)
        shifts |= {head: 0.3 * (index - (len(own) - 1) / 2) / len(own) for index, head in enumerate(own)}
    largest = max((abs(data.get("score", 0)) for _, data in attention), default=0)
    ax.add_collection(
        LineCollection(
            [[(x + shifts[data["layer"], data["head"]], y) for x, y in line] for line, data in attention],
            colors=[colours[data["layer"], data["head"]] for _, data in attention],
            linewidths=[
                0.8 + 2.7 * abs(data["score"]) / largest if largest else 0.9 for _, data in attention
            ],
            linestyles=["--" if data.get("score", 0) < 0 else "-" for _, data in attention] or "-",
            alpha=0.8,
            zorder=2,
        )
    )
    touched = {point for line, _ in attention for point in line}
    points = [node[::-1] for node in graph]
    shades = ["0.15" if point in touched else "0.8" for point in points]
    ax.scatter([x for x, _ in points], [y for _, y in points], s=14, c=shades, zorder=3)

    slanted: dict[str, Any] = {"rotation": 60, "ha": "right", "rotation_mode": "anchor"}
    ax.set_xticks(
        range(len(labels)), labels, parse_math=False, **(slanted if max(map(len, labels)) > 3 else {})
    )
    ax.set_yticks(range(depth + 1), ["input", *(f"after layer {layer}" for layer in range(depth))])
    ax.set(xlim=(-0.6, len(labels) - 0.4), ylim=(-0.15, depth + 0.15))
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    if 0 < len(heads) <= _MOST_IN_LEGEND:
        handles = [
            Line2D([], [], color=colours[head], label="layer {}, head {}".format(*head)) for head in heads
        ]
        ax.legend(handles=handles, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small")
    return ax
