"""Random-weight checkpoints with real head sizes, and Transformers' answers for them."""

import json
import tempfile
from functools import cache
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from tests.support.checkpoints import EAGER, EOS, perturb, save_tokenizer
from tests.support.families import FULL, RECURRENT, SLIDING, layers
from tests.support.rounded import save_rounded

FAMILIES = "dense", "windowed", "experts", "recurrent", "latent"
MAX_POSITIONS = 8192
LORA_RANK = 8
LORA_TARGETS = "q_proj", "o_proj", "out_proj"


def family_config(target, family):
    """Return a model type and the values for its config."""
    shape = {
        "vocab_size": target.pick(8003, 301),
        "hidden_size": target.pick(512, 64),
        "num_hidden_layers": target.pick(2, 1),
        "num_attention_heads": target.pick(8, 4),
        "num_key_value_heads": 2,
        "max_position_embeddings": MAX_POSITIONS,
    }
    mlp = {"intermediate_size": target.pick(1024, 96)}
    head_dim = target.pick(128, 16)
    window = {"sliding_window": target.pick(200, 7), "query_pre_attn_scalar": head_dim}
    experts = {"num_experts": target.pick(8, 3), "num_experts_per_tok": 2}
    recurrence = {
        "linear_key_head_dim": head_dim,
        "linear_value_head_dim": head_dim,
        "linear_num_key_heads": target.pick(2, 1),
        "linear_num_value_heads": target.pick(4, 2),
    }
    latent = {
        "num_key_value_heads": shape["num_attention_heads"],
        "kv_lora_rank": 4 * head_dim,
        "q_lora_rank": None,
        "qk_rope_head_dim": head_dim // 2,
        "qk_nope_head_dim": head_dim,
        "v_head_dim": head_dim,
        "first_k_dense_replace": 2,
    }
    heads = shape | mlp | {"head_dim": head_dim}
    return {
        "dense": ("llama", heads),
        "windowed": ("gemma2", heads | window | layers(SLIDING, FULL)),
        "experts": ("qwen3_moe", heads | experts | {"moe_intermediate_size": 2 * head_dim}),
        "recurrent": ("qwen3_5_text", heads | recurrence | layers(RECURRENT, FULL)),
        "latent": ("deepseek_v3", shape | mlp | latent),
    }[family]


@cache
def checkpoint(target, family):
    return save_random(*family_config(target, family))


def save_random(model_type, values):
    folder = Path(tempfile.mkdtemp(prefix=model_type))
    config = transformers.AutoConfig.for_model(
        model_type, **values, bos_token_id=1, eos_token_id=EOS, tie_word_embeddings=False
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for name, tensor in model.named_parameters():
        if tensor.ndim > 1:
            # Each layer then changes the residual by about its size, so no layer's fault can hide.
            inputs = tensor.shape[-1]
            tensor.normal_(std=0.2 if "embed_tokens" in name else inputs**-0.5)
    perturb(model)
    model.to(torch.bfloat16).save_pretrained(folder)
    save_tokenizer(folder)
    return folder


def load_oracle(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **EAGER)
    return model.requires_grad_(False)


@cache
def rounded(folder, method):
    """Return the folder of a plain checkpoint with the weights that `--quantization` gives."""
    return save_rounded(folder, Path(tempfile.mkdtemp(prefix=method)), method) if method else folder


@cache
def adapter(folder):
    """Return the folder of a random adapter, and Transformers' model with it merged in."""
    model = load_oracle(folder)
    tensors = {}
    torch.manual_seed(1)
    for name, module in model.named_modules():
        if name.endswith(LORA_TARGETS):
            outputs, inputs = module.weight.shape
            a = torch.randn(LORA_RANK, inputs) / inputs**0.5
            b = torch.randn(outputs, LORA_RANK) / LORA_RANK**0.5 / 2
            module.weight += b @ a
            tensors[f"base_model.model.{name}.lora_A.weight"] = a
            tensors[f"base_model.model.{name}.lora_B.weight"] = b
    own_folder = Path(tempfile.mkdtemp(prefix="adapter"))
    save_file(tensors, own_folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": LORA_RANK, "lora_alpha": LORA_RANK}
    config["target_modules"] = sorted({name.split(".")[-3] for name in tensors})
    (own_folder / "adapter_config.json").write_text(json.dumps(config))
    return own_folder, model


def oracle_logprobs(model, tokens, count):
    """Return those that follow each of the last `count` tokens."""
    ids = torch.tensor([tokens], device=model.device)
    return model(ids, use_cache=False, logits_to_keep=count).logits[0].log_softmax(-1).cpu()
