"""Finds a model's files, on the Hugging Face hub or in a folder."""

import hashlib
import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub.utils.tqdm import disable_progress_bars

from tailrace_shared.errors import StartupError, first_line
from tailrace_shared.hub import NotCachedError, download, download_small_files, not_cached
from tailrace_shared.settings import ModelSettings
from tailrace_shared.slugs import slug_with_digest

log = logging.getLogger(__name__)

TOKENIZER_FILES = ["tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt", "vocab.txt"]
# Transformers applies each of these that a repository has, so no start may go without one.
APPLIED_TO_THE_TOKENIZER = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
]
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"


class Module(NamedTuple):
    """One stage of a sentence-transformers model."""

    type: str
    path: str

    @property
    def kind(self) -> str:
        """The library has moved its classes between packages. Custom code keeps its whole name."""
        if self.type.startswith("sentence_transformers."):
            return self.type.rpartition(".")[2]
        return self.type


@dataclass(frozen=True)
class Checkpoint:
    """A model whose config and tokenizer are on disk. Its weights are fetched on demand."""

    source: str
    names: tuple[str, ...]
    folder: Path
    tokenizer_folder: Path
    trust_remote_code: bool = False

    @classmethod
    def find(cls, model: str, settings: ModelSettings) -> "Checkpoint":
        folder = fetch(model, settings.revision)
        complete(model, folder, ["config.json", "modules.json"])
        if not (folder / "config.json").is_file():
            raise StartupError(f"{model} has no config.json: give a model in Hugging Face format")
        tokenizer = fetch(settings.tokenizer, None) if settings.tokenizer else folder
        complete_tokenizer(settings.tokenizer or model, tokenizer)
        names = settings.served_model_name or (model,)
        return cls(model, names, folder, tokenizer, settings.trust_remote_code)

    def key(self) -> str:
        """A name that is safe in a topic, and differs wherever token ids could be misread."""
        digest = hashlib.sha256(self.names[0].encode())
        for path in (
            self.folder / "config.json",
            *map(self.tokenizer_folder.joinpath, TOKENIZER_FILES),
        ):
            if path.is_file():
                digest.update(path.read_bytes())
        return slug_with_digest(Path(self.names[0]).name, hex_digest=digest.hexdigest())

    @property
    def embeds(self) -> bool:
        """Whether it is a sentence-transformers model."""
        return (self.folder / "modules.json").is_file()

    def load_tokenizer(self) -> Any:
        from transformers import AutoTokenizer  # takes seconds, which errors found earlier skip

        folder = self.tokenizer_folder
        # Given no files, Transformers makes an empty tokenizer instead of failing.
        if not any((folder / name).is_file() for name in TOKENIZER_FILES):
            raise StartupError(f"{folder} has no tokenizer.json: name a tokenizer with --tokenizer")
        try:
            tokenizer = AutoTokenizer.from_pretrained(
                folder, trust_remote_code=self.trust_remote_code
            )
        except Exception as error:  # the tokenizers library raises bare Exceptions
            raise StartupError(
                f"cannot load the tokenizer of {self.source} ({first_line(error)}): "
                "name another with --tokenizer"
            ) from error
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise StartupError(f"{self.source} has no fast tokenizer: name one with --tokenizer")
        return tokenizer

    def modules(self) -> list[Module]:
        path = self.folder / "modules.json"
        try:
            entries = json.loads(path.read_bytes())
            return [Module(str(entry["type"]), str(entry["path"])) for entry in entries]
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise StartupError(
                f"cannot read {path}: it must list a type and a path for each module "
                f"({first_line(error)})"
            ) from error

    def optional_config(self, name: str) -> dict[str, Any] | None:
        """A JSON file that a checkpoint need not have."""
        complete(self.source, self.folder, [name])
        path = self.folder / name
        return read_json(path) if path.is_file() else None

    def fetch_more(self, names: list[str]) -> None:
        """Download those of the files that the repository has."""
        download_beside(self.source, self.folder, names)

    def weight_files(self) -> list[Path]:
        """The files that are loaded: the model's, then those of any Dense modules."""
        names = self._model_weights()
        if self.embeds:
            later = self.modules()[1:]
            # Their configs come too, so that the whole model is then on disk.
            complete(self.source, self.folder, [f"{each.path}/config.json" for each in later])
            names += [f"{each.path}/{WEIGHTS}" for each in later if each.kind == "Dense"]
        self.fetch_more(names)
        for name in names:
            if not (self.folder / name).is_file():
                raise StartupError(
                    f"{self.source} has no {name}: only safetensors weights can be loaded"
                )
        return [self.folder / name for name in names]

    def _model_weights(self) -> list[str]:
        """As in Transformers: the file that the config names, else the whole one, else shards."""
        name = read_json(self.folder / "config.json").get("transformers_weights")
        if name is None:
            self.fetch_more([WEIGHTS])
            if (self.folder / WEIGHTS).is_file() or not self.optional_config(WEIGHTS_INDEX):
                return [WEIGHTS]
            name = WEIGHTS_INDEX
        if str(name).endswith(".safetensors"):
            return [name]
        if not str(name).endswith(".safetensors.index.json"):
            raise StartupError(
                f"transformers_weights names {name!r}: only safetensors weights can be loaded"
            )
        shards = (self.optional_config(name) or {}).get("weight_map")
        if not shards or not isinstance(shards, dict):
            raise StartupError(f"{self.source} has no weight_map in {name}: download it again")
        return sorted(set(map(str, shards.values())))


def fetch(model: str, revision: str | None) -> Path:
    if (folder := Path(model).expanduser()).is_dir():
        return folder.resolve()
    if folder.is_file() or model.startswith((".", "/", "~")):
        raise StartupError(f"{model} is not a folder: give the folder that holds config.json")
    return download_small_files(model, revision)


def download_beside(source: str, folder: Path, patterns: list[str]) -> None:
    """The cache's listing says what there is to get, so an absent file costs no call to the hub."""
    if Path(source).expanduser().is_dir():
        return
    # The folder is named for its commit, so these files belong to the config.
    if missing := not_cached(source, folder.name, patterns):
        download(source, folder.name, missing)


def complete(source: str, folder: Path, patterns: list[str]) -> None:
    """For small files, which need no progress bar."""
    with disable_progress_bars():
        download_beside(source, folder, patterns)


def complete_tokenizer(source: str, folder: Path) -> None:
    complete(source, folder, APPLIED_TO_THE_TOKENIZER)
    try:
        complete(source, folder, TOKENIZER_FILES)
    except NotCachedError as error:
        log.warning(
            "This process has another model key, and so other Kafka topics, than one that has all "
            "of the tokenizer's files, because %s",
            error,
        )


def fetch_adapter(source: str) -> Path:
    if (folder := Path(source).expanduser()).is_dir():
        return folder
    if source.startswith((".", "/", "~")):
        raise StartupError(f"{source} is not a folder: give the one that holds adapter_config.json")
    return download(source, None, ["adapter_config.json", "adapter_model.safetensors"])


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {first_line(error)}") from error
    if not isinstance(content, dict):
        raise StartupError(f"cannot read {path}: it must hold a JSON object")
    return content
