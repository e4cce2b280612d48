"""Prints docs/vllm-flags.md, for `make docs`."""

from collections import defaultdict

from tailrace.vllm_flags.table import Action, Flag, load_table
from tailrace_shared.settings import flag

INTRODUCTION = """\
# vLLM's flags

<!-- `make docs` makes this page from tailrace/vllm_flags/table.toml. -->

Each flag of `vllm serve`, up to vLLM 0.36, is honoured, accepted or refused. The same goes for the
keywords of `LLM`. [Coming from vLLM](from-vllm.md#command-lines) shows the ways to write a flag.
"""
SECTIONS: dict[Action, tuple[str, str]] = {
    "honoured": ("`tailrace serve --help` describes them.", "In Tailrace"),
    "accepted": ("Each has no effect, and start-up logs one line that says so.", "Why"),
    "refused": (
        "Each ends start-up, unless it is turned off or has one of the values in brackets.",
        "Why, and what to use",
    ),
}


def spelling(each: Flag) -> str:
    short_names = [short for short, name in load_table().short_names.items() if name == each.name]
    names = " or ".join([f"`{flag(each.name)}`", *(f"`-{short}`" for short in short_names)])
    return f"{names} ({', '.join(each.harmless)})" if each.harmless else names


def page() -> str:
    lines = [INTRODUCTION]
    for action, (summary, heading) in SECTIONS.items():
        by_note: defaultdict[str, list[Flag]] = defaultdict(list)
        for each in load_table().flags.values():
            if each.action == action:
                by_note[each.note].append(each)
        lines += [f"## {action.title()}\n", f"{summary}\n", f"| Flags | {heading} |", "|---|---|"]
        for note, flags in by_note.items():
            lines.append(f"| {', '.join(map(spelling, sorted(flags)))} | {note} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(page(), end="")
