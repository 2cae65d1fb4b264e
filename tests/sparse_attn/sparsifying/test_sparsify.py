import copy
import itertools
import types

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from sparse_attn import conversion_report, convert, record_paths, sparsify
from sparse_attn.sparsifying import batches as batching
from sparse_attn.sparsifying import loop, pruner

from ..conversion.test_call_sites import Causal
from ..conversion.test_hugging_face import build, transformers


def text(count, tokens=24, size=8):
    return [{"input_ids": torch.randint(1, 30, (size, tokens))} for _ in range(count)]


class Small(nn.Module):
    """As nanoGPT, it calls SDPA and returns plain logits in a tuple."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(30, 8), nn.Linear(8, 30)
        self.layers = nn.Sequential(Causal(), Causal())
        for layer in self.layers:
            layer.qkv.weight.data *= 3

    def forward(self, input_ids):
        return self.head(self.layers(self.embed(input_ids))), None


def run(model, batches, **options):
    """Returns each report."""
    seen = []
    assert sparsify(model, batches, progress=seen.append, **options) is model
    return seen


@torch.no_grad()
def measure(model, dense, batches):
    """The density and the KL divergence, without the code under test."""
    ids = torch.cat([batch["input_ids"] for batch in batches])
    with record_paths(model, edges=True) as record:
        found = model(input_ids=ids)[0].double().log_softmax(2)
    wanted = dense(input_ids=ids)[0].double().log_softmax(2)
    return record.edges.density, (wanted.exp() * (wanted - found)).sum(2).mean().item()


def assert_same(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "make", [Small, lambda: build("gpt2"), lambda: build("llama", num_key_value_heads=1)]
)
def test_the_report_is_true_and_the_tolerance_holds(make):
    dense, held_out = make(), text(3)
    model = convert(copy.deepcopy(dense))
    first, *_, last = run(model, text(20), held_out=held_out, max_steps=30, tolerance=0.01)
    assert (first.phase, last.phase, last.step, model.training) == ("calibrated", "done", 30, False)
    assert measure(model, dense, held_out) == pytest.approx((last.density, last.divergence), rel=5e-3)
    assert 0.007 < last.divergence <= 0.01
    assert last.density <= first.density < 0.8
    assert measure(model, dense, text(5))[1] < 0.015
    assert all(weight.grad is None for weight in model.parameters())


def test_calibration_beats_one_margin_for_all_and_training_beats_calibration():
    dense, batches, held_out = Small(), text(40), text(4)
    dense.layers[0].qkv.weight.data[16:20] *= 0.01  # This head delivers next to nothing.
    first, *_, last = run(convert(copy.deepcopy(dense)), batches, held_out=held_out, max_steps=150)
    assert last.density < 0.95 * first.density
    for margin in torch.arange(0.5, 8, 0.25).tolist():
        plain = convert(copy.deepcopy(dense), relative=True, gate_bias=margin).eval()
        density, divergence = measure(plain, dense, held_out)
        assert divergence > 0.02 or density > 1.1 * first.density


def test_a_row_offset_changes_no_edge():
    """A bias of the keys adds to all scores of a row, which a softmax ignores."""
    plain, batches = Small(), text(10)
    shifted = copy.deepcopy(plain)
    shifted.layers[0].qkv.bias.data[8:16] += 20
    found = [run(convert(model), batches, max_steps=0)[-1].density for model in (plain, shifted)]
    assert found[0] == pytest.approx(found[1], rel=1e-2)


@pytest.mark.parametrize("name", ["bert", "t5", "vit", "gemma2", "gpt_oss"])
@pytest.mark.filterwarnings("ignore:sparse_attn is using its reference")
def test_other_architectures_and_padding(name):
    def batch():
        if name == "vit":
            return {"pixel_values": torch.randn(4, 3, 8, 8)}
        real = torch.arange(12) < torch.tensor([[12], [9], [5], [12]])
        decoder = {"decoder_input_ids": torch.randint(30, (4, 7))} if name == "t5" else {}
        return {"input_ids": torch.randint(1, 30, (4, 12)), "attention_mask": real.long(), **decoder}

    dense, held_out = build(name), batch()
    model = convert(copy.deepcopy(dense))
    last = run(model, [batch() for _ in range(4)], held_out=[held_out], max_steps=3)[-1]
    real = held_out["attention_mask"].bool() if name not in ("t5", "vit") else ...
    found, wanted = (each(**held_out)[0][real] for each in (model, dense))
    error = (found - wanted).square().sum() / (2 * wanted.square().sum())
    assert error.item() == pytest.approx(last.divergence, rel=1e-3)
    assert last.divergence <= 0.02
    assert last.density < 0.9


def test_stock_layers_in_bfloat16_with_a_divergence_of_ones_own():
    model = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True).bfloat16()
    dense, x = copy.deepcopy(model).eval(), torch.randn(6, 4, 12, 16).bfloat16() * 3
    options = {"divergence": lambda y, wanted, _: F.l1_loss(y.float(), wanted.float()), "tolerance": 0.05}
    last = run(
        convert(model), [{"src": part} for part in x[1:]], held_out=[{"src": x[0]}], max_steps=5, **options
    )
    assert F.l1_loss(model(x[0]), dense(x[0])).item() == pytest.approx(last[-1].divergence, rel=0.05)
    assert last[-1].density < 0.9


def test_it_trains_only_what_needs_a_gradient():
    peft = pytest.importorskip("peft")
    dense, config = Small(), peft.LoraConfig(r=2, target_modules=["qkv"])
    model = peft.get_peft_model(convert(copy.deepcopy(dense)), config)
    run(model, text(20), max_steps=40)
    changed = {name for name, weight in model.named_parameters() if "lora_B" in name and weight.any()}
    assert len(changed) == 2
    for name, weight in model.unload().named_parameters():
        assert torch.equal(weight, dense.get_parameter(name))
    assert run(convert(Small().requires_grad_(False)), text(10), max_steps=3)[-1].density < 0.8


def test_the_result_is_saved_and_generates(tmp_path):
    model, ids = convert(build("gpt2")), text(1)[0]["input_ids"]
    run(model, [{**batch, "labels": batch["input_ids"]} for batch in text(10)], max_steps=2)
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(loaded(ids).logits, model(ids).logits)
    options = {"max_new_tokens": 5, "pad_token_id": 0}
    assert torch.equal(*(loaded.generate(ids, use_cache=cached, **options) for cached in (True, False)))


def test_ruinous_training_gives_the_calibrated_model_and_says_so():
    dense, batches = Small(), text(10)
    calibrated, ruined = (convert(copy.deepcopy(dense)) for _ in range(2))
    run(calibrated, batches, max_steps=0)
    with pytest.warns(RuntimeWarning, match="could not hold the tolerance of 0.02"):
        run(ruined, batches, max_steps=12, learning_rate=1.0)
    assert_same(ruined, calibrated)


def test_a_tolerance_that_nothing_meets_leaves_the_model_dense():
    dense, batches = Small(), text(5)
    model = convert(copy.deepcopy(dense))
    with pytest.warns(RuntimeWarning, match="stays dense"):
        run(model, batches, max_steps=2, divergence=lambda y, wanted, _: 1 + F.mse_loss(y[0], wanted[0]))
    assert measure(model, dense, batches) == pytest.approx((1, 0), abs=1e-6)


@pytest.mark.parametrize("same_object", [False, True])
def test_an_interrupted_run_resumes_to_the_same_bits(same_object, tmp_path):
    dense, batches = Small(), text(15)
    whole, first, second = (convert(copy.deepcopy(dense)) for _ in range(3))
    options = {"max_steps": 40, "checkpoint": tmp_path / "run.pt"}
    run(whole, batches, max_steps=40)

    def interrupt(now):
        if now.step == 17:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sparsify(first, batches, progress=interrupt, **options)
    assert measure(first, dense, batches[::5])[1] <= 0.02
    resumed = first if same_object else second
    assert run(resumed, iter(batches), **options)[0].step == 17
    assert_same(resumed, whole)
    assert [path.name for path in tmp_path.iterdir()] == ["run.pt"]


def test_a_checkpoint_serves_only_its_own_run_and_replaces_no_other_file(tmp_path):
    dense, batches, path = Small(), text(5), tmp_path / "run.pt"
    run(convert(copy.deepcopy(dense)), batches, max_steps=1, checkpoint=path)
    written = path.read_bytes()
    with pytest.raises(ValueError, match="another model"):
        run(convert(Small()), batches, checkpoint=path)
    with pytest.raises(ValueError, match="another tolerance"):
        run(convert(dense), batches, checkpoint=path, tolerance=0.5)
    assert path.read_bytes() == written
    for content in (b"", b"my notes", written[: len(written) // 2]):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="no checkpoint of sparsify"):
            run(dense, batches, checkpoint=path)
        assert path.read_bytes() == content


def test_it_ends_within_its_time(monkeypatch):
    """On a clock that each call of the model moves by a second."""
    model, clock = convert(Small()), types.SimpleNamespace(now=0)
    clock.monotonic = lambda: clock.now
    model.register_forward_hook(lambda *_: setattr(clock, "now", clock.now + 1))
    for module in (loop, pruner):
        monkeypatch.setattr(module, "time", clock)
    last = run(model, (text(1)[0] for _ in itertools.count()), max_seconds=100)[-1]
    assert 85 < last.seconds <= 102
    assert last.step > 20


@pytest.mark.parametrize("most_bytes", [2**30, 10_000])
def test_held_out_batches_are_never_trained_on(most_bytes, monkeypatch):
    monkeypatch.setattr(batching, "_MOST_BYTES", most_bytes)
    source = torch.utils.data.DataLoader(text(12), batch_size=None, shuffle=True)
    batches = batching.Batches(source)
    held_out = batches.candidates()
    trained = {batching.digest(batch) for batch in itertools.islice(batches.training(held_out), 50)}
    assert len(trained) == 12 - len(held_out)
    assert trained.isdisjoint(map(batching.digest, held_out))


def test_progress_is_shown(capsys):
    sparsify(convert(Small()), text(5), max_steps=3)
    lines = capsys.readouterr().err.splitlines()
    assert "calibrated" in lines[0]
    assert "step 3, done" in lines[-2] + lines[-1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batches": []}, "batches is empty"),
        ({"batches": text(1)[0]}, "iterable of dicts"),
        ({"batches": [torch.ones(2, 3)]}, "each must be a dict"),
        ({"max_seconds": -1}, "max_seconds"),
        ({"max_seconds": torch.inf}, "max_seconds"),
        ({"tolerance": 0}, "tolerance"),
        ({"divergence": lambda y, *_: y[0]}, "finite scalar"),
        ({"checkpoint": "no/such/folder.pt"}, "folder that exists"),
        ({"model": Small()}, r"Call convert\(model\) first"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(options, message):
    model = convert(Small())
    with pytest.raises((TypeError, ValueError), match=message):
        sparsify(**{"model": model, "batches": text(5), "progress": False, **options})
    assert not any(gates.relative for gates in conversion_report(model).sparse.values())
