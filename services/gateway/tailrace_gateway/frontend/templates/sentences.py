"""What sentence-transformers puts around a text before it embeds it."""

from typing import Any

from tailrace_gateway.frontend.templates.chat_templates import ChatTemplates
from tailrace_gateway.frontend.templates.content_forms import as_parts
from tailrace_shared.configs.sentences import SentenceConfig
from tailrace_shared.errors import RequestError, StartupError


class SentenceTemplate:
    """Puts the model's default prompt before a text. Some models want the two as a conversation."""

    def __init__(self, config: SentenceConfig, templates: ChatTemplates) -> None:
        self._config = config
        self._templates = templates
        self.is_chat = config.message_format is not None
        try:
            self.empty = self.apply("")
        except RequestError as error:
            raise StartupError(
                f"modality_config embeds each text as a message, but {error.message}"
            ) from error

    def apply(self, text: str) -> str:
        prompt = self._config.prompt
        if not self.is_chat:
            return prompt + text
        messages = [self._message("system", prompt)] if prompt else []
        messages.append(self._message("user", text))
        return self._templates.apply(messages, **self._config.template_arguments)

    def closing_tokens(self, backend: Any) -> list[int]:
        """The tokens that the template puts after any text: those that two texts both end with."""
        if not self.is_chat:
            return []
        first = backend.encode(self.apply("a"), add_special_tokens=False).ids
        second = backend.encode(self.apply("b c"), add_special_tokens=False).ids
        closing: list[int] = []
        for token_id, other_id in zip(reversed(first), reversed(second), strict=False):
            if token_id != other_id:
                break
            closing.insert(0, token_id)
        return closing

    def _message(self, role: str, text: str) -> dict[str, Any]:
        if self._config.message_format == "flat":
            return {"role": role, "content": text}
        if self._config.message_format == "structured":
            return {"role": role, "content": as_parts([text])}
        return {"role": role, "content": self._templates.forms()[role].content(text)}
