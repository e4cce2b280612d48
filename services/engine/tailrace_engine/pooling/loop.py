"""The loop that a core runs for an embedding model or a classifier."""

import itertools
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

import torch

from tailrace_engine.loading.context_length import check_max_model_len
from tailrace_engine.messages import (
    AbortRequest,
    AddRequest,
    Command,
    CoreOutput,
    EngineInfo,
    StepOutput,
)
from tailrace_engine.pooling.encoder import position_table, trained_context
from tailrace_engine.settings import EngineSettings

DEFAULT_BATCHED_TOKENS = 4096
DEFAULT_CONTEXT = 512  # for a model that states none
UNLIMITED = 10**9  # a tokenizer that has no limit reports a number above this
# On a CPU, one more pass of the encoder costs about as much as so many tokens of padding.
MAX_PADDING_ON_CPU = 64


class Pooler(Protocol):
    """A model that gives one vector for each request."""

    encoder: Any  # Transformers' model
    labels: Sequence[str]
    embedding_size: int
    stated_context: int | None  # by sentence-transformers' config
    tokenizer_limit: int
    can_pad: bool

    def __call__(self, requests: Sequence[AddRequest]) -> list[list[float]]: ...


class PoolingLoop:
    """Each step takes some waiting requests, and finishes them."""

    def __init__(self, pooler: Pooler, settings: EngineSettings) -> None:
        self._pooler = pooler
        self._waiting: dict[int, AddRequest] = {}
        encoder = pooler.encoder
        max_model_len = context_length(pooler, settings.max_model_len)
        batched_tokens = settings.max_num_batched_tokens or DEFAULT_BATCHED_TOKENS
        self.info = EngineInfo(
            backend=f"Transformers' encoder ({encoder.device.type})",
            vocab_size=encoder.config.get_text_config().vocab_size,
            max_model_len=max_model_len,
            max_num_batched_tokens=max(max_model_len, batched_tokens),
            labels=pooler.labels,
            embedding_size=pooler.embedding_size,
        )
        on_cpu = encoder.device.type == "cpu"
        self._max_padding = MAX_PADDING_ON_CPU if on_cpu else self.info.max_num_batched_tokens

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    @torch.inference_mode()
    def step(self, commands: Iterable[Command]) -> StepOutput:
        began = time.perf_counter()
        for command in commands:
            if isinstance(command, AddRequest):
                self._waiting[command.id] = command
            elif isinstance(command, AbortRequest):
                self._waiting.pop(command.id, None)
        requests = self._take_requests()
        outputs = [
            CoreOutput(request.id, [], "stop", embedding=vector)
            for batch in self._batches(requests)
            for request, vector in zip(batch, self._pooler(batch), strict=True)
        ]
        return StepOutput(
            outputs,
            running=0,
            waiting=len(self._waiting),
            kv_cache_usage=0,
            started=[request.id for request in requests],
            seconds=time.perf_counter() - began,
        )

    def _take_requests(self) -> list[AddRequest]:
        interactive = [request for request in self._waiting.values() if not request.is_job]
        jobs = [request for request in self._waiting.values() if request.is_job]
        taken: list[AddRequest] = []
        num_tokens = 0
        for request in itertools.chain(round_robin(interactive), round_robin(jobs)):
            num_tokens += len(request.prompt)
            if num_tokens > self.info.max_num_batched_tokens:
                break
            taken.append(self._waiting.pop(request.id))
        return taken

    def _batches(self, requests: list[AddRequest]) -> Iterator[list[AddRequest]]:
        """Group requests of like length, since each is padded to the longest of its batch."""
        batch: list[AddRequest] = []
        padding = 0
        for request in sorted(requests, key=lambda each: len(each.prompt), reverse=True):
            if batch:
                padding += len(batch[0].prompt) - len(request.prompt)
            if batch and (padding > self._max_padding or not self._pooler.can_pad):
                yield batch
                batch = []
                padding = 0
            batch.append(request)
        if batch:
            yield batch


def context_length(pooler: Pooler, max_model_len: int | None) -> int:
    trained = trained_context(pooler.encoder)
    if trained:
        check_max_model_len(max_model_len, trained)
    default = pooler.stated_context or min(pooler.tokenizer_limit, trained or UNLIMITED)
    length = max_model_len or default
    if trained and position_table(pooler.encoder) is not None:
        return min(length, trained)
    return int(length) if length < UNLIMITED else DEFAULT_CONTEXT


def round_robin(requests: Iterable[AddRequest]) -> Iterator[AddRequest]:
    """Yield each tenant's first request, then each tenant's second, and so on."""
    by_tenant: defaultdict[str, list[AddRequest]] = defaultdict(list)
    for request in requests:
        by_tenant[request.tenant].append(request)
    for one_of_each in itertools.zip_longest(*by_tenant.values()):
        for request in one_of_each:
            if request is not None:
                yield request
