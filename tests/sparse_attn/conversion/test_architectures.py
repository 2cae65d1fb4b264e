"""A sample of the survey in bench/architectures.py, whose table is in bench/results."""

import pytest

pytest.importorskip("transformers")

from bench.architectures import survey

EQUAL = [
    *["nllb-moe", "informer", "splinter", "clap_text_model"],  # Their `is_causal` is missing or wrong.
    *["gemma2", "gpt_oss"],  # Soft caps and sinks.
    *["deepseek_v3", "bart", "clip", "qwen2_vl"],  # Narrow values, crossing, two towers, and chunks.
    *["bridgetower", "idefics2", "sam"],  # Weights that nobody asks for, learnt queries, and direct calls.
]
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("model_type", EQUAL)
def test_open_gates_equal_the_stock_model(model_type):
    row = survey(model_type)
    assert row.verdict == "equal", row


def test_a_stock_model_that_leaves_its_sink_out_of_the_weights_has_equal_outputs():
    assert survey("granite_swa").verdict == "other weights"


@pytest.mark.parametrize(("model_type", "name"), [("bloom", "BloomAttention"), ("rwkv", "RwkvSelfAttention")])
def test_other_attention_is_refused_by_name(model_type, name):
    row = survey(model_type)
    assert row.verdict == "refused"
    assert name in row.note
