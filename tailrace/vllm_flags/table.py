"""Reads table.toml. Flags are named as keywords are, such as max_model_len."""

import functools
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

Action = Literal["honoured", "accepted", "refused"]
Kind = Literal["switches", "options", "lists"]  # A flag takes no value, one, or several.
KINDS: tuple[Kind, ...] = "switches", "options", "lists"


class Flag(NamedTuple):
    name: str
    kind: Kind
    action: Action
    note: str
    harmless: Sequence[str]  # the values with which a refused flag asks for nothing


class Table(NamedTuple):
    flags: Mapping[str, Flag]
    short_names: Mapping[str, str]


def keyword(flag_name: str) -> str:
    return flag_name.lstrip("-").replace("-", "_")


@functools.cache
def load_table() -> Table:
    table = tomllib.loads(Path(__file__).with_name("table.toml").read_text())
    flags = {}
    for row in table["rows"]:
        for kind in KINDS:
            for name in row.get(kind, ()):
                harmless = row.get("harmless", {}).get(name, ())
                flags[keyword(name)] = Flag(
                    keyword(name), kind, row["action"], row["note"], harmless
                )
    short_names = {short: keyword(name) for short, name in table["short_names"].items()}
    return Table(flags, short_names)
