"""Turns a GGUF file's metadata into the config.json that Transformers would have for the model."""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from tailrace_shared.errors import StartupError
from tailrace_shared.gguf.header import Header

Config = dict[str, Any]

SLIDING = "sliding_attention"
FULL = "full_attention"
RECURRENT = "linear_attention"
REQUIRED = object()
# These only matter for images, or repeat what other keys and the tensors say.
HARMLESS = re.compile(
    r"vocab_size|rope\.dimension_sections|rope\.dimension_count_swa|attention\.value_length(_swa)?"
    r"|feed_forward_length|deepstack_mapping|n_deepstack_layers|ssm\..*|rope\.scaling\.finetuned"
)
# Any other key of the architecture must be read, or have this value.
OFF_VALUES = {"attention.causal": True, "rope.scaling.attn_factor": 1, "expert_gating_func": 1}
YARN_KEYS = {
    "rope.scaling.yarn_attn_factor": "attention_factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
}
# GGUF does not say that these two sizes of Gemma, at 27B, scale their queries in another way.
LAYERS_OF_27B = {"gemma2": 46, "gemma3": 62}
NOT_ROTATED = 1e29  # a divisor of RoPE's frequency that stands for infinity


class Keys:
    """The keys of the file's architecture. It remembers which have been read."""

    def __init__(self, header: Header) -> None:
        self.architecture = str(header.metadata.get("general.architecture"))
        self.tensors = header.tensors
        prefix = f"{self.architecture}."
        self._values = {
            key.removeprefix(prefix): value
            for key, value in header.metadata.items()
            if key.startswith(prefix)
        }
        self._unread = set(self._values)

    def __call__(self, key: str, default: Any = REQUIRED) -> Any:
        self._unread.discard(key)
        value = self._values.get(key, default)
        if value is REQUIRED:
            raise StartupError(f"the GGUF file has no key {self.architecture}.{key}")
        return shortest(value)

    def per_layer(self, key: str, count: int) -> list[Any]:
        value = self(key)
        return value if isinstance(value, list) else [value] * count

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self.tensors:
            raise StartupError(f"the GGUF file has no tensor {name}")
        return self.tensors[name].shape

    def rope_divisors(self) -> list[float] | None:
        info = self.tensors.get("rope_freqs.weight")
        if info is None:
            return None
        if info.type.name != "F32":
            raise StartupError(f"{info.name} is {info.type.name}, and must be F32")
        divisors = np.fromfile(info.path, "<f4", math.prod(info.shape), offset=info.offset)
        return [float(divisor) for divisor in divisors]

    def check_all_read(self) -> None:
        for key in sorted(self._unread):
            value = self._values[key]
            if value != OFF_VALUES.get(key, 0) and not HARMLESS.fullmatch(key):
                raise self.unsupported(key)

    def unsupported(self, key: str) -> StartupError:
        return StartupError(
            f"the GGUF file sets {self.architecture}.{key} to {self._values[key]!r}, which is not "
            "supported"
        )


def shortest(value: Any) -> Any:
    """Return 1e-05 for the float32 that is nearest to it, as its own config would have it."""
    return float(str(np.float32(value))) if isinstance(value, float) else value


def make_config(header: Header) -> Config:
    keys = Keys(header)
    if header.metadata.get("general.type", "model") != "model" or keys("pooling_type", 0):
        raise StartupError(
            "the GGUF file is an adapter, a projector or an embedder, not a language model"
        )
    if keys.architecture not in ARCHITECTURES:
        raise StartupError(
            f"GGUF files of the architecture {keys.architecture} are not supported: use the "
            f"model's safetensors, or a file of {', '.join(ARCHITECTURES)}"
        )
    config = common(keys)
    config |= ARCHITECTURES[keys.architecture](keys, config)
    keys.check_all_read()
    infos = header.tensors.values()
    bits = 8 * sum(info.size for info in infos) / sum(math.prod(info.shape) for info in infos)
    config["quantization_config"] = {"quant_method": "gguf", "bits_per_weight": round(bits, 2)}
    return {key: value for key, value in config.items() if value is not None}


def common(keys: Keys) -> Config:
    width = keys("embedding_length")
    num_heads = keys("attention.head_count")
    head_dim = keys("attention.key_length", None) or width // num_heads
    has_bfloat16 = any(info.type.name == "BF16" for info in keys.tensors.values())
    # Gemma's activations overflow float16, which is otherwise nearest to the file's own scales.
    is_bfloat16 = has_bfloat16 or keys.architecture.startswith("gemma")
    return {
        "dtype": "bfloat16" if is_bfloat16 else "float16",
        "vocab_size": keys.shape("token_embd.weight")[0],
        "hidden_size": width,
        "intermediate_size": keys("feed_forward_length", None),
        "num_hidden_layers": keys("block_count") - keys("nextn_predict_layers", 0),
        "num_attention_heads": num_heads,
        "num_key_value_heads": keys("attention.head_count_kv", num_heads),
        "head_dim": head_dim,
        "max_position_embeddings": keys("context_length"),
        "rms_norm_eps": keys("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": "output.weight" not in keys.tensors,
        "rope_parameters": rope(keys, head_dim),
    }


def rope(keys: Keys, head_dim: int) -> Config:
    parameters = {"rope_type": "default", "rope_theta": keys("rope.freq_base", 10000.0)}
    rotated = keys("rope.dimension_count", head_dim)
    if rotated != head_dim:
        parameters["partial_rotary_factor"] = rotated / head_dim
    factor = keys("rope.scaling.factor", None) or keys("rope.scale_linear", None)
    scaling = keys("rope.scaling.type", "linear" if factor else "none")
    original_context = keys("rope.scaling.original_context_length", keys("context_length"))
    divisors = keys.rope_divisors()
    if scaling == "none" and divisors and keys.architecture != "gemma4":
        # Llama 3's scaling is stored as a divisor for each frequency, which longrope can express.
        parameters |= {
            "rope_type": "longrope",
            "short_factor": divisors,
            "long_factor": divisors,
            "factor": 1.0,
            "original_max_position_embeddings": keys("context_length"),
        }
    elif scaling == "linear" and not divisors:
        parameters |= {"rope_type": "linear", "factor": factor or 1.0}
    elif scaling == "yarn" and not divisors:
        parameters |= {"rope_type": "yarn", "factor": factor}
        parameters["original_max_position_embeddings"] = original_context
        options = {name: keys(key, None) for key, name in YARN_KEYS.items()}
        parameters |= {name: value for name, value in options.items() if value is not None}
    elif scaling != "none":
        raise keys.unsupported("rope.scaling.type")
    return parameters


def local_experts(keys: Keys) -> Config:
    count = keys("expert_count", 0)
    if not count:
        return {}
    return {"num_local_experts": count, "num_experts_per_tok": keys("expert_used_count")}


def biases(keys: Keys) -> Config:
    return {
        "attention_bias": "blk.0.attn_q.bias" in keys.tensors or None,
        "mlp_bias": "blk.0.ffn_up.bias" in keys.tensors or None,
    }


def llama(keys: Keys, config: Config) -> Config:
    """Mistral and Mixtral are stored as Llama."""
    experts = local_experts(keys)
    return (
        {"model_type": "mixtral", **experts} if experts else {"model_type": "llama", **biases(keys)}
    )


def granite(keys: Keys, config: Config) -> Config:
    experts = local_experts(keys)
    own = {
        "model_type": "granitemoe" if experts else "granite",
        "attention_multiplier": keys("attention.scale", config["head_dim"] ** -0.5),
        "embedding_multiplier": keys("embedding_scale", 1.0),
        "residual_multiplier": keys("residual_scale", 1.0),
        "logits_scaling": keys("logit_scale", 1.0),
        **biases(keys),
        **experts,
    }
    if keys("expert_shared_feed_forward_length", 0):
        return own | granite4(keys, config)
    if not keys("rope.scaling.finetuned", True):  # Granite's way to say that it has no RoPE
        raise keys.unsupported("rope.scaling.finetuned")
    return own


def granite4(keys: Keys, config: Config) -> Config:
    """A layer with no KV heads is Mamba2."""
    kv_heads = keys.per_layer("attention.head_count_kv", config["num_hidden_layers"])
    own = {
        "model_type": "granitemoehybrid",
        "layer_types": [FULL if count else RECURRENT for count in kv_heads],
        "num_key_value_heads": max(kv_heads),
        "num_local_experts": keys("expert_count", 0),
        "shared_intermediate_size": keys("expert_shared_feed_forward_length"),
        "position_embedding_type": "rope" if keys("rope.scaling.finetuned", True) else "nope",
    }
    if all(kv_heads):
        return own | {"mamba_n_heads": 1}  # Transformers checks it even where it is not used
    first = f"blk.{kv_heads.index(0)}"
    return own | {
        "mamba_d_conv": keys("ssm.conv_kernel"),
        "mamba_d_state": keys("ssm.state_size"),
        "mamba_n_groups": keys("ssm.group_count"),
        "mamba_n_heads": keys("ssm.time_step_rank"),
        "mamba_expand": keys("ssm.inner_size") // config["hidden_size"],
        "mamba_conv_bias": f"{first}.ssm_conv1d.bias" in keys.tensors,
        "mamba_proj_bias": f"{first}.ssm_in.bias" in keys.tensors,
    }


def qwen_experts(keys: Keys) -> Config:
    return {
        "num_experts": keys("expert_count"),
        "num_experts_per_tok": keys("expert_used_count"),
        "moe_intermediate_size": keys("expert_feed_forward_length"),
    }


def qwen3_moe(keys: Keys, config: Config) -> Config:
    return {"model_type": "qwen3_moe", "norm_topk_prob": True, **qwen_experts(keys)}


def qwen3_5(keys: Keys, config: Config) -> Config:
    num_layers = config["num_hidden_layers"]
    interval = keys("full_attention_interval", 4)
    regular = [(index + 1) % interval != 0 for index in range(num_layers)]
    are_recurrent = keys("attention.recurrent_layers", regular)[:num_layers]
    num_heads = keys("ssm.time_step_rank")
    return {
        "model_type": "qwen3_5_text",
        "layer_types": [RECURRENT if each else FULL for each in are_recurrent],
        "rope_parameters": {"partial_rotary_factor": 1.0} | config["rope_parameters"],
        "linear_conv_kernel_dim": keys("ssm.conv_kernel"),
        "linear_key_head_dim": keys("ssm.state_size"),
        "linear_value_head_dim": keys("ssm.inner_size") // num_heads,
        "linear_num_key_heads": keys("ssm.group_count"),
        "linear_num_value_heads": num_heads,
    }


def qwen3_5_moe(keys: Keys, config: Config) -> Config:
    return (
        qwen3_5(keys, config)
        | qwen_experts(keys)
        | {
            "model_type": "qwen3_5_moe_text",
            "intermediate_size": None,
            "shared_expert_intermediate_size": keys("expert_shared_feed_forward_length"),
        }
    )


def gemma(keys: Keys, config: Config, period: int) -> Config:
    """Unless the file lists them, every layer has a window but the last of each `period`."""
    window = keys("attention.sliding_window", 0)
    pattern = keys("attention.sliding_window_pattern", period if window else 1)
    if not isinstance(pattern, list):
        pattern = [(index + 1) % pattern != 0 for index in range(config["num_hidden_layers"])]
    return {
        "sliding_window": window or None,
        "layer_types": [SLIDING if has_window else FULL for has_window in pattern],
        "final_logit_softcapping": keys("final_logit_softcapping", None) or None,
    }


def query_scalar(keys: Keys, config: Config) -> Config:
    is_27b = config["num_hidden_layers"] == LAYERS_OF_27B[keys.architecture]
    plain_head_dim = config["hidden_size"] // config["num_attention_heads"]
    return {"query_pre_attn_scalar": plain_head_dim if is_27b else config["head_dim"]}


def rope_by_layer_type(keys: Keys, full: Config) -> Config:
    sliding = {"rope_type": "default", "rope_theta": keys("rope.freq_base_swa", 10000.0)}
    return {"rope_parameters": {FULL: full, SLIDING: sliding}}


def gemma2(keys: Keys, config: Config) -> Config:
    own = {"model_type": "gemma2", "attn_logit_softcapping": keys("attn_logit_softcapping", 50.0)}
    return own | gemma(keys, config, period=2) | query_scalar(keys, config)


def gemma3(keys: Keys, config: Config) -> Config:
    own = {"model_type": "gemma3_text"} | rope_by_layer_type(keys, config["rope_parameters"])
    return own | gemma(keys, config, period=6) | query_scalar(keys, config)


def gemma4(keys: Keys, config: Config) -> Config:
    own = gemma(keys, config, period=6)
    layer_types = own["layer_types"]
    first_full = layer_types.index(FULL)
    kv_heads = keys.per_layer("attention.head_count_kv", len(layer_types))
    inner_sizes = keys.per_layer("feed_forward_length", len(layer_types))
    divisors = keys.rope_divisors() or [1]
    rotated_share = sum(divisor < NOT_ROTATED for divisor in divisors) / len(divisors)
    proportional = {"rope_type": "proportional", "partial_rotary_factor": rotated_share}
    own |= rope_by_layer_type(keys, config["rope_parameters"] | proportional)
    own |= {
        "model_type": "gemma4_text",
        "head_dim": keys("attention.key_length_swa"),
        "global_head_dim": config["head_dim"],
        "num_key_value_heads": kv_heads[layer_types.index(SLIDING)],
        "num_global_key_value_heads": kv_heads[first_full],
        "attention_k_eq_v": f"blk.{first_full}.attn_v.weight" not in keys.tensors,
        "num_kv_shared_layers": keys("attention.shared_kv_layers", 0),
        "intermediate_size": inner_sizes[0],
        "use_double_wide_mlp": inner_sizes[-1] != inner_sizes[0],
        "hidden_size_per_layer_input": keys("embedding_length_per_layer_input", 0),
    }
    if own["hidden_size_per_layer_input"]:
        own["vocab_size_per_layer_input"] = keys.shape("per_layer_token_embd.weight")[0]
    inner = keys("expert_feed_forward_length", None)
    if keys("expert_count", 0):
        own |= {"enable_moe_block": True, "num_experts": keys("expert_count")}
        own |= {"top_k_experts": keys("expert_used_count"), "moe_intermediate_size": inner}
    return own


# Each gives what its architecture adds to the common keys, or changes in them.
ARCHITECTURES: dict[str, Callable[[Keys, Config], Config]] = {
    "gemma2": gemma2,
    "gemma3": gemma3,
    "gemma4": gemma4,
    "granite": granite,
    "granitehybrid": granite,
    "granitemoe": granite,
    "llama": llama,
    "mistral3": llama,
    "qwen2": lambda keys, config: {"model_type": "qwen2"},
    "qwen3": lambda keys, config: {"model_type": "qwen3"},
    "qwen35": qwen3_5,
    "qwen35moe": qwen3_5_moe,
    "qwen3moe": qwen3_moe,
}
