"""Transformers' name for each of a GGUF file's tensors."""

from collections import defaultdict

# These are names of modules, to which `.weight` or `.bias` is added, or else of whole tensors.
MODEL_NAMES = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "output": "lm_head",
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm",
}


def expert_names(module: str) -> dict[str, str]:
    """An expert's number goes between the braces."""
    return {f"ffn_{each}_exps": f"{module}.{{}}.{each}_proj" for each in ("gate", "up", "down")}


LLAMA = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    **expert_names("mlp.experts"),
}
GRANITE_MOE = LLAMA | {
    "ffn_gate_inp": "block_sparse_moe.router",
    **expert_names("block_sparse_moe.experts"),
}
GRANITE4 = GRANITE_MOE | {
    **{
        f"ffn_{each}{suffix}": f"shared_mlp.{each}_proj"
        for each in ("gate", "up", "down")
        for suffix in ("", "_shexp")
    },
    "ssm_in": "mamba.in_proj",
    "ssm_conv1d": "mamba.conv1d",
    "ssm_norm": "mamba.norm",
    "ssm_out": "mamba.out_proj",
    "ssm_a": "mamba.A_log",
    "ssm_d": "mamba.D",
    "ssm_dt.bias": "mamba.dt_bias",
}
QWEN3_5 = LLAMA | {
    "post_attention_norm": "post_attention_layernorm",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
}
GEMMA = LLAMA | {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
GEMMA4 = GEMMA | {
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
    **expert_names("experts"),
}
LAYER_NAMES = defaultdict(
    lambda: LLAMA,
    gemma2=GEMMA,
    gemma3_text=GEMMA,
    gemma4_text=GEMMA4,
    granitemoe=GRANITE_MOE,
    granitemoehybrid=GRANITE4,
    qwen3_5_text=QWEN3_5,
    qwen3_5_moe_text=QWEN3_5,
)


def transformers_name(name: str, model_type: str, num_layers: int) -> str:
    """An unknown tensor keeps its own name, by which it is then refused."""
    if not name.startswith("blk."):
        return look_up(MODEL_NAMES, name) or name
    layer, _, rest = name.removeprefix("blk.").partition(".")
    if layer.isdigit() and int(layer) >= num_layers and model_type.startswith("qwen3_5"):
        return f"mtp.{name}"
    known = look_up(LAYER_NAMES[model_type], rest)
    return f"layers.{layer}.{known}" if known else name


def look_up(names: dict[str, str], name: str) -> str | None:
    module, _, parameter = name.rpartition(".")
    if name not in names and module in names and parameter in ("weight", "bias"):
        return f"{names[module]}.{parameter}"
    return names.get(name)
