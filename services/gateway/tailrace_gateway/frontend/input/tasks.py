"""Which model can do which task, and what a request for a vector carries on the bus."""

from collections.abc import Sequence

from tailrace_gateway.frontend.input.options import PoolingOptions
from tailrace_gateway.frontend.request import FrontendRequest, Pair
from tailrace_shared.errors import RequestError
from tailrace_shared.v1.events_pb2 import ModelCard, PoolingParams


def check_task(request: FrontendRequest, name: str, card: ModelCard) -> None:
    if not card.embeds:
        tasks = ["generate"]
        problem = "generates text, and makes no embeddings or scores"
    elif not card.labels:
        tasks = ["embed", "score"]
        problem = "is an embedding model: use /v1/embeddings"
    elif len(card.labels) == 1:
        tasks = ["classify", "score"]
        problem = "is a cross-encoder: use /rerank, /score or /classify"
    else:
        tasks = ["classify"]
        problem = f"is a classifier with {len(card.labels)} labels: use /classify"
    if request.task not in tasks:
        raise RequestError(f"{name} {problem}", "model")
    if request.chat and request.options.echo:
        raise RequestError("echo is supported only for completions", "echo")


def texts_to_compare(pairs: Sequence[Pair]) -> tuple[list[str], list[tuple[int, int]]]:
    """Return each distinct text, and the indexes of each pair's two."""
    indexes: dict[str, int] = {}
    compared = [
        (indexes.setdefault(query, len(indexes)), indexes.setdefault(document, len(indexes)))
        for query, document in pairs
    ]
    return list(indexes), compared


def pooling_params(options: PoolingOptions, token_type_ids: Sequence[int]) -> PoolingParams | None:
    """Return None if it asks for nothing, so that an engine of any release can serve it."""
    params = PoolingParams(
        token_type_ids=token_type_ids,
        dimensions=options.dimensions,
        skips_activation=not options.use_activation,
    )
    return params if params.ByteSize() else None
