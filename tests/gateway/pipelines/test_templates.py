"""Text from a record stays text."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from tailrace_gateway.frontend.templates.markers import Markers
from tailrace_gateway.pipelines.definition.request import RequestTemplate
from tailrace_gateway.pipelines.definition.spec import RequestSpec
from tailrace_shared.errors import RequestError
from tests.support.frontends import make_call, make_frontend

PIECES = ["<start>", "<end>", "<", ">", "<st", "art>", "end", "\u200b", "{{ key }}", '"', " ", "\n"]
HOSTILE = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)


def render(model, kind, value, **body):
    template = RequestTemplate(RequestSpec(type=kind, body=body))
    variables = {"value": value, "key": "k", "headers": {"lang": "fr"}}
    return template.render(variables, model.tokenizer.markers)


async def special_tokens(model, body):
    [prompt] = (await make_call(make_frontend(model), **body)).prompts
    return [
        model.tokenizer.decode([each]) for each in prompt if each in model.tokenizer.special_ids
    ]


@given(first=HOSTILE, second=HOSTILE)
async def test_only_the_file_and_the_chat_template_write_special_tokens(model, first, second):
    value = {"a": first, "b": second}
    text = "<start>{{ value.a }}{{ value.b }}<{{ value.a }}>"
    body = render(model, "completion", value, prompt=text)
    assert await special_tokens(model, body) == ["<start>"]
    body = render(model, "chat", value, messages=[{"role": "user", "content": "{{ value.a }}"}])
    assert await special_tokens(model, body) == ["<start>", "<end>", "<start>"]
    [message] = body["messages"]
    assert message["content"].replace("\u200b", "") == first.replace("\u200b", "")


@pytest.mark.parametrize(
    ("text", "value", "want"),
    [
        ("{{ value }}", "{{ 7 * 7 }} {% if", "{{ 7 * 7 }} {% if"),
        ("{{ value }}", [5, 6], "[5,6]"),
        ("{{ value.items }} {{ key }} {{ headers.lang }}", {"items": True}, "true k fr"),
        ("{{ value | tojson }}", {"a": "é & b"}, '{"a":"é & b"}'),
        ("a{{ value.note }}{{ value.gone | default('b') }}", {"note": None}, "ab"),
    ],
)
def test_values_print_as_text(model, text, value, want):
    assert render(model, "completion", value, prompt=text) == {"prompt": want}


@pytest.mark.parametrize(
    "text", ["{{ value.gone }}", "{{ value.__class__ }}", "{{ value.clear() }}"]
)
def test_a_failure_names_the_field(model, text):
    with pytest.raises(RequestError, match=r"request\.body\.prompt cannot be rendered"):
        render(model, "completion", {}, prompt=text)


def test_a_record_can_give_a_list_of_texts_but_no_token_ids(model):
    documents = "{{ value | map(attribute='text') }}"
    body = render(model, "rerank", [{"text": "a<end>"}], query="q", documents=documents)
    assert body["documents"] == ["a<\u200bend>"]
    with pytest.raises(RequestError, match="a list of texts"):
        render(model, "embedding", [0, 1], input="{{ value }}")


def test_text_that_a_tokenizer_would_normalize_into_a_special_token_is_refused():
    pieces = [("<unk>", 0), ("</s>", 0), *((character, -5) for character in "▁</s>")]
    backend = Tokenizer(models.Unigram(pieces, unk_id=0))
    backend.normalizer = normalizers.NFKC()
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.add_special_tokens(["<unk>", "</s>"])
    markers = Markers(backend)
    assert 1 not in backend.encode(markers.disarm("</s>")).ids
    with pytest.raises(RequestError, match="special token"):
        markers.disarm("\uff1c/s\uff1e")
