"""Finds out whether a checkpoint reads images, and loads its image processor from Transformers."""

import pkgutil
from typing import Any

from tailrace_shared.checkpoint import Checkpoint, read_json
from tailrace_shared.errors import StartupError, first_line

QWEN = "qwen2_vl.image_processing_pil_qwen2_vl:Qwen2VLImageProcessorPil"
GEMMA3 = "gemma3.image_processing_pil_gemma3:Gemma3ImageProcessorPil"
GEMMA4 = "gemma4.image_processing_pil_gemma4:Gemma4ImageProcessorPil"
IDEFICS3 = "idefics3.image_processing_pil_idefics3:Idefics3ImageProcessorPil"
# By `model_type`. These work with Pillow, so they need no torch and give the same pixels anywhere.
PROCESSORS = {
    "gemma3": GEMMA3,
    "gemma4": GEMMA4,
    "gemma4_unified": GEMMA4,
    "idefics3": IDEFICS3,
    "qwen2_5_vl": QWEN,
    "qwen3_5": QWEN,
    "qwen3_5_moe": QWEN,
    "qwen3_vl": QWEN,
    "qwen3_vl_moe": QWEN,
    "smolvlm": IDEFICS3,
}


def why_no_images(checkpoint: Checkpoint) -> str | None:
    """Return the reason why the model is served without images, or None if it reads them."""
    config = read_json(checkpoint.config_path)
    if not (checkpoint.generates and config.get("vision_config") is not None):
        return "it reads only text"
    if config.get("model_type") not in PROCESSORS:
        return f"Tailrace has no vision tower for {config.get('model_type')}"
    if not checkpoint.max_images:
        return "--language-model-only or --limit-mm-per-prompt turns them off"
    if processor_config(checkpoint) is None:
        return "its checkpoint has no preprocessor_config.json"
    return None


def processor_config(checkpoint: Checkpoint) -> dict[str, Any] | None:
    """Newer checkpoints keep it inside the config of their whole processor."""
    whole = checkpoint.optional_config("processor_config.json") or {}
    return whole.get("image_processor") or checkpoint.optional_config("preprocessor_config.json")


def load_image_processor(checkpoint: Checkpoint) -> Any:
    model_type = read_json(checkpoint.config_path)["model_type"]
    processor_class = pkgutil.resolve_name(f"transformers.models.{PROCESSORS[model_type]}")
    try:
        processor = processor_class.from_dict(processor_config(checkpoint))
    except Exception as error:  # config validators raise classes of their own
        raise unusable(f"is not valid ({first_line(error)})") from error
    if not processor.do_resize:
        raise unusable("turns do_resize off, which is not supported")
    if getattr(processor, "do_pan_and_scan", False):
        raise unusable("turns do_pan_and_scan on, which is not supported")
    return processor


def unusable(problem: str) -> StartupError:
    return StartupError(
        f"the image processor's config {problem}: correct it, or use --language-model-only"
    )
