"""Checkpoints as they are published: with towers, further heads, and experts in two forms."""

import copy
import json
import re
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tailrace_engine.models.loader import load_model
from tailrace_engine.settings import EngineSettings
from tailrace_engine.worker.model_card import draft_card
from tailrace_kernels.cpu import CpuOps
from tailrace_shared.errors import StartupError
from tests.support import checkpoints
from tests.support.checkpoints import edit_json, edit_tensors, find, oracle_logits, save
from tests.support.engines import all_logits, random_tokens
from tests.support.families import FAMILIES, VOCAB

TOKENS = random_tokens(60, VOCAB)
SIGLIP = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
# For each family: the type of its multimodal model, that model's vision config, and its towers.
WRAPPERS = {
    "qwen3.5": ("qwen3_5", QWEN_VISION, "visual"),
    "qwen3.5-moe": ("qwen3_5_moe", QWEN_VISION, "visual"),
    "gemma3": ("gemma3", SIGLIP, "multi_modal_projector, vision_tower"),
    "gemma4-shared-kv": (
        "gemma4",
        SIGLIP | {"num_key_value_heads": 2},
        "embed_vision, vision_tower",
    ),
    "gemma4": ("gemma4_unified", {"mm_embed_dim": 16, "output_proj_dims": 16}, "embed_vision"),
}


def logits(folder):
    return all_logits(load_model(find(folder), CpuOps(1)), TOKENS)


def save_wrapper(folder, family):
    """Return Transformers' logits for the text."""
    model_type, vision, _ = WRAPPERS[family]
    text = copy.deepcopy(FAMILIES[family][1]) | {"initializer_range": 0.2, "eos_token_id": 9}
    tied = text.get("tie_word_embeddings", "gemma" in family)
    config = transformers.AutoConfig.for_model(
        model_type, text_config=text, vision_config=vision, tie_word_embeddings=tied
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config, **checkpoints.EAGER)
    checkpoints.perturb(model)
    model.save_pretrained(folder)
    checkpoints.save_tokenizer(folder)
    with torch.no_grad():
        return model.eval()(input_ids=torch.tensor([TOKENS]), use_cache=False).logits[0]


@pytest.mark.parametrize("family", WRAPPERS)
def test_the_text_model_is_served_and_the_towers_are_named(tmp_path, caplog, family):
    want = save_wrapper(tmp_path, family)
    torch.testing.assert_close(logits(tmp_path), want, atol=1e-3, rtol=0)
    [warning] = [record.message for record in caplog.records if record.name.startswith("tailrace")]
    assert f"Tailrace leaves out {WRAPPERS[family][2]}" in warning
    (tmp_path / "generation_config.json").unlink()
    assert 9 in draft_card(find(tmp_path), EngineSettings()).eos_token_ids


def test_keys_are_checked_in_both_configs(tmp_path, caplog):
    save_wrapper(tmp_path, "qwen3.5")
    path = tmp_path / "config.json"
    text = json.loads(path.read_text())["text_config"]
    edit_json(path, outer_novelty=1, text_config=text | {"inner_novelty": 1})
    logits(tmp_path)
    assert "inner_novelty, outer_novelty, which Tailrace ignores" in caplog.text
    edit_json(path, text_config=text | {"hidden_act": "relu"})
    with pytest.raises(StartupError, match="hidden_act 'relu'"):
        logits(tmp_path)


@pytest.mark.parametrize(
    "family", ["qwen3-moe", "qwen3.5-moe", "mixtral", "granite-moe", "nemotron-h", "deepseek-v3"]
)
def test_experts_may_be_stored_one_by_one_or_fused(tmp_path, family):
    published = save(tmp_path / "published", family)
    fused = save(tmp_path / "fused", family, save_original_format=False)
    names = [set(load_file(each / "model.safetensors")) for each in (published, fused)]
    assert names[0] != names[1]
    assert torch.equal(logits(published), logits(fused))


def test_a_missing_or_further_expert_is_named(tmp_path):
    name = "model.layers.0.mlp.experts.6.up_proj.weight"
    further = name.replace(".6.", ".7.")
    edit_tensors(save(tmp_path, "qwen3-moe"), lambda all_: all_.update({further: all_[name] + 1}))
    with pytest.raises(StartupError, match=re.escape(further)):
        logits(tmp_path)
    edit_tensors(tmp_path, lambda all_: all_.pop(name))
    with pytest.raises(StartupError, match=r"no tensor layers\.0\.mlp\.experts\.6\.up_proj"):
        logits(tmp_path)


@pytest.mark.parametrize(
    ("family", "name", "left_out"),
    [
        ("qwen3.5", "mtp.fc.weight", "mtp"),
        ("deepseek-v3", "model.layers.2.eh_proj.weight", "parts of layers"),
        ("glm4-moe-lite", "model.layers.2.enorm.weight", "parts of layers"),
        ("gemma4-shared-kv", "model.layers.4.self_attn.k_proj.weight", "parts of layers"),
    ],
)
def test_a_part_that_text_does_not_need_is_left_out(tmp_path, caplog, family, name, left_out):
    want = logits(save(tmp_path, family))
    edit_tensors(tmp_path, lambda tensors: tensors.update({name: torch.ones(3, 3)}))
    assert torch.equal(logits(tmp_path), want)
    assert f"Tailrace leaves out {left_out}." in caplog.text


def test_longrope_is_fixed_by_the_context_and_not_by_the_batch(tmp_path, caplog):
    short = TOKENS[:20]
    checkpoint = find(save(tmp_path, "phi3-longrope"))
    within_original = all_logits(load_model(checkpoint, CpuOps(1), max_model_len=32), short)
    torch.testing.assert_close(within_original, oracle_logits(tmp_path, short), atol=1e-3, rtol=0)
    assert "longrope" not in caplog.text

    model = load_model(checkpoint, CpuOps(1))
    assert torch.equal(all_logits(model, short), all_logits(model, TOKENS)[:20])
    assert "--max-model-len 32" in caplog.text


def test_deepseeks_copy_of_its_code_is_not_run(tmp_path, caplog):
    auto_map = {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}
    edit_json(save(tmp_path, "deepseek-v3") / "config.json", auto_map=auto_map)
    logits(tmp_path)
    assert "which is not run" in caplog.text
    with pytest.raises(StartupError, match="custom code"):
        load_model(replace(find(tmp_path), trust_remote_code=True), CpuOps(1))
