"""The loop that a core runs for a sentence-transformers model. Transformers runs the encoder."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from tailrace_engine.loading.context_length import check_max_model_len
from tailrace_engine.messages import AddRequest, Command, CoreOutput, EngineInfo, StepOutput
from tailrace_engine.pooling.encoder import load_encoder, position_table, trained_context
from tailrace_engine.pooling.modules import checked_modules, load_pooling, load_vector_module
from tailrace_engine.settings import EngineSettings
from tailrace_shared.checkpoint import Checkpoint
from tailrace_shared.errors import StartupError, first_line
from tailrace_shared.sentence_config import SentenceConfig

DEFAULT_BATCHED_TOKENS = 4096
DEFAULT_CONTEXT = 512  # for a model that states none
UNLIMITED = 10**9  # a tokenizer that has no limit reports a number above this


class Embedder:
    """Each step embeds one padded batch of waiting requests, and so finishes them."""

    def __init__(
        self, checkpoint: Checkpoint, settings: EngineSettings, dtype: torch.dtype | None
    ) -> None:
        _, pooling, *after_pooling = checked_modules(checkpoint)
        self._config = SentenceConfig.read(checkpoint)
        self._pooling = load_pooling(checkpoint, pooling)
        on_gpu = settings.backend in ("auto", "triton") and torch.cuda.is_available()
        encoder = load_encoder(checkpoint, dtype or torch.float32)
        self._encoder = encoder.to("cuda" if on_gpu else "cpu")
        self._vector_modules = [load_vector_module(checkpoint, module) for module in after_pooling]
        self._waiting: dict[int, AddRequest] = {}

        tokenizer = checkpoint.load_tokenizer()
        self._config.adapt(tokenizer.backend_tokenizer)
        self._pooling_start = 0 if self._pooling.include_prompt else self._prompt_length(tokenizer)
        self._check_can_embed(tokenizer)
        max_model_len = self._context_length(settings.max_model_len, tokenizer.model_max_length)
        batched_tokens = settings.max_num_batched_tokens or DEFAULT_BATCHED_TOKENS
        self.info = EngineInfo(
            backend=f"Transformers' encoder ({self._encoder.device.type})",
            vocab_size=self._encoder.config.get_text_config().vocab_size,
            max_model_len=max_model_len,
            max_num_batched_tokens=max(max_model_len, batched_tokens),
        )

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    def step(self, commands: Iterable[Command]) -> StepOutput:
        for command in commands:
            if isinstance(command, AddRequest):
                self._waiting[command.id] = command
            else:
                self._waiting.pop(command.id, None)
        batch = self._take_batch()
        vectors = self._embed([request.prompt for request in batch]) if batch else []
        outputs = [
            CoreOutput(request.id, [], "stop", embedding=vector)
            for request, vector in zip(batch, vectors, strict=True)
        ]
        return StepOutput(
            outputs,
            running=0,
            waiting=len(self._waiting),
            kv_cache_usage=0,
            started=[request.id for request in batch],
        )

    def _take_batch(self) -> list[AddRequest]:
        """Take requests until the batch, padded to its longest prompt, fills a step."""
        interactive = [request for request in self._waiting.values() if not request.is_job]
        jobs = [request for request in self._waiting.values() if request.is_job]
        batch: list[AddRequest] = []
        longest = 0
        for request in itertools.chain(round_robin(interactive), round_robin(jobs)):
            longest = max(longest, len(request.prompt))
            if longest * (len(batch) + 1) > self.info.max_num_batched_tokens:
                break
            batch.append(self._waiting.pop(request.id))
        return batch

    @torch.inference_mode()
    def _embed(self, prompts: list[list[int]]) -> list[list[float]]:
        lengths = [len(prompt) for prompt in prompts]
        longest = max(lengths)
        pad_id = getattr(self._encoder.config, "pad_token_id", None) or 0
        ids = torch.tensor([prompt + [pad_id] * (longest - len(prompt)) for prompt in prompts])
        mask = (torch.arange(longest) < torch.tensor(lengths)[:, None]).long()
        device = self._encoder.device
        output = self._encoder(ids.to(device), attention_mask=mask.to(device))
        pooled = [
            self._pooling(hidden[:length].float(), self._pooling_start)
            for hidden, length in zip(output.last_hidden_state, lengths, strict=True)
        ]
        vectors = torch.stack(pooled).cpu()
        for module in self._vector_modules:
            vectors = module(vectors)
        return vectors[:, : self._config.dimensions].tolist()

    def _prompt_length(self, tokenizer: Any) -> int:
        """Count the tokens up to the end of the default prompt, which goes before every text."""
        # sentence-transformers always pools a prompt that went through the chat template.
        if not self._config.prompt or self._config.message_format:
            return 0
        ids = tokenizer(self._config.prompt)["input_ids"]
        ends_with_special_token = ids[-1] in tokenizer.all_special_ids
        return len(ids) - 1 if ends_with_special_token else len(ids)

    def _context_length(self, max_model_len: int | None, tokenizer_limit: int) -> int:
        trained = trained_context(self._encoder)
        if trained:
            check_max_model_len(max_model_len, trained)
        default = self._config.max_length or min(tokenizer_limit, trained or UNLIMITED)
        length = max_model_len or default
        if trained and position_table(self._encoder) is not None:
            return min(length, trained)
        return int(length) if length < UNLIMITED else DEFAULT_CONTEXT

    def _check_can_embed(self, tokenizer: Any) -> None:
        """Embed one text, so that a fault that would hit every request ends start-up instead."""
        inputs = tokenizer("A first text.")
        if any(inputs.get("token_type_ids", ())):
            raise StartupError(
                "the tokenizer gives a single text token_type_ids other than 0, which is not "
                "supported"
            )
        try:
            self._embed([inputs["input_ids"]])
        except Exception as error:  # a model's own code may raise anything
            raise StartupError(
                f"{type(self._encoder).__name__} and its modules cannot embed a text: "
                f"{first_line(error)}"
            ) from error


def round_robin(requests: Iterable[AddRequest]) -> Iterator[AddRequest]:
    """Yield each tenant's first request, then each tenant's second, and so on."""
    by_tenant: defaultdict[str, list[AddRequest]] = defaultdict(list)
    for request in requests:
        by_tenant[request.tenant].append(request)
    for one_of_each in itertools.zip_longest(*by_tenant.values()):
        for request in one_of_each:
            if request is not None:
                yield request
