"""Turns one request's tokens into text. The result does not depend on how they were grouped."""

import codecs
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from tailrace_gateway.frontend.output.delta import Delta
from tailrace_gateway.frontend.output.parsers.reasoning import ReasoningSplitter
from tailrace_gateway.frontend.output.parsers.tool_calls import ToolCallParser, ToolParsing
from tailrace_gateway.frontend.output.stop_strings import StopStrings
from tailrace_gateway.frontend.tokenizer import Tokenizer


@dataclass(frozen=True)
class DetokenizeOptions:
    stop: Sequence[str] = ()
    stop_token_ids: frozenset[int] = frozenset()
    eos_token_ids: frozenset[int] = frozenset()
    min_tokens: int = 0
    include_stop: bool = False
    skip_special_tokens: bool = True
    marker_ids: frozenset[int] = frozenset()  # special tokens that a parser must see
    reasoning: Literal["off", "on", "opened"] = "off"
    tools: ToolParsing | None = None


class Detokenizer:
    def __init__(
        self, index: int, tokenizer: Tokenizer, decoding: DetokenizeOptions, request_id: bytes = b""
    ) -> None:
        self._index, self._tokenizer, self._decoding = index, tokenizer, decoding
        self._hidden = tokenizer.special_ids if decoding.skip_special_tokens else frozenset()
        if decoding.marker_ids:
            self._hidden -= decoding.marker_ids
        self._thoughts = None
        if decoding.reasoning != "off":
            self._thoughts = ReasoningSplitter(opened=decoding.reasoning == "opened")
        self._calls = ToolCallParser(decoding.tools, request_id) if decoding.tools else None
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._stops = StopStrings(decoding.stop, include=decoding.include_stop)
        self._count = 0

    def feed(self, tokens: Iterable[int], *, last: bool) -> Delta:
        """Tokens past a stop string are dropped. Do not feed again after a finish."""
        delta, tools = self._decode(tokens, last=last), self._decoding.tools
        last = bool(delta.finish_reason)
        if self._thoughts:
            delta.reasoning, delta.text = self._thoughts.feed(delta.text, last=last)
        if self._calls and tools:
            text, delta.text = delta.text, ""
            self._calls.feed(text, delta, last=last)
            if delta.finish_reason == "stop" and self._calls.count and tools.format != "named":
                delta.finish_reason = "tool_calls"
        return delta

    def _decode(self, tokens: Iterable[int], *, last: bool) -> Delta:
        delta, decoding, stops = Delta(self._index), self._decoding, self._stops
        for token in tokens:
            self._count += 1
            delta.token_ids.append(token)
            is_stop = token in decoding.stop_token_ids
            if token not in self._hidden and (not is_stop or decoding.include_stop):
                piece = self._utf8.decode(self._tokenizer.token_bytes(token))
                delta.text += stops.feed(piece, armed=self._count > decoding.min_tokens)
                if stops.matched is not None:
                    delta.finish_reason, delta.stop_reason = "stop", stops.matched
                    return delta
            if is_stop:
                delta.finish_reason = "stop"
                delta.stop_reason = None if token in decoding.eos_token_ids else token
                break
        if last or delta.finish_reason:
            delta.text += stops.held + self._utf8.decode(b"", final=True)
            delta.finish_reason = delta.finish_reason or "length"
        return delta
