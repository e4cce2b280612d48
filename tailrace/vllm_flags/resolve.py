"""Turns vLLM's flags into Tailrace's settings, as the table says."""

import difflib
import logging
from collections.abc import Callable, Collection
from typing import Any

from tailrace.vllm_flags.rewrites import RULES, Keywords, as_object
from tailrace.vllm_flags.table import Flag, load_table

log = logging.getLogger(__name__)

# Where nothing is logged in the first place, as in `LLM`, these have nothing to turn on or off.
LOG_SWITCHES = "log_requests", "log_stats"


class FlagError(Exception):
    """Its message has a line for each flag that is refused."""


def resolve(given: Keywords, settings: Collection[str], spell: Callable[[str], str]) -> Keywords:
    """Return keywords that are all among `settings`. `spell` writes a name as the user would."""
    given = {name: value for name, value in given.items() if not is_unset(name, value, settings)}
    resolved: Keywords = {}
    refusals = []
    notes = []
    local_engines = given.pop("data_parallel_size_local", None)
    if local_engines and str(local_engines) != str(given.get("data_parallel_size", 1)):
        refusals.append(
            f"{spell('data_parallel_size_local')} must equal {spell('data_parallel_size')}: "
            "for other hosts, run `tailrace engine` on each."
        )
    for name, value in given.items():
        try:
            meaning = meaning_of(name, value, settings)
            for setting, each in (meaning or {}).items():
                if setting in settings:
                    resolved[setting] = joined(resolved.get(setting), each)
                elif setting not in LOG_SWITCHES:
                    raise ValueError(advice_for_unknown(name, settings, spell))
        except (ValueError, TypeError) as error:
            refusals.append(f"{spell(name)} is refused. {error}")
            continue
        if meaning is None:
            notes.append(f"{spell(name)} has no effect. {reason_for_no_effect(name)}")
    if refusals:
        raise FlagError("\n".join(refusals))
    for note in notes:
        log.warning("%s", note)
    return resolved


def is_unset(name: str, value: Any, settings: Collection[str]) -> bool:
    return value is None and (name in settings or name in load_table().flags)


def meaning_of(name: str, value: Any, settings: Collection[str]) -> Keywords | None:
    """The settings that a flag stands for, or None if it has no effect."""
    flag = load_table().flags.get(name)
    if name in RULES:
        return RULES[name](value)
    if name in settings or flag is None or flag.action == "honoured":
        return {name: value}
    if flag.action == "accepted":
        return None
    if is_harmless(flag, value):
        return {}
    raise ValueError(flag.note)


def is_harmless(flag: Flag, value: Any) -> bool:
    is_off = value is False or value in ("", [], {})
    return is_off or str(value).removesuffix(".0") in flag.harmless


def reason_for_no_effect(name: str) -> str:
    flag = load_table().flags[name]
    return flag.note if flag.action == "accepted" else "Tailrace chooses this by itself."


def joined(earlier: Any, later: Any) -> Any:
    """Several flags may each set keys of one JSON object. Otherwise the later flag wins."""
    if earlier is not None and (isinstance(earlier, dict) or isinstance(later, dict)):
        return as_object(earlier) | as_object(later)
    return later


def advice_for_unknown(name: str, settings: Collection[str], spell: Callable[[str], str]) -> str:
    flags = load_table().flags
    if name in flags:
        return "It is for `tailrace serve`, and does not apply here."
    similar = difflib.get_close_matches(name, {*settings, *flags}, n=1, cutoff=0.7)
    suggestion = f" Did you mean {spell(similar[0])}?" if similar else ""
    return f"There is no such option.{suggestion}"
