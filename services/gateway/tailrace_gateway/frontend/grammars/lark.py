"""The pieces from which our Lark grammars are put together."""

import json
import re
from collections.abc import Mapping
from typing import Any

# JSON's whitespace is fixed, since a model that is free to write it may never stop.
SPACED = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
COMPACT = {"whitespace_flexible": False}


class Rules:
    """Collects a grammar's rules. Each method returns an expression to use in another rule."""

    def __init__(self, added_tokens: Mapping[str, int]) -> None:
        """`added_tokens` has the id of each token that is spelt whole, by its text."""
        self._added_tokens = added_tokens
        self._names: dict[str, str] = {}  # by definition

    def __len__(self) -> int:
        return len(self._names)

    def add(self, body: str, attributes: str = "") -> str:
        return self._names.setdefault(f"{attributes}: {body}", f"rule{len(self._names)}")

    def json(self, schema: Any) -> str:
        return self.add(f"%json {encode_schema(schema, SPACED)}")

    def literal(self, text: str) -> str:
        """Text cannot match a special token, so each added token in it is named by its id."""
        pieces = [
            f"<[{self._added_tokens[piece]}]>" if piece in self._added_tokens else quote(piece)
            for piece in self.split(text)
        ]
        return " ".join(pieces)

    def split(self, text: str) -> list[str]:
        found = sorted((each for each in self._added_tokens if each in text), key=len, reverse=True)
        pieces = re.split(f"({'|'.join(map(re.escape, found))})", text) if found else [text]
        return [piece for piece in pieces if piece]

    def token_of(self, text: str) -> int | None:
        """Return the added token with which `text` begins, if it begins with one."""
        return self._added_tokens.get(next(iter(self.split(text)), ""))

    def text_until(self, end: str, repeat: str = "*") -> str:
        """Any text, and then `end`."""
        first, *others = self.split(end)
        if first in self._added_tokens or not first.strip():
            return f"{self.add(f'/(?s:.{repeat})/')} {self.literal(end)}"
        text = self.add(f"/(?s:.{repeat})/", f"[suffix={quote(first)}]")
        return f"{text} {self.literal(''.join(others))}"

    def grammar(self, start: str) -> str:
        rules = [name + definition for definition, name in self._names.items()]
        return "\n".join([f"start: {start}", *rules])


def encode_schema(schema: Any, whitespace: dict[str, Any]) -> str:
    if not isinstance(schema, dict):
        raise ValueError("a schema must be a JSON object")
    return json.dumps(schema | {"x-guidance": whitespace}, allow_nan=False)


def quote(text: str) -> str:
    """A string literal that is valid in both JSON and Lark. Lark refuses an unescaped DEL."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
