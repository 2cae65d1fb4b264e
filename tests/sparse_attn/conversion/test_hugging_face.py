import copy
import math
import pickle

import pytest
import torch

from sparse_attn import check_graph, convert, record_paths, set_gate_bias

from ..models import count, padding

transformers = pytest.importorskip("transformers")

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
OWN_SETTINGS = {
    "vit": {"image_size": 8, "patch_size": 4},
    "t5": {"d_kv": 4, "d_ff": 16, "num_decoder_layers": 2, "dropout_rate": 0.0},
    "gemma2": {"head_dim": 8, "num_key_value_heads": 1, "attn_logit_softcapping": 0.5, "sliding_window": 4},
    "gpt_oss": {"head_dim": 8, "num_key_value_heads": 1, "num_local_experts": 4},
    "swin": {
        "image_size": 8,
        "patch_size": 1,
        "embed_dim": 8,
        "depths": [2],
        "num_heads": [2],
        "window_size": 4,
    },
}
MASK = (~padding(7, 4)).long()


def build(name, **settings):
    settings = {**SIZES, "vocab_size": 30, "initializer_range": 0.3, **OWN_SETTINGS.get(name, {}), **settings}
    if name == "swin":
        settings = OWN_SETTINGS[name]
    if name == "gemma2":
        settings["attn_implementation"] = "eager"  # SDPA has no soft cap.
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
    dense = build(name, num_key_value_heads=1)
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
    expected = count([(layer > 0).sum(1).float() for layer in weights], "ee", 7, 0)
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


@pytest.mark.parametrize("implementation", ["eager", "sdpa", "flex_attention"])
def test_a_sibling_cannot_make_the_model_dense(implementation, ids):
    teacher = build("llama")
    student = convert(type(teacher)(teacher.config).eval(), gate_bias=0.0)
    expected = student(ids, attention_mask=MASK).logits
    teacher.set_attn_implementation(implementation)
    with torch._dynamo.config.patch(disable=True):  # Transformers would compile flex attention's mask.
        torch.testing.assert_close(student(ids, attention_mask=MASK).logits, expected)


def test_the_masks_of_flash_attention_are_never_misread(ids):
    model = build("llama")
    expected = model(ids, attention_mask=MASK).logits
    model.config._attn_implementation = "flash_attention_2"
    torch.testing.assert_close(convert(model)(ids, attention_mask=MASK).logits, expected)
    model.config._attn_implementation = "flash_attention_2"
    with pytest.raises(RuntimeError, match="cannot read the masks"):
        model(ids)


def test_a_single_layer(ids):
    model = build("llama")
    dense = model(ids, output_hidden_states=True).hidden_states
    convert(model.model.layers[1], gate_bias=0.0)
    sparse = model(ids, output_hidden_states=True).hidden_states
    assert torch.equal(sparse[1], dense[1])
    assert not torch.allclose(sparse[2], dense[2], atol=0.1)
    torch.testing.assert_close(model(ids[:, :3]).logits, model(ids).logits[:, :3])


@pytest.mark.parametrize("name", ["t5", "gemma2", "gpt_oss", "gpt2"])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_biases_caps_sinks_and_weights_get_the_stock_gradients(name, checkpointed, ids):
    def gradients(model):
        inputs = {"decoder_input_ids": ids[:, :5]} if name == "t5" else {}
        result = model(ids, attention_mask=MASK, output_attentions=True, use_cache=False, **inputs)
        weights = result.encoder_attentions if name == "t5" else result.attentions
        loss = (result[0][:, :4] * direction).sum()
        return loss, torch.autograd.grad(loss, [*model.parameters(), *weights])

    dense, direction = build(name, attn_pdrop=0.0, resid_pdrop=0.0, embd_pdrop=0.0).train(), torch.randn(4, 1)
    dense.set_attn_implementation("eager")
    sparse = convert(copy.deepcopy(dense), gates="open")
    if checkpointed:
        sparse.gradient_checkpointing_enable()
    torch.testing.assert_close(gradients(sparse), gradients(dense), rtol=1e-3, atol=1e-4)


def test_swins_shifted_windows_stay_apart():
    model = convert(build("swin"), gate_bias=0.0)
    images, dense = torch.randn(2, 3, 8, 8), build("swin")
    dense.set_attn_implementation("eager")
    hidden = dense(images, output_attentions=True).attentions[-1] < 1e-30
    weights = model(images, output_attentions=True).attentions[-1]
    assert hidden.any()
    assert weights.any()
    assert not weights[hidden].any()


def test_a_refusal_names_the_layer_and_changes_nothing():
    model = torch.nn.ModuleList([build("bert"), build("mpnet")])
    before = pickle.dumps(model[0].config), list(model.state_dict())
    with pytest.raises(TypeError, match="MPNetSelfAttention does not use the attention interface"):
        convert(model)
    assert (pickle.dumps(model[0].config), list(model.state_dict())) == before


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
