"""Finds a model's files, on the Hugging Face hub or in a folder."""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError
from huggingface_hub.utils.tqdm import disable_progress_bars

from tailrace_shared.errors import StartupError, first_line
from tailrace_shared.settings import ModelSettings

SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.tiktoken", "*.py", "merges.txt", "vocab.txt"]
TOKENIZER_FILES = ["tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt", "vocab.txt"]
WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"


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
        if not (folder / "config.json").is_file():
            raise StartupError(f"{model} has no config.json: give a model in Hugging Face format")
        tokenizer = fetch(settings.tokenizer, None) if settings.tokenizer else folder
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
        slug = re.sub(r"[^a-z0-9]+", "-", Path(self.names[0]).name.lower())[:40].strip("-")
        return f"{slug or 'model'}-{digest.hexdigest()[:12]}"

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

    def fetch_more(self, names: list[str]) -> None:
        present = all((self.folder / name).is_file() for name in names)
        if not present and not Path(self.source).expanduser().is_dir():
            # The folder is named for its commit, so these files belong to the config.
            download(self.source, self.folder.name, names)

    def weight_files(self) -> list[Path]:
        names = [WEIGHTS]
        if (self.folder / WEIGHTS_INDEX).is_file():
            names = sorted(set(read_json(self.folder / WEIGHTS_INDEX)["weight_map"].values()))
        paths = [self.folder / name for name in names]
        self.fetch_more(names)
        if missing := [path.name for path in paths if not path.is_file()]:
            raise StartupError(
                f"{self.source} has no {missing[0]}: only safetensors weights can be loaded"
            )
        return paths


def fetch(model: str, revision: str | None) -> Path:
    if (folder := Path(model).expanduser()).is_dir():
        return folder.resolve()
    if folder.is_file() or model.startswith((".", "/", "~")):
        raise StartupError(f"{model} is not a folder: give the folder that holds config.json")
    with disable_progress_bars():
        return download(model, revision, SMALL_FILES)


def fetch_adapter(source: str) -> Path:
    if (folder := Path(source).expanduser()).is_dir():
        return folder
    if source.startswith((".", "/", "~")):
        raise StartupError(f"{source} is not a folder: give the one that holds adapter_config.json")
    return download(source, None, ["adapter_config.json", "adapter_model.safetensors"])


def download(model: str, revision: str | None, patterns: list[str]) -> Path:
    try:
        ignored = None if patterns != SMALL_FILES else ["*/*"]
        return Path(
            snapshot_download(
                model, revision=revision, allow_patterns=patterns, ignore_patterns=ignored
            )
        )
    except GatedRepoError as error:
        raise StartupError(f"{model} is gated: accept its licence and set HF_TOKEN") from error
    except RevisionNotFoundError as error:
        raise StartupError(f"{model} has no revision {revision!r}: check --revision") from error
    except Exception as error:  # the hub's client raises its HTTP library's errors too
        raise StartupError(
            f"cannot get {model!r} from the Hugging Face hub, and no such folder exists: check the "
            f"name, the network and, for a private model, HF_TOKEN ({first_line(error)})"
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {first_line(error)}") from error
    if not isinstance(content, dict):
        raise StartupError(f"cannot read {path}: it must hold a JSON object")
    return content
