"""Small converted models, and a count of their paths that shares no code with record_paths."""

import torch
from torch import nn

from sparse_attn import SparseCausalAttention, convert

WIDTH = 8


def encoder(layers=3, batch_first=True, bias=-0.2, **options):
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 16, 0.0, batch_first=batch_first)
    return _shake(convert(nn.TransformerEncoder(layer, layers, None, False), gate_bias=bias, **options))


def decoder(layers=2):
    layer = nn.TransformerDecoderLayer(WIDTH, 2, 16, 0.0, batch_first=True)
    return _shake(convert(nn.TransformerDecoder(layer, layers), gate_bias=-0.2))


def translator(bias=-0.2):
    return _shake(convert(nn.Transformer(WIDTH, 2, 2, 2, 16, 0.0, batch_first=True), gate_bias=bias))


def _shake(model):
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


class Wired(nn.Module):
    """`wiring(attend, *inputs)` may call `attend(index, queries, keys)`, which includes the residual."""

    def __init__(self, wiring, **options):
        super().__init__()
        self.wiring = wiring
        self.layers = nn.ModuleList(
            SparseCausalAttention(WIDTH, 2, batch_first=True, **options) for _ in range(3)
        )

    def attend(self, index, x, keys=None):
        keys = x if keys is None else keys
        return x + self.layers[index](x, keys, keys, need_weights=False)[0]

    def forward(self, *inputs):
        return self.wiring(self.attend, *inputs)


def edges_of(model, *inputs, **arguments):
    """The number of edges [B, Nq, Nk] in each call of a layer, read from its attention weights."""
    found, handles = [], []

    def ask(_, args, kwargs):
        return args, {**kwargs, "need_weights": True, "average_attn_weights": False}

    for layer in model.modules():
        if isinstance(layer, SparseCausalAttention):
            handles.append(layer.register_forward_pre_hook(ask, with_kwargs=True))
            handles.append(layer.register_forward_hook(lambda *call: found.append((call[2][1] > 0).sum(1))))
    torch.manual_seed(1)
    model(*inputs, **arguments)
    for handle in handles:
        handle.remove()
    torch.manual_seed(1)  # The next call draws the same edges.
    return [edges.float() for edges in found]


def count(edges, wiring, sources, targets):
    """`wiring` has a letter a call: in the (e)ncoder, in the (d)ecoder, or (c)rossing."""
    source, target = torch.eye(sources + targets).split([sources, targets])
    for kind, adjacency in zip(wiring, edges, strict=True):
        if kind == "e":
            source = source + adjacency @ source
        else:
            target = target + adjacency @ (target if kind == "d" else source)
    return target if targets else source


def padding(*lengths):
    return torch.arange(max(lengths)) >= torch.tensor(lengths)[:, None]
