"""Downloads from the Hugging Face hub, or finds what its cache holds when it cannot be reached."""

from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import HfApi, get_cached_repo_tree, snapshot_download
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    GatedRepoError,
    LocalEntryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils.tqdm import disable_progress_bars

from tailrace_shared.errors import StartupError, first_line

SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.tiktoken", "*.py", "merges.txt", "vocab.txt"]


class NotCachedError(StartupError):
    """The hub is out of reach, and the cache lacks a file that the repository is known to have."""


@dataclass(frozen=True)
class Hub:
    """A field that is None has the default of the hub's own client."""

    cache_dir: str | None = None
    token: str | None = field(default=None, repr=False)

    def download_small_files(self, repository: str, revision: str | None) -> Path:
        """Download a model's config and tokenizer files, and return their folder.

        Offline, some may be missing, since Transformers caches only the files that it reads. The
        caller must check for those that it needs.
        """
        try:
            with disable_progress_bars():
                return self.download(repository, revision, SMALL_FILES, ignored=["*/*"])
        except NotCachedError:
            return self.cached_folder(repository, revision)

    def download(
        self,
        repository: str,
        revision: str | None,
        patterns: list[str],
        ignored: list[str] | None = None,
    ) -> Path:
        """Download each of the repository's files that matches a pattern. Return their folder."""
        try:
            folder = snapshot_download(
                repository,
                revision=revision,
                allow_patterns=patterns,
                ignore_patterns=ignored,
                cache_dir=self.cache_dir,
                token=self.token,
            )
        except GatedRepoError as error:
            raise StartupError(
                f"{repository} is gated: accept its licence and set HF_TOKEN"
            ) from error
        except RevisionNotFoundError as error:
            raise StartupError(
                f"{repository} has no revision {revision!r}: check --revision"
            ) from error
        except Exception as error:  # the hub's client raises its HTTP library's errors too
            is_out_of_reach = isinstance(error, LocalEntryNotFoundError)
            missing = self.not_cached(repository, revision, patterns) if is_out_of_reach else []
            if missing:
                raise NotCachedError(
                    f"the cache lacks {missing[0]} of {repository}, and the hub is out of reach: "
                    "start once online"
                ) from error
            raise StartupError(
                f"cannot get {repository!r} from the Hugging Face hub, and no such folder exists: "
                "check the name, the network and, for a private model, HF_TOKEN "
                f"({first_line(error)})"
            ) from error
        return Path(folder)

    def list_files(self, repository: str, revision: str | None) -> list[str]:
        """List a repository's files, or when the hub is out of reach, those that are cached."""
        with suppress(Exception):  # the hub's client raises its HTTP library's errors too
            return HfApi(token=self.token).list_repo_files(repository, revision=revision)
        folder = self.download_small_files(repository, revision)  # which explains any failure
        return [path.relative_to(folder).as_posix() for path in folder.rglob("*")]

    def not_cached(self, repository: str, revision: str | None, patterns: list[str]) -> list[str]:
        """The repository's files that match a pattern and are not in the cache.

        It relies on the listing that a download leaves in the cache. Without one, it returns none.
        """
        try:
            tree = get_cached_repo_tree(repository, revision=revision, cache_dir=self.cache_dir)
            listed = [file.path for file in tree]
            folder = self.cached_folder(repository, revision)
        except (CachedRepoTreeNotFoundError, LocalEntryNotFoundError):
            return []
        wanted = (name for name in listed if any(fnmatch(name, pattern) for pattern in patterns))
        return [name for name in wanted if not (folder / name).is_file()]

    def cached_folder(self, repository: str, revision: str | None) -> Path:
        return Path(
            snapshot_download(
                repository,
                revision=revision,
                ignore_patterns="*",
                local_files_only=True,
                cache_dir=self.cache_dir,
            )
        )
