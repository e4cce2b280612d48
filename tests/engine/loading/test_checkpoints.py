"""A checkpoint is served as Transformers serves it, or is refused by name."""

import dataclasses
import json
import re
import shutil

import pytest
import torch
import transformers

from tailrace_engine.loading import config_keys
from tailrace_engine.models.loader import load_model
from tailrace_engine.models.registry import family_of
from tailrace_engine.settings import EngineSettings
from tailrace_engine.worker.model_card import draft_card
from tailrace_kernels.backends import load_ops
from tailrace_shared.errors import StartupError
from tests.support.adapters import save_adapter
from tests.support.checkpoints import edit_json, edit_tensors, find, oracle_logits, save
from tests.support.engines import all_logits, random_tokens
from tests.support.families import VOCAB

TOKENS = random_tokens(40, VOCAB)
TIED = [("qwen2", "model.embed_tokens.weight"), ("gpt2", "transformer.wte.weight")]


def load(folder, *, trust_remote_code=False, **options):
    checkpoint = find(folder, trust_remote_code=trust_remote_code)
    return load_model(checkpoint, load_ops("cpu", 1), **options)


def assert_matches(folder, want=None):
    want = oracle_logits(folder, TOKENS) if want is None else want
    model = load(folder)
    torch.testing.assert_close(all_logits(model, TOKENS), want, atol=1e-3, rtol=0)
    return model


def warnings(caplog):
    return "\n".join(each.message for each in caplog.records if each.name.startswith("tailrace"))


def add_tensors(folder, tensors):
    edit_tensors(folder, lambda stored: stored.update(tensors))


@pytest.mark.parametrize(("family", "embedding"), TIED)
def test_a_trained_head_is_used_though_the_config_says_tied(tmp_path, family, embedding):
    tied = oracle_logits(save(tmp_path, family), TOKENS)
    edit_tensors(tmp_path, lambda t: t.update({"lm_head.weight": t[embedding].flip(0)}))
    assert (oracle_logits(tmp_path, TOKENS) - tied).abs().max() > 1
    assert_matches(tmp_path)


@pytest.mark.parametrize(("family", "embedding"), TIED)
def test_a_tied_head_may_be_saved_as_a_copy_or_alone(tmp_path, family, embedding):
    save(tmp_path, family)
    edit_tensors(tmp_path, lambda t: t.update({"lm_head.weight": t[embedding].clone()}))
    model = assert_matches(tmp_path)
    table = model.wte.table if family == "gpt2" else model.embed_tokens.table
    assert model.lm_head.weight is table
    edit_tensors(tmp_path, lambda tensors: tensors.pop(embedding))
    assert_matches(tmp_path)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("llama3", "model.layers.0.self_attn.q_norm.weight"),
        ("llama3", "model.layers.2.input_layernorm.weight"),
        ("llama3", "model.layers.0.self_attn.q_proj.bias"),
        ("llama3", "model.layers.0.mlp.down_proj.weight_scale"),
        ("llama3", "model.norm.bias"),
        ("llama3", "lm_head.bias"),
        ("llama3", "score.weight"),
        ("qwen2", "model.layers.1.self_attn.o_proj.bias"),
        ("gpt2", "transformer.h.0.attn.sinks"),
    ],
)
def test_a_tensor_that_nothing_reads_is_refused(tmp_path, family, name):
    add_tensors(save(tmp_path, family), {name: torch.ones(72)})
    with pytest.raises(StartupError, match=f"has {name}, which the model"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("family", "name", "value", "is_warned_of"),
    [
        ("llama3", "model.layers.0.self_attn.rotary_emb.inv_freq", 1, False),
        ("llama3", "model.layers.0.self_attn.o_proj.bias", 0, False),
        ("llama3", "v_head.summary.weight", 1, True),
        ("gpt2", "transformer.h.0.attn.bias", 1, False),
        ("gpt2", "transformer.h.0.attn.masked_bias", 1, False),
    ],
)
def test_tensors_that_change_nothing_may_stay(tmp_path, caplog, family, name, value, is_warned_of):
    add_tensors(save(tmp_path, family), {name: torch.full([72], float(value))})
    assert_matches(tmp_path)
    assert (name in warnings(caplog)) == is_warned_of


@pytest.mark.parametrize("module", ["q_proj", "o_proj"])
def test_an_absent_bias_is_zero_and_is_warned_of(tmp_path, caplog, module):
    name = f"layers.0.self_attn.{module}.bias"
    edit_tensors(save(tmp_path, "llama-biased"), lambda tensors: tensors.pop(f"model.{name}"))
    assert_matches(tmp_path)
    assert name in warnings(caplog)


def test_two_values_for_one_tensor_are_refused(tmp_path):
    add_tensors(save(tmp_path, "llama3"), {"norm.weight": torch.ones(72)})
    with pytest.raises(StartupError, match=r"norm\.weight .* two values"):
        load(tmp_path)


def test_the_files_that_transformers_would_choose_are_loaded(tmp_path):
    folder = save(tmp_path / "shards", "llama3", max_shard_size="200KB")
    stale = oracle_logits(folder, TOKENS)
    newer = save(tmp_path / "whole", "llama3")
    add_tensors(newer, {"model.norm.weight": torch.ones(72)})
    shutil.copy(newer / "model.safetensors", folder)
    assert (oracle_logits(folder, TOKENS) - stale).abs().max() > 0.1
    assert_matches(folder)

    edit_json(folder / "config.json", transformers_weights="model.safetensors.index.json")
    assert_matches(folder, stale)
    (folder / "model.safetensors.index.json").write_text("{}")
    with pytest.raises(StartupError, match="no weight_map"):
        load(folder)


def test_an_adapter_beside_the_weights_must_be_served_by_name(tmp_path):
    base = oracle_logits(save(tmp_path, "llama3"), TOKENS)
    save_adapter(tmp_path, tmp_path)
    adapted = oracle_logits(tmp_path, TOKENS)
    assert (adapted - base).abs().max() > 0.1
    with pytest.raises(StartupError, match=r"adapter_config\.json"):
        load(tmp_path)
    model = load(tmp_path, adapters=[str(tmp_path)])
    torch.testing.assert_close(all_logits(model, TOKENS, adapter=1), adapted, atol=1e-3, rtol=0)
    (tmp_path / "adapter_model.safetensors").unlink()
    assert_matches(tmp_path, base)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"auto_map": {"AutoModelForCausalLM": "modeling_mill.MillForCausalLM"}}, "modeling_mill"),
        ({"auto_map": {"AutoConfig": "a/b--configuration_llama.MillConfig"}}, "auto_map"),
        ({"architectures": ["LlamaBidirectionalModel"]}, "LlamaBidirectionalModel"),
        ({"is_causal": False}, "is_causal"),
        ({"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 0.5}}}, "per_layer_config"),
        ({"attention_chunk_size": 8}, "attention_chunk_size"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ({"quantization_config": "fp8"}, "quantization_config must be an object"),
        ({"transformers_weights": "weights.bin"}, "transformers_weights"),
        ({"model_type": ["llama"]}, "not supported"),
    ],
)
def test_a_config_that_makes_another_model_is_refused(tiny, tmp_path, change, message):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "config.json", **change)
    with pytest.raises(StartupError, match=message):
        load(tmp_path)


def test_a_copy_of_the_familys_code_is_refused_only_where_transformers_runs_it(tmp_path, caplog):
    auto_map = {"AutoModelForCausalLM": "modeling_llama.LlamaForCausalLM"}
    edit_json(save(tmp_path, "llama3") / "config.json", auto_map=auto_map)
    assert_matches(tmp_path)
    assert "modeling_llama.LlamaForCausalLM, which is not run" in warnings(caplog)
    with pytest.raises(StartupError, match="auto_map"):
        load(tmp_path, trust_remote_code=True)


def test_a_repositorys_own_generate_is_warned_of(tmp_path, caplog):
    (save(tmp_path, "llama3") / "custom_generate").mkdir()
    (tmp_path / "custom_generate/generate.py").touch()
    load(tmp_path, trust_remote_code=True)
    assert "custom_generate/generate.py is not run" in warnings(caplog)


def test_the_keys_that_tools_leave_behind_pass_in_silence(tmp_path, caplog):
    keys = {
        "_name_or_path": "mill",
        "architectures": ["FSDPLlamaForCausalLM"],
        "auto_map": {"AutoTokenizer": ["tokenization_mill.MillTokenizer", None]},
        "is_causal": True,
        "is_llama_config": True,
        "rope_interleaved": False,
        "rope_scaling": None,
        "sliding_window": None,
        "transformers.js_config": {"kv_cache_dtype": "float16"},
        "unsloth_fixed": True,
        "unsloth_version": "2025.1",
        "use_cache": False,
    }
    edit_json(save(tmp_path, "llama3") / "config.json", **keys)
    assert_matches(tmp_path)
    assert not warnings(caplog)


def test_keys_that_transformers_ignores_too_are_warned_of(tmp_path, caplog):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 2, 2]}
    keys = {"embedding_multiplier": 12, "rope_parameters": rope, "architectures": ["YiForCausalLM"]}
    edit_json(save(tmp_path, "llama3") / "config.json", **keys)
    assert_matches(tmp_path)
    for name in "embedding_multiplier", "mrope_section", "YiForCausalLM":
        assert name in warnings(caplog)


def test_an_option_that_a_later_transformers_adds_is_refused_when_set():
    later = dataclasses.make_dataclass("Later", [("soft_cap", float, None), ("vocab_size", int, 3)])
    config_keys.check_keys({"soft_cap": None, "vocab_size": 5}, later(), family_keys=())
    with pytest.raises(StartupError, match="soft_cap to 30"):
        config_keys.check_keys({"soft_cap": 30}, later(30), family_keys=())
    config_keys.check_keys({"soft_cap": 30}, later(30), family_keys=["soft_cap"])


@pytest.mark.parametrize("family", ["llama3.1", "mistral", "qwen2-windowed", "qwen3", "gpt2"])
def test_every_key_that_transformers_asks_a_config_for_is_on_a_list(tmp_path, monkeypatch, family):
    """Transformers reads some keys that it does not declare, with getattr and a default."""
    model = transformers.AutoModelForCausalLM.from_pretrained(save(tmp_path, family))
    config_class = type(model.config)
    asked = {field.name for field in dataclasses.fields(config_class)}

    def record(config, name):
        asked.add(name)
        raise AttributeError(name)

    monkeypatch.setattr(config_class, "__getattr__", record, raising=False)
    type(model)(model.config)(torch.tensor([TOKENS]))
    assert "is_causal" in asked
    # Transformers looks for the parts of a composite model in every config.
    composite = re.compile("vision_.*|text_config|decoder|generator")
    own = [name for name in asked if not composite.fullmatch(name)]
    family_keys = family_of(config_class.model_type).config_keys
    assert not [name for name in own if not config_keys.is_known(name, family_keys)]


@pytest.mark.parametrize("model_type", ["mistral", "ministral"])
def test_mistral_with_layer_types(tmp_path, model_type):
    windowed = oracle_logits(save(tmp_path, "mistral"), TOKENS)
    layer_types = ["full_attention", "sliding_attention"]
    edit_json(tmp_path / "config.json", model_type=model_type, layer_types=layer_types)
    assert (oracle_logits(tmp_path, TOKENS) - windowed).abs().max() > 0.1
    assert_matches(tmp_path)


def test_a_window_on_a_llama_bounds_the_context(tmp_path, caplog):
    """Past the window, Transformers gives one text with its cache and another without."""
    edit_json(save(tmp_path, "llama3") / "config.json", sliding_window=48)
    assert assert_matches(tmp_path).max_positions == 48
    assert "sliding_window" in warnings(caplog)
    with pytest.raises(StartupError, match=r"sliding_window.*at most 48"):
        load(tmp_path, max_model_len=49)


def defaults(tiny, folder, generation, source="auto"):
    shutil.copytree(tiny, folder, dirs_exist_ok=True)
    (folder / "generation_config.json").write_text(json.dumps(generation))
    return draft_card(find(folder), EngineSettings(generation_config=source)).defaults


def test_do_sample_false_makes_the_default_greedy(tiny, tmp_path):
    greedy = defaults(tiny, tmp_path, {"do_sample": False, "temperature": 0.7})
    assert greedy.HasField("temperature")
    assert greedy.temperature == 0
    assert defaults(tiny, tmp_path, {"do_sample": True, "temperature": 0.7}).temperature == 0.7
    assert not defaults(tiny, tmp_path, {"do_sample": False}, "vllm").ListFields()


def test_without_a_generation_config_its_keys_come_from_config_json(tmp_path, caplog):
    edit_json(save(tmp_path, "llama3") / "config.json", repetition_penalty=1.5, num_beams=4)
    (tmp_path / "generation_config.json").unlink()
    card = draft_card(find(tmp_path), EngineSettings())
    oracle = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).generation_config
    assert card.defaults.repetition_penalty == oracle.repetition_penalty == 1.5
    assert "sets num_beams, which" in warnings(caplog)


def test_generation_keys_that_are_not_applied_are_warned_of(tiny, tmp_path, caplog):
    neutral = transformers.GenerationConfig._get_default_generation_params()
    neutral["max_length"] = 8192
    defaults(tiny, tmp_path, neutral)
    defaults(tiny, tmp_path, {"suppress_tokens": [5]}, "vllm")
    assert not warnings(caplog)
    asked = {"suppress_tokens": [5], "forced_eos_token_id": 0, "typical_p": 0.9, "a_later_one": 1}
    defaults(tiny, tmp_path, neutral | asked)
    assert all(key in warnings(caplog) for key in asked)
