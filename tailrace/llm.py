"""Offline generation from Python."""

import asyncio
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, Self, TypeVar

from tqdm.auto import tqdm

from tailrace.offline_api import (
    ClassificationWriter,
    EmbeddingWriter,
    GenerationWriter,
    Prompt,
    ScoringWriter,
    completion_request,
    generation_request,
    open_timed,
    pooling_request,
    python_error,
    tokenization_fields,
)
from tailrace.offline_arguments import (
    Adapters,
    Params,
    Pooling,
    PromptOptions,
    as_list,
    one_each,
    options_of_each,
)
from tailrace.outputs import (
    ClassificationRequestOutput,
    EmbeddingRequestOutput,
    RequestMetrics,
    RequestOutput,
    RerankResult,
    ScoringRequestOutput,
)
from tailrace.pooling_params import PoolingParams
from tailrace.runtime.background import BackgroundStack
from tailrace.sampling_params import SamplingParams
from tailrace_gateway.apis.base import ResponseWriter
from tailrace_gateway.apis.scoring.requests import pairs_of
from tailrace_gateway.frontend.call import Call
from tailrace_gateway.frontend.input.chat import Chat
from tailrace_gateway.frontend.output.scores import ranked
from tailrace_gateway.frontend.request import FrontendRequest, Pair
from tailrace_shared.errors import RequestError

Output = TypeVar("Output")
Conversation = list[dict[str, Any]]
Progress = bool | Callable[..., Any]  # whether to show a bar, or what makes one in tqdm's place

MAX_OPEN_PROMPTS = 2048


class LLM:
    """Runs a model in a process of its own, which ends when this object is closed or freed.

    `flags` are those of `tailrace serve`, as keywords. Results come in the order of the prompts.
    A bad prompt or option raises ValueError.
    """

    def __init__(self, model: str, **flags: Any) -> None:
        self._stack = BackgroundStack(str(model), flags)
        self._finalizer = weakref.finalize(self, self._stack.close)

    @classmethod
    def from_engine_args(cls, engine_args: Any) -> Self:
        return cls(**vars(engine_args))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._finalizer()

    def get_tokenizer(self) -> Any:
        """The model's tokenizer, as Transformers loads it."""
        return self._stack.checkpoint.load_tokenizer()

    def get_default_sampling_params(self) -> SamplingParams:
        """The model's own defaults, which `generate` uses if it is given none."""
        defaults = self._stack.engines.workers[0].card.defaults
        return SamplingParams(**{field.name: value for field, value in defaults.ListFields()})

    def reset_prefix_cache(self) -> bool:
        """Make later prompts compute all of their tokens again."""
        return self._stack.call(self._stack.reset_prefix_cache)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        use_tqdm: Progress = True,
        *,
        adapter: str | None = None,
        lora_request: Adapters = None,
        priority: Sequence[int] | None = None,
        mm_processor_kwargs: dict[str, Any] | None = None,
        **others: Any,
    ) -> list[RequestOutput]:
        """Complete each prompt, which is a string, a TextPrompt or a TokensPrompt.

        `sampling_params` and `lora_request` are each one object for all prompts, or one for each.
        `adapter` is the name of a LoRA adapter that was loaded with `lora_modules`.
        """
        prompt_list = as_list(prompts)
        common = tokenization_fields("generate", others)

        def parse(index: int, fields: dict[str, Any]) -> FrontendRequest:
            return completion_request(prompt_list[index], fields | common, mm_processor_kwargs)

        options = options_of_each(
            len(prompt_list), sampling_params, adapter, lora_request, priority
        )
        return self._generate(options, parse, use_tqdm=use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        use_tqdm: Progress = True,
        *,
        adapter: str | None = None,
        lora_request: Adapters = None,
        priority: Sequence[int] | None = None,
        **chat_fields: Any,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of a list of them.

        `chat_fields` are those of the HTTP API: tools, tool_choice, chat_template_kwargs and so on.
        """
        others = {name: chat_fields.pop(name) for name in chat_fields.keys() - Chat.model_fields}
        common = tokenization_fields("chat", others)
        is_one_conversation = messages and isinstance(messages[0], dict)
        conversations = [messages] if is_one_conversation else list(messages)
        tokenizer = self._stack.model.tokenizer
        if chat_fields.get("tools") and tokenizer.shows_tools and not tokenizer.reply_format.calls:
            # The model sees its tools, but we could not parse its calls, so they stay in the text.
            chat_fields.setdefault("tool_choice", "none")

        def parse(index: int, fields: dict[str, Any]) -> FrontendRequest:
            chat = Chat.parse({"messages": conversations[index], **chat_fields})
            return generation_request(chat, fields | common)

        options = options_of_each(
            len(conversations), sampling_params, adapter, lora_request, priority
        )
        return self._generate(options, parse, use_tqdm=use_tqdm)

    def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        use_tqdm: Progress = True,
        *,
        truncate_prompt_tokens: int | None = None,
        dimensions: int | None = None,
        use_activation: bool = True,
        pooling_params: Pooling = None,
        **others: Any,
    ) -> list[EmbeddingRequestOutput]:
        """Embed each prompt. The model must be an embedding model."""
        fields = {
            "truncate_prompt_tokens": truncate_prompt_tokens,
            "dimensions": dimensions,
            "use_activation": use_activation,
        }
        fields |= tokenization_fields("embed", others)
        inputs = as_list(prompts)
        return self._pool(inputs, "embed", EmbeddingWriter, fields, pooling_params, use_tqdm)

    def classify(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        use_tqdm: Progress = True,
        truncate_prompt_tokens: int | None = None,
        use_activation: bool = True,
        pooling_params: Pooling = None,
        **others: Any,
    ) -> list[ClassificationRequestOutput]:
        """Give each prompt the probability of each of a classifier's labels."""
        fields = {
            "truncate_prompt_tokens": truncate_prompt_tokens,
            "use_activation": use_activation,
        }
        fields |= tokenization_fields("classify", others)
        inputs = as_list(prompts)
        return self._pool(
            inputs, "classify", ClassificationWriter, fields, pooling_params, use_tqdm
        )

    def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        *,
        use_tqdm: Progress = True,
        truncate_prompt_tokens: int | None = None,
        use_activation: bool = True,
        pooling_params: Pooling = None,
        **others: Any,
    ) -> list[ScoringRequestOutput]:
        """Score each document against the one query, or against its own."""
        try:
            pairs = pairs_of(as_list(queries), as_list(documents))
        except RequestError as error:
            raise python_error(error) from None
        fields = {
            "truncate_prompt_tokens": truncate_prompt_tokens,
            "use_activation": use_activation,
        }
        fields |= tokenization_fields("score", others)
        return self._pool(pairs, "score", ScoringWriter, fields, pooling_params, use_tqdm)

    def rerank(
        self, query: str, documents: Sequence[str], *, top_n: int = 0, use_tqdm: bool = True
    ) -> list[RerankResult]:
        """Return the best `top_n` documents, or else all, the best first. Long ones are cut."""
        texts = as_list(documents)
        outputs = self.score(query, texts, use_tqdm=use_tqdm, truncate_prompt_tokens=-1)
        scores = [output.outputs.score for output in outputs]
        return [RerankResult(index, scores[index], texts[index]) for index in ranked(scores, top_n)]

    def _generate(
        self,
        options: list[PromptOptions],
        parse: Callable[[int, dict[str, Any]], FrontendRequest],
        *,
        use_tqdm: Progress,
    ) -> list[RequestOutput]:
        adapters = dict.fromkeys(each.lora_request for each in options if each.lora_request)
        if len({adapter.lora_name for adapter in adapters}) < len(adapters):
            raise ValueError("two different LoRARequests have the same name")
        try:
            for adapter in adapters:
                self._stack.call(partial(self._stack.provide, adapter))
        except RequestError as error:
            raise python_error(error) from None
        outputs = self._run(
            len(options),
            lambda index: parse(index, options[index].fields),
            GenerationWriter,
            use_tqdm=use_tqdm,
        )
        for output, each in zip(outputs, options, strict=True):
            output.lora_request = each.lora_request
        return outputs

    def _pool(
        self,
        inputs: Sequence[Prompt | Pair],
        task: Literal["embed", "classify", "score"],
        make_writer: Callable[[Call], ResponseWriter[Output]],
        fields: dict[str, Any],
        pooling_params: Pooling,
        use_tqdm: Progress,
    ) -> list[Output]:
        all_params = one_each(pooling_params, len(inputs), "pooling_params")

        def parse(index: int) -> FrontendRequest:
            params = vars(all_params[index] or PoolingParams())
            own = {name: value for name, value in params.items() if value is not None}
            return pooling_request(inputs[index], task, fields | own)

        return self._run(len(inputs), parse, lambda call, *_: make_writer(call), use_tqdm=use_tqdm)

    def _run(
        self,
        count: int,
        parse: Callable[[int], FrontendRequest],
        make_writer: Callable[[Call, FrontendRequest, RequestMetrics], ResponseWriter[Output]],
        *,
        use_tqdm: Progress,
    ) -> list[Output]:
        """Answer the requests that `parse` makes of indexes 0 to count - 1. One error ends all."""
        frontend = self._stack.frontend
        outputs: dict[int, Output] = {}
        remaining = iter(range(count))  # The tasks share it, and each takes the next index.

        async def answer_remaining() -> None:
            for index in remaining:
                try:
                    request = parse(index)
                    stream, metrics = await open_timed(frontend, request)
                    with stream:
                        choices = await stream.collect()
                except RequestError as error:
                    raise python_error(error, f"prompt {index}: ") from None
                outputs[index] = make_writer(stream.call, request, metrics).whole(choices)
                progress.update()

        async def answer_all() -> None:
            try:
                async with asyncio.TaskGroup() as tasks:
                    for _ in range(min(count, MAX_OPEN_PROMPTS)):
                        tasks.create_task(answer_remaining())
            except ExceptionGroup as group:
                raise group.exceptions[0] from None

        make_bar = use_tqdm if callable(use_tqdm) else tqdm
        with make_bar(total=count, unit=" prompts", disable=not use_tqdm) as progress:
            self._stack.call(answer_all)
        return [outputs[index] for index in range(count)]
