"""Reads scores, ranks and labels from the vectors that an engine returns."""

from collections.abc import Sequence

import numpy as np

from tailrace_gateway.frontend.call import Call
from tailrace_gateway.frontend.output.delta import Delta


def scores_of(call: Call, choices: Sequence[Delta]) -> list[float]:
    """One for each pair: a cross-encoder's own, or the cosine similarity of two embeddings."""
    if not call.compared:
        return [choice.embedding[0] for choice in choices]
    vectors = np.array([list(choice.embedding) for choice in choices])
    vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    return [float(vectors[first] @ vectors[second]) for first, second in call.compared]


def ranked(scores: Sequence[float], top_n: int) -> list[int]:
    """The indexes of the best scores, from the best down. A `top_n` of 0 is all of them."""
    return sorted(range(len(scores)), key=lambda index: -scores[index])[: top_n or None]


def label_of(call: Call, choice: Delta) -> str:
    return call.labels[ranked(choice.embedding, 1)[0]]
