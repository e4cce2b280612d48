"""Divides a step's attention and recurrences among programs. This runs on the host.

A work list has a row for each program of a grid whose size depends only on the batch's size. So a
CUDA graph serves any mix of prompts and decodes. A row of zeros tells its program to end at once.
"""

from dataclasses import dataclass

import numpy as np

from tailrace_kernels.chunks import BatchLimits, Chunks, Ints
from tailrace_kernels.gpu.launch import cdiv
from tailrace_kernels.params import ImageAttention

# The fields of a work item. The first four are those of a chunk, for the item's own tokens.
FIRST_TOKEN = 0
ROW = 1
START = 2
SIZE = 3  # 0 if the program has no work
# For attention:
BEGIN = 4  # the range of keys
END = 5
PART = 6  # where the partial result goes, or UNSPLIT if the range has all of the tile's keys
NUM_PARTS = 7
ITEM_WIDTH = 8
UNSPLIT = -1
# For a recurrence:
NUM_KEPT = 4  # the state is stored after so many of the tokens, unless that is none
RUN_WIDTH = 5


@dataclass(frozen=True)
class AttentionPlanner:
    """Cuts chunks into tiles of queries, and the keys of the longest tiles into pieces.

    The list begins with `num_pieces` rows for the tiles whose pieces must be merged. The work items
    follow, longest first, so that no long one starts when the others are nearly done.
    """

    min_size: int  # it takes the chunks of these sizes
    max_size: int
    tile_tokens: int
    window: int
    span: int  # pieces begin at multiples of so many keys
    num_pieces: int  # that the step's work should come in, to keep the whole card busy
    max_parts: int  # the partial results that there is room for
    # With this, every piece is one span. Results then do not depend on which tiles are split.
    has_fixed_pieces: bool
    image_attention: ImageAttention = "causal"

    def shape(self, limits: BatchLimits) -> tuple[int, ...]:
        num_chunks = limits.count_chunks(self.min_size)
        tokens = min(limits.tokens, num_chunks * self.max_size)
        # Tiles lie at absolute positions, so both ends of a chunk may leave one partly empty.
        max_tiles = min(tokens, tokens // self.tile_tokens + 2 * num_chunks)
        added_by_splits = self.max_parts if self.has_fixed_pieces else self.num_pieces
        return self.num_pieces + max_tiles + added_by_splits, ITEM_WIDTH

    def has_work(self, largest_size: int) -> bool:
        return largest_size >= self.min_size

    def fill(self, work: Ints, chunks: Chunks) -> None:
        # Until the end, an item is a column, so that each of its fields is a contiguous array.
        tiles = np.zeros((ITEM_WIDTH, len(chunks.sizes)), np.int32)
        tiles[:BEGIN] = chunks.first_tokens, chunks.rows, chunks.starts, chunks.sizes
        if self.min_size > 1 or chunks.sizes.max() > 1:  # or else each chunk is a tile already
            is_own = (chunks.sizes >= self.min_size) & (chunks.sizes <= self.max_size)
            if not is_own.any():
                return
            tiles = self._cut_into_tiles(tiles[:, is_own])
        tiles[BEGIN] = np.maximum(tiles[START] - (self.window - 1), 0)
        tiles[END] = tiles[START] + tiles[SIZE]
        self._widen_for_images(tiles, chunks)
        tiles[PART] = UNSPLIT

        num_spans = (tiles[END] - 1) // self.span + 1 - tiles[BEGIN] // self.span
        fair_share = cdiv(int(num_spans.sum()), self.num_pieces)
        items = tiles
        if num_spans.max() > fair_share:
            piece_spans = 1 if self.has_fixed_pieces else fair_share
            split = self._split_longest(tiles, num_spans, fair_share, piece_spans)
            work[: split.shape[1]] = split.T
            pieces = self._cut_into_pieces(split, piece_spans)
            items = np.concatenate([pieces, tiles[:, tiles[PART] == UNSPLIT]], axis=1)
        longest_first = (items[BEGIN] - items[END]).argsort()
        work[self.num_pieces :][: len(longest_first)] = items.take(longest_first, axis=1).T

    def _widen_for_images(self, tiles: Ints, chunks: Chunks) -> None:
        if self.image_attention != "causal" and chunks.num_ahead is not None:
            tiles[END] += chunks.num_ahead[tiles[FIRST_TOKEN] + tiles[SIZE] - 1]
        if self.image_attention == "whole" and chunks.num_behind is not None:
            image_starts = tiles[START] - chunks.num_behind[tiles[FIRST_TOKEN]]
            tiles[BEGIN] = np.minimum(tiles[BEGIN], image_starts)

    def _cut_into_tiles(self, chunks: Ints) -> Ints:
        counts = (chunks[START] % self.tile_tokens + chunks[SIZE] - 1) // self.tile_tokens + 1
        tiles = chunks.repeat(counts, axis=1)
        borders = (tiles[START] // self.tile_tokens + count_up(counts)) * self.tile_tokens
        starts = np.maximum(tiles[START], borders)
        ends = np.minimum(tiles[START] + tiles[SIZE], borders + self.tile_tokens)
        tiles[FIRST_TOKEN] += starts - tiles[START]
        tiles[START] = starts
        tiles[SIZE] = ends - starts
        return tiles

    def _split_longest(
        self, tiles: Ints, num_spans: Ints, fair_share: int, piece_spans: int
    ) -> Ints:
        """Give parts to the tiles with more than a fair share, while they fit. Return those."""
        longest = (-num_spans).argsort()[: np.count_nonzero(num_spans > fair_share)]
        counts = -(-num_spans[longest] // piece_spans)
        ends = counts.cumsum()
        fits = ends <= self.max_parts
        split = longest[fits]
        tiles[PART, split] = (ends - counts)[fits]
        tiles[NUM_PARTS, split] = counts[fits]
        return tiles.take(split, axis=1)

    def _cut_into_pieces(self, tiles: Ints, piece_spans: int) -> Ints:
        pieces = tiles.repeat(tiles[NUM_PARTS], axis=1)
        indexes = count_up(tiles[NUM_PARTS])
        borders = (pieces[BEGIN] // self.span + indexes * piece_spans) * self.span
        pieces[BEGIN] = np.maximum(pieces[BEGIN], borders)
        pieces[END] = np.minimum(pieces[END], borders + piece_spans * self.span)
        pieces[PART] += indexes
        return pieces


@dataclass(frozen=True)
class RecurrencePlanner:
    """Lists runs of tokens for one of the two recurrence kernels.

    The tiled kernel takes the tokens of a chunk that are not tentative, if there are at least
    `min_tiled` of them. The stepwise kernel runs after it, and takes all that is left.
    """

    min_tiled: int
    is_tiled: bool

    def shape(self, limits: BatchLimits) -> tuple[int, ...]:
        return limits.count_chunks(self.min_tiled if self.is_tiled else 1), RUN_WIDTH

    def has_work(self, largest_size: int) -> bool:
        return largest_size >= (self.min_tiled if self.is_tiled else 1)

    def fill(self, work: Ints, chunks: Chunks) -> None:
        num_kept = chunks.sizes - chunks.num_tentative
        num_tiled = np.where(num_kept >= self.min_tiled, num_kept, 0)
        runs = np.array(chunks[:RUN_WIDTH])
        if self.is_tiled:
            runs[SIZE] = num_tiled
            runs[NUM_KEPT] = num_tiled
        else:
            runs[FIRST_TOKEN] += num_tiled
            runs[START] += num_tiled
            runs[SIZE] -= num_tiled
            runs[NUM_KEPT] = num_kept - num_tiled
        longest_first = (-runs[SIZE]).argsort()[: np.count_nonzero(runs[SIZE])]
        work[: len(longest_first)] = runs.take(longest_first, axis=1).T


def count_up(counts: Ints) -> Ints:
    """Count from 0 up to each count in turn: [2, 3] gives [0, 1, 0, 1, 2]."""
    ends = counts.cumsum(dtype=np.int32)
    firsts: Ints = (ends - counts).repeat(counts)
    return np.arange(len(firsts), dtype=np.int32) - firsts
