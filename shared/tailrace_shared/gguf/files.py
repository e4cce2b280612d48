"""Finds the GGUF files that a model's name stands for, and downloads them if need be."""

import glob
import re
from pathlib import Path

from tailrace_shared.errors import StartupError
from tailrace_shared.hub import Hub

SPLIT = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
# These come with a model, but are none themselves.
COMPANIONS = re.compile(r"mmproj|imatrix|(^|/)mtp-", re.IGNORECASE)


def find_gguf_files(model: str, revision: str | None, hub: Hub) -> tuple[Path, ...]:
    """`model` is a file, a folder of one model, or FOLDER:TAG or REPOSITORY:TAG.

    Return nothing if it is none of these.
    """
    path = Path(model).expanduser()
    if path.is_dir():
        is_gguf = not (path / "config.json").exists() and models_in(local_names(path))
        return choose_local(model, path, None) if is_gguf else ()
    if is_gguf_name(model) and (path.exists() or ":" not in model):
        if not path.is_file():
            raise StartupError(f"{model} is not a file: for one on the hub, write REPOSITORY:FILE")
        return existing(path.parent, parts_of(path.name))
    source, colon, tag = model.rpartition(":")
    if not colon:
        return ()
    if Path(source).expanduser().is_dir():
        return choose_local(source, Path(source).expanduser(), tag)
    if source.startswith((".", "/", "~")):
        raise StartupError(f"{source} is not a folder: give the one that holds the GGUF files")
    names = parts_of(choose(source, hub.list_files(source, revision), tag))
    folder = hub.download(source, revision, [glob.escape(name) for name in names])
    return existing(folder, names)


def choose_local(source: str, folder: Path, tag: str | None) -> tuple[Path, ...]:
    return existing(folder, parts_of(choose(source, local_names(folder), tag)))


def choose(source: str, names: list[str], tag: str | None) -> str:
    """Of the files with the tag, the one with the shortest name wins, as Q4_K_M over UD-Q4_K_M."""
    models = models_in(names)
    if not models:
        raise StartupError(f"{source} has no GGUF file")
    if tag is None and len(models) == 1:
        return models[0]
    pattern = re.compile(rf"(^|[-_./]){re.escape(tag or '')}(-\d{{5}}-of-\d{{5}})?(\.gguf)?$", re.I)
    matches = [name for name in models if tag and pattern.search(name)]
    if not matches:
        fault = f"no GGUF file for {tag!r}" if tag else "several GGUF files"
        raise StartupError(f"{source} has {fault}: {advice(source, models)}")
    return min(matches, key=lambda name: len(SPLIT.sub("", Path(name).name)))


def advice(source: str, models: list[str]) -> str:
    stems = [Path(SPLIT.sub("", name)).stem for name in models]
    tags = sorted({re.split(r"[-.]", stem)[-1] for stem in stems})
    return f"write {source}:TAG, with one of {', '.join(tags)}"


def models_in(names: list[str]) -> list[str]:
    """Return the first file of each model."""
    files = [name for name in names if is_gguf_name(name) and not COMPANIONS.search(name)]
    return sorted({parts_of(name)[0] for name in files})


def parts_of(name: str) -> list[str]:
    """Return the names of all of a split model's files, given any one."""
    match = SPLIT.search(name)
    count = int(match[1]) if match else 0
    parts = [SPLIT.sub(f"-{part:05}-of-{count:05}", name) for part in range(1, count + 1)]
    return parts or [name]


def existing(folder: Path, names: list[str]) -> tuple[Path, ...]:
    paths = tuple(folder.absolute() / name for name in names)
    for path in paths:
        if not path.is_file():
            raise StartupError(f"{path} is missing: a split model needs all its files")
    return paths


def local_names(folder: Path) -> list[str]:
    paths = [*folder.glob("*.*"), *folder.glob("*/*.gguf")]
    return [path.relative_to(folder).as_posix() for path in paths]


def is_gguf_name(name: str) -> bool:
    return name.lower().endswith(".gguf")
