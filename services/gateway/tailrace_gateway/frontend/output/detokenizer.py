"""Turns one request's tokens into text. The result does not depend on how they were grouped."""

import codecs
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from tailrace_gateway.frontend.output.delta import Delta, Reasoning
from tailrace_gateway.frontend.output.parsers.released_reasoning import ReasoningParser
from tailrace_gateway.frontend.output.parsers.released_tool_calls import ToolCallParser, ToolParsing
from tailrace_gateway.frontend.output.parsers.reply import ReplyParser, ReplyParsing
from tailrace_gateway.frontend.output.stop_strings import StopStrings
from tailrace_gateway.frontend.tokenizer import Tokenizer


@dataclass(frozen=True)
class DetokenizeOptions:
    """It is stored with a resumable call, so never rename a field, and give a new one a default."""

    stop: Sequence[str] = ()
    stop_token_ids: frozenset[int] = frozenset()
    eos_token_ids: frozenset[int] = frozenset()
    min_tokens: int = 0
    include_stop: bool = False
    skip_special_tokens: bool = True
    marker_ids: frozenset[int] = frozenset()  # special tokens that a parser must see
    # Only a context of version 1 has these two. "opened" means that the prompt began a thought.
    reasoning: Literal["off", "on", "opened"] = "off"
    tools: ToolParsing | None = None
    drops_leading_space: bool = False  # That space is only SentencePiece's mark on a first word.
    reply: ReplyParsing | None = None


class Detokenizer:
    """Decodes tokens, ends the text at a stop, and splits off reasoning and tool calls."""

    def __init__(
        self, index: int, tokenizer: Tokenizer, options: DetokenizeOptions, request_id: bytes = b""
    ) -> None:
        self._index = index
        self._tokenizer = tokenizer
        self._options = options
        self._skipped_ids = tokenizer.special_ids if options.skip_special_tokens else frozenset()
        if options.marker_ids:
            self._skipped_ids -= options.marker_ids
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._stop_strings = StopStrings(options.stop, include=options.include_stop)
        self._reply_parser = None
        if options.reply:
            self._reply_parser = ReplyParser(options.reply, self._stop_strings, request_id)
        self._reasoning_parser = None
        if options.reasoning != "off":
            self._reasoning_parser = ReasoningParser(opened=options.reasoning == "opened")
        self._tool_parser = ToolCallParser(options.tools, request_id) if options.tools else None
        self._num_tokens = 0
        self._drops_space = options.drops_leading_space

    def feed(self, token_ids: Iterable[int], *, is_last: bool) -> Delta:
        """Tokens after a stop are dropped. Do not call this again once a delta has finished."""
        delta = Delta(self._index)
        text = self._decode(token_ids, delta, is_last=is_last)
        if self._reasoning_parser:
            reasoning, text = self._reasoning_parser.feed(text, is_last=bool(delta.finish_reason))
            if reasoning:
                delta.parts.append(Reasoning(reasoning))
        if self._tool_parser:
            self._tool_parser.feed(text, delta)
        elif text:
            delta.parts.append(text)
        return delta

    def _decode(self, token_ids: Iterable[int], delta: Delta, *, is_last: bool) -> str:
        """Put the tokens and any finish in `delta`, and return the text that is safe to send.

        A reply parser takes the text instead, and puts its parts in `delta` itself.
        """
        options = self._options
        stop_strings = self._stop_strings
        text = ""
        for token_id in token_ids:
            self._num_tokens += 1
            delta.token_ids.append(token_id)
            is_stop_token = token_id in options.stop_token_ids
            if token_id not in self._skipped_ids and (not is_stop_token or options.include_stop):
                piece = self._utf8.decode(self._tokenizer.token_bytes(token_id))
                if self._drops_space:
                    self._drops_space = False
                    piece = piece.removeprefix(" ")
                may_stop = self._num_tokens > options.min_tokens
                if self._reply_parser:
                    self._reply_parser.feed(piece, delta, may_stop=may_stop)
                else:
                    text += stop_strings.feed(piece, may_stop=may_stop) if options.stop else piece
                if stop_strings.matched is not None:
                    delta.finish_reason = "stop"
                    delta.stop_reason = stop_strings.matched
                    break
            if is_stop_token:
                delta.finish_reason = "stop"
                delta.stop_reason = None if token_id in options.eos_token_ids else token_id
                break
        if is_last or delta.finish_reason:
            delta.finish_reason = delta.finish_reason or "length"
            text += self._finish(delta)
        return text

    def _finish(self, delta: Delta) -> str:
        rest = self._utf8.decode(b"", final=True)
        if self._reply_parser:
            self._reply_parser.finish(rest, delta)
            return ""
        return self._stop_strings.held + rest if self._stop_strings.matched is None else ""
