"""A loaded vision tower, which is the scheduler's `Encoder`."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from tailrace_engine.messages import Image
from tailrace_engine.scheduler.plan import Features
from tailrace_engine.vision.families import Inputs, TowerFamily
from tailrace_engine.vision.layers import tower_ops
from tailrace_engine.vision.pace import PacedTask
from tailrace_kernels.ops import Ops
from tailrace_shared.errors import first_line
from tailrace_shared.images.pixels import open_image, resized, to_rgb

IDLE_SECONDS = 0.005  # it is short because the core reads no commands while it waits
WEIGHTS_PER_SQUARED_WIDTH = 12  # in a usual layer of a language model


@dataclass(frozen=True)
class TowerEncoding:
    task: PacedTask[Features]
    work_per_token: int

    def advance(self, num_tokens: int, *, may_wait: bool) -> Features | None:
        max_wait = IDLE_SECONDS if may_wait else 0
        try:
            return self.task.advance(num_tokens * self.work_per_token, max_wait)
        except Exception as error:  # Pillow and Transformers raise many kinds, and memory may end
            raise ValueError(first_line(error)) from error

    def cancel(self) -> None:
        self.task.cancel()


@dataclass(frozen=True)
class Tower:
    family: TowerFamily
    processor: Any
    model: Any
    ops: Ops[Any]
    dtype: torch.dtype  # of the activations

    def __call__(self, image: Image) -> TowerEncoding:
        num_layers = self.family.config.text_config.num_hidden_layers
        work_per_token = WEIGHTS_PER_SQUARED_WIDTH * self.family.width**2 * num_layers
        return TowerEncoding(PacedTask(partial(self._prepare, image), self._encode), work_per_token)

    def _prepare(self, image: Image) -> Inputs:
        pixels = resized(to_rgb(open_image(image.data)), image.resizes, self.processor.resample)
        return self.family.preprocess(self.processor, pixels)

    @torch.no_grad()
    def _encode(self, inputs: Inputs) -> Features:
        tower_ops.set(self.ops)
        on_device = {
            name: each.to(self.ops.device, self.dtype if each.is_floating_point() else None)
            for name, each in inputs.items()
        }
        features = self.family.encode(self.model, on_device).float().cpu()
        if not features.isfinite().all():  # they would reach other requests through the KV pool
            raise ValueError("its features overflow: use --dtype bfloat16")
        return features.numpy().copy()  # the back end's own buffers are never given back
