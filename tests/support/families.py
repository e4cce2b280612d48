"""A tiny config for each family, and for each variant that has code of its own."""

VOCAB = 301
# No size is a multiple of a SIMD vector's width, so the kernels' code for remainders runs too.
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 10000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
LINEAR = {"rope_type": "linear", "rope_theta": 10000.0, "factor": 2.0}
WINDOWED = {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1}
GPT2 = {"vocab_size": VOCAB, "n_embd": 72, "n_layer": 2, "n_head": 3, "n_positions": 512}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 8.0,
    "original_max_position_embeddings": 64,
}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
    "long_factor": [1.0, 2.0, 3.0, 4.0, 5.0, 6.0],
}
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
SLIDING = "sliding_attention"
FULL = "full_attention"
RECURRENT = "linear_attention"


def layers(*types):
    return {"num_hidden_layers": len(types), "layer_types": list(types)}


ALTERNATING = {**SHAPE, **layers(SLIDING, FULL, SLIDING), "sliding_window": 7}
LOCAL_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 3, "intermediate_size": 22}
QWEN_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 21}
QWEN3_5 = {
    **SHAPE,
    **layers(RECURRENT, FULL, RECURRENT),
    "head_dim": 24,
    "linear_conv_kernel_dim": 3,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 37,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
}
QWEN3_5_MOE = {**QWEN3_5, **QWEN_EXPERTS, "shared_expert_intermediate_size": 19}
del QWEN3_5_MOE["intermediate_size"]
GEMMA = {**ALTERNATING, "head_dim": 20, "query_pre_attn_scalar": 33}
GEMMA4 = {
    **SHAPE,
    **layers(SLIDING, FULL, SLIDING, FULL),
    "sliding_window": 7,
    "head_dim": 12,
    "global_head_dim": 40,
    "final_logit_softcapping": 4.0,
}
GEMMA4_K_IS_V = {**GEMMA4, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_SHARED = {
    **GEMMA4,
    **layers(SLIDING, SLIDING, FULL, SLIDING, FULL),
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 11,
    "vocab_size_per_layer_input": VOCAB,
}
GEMMA4_MOE = {
    **GEMMA4_K_IS_V,
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 5,
    "top_k_experts": 2,
    "moe_intermediate_size": 21,
}
GRANITE = {
    **SHAPE,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.1,
    "logits_scaling": 1.5,
}
GRANITE4 = {
    **GRANITE,
    **LOCAL_EXPERTS,
    **layers(RECURRENT, FULL, RECURRENT),
    "shared_intermediate_size": 23,
    "mamba_n_heads": 4,
    "mamba_n_groups": 2,
    "mamba_d_state": 9,
    "mamba_chunk_size": 16,
    "mamba_proj_bias": True,
    "time_step_limit": (0.3, 2.0),
}
SIGMOID_EXPERTS = {
    "n_routed_experts": 9,
    "num_experts_per_tok": 3,
    "n_group": 3,
    "topk_group": 2,
    "routed_scaling_factor": 1.7,
    "moe_intermediate_size": 21,
}
NEMOTRON = {
    **SHAPE,
    **SIGMOID_EXPERTS,
    "num_hidden_layers": 5,
    "layers_block_type": [RECURRENT, "moe", FULL, RECURRENT, "mlp"],
    "head_dim": 10,
    "ssm_state_size": 9,
    "mamba_num_heads": 6,
    "mamba_head_dim": 7,
    "n_groups": 2,
    "chunk_size": 16,
    "moe_shared_expert_intermediate_size": 19,
}
LATENT = {
    **SHAPE,
    **SIGMOID_EXPERTS,
    "num_key_value_heads": 6,
    "kv_lora_rank": 27,
    "q_lora_rank": 19,
    "qk_rope_head_dim": 10,
    "qk_nope_head_dim": 7,
    "v_head_dim": 13,
}
DEEPSEEK = {
    **LATENT,
    "first_k_dense_replace": 1,
    "n_shared_experts": 2,
    "rope_parameters": {**YARN, "mscale": 0.8, "mscale_all_dim": 1.0},
}
GLM = {
    **LATENT,
    "q_lora_rank": None,
    "rope_interleave": False,
    "norm_topk_prob": False,
    "attention_bias": True,
    "mlp_layer_types": ["sparse", "dense"],
}
PHI3 = {**SHAPE, "pad_token_id": None}

# Each has a model type and the values for its config. test_models.py runs every one of them.
FAMILIES = {
    "llama2": ("llama", {**SHAPE, "num_key_value_heads": 6}),
    "llama2-linear": ("llama", {**SHAPE, "rope_parameters": LINEAR}),
    "llama3": ("llama", {**SHAPE, "rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}),
    "llama3.1": ("llama", {**SHAPE, "rope_parameters": LLAMA3}),
    "llama-biased": ("llama", {**SHAPE, "attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", {**SHAPE, "sliding_window": 21}),
    "qwen2": ("qwen2", {**SHAPE, "tie_word_embeddings": True}),
    "qwen2-windowed": ("qwen2", {**SHAPE, **WINDOWED}),
    "qwen3": ("qwen3", {**SHAPE, "head_dim": 80}),
    "gpt2": ("gpt2", {**GPT2, "scale_attn_by_inverse_layer_idx": True}),
    "gpt2-four-heads": ("gpt2", {**GPT2, "n_head": 4, "n_inner": 101}),
    "one-kv-head": ("qwen2", {**SHAPE, "num_key_value_heads": 1, "intermediate_size": 101}),
    "served": ("llama", {**SHAPE, "max_position_embeddings": 8192}),
    "qwen3-yarn": ("qwen3", {**SHAPE, "head_dim": 20, "rope_parameters": YARN}),
    "llama-dynamic": ("llama", {**SHAPE, "rope_parameters": DYNAMIC}),
    "phi3": ("phi3", {**PHI3, "partial_rotary_factor": 0.5, "sliding_window": 30}),
    "phi3-longrope": (
        "phi3",
        {**PHI3, "rope_parameters": LONGROPE, "original_max_position_embeddings": 32},
    ),
    "smollm3": ("smollm3", {**SHAPE, "no_rope_layers": [0, 1], "pad_token_id": None}),
    "olmo3": ("olmo3", {**ALTERNATING, "rope_scaling": YARN}),
    "granite": ("granite", GRANITE),
    "gemma2": ("gemma2", {**GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0}),
    "gemma3": ("gemma3_text", {**GEMMA, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    "gemma4": ("gemma4_unified_text", GEMMA4_K_IS_V),
    "gemma4-shared-kv": ("gemma4_text", GEMMA4_SHARED),
    "gemma4-moe": ("gemma4_text", GEMMA4_MOE),
    "mixtral": ("mixtral", {**SHAPE, **LOCAL_EXPERTS}),
    "granite-moe": ("granitemoe", {**GRANITE, **LOCAL_EXPERTS}),
    "qwen3-moe": ("qwen3_moe", {**SHAPE, **QWEN_EXPERTS, "mlp_only_layers": [1]}),
    "gpt-oss": (
        "gpt_oss",
        {
            **ALTERNATING,
            **LOCAL_EXPERTS,
            "head_dim": 20,
            "rope_parameters": YARN,
            "swiglu_limit": 2.0,
        },
    ),
    "qwen3.5": ("qwen3_5_text", {**QWEN3_5, "tie_word_embeddings": True}),
    "qwen3.5-moe": ("qwen3_5_moe_text", QWEN3_5_MOE),
    "qwen3-next": (
        "qwen3_next",
        {**QWEN3_5_MOE, "decoder_sparse_step": 2, "intermediate_size": 50},
    ),
    "granite4": ("granitemoehybrid", GRANITE4),
    "granite4-dense": (
        "granitemoehybrid",
        {
            **GRANITE4,
            **layers(FULL, FULL),
            "num_local_experts": 0,
            "position_embedding_type": "rope",
        },
    ),
    "granite4-no-attention": ("granitemoehybrid", {**GRANITE4, **layers(RECURRENT, RECURRENT)}),
    "nemotron-h": ("nemotron_h", NEMOTRON),
    "nemotron-latent-moe": ("nemotron_h", {**NEMOTRON, "moe_latent_size": 17, "mlp_bias": True}),
    "lfm2": (
        "lfm2",
        {**SHAPE, **layers("conv", FULL, "conv"), "block_multiple_of": 10, "conv_bias": True},
    ),
    "deepseek-v3": ("deepseek_v3", DEEPSEEK),
    "glm4-moe-lite": ("glm4_moe_lite", GLM),
}
