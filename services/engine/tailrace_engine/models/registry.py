"""The model families that Tailrace serves."""

import pkgutil
import re

from tailrace_engine.models.family import CausalLM

# The class for each `model_type` of config.json. It is imported when it is first used.
FAMILIES = {
    "llama": "tailrace_engine.models.llama:LlamaForCausalLM",
    "mistral": "tailrace_engine.models.llama:LlamaForCausalLM",
    "ministral": "tailrace_engine.models.llama:LlamaForCausalLM",
    "qwen2": "tailrace_engine.models.qwen2:Qwen2ForCausalLM",
    "qwen3": "tailrace_engine.models.qwen3:Qwen3ForCausalLM",
    "gpt2": "tailrace_engine.models.gpt2:GPT2LMHeadModel",
}


def family_of(model_type: str) -> type[CausalLM]:
    family: type[CausalLM] = pkgutil.resolve_name(FAMILIES[model_type])
    return family


def is_known_architecture(name: str) -> bool:
    """Whether an entry of `architectures` names Transformers' class for one of the families."""
    stems = "|".join(re.sub("[-_]", "", model_type) for model_type in FAMILIES)
    # FSDP adds a prefix to the class that it wraps, and the first Llama was spelt LLaMA.
    pattern = rf"(FSDP)?({stems})(ForCausalLM|LMHeadModel|DoubleHeadsModel|Model)"
    return bool(re.fullmatch(pattern, name, re.IGNORECASE))
