"""The core of a sentence-transformers model. Transformers runs the encoder."""

import itertools
from collections.abc import Iterable
from typing import Any

import torch

from tailrace_engine.loading.context_length import check_max_model_len
from tailrace_engine.messages import AddRequest, Command, CoreOutput, EngineInfo, StepOutput
from tailrace_engine.pooling.encoder import load_encoder, position_table, trained_context
from tailrace_engine.pooling.modules import checked_modules, load_pooling, load_stage
from tailrace_engine.settings import EngineSettings
from tailrace_shared.checkpoint import Checkpoint
from tailrace_shared.errors import StartupError, first_line
from tailrace_shared.sentence_config import SentenceConfig

TOKENS_IN_A_STEP = 4096
USUAL_CONTEXT = 512  # for a model that states none
NO_LIMIT = 10**9  # a tokenizer with no limit gives a far larger number


class Embedder:
    def __init__(
        self, checkpoint: Checkpoint, settings: EngineSettings, dtype: torch.dtype | None
    ) -> None:
        _, pooling, *later = checked_modules(checkpoint)
        self._config = SentenceConfig.read(checkpoint)
        self._pooling = load_pooling(checkpoint, pooling)
        on_gpu = settings.backend in ("auto", "triton") and torch.cuda.is_available()
        self._model = load_encoder(checkpoint, dtype or torch.float32).to(
            "cuda" if on_gpu else "cpu"
        )
        self._stages = [load_stage(checkpoint, module) for module in later]
        self._waiting: dict[int, AddRequest] = {}

        tokenizer = checkpoint.load_tokenizer()
        self._config.adapt(tokenizer.backend_tokenizer)
        self._num_skipped = 0 if self._pooling.include_prompt else self._prompt_length(tokenizer)
        self._try_out(tokenizer)
        length = self._context(settings.max_model_len, tokenizer.model_max_length)
        self._budget = max(length, settings.max_num_batched_tokens or TOKENS_IN_A_STEP)
        name = f"Transformers' encoder ({self._model.device.type})"
        vocab_size = self._model.config.get_text_config().vocab_size
        self.capacity = EngineInfo(name, vocab_size, length, self._budget)

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    def step(self, commands: Iterable[Command]) -> StepOutput:
        for command in commands:
            if isinstance(command, AddRequest):
                self._waiting[command.id] = command
            else:
                self._waiting.pop(command.id, None)
        batch = self._next_batch()
        vectors = self._embed([add.prompt for add in batch]) if batch else []
        outputs = [
            CoreOutput(add.id, [], "stop", embedding=vector)
            for add, vector in zip(batch, vectors, strict=True)
        ]
        return StepOutput(outputs, 0, len(self._waiting), 0, [add.id for add in batch])

    def _next_batch(self) -> list[AddRequest]:
        """Tenants take turns, and jobs come last."""
        lines: dict[tuple[bool, str], list[AddRequest]] = {}
        for add in self._waiting.values():
            lines.setdefault((add.is_job, add.tenant), []).append(add)
        batch: list[AddRequest] = []
        longest = 0
        for jobs in False, True:
            own = [line for (is_job, _), line in lines.items() if is_job == jobs]
            for add in filter(None, itertools.chain(*itertools.zip_longest(*own))):
                longest = max(longest, len(add.prompt))
                if longest * (len(batch) + 1) > self._budget:
                    return batch
                batch.append(self._waiting.pop(add.id))
        return batch

    @torch.inference_mode()
    def _embed(self, prompts: list[list[int]]) -> list[list[float]]:
        lengths = [len(prompt) for prompt in prompts]
        longest = max(lengths)
        device = self._model.device
        pad = getattr(self._model.config, "pad_token_id", None) or 0
        ids = torch.tensor([prompt + [pad] * (longest - len(prompt)) for prompt in prompts])
        mask = (torch.arange(longest) < torch.tensor(lengths)[:, None]).long()
        hidden = self._model(ids.to(device), attention_mask=mask.to(device)).last_hidden_state
        texts = (x[:length].float() for x, length in zip(hidden, lengths, strict=True))
        vectors = torch.stack([self._pooling(x, self._num_skipped) for x in texts]).cpu()
        for stage in self._stages:
            vectors = stage(vectors)
        return vectors[:, : self._config.dimensions].tolist()

    def _prompt_length(self, tokenizer: Any) -> int:
        """The tokens up to the end of the default prompt. In a chat they are always pooled."""
        if not self._config.prompt or self._config.message_format:
            return 0
        ids = tokenizer(self._config.prompt)["input_ids"]
        return len(ids) - 1 if ids[-1] in tokenizer.all_special_ids else len(ids)

    def _context(self, asked: int | None, tokenizer_limit: int) -> int:
        trained = trained_context(self._model)
        if trained:
            check_max_model_len(asked, trained)
        length = asked or self._config.max_length or min(tokenizer_limit, trained or NO_LIMIT)
        if trained and position_table(self._model) is not None:
            return min(length, trained)
        return int(length) if length < NO_LIMIT else USUAL_CONTEXT

    def _try_out(self, tokenizer: Any) -> None:
        """What would fail on every request, or answer it wrongly, fails here instead."""
        inputs = tokenizer("A first text.")
        if any(inputs.get("token_type_ids", ())):
            raise StartupError("the tokenizer gives a single text token_type_ids other than 0")
        try:
            self._embed([inputs["input_ids"]])
        except Exception as error:  # a model's own code may raise anything
            raise StartupError(
                f"{type(self._model).__name__} and its modules cannot embed a text: "
                f"{first_line(error)}"
            ) from error
