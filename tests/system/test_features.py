"""Log-probabilities, structured output, tools and adapters, through each door on both buses."""

import asyncio
import json
import re
from typing import Literal

import grpc
import jsonschema
import openai
import pydantic
import pytest
import torch

from tailrace_shared.v1 import inference_pb2 as pb
from tailrace_shared.v1.inference_pb2_grpc import InferenceStub
from tests.support import jobs, kafka
from tests.support.adapters import adapted_logits, save_adapter
from tests.support.api import Api
from tests.support.checkpoints import find, oracle_logits
from tests.support.engines import random_tokens
from tests.support.families import VOCAB
from tests.support.processes import Service
from tests.support.schemas import closed, random_schema
from tests.support.streams import client

HELLO = [{"role": "user", "content": "to the sea"}]
SIZE = closed(size={"$ref": "#/$defs/size"}) | {"$defs": {"size": {"enum": ["S", "M"]}}}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "order",
            "parameters": {k: v for k, v in SIZE.items() if k != "additionalProperties"},
        },
    },
    {"type": "function", "function": {"name": "wait"}},
]
CONTEXT = 2500


@pytest.fixture(scope="module")
def adapter(tiny, tmp_path_factory):
    return save_adapter(tiny, tmp_path_factory.mktemp("adapter"))


@pytest.fixture(scope="module", params=["embedded", "kafka"])
def server(request, tiny, adapter):
    flags = [
        *("--port=0", "--grpc-port=0", "--served-model-name=tiny", f"--max-model-len={CONTEXT}"),
        *("--kv-cache-dtype=float32", "--enable-lora", "--lora-modules", f"tuned={adapter}"),
        *("--enable-auto-tool-choice", "--tool-call-parser=hermes"),
    ]
    broker = request.param == "kafka" and request.getfixturevalue("broker")
    if broker:
        flags += "--kafka", broker, "--topic-prefix=features", "--reply-topics=shared"
    with Service(
        tiny, *flags, launcher=["-m", "tailrace.entrypoints.openai.api_server"]
    ) as service:
        service.broker = broker
        yield service
        assert "Traceback" not in service.output


@pytest.fixture(scope="module")
def api(server):
    return Api(server.url)


@pytest.fixture(scope="module")
def official(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def scores_of(logits, tokens):
    return logits.log_softmax(-1)[range(len(tokens) - 1), tokens[1:]].tolist()


def test_logprobs_of_prompt_and_output_match_transformers_cold_and_cached(api, tiny):
    prompt = random_tokens(300, VOCAB)
    body = {
        "prompt": prompt,
        "seed": 1,
        "temperature": 0.3,
        "presence_penalty": 1,
        "min_tokens": 16,
    }
    body |= {"echo": True, "logprobs": 3, "return_token_ids": True}
    cold, cached = (api.ask(**body)["choices"][0] for _ in "ab")
    tokens = prompt + cold["token_ids"]
    logits, got = oracle_logits(tiny, tokens), cold["logprobs"]
    assert got["token_logprobs"] == pytest.approx([None, *scores_of(logits, tokens)], abs=1e-3)
    best = logits.log_softmax(-1).amax(-1)[:-1].tolist()
    assert [max(top.values()) for top in got["top_logprobs"][1:]] == pytest.approx(best, abs=1e-3)
    assert cached["logprobs"] == got
    pieces = [chunk["choices"][0]["logprobs"] for chunk in api.chunks(**body)]
    assert {key: [x for piece in pieces for x in piece[key]] for key in got} == got


def test_a_prompt_that_fills_the_context_is_scored(api, tiny):
    prompt = random_tokens(CONTEXT, VOCAB)
    answer = api.ask(prompt=prompt, max_tokens=0, prompt_logprobs=20)
    first, *rest = answer["choices"][0]["prompt_logprobs"]
    got = [each[str(token)]["logprob"] for each, token in zip(rest, prompt[1:], strict=True)]
    assert got == pytest.approx(scores_of(oracle_logits(tiny, prompt), prompt), abs=2e-3)
    assert (first, answer["usage"]["completion_tokens"]) == (None, 0)
    assert api.texts(prompt="é the", echo=True, max_tokens=0) == ["é the"]


def test_chat_logprobs_end_with_a_stop_string(official, tiny):
    [the] = find(tiny).load_tokenizer().encode(" the")
    options = {"logprobs": True, "top_logprobs": 2, "logit_bias": {the: 100}, "stop": "e the t"}
    [choice] = official.chat.completions.create(model="tiny", messages=HELLO, **options).choices
    assert [(e.token, bytes(e.bytes), len(e.top_logprobs)) for e in choice.logprobs.content] == [
        (" the", b" the", 2)
    ] * 3


def test_bad_words(api, tiny):
    [the], [river] = (find(tiny).load_tokenizer().encode(word) for word in (" the", "x"))
    body = {"prompt": "a", "logit_bias": {the: 100, river: 50}, "temperature": 0, "max_tokens": 4}
    assert api.texts(**body, bad_words=["the"]) == ["xxxx"]
    assert api.texts(**body, bad_words=["the the"]) == [" thex thex"]


async def test_200_seeded_samples_validate(server):
    async def sample(seed):
        form = {"type": "json_schema", "json_schema": {"name": "x", "schema": random_schema(seed)}}
        body = {"messages": HELLO, "seed": seed, "response_format": form}
        [choice] = (await http.post(f"{server.url}/v1/chat/completions", json=body)).json()[
            "choices"
        ]
        jsonschema.validate(json.loads(choice["message"]["content"]), random_schema(seed))
        return choice["message"]["content"]

    async with client() as http:
        assert len(set(await asyncio.gather(*map(sample, range(200))))) > 150


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"structured_outputs": {"regex": "[0-9]{3}x"}}, "[0-9]{3}x"),
        ({"guided_choice": ["🌊", 'a"\n']}, '🌊|a"\n'),
        ({"guided_choice": [f"label {i}" for i in range(2500)]}, "label [0-9]+"),
        ({"guided_json": json.dumps(SIZE)}, '{"size": "[SM]"}'),
        ({"structured_outputs": {"grammar": 'root ::= "a" ("b" | "c")'}}, "a[bc]"),
        ({"structured_outputs": {"grammar": 'start: "a" /[bc]/'}, "ignore_eos": True}, "a[bc]"),
        ({"response_format": {"type": "json_object"}, "max_tokens": 1}, "{"),
    ],
)
def test_every_kind_of_structured_output_even_if_the_model_loves_spaces(
    api, tiny, options, pattern
):
    spaces = dict.fromkeys(find(tiny).load_tokenizer().encode(" \n"), 100)
    [text] = api.texts(
        **{"prompt": "a", "seed": 1, "max_tokens": 50, "logit_bias": spaces} | options
    )
    assert re.fullmatch(pattern, text)


def test_the_openai_client_parses_a_pydantic_model(official):
    class Shirt(pydantic.BaseModel):
        size: Literal["S", "M"]
        ironed: bool

    answer = official.chat.completions.parse(model="tiny", messages=HELLO, response_format=Shirt)
    assert isinstance(answer.choices[0].message.parsed, Shirt)


@pytest.mark.parametrize(
    ("options", "finish"),
    [
        ({"tool_choice": {"type": "function", "function": {"name": "order"}}}, "stop"),
        ({"tool_choice": "required"}, "tool_calls"),
        (
            {"extra_body": {"guided_choice": ['<tool_call>{"name": "wait"}</tool_call>']}},
            "tool_calls",
        ),
    ],
)
def test_tool_calls_with_the_openai_client(official, options, finish):
    request = {"model": "tiny", "messages": HELLO, "tools": TOOLS, "seed": 3, **options}
    [whole] = official.chat.completions.create(**request).choices
    with official.chat.completions.stream(**request) as stream:
        [streamed] = stream.get_final_completion().choices
    calls = [
        [(c.function.name, c.function.arguments) for c in x.message.tool_calls]
        for x in (whole, streamed)
    ]
    assert (calls[0], whole.finish_reason, streamed.finish_reason) == (calls[1], finish, finish)
    for name, arguments in calls[0]:
        jsonschema.validate(json.loads(arguments), {"order": SIZE, "wait": closed()}[name])
    result = {"role": "tool", "tool_call_id": whole.message.tool_calls[0].id, "content": "done"}
    official.chat.completions.create(**request | {"messages": [*HELLO, whole.message, result]})


STRICT_SET = {
    "type": "json_schema",
    "json_schema": {"schema": {"type": "array", "uniqueItems": True}, "strict": True},
}


def chained(length):
    """Shallow as JSON, and deep as a schema."""
    links = {
        f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(length)
    }
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "null"}}}


@pytest.mark.parametrize(
    ("options", "status", "cause"),
    [
        ({"guided_json": {"type": "shirt"}}, 400, "shirt"),
        ({"response_format": STRICT_SET}, 400, "uniqueItems at #"),
        ({"guided_json": {"$ref": "other.json"}}, 400, "guided_json"),
        ({"guided_json": "[" * 5000}, 400, "guided_json"),
        ({"guided_json": chained(9000)}, 400, "guided_json"),
        ({"guided_grammar": "start: " + "(" * 4000 + '"a"' + ")" * 4000}, 400, "guided_grammar"),
        ({"guided_regex": "("}, 400, "guided_regex"),
        ({"guided_regex": "(" * 9000 + ")" * 9000}, 400, "guided_regex"),
        ({"guided_grammar": "start: " + "(" * 50000 + '"a"' + ")" * 50000}, 400, "guided_grammar"),
        (
            {
                "guided_grammar": "start: A0\n"
                + "".join(f'A{i}: "a" A{i + 1}\n' for i in range(30000))
            },
            400,
            "guided_grammar",
        ),
        ({"guided_grammar": "start: <no_such_token>"}, 400, "no_such_token"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, 400, "only one"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "fly"}}}, 400, "'fly'"),
        ({"tool_choice": "required"}, 400, "no tools"),
        ({"top_logprobs": 21, "logprobs": True}, 400, "top_logprobs"),
        ({"model": "untuned"}, 404, "tiny, tuned"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_refusals(api, options, status, cause):
    error = api.post(messages=HELLO, max_tokens=5, **options).json()["error"]
    assert (error["code"], cause in error["message"]) == (status, True), error


async def test_an_adapter_is_chosen_by_name_mixes_in_a_batch_and_has_its_own_cache(
    api, tiny, adapter
):
    body = {
        "prompt": random_tokens(70, VOCAB, 9),
        "temperature": 0,
        "max_tokens": 60,
        "min_tokens": 60,
    }
    plain, tuned = (api.ask(**body, model=name, logprobs=0) for name in ("tiny", "tuned"))
    assert tuned["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    want = adapted_logits(tiny, adapter, body["prompt"])[-1].log_softmax(-1)[1:].max()
    assert torch.isclose(
        torch.tensor(tuned["choices"][0]["logprobs"]["token_logprobs"][0]), want, atol=1e-3
    )
    asks = (
        asyncio.to_thread(api.ask, **body, model=name, logprobs=0) for name in ("tiny", "tuned") * 3
    )
    assert [each["choices"] for each in await asyncio.gather(*asks)] == [
        plain["choices"],
        tuned["choices"],
    ] * 3
    assert api.http.get("/v1/models").json()["data"][1]["parent"] == "tiny"


def test_tokenize_and_version(api):
    def post(path, **body):
        return api.http.post(path, json=body).json()

    tokens = post("/tokenize", prompt="the 🌊")
    assert (tokens["count"], tokens["max_model_len"]) == (len(tokens["tokens"]), CONTEXT)
    assert post("/detokenize", tokens=tokens["tokens"]) == {"prompt": "the 🌊"}
    assert (
        post("/tokenize", messages=HELLO)["count"]
        == api.ask(messages=HELLO, max_tokens=1)["usage"]["prompt_tokens"]
    )
    assert post("/detokenize", tokens=[-1])["error"]["param"] == "tokens"
    assert "makes no embeddings" in post("/v1/embeddings", input="a")["error"]["message"]
    assert re.fullmatch(r"[\d.]+", api.http.get("/version").json()["version"])


async def test_grpc_and_pipelines_give_what_http_does(server, api):
    body = {"model": "tuned", "messages": HELLO, "seed": 2, "logprobs": True, "tools": TOOLS[:1]}
    body |= {"tool_choice": "required", "parallel_tool_calls": False}
    [want] = api.ask(**body)["choices"]
    parameters = json.dumps(TOOLS[0]["function"]["parameters"])
    chat = {"messages": HELLO, "tools": [{"name": "order", "parameters": parameters}]}
    chat |= {"tool_choice": "required", "parallel_tool_calls": False}
    request = pb.GenerateRequest(model="tuned", chat=chat, options={"seed": 2, "logprobs": 0})
    with grpc.insecure_channel(server.says(r"gRPC +(\S+)")[1]) as channel:
        [got] = InferenceStub(channel).Generate(request).choices
    assert got.tool_calls[0].arguments == want["message"]["tool_calls"][0]["function"]["arguments"]
    assert [s.logprob for s in got.logprobs] == [e["logprob"] for e in want["logprobs"]["content"]]
    if server.broker:
        async with kafka.producer(server.broker) as producer:
            await producer.send("features.jobs", jobs.job("a", "/v1/chat/completions", **body))
        [record] = await kafka.read(server.broker, "features.results", 1)
        assert (
            json.loads(record.value)["response"]["body"]["choices"][0]["logprobs"]
            == want["logprobs"]
        )
