"""Our forward pass against Transformers'."""

from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file

from tailrace_engine.models.loader import load_model
from tailrace_kernels.backends import load_ops
from tailrace_shared.errors import StartupError
from tests.support.checkpoints import (
    FAMILIES,
    SMOL,
    VOCAB,
    edit_json,
    edit_tensors,
    find,
    oracle_logits,
    save,
)
from tests.support.engines import all_logits, random_tokens

TOKENS = random_tokens(130, VOCAB)
TOLERANCE = 1e-3
cached_oracle = cache(lambda model, tokens: oracle_logits(model, list(tokens)))
both_back_ends = pytest.mark.parametrize("backend", ["cpu", "reference"])


def load(model, backend="cpu", **options):
    return load_model(find(model), load_ops(backend, 2), **options)


def error(model, want, tokens=TOKENS, **options):
    return float((all_logits(model, tokens, **options) - want).abs().max())


@both_back_ends
@pytest.mark.parametrize("name", [SMOL, "openai-community/gpt2"])
def test_real_models(name, backend):
    tokens = tuple(random_tokens(50, 30000))
    assert error(load(name, backend), cached_oracle(name, tokens), list(tokens)) < TOLERANCE


@both_back_ends
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(tmp_path, family, backend):
    save(tmp_path, family)
    assert error(load(tmp_path, backend), oracle_logits(tmp_path, TOKENS)) < TOLERANCE


@both_back_ends
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sharded_16_bit_checkpoints(tmp_path, dtype, backend):
    save(tmp_path, "qwen2", dtype, max_shard_size="60KB")
    assert len(find(tmp_path).weight_files()) > 2
    assert error(load(tmp_path, backend), oracle_logits(tmp_path, TOKENS)) < TOLERANCE


def test_dtype_rounds_the_weights(tmp_path):
    full, rounded = save(tmp_path / "a", "llama3"), save(tmp_path / "b", "llama3", torch.bfloat16)
    assert torch.equal(
        load(full, "reference", dtype=torch.bfloat16).lm_head.weight.weight,
        load(rounded, "reference").lm_head.weight.weight,
    )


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
    ],
)
def test_the_comparison_notices_a_changed_config(tmp_path, family, change):
    want = oracle_logits(save(tmp_path, family), TOKENS)
    edit_json(tmp_path / "config.json", **change)
    assert error(load(tmp_path), want) > 50 * TOLERANCE


@pytest.mark.parametrize("family", ["qwen2", "llama-biased", "gpt2"])
def test_the_comparison_notices_missing_biases(tmp_path, family):
    want = oracle_logits(save(tmp_path, family), TOKENS)
    tensors = load_file(tmp_path / "model.safetensors")
    zeroed = {name: t * 0 if name.endswith("bias") else t.clone() for name, t in tensors.items()}
    save_file(zeroed, tmp_path / "model.safetensors")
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
        ({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}, "MambaForCausalLM.*qwen3"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantized .awq."),
        ({"hidden_act": "relu"}, "hidden_act 'relu'"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "scaling 'dynamic'"),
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
