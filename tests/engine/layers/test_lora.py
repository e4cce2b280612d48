"""LoRA adapters are served as PEFT serves them, or are refused by name."""

import dataclasses
import itertools
import shutil

import peft
import pytest
import torch
from peft.tuners.tuners_utils import check_target_module_exists

from tailrace_engine.loading.adapter_config import LoraConfig
from tailrace_engine.models.loader import load_model
from tailrace_kernels.backends import load_ops
from tailrace_shared.errors import StartupError
from tests.support.adapters import adapted_logits, save_adapter, save_dense_adapter
from tests.support.checkpoints import edit_json, edit_tensors, find, save
from tests.support.engines import all_logits, random_tokens
from tests.support.families import VOCAB
from tests.support.rounded import save_rounded

TOKENS = random_tokens(40, VOCAB)
WEIGHTS = "adapter_model.safetensors"


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(("family", "target"), [("qwen2", "v_proj"), ("gpt2", "c_attn")])
def test_logits_match_peft_and_the_base_model_is_untouched(tmp_path, backend, family, target):
    folder = save(tmp_path / "model", family)
    ops = load_ops(backend, 1)
    options = {"r": 3, "use_rslora": True, "alpha_pattern": {target: 9}, "target_modules": [target]}
    adapters = [
        save_adapter(folder, tmp_path / "a"),
        save_adapter(folder, tmp_path / "b", seed=1, **options),
    ]
    model = load_model(find(folder), ops, adapters=[str(adapter) for adapter in adapters])
    plain = all_logits(load_model(find(folder), ops), TOKENS)
    assert torch.equal(all_logits(model, TOKENS), plain)
    for number, adapter in enumerate(adapters, 1):
        want = adapted_logits(folder, adapter, TOKENS)
        assert (want - plain).abs().max() > 0.1
        torch.testing.assert_close(
            all_logits(model, TOKENS, adapter=number), want, atol=1e-3, rtol=0
        )


@pytest.mark.parametrize(
    "family",
    [
        *("phi3", "olmo3", "gemma4-shared-kv", "gpt-oss", "mixtral", "qwen3-moe", "qwen3.5-moe"),
        *("qwen3-next", "granite4", "nemotron-latent-moe", "lfm2", "deepseek-v3"),
    ],
)
def test_every_kind_of_layer_takes_an_adapter(tmp_path, family):
    folder = save(tmp_path / "model", family)
    adapter = save_dense_adapter(folder, tmp_path / "adapter")
    model = load_model(find(folder), load_ops("cpu", 1), adapters=[str(adapter)])
    want = adapted_logits(folder, adapter, TOKENS)
    assert (want - all_logits(model, TOKENS)).abs().max() > 0.1
    torch.testing.assert_close(all_logits(model, TOKENS, adapter=1), want, atol=2e-3, rtol=0)


def test_an_adapter_of_the_absorbed_matrix_is_refused(tmp_path):
    folder = save(tmp_path / "model", "deepseek-v3")
    adapter = save_adapter(folder, tmp_path / "adapter", target_modules=["kv_b_proj"])
    with pytest.raises(StartupError, match="kv_b_proj"):
        load_model(find(folder), load_ops("cpu", 1), adapters=[str(adapter)])


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_adapters_that_cannot_be_served_are_refused(tmp_path, tiny):
    def refused(adapter, cause):
        with pytest.raises(StartupError, match=cause):
            load_model(find(tiny), load_ops("cpu", 1), adapters=[str(adapter)])

    refused(tmp_path / "nothing", "not a folder")
    refused(save_adapter(tiny, tmp_path / "a", target_modules=["lm_head"]), "lm_head")
    refused(save_adapter(save(tmp_path / "other", "qwen3"), tmp_path / "b"), "another shape")
    edit_json(tmp_path / "b" / "adapter_config.json", use_dora=True)
    refused(tmp_path / "b", "use_dora")


@pytest.fixture(scope="module")
def saved(tiny, tmp_path_factory):
    return save_adapter(tiny, tmp_path_factory.mktemp("adapter"))


@pytest.fixture
def adapter(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "adapter")


def load(model, adapter):
    return load_model(find(model), load_ops("cpu", 1), adapters=[str(adapter)])


def assert_matches_peft(model, adapter):
    got = all_logits(load(model, adapter), TOKENS, adapter=1)
    torch.testing.assert_close(got, adapted_logits(model, adapter, TOKENS), atol=1e-3, rtol=0)


@pytest.mark.parametrize(("method", "tolerance"), [("int8", 5e-3), ("int4", 0.5)])
def test_an_adapter_on_a_quantized_base_matches_peft_on_the_rounded_weights(
    tiny, saved, tmp_path, method, tolerance
):
    want = adapted_logits(save_rounded(tiny, tmp_path / "rounded", method), saved, TOKENS)
    reference = load_model(
        find(tiny), load_ops("reference", 1), adapters=[str(saved)], quantization=method
    )
    torch.testing.assert_close(all_logits(reference, TOKENS, adapter=1), want, atol=1e-3, rtol=0)

    ops = load_ops("cpu", 1)
    model = load_model(find(tiny), ops, adapters=[str(saved)], quantization=method)
    plain = all_logits(load_model(find(tiny), ops, quantization=method), TOKENS)
    assert torch.equal(all_logits(model, TOKENS), plain)
    assert (want - plain).abs().max() > 4 * tolerance
    # The native kernels also round activations, to 16 bits for int8 and to 8 for int4.
    torch.testing.assert_close(all_logits(model, TOKENS, adapter=1), want, atol=tolerance, rtol=0)


@pytest.mark.filterwarnings("ignore:The following alpha_pattern")
def test_patterns_match_the_names_that_peft_matches(tiny, tmp_path):
    alphas = {
        "^model.layers.0.self_attn.q_proj": 30,
        r"base_model\..*k_proj": 40,  # the tensors' names start so, but the modules' do not
        "_proj": 50,  # it must match from a dot, so this matches nothing
        r"layers\.1\.mlp\..*": 2,
        "up_proj": 20,
    }
    ranks = {"^model.layers.1.self_attn.v_proj": 2, "o_proj": 7}
    adapter = save_adapter(tiny, tmp_path, alpha_pattern=alphas, rank_pattern=ranks)
    assert_matches_peft(tiny, adapter)


def test_the_targets_are_those_of_peft():
    modules = [f"model.layers.{i}.{name}" for i in (0, 1, 10) for name in ("a.q_proj", "b.up_proj")]
    modules += ["layers.1.a.q_proj", "transformer.h.1.attn.c_attn"]
    choices = {
        "target_modules": [["q_proj", "c_attn"], ["proj", "b.up_proj"], modules[:3], ".*1.*q_proj"],
        "exclude_modules": [None, ["a.q_proj"], r".*\.10\..*"],
        "layers_to_transform": [None, [], 0, [1, 10]],
        "layers_pattern": [None, "layers", ["h", "blocks"]],
    }
    compared = 0
    for values in itertools.product(*choices.values()):
        options = dict(zip(choices, values, strict=True))
        try:
            theirs = peft.LoraConfig(**options)
        except ValueError:
            continue
        ours = LoraConfig("adapter", {"peft_type": "LORA", **options})
        for module in modules:
            assert ours.targets(module) == bool(check_target_module_exists(theirs, module)), module
        compared += 1
    assert compared > 50


@pytest.mark.parametrize("initialization", [True, "gaussian", "eva", "orthogonal", "mica", "nora"])
@pytest.mark.filterwarnings("ignore:.*eva_config")
def test_initializations_that_keep_the_base_are_served(tiny, adapter, initialization):
    edit_json(adapter / "adapter_config.json", init_lora_weights=initialization)
    assert_matches_peft(tiny, adapter)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *(
            ({"init_lora_weights": initialization}, f"init_lora_weights '{initialization}'")
            for initialization in (
                "olora",
                "OLoRA",
                "pissa",
                "pissa_niter_4",
                "corda",
                "loftq",
                "later",
            )
        ),
        ({"target_modules": ["q_proj"]}, "down_proj, which PEFT would not load"),
        ({"exclude_modules": ["k_proj"]}, "k_proj, which PEFT would not load"),
        ({"r": 8}, "the rank 4 .* give 8"),
        ({"alpha_pattern": {"(": 1}}, "bad value in adapter_config.json"),
        ({"lora_alpha": None}, "bad value in adapter_config.json"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"kasa_config": {"beta": 1}}, "kasa_config"),
        ({"use_a_later_variant": True}, "use_a_later_variant"),
    ],
)
def test_a_config_that_asks_for_more_than_lora_is_refused(tiny, adapter, change, message):
    edit_json(adapter / "adapter_config.json", **change)
    with pytest.raises(StartupError, match=message):
        load(tiny, adapter)


@pytest.mark.filterwarnings("ignore:Unexpected keyword")
def test_every_default_of_peft_passes_and_an_unknown_number_is_warned_of(tiny, adapter, caplog):
    config = adapter / "adapter_config.json"
    saved_keys = {field.name for field in dataclasses.fields(peft.LoraConfig)} - {"runtime_config"}
    assert all(f'"{key}"' in config.read_text() for key in saved_keys)
    edit_json(config, use_a_later_variant=False, later_group_size=16, unsloth_version="1")
    assert_matches_peft(tiny, adapter)
    assert "has later_group_size, which Tailrace ignores" in caplog.text


@pytest.mark.filterwarnings("ignore:Found missing adapter keys")
def test_missing_tensors_are_refused_unless_peft_would_start_them_at_zero(tiny, adapter, caplog):
    def drop_a_module(tensors):
        for half in "AB":
            del tensors[f"base_model.model.model.layers.1.mlp.up_proj.lora_{half}.weight"]

    edit_tensors(adapter, drop_a_module, WEIGHTS)
    with pytest.raises(StartupError, match="up_proj, which PEFT would fill at random"):
        load(tiny, adapter)
    edit_json(adapter / "adapter_config.json", init_lora_weights=True)
    assert_matches_peft(tiny, adapter)
    assert "layers.1.mlp.up_proj" in caplog.text
    edit_tensors(adapter, dict.clear, WEIGHTS)
    with pytest.raises(StartupError, match="has no tensors: save it again"):
        load(tiny, adapter)
