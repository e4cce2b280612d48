"""Loads an embedding model or a classifier with Transformers, and checks its tensors."""

import logging
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers

from tailrace_engine.loading import custom_code
from tailrace_engine.loading.adapters import check_no_bundled_adapter
from tailrace_engine.loading.weights import list_tensors, unexpected_tensors
from tailrace_engine.messages import AddRequest
from tailrace_shared.checkpoint import Checkpoint, read_json
from tailrace_shared.errors import StartupError, first_line

log = logging.getLogger(__name__)

# sentence-transformers runs only the encoder half of these encoder-decoders.
ENCODER_CLASSES = {
    "t5": "T5EncoderModel",
    "mt5": "MT5EncoderModel",
    "umt5": "UMT5EncoderModel",
    "longt5": "LongT5EncoderModel",
}
# It runs both halves of these.
RUN_WHOLE = ("bart", "mbart", "plbart", "mvp", "led")
# These are heads for other tasks, and saved buffers. The last hidden state depends on none of them.
UNUSED = re.compile(
    r"""
    (\w+\.)?(
        pooler | cls | (pre_)?classifier | classification_head | score | linear | qa_outputs
        | (generator_)?lm_head | head | decoder | vocab_(transform|layer_norm|projector)
        | ((lm|mask|generator|discriminator)_)?predictions | sop_classifier
    )\..*
    | final_logits_bias | (.*\.)?(position_ids|token_type_ids|inv_freq|attn\.(masked_)?bias)
    """,
    re.VERBOSE,
)
# A checkpoint may lack these, since only the pooled output uses them.
POOLER = re.compile(r"pooler(_activation)?\..*")
POSITION_TABLE = re.compile(r"(.*\.)?(position_embeddings?|embed_positions|wpe)")


def load_encoder(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    raw = read_json(checkpoint.config_path)
    model_type = str(raw.get("model_type"))
    classifies = checkpoint.task == "classify"
    auto_class = "AutoModelForSequenceClassification" if classifies else "AutoModel"
    if not checkpoint.trust_remote_code:
        check_no_custom_code(raw, model_type, auto_class)
    check_no_bundled_adapter(checkpoint)
    checkpoint.weight_files()  # downloads them
    class_name = auto_class if classifies else ENCODER_CLASSES.get(model_type, auto_class)
    model_class = getattr(transformers, class_name)
    try:
        config = None
        if checkpoint.other_config_folder:
            config = transformers.AutoConfig.from_pretrained(
                checkpoint.other_config_folder, trust_remote_code=False
            )
        loaded = model_class.from_pretrained(
            checkpoint.folder,
            config=config,
            dtype=dtype,
            trust_remote_code=checkpoint.trust_remote_code,
            output_loading_info=True,
        )
    except Exception as error:  # a model's own code may raise anything
        raise StartupError(f"cannot load {checkpoint.source}: {first_line(error)}") from error
    if isinstance(loaded, tuple):
        model, loading_info = loaded
        check_tensors(loading_info)
    else:
        model = loaded
        log.warning("The model's own code loads its tensors, so Tailrace cannot check them.")
    supported = (*ENCODER_CLASSES, *RUN_WHOLE)
    if model.config.is_encoder_decoder and model_type not in supported:
        raise StartupError(
            f"the encoder-decoder {model_type} is not supported: use one of "
            f"{', '.join(supported)}, or an encoder"
        )
    model.config.use_cache = False  # or a decoder would keep its keys and values for nothing
    return model.eval()


def count_parameters(checkpoint: Checkpoint) -> int:
    """Count from the config alone. A head or a Dense module is too small to matter."""
    try:
        config = transformers.AutoConfig.from_pretrained(
            checkpoint.config_path.parent, trust_remote_code=False
        )
        model_class = getattr(transformers, ENCODER_CLASSES.get(config.model_type, "AutoModel"))
        with torch.device("meta"):
            model = getattr(model_class, "from_config", model_class)(config)
    except Exception as error:  # config validators raise classes of their own
        raise StartupError(f"cannot measure {checkpoint.source}: {first_line(error)}") from error
    return int(model.num_parameters())


def padded(rows: Sequence[Sequence[int]], filler: int) -> torch.Tensor:
    longest = max(map(len, rows))
    return torch.from_numpy(np.array([[*row, *[filler] * (longest - len(row))] for row in rows]))


def padded_inputs(model: Any, requests: Sequence[AddRequest]) -> dict[str, torch.Tensor]:
    prompts = [request.prompt for request in requests]
    ids = padded(prompts, getattr(model.config, "pad_token_id", None) or 0)
    lengths = torch.tensor([len(prompt) for prompt in prompts])
    mask = (torch.arange(ids.shape[1]) < lengths[:, None]).long()
    return {"input_ids": ids.to(model.device), "attention_mask": mask.to(model.device)}


def check_no_custom_code(raw: dict[str, Any], model_type: str, auto_class: str) -> None:
    references = custom_code.references(raw, auto_class)
    for reference in references:
        if not custom_code.is_copy_of_transformers(reference, model_type):
            raise StartupError(
                f"auto_map in config.json names custom code ({reference}): pass "
                "--trust-remote-code if you trust it"
            )
    custom_code.warn_not_run(references)


def check_tensors(loading_info: dict[str, Any]) -> None:
    """Refuse a missing tensor, which Transformers fills at random, and one that it drops."""
    missing = sorted(name for name in loading_info["missing_keys"] if not POOLER.fullmatch(name))
    if missing:
        raise StartupError(
            f"the checkpoint lacks {list_tensors(missing)}: check that it is complete"
        )
    unread = sorted(name for name in loading_info["unexpected_keys"] if not UNUSED.fullmatch(name))
    if unread:
        raise unexpected_tensors(unread)


def trained_context(model: Any) -> int | None:
    """Return None for a model that has only relative positions, as T5 does."""
    positions = getattr(model.config, "max_position_embeddings", None)
    if not positions or positions < 0:
        return None
    table = position_table(model)
    if table is not None and table.padding_idx is not None:
        # Models like RoBERTa give the first token the position padding_idx + 1.
        return int(positions - table.padding_idx - 1)
    return int(positions)


def position_table(model: Any) -> torch.nn.Embedding | None:
    """Return the model's learned position embeddings, if it has any. They bound its context."""
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Embedding) and POSITION_TABLE.fullmatch(name):
            return module
    return None
