"""What real clients send in place of the standard, and what they look for in an answer."""

import json
import shutil

import orjson
import pytest
from sentencepiece import sentencepiece_model_pb2

from tailrace_gateway.apis.batch import find_route
from tailrace_gateway.apis.openai.requests import ChatBody
from tailrace_gateway.apis.openai.responses import make_writer
from tailrace_gateway.apis.registry import APIS
from tailrace_gateway.frontend.catalog import load_model
from tailrace_gateway.frontend.request import Caller
from tailrace_gateway.settings import FrontendSettings
from tailrace_shared.errors import RequestError
from tests.support.checkpoints import edit_json, find
from tests.support.frontends import SilentBus, make_call, make_frontend, open_stream, token_event

QUESTION = [{"role": "user", "content": "a"}]


async def answer(model, token_ids, scores=(), **fields):
    """Return the whole response for these tokens, as a client reads it."""
    with await open_stream(make_frontend(model), **fields) as stream:
        [request] = stream.call.requests
        for index, token_id in enumerate(token_ids):
            is_last = index == len(token_ids) - 1
            event = token_event(
                request, start=index, token_id=token_id, is_last=is_last, scores=scores
            )
            stream.receive(event)
        return json.loads(orjson.dumps(make_writer(stream.call).whole(await stream.collect())))


@pytest.mark.parametrize(
    "fields",
    [{"prompt": [1] * 65}, {"prompt": "a" * 20_000}, {"prompt": "a", "max_tokens": 64}],
    ids=["tokens", "huge text", "max_tokens"],
)
async def test_a_full_context_has_the_words_that_litellm_and_langchain_look_for(model, fields):
    with pytest.raises(RequestError) as raised:
        await make_call(make_frontend(model, SilentBus({"max_model_len": 64})), **fields)
    assert raised.value.message.startswith("This model's maximum context length is 64 tokens")
    assert "context_length_exceeded" in raised.value.message


async def test_a_top_p_of_0_keeps_only_the_likeliest_token(model):
    call = await make_call(make_frontend(model), prompt="a", top_p=0)
    assert 0 < call.requests[0].sampling.top_p < 1e-6


@pytest.mark.parametrize(
    ("side", "kept"), [(None, [12, 13]), ("left", [12, 13]), ("right", [10, 11])]
)
async def test_either_side_of_a_prompt_can_be_cut(model, side, kept):
    fields = {"prompt": [10, 11, 12, 13], "truncate_prompt_tokens": 2, "truncation_side": side}
    assert (await make_call(make_frontend(model), **fields)).prompts == [kept]


@pytest.mark.parametrize(("side", "kept"), [(None, [1, 10, 0]), ("left", [1, 12, 0])])
async def test_a_text_to_embed_keeps_its_special_tokens_on_either_side(model, side, kept):
    body = APIS.routes["/v1/embeddings"].body
    fields = {"input": [1, 10, 11, 12, 0], "truncate_prompt_tokens": 3, "truncation_side": side}
    frontend = make_frontend(model, SilentBus({"max_model_len": 64, "embeds": True}))
    with await frontend.open(body.parse(fields).to_request(), Caller()) as stream:
        assert stream.call.prompts == [kept]


async def test_unused_fields_of_vllm_are_null(model):
    chat = await answer(model, [70], messages=QUESTION)
    [completion] = (await answer(model, [70], prompt="a"))["choices"]
    assert chat["choices"][0]["message"]["reasoning"] is None
    for holder in chat, completion:
        assert (holder["prompt_logprobs"], holder["prompt_token_ids"]) == (None, None)


async def test_tokens_can_be_named_by_their_ids(model):
    scores = [{"logprob": -1, "rank": 2, "top_ids": [71], "top_logprobs": [-0.5]}]
    fields = {"return_tokens_as_token_ids": True}
    completion = await answer(model, [70], scores, prompt="a", logprobs=1, **fields)
    logprobs = completion["choices"][0]["logprobs"]
    assert logprobs["tokens"] == ["token_id:70"]
    assert logprobs["top_logprobs"] == [{"token_id:71": -0.5, "token_id:70": -1}]
    chat = await answer(model, [70], scores, messages=QUESTION, logprobs=True, **fields)
    [entry] = chat["choices"][0]["logprobs"]["content"]
    assert (entry["token"], entry["top_logprobs"][0]["token"]) == ("token_id:70", "token_id:71")


async def test_the_tokenizers_eos_ends_a_reply_although_no_config_names_it(tiny, tmp_path):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "tokenizer_config.json", eos_token="<start>")
    model = load_model(find(tmp_path), FrontendSettings())
    [choice] = (await answer(model, [70, 1, 70], messages=QUESTION))["choices"]
    assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", None)
    assert choice["message"]["content"] == model.tokenizer.decode([70])


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    """A model whose tokenizer is a tokenizer.model alone. Its token 259 is a word and its mark."""
    folder = tmp_path_factory.mktemp("sentencepiece")
    proto = sentencepiece_model_pb2.ModelProto(
        trainer_spec={"model_type": "BPE", "byte_fallback": True}
    )
    kinds = {"<unk>": "UNKNOWN", "<s>": "CONTROL", "</s>": "CONTROL"}
    kinds |= {f"<0x{byte:02X}>": "BYTE" for byte in range(256)}
    kinds |= dict.fromkeys(["▁b", "▁", "b"], "NORMAL")
    for piece, kind in kinds.items():
        proto.pieces.add(piece=piece, type=kind)
    (folder / "tokenizer.model").write_bytes(proto.SerializeToString())
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    (folder / "config.json").write_text("{}")
    return load_model(find(folder), FrontendSettings(chat_template="{{ messages[-1].content }}"))


async def test_a_tokenizer_model_alone_is_enough(sentencepiece):
    assert await sentencepiece.tokenizer.encode(["b b"], add_special_tokens=False) == [[259, 259]]


async def test_only_a_new_reply_loses_the_mark_on_its_first_word(sentencepiece):
    async def text(**fields):
        [choice] = (await answer(sentencepiece, [259, 259], **fields))["choices"]
        return choice.get("text") or choice["message"]["content"]

    assert await text(messages=QUESTION) == "b b"
    assert await text(messages=QUESTION, continue_final_message=True) == " b b"
    assert await text(prompt="b") == " b b"


@pytest.mark.parametrize(
    "url", ["/chat/completions", "v1/chat/completions/", "/v1/chat/completions?api-version=1"]
)
def test_a_batch_url_may_be_spelt_as_other_vendors_do(url):
    assert find_route(url, APIS).body is ChatBody
