"""Finds out whether a chat template reads a message's content as a string or as a list of parts."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

Conversation = list[dict[str, Any]]

FIRST_TEXT = "firstprobetext"
SECOND_TEXT = "secondprobetext"
HIDDEN_TEXT = "hiddenprobetext"  # It shows only if a template prints a list of parts as it is.
IMAGE_PART = {"type": "image"}
CALL_ID = "call12345"  # Mistral's templates want nine characters.
CALL = {"id": CALL_ID, "type": "function", "function": {"name": "probe", "arguments": {}}}
# Templates refuse a role that is out of place, so each is tried in conversations that suit it.
CONVERSATIONS_BY_ROLE = {
    "user": ["user", "system user"],
    "system": ["system user"],
    "developer": ["developer user"],
    "assistant": ["user assistant", "system user assistant"],
    "tool": ["user assistant tool", "system user assistant tool"],
}


@dataclass(frozen=True)
class ContentForm:
    """The forms of content that a template renders in full, for one role."""

    reads_string: bool = True
    reads_one_part: bool = False
    reads_many_parts: bool = False

    def content(self, text: str, parts: Sequence[str] | None = None) -> str | list[dict[str, str]]:
        """Keep the caller's own form if the template reads it. `text` is the parts, joined."""
        if parts and self.reads_many_parts:
            return as_parts(parts)
        return text if self.reads_string else as_parts([text])


STRING_FORM = ContentForm()
ONE_PART_FORM = ContentForm(reads_string=False, reads_one_part=True)
CHOSEN_FORMS = {"string": STRING_FORM, "openai": replace(ONE_PART_FORM, reads_many_parts=True)}


class ContentForms:
    """Renders test conversations, since a template's source can read content in too many ways."""

    def __init__(self, render: Callable[[Conversation], str], chosen: str = "auto") -> None:
        """`chosen` is --chat-template-content-format, which takes the place of the tests."""
        self._render = render
        self._forms: dict[str, ContentForm] = {}
        self.shows_images = lru_cache(16)(self._probe_images)
        for role, conversations in CONVERSATIONS_BY_ROLE.items():
            for roles in conversations:
                form = CHOSEN_FORMS.get(chosen) or self._probe(role, roles.split())
                if form:
                    self._forms[role] = form
                    break

    def __getitem__(self, role: str) -> ContentForm:
        """A role that could not be tried gets a string, unless the user's content needs parts."""
        if role in self._forms:
            return self._forms[role]
        user_form = self._forms.get("user", STRING_FORM)
        return STRING_FORM if user_form.reads_string else user_form

    def _probe(self, role: str, roles: list[str]) -> ContentForm | None:
        """Find the form of `role` in a conversation of `roles`, if the template renders that."""
        # The other messages need a form too. Where theirs is not known yet, try both.
        for guess in STRING_FORM, ONE_PART_FORM:
            conversation = self._conversation(roles, guess)
            index = roles.index(role)
            form = ContentForm(
                reads_string=self._renders(conversation, index, parts=None),
                reads_one_part=self._renders(conversation, index, parts=[FIRST_TEXT]),
                reads_many_parts=self._renders(
                    conversation, index, parts=[FIRST_TEXT, SECOND_TEXT]
                ),
            )
            if form.reads_string or form.reads_one_part:
                return form
        return None

    def _probe_images(self, role: str, placeholder: str) -> bool:
        """Whether the template writes the placeholder for an image in a message of this role."""
        if not self[role].reads_many_parts:
            return False
        for roles in CONVERSATIONS_BY_ROLE.get(role, ()):
            conversation = self._conversation(roles.split(), STRING_FORM)
            conversation[roles.split().index(role)]["content"] = [IMAGE_PART, *as_parts(["text"])]
            with contextlib.suppress(Exception):  # A template is a program, and may raise anything.
                return self._render(conversation).count(placeholder) == 1
        return False

    def _conversation(self, roles: list[str], guess: ContentForm) -> Conversation:
        conversation: Conversation = [
            {"role": each, "content": self._forms.get(each, guess).content("text")}
            for each in roles
        ]
        if roles[-1] == "tool":
            conversation[-2]["tool_calls"] = [CALL]
            conversation[-1]["tool_call_id"] = CALL_ID
        return conversation

    def _renders(self, conversation: Conversation, index: int, parts: list[str] | None) -> bool:
        """Whether the message at `index` renders properly as these parts, or else as a string."""
        content: Any = FIRST_TEXT
        if parts:
            content = [part | {"probe": HIDDEN_TEXT} for part in as_parts(parts)]
        changed = list(conversation)
        changed[index] = conversation[index] | {"content": content}
        try:
            prompt = self._render(changed).lower()
        except Exception:  # A template is a program, and may raise anything.
            return False
        expected = parts or [FIRST_TEXT]
        return HIDDEN_TEXT not in prompt and all(text in prompt for text in expected)


def as_parts(texts: Sequence[str]) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]
