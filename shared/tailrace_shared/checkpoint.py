"""Finds a model's files, on the Hugging Face hub or in a folder."""

import hashlib
import json
import logging
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

from huggingface_hub.utils.tqdm import disable_progress_bars

from tailrace_shared.configs.overrides import overridden
from tailrace_shared.derived_files import keep
from tailrace_shared.errors import StartupError, first_line
from tailrace_shared.gguf.files import advice, find_gguf_files, models_in
from tailrace_shared.gguf.folder import describe_in_folders
from tailrace_shared.hub import Hub, NotCachedError
from tailrace_shared.settings import MAX_IMAGES, ModelSettings
from tailrace_shared.slugs import slug_with_digest

log = logging.getLogger(__name__)

TOKENIZER_FILES = ["tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt", "vocab.txt"]
# Transformers uses each of these files that a repository has. Without one, prompts would silently
# be tokenized differently, so start-up fails if the cache lacks it.
FILES_THAT_AFFECT_TOKENS = [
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
        """The bare name of one of the library's classes, or the full name of a custom one."""
        if self.type.startswith("sentence_transformers."):  # its classes move between packages
            return self.type.rpartition(".")[2]
        return self.type


@dataclass(frozen=True)
class Checkpoint:
    """A model whose config and tokenizer are on disk. Its weights are fetched on demand."""

    source: str  # the name on the hub, or the folder, as the user gave it
    names: tuple[str, ...]  # by which clients ask for the model
    folder: Path
    tokenizer_folder: Path
    trust_remote_code: bool = False
    must_pool: bool = False  # --runner pooling
    gguf_files: tuple[Path, ...] = ()  # with these, `folder` holds what was made of their metadata
    other_config_folder: Path | None = None  # from --hf-overrides or --hf-config-path
    is_dummy: bool = False  # Its weights are random, and none are downloaded.
    hub: Hub = field(default_factory=Hub)
    max_images: int = MAX_IMAGES  # in one prompt
    mm_processor_kwargs: str = "{}"

    @classmethod
    def find(cls, model: str, settings: ModelSettings) -> "Checkpoint":
        max_images = settings.max_images
        hub = Hub(settings.download_dir, settings.hf_token)
        gguf_files = find_gguf_files(model, settings.revision, hub)
        tokenizer_source = settings.tokenizer or (model if settings.tokenizer_revision else None)
        tokenizer = None
        if not gguf_files:
            folder = fetch_config(model, settings.revision, hub)
        elif settings.runner == "pooling":
            raise StartupError("--runner pooling is not supported with a GGUF file")
        else:
            folder, tokenizer = describe_in_folders(gguf_files, with_tokenizer=not tokenizer_source)
        if tokenizer is None:
            tokenizer = folder
            if tokenizer_source:
                tokenizer = fetch(tokenizer_source, settings.tokenizer_revision, hub)
            download_tokenizer(tokenizer_source or model, tokenizer, hub)
        names = settings.served_model_name or (model,)
        checkpoint = cls(
            source=model,
            names=names,
            folder=folder,
            tokenizer_folder=tokenizer,
            trust_remote_code=settings.trust_remote_code,
            must_pool=settings.runner == "pooling",
            gguf_files=gguf_files,
            other_config_folder=find_other_config(folder, settings, hub),
            is_dummy=settings.load_format == "dummy",
            hub=hub,
            max_images=max_images,
            mm_processor_kwargs=settings.mm_processor_kwargs or "{}",
        )
        if settings.runner == "generate" and not checkpoint.generates:
            raise StartupError(f"--runner generate needs a language model, and {model} is none")
        return checkpoint

    @property
    def config_path(self) -> Path:
        return (self.other_config_folder or self.folder) / "config.json"

    def key(self) -> str:
        """The model's name in topics, with a hash of its name, config and tokenizer.

        A gateway and an engine with the same key agree on what each token id means.
        """
        digest = hashlib.sha256(self.names[0].encode())
        tokenizer_paths = [self.tokenizer_folder / name for name in TOKENIZER_FILES]
        for path in [self.config_path, *tokenizer_paths]:
            if path.is_file():
                digest.update(path.read_bytes())
        if self.must_pool and not self.has_modules and self.task == "embed":
            digest.update(b"pooling")  # Other engines may generate with the same files.
        return slug_with_digest(Path(self.names[0]).name, hex_digest=digest.hexdigest())

    @property
    def has_modules(self) -> bool:
        """Whether sentence-transformers saved it."""
        return (self.folder / "modules.json").is_file()

    @cached_property
    def task(self) -> Literal["generate", "embed", "classify"]:
        """A cross-encoder is a classifier, of pairs of texts."""
        classes = read_json(self.config_path).get("architectures")
        has_head = "ForSequenceClassification" in str(classes)
        # sentence-transformers makes embedders of such models too, by pooling below the head.
        if has_head and not (self.has_modules and len(self.modules()) > 1):
            return "classify"
        return "embed" if self.has_modules or self.must_pool else "generate"

    @property
    def generates(self) -> bool:
        return self.task == "generate"

    def load_tokenizer(self) -> Any:
        # The import takes seconds. Done here, it does not delay errors that are found earlier.
        from transformers import AutoTokenizer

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
        """The stages of a sentence-transformers model, in order."""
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
        """Read a JSON file of the checkpoint, or return None if it has no such file."""
        with disable_progress_bars():
            self.fetch_more([name])
        path = self.folder / name
        return read_json(path) if path.is_file() else None

    def fetch_more(self, names: list[str]) -> None:
        """Download these files, skipping any that the repository does not have."""
        if not self.gguf_files:
            download_missing(self.source, self.folder, names, self.hub)

    def weight_files(self) -> list[Path]:
        """Download the weights, and list their files: the model's, then any Dense modules'."""
        if self.is_dummy:
            return []
        if self.gguf_files:
            return list(self.gguf_files)
        names = self._model_weights()
        if self.has_modules:
            later = self.modules()[1:]
            # Fetch their configs too, so that the whole model is on disk afterwards.
            configs = [f"{each.path}/config.json" for each in later]
            download_quietly(self.source, self.folder, configs, self.hub)
            names += [f"{each.path}/{WEIGHTS}" for each in later if each.kind == "Dense"]
        self.fetch_more(names)
        for name in names:
            if not (self.folder / name).is_file():
                raise StartupError(
                    f"{self.source} has no {name}: only safetensors weights can be loaded"
                )
        return [self.folder / name for name in names]

    def _model_weights(self) -> list[str]:
        """Choose as Transformers does: the file named in the config, one whole file, or shards."""
        name = read_json(self.config_path).get("transformers_weights")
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
        index = self.optional_config(name) or {}
        shards = index.get("weight_map")
        if not shards or not isinstance(shards, dict):
            raise StartupError(f"{self.source} has no weight_map in {name}: download it again")
        return sorted(set(map(str, shards.values())))


def find_other_config(folder: Path, settings: ModelSettings, hub: Hub) -> Path | None:
    """The folder of the config that takes the place of the checkpoint's own, if any does."""
    other = fetch_config(settings.hf_config_path, None, hub) if settings.hf_config_path else None
    overrides = settings.json_object("hf_overrides")
    if not overrides:
        return other
    config = read_json((other or folder) / "config.json")
    return keep({"config.json": json.dumps(overridden(config, overrides), sort_keys=True)})


def fetch_config(model: str, revision: str | None, hub: Hub) -> Path:
    folder = fetch(model, revision, hub)
    download_quietly(model, folder, ["config.json", "modules.json"], hub)
    if (folder / "config.json").is_file():
        return folder
    gguf_models = (
        [] if Path(model).expanduser().is_dir() else models_in(hub.list_files(model, revision))
    )
    if gguf_models:
        raise StartupError(f"{model} has GGUF files: {advice(model, gguf_models)}")
    raise StartupError(f"{model} has no config.json: give a model in Hugging Face format or GGUF")


def fetch(model: str, revision: str | None, hub: Hub) -> Path:
    """The folder with a model's config and tokenizer, which are downloaded if need be."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        return folder.resolve()
    if folder.is_file() or model.startswith((".", "/", "~")):
        raise StartupError(f"{model} is not a folder: give the folder that holds config.json")
    return hub.download_small_files(model, revision)


def download_missing(source: str, folder: Path, patterns: list[str], hub: Hub) -> None:
    """Download the files that match `patterns` and are not yet in `folder`.

    The cache lists the repository's files, so one that does not exist costs no call to the hub.
    """
    if Path(source).expanduser().is_dir():
        return
    # The cache names a folder for its commit. Using that keeps all the files at one revision.
    commit = folder.name
    missing = hub.not_cached(source, commit, patterns)
    if missing:
        hub.download(source, commit, missing)


def download_quietly(source: str, folder: Path, patterns: list[str], hub: Hub) -> None:
    """`download_missing` for small files, which need no progress bar."""
    with disable_progress_bars():
        download_missing(source, folder, patterns, hub)


def download_tokenizer(source: str, folder: Path, hub: Hub) -> None:
    download_quietly(source, folder, FILES_THAT_AFFECT_TOKENS, hub)
    try:
        download_quietly(source, folder, TOKENIZER_FILES, hub)
    except NotCachedError as error:
        log.warning(
            "This process has another model key, and so other Kafka topics, than one that has all "
            "of the tokenizer's files, because %s",
            error,
        )


def fetch_adapter(source: str) -> Path:
    """The folder with a LoRA adapter, which is downloaded if need be."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder
    if source.startswith((".", "/", "~")):
        raise StartupError(f"{source} is not a folder: give the one that holds adapter_config.json")
    return Hub().download(source, None, ["adapter_config.json", "adapter_model.safetensors"])


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {first_line(error)}") from error
    if not isinstance(content, dict):
        raise StartupError(f"cannot read {path}: it must hold a JSON object")
    return content
