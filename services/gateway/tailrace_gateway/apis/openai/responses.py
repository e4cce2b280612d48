"""Deltas as OpenAI chunks, and joined deltas as OpenAI responses."""

import base64
from array import array
from collections.abc import Iterable

from tailrace_gateway.apis.encoding import Json, json_array
from tailrace_gateway.apis.openai import logprobs
from tailrace_gateway.frontend.call import Call
from tailrace_gateway.frontend.output.delta import Delta, ToolCall
from tailrace_gateway.frontend.output.usage import Usage


class Answer:
    """Writes one call's response, either as `opening`, `chunks` and `closing`, or `whole`."""

    def __init__(self, call: Call) -> None:
        self._call, self._shown, self._usage = call, call.presentation, Usage(call)
        shown = call.presentation
        self._every_delta = shown.with_token_ids or shown.with_logprobs
        self._offsets: dict[int, int] = {}  # in the text of each choice that has begun
        self._head: Json = {
            "id": f"{'chatcmpl' if shown.is_chat else 'cmpl'}-{shown.request_id}",
            "object": "chat.completion.chunk" if shown.is_chat else "text_completion",
            "created": shown.created,
            "model": shown.model_name,
        }

    def opening(self) -> list[Json]:
        if not self._shown.is_chat:
            return []
        role = {
            "delta": {"role": "assistant", "content": ""},
            "logprobs": None,
            "finish_reason": None,
        }
        chunks = [self._envelope({"index": i, **role}) for i in range(len(self._call.requests))]
        if self._shown.with_token_ids:
            chunks[0]["prompt_token_ids"] = self._call.prompts[0]
        return chunks

    def chunks(self, deltas: Iterable[Delta]) -> list[Json]:
        chunks = []
        for delta in deltas:
            self._usage.add(delta)
            says = delta.text or delta.finish_reason or delta.reasoning or delta.tool_calls
            if says or self._every_delta or delta.index not in self._offsets:
                chunks.append(self._envelope(self._choice(delta, "delta")))
        return chunks

    def closing(self) -> list[Json]:
        usage = {**self._head, "choices": [], "usage": self._usage_json()}
        return [usage] if self._shown.final_usage else []

    def whole(self, wholes: list[Delta]) -> Json:
        for whole in wholes:
            self._usage.add(whole)
        if self._shown.embedding_format:
            return self._embeddings(wholes)
        choices = [self._choice(whole, "message") for whole in wholes]
        response = {**self._head, "choices": choices, "usage": self._usage_json()}
        if self._shown.is_chat:
            response["object"] = "chat.completion"
            for choice in choices:
                if "prompt_logprobs" in choice:
                    response["prompt_logprobs"] = choice.pop("prompt_logprobs")
            if self._shown.with_token_ids:
                response["prompt_token_ids"] = self._call.prompts[0]
        return response

    def _choice(self, delta: Delta, chat_key: str) -> Json:
        shown, index, is_first = self._shown, delta.index, delta.index not in self._offsets
        choice: Json = {
            "index": index,
            chat_key if shown.is_chat else "text": message(delta, chat_key)
            if shown.is_chat
            else delta.text,
            "logprobs": None,
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
        }
        if is_first:
            self._open(choice, delta)
        if shown.with_token_ids:
            choice["token_ids"] = delta.token_ids
        if shown.with_logprobs:
            choice["logprobs"] = self._logprobs(delta, echoing=is_first and bool(shown.echoes))
        return choice

    def _open(self, choice: Json, delta: Delta) -> None:
        shown, which = self._shown, delta.index // self._call.n
        self._offsets[delta.index], prompt = 0, self._call.prompts[which]
        if shown.echoes:
            choice["text"] = shown.echoes[which] + delta.text
        if shown.with_token_ids and not shown.is_chat:
            choice["prompt_token_ids"] = prompt
        if shown.with_prompt_logprobs:
            tokenizer = self._call.model.tokenizer
            choice["prompt_logprobs"] = logprobs.for_prompt(tokenizer, prompt, delta.prompt_scores)

    def _logprobs(self, delta: Delta, *, echoing: bool) -> Json:
        tokenizer, index = self._call.model.tokenizer, delta.index
        if self._shown.is_chat:
            return logprobs.for_chat(tokenizer, delta.token_ids, delta.scores)
        tokens = self._call.prompts[index // self._call.n] * echoing + delta.token_ids
        scores = [None, *delta.prompt_scores, *delta.scores] if echoing else delta.scores
        made, self._offsets[index] = logprobs.for_completion(
            tokenizer, tokens, scores, self._offsets[index]
        )
        return made

    def _embeddings(self, wholes: list[Delta]) -> Json:
        def encoded(whole: Delta) -> object:
            if self._shown.embedding_format == "float":
                return list(whole.embedding)
            return base64.b64encode(array("f", whole.embedding)).decode()

        data = json_array(
            {"object": "embedding", "index": w.index, "embedding": encoded(w)} for w in wholes
        )
        head = {**self._head, "id": f"embd-{self._shown.request_id}", "object": "list"}
        return {**head, "data": data, "usage": self._usage_json()}

    def _envelope(self, choice: Json) -> Json:
        chunk = {**self._head, "choices": [choice]}
        if self._shown.running_usage:
            chunk["usage"] = self._usage_json()
        return chunk

    def _usage_json(self) -> Json:
        usage = self._usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }


def message(delta: Delta, kind: str) -> Json:
    is_whole = kind == "message"
    made: Json = {"role": "assistant"} if is_whole else {}
    if delta.text or not (delta.tool_calls or delta.reasoning):
        made["content"] = delta.text
    elif is_whole:
        made["content"] = None
    if delta.reasoning:
        made["reasoning"] = delta.reasoning
    if delta.tool_calls:
        made["tool_calls"] = [tool_call(call, indexed=not is_whole) for call in delta.tool_calls]
    return made


def tool_call(call: ToolCall, *, indexed: bool) -> Json:
    made: Json = {"index": call.index} if indexed else {}
    if not call.id:
        return made | {"function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return made | {"id": call.id, "type": "function", "function": function}
