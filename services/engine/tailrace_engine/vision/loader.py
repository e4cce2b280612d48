"""Builds Transformers' model without its language model, and fills in the checkpoint's tensors."""

import logging
from typing import Any

import torch
from torch import nn
from transformers import AutoModel
from transformers.activations import GELUTanh

from tailrace_engine.loading.files.find import find_tensors
from tailrace_engine.loading.files.stored import StoredTensor
from tailrace_engine.loading.quantized.scheme import find_scheme
from tailrace_engine.loading.weights import DummyWeights, Weights, WeightSource, is_within
from tailrace_engine.models.config import parse_config, raw_config
from tailrace_engine.models.loader import check_fits
from tailrace_engine.vision import layers
from tailrace_engine.vision.families import TOWERS, UNUSED_HEAD, TowerFamily
from tailrace_engine.vision.layers import BackEndLayerNorm, PacedLinear
from tailrace_engine.vision.tower import Tower
from tailrace_kernels.ops import Ops
from tailrace_shared.checkpoint import Checkpoint
from tailrace_shared.images.processors import load_image_processor

log = logging.getLogger(__name__)

# The names of an MLP's first product and of its activation, in SigLIP and in Qwen3-VL.
ACTIVATIONS_AFTER = {"fc1": "activation_fn", "linear_fc1": "act_fn"}


def tower_family(checkpoint: Checkpoint) -> TowerFamily:
    config = parse_config(checkpoint, raw_config(checkpoint))
    return TOWERS[config.model_type](config)


def has_tower_weights(checkpoint: Checkpoint, family: TowerFamily) -> bool:
    """Some checkpoints were saved without their tower, but with its config."""
    if checkpoint.is_dummy or tower_tensors(checkpoint, family):
        return True
    log.warning(
        "The checkpoint has no tensors of its vision tower, so it is served without images."
    )
    return False


def tower_tensors(checkpoint: Checkpoint, family: TowerFamily) -> list[StoredTensor]:
    return [each for each in find_tensors(checkpoint) if is_within(each, family.modules)]


def count_weights(model: nn.Module) -> int:
    return sum(each.numel() for each in model.parameters())


def empty_tower(family: TowerFamily) -> Any:
    """Return the model with shapes but no values."""
    layers.register_attention()
    implementations = {"vision_config": layers.IMPLEMENTATION}
    with torch.device("meta"):
        model = AutoModel.from_config(family.config, attn_implementation=implementations)
    for name, _ in list(model.named_children()):
        if name not in family.modules:
            delattr(model, name)
    return model


def load_tower(
    checkpoint: Checkpoint, family: TowerFamily, ops: Ops[Any], dtype: torch.dtype | None
) -> Tower:
    """With no `dtype`, the matrices keep the checkpoint's. They are never quantized here."""
    processor = load_image_processor(checkpoint)
    model = empty_tower(family)
    check_fits(count_weights(model) * (dtype or torch.bfloat16).itemsize, ops.device)
    activation_dtype = ops.activation_dtype(dtype or torch.float32)
    compute_buffers(model)
    if checkpoint.is_dummy:
        dummy = DummyWeights(dtype or family.config.dtype or torch.float32)
        fill(model, "", dummy, ops, activation_dtype)
    else:
        scheme = find_scheme(checkpoint, raw_config(checkpoint))
        weights = Weights(tower_tensors(checkpoint, family), dtype, family.tensor_renames, scheme)
        weights.leave_out(UNUSED_HEAD)
        fill(model, "", weights, ops, activation_dtype)
        weights.check_all_read()
        weights.warn()
    return Tower(family, processor, model.to(ops.device).eval(), ops, activation_dtype)


def compute_buffers(model: Any) -> None:
    """Some buffers, such as RoPE's frequencies, are not stored. The initializers set them."""
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.empty_like(buffer, device="cpu"))
    model.initialize_weights()


def fill(
    module: nn.Module, prefix: str, weights: WeightSource, ops: Ops[Any], dtype: torch.dtype
) -> None:
    """Give the module and all within it their tensors. `dtype` is that of the activations."""
    own = {
        name: weights.floats(prefix + name, *empty.shape).to(dtype)
        for name, empty in module.state_dict().items()
        if "." not in name
    }
    module.load_state_dict(own, strict=False, assign=True)
    for name, child in list(module.named_children()):
        within = f"{prefix}{name}."
        if isinstance(child, nn.Linear):
            matrix = weights.matrix(f"{within}weight", child.out_features, child.in_features)
            has_bias = "bias" in child.state_dict()
            bias = weights.bias(f"{within}bias", child.out_features) if has_bias else None
            has_gelu = take_gelu(module, name)
            setattr(module, name, PacedLinear(ops, matrix, bias, dtype, has_gelu=has_gelu))
            continue
        fill(child, within, weights, ops, dtype)
        on_back_end = layers.uses_back_end(ops)
        if on_back_end and isinstance(child, nn.LayerNorm) and "bias" in child.state_dict():
            setattr(module, name, BackEndLayerNorm(ops, child))


def take_gelu(mlp: nn.Module, product_name: str) -> bool:
    """If a GELU follows this product, remove it, so that the product's kernel can apply it."""
    name = ACTIVATIONS_AFTER.get(product_name)
    if name is None or not isinstance(getattr(mlp, name, None), GELUTanh):
        return False
    setattr(mlp, name, nn.Identity())
    return True
