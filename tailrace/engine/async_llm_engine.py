"""Streams answers to Python programs that await."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable
from typing import Any, Self, TypeVar

from tailrace.lora.request import LoRARequest
from tailrace.offline_api import (
    GenerationWriter,
    Prompt,
    completion_request,
    open_timed,
    option_fields,
    python_error,
    tokenization_fields,
)
from tailrace.outputs import RequestOutput
from tailrace.runtime.background import BackgroundStack
from tailrace.sampling_params import RequestOutputKind, SamplingParams
from tailrace_gateway.frontend.output.delta import Delta
from tailrace_gateway.frontend.stream import CLIENT_CLOSED_REQUEST, Stream
from tailrace_shared.errors import RequestError

T = TypeVar("T")


class AsyncLLM:
    """Takes the arguments that `LLM` does. The constructor blocks until the model is loaded."""

    def __init__(self, model: str, **flags: Any) -> None:
        self._stack = BackgroundStack(str(model), flags)
        self._finalizer = weakref.finalize(self, self._stack.close)
        self._streams: dict[str, Stream | None] = {}  # by request id; None until it has opened
        self._aborted: set[str] = set()

    @classmethod
    def from_engine_args(cls, engine_args: Any) -> Self:
        return cls(**vars(engine_args))

    @property
    def is_running(self) -> bool:
        return self._stack.is_running

    def get_tokenizer(self) -> Any:
        return self._stack.checkpoint.load_tokenizer()

    def shutdown(self) -> None:
        self._finalizer()

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams,
        request_id: str,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        **others: Any,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yield outputs as `sampling_params.output_kind` says. Closing it cancels the request."""
        if request_id in self._streams:
            raise ValueError(f"the request id {request_id!r} is in use")
        fields = option_fields(sampling_params, lora_request.lora_name if lora_request else None)
        fields |= tokenization_fields("generate", others)
        fields |= {"request_id": request_id, "priority": priority}
        self._streams[request_id] = None
        try:
            if lora_request:
                await self._on_stack(lambda: self._stack.provide(lora_request))
            request = completion_request(prompt, fields)
            stream, metrics = await self._on_stack(
                lambda: open_timed(self._stack.frontend, request)
            )
            self._streams[request_id] = stream
            if request_id in self._aborted:
                self._cancel(request_id)
            writer = GenerationWriter(stream.call, request, metrics)
            async for output in self._outputs(stream, writer, sampling_params.output_kind):
                output.lora_request = lora_request
                yield output
        except RequestError as error:
            raise python_error(error) from None
        finally:
            self._cancel(request_id)
            del self._streams[request_id]
            self._aborted.discard(request_id)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """The request's last output has the finish reason "abort". An unknown id is ignored."""
        for each in [request_id] if isinstance(request_id, str) else request_id:
            if each in self._streams:
                self._aborted.add(each)
                self._cancel(each)

    async def reset_prefix_cache(self) -> bool:
        return await self._on_stack(self._stack.reset_prefix_cache)

    async def _outputs(
        self, stream: Stream, writer: GenerationWriter, kind: RequestOutputKind
    ) -> AsyncGenerator[RequestOutput, None]:
        choices = [Delta(index) for index in range(len(stream.call.requests))]
        while not all(choice.finish_reason for choice in choices):
            deltas = await self._on_stack(lambda: read(stream))
            if not deltas:
                unfinished = [choice for choice in choices if not choice.finish_reason]
                deltas = [Delta(choice.index, finish_reason="abort") for choice in unfinished]
            news: dict[int, Delta] = {}
            for delta in deltas:
                choices[delta.index].extend(delta)
                news.setdefault(delta.index, Delta(delta.index)).extend(delta)
            is_finished = all(choice.finish_reason for choice in choices)
            if kind is RequestOutputKind.FINAL_ONLY and not is_finished:
                continue
            output = writer.whole(
                list(news.values()) if kind is RequestOutputKind.DELTA else choices
            )
            output.finished = is_finished
            output.num_cached_tokens = choices[0].num_cached_tokens
            yield output

    async def _on_stack(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        return await asyncio.wrap_future(self._stack.submit(work))

    def _cancel(self, request_id: str) -> None:
        stream = self._streams[request_id]
        if stream:
            with contextlib.suppress(RuntimeError):  # A closed stack has ended its streams.
                self._stack.submit(lambda: close(stream))


async def read(stream: Stream) -> list[Delta]:
    """Return the next deltas, or none if the stream was cancelled."""
    try:
        return await anext(stream)
    except RequestError as error:
        if error.status == CLIENT_CLOSED_REQUEST:
            return []
        raise


async def close(stream: Stream) -> None:
    stream.close()


AsyncLLMEngine = AsyncLLM
