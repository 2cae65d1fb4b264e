import runpy

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture
def example(root):
    return lambda name: runpy.run_path(root / "examples" / f"{name}.py")["main"]


def test_the_world_model_finds_collisions(example, tmp_path):
    figures = example("world_model")(["--steps", "1000", "-o", str(tmp_path / "graphs.png")])
    assert figures["collisions with an edge"] > 0.7
    assert figures["edges that are collisions"] > 0.4
    assert figures["the pushed disc reads the action"] > 0.9 > 0.1 > figures["another disc reads the action"]
    assert (tmp_path / "graphs.png").stat().st_size > 10_000


def test_sparsifying_reports_edges_against_the_change(example, tmp_path, lacking):
    transformers = pytest.importorskip("transformers")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    except OSError as error:
        lacking(f"cannot download a tokenizer: {error}")
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    transformers.BertModel(transformers.BertConfig(**sizes, initializer_range=0.3)).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    converted, calibrated, trained = example("sparsify_pretrained")(
        ["--model", str(tmp_path), "--steps", "60"]
    )
    assert converted == pytest.approx({"edges": 1, "cosine": 1, "neighbour": 1}, abs=0.01)
    assert trained["edges"] < min(0.5, 0.8 * calibrated["edges"])
    assert min(trained["cosine"], calibrated["cosine"]) > 0.98
