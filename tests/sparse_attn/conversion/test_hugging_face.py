import copy
import math
import pickle

import pytest
import torch

from sparse_attn import check_graph, convert, record_paths, set_gate_bias

from ..models import count, padding

transformers = pytest.importorskip("transformers")

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
MASK = (~padding(7, 4)).long()


def build(name, **settings):
    settings = {**SIZES, "vocab_size": 30, "initializer_range": 0.3, **settings}
    config = transformers.AutoConfig.for_model(name, bos_token_id=0, eos_token_id=None, **settings)
    kind = transformers.AutoModelForCausalLM if name in ("gpt2", "llama") else transformers.AutoModel
    return kind.from_config(config).eval()


@pytest.fixture
def ids():
    return torch.randint(1, 30, (2, 7))


@pytest.fixture
def pretrained(lacking):
    def load(kind, name):
        try:
            return kind.from_pretrained(name)
        except OSError as error:
            lacking(f"cannot download {name}: {error}")

    return load


@pytest.mark.parametrize("mask", [None, MASK])
@pytest.mark.parametrize("name", ["bert", "gpt2", "llama", "vit"])
def test_conversion_changes_no_output(name, mask, ids):
    dense = build(name, image_size=8, patch_size=4, num_key_value_heads=1)
    sparse = convert(copy.deepcopy(dense))
    inputs = [torch.randn(2, 3, 8, 8)] if name == "vit" else [ids]
    arguments = {} if name == "vit" else {"attention_mask": mask}
    expected = dense(*inputs, **arguments)[0]
    torch.testing.assert_close(sparse(*inputs, **arguments)[0], expected)
    sparse.load_state_dict(dense.state_dict(), strict=True)
    set_gate_bias(sparse, -0.5)
    gated = sparse(*inputs, **arguments)[0]
    assert (gated - expected).abs().max() > 0.1
    assert torch.equal(pickle.loads(pickle.dumps(sparse))(*inputs, **arguments)[0], gated)


def test_the_models_own_scale_and_dropout_apply(ids):
    dense = build(
        "gpt2", scale_attn_by_inverse_layer_idx=True, attn_pdrop=1.0, resid_pdrop=0.0, embd_pdrop=0.0
    )
    dense.set_attn_implementation("eager")
    sparse = convert(copy.deepcopy(dense))
    for training in (False, True):
        torch.testing.assert_close(sparse.train(training)(ids).logits, dense.train(training)(ids).logits)
    assert sparse.transformer.h[1].attn.sparse_gates.gate_scale == 8**-0.5


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("mask", [torch.ones_like(MASK), MASK.flip(1)])
def test_the_cache_changes_no_logit(cache, mask, ids):
    model = convert(build("gpt2"), gate_bias=0)
    settings = {
        "max_new_tokens": 4,
        "output_logits": True,
        "return_dict_in_generate": True,
        "pad_token_id": 0,
    }
    cached = model.generate(ids, attention_mask=mask, cache_implementation=cache, **settings)
    plain = model.generate(ids, attention_mask=mask, use_cache=False, **settings)
    torch.testing.assert_close(cached.logits, plain.logits)


def test_several_new_tokens_after_a_cache(ids):
    model = convert(build("gpt2"), gate_bias=0)
    cache = model(ids[:, :4]).past_key_values
    torch.testing.assert_close(model(ids[:, 4:], past_key_values=cache).logits, model(ids).logits[:, 4:])
    with record_paths(model), pytest.raises(RuntimeError, match="key-value cache"):
        model(ids[:, :1], past_key_values=cache)


@pytest.mark.parametrize("name", ["bert", "gpt2"])
def test_paths_of_a_padded_batch(name, ids):
    model = convert(build(name), gate_bias=-1)
    with record_paths(model, matrix=True) as record:
        weights = model(ids, attention_mask=MASK, output_attentions=True).attentions
    expected = count([(layer > 0).sum(1).float() for layer in weights], "ee", 7, 0) * MASK[..., None]
    assert torch.equal(record.path_matrix, expected)
    assert check_graph(model, ids, attention_mask=MASK)


def test_cross_attention(ids):
    model = convert(build("bert", is_decoder=True, add_cross_attention=True, num_hidden_layers=1))
    with record_paths(model, matrix=True) as record:
        model(ids, encoder_hidden_states=torch.randn(2, 7, 16))
    own = torch.eye(7) + 2 * torch.ones(7, 7).tril()
    assert torch.equal(record.path_matrix[0], torch.cat([torch.full((7, 7), 2.0), own], 1))


@pytest.mark.parametrize("how", ["checkpointed", pytest.param("compiled", marks=pytest.mark.slow)])
def test_a_training_step(how, ids):
    def step(call):
        torch.manual_seed(1)
        with record_paths(model) as record:
            loss = call(ids, attention_mask=MASK)[0][..., 0].sum() + record.log_path_loss + record.logit_loss
        return loss, torch.autograd.grad(loss, model.embeddings.word_embeddings.weight)

    model = convert(build("bert", hidden_dropout_prob=0.0), gate_bias=0).train()
    expected = step(model)
    if how == "checkpointed":
        model.gradient_checkpointing_enable()
    call = torch.compile(model, fullgraph=True, backend="aot_eager") if how == "compiled" else model
    torch.testing.assert_close(step(call), expected, rtol=1e-4, atol=1e-4)


def test_a_model_that_shares_the_config_stays_dense(ids):
    teacher = build("bert")
    expected = teacher(ids, attention_mask=MASK)[0]
    convert(type(teacher)(teacher.config), gate_bias=-5)
    torch.testing.assert_close(teacher(ids, attention_mask=MASK)[0], expected)


def test_what_is_not_supported_is_named(ids):
    with pytest.raises(TypeError, match="MPNetAttention does not use the attention interface"):
        convert(build("mpnet"))
    with pytest.raises(ValueError, match="softcap"):
        convert(build("gemma2", head_dim=8, num_key_value_heads=2))(ids)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["distilbert/distilgpt2", "google-bert/bert-base-uncased"], ids=["distilgpt2", "bert"]
)
@torch.no_grad()
def test_pretrained_logits(name, pretrained):
    kind = transformers.AutoModelForCausalLM if "gpt2" in name else transformers.AutoModelForMaskedLM
    model, tokenizer = pretrained(kind, name), pretrained(transformers.AutoTokenizer, name)
    inputs = tokenizer(
        "A ball that falls through the air speeds up until drag balances its weight.", return_tensors="pt"
    )
    expected = model(**inputs).logits
    torch.testing.assert_close(convert(model)(**inputs).logits, expected, rtol=1e-5, atol=1e-4)
    if "gpt2" not in name:
        with record_paths(model.bert) as record:
            model.bert(torch.randint(1000, 2000, (1, 512)))
        assert record.log_path_loss.item() == pytest.approx(math.log(512) + 12 * math.log(12 * 512 + 1))
