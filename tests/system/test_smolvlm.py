"""A published model that reads images gives Transformers' greedy text, through `LLM`."""

import numpy as np
import pytest
import transformers
from PIL import Image, ImageDraw, ImageFont

from tailrace import LLM, SamplingParams
from tests.support.vision import SMOL_VLM, Oracle, file_of, user

GREEDY = SamplingParams(temperature=0, max_tokens=16)
QUESTION = "What does the sign say?"
PROMPT = f"<|im_start|>User:<image>{QUESTION}<end_of_utterance>\nAssistant:"
# By default an image has 13 or 17 tiles, and each takes a CPU about a second.
ONE_TILE = {"do_image_splitting": False}
THREE_TILES = {"size": {"longest_edge": 1024}}


def sign(text, colour):
    image = Image.new("RGB", (600, 280), colour)
    ImageDraw.Draw(image).text((300, 140), text, "white", ImageFont.load_default(130), anchor="mm")
    return image


STOP = sign("STOP", "red")
RIVER = sign("RIVER", "blue")


@pytest.fixture(scope="module")
def llm():
    with LLM(SMOL_VLM, mm_processor_kwargs=ONE_TILE) as llm:
        yield llm


@pytest.fixture(scope="module")
def oracle():
    return Oracle(SMOL_VLM, transformers.AutoProcessor.from_pretrained(SMOL_VLM))


@pytest.mark.parametrize(
    ("message", "kwargs"),
    [
        (user(STOP, QUESTION), THREE_TILES | {"do_image_splitting": True}),
        (user("Here are two signs.", RIVER, STOP, "What does the first one say?"), ONE_TILE),
    ],
    ids=["one", "two"],
)
def test_it_gives_transformers_text(llm, oracle, message, kwargs):
    [result] = llm.chat([message], GREEDY, use_tqdm=False, mm_processor_kwargs=kwargs)
    inputs = oracle.inputs([message], **kwargs)
    assert result.prompt_token_ids == inputs["input_ids"][0].tolist()
    tokens = result.outputs[0].token_ids
    assert tokens == oracle.logprobs(inputs, tokens[:-1])[-len(tokens) :].argmax(-1).tolist()


def test_multi_modal_data_in_each_form_and_two_images_under_one_question(llm, oracle):
    token_ids = llm.get_tokenizer().encode(PROMPT)
    expanded = oracle.inputs([user(RIVER, QUESTION)], **ONE_TILE)["input_ids"][0].tolist()
    prompts = [
        ({"prompt": PROMPT}, STOP),
        ({"prompt": PROMPT}, [RIVER]),
        ({"prompt_token_ids": token_ids}, np.asarray(RIVER)),
        ({"prompt_token_ids": expanded}, file_of(RIVER)),
    ]
    prompts = [prompt | {"multi_modal_data": {"image": image}} for prompt, image in prompts]
    results = llm.generate(prompts, GREEDY, use_tqdm=False)
    assert [result.prompt_token_ids for result in results] == [expanded] * 4
    stop, *rivers = (result.outputs[0].text.lower() for result in results)
    assert "stop" in stop
    assert "river" in rivers[0]
    assert len(set(rivers)) == 1


def test_bad_multi_modal_data_is_named(llm):
    for data, message in [
        ({"video": []}, "video is not supported"),
        ({"image": [STOP, STOP]}, "<image> once for each of its 2 images, not 1 times"),
        ({"image": [5]}, r"multi_modal_data\.image\.0"),
        ({"image": b"x"}, r"multi_modal_data\.image\.0: the image is not a PNG"),
    ]:
        with pytest.raises(ValueError, match=message):
            llm.generate({"prompt": PROMPT, "multi_modal_data": data}, use_tqdm=False)
    assert llm.generate(PROMPT, GREEDY, use_tqdm=False)[0].outputs[0].finish_reason
