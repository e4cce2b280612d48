"""Keeps files that can be made again, such as the config of a GGUF model."""

import atexit
import hashlib
import os
import shutil
import tempfile
from pathlib import Path

from tailrace_shared.errors import StartupError, first_line


def cache_folder(name: str) -> Path:
    """Return a folder for such files. It may not exist, or not be writable."""
    common = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    root = os.environ.get("TAILRACE_CACHE_DIR") or f"{common}/tailrace"
    return Path(os.path.expanduser(root), name)  # noqa: PTH111 (Path's raises with no home)


def keep(texts: dict[str, str]) -> Path:
    """The files are made afresh each time and give the folder its name, so it is never stale."""
    files = {name: text.encode() for name, text in texts.items()}
    digest = hashlib.sha256(b"".join(files.values())).hexdigest()[:32]
    try:
        return write_files(cache_folder("configs") / digest, files)
    except OSError:
        return write_temporary_files(files)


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
        return write_files(root / "config", files)
    except OSError as error:
        raise StartupError(
            "the model's config needs a few megabytes in TAILRACE_CACHE_DIR or TMPDIR: "
            f"{first_line(error)}"
        ) from error
