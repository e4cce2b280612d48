"""The OpenAI API of a real server with a tiny model."""

import json
import socket

import pytest
import transformers

from tests.support.api import Api, sse_data
from tests.support.checkpoints import EOS
from tests.support.families import VOCAB
from tests.support.processes import Service, wait_for

CONTEXT = 8000
HELLO = [{"role": "user", "content": "to the sea"}]
ENDLESS = {"prompt": "the", "max_tokens": CONTEXT - 10, "ignore_eos": True}


@pytest.fixture(scope="module")
def api(tiny):
    flags = "--port=0", "--max_model_len", "8k", "--max-num-seqs=4"
    with Service(
        "serve", "--model", tiny, "--served-model-name", "tiny", "alias", *flags
    ) as server:
        yield Api(server.url)
        assert "Traceback" not in server.output


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return transformers.AutoTokenizer.from_pretrained(tiny)


@pytest.fixture(scope="module")
def forced(tokenizer):
    """A request whose every token is " the"."""
    [the] = tokenizer.encode(" the")
    return {"prompt": "to", "logit_bias": {str(the): 100}, "temperature": 0}


def test_models(api):
    models = api.http.get("/v1/models").json()["data"]
    assert [(m["id"], m["max_model_len"]) for m in models] == [
        ("tiny", CONTEXT),
        ("alias", CONTEXT),
    ]
    assert api.ask(prompt="a", model="alias")["model"] == "alias"
    assert api.post(prompt="a", model="other").json()["error"]["code"] == 404


def test_a_leading_space_is_kept_and_16_tokens_is_the_default(api, forced):
    assert api.texts(**forced) == [" the" * 16]


def test_a_stop_string_across_tokens_ends_text_and_usage(api, forced):
    assert api.texts(**forced, stop="he t") == [" t"]
    assert api.texts(**forced, stop="he t", include_stop_str_in_output=True) == [" the t"]
    answer = api.ask(**forced, stop="he t", max_tokens=5000)
    assert (answer["usage"]["completion_tokens"], answer["choices"][0]["stop_reason"]) == (
        2,
        "he t",
    )


def test_held_text_is_sent_at_the_end(api, forced):
    assert api.texts(**forced, stop=" the the sea", max_tokens=3) == [" the the the"]


def test_eos_min_tokens_and_ignore_eos(api):
    def outcome(**options):
        answer = api.ask(prompt="a", logit_bias={str(EOS): 100}, **options)
        return answer["usage"]["completion_tokens"], answer["choices"][0]["finish_reason"]

    assert outcome() == (1, "stop")
    assert outcome(min_tokens=4) == (5, "stop")
    assert outcome(ignore_eos=True) == (16, "length")


def test_choices_are_ordered_by_prompt_then_sample(api):
    options = {"seed": 0, "n": 3, "ignore_eos": True}
    texts = api.texts(prompt=["the mill", "the sea"], **options)
    assert len(set(texts)) == 6
    assert texts[3:] == api.texts(prompt="the sea", **options)


def test_unseeded_requests_differ(api):
    assert len({api.ask(prompt="a", ignore_eos=True)["choices"][0]["text"] for _ in range(3)}) == 3


def test_usage_counts_a_prompt_once_and_reports_cache_hits(api):
    body = {"prompt": list(range(100, 164)), "n": 2, "max_tokens": 3, "ignore_eos": True}
    options = {"include_usage": True, "continuous_usage_stats": True}
    cold, chunks = api.ask(**body), api.chunks(**body, stream_options=options)
    counts = {"prompt_tokens": 64, "completion_tokens": 6, "total_tokens": 70}
    assert cold["usage"] == {**counts, "prompt_tokens_details": {"cached_tokens": 0}}
    assert chunks[-1]["usage"] == {**counts, "prompt_tokens_details": {"cached_tokens": 48}}
    assert chunks[-1]["choices"] == []
    assert all("usage" in chunk for chunk in chunks)
    assert api.ask(**body, cache_salt="other")["usage"] == cold["usage"]


def test_chat_renders_the_template(api, tokenizer):
    def prompt(messages=HELLO, **options):
        answer = api.ask(messages=messages, max_tokens=1, return_token_ids=True, **options)
        return tokenizer.decode(answer["prompt_token_ids"])

    turn = "<start>user\nto the sea<end>\n"
    assert prompt() == turn + "<start>assistant\n"
    assert prompt(add_generation_prompt=False) == turn
    assert prompt(continue_final_message=True) == "<start>user\nto the sea"
    assert prompt(chat_template_kwargs={"opening": "So"}).endswith("assistant\nSo")
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert "\na\nb<end>" in prompt([{"role": "user", "content": parts}])


def test_a_chat_stream_opens_each_choice_with_its_role(api):
    body = {"messages": HELLO, "n": 2, "seed": 1, "max_tokens": 99, "max_completion_tokens": 4}
    assert [c["choices"][0]["delta"].get("role") for c in api.chunks(**body)[:2]] == [
        "assistant"
    ] * 2
    assert len(api.texts(**body)) == 2
    assert api.ask(**body, ignore_eos=True)["usage"]["completion_tokens"] == 8


def test_chat_may_use_the_rest_of_the_context(api):
    messages = [{"role": "user", "content": " the" * (CONTEXT - 40)}]
    assert api.ask(messages=messages, ignore_eos=True)["usage"]["total_tokens"] == CONTEXT


def test_truncation_keeps_the_end(api):
    answer = api.ask(prompt=[5, 6, 7, 8], truncate_prompt_tokens=2, return_token_ids=True)
    assert answer["choices"][0]["prompt_token_ids"] == [7, 8]


def test_null_idle_and_unknown_fields_change_nothing(api):
    extras = dict.fromkeys(["n", "top_p", "stop", "stream_options", "logit_bias", "logprobs"])
    extras |= {"echo": False, "tools": [], "response_format": {"type": "text"}, "user": "u", "x": 1}
    assert api.texts(prompt="a", seed=3, **extras) == api.texts(prompt="a", seed=3)


def test_a_request_id_is_echoed_as_text(api):
    response = api.post(prompt="a", request_id="é\r\nSet-Cookie: a")
    assert response.json()["id"] == "cmpl-é\r\nSet-Cookie: a"
    assert response.headers["x-request-id"] == "%C3%A9%0D%0ASet-Cookie:%20a"
    response = api.http.post("/v1/completions", json={"prompt": "a"}, headers={"X-Request-Id": "7"})
    assert response.json()["id"] == "cmpl-7"


BAD = [
    ({"prompt": ""}, "prompt", "at least 1"),
    ({"prompt": []}, "prompt", "at least 1"),
    ({"prompt": [[1], []]}, "prompt", "at least 1"),
    ({"prompt": 5}, "prompt", "a string"),
    ({"prompt": [1.5]}, "prompt", "token ids"),
    ({"prompt": [VOCAB]}, "prompt", str(VOCAB - 1)),
    ({"prompt": [-1]}, "prompt", "from 0"),
    ({"prompt": [2**40]}, "prompt", "32-bit"),
    ({"prompt": [5] * CONTEXT}, "prompt", str(CONTEXT)),
    ({"prompt": ["a"] * 2049}, "prompt", "2048"),
    ({"prompt": None}, "prompt", "required"),
    ({"max_tokens": CONTEXT}, "max_tokens", str(CONTEXT)),
    ({"max_tokens": 0}, "max_tokens", "1"),
    ({"max_tokens": 10**15}, "max_tokens", "2147483648"),
    ({"max_tokens": "lots"}, "max_tokens", "integer"),
    ({"min_tokens": 17}, "min_tokens", "16"),
    ({"temperature": -0.1}, "temperature", "from 0"),
    ({"temperature": "nan"}, "temperature", "from 0"),
    ({"top_p": -0.1}, "top_p", "from 0"),
    ({"top_p": 1.1}, "top_p", "to 1"),
    ({"top_k": -2}, "top_k", "-1"),
    ({"min_p": 2}, "min_p", "to 1"),
    ({"n": 129}, "n", "128"),
    ({"seed": 2**70}, "seed", ""),
    ({"presence_penalty": 3}, "presence_penalty", "-2 to 2"),
    ({"repetition_penalty": 0}, "repetition_penalty", "from"),
    ({"logit_bias": {str(VOCAB): 1}}, "logit_bias", str(VOCAB - 1)),
    ({"logit_bias": {"a": 1}}, "logit_bias", "integer"),
    ({"logit_bias": {"1": 101}}, "logit_bias", "100"),
    ({"stop": [""]}, "stop", "at least 1"),
    ({"stop_token_ids": [VOCAB]}, "stop_token_ids", str(VOCAB - 1)),
    ({"allowed_token_ids": [EOS], "min_tokens": 1}, "allowed_token_ids", "min_tokens"),
    ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "-1"),
    ({"use_beam_search": True}, "use_beam_search", "not supported"),
    ({"messages": []}, "messages", "at least 1"),
    ({"messages": [{"content": "a"}]}, "messages", "role"),
    ({"messages": [{"role": "ghost", "content": "a"}]}, "messages", "no ghosts"),
    ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages", "image_url"),
    (
        {"messages": HELLO, "chat_template_kwargs": {"tokenize": 1}},
        "chat_template_kwargs",
        "tokenize",
    ),
]


@pytest.mark.parametrize(("change", "param", "limit"), BAD, ids=lambda value: str(value)[:40])
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_request_names_the_field_and_the_limit(api, change, param, limit, stream):
    response = api.post(**{"prompt": "a", "stream": stream} | change)
    error = response.json()["error"]
    assert (response.status_code, error["code"], error["param"]) == (400, 400, param)
    assert param in error["message"] or param == "messages"
    assert limit in error["message"]


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff", b'{"prompt": "\\ud800"}', b'{"top_p": NaN}', b"[" * 9999]
)
def test_a_body_that_is_no_json_object_gets_400(api, body):
    response = api.http.post("/v1/completions", content=body)
    assert (response.status_code, "JSON" in response.json()["error"]["message"]) == (400, True)


def test_wrong_routes_get_the_same_error_shape(api):
    assert api.http.get("/v2").json()["error"]["code"] == 404
    assert api.http.get("/v1/completions").json()["error"]["code"] == 405


def test_bad_requests_disturb_no_stream(api):
    body = {"prompt": "a", "seed": 9, "max_tokens": 2000, "ignore_eos": True}
    with api.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as response:
        for change, _, _ in BAD:
            api.post(**{"prompt": "a"} | change)
        chunks = sse_data(response.read().decode())
    assert "".join(c["choices"][0]["text"] for c in chunks) == api.ask(**body)["choices"][0]["text"]


def send_and_hold(api, **body):
    host, port = api.url.removeprefix("http://").split(":")
    connection, content = socket.create_connection((host, int(port))), json.dumps(body)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: {len(content)}\r\n\r\n"
    connection.sendall((head + content).encode())
    return connection


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_place_running_or_queued(api, stream):
    # 128 choices of 7,990 tokens, four at a time, would take many minutes to end by themselves.
    with send_and_hold(api, **ENDLESS, n=128, stream=stream):
        wait_for(lambda: api.load()[0] == 4)
        with send_and_hold(api, **ENDLESS, n=128, stream=stream):
            wait_for(lambda: api.load()[1] > 128)
        wait_for(lambda: api.load()[1] <= 124, 10)
        assert api.load()[2] > 0
        assert api.ask(prompt="a", priority=-1, max_tokens=1)["usage"]["completion_tokens"] == 1
    wait_for(lambda: api.load() == (0, 0, 0), 10)
