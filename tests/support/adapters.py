"""Random LoRA adapters, and PEFT's answers for them."""

import peft
import torch
import transformers

from tests.support.checkpoints import EAGER, edit_json

DEFAULTS = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "init_lora_weights": False}


def load_base(model):
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, **EAGER)


def save_adapter(model, folder, seed=0, **options):
    """The options go to PEFT's LoraConfig."""
    torch.manual_seed(seed)
    adapted = peft.get_peft_model(load_base(model), peft.LoraConfig(**DEFAULTS | options))
    adapted.save_pretrained(folder)
    return folder


def save_dense_adapter(model, folder):
    """Adapt every plain matrix that can be: all but the head, and latent attention's kv_b_proj."""
    kinds = torch.nn.Linear, transformers.Conv1D
    names = [name for name, module in load_base(model).named_modules() if type(module) in kinds]
    # PEFT itself refuses the out_proj of Nemotron's Mamba2 layers.
    targets = [
        name for name in names if not name.endswith(("lm_head", "kv_b_proj", "mixer.out_proj"))
    ]
    save_adapter(model, folder, target_modules=targets)
    # On loading, PEFT takes the MLPs' names for the experts' too, and would fill those at random.
    edit_json(folder / "adapter_config.json", init_lora_weights=True)
    return folder


@torch.no_grad()
def adapted_logits(model, adapter, tokens):
    adapted = peft.PeftModel.from_pretrained(load_base(model), adapter)
    return adapted(torch.tensor([tokens]), use_cache=False).logits[0]
