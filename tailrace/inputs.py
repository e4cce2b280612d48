"""The forms of a prompt, under vLLM's names. Each is a plain dict."""

from typing import NotRequired, TypedDict


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]  # the text of the ids; the model does not see it
    cache_salt: NotRequired[str]


PromptType = str | TextPrompt | TokensPrompt
