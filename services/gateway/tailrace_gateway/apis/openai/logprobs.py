"""Scores in the three shapes that clients know."""

from collections.abc import Sequence
from itertools import accumulate, chain

from orjson import Fragment

from tailrace_gateway.apis.encoding import Json, json_array
from tailrace_gateway.frontend.tokenizer import Tokenizer
from tailrace_shared.v1.events_pb2 import Score


def ranked(token: int, score: Score) -> dict[int, tuple[float, int]]:
    """The token and the likeliest ones, each with its log-probability and rank."""
    top = zip(score.top_ids, score.top_logprobs, strict=True)
    others = {each: (logprob, rank) for rank, (each, logprob) in enumerate(top, 1)}
    return {token: (score.logprob, score.rank)} | others


def for_chat(tokenizer: Tokenizer, tokens: Sequence[int], scores: Sequence[Score]) -> Json:
    def entry(token: int, logprob: float) -> Json:
        raw = list(tokenizer.token_bytes(token))
        return {"token": tokenizer.token_text(token), "logprob": logprob, "bytes": raw}

    return {
        "content": json_array(
            entry(token, s.logprob) | {"top_logprobs": list(map(entry, s.top_ids, s.top_logprobs))}
            for token, s in zip(tokens, scores, strict=True)
        )
    }


def for_completion(
    tokenizer: Tokenizer, tokens: Sequence[int], scores: Sequence[Score | None], offset: int
) -> tuple[Json, int]:
    """Also returns the offset past the last token."""

    def top(token: int, score: Score) -> Json:
        # Where two tokens are spelt alike, the likelier is kept.
        found: Json = {}
        for each, value in (
            *zip(score.top_ids, score.top_logprobs, strict=True),
            (token, score.logprob),
        ):
            found.setdefault(tokenizer.token_text(each), value)
        return found

    def characters(token: int) -> int:
        return sum(byte & 0xC0 != 0x80 for byte in tokenizer.token_bytes(token))

    *offsets, end = accumulate(map(characters, tokens), initial=offset)
    return {
        "tokens": list(map(tokenizer.token_text, tokens)),
        "token_logprobs": [score and score.logprob for score in scores],
        "top_logprobs": json_array(
            s and top(token, s) for token, s in zip(tokens, scores, strict=True)
        ),
        "text_offset": offsets,
    }, end


def for_prompt(tokenizer: Tokenizer, prompt: Sequence[int], scores: Sequence[Score]) -> Fragment:
    def entry(token: int, score: Score) -> Json:
        return {
            str(each): {
                "logprob": logprob,
                "rank": rank,
                "decoded_token": tokenizer.token_text(each),
            }
            for each, (logprob, rank) in ranked(token, score).items()
        }

    return json_array(chain([None], map(entry, prompt[1:], scores)))
