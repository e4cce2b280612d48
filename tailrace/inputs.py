"""The forms of a prompt, under vLLM's names. Each is a plain dict."""

from typing import Any, NotRequired, TypedDict


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]
    # {"image": ...} holds one image or a list: Pillow's images, arrays, files' bytes or URLs.
    multi_modal_data: NotRequired[dict[str, Any] | None]
    mm_processor_kwargs: NotRequired[dict[str, Any] | None]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]  # the text of the ids; the model does not see it
    cache_salt: NotRequired[str]
    multi_modal_data: NotRequired[dict[str, Any] | None]
    mm_processor_kwargs: NotRequired[dict[str, Any] | None]


PromptType = str | TextPrompt | TokensPrompt
