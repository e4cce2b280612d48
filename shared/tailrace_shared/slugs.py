"""Turns a model's name into one that is legal in a Kafka topic."""

import re

MAX_SLUG_CHARACTERS = 40
DIGEST_CHARACTERS = 12


def slug_with_digest(name: str, *, hex_digest: str) -> str:
    """A readable form of `name`, followed by the start of a hash that makes it unique.

    Topics are named with the result, so a change here would strand the records in them.
    """
    slug = re.sub(r"[^a-z0-9]+", "-", name.lower())[:MAX_SLUG_CHARACTERS].strip("-")
    return f"{slug or 'model'}-{hex_digest[:DIGEST_CHARACTERS]}"
