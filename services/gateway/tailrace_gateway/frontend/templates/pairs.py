"""What a tokenizer puts around the two texts that a cross-encoder reads."""

from itertools import groupby
from typing import Any, NamedTuple


class Segment(NamedTuple):
    text_index: int | None  # None for special tokens
    type_id: int
    token_ids: list[int]


class PairTemplate:
    """With it, a query is tokenized once for all of its documents."""

    def __init__(self, backend: Any) -> None:
        probe = backend.encode("a", "b")
        tokens = zip(probe.sequence_ids, probe.type_ids, probe.ids, strict=True)
        self._segments = [
            Segment(text_index, type_id, [token_id for _, _, token_id in group])
            for (text_index, type_id), group in groupby(tokens, key=lambda token: token[:2])
        ]
        self.num_special_tokens = sum(each is None for each in probe.sequence_ids)

    def apply(self, first: list[int], second: list[int]) -> tuple[list[int], list[int]]:
        """Return the token ids and the token types."""
        token_ids: list[int] = []
        type_ids: list[int] = []
        for text_index, type_id, own_ids in self._segments:
            ids = own_ids if text_index is None else (first, second)[text_index]
            token_ids += ids
            type_ids += [type_id] * len(ids)
        return token_ids, type_ids


def truncated_lengths(first: int, second: int, room: int) -> tuple[int, int]:
    """Cut the longer text first, and then both evenly, as Transformers does."""
    if first + second <= room:
        return first, second
    shorter = min(first, second, room // 2)
    return (room - shorter, shorter) if first > second else (shorter, room - shorter)
