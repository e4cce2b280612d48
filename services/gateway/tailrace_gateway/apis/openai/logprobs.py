"""Writes scores in the three shapes that clients know: chat's, completions' and vLLM's own."""

from collections.abc import Callable, Sequence
from itertools import chain

from orjson import Fragment

from tailrace_gateway.apis.encoding import Json, json_array
from tailrace_gateway.frontend.tokenizer import Tokenizer
from tailrace_shared.v1.events_pb2 import Score

TokenNamer = Callable[[int], str]


def name_by_id(token_id: int) -> str:
    return f"token_id:{token_id}"


def chat_logprobs(
    tokenizer: Tokenizer, name: TokenNamer, token_ids: Sequence[int], scores: Sequence[Score]
) -> Json:
    def describe(token_id: int, logprob: float) -> Json:
        return {
            "token": name(token_id),
            "logprob": logprob,
            "bytes": list(tokenizer.token_bytes(token_id)),
        }

    def entry(token_id: int, score: Score) -> Json:
        chosen = describe(token_id, score.logprob)
        chosen["top_logprobs"] = list(map(describe, score.top_ids, score.top_logprobs))
        return chosen

    pairs = zip(token_ids, scores, strict=True)
    return {"content": json_array(entry(token_id, score) for token_id, score in pairs)}


def completion_logprobs(
    tokenizer: Tokenizer,
    name: TokenNamer,
    token_ids: Sequence[int],
    scores: Sequence[Score | None],
    offset: int,
) -> tuple[Json, int]:
    """`offset` is where in the text the first token begins. Also return where the last one ends."""

    def top_logprobs(token_id: int, score: Score | None) -> Json | None:
        if score is None:
            return None
        # Where two tokens are spelt alike, the likelier one is kept.
        top: Json = {}
        for top_id, logprob in zip(score.top_ids, score.top_logprobs, strict=True):
            top.setdefault(name(top_id), logprob)
        top.setdefault(name(token_id), score.logprob)
        return top

    offsets = []
    for token_id in token_ids:
        offsets.append(offset)
        offset += count_characters(tokenizer.token_bytes(token_id))
    pairs = zip(token_ids, scores, strict=True)
    logprobs = {
        "tokens": [name(token_id) for token_id in token_ids],
        "token_logprobs": [None if score is None else score.logprob for score in scores],
        "top_logprobs": json_array(top_logprobs(token_id, score) for token_id, score in pairs),
        "text_offset": offsets,
    }
    return logprobs, offset


def prompt_logprobs(
    tokenizer: Tokenizer, prompt: Sequence[int], scores: Sequence[Score]
) -> Fragment:
    """One entry for each token of the prompt. The first has no score, so its entry is null."""

    def entry(token_id: int, score: Score) -> Json:
        return {
            str(each): {
                "logprob": logprob,
                "rank": rank,
                "decoded_token": tokenizer.token_text(each),
            }
            for each, (logprob, rank) in logprobs_with_ranks(token_id, score).items()
        }

    return json_array(chain([None], map(entry, prompt[1:], scores)))


def logprobs_with_ranks(token_id: int, score: Score) -> dict[int, tuple[float, int]]:
    """The log-probability and rank of the token and of the likeliest ones, by token id."""
    ranked = {token_id: (score.logprob, score.rank)}
    top = zip(score.top_ids, score.top_logprobs, strict=True)
    for rank, (top_id, logprob) in enumerate(top, start=1):
        ranked[top_id] = (logprob, rank)
    return ranked


def count_characters(utf8: bytes) -> int:
    """Count the characters that begin in these bytes, so leave out UTF-8's continuation bytes."""
    return sum(byte & 0xC0 != 0x80 for byte in utf8)
