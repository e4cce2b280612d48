"""Random LoRA adapters, and PEFT's answers for them."""

import peft
import torch
import transformers

DEFAULTS = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "init_lora_weights": False}


def load_base(model):
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)


def save_adapter(model, folder, seed=0, **options):
    """The options go to PEFT's LoraConfig."""
    torch.manual_seed(seed)
    adapted = peft.get_peft_model(load_base(model), peft.LoraConfig(**DEFAULTS | options))
    adapted.save_pretrained(folder)
    return folder


@torch.no_grad()
def adapted_logits(model, adapter, tokens):
    adapted = peft.PeftModel.from_pretrained(load_base(model), adapter)
    return adapted(torch.tensor([tokens])).logits[0]
