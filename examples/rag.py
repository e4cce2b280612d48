"""Retrieve, rerank and answer, all on one server.  Usage: python rag.py [URL]

tailrace serve chat=ibm-granite/granite-4.0-350m embedder=sentence-transformers/all-MiniLM-L6-v2 \
    reranker=cross-encoder/ms-marco-MiniLM-L6-v2
"""

import sys

import numpy as np
from openai import OpenAI

PASSAGES = [
    "A headrace is the channel that brings water from the weir to the wheel.",
    "A tailrace is the channel that carries water away from the wheel, back to the river.",
    "An overshot wheel is turned by the weight of water that falls on its top.",
    "Millstones come in pairs, and only the upper one turns.",
    "Rye grows well on poor soil, and makes a dark bread.",
]
QUESTION = "Which channel takes the water away from a mill?"

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000"
client = OpenAI(base_url=f"{url}/v1", api_key="none")

# The vectors are normalized, so a dot product is their cosine similarity.
embedded = client.embeddings.create(model="embedder", input=[QUESTION, *PASSAGES])
question_vector, *passage_vectors = np.array([each.embedding for each in embedded.data])
nearest = np.argsort(-(passage_vectors @ question_vector))[:4]

body = {
    "model": "reranker",
    "query": QUESTION,
    "documents": [PASSAGES[index] for index in nearest],
    "top_n": 2,
}
results = client.post("/rerank", body=body, cast_to=object)["results"]
context = "\n".join(result["document"]["text"] for result in results)
print(context, end="\n\n")

answer = client.responses.create(
    model="chat",
    instructions=f"Answer in one sentence, from these passages:\n{context}",
    input=QUESTION,
    temperature=0,
)
print(answer.output_text)
