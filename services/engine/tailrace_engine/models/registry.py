"""The model families that Tailrace serves."""

import pkgutil
import re

from tailrace_engine.models.family import CausalLM

# The class for each `model_type` of config.json. It is imported when it is first used.
FAMILIES = {
    "llama": "tailrace_engine.models.llama:LlamaForCausalLM",
    "mistral": "tailrace_engine.models.llama:LlamaForCausalLM",
    "ministral": "tailrace_engine.models.llama:LlamaForCausalLM",
    "mixtral": "tailrace_engine.models.mixtral:MixtralForCausalLM",
    "qwen2": "tailrace_engine.models.qwen2:Qwen2ForCausalLM",
    "qwen2_5_vl_text": "tailrace_engine.models.qwen2_5_vl:Qwen2_5_VLForCausalLM",
    "qwen3": "tailrace_engine.models.qwen3:Qwen3ForCausalLM",
    "qwen3_moe": "tailrace_engine.models.qwen3_moe:Qwen3MoeForCausalLM",
    "qwen3_vl_text": "tailrace_engine.models.qwen3_vl:Qwen3VLForCausalLM",
    "qwen3_vl_moe_text": "tailrace_engine.models.qwen3_vl:Qwen3VLMoeForCausalLM",
    "qwen3_next": "tailrace_engine.models.qwen3_5_moe:Qwen3NextForCausalLM",
    "qwen3_5_text": "tailrace_engine.models.qwen3_5:Qwen3_5ForCausalLM",
    "qwen3_5_moe_text": "tailrace_engine.models.qwen3_5_moe:Qwen3_5MoeForCausalLM",
    "gemma2": "tailrace_engine.models.gemma2:Gemma2ForCausalLM",
    "gemma3_text": "tailrace_engine.models.gemma3:Gemma3ForCausalLM",
    "gemma4_text": "tailrace_engine.models.gemma4:Gemma4ForCausalLM",
    "gemma4_unified_text": "tailrace_engine.models.gemma4:Gemma4ForCausalLM",
    "granite": "tailrace_engine.models.granite:GraniteForCausalLM",
    "granitemoe": "tailrace_engine.models.granite:GraniteMoeForCausalLM",
    "granitemoehybrid": "tailrace_engine.models.granite_hybrid:GraniteMoeHybridForCausalLM",
    "gpt_oss": "tailrace_engine.models.gpt_oss:GptOssForCausalLM",
    "phi3": "tailrace_engine.models.phi3:Phi3ForCausalLM",
    "smollm3": "tailrace_engine.models.smollm3:SmolLM3ForCausalLM",
    "olmo3": "tailrace_engine.models.olmo3:Olmo3ForCausalLM",
    "nemotron_h": "tailrace_engine.models.nemotron_h:NemotronHForCausalLM",
    "lfm2": "tailrace_engine.models.lfm2:Lfm2ForCausalLM",
    "deepseek_v3": "tailrace_engine.models.deepseek_v3:DeepseekV3ForCausalLM",
    "glm4_moe_lite": "tailrace_engine.models.deepseek_v3:Glm4MoeLiteForCausalLM",
    "gpt2": "tailrace_engine.models.gpt2:GPT2LMHeadModel",
}
# These multimodal types may have any of the families inside, beside these modules.
OPEN_WRAPPERS = {
    "idefics3": ("vision_model", "connector"),
    "smolvlm": ("vision_model", "connector"),
}


def family_of(model_type: str) -> type[CausalLM]:
    family: type[CausalLM] = pkgutil.resolve_name(FAMILIES[model_type])
    return family


def is_wrapper(model_type: str) -> bool:
    """Whether it is a multimodal model's type, with one of the families as its `text_config`."""
    return f"{model_type}_text" in FAMILIES or model_type in OPEN_WRAPPERS


def is_served(model_type: str) -> bool:
    return model_type in FAMILIES or is_wrapper(model_type)


def is_known_architecture(name: str) -> bool:
    """Whether an entry of `architectures` names Transformers' class for one of the families."""
    stems = "|".join(re.sub("[-_]|text$", "", each) for each in [*FAMILIES, *OPEN_WRAPPERS])
    heads = "ForCausalLM|ForConditionalGeneration|LMHeadModel|DoubleHeadsModel|(Text)?Model"
    # FSDP adds a prefix to the class that it wraps, and the first Llama was spelt LLaMA.
    return bool(re.fullmatch(rf"(FSDP)?({stems})({heads})", name.replace("_", ""), re.IGNORECASE))
