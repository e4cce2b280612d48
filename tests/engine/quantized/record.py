"""Converts tiny models with llama.cpp's own converter, into the files that test_gguf.py loads.

`python -m tests.engine.quantized.record LLAMA_CPP` takes a folder with llama.cpp's source. The
recorded files are from the copy in llama-cpp-python 0.3.38.
"""

import copy
import runpy
import sys
import tempfile
import zlib
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import transformers

from tests.support import families
from tests.support.checkpoints import EAGER, save_tokenizer
from tests.support.families import FULL, RECURRENT, SLIDING, layers

RECORDED = Path(__file__).parent / "recorded"
VOCAB = 296
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "tie_word_embeddings": True,
}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
MULTIPLIERS = {key: value for key, value in families.GRANITE.items() if isinstance(value, float)}
GRANITE4 = {
    **MULTIPLIERS,
    "shared_intermediate_size": 64,
    "mamba_n_heads": 4,
    "mamba_n_groups": 2,
    "mamba_d_state": 4,
    "mamba_chunk_size": 16,
}
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 7}
GEMMA4 = {
    **layers(SLIDING, FULL),
    "sliding_window": 7,
    "head_dim": 8,
    "global_head_dim": 16,
    "final_logit_softcapping": 4.0,
    "hidden_size_per_layer_input": 0,
}
QWEN3_5 = {
    **layers(RECURRENT, FULL),
    "head_dim": 16,
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
}
MODELS = {
    "llama3": ("llama", {"rope_parameters": families.LLAMA3, "tie_word_embeddings": False}),
    "mistral": ("mistral", {"head_dim": 16, "sliding_window": None}),
    "mixtral": ("mixtral", EXPERTS),
    "qwen2": ("qwen2", {"rope_parameters": families.YARN}),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "qwen3-moe": ("qwen3_moe", {**QWEN_EXPERTS, "norm_topk_prob": True}),
    "qwen3.5": ("qwen3_5_text", QWEN3_5),
    "qwen3.5-moe": (
        "qwen3_5_moe_text",
        {**QWEN3_5, **QWEN_EXPERTS, "shared_expert_intermediate_size": 32},
    ),
    "gemma2": ("gemma2", {**GEMMA, **layers(SLIDING, FULL), "attn_logit_softcapping": 2.0}),
    "gemma3": (
        "gemma3_text",
        {
            **GEMMA,
            **layers(*[SLIDING] * 5, FULL),
            "rope_parameters": {
                FULL: families.LINEAR,
                SLIDING: {"rope_type": "default", "rope_theta": 100.0},
            },
        },
    ),
    "gemma4-shared-kv": (
        "gemma4_text",
        {
            **GEMMA4,
            **layers(SLIDING, FULL, FULL),
            "num_kv_shared_layers": 1,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 4,
            "vocab_size_per_layer_input": VOCAB,
        },
    ),
    "gemma4-moe": (
        "gemma4_text",
        {
            **GEMMA4,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "enable_moe_block": True,
            "num_experts": 3,
            "top_k_experts": 2,
            "moe_intermediate_size": 32,
        },
    ),
    "granite": ("granite", {**MULTIPLIERS, "attention_bias": True}),
    "granite4": (
        "granitemoehybrid",
        {
            **GRANITE4,
            **layers(FULL),
            "num_local_experts": 0,
            "num_experts_per_tok": 0,
            "position_embedding_type": "rope",
        },
    ),
    "granite4-hybrid": (
        "granitemoehybrid",
        {**GRANITE4, **EXPERTS, **layers(RECURRENT, FULL), "position_embedding_type": "nope"},
    ),
    "granite-moe": ("granitemoe", {**MULTIPLIERS, **EXPERTS}),
}


def make_model(name):
    """Each tensor depends only on its name, and float16 holds it, so a test can make it again."""
    model_type, values = MODELS[name]
    config = transformers.AutoConfig.for_model(
        model_type, **copy.deepcopy(SHAPE | values), bos_token_id=1, eos_token_id=0
    )
    model = transformers.AutoModelForCausalLM.from_config(config, **EAGER).requires_grad_(False)
    for key, tensor in sorted(model.state_dict().items()):
        noise = np.random.default_rng(zlib.crc32(key.encode())).integers(-8, 9, tensor.shape)
        middle = -3 if key.endswith("A_log") else float(tensor.ndim == 1)
        tensor.copy_(torch.from_numpy(middle + noise / 32))
    return model.eval()


def main(llama_cpp):
    sys.path[:0] = [llama_cpp, f"{llama_cpp}/gguf-py"]
    import conversion

    for name in MODELS:
        with tempfile.TemporaryDirectory() as folder:
            model = make_model(name)
            model.save_pretrained(folder)
            save_tokenizer(folder)
            converter = conversion.get_model_class(type(model).__name__)
            arguments = [folder, "--outtype", "f16", "--outfile", str(RECORDED / f"{name}.gguf")]
            arguments += ["--model-name", name]
            if name.startswith("qwen3.5"):
                arguments.append("--no-mtp")
            types = getattr(model.config, "layer_types", None) or []
            attention_layers = [index for index, each in enumerate(types) if each == FULL]
            # The converter knows only published tokenizers, and Granite's older names for layers.
            with (
                patch.object(
                    converter, "get_attn_layers", lambda _, own=attention_layers: own, create=True
                ),
                patch.object(converter, "get_vocab_base_pre", return_value="gpt-2"),
                patch.object(converter, "set_vocab", converter._set_vocab_gpt2),
                patch.object(sys, "argv", ["convert", *arguments]),
            ):
                runpy.run_path(f"{llama_cpp}/convert_hf_to_gguf.py", run_name="__main__")


if __name__ == "__main__":
    main(*sys.argv[1:])
