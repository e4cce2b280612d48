"""Offline generation from Python."""

import asyncio
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Literal, Self, TypeVar

from tqdm.auto import tqdm

from tailrace.offline_api import (
    ClassificationWriter,
    EmbeddingWriter,
    GenerationWriter,
    Prompt,
    ScoringWriter,
    generation_request,
    option_fields,
    parse_prompt,
    pooling_request,
)
from tailrace.outputs import (
    ClassificationRequestOutput,
    EmbeddingRequestOutput,
    RequestOutput,
    RerankResult,
    ScoringRequestOutput,
)
from tailrace.runtime.background import BackgroundStack
from tailrace.sampling_params import SamplingParams
from tailrace_gateway.apis.base import ResponseWriter
from tailrace_gateway.apis.scoring.requests import pairs_of
from tailrace_gateway.frontend.call import Call
from tailrace_gateway.frontend.input.chat import Chat
from tailrace_gateway.frontend.output.scores import ranked
from tailrace_gateway.frontend.request import Caller, FrontendRequest, Pair
from tailrace_shared.errors import RequestError

Output = TypeVar("Output")
Conversation = list[dict[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None

MAX_OPEN_PROMPTS = 2048


class LLM:
    """Runs a model in a process of its own, which ends when this object is closed or freed.

    `flags` are those of `tailrace serve`, as keywords. Results come in the order of the prompts.
    A bad prompt or option raises ValueError.
    """

    def __init__(self, model: str, **flags: Any) -> None:
        self._stack = BackgroundStack(str(model), flags)
        self._finalizer = weakref.finalize(self, self._stack.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._finalizer()

    def get_tokenizer(self) -> Any:
        """The model's tokenizer, as Transformers loads it."""
        return self._stack.checkpoint.load_tokenizer()

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        adapter: str | None = None,
    ) -> list[RequestOutput]:
        """Complete each prompt, which is a string or {"prompt_token_ids": [...]}.

        `sampling_params` is one object for all prompts, or one for each. `adapter` is the name
        of a LoRA adapter that was loaded with `lora_modules`.
        """
        prompt_list = as_list(prompts)
        fields = fields_for_each(sampling_params, len(prompt_list), adapter)

        def parse(index: int) -> FrontendRequest:
            return generation_request(parse_prompt(prompt_list[index]), fields[index])

        return self._run(len(prompt_list), parse, GenerationWriter, use_tqdm=use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        adapter: str | None = None,
        **chat_fields: Any,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of a list of them.

        `chat_fields` are those of the HTTP API: tools, tool_choice, chat_template_kwargs and so on.
        """
        unknown = chat_fields.keys() - Chat.model_fields.keys()
        if unknown:
            raise TypeError(f"chat() does not support {min(unknown)}")
        is_one_conversation = messages and isinstance(messages[0], dict)
        conversations = [messages] if is_one_conversation else list(messages)
        fields = fields_for_each(sampling_params, len(conversations), adapter)
        if not self._stack.frontend.catalog.models[0].tokenizer.reply_format.calls:
            # We could not parse this model's calls, so the tools only reach its template.
            chat_fields.setdefault("tool_choice", "none")

        def parse(index: int) -> FrontendRequest:
            chat = Chat.parse({"messages": conversations[index], **chat_fields})
            return generation_request(chat, fields[index])

        return self._run(len(conversations), parse, GenerationWriter, use_tqdm=use_tqdm)

    def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        use_tqdm: bool = True,
        *,
        truncate_prompt_tokens: int | None = None,
        dimensions: int | None = None,
        use_activation: bool = True,
    ) -> list[EmbeddingRequestOutput]:
        """Embed each prompt. The model must be an embedding model."""
        return self._pool(
            as_list(prompts),
            "embed",
            EmbeddingWriter,
            use_tqdm=use_tqdm,
            truncate_prompt_tokens=truncate_prompt_tokens,
            dimensions=dimensions,
            use_activation=use_activation,
        )

    def classify(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        use_tqdm: bool = True,
        truncate_prompt_tokens: int | None = None,
        use_activation: bool = True,
    ) -> list[ClassificationRequestOutput]:
        """Give each prompt the probability of each of a classifier's labels."""
        return self._pool(
            as_list(prompts),
            "classify",
            ClassificationWriter,
            use_tqdm=use_tqdm,
            truncate_prompt_tokens=truncate_prompt_tokens,
            use_activation=use_activation,
        )

    def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        *,
        use_tqdm: bool = True,
        truncate_prompt_tokens: int | None = None,
        use_activation: bool = True,
    ) -> list[ScoringRequestOutput]:
        """Score each document against the one query, or against its own."""
        try:
            pairs = pairs_of(as_list(queries), as_list(documents))
        except RequestError as error:
            raise ValueError(error.message) from None
        return self._pool(
            pairs,
            "score",
            ScoringWriter,
            use_tqdm=use_tqdm,
            truncate_prompt_tokens=truncate_prompt_tokens,
            use_activation=use_activation,
        )

    def rerank(
        self, query: str, documents: Sequence[str], *, top_n: int = 0, use_tqdm: bool = True
    ) -> list[RerankResult]:
        """Return the best `top_n` documents, or else all, the best first. Long ones are cut."""
        texts = as_list(documents)
        outputs = self.score(query, texts, use_tqdm=use_tqdm, truncate_prompt_tokens=-1)
        scores = [output.outputs.score for output in outputs]
        return [RerankResult(index, scores[index], texts[index]) for index in ranked(scores, top_n)]

    def _pool(
        self,
        inputs: Sequence[Prompt | Pair],
        task: Literal["embed", "classify", "score"],
        make_writer: Callable[[Call], ResponseWriter[Output]],
        *,
        use_tqdm: bool,
        **fields: Any,
    ) -> list[Output]:
        def parse(index: int) -> FrontendRequest:
            return pooling_request(inputs[index], task, fields)

        return self._run(len(inputs), parse, lambda call, _: make_writer(call), use_tqdm=use_tqdm)

    def _run(
        self,
        count: int,
        parse: Callable[[int], FrontendRequest],
        make_writer: Callable[[Call, FrontendRequest], ResponseWriter[Output]],
        *,
        use_tqdm: bool,
    ) -> list[Output]:
        """Answer the requests that `parse` makes of indexes 0 to count - 1. One error ends all."""
        frontend = self._stack.frontend
        outputs: dict[int, Output] = {}
        remaining = iter(range(count))  # The tasks share it, and each takes the next index.

        async def answer_remaining() -> None:
            for index in remaining:
                try:
                    request = parse(index)
                    with await frontend.open(request, Caller()) as stream:
                        choices = await stream.collect()
                except RequestError as error:
                    error_type = ValueError if error.status < 500 else RuntimeError
                    raise error_type(f"prompt {index}: {error.message}") from None
                outputs[index] = make_writer(stream.call, request).whole(choices)
                progress.update()

        async def answer_all() -> None:
            try:
                async with asyncio.TaskGroup() as tasks:
                    for _ in range(min(count, MAX_OPEN_PROMPTS)):
                        tasks.create_task(answer_remaining())
            except ExceptionGroup as group:
                raise group.exceptions[0] from None

        with tqdm(total=count, unit=" prompts", disable=not use_tqdm) as progress:
            self._stack.call(answer_all)
        return [outputs[index] for index in range(count)]


def as_list(prompts: Prompt | Sequence[Prompt]) -> list[Any]:
    return [prompts] if isinstance(prompts, str | dict) else list(prompts)


def fields_for_each(params: Params, count: int, adapter: str | None) -> list[dict[str, Any]]:
    """The options of each of `count` prompts."""
    if params is None or isinstance(params, SamplingParams):
        return [option_fields(params, adapter)] * count
    if len(params) != count:
        raise ValueError(
            f"{len(params)} sampling_params for {count} prompts: give one, or one each"
        )
    return [option_fields(each, adapter) for each in params]
