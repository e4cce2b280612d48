"""Turning tokens into text."""

import itertools

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from tailrace_gateway.frontend.output.delta import Delta
from tailrace_gateway.frontend.output.detokenizer import DetokenizeOptions, Detokenizer
from tailrace_gateway.frontend.output.stop_strings import StopStrings
from tailrace_gateway.frontend.tokenizer import Tokenizer
from tests.support.checkpoints import EOS, find
from tests.support.families import VOCAB


@pytest.fixture(scope="module")
def tokenizer(model):
    return model.tokenizer


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    """A tokenizer's folder. It spells spaces and unknown bytes as Llama 2 and Mistral do."""
    folder = tmp_path_factory.mktemp("sentencepiece")
    byte_pieces = [f"<0x{byte:02X}>" for byte in range(256)]
    pieces = ["<unk>", "<s>", "</s>", *byte_pieces, "▁", "a", "b", "▁a"]
    vocab = {piece: token_id for token_id, piece in enumerate(pieces)}
    transformers.LlamaTokenizer(vocab=vocab, merges=[("▁", "a")]).save_pretrained(folder)
    (folder / "config.json").write_text("{}")
    return folder


def decode(tokenizer, groups, **options):
    """Feed each group of token ids as one event's, and return the deltas joined."""
    detokenizer = Detokenizer(0, tokenizer, DetokenizeOptions(**options))
    whole = Delta(0)
    for index, group in enumerate(groups):
        whole.extend(detokenizer.feed(group, is_last=index == len(groups) - 1))
        if whole.finish_reason:
            break
    return whole


def one_by_one(token_ids):
    return [[token_id] for token_id in token_ids]


async def test_any_text_comes_back_whole_with_its_leading_space(sentencepiece, smol):
    text = " a b  🦉 naïve 鬱\n\ta , b ."
    # SentencePiece adds the leading space by itself.
    for folder, given_text in (smol, text), (sentencepiece, text[1:]):
        tokenizer = Tokenizer(find(folder))
        [token_ids] = await tokenizer.encode([given_text], add_special_tokens=False)
        assert decode(tokenizer, one_by_one(token_ids)).parts == [text]


def test_any_tokens_decode_as_in_transformers(tiny, tokenizer):
    oracle = transformers.AutoTokenizer.from_pretrained(tiny)

    @given(st.lists(st.integers(0, VOCAB - 1), min_size=1, max_size=30), st.booleans())
    def check(token_ids, skip):
        whole = decode(tokenizer, one_by_one(token_ids), skip_special_tokens=skip)
        assert "".join(whole.parts) == oracle.decode(token_ids, skip_special_tokens=skip)

    check()


@settings(max_examples=300)
@given(data=st.data())
def test_the_grouping_of_tokens_changes_nothing(tokenizer, data):
    token_ids = data.draw(st.lists(st.integers(0, VOCAB - 1), min_size=1, max_size=25))
    cuts = sorted(data.draw(st.sets(st.integers(1, len(token_ids)))) | {0, len(token_ids)})
    text = "".join(decode(tokenizer, [token_ids]).parts)
    stop_start = data.draw(st.integers(0, len(text)))
    options = {
        "stop": [text[stop_start : stop_start + 3] or "x", "the"],
        "stop_token_ids": frozenset([EOS]),
        "min_tokens": data.draw(st.integers(0, 4)),
        "include_stop": data.draw(st.booleans()),
    }
    groups = [token_ids[start:end] for start, end in itertools.pairwise(cuts)]
    assert decode(tokenizer, groups, **options) == decode(tokenizer, [token_ids], **options)


def cut_at_first_stop(text, stops, *, include):
    """The oracle, which looks at every prefix of the text."""
    for end in range(len(text) + 1):
        matched = [stop for stop in stops if text[:end].endswith(stop)]
        if matched:
            return text[:end] if include else text[: end - max(map(len, matched))]
    return text


@settings(max_examples=500)
@given(
    pieces=st.lists(st.text("ab", max_size=3), max_size=8),
    stops=st.lists(st.text("ab", min_size=1, max_size=5), min_size=1, max_size=3),
    include=st.booleans(),
)
def test_stop_strings_match_a_character_by_character_oracle(pieces, stops, include):
    stop_strings = StopStrings(stops, include=include)
    sent = ""
    for piece in pieces:
        sent += stop_strings.feed(piece)
        if stop_strings.matched:
            break
        assert any(stop.startswith(stop_strings.held) for stop in stops)
    assert sent + stop_strings.held == cut_at_first_stop("".join(pieces), stops, include=include)


async def test_stop_strings_wait_for_min_tokens(tokenizer):
    [token_ids] = await tokenizer.encode([" the the the the"], add_special_tokens=False)
    whole = decode(tokenizer, [token_ids], stop=["the"], min_tokens=2)
    assert whole.parts == [" the the "]
    assert whole.token_ids == token_ids[:3]
    assert whole.stop_reason == "the"


@pytest.mark.parametrize(("include", "text"), [(False, " the"), (True, " the to")])
async def test_a_stop_token_is_counted_but_shown_only_on_request(tokenizer, include, text):
    [token_ids] = await tokenizer.encode([" the to"], add_special_tokens=False)
    stop_token_id = token_ids[1]
    whole = decode(tokenizer, [token_ids], stop_token_ids={stop_token_id}, include_stop=include)
    assert whole.parts == [text]
    assert whole.token_ids == token_ids
    assert whole.finish_reason == "stop"
    assert whole.stop_reason == stop_token_id
