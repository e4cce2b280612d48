"""Checkpoints that are already quantized, against Transformers on their dequantized weights."""

import json

import pytest
import torch

from tailrace_engine.core.build import build_core
from tailrace_engine.fingerprint import fingerprints
from tailrace_engine.layers.shard import Shard
from tailrace_engine.loading.files.find import find_tensors
from tailrace_engine.loading.quantized.scheme import find_scheme
from tailrace_engine.loading.weights import Weights
from tailrace_engine.models.config import raw_config
from tailrace_engine.models.loader import load_model
from tailrace_engine.settings import EngineSettings
from tailrace_kernels.backends import load_ops
from tailrace_shared.errors import StartupError
from tests.engine.quantized import packers
from tests.engine.quantized.packers import Compressed, Gptq, is_projection, save_pair
from tests.support.checkpoints import edit_json, edit_tensors, find, oracle_logits, save_model
from tests.support.engines import all_logits, random_tokens
from tests.support.families import FAMILIES, VOCAB

TOKENS = random_tokens(24, VOCAB)
WHOLE_GROUPS = {
    "hidden_size": 128,
    "num_attention_heads": 4,
    "head_dim": 32,
    "intermediate_size": 192,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
DOWN = "model.layers.0.mlp.down_proj"
PACKERS = {
    "GPTQ": Gptq(4, 128),
    "GPTQ desc_act": Gptq(4, 32, desc_act=True),
    "GPTQ groups of 16": Gptq(4, 16, checkpoint_format="gptq_v2"),
    "GPTQ 8 by channel": Gptq(8, -1),
    "GPTQ 3": Gptq(3, 64),
    "GPTQ 2": Gptq(2, 64),
    "AWQ": packers.Awq(),
    "W4A16": Compressed("W4A16", "pack-quantized", group_size=64),
    "W4A16 with zeros": Compressed("W4A16_ASYM", "pack-quantized", group_size=32),
    "W6A16": Compressed("W6A16", "pack-quantized", group_size=64),
    "W8A16": Compressed("W8A16", "pack-quantized", group_size=64, symmetric=False),
    "W8A8": Compressed("W8A8", "int-quantized"),
    "FP8 by tensor": Compressed("FP8", "float-quantized"),
    "FP8 by channel": Compressed("FP8_DYNAMIC", "float-quantized"),
    "FP8 by block": Compressed("FP8_BLOCK", "float-quantized"),
    "FP8 of Transformers": packers.BlockFp8(),
    "NVFP4": Compressed("NVFP4", "nvfp4-pack-quantized"),
    "NVFP4 of ModelOpt": packers.ModelOpt(),
    "MXFP4": Compressed("MXFP4A16", "mxfp4-pack-quantized"),
    "MXFP8": Compressed("MXFP8A16", "mxfp8-quantized"),
}


def save_plain(folder, family):
    model_type, values = FAMILIES[family]
    sizes = {key: size for key, size in WHOLE_GROUPS.items() if key in values or key == "head_dim"}
    if "kv_lora_rank" in values:
        sizes = {key: size for key, size in sizes.items() if key != "head_dim"}
        sizes["num_key_value_heads"] = sizes["num_attention_heads"]
    return save_model(folder, model_type, values | sizes)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return save_plain(tmp_path_factory.mktemp("plain"), "qwen2")


def save_quantized(plain, root, name, wanted=is_projection):
    packer = PACKERS[name]
    return save_pair(plain, root, lambda name: packer if wanted(name) else None, packer.config)


def load(folder, backend="cpu", **options):
    return load_model(find(folder), load_ops(backend, 2), **options)


def assert_scores_as_unpacked(quantized, unpacked):
    want = oracle_logits(unpacked, TOKENS)
    exact = all_logits(load(quantized, "reference"), TOKENS)
    torch.testing.assert_close(exact, want, atol=2e-3, rtol=0)
    native = load(quantized)
    got = all_logits(native, TOKENS)
    # The native kernels round activations, which can also tip a close choice of experts.
    assert ((got - want).norm(dim=1) / want.norm(dim=1)).median() < 0.08
    assert torch.equal(all_logits(native, TOKENS, chunk=1), got)


@pytest.mark.parametrize("name", PACKERS)
def test_every_format(plain, tmp_path, name):
    assert_scores_as_unpacked(*save_quantized(plain, tmp_path, name))


@pytest.mark.parametrize(
    ("family", "name"),
    [("mixtral", "GPTQ desc_act"), ("qwen3-moe", "AWQ"), ("deepseek-v3", "FP8 by block")],
)
def test_experts_and_latent_attention(tmp_path, family, name):
    plain = save_plain(tmp_path / "plain", family)
    assert_scores_as_unpacked(*save_quantized(plain, tmp_path, name))


def test_gpt_oss_in_mxfp4(tmp_path):
    packer = packers.GptOssMxfp4()
    plain = save_plain(tmp_path / "plain", "gpt-oss")
    pair = save_pair(plain, tmp_path, lambda name: name.endswith("_proj") and packer, packer.config)
    assert_scores_as_unpacked(*pair)


def test_each_module_may_have_its_own_format_or_none(tmp_path):
    by_module = {
        "q_proj": "NVFP4",
        "v_proj": "FP8 by channel",
        "in_proj_qkv": "W4A16",
        "gate_proj": "W8A8",
        "up_proj": "MXFP4",
        "gate": "FP8 by tensor",
        "embed_tokens": "W8A16",
        "lm_head": "W4A16 with zeros",
    }
    own = {module: PACKERS[name] for module, name in by_module.items()}
    config = packers.compressed_config(*own.values())
    plain = save_plain(tmp_path / "plain", "qwen3.5-moe")
    pair = save_pair(plain, tmp_path, lambda name: own.get(name.split(".")[-2]), config)
    assert_scores_as_unpacked(*pair)


@pytest.mark.parametrize("name", ["GPTQ", "GPTQ desc_act", "FP8 by block", "NVFP4"])
def test_a_rank_gets_its_own_columns_even_from_within_a_group(plain, tmp_path, name):
    def read(folder, shard):
        checkpoint = find(folder)
        scheme = find_scheme(checkpoint, raw_config(checkpoint))
        weights = Weights(find_tensors(checkpoint), None, scheme=scheme)
        name = "layers.0.mlp.down_proj.weight"
        return weights.matrix(name, 128, 192, range(3, 70), shard.part(192))

    quantized, unpacked = save_quantized(plain, tmp_path, name)
    for shard in Shard(0, 8), Shard(5, 8), Shard(1, 2):
        torch.testing.assert_close(read(quantized, shard).restore(), read(unpacked, shard))


def test_the_flag_may_name_the_checkpoints_own_method_and_no_other(plain, tmp_path):
    folder, _ = save_quantized(plain, tmp_path, "AWQ")
    want = all_logits(load(folder), TOKENS)
    assert torch.equal(all_logits(load(folder, quantization="awq_marlin"), TOKENS), want)
    prints = [
        fingerprints(find(folder), EngineSettings(quantization=each)) for each in (None, "awq")
    ]
    assert prints[0] == prints[1]
    for other in "gptq", "int4", "fp8":
        with pytest.raises(StartupError, match=f"{other} does not fit .* quantized with awq"):
            load(folder, quantization=other)


@pytest.mark.parametrize("name", ["GPTQ", "NVFP4 of ModelOpt"])
def test_an_older_tools_own_config_file_is_read(plain, tmp_path, name):
    folder, unpacked = save_quantized(plain, tmp_path, name)
    config = {key: value for key, value in PACKERS[name].config.items() if key != "quant_method"}
    edit_json(folder / "config.json", quantization_config=None)
    if name == "GPTQ":
        (folder / "quantize_config.json").write_text(json.dumps(config))
    else:
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": config}))
    assert_scores_as_unpacked(folder, unpacked)


def test_what_is_not_applied_is_named(plain, tmp_path, caplog):
    folder, _ = save_quantized(plain, tmp_path, "FP8 by tensor")
    config = PACKERS["FP8 by tensor"].config | {"novelty": 3}
    edit_json(folder / "config.json", quantization_config=config)
    load(folder)
    assert "also rounds activations" in caplog.text
    assert "quantization_config has novelty, which" in caplog.text


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("GPTQ", {"quant_method": "bitsandbytes"}, "quantized with bitsandbytes, which is not"),
        ("GPTQ", {"checkpoint_format": "marlin"}, "sets checkpoint_format to 'marlin'"),
        ("GPTQ", {"rotation": "hadamard"}, "sets rotation"),
        ("GPTQ", {"bits": "four"}, "whole numbers"),
        ("AWQ", {"version": "gemv"}, "sets version to 'gemv'"),
        ("AWQ", {"group_size": 32}, r"proj.scales has the shape .* does not fit"),
        ("W4A16", {"transform_config": {"config_groups": {}}}, "sets transform_config, which"),
        ("W4A16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("NVFP4 of ModelOpt", {"quant_algo": "W4A8_AWQ"}, "sets quant_algo to 'W4A8_AWQ'"),
    ],
)
def test_a_config_that_would_be_misread_is_refused(plain, tmp_path, name, changes, message):
    folder, _ = save_quantized(plain, tmp_path, name)
    edit_json(folder / "config.json", quantization_config=PACKERS[name].config | changes)
    with pytest.raises(StartupError, match=message):
        load(folder)


@pytest.mark.parametrize(
    ("name", "key", "change", "message"),
    [
        ("GPTQ", "qweight", lambda tensor: tensor[1:], "has the shape"),
        ("GPTQ", "qzeros", None, "check that it is complete"),
        ("GPTQ", "g_idx", lambda tensor: tensor + 1, "names a group"),
        ("AWQ", "qweight", lambda tensor: tensor.T, "has the shape"),
        ("W4A16", "weight_scale", lambda tensor: tensor[:100], "has the shape"),
        ("W4A16", "weight_shape", lambda tensor: -tensor, "has the shape"),
        ("W8A8", "weight", lambda tensor: tensor.float(), "is float32, where"),
        ("FP8 by block", "weight", lambda tensor: tensor.to(torch.float8_e5m2), "is float8_e5m2"),
        ("FP8 by block", "weight_scale", None, "is float8_e4m3fn"),
        ("NVFP4", "weight_scale", lambda tensor: tensor[:, :2], "has the shape"),
    ],
)
def test_a_wrong_tensor_is_refused_by_name(plain, tmp_path, name, key, change, message):
    def edit(tensors):
        tensor = tensors.pop(f"{DOWN}.{key}")
        if change:
            tensors[f"{DOWN}.{key}"] = change(tensor).contiguous()

    folder, _ = save_quantized(plain, tmp_path, name)
    edit_tensors(folder, edit)
    with pytest.raises(StartupError, match=rf"layers.0.mlp.down_proj.\w+.*{message}"):
        load(folder)


def test_a_tensor_that_no_decoder_reads_is_refused(plain, tmp_path):
    folder, _ = save_quantized(plain, tmp_path, "NVFP4 of ModelOpt")
    edit_tensors(
        folder, lambda tensors: tensors.update({f"{DOWN}.pre_quant_scale": torch.ones(192)})
    )
    with pytest.raises(StartupError, match="pre_quant_scale, which the model"):
        load(folder)


def test_transformers_code_takes_no_quantized_checkpoint(plain, tmp_path):
    folder, _ = save_quantized(plain, tmp_path, "AWQ")
    with pytest.raises(StartupError, match="quantized with awq cannot run on Transformers' code"):
        build_core(find(folder), EngineSettings(model_impl="transformers"))
