"""The gates survive saving, the meta device, adapters and export."""

import copy
import json
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from torch import nn

from sparse_attn import SparseCausalAttention, SparseTransformer, conversion_report, convert, set_gate_bias

from .test_call_sites import Causal
from .test_hugging_face import build, transformers

SETTINGS = {"gate_scale": 0.1, "gates": "threshold", "normalize": "all", "relative": True}
IDS = torch.arange(1, 15).view(2, 7)


def encoder_layer():
    return nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True).eval()


def settings_of(model):
    return {name: (g.settings, g.gate_bias.tolist()) for name, g in conversion_report(model).sparse.items()}


@pytest.mark.parametrize("make", [encoder_layer, Causal, lambda: build("llama")])
@pytest.mark.parametrize("bias", [-0.5, torch.tensor([0.5, -1.0])])
def test_a_state_dict_holds_every_setting(make, bias):
    model, other = convert(make(), gate_bias=bias, **SETTINGS), convert(make())
    defaults, state = settings_of(other), copy.deepcopy(other.state_dict())
    other.load_state_dict(safetensors.torch.load(safetensors.torch.save(model.state_dict())))
    assert settings_of(other) == settings_of(model) != defaults
    other.load_state_dict(make().state_dict())
    assert settings_of(other) == settings_of(model)
    other.load_state_dict(state)
    assert settings_of(other) == defaults


def test_a_released_state_dict_sets_the_bias_alone():
    layer = SparseCausalAttention(8, 2, **SETTINGS)
    layer.load_state_dict({**nn.MultiheadAttention(8, 2).state_dict(), "gate_bias": torch.tensor(2.0)})
    assert (*layer.settings, layer.gate_bias) == (*SETTINGS.values(), 2)
    with pytest.raises(ValueError, match=r"gate_bias must have shape \[H=2\]"):
        layer.load_state_dict({"gate_bias": torch.zeros(3)}, strict=False)


def test_settings_survive_an_average_of_checkpoints():
    layer, other = SparseCausalAttention(8, 2, **SETTINGS), SparseCausalAttention(8, 2)
    other.load_state_dict({key: 0.999 * value + 0.001 * value for key, value in layer.state_dict().items()})
    assert other.settings == (pytest.approx(0.1), "threshold", "all", True)


def test_a_bias_for_each_head_is_set_in_place_or_not_at_all():
    bias = nn.Parameter(torch.zeros(()))
    model = convert(nn.ModuleList([encoder_layer(), nn.MultiheadAttention(8, 4)]), gate_bias=bias)
    with pytest.raises(ValueError, match=r"value must have shape \[H=4\]"):
        set_gate_bias(model, torch.ones(2))
    assert bias.tolist() == 0
    set_gate_bias(model[0], torch.tensor([1.0, 2.0]))
    assert bias.tolist() == [1, 2]


@pytest.mark.parametrize("make", [encoder_layer, Causal, lambda: build("gpt2")])
@pytest.mark.parametrize("way", ["assign", "to_empty", "there and back"])
def test_the_meta_device_keeps_the_gates(make, way):
    dense = make().eval()
    with torch.device("cpu" if way == "there and back" else "meta"):
        model = convert(make().eval(), gate_bias=-0.25, **SETTINGS)
    if way != "assign":
        model.to("meta").to_empty(device="cpu")
    model.load_state_dict(dense.state_dict(), assign=way == "assign")
    x = IDS if hasattr(model, "config") else torch.randn(2, 5, 8)
    assert torch.equal(model(x)[0], convert(dense, gate_bias=-0.25, **SETTINGS)(x)[0])


@pytest.mark.parametrize("name", ["llama", "bert", "vit", "t5", "gemma2"])
def test_from_pretrained_restores_the_gates(name, tmp_path):
    model = convert(build(name), gate_bias=torch.tensor([0.5, -1.0]), **SETTINGS)
    set_gate_bias(next(iter(conversion_report(model).sparse.values())), torch.inf)
    model.save_pretrained(tmp_path)
    inputs = {"pixel_values": torch.randn(2, 3, 8, 8)} if name == "vit" else {"input_ids": IDS}
    inputs |= {"decoder_input_ids": IDS} if name == "t5" else {}
    for options in ({}, {"attn_implementation": "sparse_attn"}, {"output_attentions": True}):
        loaded, info = type(model).from_pretrained(tmp_path, output_loading_info=True, **options)
        assert not info["unexpected_keys"]
        assert settings_of(loaded) == settings_of(model)
        torch.testing.assert_close(loaded(**inputs)[0], model(**inputs)[0])


def test_a_part_comes_back_under_another_head(tmp_path):
    model = build("llama")
    convert(model.model.layers[1], gate_bias=-0.5)
    model.save_pretrained(tmp_path)
    bare = transformers.AutoModel.from_pretrained(tmp_path)
    assert list(settings_of(bare)) == ["layers.1.self_attn.sparse_gates"]
    assert torch.equal(bare(IDS)[0], model.model(IDS)[0])
    bare.save_pretrained(tmp_path)
    assert settings_of(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)) == settings_of(model)


def test_a_learnt_bias_stays_learnt_and_shared(tmp_path):
    convert(build("llama"), gate_bias=nn.Parameter(torch.tensor([0.5, -1.0]))).save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert [p.tolist() for name, p in model.named_parameters() if "gate_bias" in name] == [[0.5, -1]]


def test_converting_a_loaded_model_changes_only_what_is_passed(tmp_path):
    convert(build("gpt2"), gate_bias=-0.5, **SETTINGS).save_pretrained(tmp_path)
    model = transformers.AutoModel.from_pretrained(tmp_path)
    saved = settings_of(model)
    assert settings_of(convert(model)) == saved
    assert settings_of(convert(model, gate_bias=2.0)) == {name: (s, 2) for name, (s, _) in saved.items()}


def test_gates_are_neither_dropped_nor_invented(tmp_path):
    teacher = build("bert")
    convert(type(teacher)(teacher.config)).save_pretrained(tmp_path / "sparse")
    teacher.save_pretrained(tmp_path / "dense")
    assert "sparse_attn" not in json.loads((tmp_path / "dense" / "config.json").read_text())
    with pytest.raises(ValueError, match="saved with its gates"):
        transformers.AutoModel.from_pretrained(tmp_path / "dense", attn_implementation="sparse_attn")
    with pytest.raises(ValueError, match="lacks their gates"):
        transformers.AutoModel.from_pretrained(tmp_path / "sparse", config=teacher.config)


NEW_PROCESS = """
import sys
from transformers import AutoModel
try:
    AutoModel.from_pretrained(sys.argv[1])
    sys.exit("It loaded as a dense model")
except ValueError as error:
    assert "sparse_attn" in str(error)
import sparse_attn
assert AutoModel.from_pretrained(sys.argv[1]).h[0].attn.sparse_gates.gate_bias == -0.5
"""


@pytest.mark.slow
def test_a_new_process_refuses_the_model_until_it_imports_the_package(root, tmp_path):
    """In this process, the package was imported before Transformers."""
    convert(build("gpt2"), gate_bias=-0.5).save_pretrained(tmp_path)
    command = [sys.executable, "-c", NEW_PROCESS, tmp_path]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize(
    ("make", "target"), [(encoder_layer, "self_attn"), (Causal, "qkv"), (lambda: build("llama"), "q_proj")]
)
def test_lora(make, target, order):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=[target], init_lora_weights=False)
    if order == "before":
        model = convert(peft.get_peft_model(make(), config), gate_bias=-0.2)
    else:
        model = peft.get_peft_model(convert(make(), gate_bias=-0.2), config)
    x = IDS if target == "q_proj" else torch.randn(2, 5, 8)
    expected = model.eval()(x)[0]
    expected[..., 0].sum().backward()
    assert all(weight.grad.any() for weight in model.parameters() if weight.requires_grad)
    with torch.no_grad():
        torch.testing.assert_close(model(x)[0], expected)
        torch.testing.assert_close((model := model.merge_and_unload())(x)[0], expected)
        set_gate_bias(model, torch.inf)
        assert not torch.allclose(model(x)[0], expected, atol=1e-3)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.causal, self.layer, self.stack = Causal(), encoder_layer(), SparseTransformer(8, 2, 1)

    def forward(self, x, padding):
        return self.stack(self.layer(self.causal(x), src_key_padding_mask=padding)).tokens


@pytest.mark.slow
def test_onnx_gives_the_same_outputs_at_another_size():
    pytest.importorskip("onnxscript")
    pytest.importorskip("onnxruntime")
    model = convert(Mixed(), gate_bias=-0.1).eval()
    inputs = [
        (torch.randn(b, n, 8), torch.arange(n) > torch.arange(b)[:, None] + 2) for b, n in ((2, 5), (3, 7))
    ]
    axes = {0: "batch", 1: "tokens"}
    program = torch.onnx.export(model, inputs[0], dynamic_shapes=(axes, axes), verbose=False)
    torch.testing.assert_close(program(*inputs[1])[0], model(*inputs[1]))
