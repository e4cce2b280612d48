"""Writes deltas as OpenAI's chunks and responses."""

import base64
import sys
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from orjson import Fragment

from tailrace_gateway.apis.base import ResponseWriter
from tailrace_gateway.apis.encoding import Json, json_array
from tailrace_gateway.apis.openai.logprobs import (
    chat_logprobs,
    completion_logprobs,
    name_by_id,
    prompt_logprobs,
)
from tailrace_gateway.frontend.call import Call
from tailrace_gateway.frontend.output.delta import Delta, ToolCall

# OpenAI lacks these, so its client raises AttributeError for one that is absent and not null.
UNUSED_PROMPT_FIELDS = {"prompt_logprobs": None, "prompt_token_ids": None}


def make_writer(call: Call) -> ResponseWriter[Json]:
    if call.writer.options.get("embedding_format"):
        return EmbeddingWriter(call)
    if call.response_options.is_chat:
        return ChatWriter(call)
    return CompletionWriter(call)


class OpenAIWriter(ResponseWriter[Json]):
    """What all three routes' responses have: the fields that they begin with, and the usage."""

    def __init__(self, call: Call, *, id_prefix: str, object_name: str) -> None:
        super().__init__(call)
        self._header: Json = {
            "id": f"{id_prefix}-{self.options.request_id}",
            "object": object_name,
            "created": self.options.created,
            "model": self.options.model_name,
        }

    def _usage_json(self) -> Json:
        usage = self.usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }


class GenerationWriter(OpenAIWriter):
    """What chat and completions share. A chunk holds one delta of one choice."""

    def __init__(self, call: Call, *, id_prefix: str, object_name: str) -> None:
        super().__init__(call, id_prefix=id_prefix, object_name=object_name)
        self._final_usage = call.writer.options.get("final_usage", False)
        self._running_usage = call.writer.options.get("running_usage", False)
        by_id = call.writer.options.get("names_tokens_by_id")
        self._name_token = name_by_id if by_id else call.model.tokenizer.token_text
        self._shows_every_token = self.options.with_token_ids or self.options.with_logprobs
        self._begun_choices: set[int] = set()

    def chunks(self, deltas: Sequence[Delta]) -> list[Json]:
        chunks = []
        for delta in deltas:
            self.usage.add(delta)
            is_first = delta.index not in self._begun_choices
            if is_first:
                self._begun_choices.add(delta.index)
            # A token may add no text yet, such as when it could be the start of a stop string.
            if delta.parts or delta.finish_reason or is_first or self._shows_every_token:
                chunks.append(self._chunk(self._choice(delta, is_first=is_first, is_whole=False)))
        return chunks

    def closing(self) -> list[Json]:
        if not self._final_usage:
            return []
        return [{**self._header, "choices": [], "usage": self._usage_json()}]

    def whole(self, choices: Sequence[Delta]) -> Json:
        written = []
        for choice in choices:
            self.usage.add(choice)
            written.append(self._choice(choice, is_first=True, is_whole=True))
        return {**self._header, "choices": written, "usage": self._usage_json()}

    @abstractmethod
    def _choice(self, delta: Delta, *, is_first: bool, is_whole: bool) -> Json:
        """An entry of `choices`. The first for each choice also holds what repeats the prompt."""

    def _chunk(self, choice: Json) -> Json:
        chunk = {**self._header, "choices": [choice]}
        if self._running_usage:
            chunk["usage"] = self._usage_json()
        return chunk

    def _prompt_logprobs(self, delta: Delta) -> Fragment:
        prompt = self.call.prompts[delta.index // self.call.n]
        return prompt_logprobs(self.call.model.tokenizer, prompt, delta.prompt_scores)


class CompletionWriter(GenerationWriter):
    def __init__(self, call: Call) -> None:
        super().__init__(call, id_prefix="cmpl", object_name="text_completion")
        self._text_offsets = [0] * len(call.requests)  # of each choice's next token

    def _choice(self, delta: Delta, *, is_first: bool, is_whole: bool) -> Json:
        options = self.options
        text, _, _ = delta.by_kind()  # Only a chat is parsed for reasoning and tool calls.
        choice: Json = {
            "index": delta.index,
            "text": text,
            "logprobs": None,
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
        }
        if is_whole:
            choice |= UNUSED_PROMPT_FIELDS
        if is_first:
            prompt_index = delta.index // self.call.n
            if options.echoes:
                choice["text"] = options.echoes[prompt_index] + text
            if options.with_token_ids:
                choice["prompt_token_ids"] = self.call.prompts[prompt_index]
            if options.with_prompt_logprobs:
                choice["prompt_logprobs"] = self._prompt_logprobs(delta)
        if options.with_token_ids:
            choice["token_ids"] = delta.token_ids
        if options.with_logprobs:
            choice["logprobs"] = self._logprobs(delta, echo=is_first and bool(options.echoes))
        return choice

    def _logprobs(self, delta: Delta, *, echo: bool) -> Json:
        prompt = self.call.prompts[delta.index // self.call.n]
        token_ids = prompt + delta.token_ids if echo else delta.token_ids
        # The prompt's first token has no score.
        scores = [None, *delta.prompt_scores, *delta.scores] if echo else delta.scores
        logprobs, next_offset = completion_logprobs(
            self.call.model.tokenizer,
            self._name_token,
            token_ids,
            scores,
            self._text_offsets[delta.index],
        )
        self._text_offsets[delta.index] = next_offset
        return logprobs


class ChatWriter(GenerationWriter):
    def __init__(self, call: Call) -> None:
        super().__init__(call, id_prefix="chatcmpl", object_name="chat.completion.chunk")

    def opening(self) -> list[Json]:
        """Each choice opens with its role."""
        chunks = []
        for index in range(len(self.call.requests)):
            choice = {
                "index": index,
                "delta": {"role": "assistant", "content": ""},
                "logprobs": None,
                "finish_reason": None,
            }
            chunks.append(self._chunk(choice))
        if self.options.with_token_ids:
            chunks[0]["prompt_token_ids"] = self.call.prompts[0]
        return chunks

    def whole(self, choices: Sequence[Delta]) -> Json:
        """A chat has one prompt, so what repeats it stands beside the choices and not in them."""
        response = super().whole(choices) | UNUSED_PROMPT_FIELDS
        response["object"] = "chat.completion"
        if self.options.with_prompt_logprobs:
            response["prompt_logprobs"] = self._prompt_logprobs(choices[-1])
        if self.options.with_token_ids:
            response["prompt_token_ids"] = self.call.prompts[0]
        return response

    def _choice(self, delta: Delta, *, is_first: bool, is_whole: bool) -> Json:
        options = self.options
        message_key = "message" if is_whole else "delta"
        choice: Json = {
            "index": delta.index,
            message_key: message_json(delta, is_whole=is_whole),
            "logprobs": None,
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
        }
        if is_first and options.with_prompt_logprobs and not is_whole:
            choice["prompt_logprobs"] = self._prompt_logprobs(delta)
        if options.with_token_ids:
            choice["token_ids"] = delta.token_ids
        if options.with_logprobs:
            tokenizer = self.call.model.tokenizer
            choice["logprobs"] = chat_logprobs(
                tokenizer, self._name_token, delta.token_ids, delta.scores
            )
        return choice


class EmbeddingWriter(OpenAIWriter):
    def __init__(self, call: Call) -> None:
        super().__init__(call, id_prefix="embd", object_name="list")

    def whole(self, choices: Sequence[Delta]) -> Json:
        for choice in choices:
            self.usage.add(choice)
        data = json_array(map(self._entry, choices))
        return {**self._header, "data": data, "usage": self._usage_json()}

    def _entry(self, choice: Delta) -> Json:
        entry: Json = {"object": "embedding", "index": choice.index}
        options = self.call.writer.options
        if options["embedding_format"] == "float":
            entry["embedding"] = list(choice.embedding)
        else:
            raw = packed(choice.embedding, options["embed_dtype"], options["endianness"])
            entry["embedding"] = base64.b64encode(raw).decode()
        return entry


def packed(values: Sequence[float], dtype: str, endianness: str) -> bytes:
    numbers: NDArray[Any] = np.array(list(values), np.float32)
    if dtype == "bfloat16":
        # NumPy lacks it. It is the upper half of a float32, rounded to the nearest even value.
        bits = numbers.view(np.uint32)
        numbers = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
    else:
        numbers = numbers.astype(dtype)
    return (numbers if endianness in ("native", sys.byteorder) else numbers.byteswap()).tobytes()


def message_json(delta: Delta, *, is_whole: bool) -> Json:
    """A chat's whole `message`, or one chunk's `delta`."""
    text, reasoning, tool_calls = delta.by_kind()
    message: Json = {"role": "assistant"} if is_whole else {}
    if text or not (reasoning or tool_calls):
        message["content"] = text
    elif is_whole:
        message["content"] = None
    if reasoning or is_whole:
        message["reasoning"] = reasoning or None
    if tool_calls:
        message["tool_calls"] = [tool_call_json(call, is_whole=is_whole) for call in tool_calls]
    return message


def tool_call_json(call: ToolCall, *, is_whole: bool) -> Json:
    written: Json = {} if is_whole else {"index": call.index}
    if call.id:
        written["id"] = call.id
        written["type"] = "function"
        written["function"] = {"name": call.name, "arguments": call.arguments}
    else:
        written["function"] = {"arguments": call.arguments}
    return written
