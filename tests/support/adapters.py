"""Random LoRA adapters, made by PEFT."""

import peft
import torch
import transformers


def base(model):
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)


def save_adapter(model, folder, seed=0, **options):
    torch.manual_seed(seed)
    usual = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "init_lora_weights": False}
    tuned = peft.get_peft_model(base(model), peft.LoraConfig(**usual | options))
    tuned.save_pretrained(folder)
    return folder


def adapted_logits(model, adapter, tokens):
    with torch.no_grad():
        return peft.PeftModel.from_pretrained(base(model), adapter)(torch.tensor([tokens])).logits[
            0
        ]
