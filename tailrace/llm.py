"""Offline generation from Python."""

import asyncio
import weakref
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any, ClassVar, Self, TypeVar

from tqdm.auto import tqdm

from tailrace.outputs import (
    CompletionOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    Logprob,
    RequestOutput,
)
from tailrace.runtime.background import BackgroundStack
from tailrace.sampling_params import SamplingParams
from tailrace_gateway.apis.openai.logprobs import ranked
from tailrace_gateway.apis.openai.requests import CompletionBody
from tailrace_gateway.apis.openai.responses import tool_call
from tailrace_gateway.frontend.call import Call, Caller
from tailrace_gateway.frontend.input.chat import Chat
from tailrace_gateway.frontend.input.options import EmbeddingOptions, Options
from tailrace_gateway.frontend.input.prompts import Source
from tailrace_gateway.frontend.output.delta import Delta
from tailrace_shared.errors import RequestError
from tailrace_shared.v1.events_pb2 import Score

T = TypeVar("T")
Prompt = str | dict[str, Any]
Conversation = list[dict[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None

OPEN_AT_ONCE = 2048


class OfflineOptions(Options):
    fills_context: ClassVar[bool] = True


class LLM:
    """A model in a process of its own, which ends with this object. `flags` are `serve`'s.

    Results come in the order of the prompts. A bad prompt or option raises ValueError.
    """

    def __init__(self, model: str, **flags: Any) -> None:
        self._engine = BackgroundStack(str(model), flags)
        self._finalizer = weakref.finalize(self, self._engine.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._finalizer()

    def get_tokenizer(self) -> Any:
        return self._engine.checkpoint.load_tokenizer()

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        adapter: str | None = None,
    ) -> list[RequestOutput]:
        given = listed(prompts)
        fields = options_for(sampling_params, len(given), adapter)
        return self._run(
            lambda i: (source_of(given[i]), OfflineOptions.parse(fields[i])),
            len(given),
            generation,
            use_tqdm,
        )

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        adapter: str | None = None,
        **chat_fields: Any,
    ) -> list[RequestOutput]:
        """`chat_fields` are the HTTP API's: tools, tool_choice, chat_template_kwargs and so on."""
        for name in chat_fields.keys() - Chat.model_fields.keys():
            raise TypeError(f"chat() does not support {name}")
        given = [messages] if messages and isinstance(messages[0], dict) else list(messages)
        fields = options_for(sampling_params, len(given), adapter)
        if not self._engine.frontend.catalog.models[0].tool_format:
            chat_fields.setdefault("tool_choice", "none")

        def parse(index: int) -> tuple[Source, Options]:
            return Chat.parse({"messages": given[index], **chat_fields}), OfflineOptions.parse(
                fields[index]
            )

        return self._run(parse, len(given), generation, use_tqdm)

    def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        use_tqdm: bool = True,
        *,
        truncate_prompt_tokens: int | None = None,
    ) -> list[EmbeddingRequestOutput]:
        given, fields = listed(prompts), {"truncate_prompt_tokens": truncate_prompt_tokens}
        return self._run(
            lambda i: (source_of(given[i]), EmbeddingOptions.parse(fields)),
            len(given),
            embedding,
            use_tqdm,
        )

    def _run(
        self,
        parse: Callable[[int], tuple[Source, Options]],
        count: int,
        present: Callable[[Source, Call, list[Delta]], T],
        use_tqdm: bool,
    ) -> list[T]:
        frontend, results, todo = self._engine.frontend, dict[int, T](), iter(range(count))

        async def work() -> None:
            for index in todo:
                try:
                    source, options = parse(index)
                    with await frontend.open(source, options, Caller()) as stream:
                        results[index] = present(source, stream.call, await stream.collect())
                except RequestError as error:
                    kind = ValueError if error.status < 500 else RuntimeError
                    raise kind(f"prompt {index}: {error.message}") from None
                progress.update()

        async def all_work() -> None:
            try:
                async with asyncio.TaskGroup() as tasks:
                    for _ in range(min(count, OPEN_AT_ONCE)):
                        tasks.create_task(work())
            except ExceptionGroup as group:
                raise group.exceptions[0] from None

        with tqdm(total=count, unit=" prompts", disable=not use_tqdm) as progress:
            self._engine.call(all_work)
        return [results[index] for index in range(count)]


def listed(prompts: Prompt | Sequence[Prompt]) -> list[Prompt]:
    return [prompts] if isinstance(prompts, str | dict) else list(prompts)


def source_of(prompt: Prompt) -> Source:
    value = (
        prompt.get("prompt_token_ids", prompt.get("prompt")) if isinstance(prompt, dict) else prompt
    )
    return CompletionBody.parse({"prompt": [value]}).source()


def options_for(params: Params, count: int, adapter: str | None) -> list[dict[str, Any]]:
    """With no parameters, the model's own defaults hold."""
    if params is None or isinstance(params, SamplingParams):
        return [(asdict(params) if params else {"max_tokens": 16}) | {"model": adapter}] * count
    if len(params) != count:
        raise ValueError(
            f"{len(params)} sampling_params for {count} prompts: give one, or one each"
        )
    return [asdict(each) | {"model": adapter} for each in params]


def generation(source: Source, call: Call, wholes: list[Delta]) -> RequestOutput:
    tokenizer, shown, [prompt] = call.model.tokenizer, call.presentation, call.prompts

    def logprobs(token: int, score: Score) -> dict[int, Logprob]:
        return {
            t: Logprob(*each, tokenizer.token_text(t)) for t, each in ranked(token, score).items()
        }

    outputs = [
        CompletionOutput(
            whole.index,
            whole.text,
            whole.token_ids,
            sum(score.logprob for score in whole.scores) if shown.with_logprobs else None,
            list(map(logprobs, whole.token_ids, whole.scores)) if shown.with_logprobs else None,
            whole.finish_reason,
            whole.stop_reason,
            whole.reasoning,
            [tool_call(each, indexed=False) for each in whole.tool_calls],
        )
        for whole in wholes
    ]
    given = tokenizer.decode(prompt) if isinstance(source, Chat) else source[0]
    scored = [None, *map(logprobs, prompt[1:], wholes[0].prompt_scores)]
    return RequestOutput(
        shown.request_id,
        given if isinstance(given, str) else None,
        prompt,
        scored if shown.with_prompt_logprobs else None,
        outputs,
        finished=True,
        num_cached_tokens=wholes[0].num_cached_tokens,
    )


def embedding(source: Source, call: Call, wholes: list[Delta]) -> EmbeddingRequestOutput:
    vector = EmbeddingOutput(list(wholes[0].embedding))
    return EmbeddingRequestOutput(
        call.presentation.request_id, vector, call.prompts[0], finished=True
    )
