"""`python -m tests.load.rerank` times /rerank beside sentence-transformers, in turns.

Tailrace's times include HTTP and JSON. The library runs in this process, and has neither.
"""

import random
import statistics
import time
from functools import partial
from pathlib import Path

import httpx
import numpy as np
from sentence_transformers import CrossEncoder

from tests.support.processes import Service

MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "What happens to a request when its engine dies?"
ROUNDS = 7
PAUSE_SECONDS = 0.3  # for the other side's threads to stop spinning
# By name: how many passages a query has, and the least and the most words in one.
WORKLOADS = {
    "10 passages": (10, 30, 120),
    "100 passages": (100, 30, 120),
    "32 long passages": (32, 250, 300),
}


def passages(count, least, most, seed):
    words = (Path(__file__).parents[2] / "docs" / "kafka.md").read_text().split()
    choose = random.Random(seed)
    starts = [choose.randrange(len(words) - most) for _ in range(count)]
    return [" ".join(words[start:][: choose.randint(least, most)]) for start in starts]


def scores_by_tailrace(http, documents):
    results = http.post("/rerank", json={"query": QUERY, "documents": documents}).json()["results"]
    return [each["relevance_score"] for each in sorted(results, key=lambda each: each["index"])]


def timed(score, documents):
    time.sleep(PAUSE_SECONDS)
    began = time.perf_counter()
    scores = score(documents)
    return time.perf_counter() - began, np.array(scores)


def compare(name, ours, theirs):
    rounds = []
    difference = 0.0
    for seed in range(1 + ROUNDS):
        documents = passages(*WORKLOADS[name], seed)
        our_seconds, our_scores = timed(ours, documents)
        their_seconds, their_scores = timed(theirs, documents)
        difference = max(difference, np.abs(our_scores - their_scores).max())
        rounds.append((our_seconds, their_seconds, their_seconds / our_seconds))
    our_seconds, their_seconds, speed_up = map(statistics.median, zip(*rounds[1:], strict=True))
    print(
        f"{name}: Tailrace {our_seconds * 1000:.0f} ms, sentence-transformers "
        f"{their_seconds * 1000:.0f} ms, speed-up {speed_up:.2f}; scores differ by {difference:.1e}"
    )


def main():
    model = CrossEncoder(MODEL, device="cpu")

    def scores_by_the_library(documents):
        return model.predict([(QUERY, document) for document in documents])

    with (
        Service("serve", MODEL, "--port=0", "--backend=cpu") as server,
        httpx.Client(base_url=server.url, timeout=120) as http,
    ):
        for name in WORKLOADS:
            compare(name, partial(scores_by_tailrace, http), scores_by_the_library)


if __name__ == "__main__":
    main()
