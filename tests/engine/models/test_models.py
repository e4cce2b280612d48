"""Each family gives Transformers' logits, and start-up refuses what a family cannot run."""

import random
import re
from contextlib import contextmanager
from functools import cache

import pytest
import torch
from safetensors.torch import load_file

from tailrace_engine.models import registry
from tailrace_engine.models.config import load_config
from tailrace_engine.models.footprint import measure_footprint
from tailrace_engine.models.loader import load_model
from tailrace_kernels.backends import load_ops
from tailrace_kernels.reference import ReferenceOps
from tailrace_shared.errors import StartupError
from tests.support.checkpoints import (
    SMOL,
    cached,
    edit_json,
    edit_tensors,
    find,
    oracle_logits,
    save,
    save_model,
)
from tests.support.engines import all_logits, random_tokens
from tests.support.families import FAMILIES, VOCAB, YARN
from tests.support.vision import VISION_FAMILIES

TOKENS = random_tokens(130, VOCAB)
TOLERANCE = 1e-3
REAL_TOKENS = random_tokens(50, 30000)
both_back_ends = pytest.mark.parametrize("backend", ["cpu", "reference"])


def load(model, backend="cpu", **options):
    return load_model(find(model), load_ops(backend, 2), **options)


def error(model, want, tokens=TOKENS):
    return float((all_logits(model, tokens) - want).abs().max())


@cache
def real_oracle(name):
    return oracle_logits(cached(name), REAL_TOKENS)


@both_back_ends
@pytest.mark.parametrize("name", [SMOL, "openai-community/gpt2"])
def test_real_models(name, backend):
    want = real_oracle(name)
    assert error(load(name, backend), want, REAL_TOKENS) < TOLERANCE


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(tmp_path, family):
    want = oracle_logits(save(tmp_path, family), TOKENS)
    assert error(load(tmp_path, "cpu"), want) < TOLERANCE
    assert error(load(tmp_path, "reference"), want) < TOLERANCE


@pytest.mark.parametrize("family", [name for name in FAMILIES if not re.search("gpt2|longr", name)])
def test_drawn_shapes(tmp_path, family):
    pick = random.Random(family)
    model_type, values = FAMILIES[family]
    num_heads = pick.choice([1, 3, 5])
    drawn = {
        "hidden_size": num_heads * pick.choice([6, 18, 34]),
        "num_attention_heads": num_heads,
        "num_key_value_heads": pick.choice([1, num_heads]),
        "tie_word_embeddings": pick.random() < 0.5 and model_type != "nemotron_h",
    }
    if "kv_lora_rank" in values:
        drawn["num_key_value_heads"] = num_heads
    for key in "sliding_window", "linear_key_head_dim", "moe_intermediate_size", "ssm_state_size":
        if key in values:
            drawn[key] = pick.choice([2, 3, 17, 33])
    want = oracle_logits(save_model(tmp_path, model_type, values | drawn), TOKENS)
    assert error(load(tmp_path), want) < TOLERANCE


@pytest.mark.parametrize("method", ["int8", "int4"])
@pytest.mark.parametrize("family", ["qwen3.5-moe", "gemma4-shared-kv", "gpt-oss", "deepseek-v3"])
def test_quantized_families_agree_across_back_ends(tmp_path, family, method):
    save(tmp_path, family)
    want = all_logits(load(tmp_path, "reference", quantization=method), TOKENS)
    plain = all_logits(load(tmp_path), TOKENS)
    got = all_logits(load(tmp_path, quantization=method), TOKENS)
    # The median, because rounded activations can tip a close choice of experts. With int4 they have
    # 8 bits, whose error is about a fourteenth of the weights'.
    share = {"int8": 1 / 10, "int4": 1 / 5}[method]
    assert (got - want).abs().median() < share * (plain - want).abs().median()


def test_every_registered_class_has_a_tiny_checkpoint():
    tested = {registry.FAMILIES[model_type] for model_type, _ in FAMILIES.values()}
    text_types = [f"{family.model_type}_text" for family in VISION_FAMILIES.values()]
    tested |= {registry.FAMILIES[each] for each in text_types if each in registry.FAMILIES}
    assert tested == set(registry.FAMILIES.values())


@pytest.mark.parametrize("family", FAMILIES)
def test_the_footprint_needs_no_weights_and_matches_the_loaded_model(tmp_path, family):
    model = load(save(tmp_path, family))
    weights = tmp_path / "model.safetensors"
    matrix_bytes = sum(
        tensor.nbytes
        for name, tensor in load_file(weights).items()
        if tensor.ndim > 1 and not re.search(r"_bias$|conv(1d)?\.weight", name)
    )
    weights.unlink()
    footprint = measure_footprint(load_config(find(tmp_path)))
    if "kv_lora_rank" in FAMILIES[family][1]:  # the absorbed form has matrices of its own
        assert matrix_bytes < footprint.weight_bytes(torch.float32) < 1.1 * matrix_bytes
    else:
        assert footprint.weight_bytes(torch.float32) == matrix_bytes
    assert footprint.cache_specs == model.cache_specs


def test_the_footprint_does_not_depend_on_rope(tmp_path):
    def footprint():
        return measure_footprint(load_config(find(tmp_path)), "int8")

    save(tmp_path, "qwen3")
    want = footprint()
    for_each_layer_type = {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}
    edit_json(tmp_path / "config.json", rope_parameters=for_each_layer_type)
    assert footprint() == want


@pytest.mark.parametrize("family", ["llama3", "gpt2"])
def test_only_the_last_layer_skips_unwanted_tokens_and_only_after_its_qkv(tmp_path, family):
    class SpyOps(ReferenceOps):
        is_skipping = False

        @contextmanager
        def skip_unneeded(self, wanted):
            self.is_skipping = wanted is not None
            yield
            self.is_skipping = False

        def linear(self, *arguments):
            skipped.append(self.is_skipping)
            return super().linear(*arguments)

    skipped = []
    all_logits(load_model(find(save(tmp_path, family)), SpyOps()), TOKENS[:5])
    first_layer = [False, False, False, False]  # QKV, the attention's output, up and down
    last_layer = [False, True, True, True]
    assert skipped == [*first_layer, *last_layer, False]


@both_back_ends
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sharded_16_bit_checkpoints(tmp_path, dtype, backend):
    save(tmp_path, "qwen2", dtype, max_shard_size="60KB")
    assert len(find(tmp_path).weight_files()) > 2
    assert error(load(tmp_path, backend), oracle_logits(tmp_path, TOKENS)) < TOLERANCE


def test_dtype_rounds_the_weights(tmp_path):
    rounded_on_loading = load(save(tmp_path / "a", "llama3"), dtype=torch.bfloat16)
    rounded_on_disk = load(save(tmp_path / "b", "llama3", torch.bfloat16))
    # The norms stay in float32, so only the matrices can be compared.
    ids = torch.arange(VOCAB, dtype=torch.int32)
    hidden = rounded_on_disk.embed_tokens(ids)
    assert torch.equal(rounded_on_loading.embed_tokens(ids), hidden)
    assert torch.equal(rounded_on_loading.lm_head(hidden), rounded_on_disk.lm_head(hidden))


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("llama2-linear", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}),
        ("llama3", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}),
        ("llama3.1", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}),
        ("mistral", {"sliding_window": None}),
        ("mistral", {"sliding_window": 22}),
        ("qwen2-windowed", {"layer_types": ["sliding_attention"] * 2}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": False}),
        ("qwen3-yarn", {"rope_parameters": {**YARN, "attention_factor": 1.0}}),
        ("phi3", {"rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 1.0}}),
        (
            "phi3-longrope",
            {"max_position_embeddings": 140, "original_max_position_embeddings": 140},
        ),
        ("smollm3", {"no_rope_layers": [1, 1]}),
        ("olmo3", {"sliding_window": 8}),
        ("granite", {"embedding_multiplier": 1.0}),
        ("granite", {"residual_multiplier": 1.0}),
        ("granite", {"attention_multiplier": 12**-0.5}),
        ("granite", {"logits_scaling": 1.0}),
        ("gemma2", {"attn_logit_softcapping": None}),
        ("gemma2", {"final_logit_softcapping": None}),
        ("gemma3", {"query_pre_attn_scalar": 20}),
        ("gemma4", {"final_logit_softcapping": None}),
        ("gemma4-moe", {"top_k_experts": 3}),
        ("qwen3-moe", {"norm_topk_prob": True}),
        ("qwen3-next", {"norm_topk_prob": False}),
        ("gpt-oss", {"swiglu_limit": 7.0}),
        ("gpt-oss", {"swiglu_alpha": 1.0}),
        ("granite4", {"time_step_limit": [0.0, 1000.0]}),
        ("granite4", {"position_embedding_type": "rope"}),
        ("nemotron-h", {"topk_group": 3}),
        ("nemotron-h", {"routed_scaling_factor": 1.0}),
        ("deepseek-v3", {"rope_interleave": False}),
        ("deepseek-v3", {"rope_parameters": YARN}),
        ("glm4-moe-lite", {"norm_topk_prob": True}),
    ],
)
def test_the_comparison_notices_a_changed_config(tmp_path, family, change):
    want = oracle_logits(save(tmp_path, family), TOKENS)
    edit_json(tmp_path / "config.json", **change)
    assert error(load(tmp_path), want) > 50 * TOLERANCE


@pytest.mark.parametrize("family", ["qwen2", "llama-biased", "gpt2"])
def test_the_comparison_notices_missing_biases(tmp_path, family):
    want = oracle_logits(save(tmp_path, family), TOKENS)

    def zero_biases(tensors):
        for name, tensor in tensors.items():
            if name.endswith("bias"):
                tensor.zero_()

    edit_tensors(tmp_path, zero_biases)
    assert error(load(tmp_path), want) > 50 * TOLERANCE


def test_the_comparison_notices_missing_qk_norms(tmp_path):
    want = oracle_logits(save(tmp_path, "qwen3"), TOKENS)

    def drop_qk_norms(tensors):
        for name in list(tensors):
            if name.endswith(("q_norm.weight", "k_norm.weight")):
                del tensors[name]

    edit_tensors(tmp_path, drop_qk_norms)
    edit_json(tmp_path / "config.json", model_type="llama")
    assert error(load(tmp_path), want) > 50 * TOLERANCE


@pytest.mark.parametrize("family", ["mistral", "qwen2", "qwen3"])
def test_an_option_that_only_another_family_has_is_not_applied(tmp_path, caplog, family):
    edit_json(save(tmp_path, family) / "config.json", mlp_bias=True)
    assert error(load(tmp_path), oracle_logits(tmp_path, TOKENS)) < TOLERANCE
    assert "lacks" not in caplog.text


def test_a_config_in_the_older_rope_scaling_form(tmp_path):
    want = oracle_logits(save(tmp_path, "llama3.1"), TOKENS)
    scaling = dict(FAMILIES["llama3.1"][1]["rope_parameters"])
    theta = scaling.pop("rope_theta")
    edit_json(
        tmp_path / "config.json", rope_parameters=None, rope_theta=theta, rope_scaling=scaling
    )
    assert error(load(tmp_path), want) < TOLERANCE


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}, "MambaForCausalLM.*impl"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantized with hqq"),
        ({"hidden_act": "relu"}, "hidden_act 'relu'"),
        ({"rope_parameters": {"rope_type": "spiral", "factor": 2.0}}, "scaling 'spiral'"),
        ({"layer_types": ["linear_attention"] * 2}, "layer_types has 'linear_attention'"),
        ({"num_key_value_heads": 4}, "6 heads cannot share 4 KV heads"),
        ({"intermediate_size": 2**30}, r"weights need 8\d\d\.\d GiB of memory, and .* available"),
        ({"intermediate_size": 64}, "gate_proj.weight has the shape"),
        ({"num_hidden_layers": 3}, "no tensor layers.2"),
        ({"hidden_size": "wide"}, "config.json is not valid"),
    ],
)
def test_what_cannot_run_is_refused_by_name(tmp_path, change, message):
    edit_json(save(tmp_path, "llama3") / "config.json", **change)
    with pytest.raises(StartupError, match=message):
        load(tmp_path)


def test_damaged_and_missing_weights_are_named(tmp_path):
    weights = save(tmp_path, "llama3") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(StartupError, match="download it again"):
        load(tmp_path)
    weights.unlink()
    with pytest.raises(StartupError, match="only safetensors"):
        load(tmp_path)
