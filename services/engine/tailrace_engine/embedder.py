"""The core of a sentence-transformers model. Transformers runs the encoder."""

import itertools
import json
from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AutoModel

from tailrace_engine.messages import Add, Capacity, Command, Output, Report
from tailrace_engine.models.loader import check_context
from tailrace_engine.settings import EngineSettings
from tailrace_shared.checkpoint import Checkpoint, read_json
from tailrace_shared.errors import StartupError, first_line

TOKENS_IN_A_STEP = 4096
Pooling = Callable[[Tensor], Tensor]  # one text's [tokens, width] to [width]
POOLINGS: dict[str, tuple[str, Pooling]] = {
    "cls": ("cls_token", lambda x: x[0]),
    "max": ("max_tokens", lambda x: x.amax(0)),
    "mean": ("mean_tokens", lambda x: x.mean(0)),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda x: x.sum(0) / len(x) ** 0.5),
    "lasttoken": ("lasttoken", lambda x: x[-1]),
}


class Embedder:
    def __init__(
        self, checkpoint: Checkpoint, settings: EngineSettings, dtype: torch.dtype | None
    ) -> None:
        self._poolings, self._normalises = read_modules(checkpoint)
        checkpoint.weight_files()
        on_gpu = settings.backend in ("auto", "triton") and torch.cuda.is_available()
        try:
            model = AutoModel.from_pretrained(
                checkpoint.folder,
                dtype=dtype or torch.float32,
                trust_remote_code=checkpoint.trust_remote_code,
            )
        except Exception as error:  # a model's own code may raise anything
            raise StartupError(f"cannot load {checkpoint.source}: {first_line(error)}") from error
        self._model = model.to("cuda" if on_gpu else "cpu").eval()
        self._waiting: dict[int, Add] = {}
        trained = model.config.max_position_embeddings
        check_context(settings.max_model_len, trained)
        own = checkpoint.folder / "sentence_bert_config.json"
        usual = read_json(own).get("max_seq_length") if own.is_file() else None
        length = (
            settings.max_model_len
            or usual
            or min(trained, checkpoint.load_tokenizer().model_max_length)
        )
        self._budget = max(length, settings.max_num_batched_tokens or TOKENS_IN_A_STEP)
        name = f"Transformers' encoder ({self._model.device.type})"
        self.capacity = Capacity(name, model.config.vocab_size, length, self._budget, 0, 1, 0)

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    def turn(self, commands: Iterable[Command]) -> Report:
        for command in commands:
            if isinstance(command, Add):
                self._waiting[command.id] = command
            else:
                self._waiting.pop(command.id, None)
        batch = self._next_batch()
        outputs = [
            Output(add.id, [], "stop", embedding=vector)
            for add, vector in zip(batch, self._embed(batch) if batch else [], strict=True)
        ]
        return Report(outputs, 0, len(self._waiting), 0, [add.id for add in batch])

    def _next_batch(self) -> list[Add]:
        """Tenants take turns, and jobs come last."""
        lines: dict[tuple[bool, str], list[Add]] = {}
        for add in self._waiting.values():
            lines.setdefault((add.is_job, add.tenant), []).append(add)
        batch: list[Add] = []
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
    def _embed(self, batch: list[Add]) -> list[list[float]]:
        lengths, device = [len(add.prompt) for add in batch], self._model.device
        pad, longest = self._model.config.pad_token_id or 0, max(lengths)
        ids = torch.tensor([add.prompt + [pad] * (longest - len(add.prompt)) for add in batch])
        mask = (torch.arange(longest) < torch.tensor(lengths)[:, None]).long()
        hidden = self._model(ids.to(device), attention_mask=mask.to(device)).last_hidden_state
        texts = (x[:length].float() for x, length in zip(hidden, lengths, strict=True))
        vectors = torch.stack([torch.cat([pool(x) for pool in self._poolings]) for x in texts])
        return (functional.normalize(vectors) if self._normalises else vectors).tolist()


def read_modules(checkpoint: Checkpoint) -> tuple[list[Pooling], bool]:
    modules = json.loads((checkpoint.folder / "modules.json").read_bytes())
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise StartupError(
            f"the modules {', '.join(kinds)} are not supported: use a model of a Transformer, a "
            "Pooling and perhaps a Normalize"
        )
    checkpoint.fetch_more([name := f"{modules[1]['path']}/config.json"])
    config = read_json(checkpoint.folder / name)
    names = {f"pooling_mode_{older}": mode for mode, (older, _) in POOLINGS.items()}
    flagged = [
        key
        for key in dict.fromkeys([*names, *config])
        if key.startswith("pooling_mode_") and config.get(key)
    ]
    modes = config.get("pooling_mode") or [names.get(key, key) for key in flagged]
    modes = [modes] if isinstance(modes, str) else modes
    if not modes or set(modes) - POOLINGS.keys():
        raise StartupError(
            f"the pooling {modes} is not supported: use one of {', '.join(POOLINGS)}"
        )
    return [POOLINGS[mode][1] for mode in modes], "Normalize" in kinds
