"""Tokens to text."""

import itertools
import json

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from tailrace_gateway.apis.encoding import one_line
from tailrace_gateway.frontend.output.detokenizer import Delta, DetokenizeOptions, Detokenizer
from tailrace_gateway.frontend.output.stop_strings import StopStrings
from tailrace_gateway.frontend.tokenizer import Tokenizer
from tests.support.checkpoints import EOS, SMOL, VOCAB, find


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Tokenizer(find(tiny))


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    """Spells spaces and unknown bytes as Llama 2 and Mistral do."""
    folder = tmp_path_factory.mktemp("sentencepiece")
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{b:02X}>" for b in range(256)), "▁", "a", "b", "▁a"]
    vocab = {piece: i for i, piece in enumerate(pieces)}
    transformers.LlamaTokenizer(vocab=vocab, merges=[("▁", "a")]).save_pretrained(folder)
    (folder / "config.json").write_text("{}")
    return folder


def decode(tokenizer, groups, **decoding):
    decoder, whole = Detokenizer(0, tokenizer, DetokenizeOptions(**decoding)), Delta(0)
    for index, group in enumerate(groups):
        whole.extend(decoder.feed(group, last=index == len(groups) - 1))
        if whole.finish_reason:
            break
    return whole


async def test_any_text_comes_back_whole_with_its_leading_space(sentencepiece):
    text = " a b  🦉 naïve 鬱\n\ta , b ."
    for model, given_text in (SMOL, text), (sentencepiece, text[1:]):
        tokenizer = Tokenizer(find(model))
        [ids] = await tokenizer.encode([given_text], add_special_tokens=False)
        assert decode(tokenizer, [[token] for token in ids]).text == text


def test_any_tokens_decode_as_in_transformers(tiny, tokenizer):
    oracle = transformers.AutoTokenizer.from_pretrained(tiny)

    @given(st.lists(st.integers(0, VOCAB - 1), min_size=1, max_size=30), st.booleans())
    def check(ids, skip):
        got = decode(tokenizer, [[token] for token in ids], skip_special_tokens=skip)
        assert got.text == oracle.decode(ids, skip_special_tokens=skip)

    check()


@settings(max_examples=300)
@given(data=st.data())
def test_grouping_changes_nothing(tokenizer, data):
    ids = data.draw(st.lists(st.integers(0, VOCAB - 1), min_size=1, max_size=25))
    cuts = sorted(data.draw(st.sets(st.integers(1, len(ids)))) | {0, len(ids)})
    text = decode(tokenizer, [ids]).text
    start = data.draw(st.integers(0, len(text)))
    decoding = {
        "stop": [text[start : start + 3] or "x", "the"],
        "stop_token_ids": frozenset([EOS]),
        "min_tokens": data.draw(st.integers(0, 4)),
        "include_stop": data.draw(st.booleans()),
    }
    groups = [ids[a:b] for a, b in itertools.pairwise(cuts)]
    assert decode(tokenizer, groups, **decoding) == decode(tokenizer, [ids], **decoding)


@settings(max_examples=500)
@given(
    pieces=st.lists(st.text("ab", max_size=3), max_size=8),
    stops=st.lists(st.text("ab", min_size=1, max_size=5), min_size=1, max_size=3),
    include=st.booleans(),
)
def test_stop_strings_against_a_character_by_character_oracle(pieces, stops, include):
    text = want = "".join(pieces)
    for end in range(len(text) + 1):
        if matched := [stop for stop in stops if text[:end].endswith(stop)]:
            want = text[: end if include else end - max(map(len, matched))]
            break
    finder, sent = StopStrings(stops, include=include), ""
    for piece in pieces:
        sent += finder.feed(piece)
        if finder.matched:
            break
        assert any(stop.startswith(finder.held) for stop in stops)
    assert sent + finder.held == want


async def test_stop_strings_wait_for_min_tokens(tokenizer):
    [ids] = await tokenizer.encode([" the the the the"], add_special_tokens=False)
    got = decode(tokenizer, [ids], stop=["the"], min_tokens=2)
    assert (got.text, got.token_ids, got.stop_reason) == (" the the ", ids[:3], "the")


@pytest.mark.parametrize(("include", "text"), [(False, " the"), (True, " the to")])
async def test_a_stop_token_is_counted_but_shown_only_on_request(tokenizer, include, text):
    [ids] = await tokenizer.encode([" the to"], add_special_tokens=False)
    got = decode(tokenizer, [ids], stop_token_ids=frozenset(ids[1:]), include_stop=include)
    assert (got.text, got.token_ids, got.finish_reason, got.stop_reason) == (
        text,
        ids,
        "stop",
        ids[1],
    )


def test_no_character_can_split_a_frame_or_a_result_line():
    content = {"text": "".join(map(chr, range(0xD800)))}
    [line] = one_line(content).decode().splitlines()
    assert json.loads(line) == content
