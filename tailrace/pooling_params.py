"""The options of `LLM.embed`, `LLM.classify` and `LLM.score`."""

from dataclasses import dataclass, replace
from typing import Self


@dataclass(kw_only=True)
class PoolingParams:
    """Each field means what the HTTP option of that name does."""

    dimensions: int | None = None
    use_activation: bool | None = None
    truncate_prompt_tokens: int | None = None

    def clone(self) -> Self:
        return replace(self)
