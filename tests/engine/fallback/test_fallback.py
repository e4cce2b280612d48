"""A family with no code of ours runs on Transformers' class, unless that would be wrong."""

import pytest
import torch

from tailrace_engine.core.build import build_core, build_model
from tailrace_engine.fallback import attention, loader
from tailrace_engine.fallback.model import TransformersModel
from tailrace_engine.layers.shard import Shard
from tailrace_engine.messages import AddRequest, Sampling
from tailrace_engine.settings import EngineSettings
from tailrace_kernels.backends import load_ops
from tailrace_shared.errors import StartupError
from tests.support.checkpoints import edit_json, edit_tensors, find, oracle_logits, save, save_model
from tests.support.engines import all_logits, generate, random_tokens
from tests.support.families import ALTERNATING, SHAPE, VOCAB

TOKENS = random_tokens(70, VOCAB)
BASE = {**SHAPE, "pad_token_id": 2}
OTHERS = {
    "cohere2": {**BASE, **ALTERNATING, "logit_scale": 0.5},
    "gemma": {**BASE, "head_dim": 20},
    "glm4": {**BASE, "head_dim": 20},
    "gpt_neox": BASE,
    "olmoe": {**BASE, "num_experts": 5, "num_experts_per_tok": 2},
    "opt": {**BASE, "ffn_dim": 50, "word_embed_proj_dim": 72, "init_std": 0.2},
    "phi": BASE,
    "starcoder2": {**BASE, "sliding_window": 9},
}


def load(folder, backend="cpu", **settings):
    ops = load_ops(backend, 1)
    return build_model(find(folder), EngineSettings(**settings), ops, None, Shard())


@pytest.mark.parametrize("model_type", OTHERS)
def test_another_family_is_chosen_by_itself_and_says_what_it_costs(tmp_path, caplog, model_type):
    want = oracle_logits(save_model(tmp_path, model_type, OTHERS[model_type]), TOKENS)
    torch.testing.assert_close(all_logits(load(tmp_path), TOKENS), want, atol=1e-3, rtol=0)
    assert "slower" in caplog.text
    assert "does not promise the same bits" in caplog.text


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("family", ["gemma2", "gemma4-shared-kv", "gpt-oss", "deepseek-v3"])
def test_caps_sinks_windows_and_narrow_values_are_applied(tmp_path, family, backend):
    want = oracle_logits(save(tmp_path, family), TOKENS)
    model = load(tmp_path, backend, model_impl="transformers")
    assert isinstance(model, TransformersModel)
    torch.testing.assert_close(all_logits(model, TOKENS), want, atol=1e-3, rtol=0)


def test_a_core_batches_caches_and_speculates(tmp_path):
    save_model(tmp_path, "starcoder2", OTHERS["starcoder2"], torch.bfloat16)
    settings = EngineSettings(
        kv_cache_dtype="float32",
        kv_cache_memory_bytes=2**20,
        max_num_batched_tokens=25,
        speculative_config='{"method": "ngram"}',
    )
    core, _ = build_core(find(tmp_path), settings)
    prompts = [TOKENS[:40] + TOKENS[own : own + 9] for own in range(3)]
    outputs = generate(core, [AddRequest(i, each, Sampling(12)) for i, each in enumerate(prompts)])
    for prompt, tokens in zip(prompts, outputs.values(), strict=True):
        assert tokens == oracle_logits(tmp_path, prompt + tokens[:-1])[-12:].argmax(-1).tolist()


def test_keys_that_the_model_does_not_declare_are_warned_of(tmp_path, caplog):
    edit_json(save_model(tmp_path, "phi", BASE) / "config.json", novelty=3, sliding_window=40)
    assert load(tmp_path).max_positions == 40
    assert "config.json has novelty, which" in caplog.text
    assert "The context is at most 40 tokens" in caplog.text


def test_quantization_rounds_the_linear_layers(tmp_path):
    want = oracle_logits(save_model(tmp_path, "phi", BASE), TOKENS)
    error = (all_logits(load(tmp_path, quantization="int8"), TOKENS) - want).abs().mean()
    assert 1e-3 < error < 0.1


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("lfm2", {}, "layer_types has 'conv'"),
        ("qwen3.5", {}, "layer_types has 'linear_attention'"),
        ("phi3-longrope", {"max_model_len": 33}, "must be at most 32: past that, .* longrope"),
        ("mixtral", {"quantization": "int8"}, "--quantization is not supported with .*experts"),
        ("llama3", {"lora_modules": ("a=b",)}, "--lora-modules is not supported"),
        ("llama3", {"tensor_parallel_size": 2}, "--tensor-parallel-size 2 is not supported"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(tmp_path, family, settings, message):
    with pytest.raises(StartupError, match=message):
        build_core(
            find(save(tmp_path, family)), EngineSettings(model_impl="transformers", **settings)
        )


def test_longropes_context_is_cut_to_where_it_is_right(tmp_path, caplog):
    assert load(save(tmp_path, "phi3-longrope"), model_impl="transformers").max_positions == 32
    assert "The context is cut to 32 tokens" in caplog.text


def test_the_comparison_finds_a_state_that_the_config_does_not_show(tmp_path, monkeypatch):
    monkeypatch.setattr(loader, "check_layer_types", lambda *_: None)
    monkeypatch.setattr(attention, "check_arguments", lambda *_: None)
    with pytest.raises(StartupError, match=r"Lfm2ForCausalLM .* other logits in chunks"):
        load(save(tmp_path, "lfm2"), model_impl="transformers")


@pytest.mark.parametrize(
    ("model_type", "values", "message"),
    [
        ("xglm", {"d_model": 72, "attention_heads": 3, "num_layers": 1}, "cannot be served"),
        ("bert", SHAPE, "is not causal"),
    ],
)
def test_a_model_that_is_not_a_plain_decoder_is_refused(tmp_path, model_type, values, message):
    save_model(tmp_path, model_type, values | {"vocab_size": VOCAB})
    with pytest.raises(StartupError, match=message):
        load(tmp_path)


def test_an_argument_of_attention_that_is_unknown_is_refused():
    attention.check_arguments({"position_ids": torch.ones(1), "output_attentions": False})
    with pytest.raises(attention.UnsupportedError, match="the argument position_bias"):
        attention.check_arguments({"position_bias": torch.ones(1)})


def test_tensors_and_types_are_checked(tmp_path):
    save_model(tmp_path, "phi", BASE)
    with pytest.raises(StartupError, match=r"PhiForCausalLM .* by Tailrace's own code"):
        load(tmp_path, model_impl="vllm")
    edit_tensors(tmp_path, lambda tensors: tensors.update(novelty=torch.ones(2)))
    with pytest.raises(StartupError, match="has novelty, which the model"):
        load(tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors.pop("lm_head.bias"))
    with pytest.raises(StartupError, match=r"lacks lm_head\.bias"):
        load(tmp_path)
    edit_json(tmp_path / "config.json", model_type="novel", architectures=["NovelForCausalLM"])
    with pytest.raises(StartupError, match="the architecture NovelForCausalLM is not supported"):
        load(tmp_path)
