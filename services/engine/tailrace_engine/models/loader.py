"""Loads a checkpoint as a model. The config is checked before any weights are downloaded."""

import logging
from collections.abc import Sequence
from typing import Any

import torch

from tailrace_engine.kv_cache import system_limits
from tailrace_engine.layers.shard import Shard
from tailrace_engine.loading.adapters import Adapters, check_no_bundled_adapter
from tailrace_engine.loading.context_length import context_length
from tailrace_engine.loading.files.find import find_tensors
from tailrace_engine.loading.files.weight_cache import open_cache
from tailrace_engine.loading.layer_loader import LayerLoader
from tailrace_engine.loading.quantized.scheme import find_scheme, rounding_method
from tailrace_engine.loading.rounding import Rounding
from tailrace_engine.loading.weights import DummyWeights, Weights, is_within
from tailrace_engine.models.base import Model
from tailrace_engine.models.config import load_config, raw_config, warn_of_config
from tailrace_engine.models.footprint import Footprint, measure_footprint
from tailrace_engine.models.registry import OPEN_WRAPPERS, family_of
from tailrace_kernels.ops import Ops
from tailrace_shared.checkpoint import Checkpoint
from tailrace_shared.errors import StartupError

log = logging.getLogger(__name__)

GIB = 2**30


def load_model(
    checkpoint: Checkpoint,
    ops: Ops[Any],
    dtype: torch.dtype | None = None,
    max_model_len: int | None = None,
    *,
    shard: Shard | None = None,
    adapters: Sequence[str] = (),
    quantization: str | None = None,
    cache_bytes: int = 0,
    with_mtp_head: bool = False,
    tower_modules: Sequence[str] = (),
) -> Model:
    """Load one rank's share of a model, or raise a StartupError that names what is at fault.

    `adapters` are folders or hub names, which requests then choose by number, from 1.
    `quantization` rounds the model's matrices, but not the adapters'. `cache_bytes` is the limit of
    the cache of packed weights. `tower_modules` are those that a vision tower reads.
    """
    shard = shard or Shard()
    config, footprint = checked_config(checkpoint, max_model_len, shard, quantization)
    scheme = find_scheme(checkpoint, raw_config(checkpoint))
    method = rounding_method(quantization, scheme)
    # Only the files tell the weights' type, so this assumes the smallest until they are here.
    check_fits(footprint.weight_bytes(dtype or torch.bfloat16), ops.device)
    check_no_bundled_adapter(checkpoint, served=adapters)
    lora_adapters = Adapters(adapters)
    family = family_of(config.model_type)
    max_positions = context_length(config, max_model_len)

    def build(loader: LayerLoader) -> Model:
        model = family(config, loader, max_positions)
        loader.leave_out(*OPEN_WRAPPERS.get(raw_config(checkpoint)["model_type"], ()))
        if with_mtp_head:
            model.load_mtp_head(loader)
        else:
            loader.leave_out("mtp")
        return model

    if checkpoint.is_dummy:
        if scheme:
            raise StartupError(
                "--load-format dummy cannot make a quantized checkpoint: name the model's 16-bit "
                "release, and add --quantization"
            )
        dummy = DummyWeights(dtype or config.dtype or torch.float32)
        loader = LayerLoader(ops, dummy, shard, lora_adapters, Rounding(method), show_progress=True)
        model = build(loader)
        lora_adapters.check_all_taken()
        log.warning("The weights are random (--load-format dummy), so answers mean nothing.")
        return model

    tensors = [each for each in find_tensors(checkpoint) if not is_within(each, tower_modules)]
    weights = Weights(tensors, dtype, family.tensor_renames, scheme)
    weight_bytes = footprint.weight_bytes(weights.dtype)
    check_fits(weight_bytes, ops.device)

    recipe = [raw_config(checkpoint), str(weights.dtype), method, shard.rank, shard.size]
    recipe.append(with_mtp_head)
    with open_cache(checkpoint, ops, recipe, weight_bytes, cache_bytes) as cache:
        loader = LayerLoader(
            ops, weights, shard, lora_adapters, Rounding(method), cache, show_progress=True
        )
        model = build(loader)
        if not cache.is_hit:  # which skips most tensors, but was stored only after this check
            weights.check_all_read()
    lora_adapters.check_all_taken()
    if shard.rank == 0:
        warn_of_config(checkpoint, config, model.max_positions)
        weights.warn()
        lora_adapters.warn()
        if scheme:
            scheme.warn()
    return model


def checked_config(
    checkpoint: Checkpoint, max_model_len: int | None, shard: Shard, quantization: str | None
) -> tuple[Any, Footprint]:
    """Return `load_config`'s result, if its family can run it at this length and on these ranks."""
    config = load_config(checkpoint)
    family_of(config.model_type).check_config(config)
    context_length(config, max_model_len)  # refuses one that is too long
    scheme = find_scheme(checkpoint, raw_config(checkpoint))
    return config, measure_footprint(config, rounding_method(quantization, scheme), shard, scheme)


def check_fits(weight_bytes: int, device: torch.device) -> None:
    if device.type == "cuda":
        available = torch.cuda.mem_get_info(device)[0]
        advice = "use --quantization, raise --tensor-parallel-size, or choose a smaller model"
    else:
        available = system_limits.available_memory()
        advice = "use --quantization, or choose a smaller model"
    if weight_bytes > available:
        raise StartupError(
            f"the model's weights need {weight_bytes / GIB:,.1f} GiB of memory, and "
            f"{available / GIB:,.1f} GiB are available: {advice}"
        )
