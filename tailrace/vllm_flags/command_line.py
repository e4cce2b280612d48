"""Reads a command line and a --config file as vLLM does."""

import json
import re
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tailrace.vllm_flags.resolve import FlagError
from tailrace.vllm_flags.rewrites import Keywords, as_object
from tailrace.vllm_flags.table import Kind, keyword, load_table
from tailrace_shared.settings import flag

TRUTH = {"true": True, "yes": True, "on": True, "1": True}
TRUTH |= {"false": False, "no": False, "off": False, "0": False}
FLAG = re.compile(r"-(-\w|[A-Za-z])")  # -1 is a value
OPTIMIZATION_LEVEL = re.compile(r"-O=?(\d)")


class CommandLine:
    """`flags` has a bool for a switch, a list for a list, a dict for dotted keys, or else text."""

    def __init__(
        self, arguments: Sequence[str], kinds: Mapping[str, Kind], short_names: Mapping[str, str]
    ) -> None:
        """`kinds` and `short_names` are those of the command's own flags."""
        table = load_table()
        self.flags: Keywords = {}
        self.positional: list[str] = []
        self._own_kinds = kinds
        self._kinds = {name: each.kind for name, each in table.flags.items()} | dict(kinds)
        self._short_names = {**table.short_names, **short_names}
        self._rest = deque(arguments)
        while self._rest:
            argument = self._rest.popleft()
            if argument == "--":
                self.positional += self._rest
                self._rest.clear()
            elif FLAG.match(argument) and argument[1] in short_names and argument[2:]:
                self.flags[short_names[argument[1]]] = argument[2:].removeprefix("=")  # -iFILE
            elif FLAG.match(argument):
                self._read_flag(OPTIMIZATION_LEVEL.sub(r"--optimization-level=\1", argument))
            else:
                self.positional.append(argument)
        if "config" in self.flags:
            self._add_file(Path(self.flags.pop("config")))

    def _read_flag(self, argument: str) -> None:
        spelling, equals, attached = argument.partition("=")
        spelling, _, key = spelling.partition(".")
        name, is_negated = self._find(spelling)
        if name not in self._kinds:
            self.flags[name] = True  # `resolve` refuses it, along with any others
        elif self._kinds[name] == "switches":
            self.flags[name] = (as_truth(name, attached) if equals else True) != is_negated
        elif key:
            self._set_key(name, key, attached if equals else self._next_value(name))
        elif self._kinds[name] == "lists":
            values = self.flags.setdefault(name, [])
            values.append(attached if equals else self._next_value(name))
            # A MODEL may follow one of the command's own, so `normalise` repeats those instead.
            while name not in self._own_kinds and self._rest and not FLAG.match(self._rest[0]):
                values.append(self._rest.popleft())
        else:
            self.flags[name] = attached if equals else self._next_value(name)

    def _find(self, spelling: str) -> tuple[str, bool]:
        """Return the flag's name, and whether it is a switch with "no-" before it."""
        name = keyword(spelling)
        if not spelling.startswith("--"):
            return self._short_names.get(name, name), False
        if name in self._kinds:
            return name, False
        if self._kinds.get(name.removeprefix("no_")) == "switches":
            return name.removeprefix("no_"), True
        # As with argparse, one of vLLM's flags may be cut short if no other begins alike.
        longer = [each for each in load_table().flags if each.startswith(name)]
        return (longer[0] if len(longer) == 1 else name), False

    def _next_value(self, name: str) -> str:
        if not self._rest or (self._rest[0].startswith("--") and self._is_known(self._rest[0])):
            raise FlagError(f"{flag(name)} needs a value.")
        return self._rest.popleft()

    def _is_known(self, argument: str) -> bool:
        name, _ = self._find(re.split("[=.]", argument)[0])
        return name in self._kinds

    def _set_key(self, name: str, key: str, text: str) -> None:
        """`--a.b.c 1` means `--a '{"b": {"c": 1}}'`, and `--a.b+ x,y` adds to a list."""
        *parents, last = key.split(".")
        try:
            inner = as_object(self.flags.get(name, {}))
            self.flags[name] = inner
            for parent in parents:
                inner = as_object(inner.setdefault(parent, {}))
            if last.endswith("+"):
                inner.setdefault(last[:-1], []).extend(map(json_or_text, text.split(",")))
            else:
                inner[last] = json_or_text(text)
        except (ValueError, AttributeError):
            raise FlagError(f"{flag(name)}.{key} does not fit the flag's earlier value.") from None

    def _add_file(self, path: Path) -> None:
        """The command line wins over the file."""
        for spelling, value in read_config(path).items():
            name, is_negated = self._find(f"--{keyword(spelling)}")
            if name == "model_tag":
                name = "model"
            kind = self._kinds.get(name)
            if name in self.flags or (name == "model" and self.positional):
                continue
            if kind == "switches":
                self.flags[name] = as_truth(name, str(value)) != is_negated
            elif kind == "lists":
                self.flags[name] = value if isinstance(value, list) else [value]
            else:
                self.flags[name] = value


def read_config(path: Path) -> dict[str, Any]:
    """A plain value stays as it was typed, since YAML would read a revision of 0123 as 83."""
    import yaml

    try:
        content = path.expanduser().read_bytes()
        typed = yaml.safe_load(content) or {}
        as_text = yaml.load(content, yaml.BaseLoader) or {}
    except (OSError, yaml.YAMLError) as error:
        raise FlagError(f"--config {path} cannot be read: {' '.join(str(error).split())}") from None
    if not isinstance(typed, dict):
        raise FlagError(f"--config {path} must have a line such as `port: 8000` for each flag.")
    flags = {}
    for name, value in typed.items():
        is_nested = isinstance(value, dict) or (
            isinstance(value, list) and any(isinstance(each, dict) for each in value)
        )
        if value is not None:
            flags[str(name)] = value if is_nested else as_text.get(name, value)
    return flags


def as_truth(name: str, text: str) -> bool:
    if text.lower() not in TRUTH:
        raise FlagError(f"{flag(name)} is true or false, not {text!r}.")
    return TRUTH[text.lower()]


def json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text
