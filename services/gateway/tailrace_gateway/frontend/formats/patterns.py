"""Regular expressions for the parts of a form.

Their repeats are all bounded, because a parser holds text back for as long as it may match.
"""

from collections.abc import Collection, Iterable

import regex

from tailrace_gateway.frontend.formats.calls import NAME, CallForm

SPACE = r"\s{0,32}"
END = r"(?![\s\S])"  # Unlike \Z, it tells a partial match that more text would matter.
NEVER = r"(?!)"
USUAL_NAME = r"[\w.:/-]{1,256}+"
MAX_UNUSUAL_NAMES = 32  # Each is spelt out in the patterns, and a long pattern is slow to compile.
KEY = r"(?P<name>[^<>\n]{1,256})"  # of a tagged argument
BODY_STARTS = {"envelope": rf'\{{{SPACE}"', "python": r"\("}


def loosely(text: str) -> str:
    """Match `text`, with any whitespace or none inside it, and without that at its ends."""
    words = [regex.escape(word, literal_spaces=True) for word in text.split()]
    return SPACE.join(words).replace(regex.escape(NAME), NAME)


def any_of(patterns: Iterable[str]) -> str:
    return "(?:" + ("|".join(dict.fromkeys(filter(None, patterns))) or NEVER) + ")"


def name_pattern(tool_names: Iterable[str]) -> str:
    unusual = [name for name in tool_names if not regex.fullmatch(USUAL_NAME, name)]
    longest_first = sorted(unusual[:MAX_UNUSUAL_NAMES], key=len, reverse=True)
    return f"(?P<name>{any_of([*map(regex.escape, longest_first), USUAL_NAME])})"


class CallPatterns:
    def __init__(self, form: CallForm, tool_names: Collection[str]) -> None:
        head = form.head_pattern or loosely(form.head)
        head = head.replace(NAME, name_pattern(tool_names))
        self.head = SPACE + head
        bracket = r"\[" if form.is_list else ""
        self.opening = SPACE.join(filter(None, [loosely(form.opening), bracket]))
        self.closing = any_of([loosely(form.closing)])
        tail_marks = [loosely(word) for word in form.tail.split()]
        # A model may leave out any of these, and they may stand between any two calls.
        fillers = [*tail_marks, loosely(form.separator), r"[,\]]" if form.is_list else ""]
        self.filler = SPACE + any_of(fillers)
        self.end_mark = form.tail_pattern or any_of([*tail_marks, loosely(form.closing)])

        # These are how the first call begins, and how any other does.
        body = BODY_STARTS.get(form.syntax, "")
        self.start = SPACE.join(filter(None, [self.opening, head, body]))
        self.later_start = SPACE.join(filter(None, [head, body]))

        # A string that reaches this was never closed, since no argument is likely to hold it.
        self.interruption = NEVER
        if form.syntax == "envelope":
            self.interruption = SPACE.join([self.head, body + 'name"', ":"])
        elif form.syntax != "python" and head:
            self.interruption = self.filler + self.head if form.tail else self.head
        # The arguments of a broken call end at this.
        boundaries = [SPACE + self.end_mark, self.interruption, SPACE + END]
        if form.syntax == "python":
            boundaries.append(rf"[,\n]{SPACE}{USUAL_NAME}\(")
        self.boundary = any_of(boundaries)
