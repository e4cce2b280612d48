"""The Python class."""

import subprocess
import sys

import psutil
import pytest

from tailrace import LLM, SamplingParams, StructuredOutputsParams
from tests.support.checkpoints import oracle_logits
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
    with pytest.raises(TypeError, match="swap_space"):
        LLM(tiny, swap_space=4)
    assert llm.generate([]) == []
    assert len(llm.generate(["a"] * 3000, SamplingParams(max_tokens=1))) == 3000


def test_a_plain_script_leaves_no_process(tiny, tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    run = subprocess.run([sys.executable, script, tiny], capture_output=True, text=True, check=True)
    finished, core = run.stdout.split()
    assert (finished, "Traceback" in run.stderr) == ("True", False)
    assert "PyTorch" not in run.stderr  # the core hides it from Transformers
    wait_for(lambda: not psutil.pid_exists(int(core)), 5)
