"""The Python class."""

import asyncio
import contextlib
import dataclasses
import subprocess
import sys
import time

import psutil
import pytest

from tailrace import LLM, PoolingParams, SamplingParams, StructuredOutputsParams
from tailrace.engine.arg_utils import AsyncEngineArgs, EngineArgs
from tailrace.inputs import TokensPrompt
from tailrace.lora.request import LoRARequest
from tailrace.sampling_params import RequestOutputKind
from tailrace.v1.engine.async_llm import AsyncLLM
from tests.support.adapters import adapted_logits, save_adapter
from tests.support.checkpoints import oracle_logits
from tests.support.encoders import save_sentence_model
from tests.support.processes import wait_for

SCRIPT = """
import psutil, sys
from tailrace import LLM
llm = LLM(sys.argv[1])
print(llm.generate("the")[0].finished, psutil.Process().children()[0].pid)
"""


@pytest.fixture(scope="module")
def llm(tiny):
    options = {"speculative_config": {"method": "ngram"}, "kv_cache_dtype": "float32"}
    options |= {"swap_space": 4, "disable_log_stats": True, "pipeline_parallel_size": 1}
    options |= {"override_generation_config": {"top_k": 50}, "compilation_config": {"level": 3}}
    with LLM(model=tiny, max_model_len=100, max_response_bytes="1MiB", **options) as made:
        yield made
    with pytest.raises(RuntimeError, match="closed"):
        made.generate("a")


async def test_generate_inside_a_running_loop(llm, tiny, capsys):
    params = [
        SamplingParams(temperature=0, logprobs=2, prompt_logprobs=0, ignore_eos=True),
        SamplingParams(n=2, seed=1, max_tokens=None, ignore_eos=True),
    ]
    first, second = llm.generate(["to the", {"prompt_token_ids": [5, 6]}], params)
    assert "2/2" in capsys.readouterr().err
    [output], start = first.outputs, len(first.prompt_token_ids)
    best = (
        oracle_logits(tiny, first.prompt_token_ids + output.token_ids)
        .log_softmax(-1)[start - 1 : -1]
        .max(-1)
    )
    assert (first.prompt, output.token_ids) == ("to the", best.indices.tolist())
    assert output.cumulative_logprob == pytest.approx(best.values.sum().item(), abs=1e-3)
    assert (output.logprobs[0][output.token_ids[0]].rank, len(first.prompt_logprobs)) == (1, start)
    assert [(o.index, len(o.token_ids), o.finish_reason) for o in second.outputs] == [
        (0, 98, "length"),
        (1, 98, "length"),
    ]


def test_chat_with_a_constraint_and_with_a_tool(llm):
    hello = [{"role": "user", "content": "a"}]
    params = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["yes"]))
    assert [each.outputs[0].text for each in llm.chat([hello, hello], params, False)] == ["yes"] * 2
    tool = {"type": "function", "function": {"name": "wait"}}
    [call] = llm.chat(hello, tools=[tool], tool_choice=tool)[0].outputs[0].tool_calls
    assert call["function"] == {"name": "wait", "arguments": "{}"}


def test_mistakes_are_named_and_leave_it_working(llm, tiny):
    with pytest.raises(ValueError, match=r"prompt 1: .*100 tokens"):
        llm.generate(["a", "x" * 200])
    with pytest.raises(ValueError, match="2 sampling_params for 1"):
        llm.generate("a", [SamplingParams()] * 2)
    with pytest.raises(ValueError, match="--max-response-bytes"):
        llm.generate("x" * 50, SamplingParams(n=128, prompt_logprobs=20))
    with pytest.raises(TypeError, match="pipeline_parallel_size is refused"):
        LLM(tiny, pipeline_parallel_size=2)
    with pytest.raises(TypeError, match="Did you mean max_model_len"):
        LLM(tiny, max_model_length=2)
    with pytest.raises(TypeError, match="guided_options_request"):
        llm.generate("a", guided_options_request={"guided_choice": ["a"]})
    with pytest.raises(ValueError, match="takes no images, because it reads only text"):
        llm.generate({"prompt": "a", "multi_modal_data": {"image": b""}})
    tool = {"type": "function", "function": {"name": "wait"}}
    with pytest.raises(ValueError, match="tool_choice auto needs"):  # The template would drop it.
        llm.chat([{"role": "user", "content": "a"}], tools=[tool])
    assert llm.generate([]) == []
    assert len(llm.generate(["a"] * 3000, SamplingParams(max_tokens=1))) == 3000


def test_a_plain_script_leaves_no_process(tiny, tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    run = subprocess.run([sys.executable, script, tiny], capture_output=True, text=True, check=True)
    finished, core = run.stdout.split()
    assert (finished, "Traceback" in run.stderr) == ("True", False)
    assert "PyTorch" not in run.stderr  # the core hides it from Transformers
    wait_for(lambda: not psutil.pid_exists(int(core)), 5)


def test_vllms_arguments_and_outputs(llm):
    params = llm.get_default_sampling_params()
    assert (params.top_k, params.max_tokens) == (50, 16)
    long = params.clone()
    long.max_tokens = 1000
    long.ignore_eos = True
    long.detokenize = False
    prompt = TokensPrompt(prompt_token_ids=list(range(5, 45)))
    began = time.time()
    [result] = llm.generate(prompt, long, use_tqdm=False, lora_request=None, priority=[3])
    [output] = result.outputs
    assert (len(output.token_ids), output.finish_reason, output.text) == (60, "length", "")
    metrics = result.metrics
    assert metrics.num_generation_tokens == 60
    assert (
        metrics.queued_ts <= metrics.scheduled_ts < metrics.first_token_ts < metrics.last_token_ts
    )
    assert began <= metrics.arrival_time < metrics.first_token_time < metrics.finished_time

    assert llm.generate(prompt, params)[0].num_cached_tokens == 32
    assert (
        llm.generate(prompt, SamplingParams(skip_reading_prefix_cache=True))[0].num_cached_tokens
        == 0
    )
    assert llm.reset_prefix_cache()
    assert [llm.generate(prompt, params)[0].num_cached_tokens for _ in range(2)] == [0, 32]


def test_a_lora_request_loads_its_adapter(llm, tiny, tmp_path):
    folders = [save_adapter(tiny, tmp_path / str(seed), seed=seed) for seed in range(2)]
    ids = [5, 6, 7]
    params = SamplingParams(temperature=0, max_tokens=1, logprobs=0)
    for number, folder in enumerate(folders, 1):  # The second takes the first one's name.
        request = LoRARequest("sql", number, str(folder))
        results = llm.generate(
            [{"prompt_token_ids": ids}] * 2, params, lora_request=[request, None]
        )
        wanted = adapted_logits(tiny, folder, ids), oracle_logits(tiny, ids)
        for result, logits in zip(results, wanted, strict=True):
            best = logits[-1].log_softmax(-1).max().item()
            assert result.outputs[0].cumulative_logprob == pytest.approx(best, abs=1e-3)
        assert [result.lora_request for result in results] == [request, None]
    with pytest.raises(ValueError, match="not a folder"):
        llm.generate("a", lora_request=LoRARequest("other", 3, str(tmp_path / "absent")))


def test_pooling_params_and_an_input_that_is_too_long(tmp_path):
    arguments = EngineArgs(model=save_sentence_model(tmp_path, "bert"), runner="pooling")
    with LLM(**dataclasses.asdict(arguments)) as llm:
        params = [PoolingParams(dimensions=4), PoolingParams(truncate_prompt_tokens=-1)]
        short, long = llm.embed(["a", "a" * 200], pooling_params=params, lora_request=None)
        assert len(short.outputs.embedding) == 4 < len(long.outputs.embedding)
        with pytest.raises(ValueError, match=r"prompt 1: .*set truncate_prompt_tokens"):
            llm.embed(["a", "a" * 200])


async def test_the_async_engine_streams_and_aborts(tiny):
    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(model=tiny, enforce_eager=True))

    async def outputs(name, kind, max_tokens=30):
        params = SamplingParams(
            n=2, seed=1, max_tokens=max_tokens, ignore_eos=True, output_kind=kind
        )
        results = []
        async for result in engine.generate("the", params, request_id=name):
            results.append(result)
            if name == "endless":
                await engine.abort(name)
        assert [result.finished for result in results] == [False] * (len(results) - 1) + [True]
        return results

    try:
        growing, pieces, [final] = await asyncio.gather(
            *(outputs(kind.name, kind) for kind in RequestOutputKind)
        )
        assert growing[-1].outputs == final.outputs
        assert len(growing[0].outputs[0].token_ids) < 30
        for whole in final.outputs:
            own = [
                each for result in pieces for each in result.outputs if each.index == whole.index
            ]
            assert "".join(each.text for each in own) == whole.text
            assert [token for each in own for token in each.token_ids] == whole.token_ids

        *_, last = await outputs("endless", RequestOutputKind.CUMULATIVE, max_tokens=8000)
        assert [each.finish_reason for each in last.outputs] == ["abort"] * 2
        endless = SamplingParams(max_tokens=8000, ignore_eos=True)
        async with contextlib.aclosing(engine.generate("the", endless, "left")) as results:
            await anext(results)
        with pytest.raises(ValueError, match="top_p"):
            await anext(engine.generate("the", SamplingParams(top_p=7), "left"))
        await engine.reset_prefix_cache()  # It runs on the engine's thread, after the cancel.
        assert not engine._stack.frontend.streams
    finally:
        engine.shutdown()
    assert not engine.is_running
