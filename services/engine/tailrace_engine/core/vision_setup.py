"""Decides whether a core reads images, and says how to load its vision tower."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from tailrace_engine.image_spec import ImageSpec
from tailrace_engine.layers.shard import Shard
from tailrace_engine.models.loader import checked_config
from tailrace_engine.scheduler.plan import Encoder
from tailrace_engine.settings import EngineSettings
from tailrace_kernels.ops import Ops
from tailrace_shared.checkpoint import Checkpoint
from tailrace_shared.images.processors import why_no_images


class Vision(NamedTuple):
    spec: ImageSpec | None
    modules: Sequence[str]  # of the checkpoint, which the tower reads
    load: Callable[[Ops[Any], torch.dtype | None], Encoder | None]


NO_VISION = Vision(None, (), lambda ops, dtype: None)


def find_vision(checkpoint: Checkpoint, settings: EngineSettings, shard: Shard) -> Vision:
    if why_no_images(checkpoint):
        return NO_VISION
    # A bad config is refused before any weights are downloaded.
    checked_config(checkpoint, settings.max_model_len, shard, settings.quantization)
    # This imports Transformers' model classes, which takes seconds.
    from tailrace_engine.vision.loader import has_tower_weights, load_tower, tower_family

    family = tower_family(checkpoint)
    if not has_tower_weights(checkpoint, family):
        return NO_VISION
    return Vision(family.spec, family.modules, partial(load_tower, checkpoint, family))
