"""The parser and the writers of the `LLM` class: its arguments in, and its outputs out."""

import os
import time
from collections.abc import Mapping, Sequence, Set
from dataclasses import asdict, replace
from typing import Any, Literal

from tailrace.inputs import TextPrompt, TokensPrompt
from tailrace.outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    CompletionOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    Logprob,
    RequestMetrics,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from tailrace.sampling_params import SamplingParams
from tailrace_gateway.apis.base import ResponseWriter
from tailrace_gateway.apis.openai.logprobs import logprobs_with_ranks
from tailrace_gateway.apis.openai.requests import Prompts
from tailrace_gateway.apis.openai.responses import tool_call_json
from tailrace_gateway.frontend.call import Call
from tailrace_gateway.frontend.frontend import Frontend
from tailrace_gateway.frontend.images.parts import ImagePart, PromptImages
from tailrace_gateway.frontend.input.body import Body
from tailrace_gateway.frontend.input.chat import Chat
from tailrace_gateway.frontend.input.options import Options, PoolingOptions
from tailrace_gateway.frontend.input.options import Prompt as TextOrTokens
from tailrace_gateway.frontend.input.sampling import DEFAULT_COMPLETION_TOKENS
from tailrace_gateway.frontend.output.delta import Delta
from tailrace_gateway.frontend.output.scores import label_of, scores_of
from tailrace_gateway.frontend.request import Caller, FrontendRequest, Pair, WriterSpec
from tailrace_gateway.frontend.stream import Stream
from tailrace_shared.errors import RequestError
from tailrace_shared.v1.events_pb2 import Score

Prompt = str | dict[str, Any] | TextPrompt | TokensPrompt

PROMPT_KEYS = {"prompt", "prompt_token_ids", "cache_salt"}
IMAGE_KEYS = {"multi_modal_data", "mm_processor_kwargs"}
TOKENIZATION_KEYS = {"add_special_tokens", "truncate_prompt_tokens", "truncation_side"}
WRITER = WriterSpec("offline")


class PromptList(Body):
    prompt: Prompts


def parse_prompt(prompt: Prompt, known_keys: Set[str] = PROMPT_KEYS) -> list[TextOrTokens]:
    value: Any = prompt
    if isinstance(prompt, dict):
        given = {key: each for key, each in prompt.items() if each is not None}
        if given.keys() - known_keys:
            raise RequestError(f"{min(given.keys() - known_keys)} is not supported")
        value = given.get("prompt_token_ids", given.get("prompt"))
    return PromptList.parse({"prompt": [value]}).prompt


def parse_images(prompt: Mapping[str, Any], mm_processor_kwargs: dict[str, Any]) -> PromptImages:
    data = prompt.get("multi_modal_data") or {}
    others = data.keys() - {"image"}
    if others:
        raise RequestError(f"multi_modal_data: {min(others)} is not supported, only image")
    given = data.get("image", [])
    parts = []
    for index, source in enumerate(given if isinstance(given, list | tuple) else [given]):
        place = f"multi_modal_data.image.{index}"
        try:
            parts.append(ImagePart(source, place=place))
        except ValueError as error:
            raise RequestError(f"{place}: {error}") from None
    return PromptImages(parts, mm_processor_kwargs | (prompt.get("mm_processor_kwargs") or {}))


def option_fields(params: SamplingParams | None, adapter: str | None) -> dict[str, Any]:
    """The fields of Options, copied by name. With no `params`, the model's own defaults apply."""
    fields = asdict(params) if params else {"max_tokens": DEFAULT_COMPLETION_TOKENS}
    return fields | {"model": adapter}


def tokenization_fields(method: str, keywords: dict[str, Any]) -> dict[str, Any]:
    """Take vLLM's rarer keywords. Only `tokenization_kwargs` may ask for anything."""
    fields = dict(keywords.pop("tokenization_kwargs", None) or {})
    unknown = fields.keys() - TOKENIZATION_KEYS
    unknown |= {name for name, value in keywords.items() if value not in (None, {}, "auto")}
    if unknown:
        raise TypeError(f"{method}() does not support {min(unknown)}")
    return fields


def generation_request(
    inputs: Chat | list[TextOrTokens], fields: dict[str, Any]
) -> FrontendRequest:
    if fields.get("skip_reading_prefix_cache"):
        fields = fields | {"cache_salt": os.urandom(16).hex()}
    return FrontendRequest(
        inputs=inputs,
        options=Options.parse(fields),
        writer=WriterSpec(WRITER.name, {"has_text": fields.get("detokenize", True)}),
        may_fill_context=True,
        clamps_max_tokens=True,
    )


def completion_request(
    prompt: Prompt, fields: dict[str, Any], mm_processor_kwargs: dict[str, Any] | None = None
) -> FrontendRequest:
    keys: Mapping[str, Any] = prompt if isinstance(prompt, dict) else {}
    inputs = parse_prompt(prompt, PROMPT_KEYS | IMAGE_KEYS)
    request = generation_request(inputs, fields | {"cache_salt": keys.get("cache_salt")})
    return replace(request, prompt_images=parse_images(keys, mm_processor_kwargs or {}))


def python_error(error: RequestError, prefix: str = "") -> Exception:
    error_type = ValueError if error.status < 500 else RuntimeError
    return error_type(prefix + error.message)


async def open_timed(frontend: Frontend, request: FrontendRequest) -> tuple[Stream, RequestMetrics]:
    """The metrics keep up with the stream as its deltas arrive."""
    metrics = RequestMetrics(arrival_time=time.time(), arrival_ts=time.monotonic())
    stream = await frontend.open(request, Caller())
    metrics.queued_ts = time.monotonic()

    def on_delta(delta: Delta) -> None:
        now = time.monotonic()
        if not metrics.first_token_ts:
            metrics.scheduled_ts = min(now, metrics.queued_ts + delta.queue_seconds)
            metrics.first_token_ts = now
        metrics.last_token_ts = now
        metrics.num_generation_tokens += len(delta.token_ids)

    stream.listeners.append(on_delta)
    return stream, metrics


def pooling_request(
    given: Prompt | Pair, task: Literal["embed", "classify", "score"], fields: dict[str, Any]
) -> FrontendRequest:
    if isinstance(given, Pair) and not all(isinstance(text, str) for text in given):
        raise RequestError("a query and a document must be strings")
    return FrontendRequest(
        inputs=() if isinstance(given, Pair) else parse_prompt(given),
        pairs=[given] if isinstance(given, Pair) else (),
        options=Options.parse(fields),
        pooling=PoolingOptions.parse(fields),
        writer=WRITER,
        task=task,
    )


class GenerationWriter(ResponseWriter[RequestOutput]):
    def __init__(self, call: Call, request: FrontendRequest, metrics: RequestMetrics) -> None:
        super().__init__(call)
        self._inputs = request.inputs
        self._metrics = metrics

    def whole(self, choices: Sequence[Delta]) -> RequestOutput:
        [prompt] = self.call.prompts
        prompt_logprobs = None
        if self.options.with_prompt_logprobs and (choices[0].prompt_scores or len(prompt) == 1):
            # The prompt's first token has no score.
            prompt_logprobs = [None, *map(self._logprobs, prompt[1:], choices[0].prompt_scores)]
        return RequestOutput(
            request_id=self.options.request_id,
            prompt=self._prompt_text(),
            prompt_token_ids=prompt,
            prompt_logprobs=prompt_logprobs,
            outputs=[self._completion(choice) for choice in choices],
            finished=True,
            num_cached_tokens=choices[0].num_cached_tokens,
            metrics=replace(self._metrics),
        )

    def _prompt_text(self) -> str | None:
        if isinstance(self._inputs, Chat):
            return self.call.model.tokenizer.decode(self.call.prompts[0])
        [prompt] = self._inputs
        return prompt if isinstance(prompt, str) else None

    def _completion(self, choice: Delta) -> CompletionOutput:
        text, reasoning, tool_calls = choice.by_kind()
        cumulative_logprob = None
        logprobs = None
        if self.options.with_logprobs:
            cumulative_logprob = sum(score.logprob for score in choice.scores)
            logprobs = list(map(self._logprobs, choice.token_ids, choice.scores))
        return CompletionOutput(
            index=choice.index,
            text=text if self.call.writer.options["has_text"] else "",
            token_ids=list(choice.token_ids),
            cumulative_logprob=cumulative_logprob,
            logprobs=logprobs,
            finish_reason=choice.finish_reason,
            stop_reason=choice.stop_reason,
            reasoning=reasoning,
            tool_calls=[tool_call_json(call, is_whole=True) for call in tool_calls],
        )

    def _logprobs(self, token_id: int, score: Score) -> dict[int, Logprob]:
        tokenizer = self.call.model.tokenizer
        return {
            each: Logprob(logprob=logprob, rank=rank, decoded_token=tokenizer.token_text(each))
            for each, (logprob, rank) in logprobs_with_ranks(token_id, score).items()
        }


class EmbeddingWriter(ResponseWriter[EmbeddingRequestOutput]):
    def whole(self, choices: Sequence[Delta]) -> EmbeddingRequestOutput:
        return EmbeddingRequestOutput(
            request_id=self.options.request_id,
            outputs=EmbeddingOutput(list(choices[0].embedding)),
            prompt_token_ids=self.call.prompts[0],
            finished=True,
        )


class ScoringWriter(ResponseWriter[ScoringRequestOutput]):
    def whole(self, choices: Sequence[Delta]) -> ScoringRequestOutput:
        return ScoringRequestOutput(
            request_id=self.options.request_id,
            outputs=ScoringOutput(scores_of(self.call, choices)[0]),
            prompt_token_ids=[token_id for prompt in self.call.prompts for token_id in prompt],
            finished=True,
        )


class ClassificationWriter(ResponseWriter[ClassificationRequestOutput]):
    def whole(self, choices: Sequence[Delta]) -> ClassificationRequestOutput:
        [choice] = choices
        return ClassificationRequestOutput(
            request_id=self.options.request_id,
            outputs=ClassificationOutput(list(choice.embedding), label_of(self.call, choice)),
            prompt_token_ids=self.call.prompts[0],
            finished=True,
        )
