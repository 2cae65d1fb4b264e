"""What users of the released docs can have pickled, and the outputs by which to know it again.

`python cases.py write FOLDER` makes the samples, with a release on the path.
`python cases.py checkpoints FOLDER` saves the state dicts of those samples, likewise.
`python cases.py read FOLDER OUT` opens them, and writes their outputs to OUT.
"""

import copy
import lzma
import pickle
import sys
import warnings
from importlib import metadata
from pathlib import Path

import numpy as np
import torch
from torch import nn

DRAWS = np.sin(np.arange(8 * 12 * 16) ** 2).reshape(8, 12, 16)
STATES, TOKENS = DRAWS[..., :2].cumsum(1), torch.tensor(DRAWS[:2, :5, :8]).float()
PARAMETERS = {
    "default": {},
    **{name: {"decoder": name, "recipe": "paper"} for name in ("spartan", "transformer", "vcd", "mlp")},
}
FRAMES = {"invertible": DRAWS[..., :3], "vae": DRAWS[..., :3], "convolutional": DRAWS.reshape(8, 12, 4, 4)}
# The first is read before anything has imported the package, and so must register its attention itself.
NAMES = ["gpt2", "layer", "stack", "constraint", "stock", *PARAMETERS, *FRAMES]
MODULES = NAMES[:5]
# The estimators hold tables, which pandas 3 wrote in a form that no earlier pandas reads.
UNREADABLE = [*PARAMETERS, *FRAMES] if metadata.version("pandas").startswith("2.") else []


def build(name):
    import crl
    import sparse_attn

    if name in PARAMETERS:
        model = crl.ParameterVAE(1, lag=1, n_restarts=1, max_steps=10, **PARAMETERS[name]).fit(STATES)
        for weight in model._model.network.parameters():  # Few distinct values keep the sample small.
            weight.data = (64 * weight.data).round() / 64
        return model
    if name in FRAMES:
        return crl.MechanismMoE(2, encoder=name, n_restarts=1, max_steps=6).fit(FRAMES[name], [0, 1] * 4)
    if name == "gpt2":
        import transformers

        sizes = {"n_embd": 8, "n_head": 2, "n_layer": 1, "n_positions": 8, "vocab_size": 9}
        config = transformers.GPT2Config(bos_token_id=0, eos_token_id=0, initializer_range=0.5, **sizes)
        return sparse_attn.convert(transformers.GPT2Model(config), gate_bias=-0.2).eval()
    if name == "constraint":
        constraint = sparse_attn.LossConstraint(0.5)
        constraint(torch.tensor(3.0), torch.tensor(2.0))
        return constraint
    if name == "layer":
        return sparse_attn.SparseCausalAttention(8, 2, batch_first=True).eval()
    if name == "stack":
        return sparse_attn.SparseTransformer(8, 2, 2, 16).eval()
    stock = nn.Transformer(8, 2, 1, 1, 16, 0.0, batch_first=True)
    return sparse_attn.convert(stock, gate_bias=-0.2).eval()


@torch.no_grad()
def outputs(name, model):
    if name in PARAMETERS:
        values = model.transform(STATES)
        parts = [values, model.rollout(STATES[:, :1], values, 2), model.diagnose().half_agreement]
    elif name in FRAMES:
        x = FRAMES[name]
        parts = [model.transform(x), model.mixing(x[0]), model.graphs(), model.diagnose(x[0]).outside]
    elif name == "constraint":
        parts = [model(torch.tensor(3.0), torch.tensor(1.0)), model.multiplier]
    elif name == "gpt2":
        parts = [model(torch.arange(6)[None], use_cache=False)[0]]
    else:
        parts = model(*[TOKENS] * {"layer": 3, "stack": 1, "stock": 2}[name])[:2]
    return np.concatenate([np.ravel(np.asarray(part, float)) for part in parts])


def write_checkpoints(folder):
    modules = {
        name: pickle.loads(lzma.decompress((folder / f"{name}.pickle.xz").read_bytes())) for name in MODULES
    }
    torch.save({name: module.state_dict() for name, module in modules.items()}, folder / "state_dicts.pt")


def main(action, folder, target=None):
    if action == "checkpoints":
        return write_checkpoints(Path(folder))
    found = {}
    for name in NAMES:
        if action == "read" and name in UNREADABLE:
            continue
        path = Path(folder) / f"{name}.pickle.xz"
        if action == "write":
            torch.manual_seed(0)
            path.write_bytes(lzma.compress(pickle.dumps(build(name))))
        found[name] = outputs(name, model := pickle.loads(lzma.decompress(path.read_bytes())))
        if hasattr(model, "save") and target:  # Saving reads every field, and copying pickles it again.
            copy.deepcopy(model).save(Path(target).with_name(f"{name}.safetensors"))
    np.savez_compressed(target or Path(folder) / "outputs.npz", **found)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(*sys.argv[1:])
