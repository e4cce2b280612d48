"""Parses the bodies of /rerank, /score and /classify."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

from pydantic import AliasChoices, BeforeValidator, Field, StrictStr

from tailrace_gateway.apis.openai.requests import PoolingBody, Prompts
from tailrace_gateway.frontend.input.body import Unsupported, one_of
from tailrace_gateway.frontend.input.options import Count
from tailrace_gateway.frontend.request import FrontendRequest, Pair, WriterSpec
from tailrace_shared.errors import RequestError

API_NAME = "scoring"


def as_text_list(texts: Any) -> Any:
    """A lone text needs no list, and a document may be an object with its `text`."""
    texts = texts if isinstance(texts, list) else [texts]
    return [each.get("text") if isinstance(each, dict) else each for each in texts]


Texts = Annotated[
    list[StrictStr],
    Field(min_length=1),
    one_of("a text, or a list of one or more texts"),
    BeforeValidator(as_text_list, json_schema_input_type=str | list[str]),
]


def pairs_of(queries: Sequence[str], documents: Sequence[str]) -> list[Pair]:
    if len(queries) == 1:
        return [Pair(queries[0], document) for document in documents]
    if len(queries) != len(documents):
        raise RequestError(
            f"give one query, or one for each of {len(documents)} documents, not {len(queries)}",
            "queries",
        )
    return list(map(Pair, queries, documents))


class ScoringBody(PoolingBody):
    unsupported: ClassVar[Unsupported] = {
        "chat_template": (),
        "dimensions": (),
        "instruction": ("",),
        "max_chunks_per_doc": (1,),
        "max_tokens_per_doc": (0,),
        "max_tokens_per_query": (0,),
        "messages": (),
        "rank_fields": (["text"],),
    }


class ScoreBody(ScoringBody):
    """vLLM has had three names for each field."""

    queries: Texts = Field(validation_alias=AliasChoices("queries", "text_1", "data_1"))
    documents: Texts = Field(
        validation_alias=AliasChoices("documents", "text_2", "data_2", "items")
    )

    def to_request(self) -> FrontendRequest:
        return FrontendRequest(
            pairs=pairs_of(self.queries, self.documents),
            options=self,
            pooling=self,
            writer=WriterSpec(API_NAME, {"route": "score"}),
            task="score",
        )


class RerankBody(ScoringBody):
    query: StrictStr
    documents: Texts
    top_n: Count = 0
    return_documents: bool = True
    truncation: bool = True  # As at Jina and Cohere, a pair that is too long is cut by default.

    def to_request(self) -> FrontendRequest:
        if self.truncation and self.truncate_prompt_tokens is None:
            self.truncate_prompt_tokens = -1
        documents = self.documents if self.return_documents else None
        options = {"route": "rerank", "top_n": self.top_n, "documents": documents}
        return FrontendRequest(
            pairs=pairs_of([self.query], self.documents),
            options=self,
            pooling=self,
            writer=WriterSpec(API_NAME, options),
            task="score",
        )


class ClassifyBody(ScoringBody):
    input: Prompts

    def to_request(self) -> FrontendRequest:
        return FrontendRequest(
            inputs=self.input,
            options=self,
            pooling=self,
            writer=WriterSpec(API_NAME, {"route": "classify"}),
            task="classify",
        )
