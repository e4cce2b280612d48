"""Keeps untrusted text from spelling a *marker*: a token that gives a prompt its structure."""

import re
from typing import Any

from tailrace_shared.errors import RequestError

ZERO_WIDTH_SPACE = "\u200b"
REPLACEMENT_CHARACTER = "\ufffd"
NEVER = "(?!)"


class Markers:
    """The special tokens, and added ones in brackets, such as <tool_call> and [INST]."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        spellings = {
            token_id: token.content
            for token_id, token in backend.get_added_tokens_decoder().items()
            if token.content.strip() and (token.special or token.content.startswith(("<", "[")))
        }
        longest_first = sorted(spellings.values(), key=len, reverse=True)
        self.pattern = re.compile("|".join(map(re.escape, longest_first)) or NEVER)
        self._beginnings = {text[:end] for text in longest_first for end in range(1, len(text))}
        self._max_length = max(map(len, longest_first), default=0)
        # Any text may have characters that the vocabulary lacks.
        unknown_ids = backend.encode("\U000f0000 \u2bfe", add_special_tokens=False).ids
        self._ids = spellings.keys() - set(unknown_ids)

    def disarm(self, text: str) -> str:
        """Put a zero-width space into each marker's spelling, which makes it ordinary tokens."""
        while self.pattern.search(text):  # A match hides any other that overlaps it.
            text = self.pattern.sub(split_marker, text)
        if self._backend.normalizer:
            self._refuse_disguised_markers(text)
        return text

    def seal(self, text: str) -> str:
        """Keep whatever follows the text from completing a marker that the text begins."""
        end = text.rstrip()  # Chat templates strip their messages.
        if any(end[-length:] in self._beginnings for length in range(1, self._max_length)):
            return end + ZERO_WIDTH_SPACE + text[len(end) :]
        return text

    def _refuse_disguised_markers(self, text: str) -> None:
        """A tokenizer may turn other characters, such as full-width ones, into a marker's."""
        if self.pattern.search(self._backend.normalizer.normalize_str(text)):
            token_ids = self._backend.encode(text, add_special_tokens=False).ids
            if self._ids.intersection(token_ids):
                raise RequestError("the model would read a part of its text as a special token")


def split_marker(match: re.Match[str]) -> str:
    marker = match[0]
    if len(marker) == 1:
        return REPLACEMENT_CHARACTER
    return marker[0] + ZERO_WIDTH_SPACE + marker[1:]
