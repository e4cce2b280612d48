"""Published models give Transformers' greedy text, through the whole stack."""

import json

import pytest
import torch
import transformers

from tailrace import LLM, SamplingParams

GRANITE_4 = "ibm-granite/granite-4.0-350m"
GRANITE_MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTION = [{"role": "user", "content": "In two sentences, how does a water mill work?"}]
WEATHER_TOOL = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Get the current weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string"}},
            "required": ["city"],
        },
    },
}


@pytest.fixture(scope="module")
def granite_4():
    with LLM(GRANITE_4) as llm:
        yield llm


def assert_greedy_as_transformers(llm, name):
    [result] = llm.chat(QUESTION, SamplingParams(temperature=0, max_tokens=32), use_tqdm=False)
    prompt = llm.get_tokenizer().apply_chat_template(QUESTION, add_generation_prompt=True)
    assert result.prompt_token_ids == prompt["input_ids"]
    tokens = result.outputs[0].token_ids
    assert "water" in result.outputs[0].text

    # If each token is Transformers' best after those before it, the text is its greedy one.
    oracle = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        ids = torch.tensor([result.prompt_token_ids + tokens[:-1]])
        logits = oracle(ids, use_cache=False).logits[0, -len(tokens) :]
    assert tokens == logits.argmax(-1).tolist()


def test_granite_4_gives_transformers_text(granite_4):
    assert_greedy_as_transformers(granite_4, GRANITE_4)


def test_granite_4_calls_a_tool_with_no_parser_flag(granite_4):
    messages = [{"role": "user", "content": "What is the weather in Boston right now?"}]
    sampling = SamplingParams(temperature=0, max_tokens=60)
    [result] = granite_4.chat(messages, sampling, use_tqdm=False, tools=[WEATHER_TOOL])
    [call] = result.outputs[0].tool_calls
    assert call["function"]["name"] == "get_weather"
    assert json.loads(call["function"]["arguments"]) == {"city": "Boston"}


@pytest.mark.timeout(600)  # it downloads 2.7 GB
def test_granite_with_experts_gives_transformers_text():
    with LLM(GRANITE_MOE) as llm:
        assert_greedy_as_transformers(llm, GRANITE_MOE)
