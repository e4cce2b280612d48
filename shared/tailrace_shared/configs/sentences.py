"""Reads the settings of a sentence-transformers model.

No key is ignored by accident: each one is applied, is known to change nothing, or ends start-up.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from tailrace_shared.checkpoint import Checkpoint
from tailrace_shared.errors import StartupError

MODEL_CONFIG = "config_sentence_transformers.json"
# The first of these that is not empty is used. The library once named the file for the encoder.
TRANSFORMER_CONFIGS = [
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
MODEL_KEYS = {
    "__version__",
    "default_prompt_name",
    "model_type",
    "prompts",
    "requirements",
    "similarity_fn_name",
    "truncate_dim",
}
# The sections with arguments for Transformers' loaders: their old and new names, and known keys.
LOADER_ARGUMENTS = {
    ("model_args", "model_kwargs"): {
        "add_pooling_layer",
        "attn_implementation",
        "dtype",
        "torch_dtype",
    },
    ("tokenizer_args", "processor_kwargs"): {"model_max_length", "padding_side", "use_fast"},
    ("config_args", "config_kwargs"): {"use_cache"},
}
TRANSFORMER_KEYS = {
    "backend",
    "cache_dir",
    "do_lower_case",
    "max_seq_length",
    "modality_config",
    "module_output_name",
    "processing_kwargs",
    "transformer_task",
    "unpad_inputs",
    # We match the library's `encode`. Only `encode_query` and `encode_document` use these three.
    "document_length",
    "query_expansion",
    "query_length",
    *(name for names in LOADER_ARGUMENTS for name in names),
}
CROSS_ENCODER_KEYS = {"__version__", "activation_fn", "model_type", "prompts", "requirements"}
CLASSIFIER_KEYS = {"max_seq_length", "modality_config", "module_output_name", "transformer_task"}
SIZE_ARGUMENTS = {"max_length", "padding", "truncation"}
LAST_HIDDEN_STATE = {"method": "forward", "method_output_name": "last_hidden_state"}


@dataclass(frozen=True)
class SentenceConfig:
    prompt: str = ""  # goes before every text
    lower_case: bool = False
    message_format: str | None = None  # flat, structured or auto; None if no template is used
    template_arguments: dict[str, Any] = field(default_factory=dict)
    max_length: int | None = None
    dimensions: int | None = None

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "SentenceConfig":
        model = checkpoint.optional_config(MODEL_CONFIG) or {}
        check_known(MODEL_CONFIG, model, MODEL_KEYS)
        check_value(MODEL_CONFIG, model, "model_type", "SentenceTransformer")
        name, transformer = transformer_config(checkpoint)
        check_transformer(name, transformer)
        message = section(name, transformer, "modality_config").get("message")
        processing = section(name, transformer, "processing_kwargs")
        template = section(name, processing, "chat_template")
        return cls(
            prompt=default_prompt(model),
            lower_case=bool(transformer.get("do_lower_case")),
            message_format=message.get("format", "auto") if message else None,
            template_arguments={
                key: value
                for key, value in template.items()
                if key not in SIZE_ARGUMENTS and key != "restore_suffix"
            },
            max_length=max_length(name, transformer),
            dimensions=count(MODEL_CONFIG, model, "truncate_dim"),
        )

    def adapt(self, backend: Any) -> None:
        """Make a tokenizer of the `tokenizers` library read texts as the model expects."""
        from tokenizers import normalizers

        if not self.lower_case:
            return
        steps = [] if backend.normalizer is None else [backend.normalizer]
        if isinstance(backend.normalizer, normalizers.Sequence):
            steps = list(steps[0])
        if not any(isinstance(step, normalizers.Lowercase) for step in steps):
            backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *steps])


@dataclass(frozen=True)
class CrossEncoderConfig:
    activation: str | None = None  # the name of one of torch's modules
    max_length: int | None = None

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "CrossEncoderConfig":
        model = checkpoint.optional_config(MODEL_CONFIG) or {}
        check_known(MODEL_CONFIG, model, CROSS_ENCODER_KEYS)
        name, transformer = transformer_config(checkpoint)
        check_known(name, transformer, CLASSIFIER_KEYS)
        check_known(
            f"modality_config in {name}", section(name, transformer, "modality_config"), ["text"]
        )
        # The library's earlier versions kept the activation in the model's own config.
        config = checkpoint.optional_config("config.json") or {}
        activation = (
            model.get("activation_fn")
            or section("config.json", config, "sentence_transformers").get("activation_fn")
            or config.get("sbert_ce_default_activation_function")
        )
        return cls(str(activation) if activation else None, max_length(name, transformer))


def transformer_config(checkpoint: Checkpoint) -> tuple[str, dict[str, Any]]:
    """The name and the contents of the file that configures the first module."""
    for name in TRANSFORMER_CONFIGS:
        config = checkpoint.optional_config(name)
        if config:
            return name, config
    return TRANSFORMER_CONFIGS[0], {}


def check_transformer(name: str, config: dict[str, Any]) -> None:
    check_known(name, config, TRANSFORMER_KEYS)
    check_value(name, config, "transformer_task", "feature-extraction")
    check_value(name, config, "module_output_name", "token_embeddings")
    for keys, known in LOADER_ARGUMENTS.items():
        for key in keys:
            check_known(
                f"{key} in {name}", section(name, config, key), {*known, "trust_remote_code"}
            )

    processing = section(name, config, "processing_kwargs")
    groups = "common", "text", "chat_template", "audio", "image", "video"
    check_known(f"processing_kwargs in {name}", processing, groups)
    for group in "common", "text":
        arguments = section(name, processing, group)
        check_known(f"processing_kwargs.{group} in {name}", arguments, SIZE_ARGUMENTS)

    modalities = section(name, config, "modality_config")
    if modalities:
        used = "message" if "message" in modalities else "text"
        place = f"modality_config.{used} in {name}"
        modality = section(name, modalities, used)
        check_known(place, modality, {*LAST_HIDDEN_STATE, "format"})
        if {key: modality.get(key) for key in LAST_HIDDEN_STATE} != LAST_HIDDEN_STATE:
            raise StartupError(
                f"{place} is not supported: it must take forward's last_hidden_state"
            )


def default_prompt(config: dict[str, Any]) -> str:
    name = config.get("default_prompt_name")
    prompts = {"query": "", "document": ""} | section(MODEL_CONFIG, config, "prompts")
    if name is None:
        return ""
    if str(name) not in prompts:
        raise StartupError(f"default_prompt_name {name!r} is not in the prompts of {MODEL_CONFIG}")
    return str(prompts[name] or "")


def max_length(name: str, config: dict[str, Any]) -> int | None:
    """The limit on a text's tokens. Several keys can set it, and the most specific one wins."""
    processing = section(name, config, "processing_kwargs")
    lengths = [
        count(name, section(name, processing, group), "max_length")
        for group in ("chat_template", "common", "text")
    ]
    lengths += [
        count(name, section(name, config, key), "model_max_length")
        for key in ("tokenizer_args", "processor_kwargs")
    ]
    lengths.append(count(name, config, "max_seq_length"))
    return next((length for length in lengths if length is not None), None)


def check_known(place: str, config: dict[str, Any], known: Collection[str]) -> None:
    """Refuse any unknown key that has a value. `place` names `config` in the error."""
    for key, value in config.items():
        if key not in known and value not in (None, {}, []):
            raise StartupError(f"{place} sets {key}, which is not supported")


def check_value(place: str, config: dict[str, Any], key: str, wanted: object) -> None:
    if config.get(key) not in (None, wanted):
        raise StartupError(f"{place} sets {key} to {config[key]!r}: only {wanted!r} is supported")


def section(place: str, config: dict[str, Any], key: str) -> dict[str, Any]:
    value = config.get(key) or {}
    if not isinstance(value, dict):
        raise StartupError(f"{key} in {place} must be an object, not {value!r}")
    return value


def count(place: str, config: dict[str, Any], key: str) -> int | None:
    """The positive integer under `key`, or None if it is not set."""
    value = config.get(key)
    if value is not None and not (isinstance(value, int) and value > 0):
        raise StartupError(f"{key} in {place} must be a positive integer, not {value!r}")
    return value
