"""Writes a GGUF model's config and tokenizer into a folder, as if they came from the hub."""

import atexit
import hashlib
import json
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tailrace_shared.errors import StartupError, first_line
from tailrace_shared.gguf.config import make_config, shortest
from tailrace_shared.gguf.header import Header, read_headers
from tailrace_shared.gguf.tokenizer import end_token_ids, make_tokenizer, make_tokenizer_config
from tailrace_shared.settings import cache_folder

SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def describe_in_folder(paths: Sequence[Path], *, with_tokenizer: bool) -> Path:
    """The files are made afresh each time and give the folder its name, so it is never stale."""
    header = read_headers(paths)
    try:
        files = make_files(header, with_tokenizer=with_tokenizer)
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise StartupError(
            f"the metadata of {paths[0]} is not valid: {first_line(error)}"
        ) from error
    digest = hashlib.sha256(b"".join(files.values())).hexdigest()[:32]
    try:
        return write_files(cache_folder("gguf") / digest, files)
    except OSError:
        return write_temporary_files(files)


def make_files(header: Header, *, with_tokenizer: bool) -> dict[str, bytes]:
    metadata = header.metadata
    generation = {
        SAMPLING_KEYS.get(name, name): shortest(value)
        for key, value in metadata.items()
        if (name := key.removeprefix("general.sampling.")) != key
    }
    generation["eos_token_id"] = end_token_ids(metadata)
    # Without these, Transformers would give the ids of its family's first model.
    ids = {f"{name}_token_id": None for name in ("bos", "eos", "pad")}
    texts = {
        "config.json": json.dumps(make_config(header) | ids),
        "generation_config.json": json.dumps(generation),
    }
    if with_tokenizer:
        texts["tokenizer.json"] = make_tokenizer(metadata)
        texts["tokenizer_config.json"] = json.dumps(make_tokenizer_config(metadata))
    return {name: text.encode() for name, text in texts.items()}


def write_files(folder: Path, files: dict[str, bytes]) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        path = folder / name
        if path.is_file() and path.read_bytes() == content:
            continue
        # Another process may be reading it, so it is replaced in one step.
        with tempfile.TemporaryDirectory(dir=folder.parent) as staging:
            Path(staging, name).write_bytes(content)
            Path(staging, name).replace(path)
    return folder


def write_temporary_files(files: dict[str, bytes]) -> Path:
    try:
        root = Path(tempfile.mkdtemp(prefix="tailrace-"))
        atexit.register(shutil.rmtree, root, ignore_errors=True)
        return write_files(root / "gguf", files)
    except OSError as error:
        raise StartupError(
            "a GGUF model needs a few megabytes in TAILRACE_CACHE_DIR or TMPDIR: "
            f"{first_line(error)}"
        ) from error
