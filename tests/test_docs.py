"""The links, repository paths and modules that the docs name exist."""

import fnmatch
import functools
import os
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
SOURCE_SUFFIXES = (".py", ".h", ".cpp", ".proto", ".md", ".toml", ".yaml")
# These are made by `make`, or belong to a model's repository, so a checkout does not have them.
PATHS_ELSEWHERE = (".tools/", ".venv/", "custom_generate/")

for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def without_code_blocks(text):
    return re.sub(r"^ *```.*?^ *```", "", text, flags=re.MULTILINE | re.DOTALL)


def anchors_of(page):
    """The anchors that GitHub makes of a page's headings."""
    headings = re.findall(r"^#+ (.+)$", without_code_blocks(page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    broken = []
    for link in re.findall(r"\]\(([^)\s]+)\)", without_code_blocks(page.read_text())):
        if "://" in link:
            continue
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    return broken


@functools.cache
def repository_paths():
    """Every file and folder, as /a/b, apart from what hidden folders other than .ci hold."""
    paths = []
    for folder, subfolders, files in os.walk(ROOT):
        subfolders[:] = [name for name in subfolders if name == ".ci" or name[0] != "."]
        paths += [f"/{Path(folder, name).relative_to(ROOT)}" for name in subfolders + files]
    return paths


def looks_like_a_path(text):
    if not re.fullmatch(r"[\w.*][\w.*/-]*", text) or text.startswith(PATHS_ELSEWHERE):
        return False
    if text in SOURCE_SUFFIXES:  # a kind of file, as in "a `.proto`"
        return False
    first_folder, slash, _ = text.partition("/")
    is_in_a_top_folder = bool(slash) and (ROOT / first_folder).is_dir()
    return is_in_a_top_folder or text.endswith(("/", *SOURCE_SUFFIXES))


def missing_paths(page):
    """A path may leave out its leading folders, as `scheduler/policy.py` does."""
    missing = []
    for text in re.findall(r"`([^`\n]+)`", without_code_blocks(page.read_text())):
        pattern = f"*/{text.rstrip('/')}"
        if looks_like_a_path(text) and not fnmatch.filter(repository_paths(), pattern):
            missing.append(text)
    return missing


def missing_modules(page):
    missing = []
    for module in re.findall(r"python -m ((?:tailrace|tests|ops)\b[\w.]*\w)", page.read_text()):
        path = ROOT.joinpath(*module.split("."))
        if not (path.with_suffix(".py").exists() or (path / "__main__.py").exists()):
            missing.append(module)
    return missing


@for_each_page
def test_relative_links_and_anchors_resolve(page):
    assert broken_links(page) == []


@for_each_page
def test_named_paths_and_modules_exist(page):
    assert missing_paths(page) + missing_modules(page) == []


def test_the_checks_find_each_kind_of_mistake(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# Keys, and `TLS`\n"
        "[a](#keys-and-tls) [b](page.md#keys) [c](gone.md) [d](page.md)\n"
        "`tests/test_docs.py` `cli/flags.py` `services/*/Dockerfile` `/v1/models` `http/protobuf`\n"
        "`tests/gone` `cli/gone.py` `gone/` `python -m ops.kafka` `python -m tests.load.gone`\n"
    )
    assert broken_links(page) == ["page.md#keys", "gone.md"]
    assert missing_paths(page) == ["tests/gone", "cli/gone.py", "gone/"]
    assert missing_modules(page) == ["tests.load.gone"]
