"""Agent SDKs with only their base URL changed, on a published model and with no parser flag."""

import asyncio

import agents
import anthropic
import openai
import pydantic_ai
import pytest

from tests.support.processes import Service

MODEL = "ibm-granite/granite-4.0-350m"
QUESTION = "What is the weather in Boston right now?"
WEATHER = "Sunny, 31 degrees."


@pytest.fixture(scope="module")
def server():
    flags = "--port=0", "--served-model-name=local", "--kv-cache-memory-bytes=256MiB"
    with Service("serve", MODEL, *flags) as server:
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
        model=agents.OpenAIResponsesModel("local", openai.AsyncOpenAI()),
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
    agent = pydantic_ai.Agent(
        "openai:local", tools=[get_weather], model_settings={"temperature": 0}
    )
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
                model="local",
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
    common = {"model": "local", "extra_body": {"temperature": 0}}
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
