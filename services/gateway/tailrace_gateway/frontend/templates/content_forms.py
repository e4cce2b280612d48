"""Finds out whether a chat template reads a message's content as a string or as a list of parts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

Conversation = list[dict[str, Any]]
Render = Callable[[Conversation], str]

FIRST = "firstprobetext"
SECOND = "secondprobetext"
HIDDEN = "hiddenprobetext"  # shows only where a template prints a list as it is
CALL_ID = "call12345"  # Mistral's templates want nine characters
CALL = {"id": CALL_ID, "type": "function", "function": {"name": "probe", "arguments": {}}}
# Templates refuse a role that is out of its place, so each is tried in conversations that suit it.
CONVERSATIONS = {
    "user": ["user", "system user"],
    "system": ["system user"],
    "developer": ["developer user"],
    "assistant": ["user assistant", "system user assistant"],
    "tool": ["user assistant tool", "system user assistant tool"],
}


@dataclass(frozen=True)
class Form:
    """What a template shows whole, for one role."""

    string: bool = True
    one_part: bool = False
    many_parts: bool = False

    def content(self, text: str, parts: Sequence[str] | None = None) -> str | list[dict[str, str]]:
        """The caller's own form if the template reads it. `text` is the parts, joined."""
        if parts and self.many_parts:
            return as_parts(parts)
        return text if self.string else as_parts([text])


class ContentForms:
    """Tries the template out, since its source can read content in too many ways to recognise."""

    def __init__(self, render: Render) -> None:
        self._render = render
        self._forms: dict[str, Form] = {}
        for role, conversations in CONVERSATIONS.items():
            for roles in conversations:
                if form := self._probe(role, roles.split()):
                    self._forms[role] = form
                    break

    def __getitem__(self, role: str) -> Form:
        """A role that could not be tried gets a string, unless the user's needs parts."""
        user = self._forms.get("user", Form())
        return self._forms.get(role, Form() if user.string else user)

    def _probe(self, role: str, roles: list[str]) -> Form | None:
        # The other messages need a form too, which may not be known yet.
        for unknown in Form(), Form(string=False, one_part=True):
            others: Conversation = [
                {"role": each, "content": self._forms.get(each, unknown).content("text")}
                for each in roles
            ]
            if role == "tool":
                others[-2]["tool_calls"] = [CALL]
                others[-1]["tool_call_id"] = CALL_ID
            at = roles.index(role)
            form = Form(
                string=self._shows(others, at, None),
                one_part=self._shows(others, at, [FIRST]),
                many_parts=self._shows(others, at, [FIRST, SECOND]),
            )
            if form.string or form.one_part:
                return form
        return None

    def _shows(self, others: Conversation, at: int, parts: list[str] | None) -> bool:
        content = [part | {"probe": HIDDEN} for part in as_parts(parts)] if parts else FIRST
        conversation = list(others)
        conversation[at] = others[at] | {"content": content}
        try:
            text = self._render(conversation).lower()
        except Exception:  # a template is a program, and may raise anything
            return False
        return HIDDEN not in text and all(each in text for each in parts or [FIRST])


def as_parts(texts: Sequence[str]) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]
