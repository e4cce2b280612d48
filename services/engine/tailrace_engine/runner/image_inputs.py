"""The part of a step's batch that describes images, at fixed addresses like the rest."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from tailrace_engine.image_spec import ImageSpec
from tailrace_engine.scheduler.plan import ImageGrid, StepPlan
from tailrace_kernels.chunks import Chunks, Ints
from tailrace_kernels.copies import upload_into
from tailrace_kernels.ops import Batch
from tailrace_kernels.params import MROPE_AXES

# The columns of a layout, which has a row for each position. In plain text, all are zero.
ROPE_OFFSETS = slice(MROPE_AXES)
NUM_AHEAD = MROPE_AXES
NUM_BEHIND = MROPE_AXES + 1
LAYOUT_WIDTH = MROPE_AXES + 2


class ImageLayouts:
    """Remembers where each running request has its images."""

    def __init__(self, spec: ImageSpec) -> None:
        self.spec = spec
        self._by_row: dict[int, Ints] = {}

    def update(self, plan: StepPlan) -> None:
        for request in plan.new_requests:
            self._by_row.pop(request.row, None)
            if request.image_grids:
                self._by_row[request.row] = self._lay_out(request.image_grids)

    def of_step(self, plan: StepPlan, size: int) -> Ints | None:
        """Return the layout of a batch of `size` tokens, or None if none of its rows has images."""
        if not (self._by_row and any(chunk.row in self._by_row for chunk in plan.chunks)):
            return None
        layout = np.zeros((size, LAYOUT_WIDTH), np.int32)
        index = 0
        for row, start, count, _ in plan.chunks:
            own = self._by_row.get(row)
            if own is not None:
                listed = own[start : start + count]
                layout[index : index + count] = own[-1]
                layout[index : index + len(listed)] = listed
            index += count
        return layout

    def _lay_out(self, grids: Sequence[ImageGrid]) -> Ints:
        """The last row stands for all the text after the last image.

        With mRoPE, a token of an image is at the image's time and at its own row and column. The
        text after the image goes on from the largest of those, and so lags behind its positions.
        """
        layout = np.zeros((grids[-1].span.stop + 1, LAYOUT_WIDTH), np.int32)
        for span, columns in grids:
            indexes = np.arange(len(span))
            own = layout[span.start : span.stop]
            own[:, NUM_AHEAD] = indexes[::-1]
            own[:, NUM_BEHIND] = indexes
            if self.spec.has_mrope:
                places = np.stack([np.zeros_like(indexes), *np.divmod(indexes, columns)], axis=1)
                own[:, ROPE_OFFSETS] += places - indexes[:, None]
                layout[span.stop :, ROPE_OFFSETS] -= len(span) - (places.max() + 1)
        return layout


class ImageInputs:
    """It writes only in a step that has images, and in the step after, to put text back."""

    def __init__(self, layouts: ImageLayouts, text_batch: Batch) -> None:
        self._layouts = layouts
        self._spec = layouts.spec
        self._token_ids = text_batch.token_ids
        size = len(self._token_ids)
        self._is_text = self._token_ids.new_ones(size, 1, dtype=torch.float32)
        self._features = self._is_text.new_zeros(size, self._spec.num_features)
        self._rope_offsets = self._token_ids.new_zeros(size, MROPE_AXES)
        self._num_ahead = self._token_ids.new_zeros(size)
        self._num_behind = self._token_ids.new_zeros(size)
        self._layout: Ints | None = None  # of the last step
        self._written: list[slice] = []  # the last step's tokens that had features

        self.batch = replace(text_batch, is_text=self._is_text, image_features=self._features)
        if self._spec.has_mrope:
            self.batch = replace(self.batch, rope_offsets=self._rope_offsets)
        if self._spec.max_joint_span:
            self.batch = replace(self.batch, num_ahead=self._num_ahead, num_behind=self._num_behind)

    def fill(self, plan: StepPlan, size: int) -> None:
        """Call it once the batch has the plan's token ids."""
        self._fill_layout(self._layouts.of_step(plan, size))
        for tokens in self._written:
            self._is_text[tokens] = 1
            self._features[tokens] = 0
        self._written = []
        if plan.image_features:
            self._fill_features(plan)

    def describe(self, chunks: Chunks) -> Chunks:
        if self._layout is None:
            return chunks
        return chunks._replace(
            num_ahead=self._layout[:, NUM_AHEAD], num_behind=self._layout[:, NUM_BEHIND]
        )

    def _fill_layout(self, layout: Ints | None) -> None:
        targets: list[tuple[Tensor, slice | int]] = []
        if self._spec.has_mrope:
            targets.append((self._rope_offsets, ROPE_OFFSETS))
        if self._spec.max_joint_span:
            targets.append((self._num_ahead, NUM_AHEAD))
            targets.append((self._num_behind, NUM_BEHIND))
        for target, columns in targets:
            if self._layout is not None:
                target[: len(self._layout)] = 0
            if layout is not None:
                upload_into(target[: len(layout)], np.ascontiguousarray(layout[:, columns]))
        self._layout = layout

    def _fill_features(self, plan: StepPlan) -> None:
        offsets = {}  # by row: a token's index in the batch, less its position
        index = 0
        for chunk in plan.chunks:
            offsets[chunk.row] = index - chunk.start
            index += chunk.size
        for row, start, features in plan.image_features:
            first = offsets[row] + start
            tokens = slice(first, first + len(features))
            self._token_ids[tokens] = self._spec.pad_token_id
            self._is_text[tokens] = 0
            upload_into(self._features[tokens], features)
            self._written.append(tokens)
