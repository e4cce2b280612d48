"""One server with a chat model, an embedder and a reranker, and the clients that use them.

The agent SDKs have only their base URL changed, and the server has no parser flag.
"""

import asyncio
import base64

import agents
import anthropic
import grpc
import jsonschema
import numpy as np
import openai
import pydantic_ai
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families
from sentence_transformers import CrossEncoder

from tailrace import LLM
from tailrace_shared.v1 import inference_pb2 as pb
from tailrace_shared.v1.inference_pb2_grpc import InferenceStub
from tests.support.api import Api
from tests.support.processes import Service

MODELS = {
    "chat": "ibm-granite/granite-4.0-350m",
    "embedder": "sentence-transformers/all-MiniLM-L6-v2",
    "reranker": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
QUERY = "How does a mill grind grain?"
DOCUMENTS = ["Berlin is a city.", "Millstones grind grain to flour. " * 200, "", "Mills grind é."]
QUESTION = "What is the weather in Boston right now?"
WEATHER = "Sunny, 31 degrees."


@pytest.fixture(scope="module")
def server():
    flags = "--port=0", "--grpc-port=0", "--kv-cache-memory-bytes=256MiB", "--max-model-len=2048"
    with Service("serve", *map("=".join, MODELS.items()), *flags) as server:
        yield server
        assert "Traceback" not in server.output


@pytest.fixture(autouse=True)
def _base_urls(server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "none")
    agents.set_tracing_disabled(True)  # or it would send its traces to OpenAI


@pytest.fixture
def get_weather():
    cities = []

    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        cities.append(city)
        return WEATHER

    yield get_weather
    assert cities == ["Boston"]


@pytest.mark.parametrize("streams", [False, True])
async def test_the_openai_agents_sdk_finishes_a_tool_loop(get_weather, streams):
    agent = agents.Agent(
        name="forecaster",
        model=agents.OpenAIResponsesModel("chat", openai.AsyncOpenAI()),
        tools=[agents.function_tool(get_weather)],
        model_settings=agents.ModelSettings(temperature=0),
    )
    if streams:
        result = agents.Runner.run_streamed(agent, QUESTION)
        assert [event async for event in result.stream_events()]
    else:
        result = await agents.Runner.run(agent, QUESTION)
    assert "31" in result.final_output


@pytest.mark.parametrize("streams", [False, True])
async def test_pydantic_ai_finishes_a_tool_loop(get_weather, streams):
    agent = pydantic_ai.Agent("openai:chat", tools=[get_weather], model_settings={"temperature": 0})
    if streams:
        async with agent.run_stream(QUESTION) as result:
            output = await result.get_output()
    else:
        output = (await agent.run(QUESTION)).output
    assert "31" in output


@pytest.mark.parametrize("streams", [False, True])
async def test_the_anthropic_sdk_finishes_a_tool_loop_and_hits_the_cache(get_weather, streams):
    def run():
        return (
            anthropic.Anthropic()
            .beta.messages.tool_runner(
                model="chat",
                max_tokens=100,
                messages=[{"role": "user", "content": QUESTION}],
                tools=[anthropic.beta_tool(get_weather)],
                stream=streams,
                extra_body={"temperature": 0},
            )
            .until_done()
        )

    reply = await asyncio.to_thread(run)
    assert "31" in reply.content[0].text
    assert reply.usage.cache_read_input_tokens > reply.usage.input_tokens


def test_one_greedy_conversation_gives_the_same_text_through_each_api():
    system = "You are a miller."
    turns = [
        {"role": "user", "content": "Name a grain."},
        {"role": "assistant", "content": "Rye."},
        {"role": "user", "content": "What is made of it?"},
    ]
    common = {"model": "chat", "extra_body": {"temperature": 0}}
    client = openai.OpenAI()
    messages = [{"role": "system", "content": system}, *turns]
    chat = client.chat.completions.create(messages=messages, max_tokens=24, **common)
    response = client.responses.create(
        instructions=system, input=turns, max_output_tokens=24, **common
    )
    message = anthropic.Anthropic().messages.create(
        system=system, messages=turns, max_tokens=24, **common
    )
    assert chat.choices[0].message.content == response.output_text == message.content[0].text
    assert "rye" in response.output_text.lower()


@pytest.fixture(scope="module")
def post(server):
    http = Api(server.url).http
    return lambda path, **body: http.post(path, json=body).json()


@pytest.fixture(scope="module")
def scores():
    model = CrossEncoder(MODELS["reranker"], device="cpu")
    return model.predict([(QUERY, document) for document in DOCUMENTS])


def assert_ranked(pairs, scores):
    """`pairs` are the indexes and the scores of the best three."""
    indexes, got = zip(*pairs, strict=True)
    assert list(indexes) == list(np.argsort(-scores)[:3])
    np.testing.assert_allclose(got, scores[list(indexes)], atol=1e-3)


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_rerank_gives_the_scores_of_sentence_transformers(post, scores, path):
    documents = [{"text": DOCUMENTS[0]}, *DOCUMENTS[1:]]
    results = post(path, model="reranker", query=QUERY, documents=documents, top_n=3)["results"]
    assert_ranked([(each["index"], each["relevance_score"]) for each in results], scores)
    assert all(each["document"]["text"] == DOCUMENTS[each["index"]] for each in results)


def test_score_classify_and_grpc_agree_with_it(server, post, scores):
    cut = {"model": "reranker", "truncate_prompt_tokens": -1}
    data = post("/score", text_1=QUERY, text_2=DOCUMENTS, **cut)["data"]
    np.testing.assert_allclose([each["score"] for each in data], scores, atol=1e-3)
    [classified] = post("/classify", input=QUERY, **cut)["data"]
    assert (classified["label"], classified["num_classes"]) == ("LABEL_0", 1)

    with grpc.insecure_channel(server.says(r"gRPC +(\S+)")[1]) as channel:
        stub = InferenceStub(channel)
        scored = stub.Score(pb.ScoreRequest(queries=[QUERY], documents=DOCUMENTS, **cut))
        ranked = stub.Rerank(
            pb.RerankRequest(model="reranker", query=QUERY, documents=DOCUMENTS, top_n=3)
        )
        [labelled] = stub.Classify(pb.ClassifyRequest(texts=[QUERY], **cut)).classifications
    np.testing.assert_allclose(list(scored.scores), scores, atol=1e-3)
    assert_ranked([(each.index, each.relevance_score) for each in ranked.results], scores)
    assert list(labelled.probs) == pytest.approx(classified["probs"])


def test_llm_reranks_scores_and_classifies(scores):
    with LLM(MODELS["reranker"]) as llm:
        results = llm.rerank(QUERY, DOCUMENTS, top_n=3, use_tqdm=False)
        assert_ranked([(each.index, each.relevance_score) for each in results], scores)
        [scored] = llm.score(QUERY, DOCUMENTS[0], use_tqdm=False)
        assert scored.outputs.score == pytest.approx(scores[0], abs=1e-3)
        assert llm.classify(QUERY, use_tqdm=False)[0].outputs.num_classes == 1
        with pytest.raises(ValueError, match="one for each of 4 documents"):
            llm.score([QUERY] * 2, DOCUMENTS)


def test_an_embedder_scores_by_cosine_similarity(post):
    texts = [QUERY, DOCUMENTS[0], DOCUMENTS[3]]
    vectors = [
        each["embedding"] for each in post("/v1/embeddings", model="embedder", input=texts)["data"]
    ]
    data = post("/score", model="embedder", queries=QUERY, documents=texts)["data"]
    np.testing.assert_allclose(
        [each["score"] for each in data], np.dot(vectors, vectors[0]), atol=1e-5
    )


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_base64_holds_the_type_and_the_byte_order_that_are_asked_for(post, dtype):
    def embedding(**options):
        response = post("/v1/embeddings", model="embedder", input=QUERY, dimensions=8, **options)
        return response["data"][0]["embedding"]

    want = torch.tensor(embedding()).to(getattr(torch, dtype))
    assert want.float().norm() == pytest.approx(1, abs=0.01)
    packed = embedding(encoding_format="base64", embed_dtype=dtype, endianness="big")
    reversed_bytes = bytearray(base64.b64decode(packed)[::-1])
    assert torch.equal(torch.frombuffer(reversed_bytes, dtype=want.dtype).flip(0), want)


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (
            "/rerank",
            {"model": "chat", "query": "a", "documents": ["b"]},
            "makes no embeddings or scores",
        ),
        ("/classify", {"model": "embedder", "input": "a"}, "is an embedding model"),
        ("/v1/embeddings", {"input": "a"}, "is a cross-encoder"),
        ("/rerank", {"query": "a", "documents": []}, "documents: must be a text"),
        ("/rerank", {"query": "a", "documents": [{"image": "b"}]}, "documents: must be a text"),
        ("/rerank", {"query": "a", "documents": DOCUMENTS, "truncation": False}, "512 tokens"),
        ("/rerank", {"query": "a", "documents": "b", "max_tokens_per_doc": 9}, "not supported"),
        ("/score", {"queries": ["a", "b"], "documents": ["c"]}, "give one query"),
    ],
)
def test_bad_input_is_refused_with_its_cause(post, path, body, cause):
    assert cause in post(path, **{"model": "reranker"} | body)["error"]["message"]


def test_the_rag_example_runs_and_each_model_has_its_own_metrics(server):
    with Service(server.url, launcher=["examples/rag.py"]) as example:
        assert example.process.wait(60) == 0, example.output
        assert "tailrace" in example.output.splitlines()[-1].lower()
    http = Api(server.url).http
    listed = {each["id"]: each["max_model_len"] for each in http.get("/v1/models").json()["data"]}
    assert listed == {"chat": 2048, "embedder": 256, "reranker": 512}
    families = text_string_to_metric_families(http.get("/metrics").text)
    [counts] = (each.samples for each in families if each.name == "vllm:prompt_tokens")
    assert {each.labels["model_name"] for each in counts if each.value} == set(MODELS)


HELLO = {"model": "chat", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}
PAIRS = {"model": "reranker", "query": QUERY, "documents": ["a", "b"]}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", HELLO | {"logprobs": True, "prompt_logprobs": 0}),
        ("/v1/chat/completions", HELLO | {"top_p": 7}),
        ("/v1/completions", {"model": "chat", "prompt": "a", "return_token_ids": True}),
        ("/v1/responses", {"model": "chat", "input": "a", "max_output_tokens": 2}),
        ("/v1/messages", HELLO),
        ("/v1/messages", {}),
        ("/v1/messages/count_tokens", HELLO),
        ("/v1/embeddings", {"model": "embedder", "input": "a"}),
        ("/rerank", PAIRS),
        ("/score", {"model": "reranker", "text_1": "a", "text_2": "b"}),
        ("/classify", {"model": "reranker", "input": "a"}),
        ("/tokenize", HELLO),
        ("/detokenize", {"model": "chat", "tokens": [5]}),
        ("/v1/models", None),
        ("/health", None),
        ("/version", None),
    ],
)
def test_the_openapi_spec_describes_each_response(server, path, body):
    http = Api(server.url).http
    spec = http.get("/openapi.json").json()
    method = "get" if body is None else "post"
    response = http.request(method, path, json=body)
    responses = spec["paths"][path][method]["responses"]
    schema = responses["200" if response.is_success else "default"]["content"]["application/json"]
    assert response.is_success == (body not in ({}, HELLO | {"top_p": 7}))
    assert "$ref" in schema["schema"]
    jsonschema.validate(response.json(), schema["schema"] | {"components": spec["components"]})


def test_an_input_that_is_too_long_is_named_by_its_index(server):
    http = Api(server.url).http
    embedding = {"model": "embedder", "input": DOCUMENTS[:2]}
    assert "input[1] has" in http.post("/v1/embeddings", json=embedding).text
    scoring = {"model": "reranker", "text_1": QUERY, "text_2": DOCUMENTS}
    message = http.post("/score", json=scoring).json()["error"]["message"]
    assert "documents[1] has" in message
    assert "truncate_prompt_tokens" in message
