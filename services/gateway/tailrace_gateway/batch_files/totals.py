"""Adds up the results of a batch file, for its summary."""

import re
from collections import Counter
from typing import NamedTuple

from tailrace_gateway.apis.encoding import Json

# Errors that differ only in their numbers or their quoted names are of one kind.
PARTICULARS = re.compile(r"\d+|'[^']*'")
MAX_ERROR_KINDS = 1000
MAX_EXAMPLE_LENGTH = 300


class CommonError(NamedTuple):
    num_lines: int
    example: str  # the first one's message, which begins with its line number


def has_failed(result: Json) -> bool:
    return bool(result.get("error"))


class Totals:
    def __init__(self) -> None:
        self.succeeded = 0
        self.failed = 0
        self.prompt_tokens = 0
        self.output_tokens = 0
        self._error_counts = Counter[str]()
        self._examples: dict[str, str] = {}

    def add(self, result: Json) -> None:
        if has_failed(result):
            self._add_error(str(result["error"].get("message")))
            return
        self.succeeded += 1
        usage = result.get("response", {}).get("body", {}).get("usage") or {}
        # Each API has its own names, and Anthropic's input_tokens leaves out the cached ones.
        for name in "prompt_tokens", "input_tokens", "cache_read_input_tokens":
            self.prompt_tokens += usage.get(name) or 0
        for name in "completion_tokens", "output_tokens":
            self.output_tokens += usage.get(name) or 0

    def commonest_errors(self, count: int) -> list[CommonError]:
        commonest = self._error_counts.most_common(count)
        return [CommonError(num_lines, self._examples[kind]) for kind, num_lines in commonest]

    def _add_error(self, message: str) -> None:
        self.failed += 1
        example = message[:MAX_EXAMPLE_LENGTH]
        kind = PARTICULARS.sub("", example)
        if kind in self._examples or len(self._examples) < MAX_ERROR_KINDS:
            self._examples.setdefault(kind, example)
            self._error_counts[kind] += 1
