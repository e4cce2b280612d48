"""Starting and stopping `tailrace serve`."""

import os
import shutil
import signal
import socket

import openai
import pytest
import torch
import transformers

from tailrace.cli.flags import normalise
from tailrace_shared.settings import parse_size
from tests.support.api import Api, sse_data
from tests.support.checkpoints import SMOL, edit_json
from tests.support.deployment import launcher
from tests.support.processes import Service, alive, wait_for

LONG = {"prompt": "a", "seed": 4, "max_tokens": 4000, "ignore_eos": True, "stream": True}


def test_the_openai_client_gets_the_answer_that_transformers_gives():
    messages = [{"role": "user", "content": "Name the largest ocean."}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    oracle = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    ids = oracle.generate(**inputs, max_new_tokens=12, do_sample=False)[0]
    want = tokenizer.decode(ids[inputs["input_ids"].shape[1] :], skip_special_tokens=True)

    with Service("serve", SMOL, "--port", 0) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
        request = {"model": SMOL, "messages": messages, "temperature": 0, "max_tokens": 12}
        whole = client.chat.completions.create(**request).choices[0].message.content
        chunks = client.chat.completions.create(**request, stream=True)
        assert whole == "".join(chunk.choices[0].delta.content for chunk in chunks) == want
        assert "Pacific" in whole
        for line in "Loading", "native CPU kernels", "23,040 bytes a token", "tokens fit":
            assert line in server.output


def startup_error(*arguments, **options):
    """The one line that `serve` prints as it fails to start, apart from its progress bar."""
    with Service("serve", *arguments, **options) as server:
        assert server.process.wait(120) == 1
        # The progress bar erases itself with carriage returns, which leaves blank lines.
        lines = [line for line in server.output.splitlines() if line.strip()]
        [line] = [line for line in lines if not line.startswith("Loading")]
        return line


def test_a_wrong_or_missing_model_is_reported():
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    assert "check the name" in startup_error("nobody/no-such-model", "--port=0", env=offline)
    assert "not a folder" in startup_error("./no/such/folder", "--port=0")
    assert "name one model" in startup_error()


def test_a_port_in_use_is_reported(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--port" in startup_error(tiny, "--port", taken.getsockname()[1])


def test_an_unsupported_architecture_is_reported(tiny, tmp_path):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "config.json", model_type="gemma", architectures=["GemmaForCausalLM"])
    line = startup_error(tmp_path, "--port=0", "--model-impl=tailrace")
    assert "GemmaForCausalLM (model_type gemma) is not supported by Tailrace's own code" in line

    edit_json(tmp_path / "config.json", model_type="novel", architectures=["NovelForCausalLM"])
    assert "NovelForCausalLM is not supported" in startup_error(tmp_path, "--port=0")


def test_a_context_that_the_kv_cache_cannot_hold_is_reported(tiny):
    line = startup_error(tiny, "--port=0", "--max-model-len=8K", "--kv-cache-memory-bytes=1MiB")
    assert "not 8192: lower --max-model-len to 4096" in line


@pytest.mark.parametrize(
    ("when", "number", "core"),
    [
        ("loading", signal.SIGINT, None),
        ("loading", signal.SIGKILL, None),
        ("serving", signal.SIGINT, "fake"),  # the server kills its core, whatever that runs
        ("serving", signal.SIGKILL, None),
    ],
)
def test_no_process_is_left_behind(tiny, when, number, core):
    with Service("serve", tiny, "--port=0", launcher=launcher(core, 0)) as server:
        children = wait_for(server.children)
        if when == "serving":
            Api(server.url).ask(prompt="a")
        os.killpg(server.process.pid, number)
        server.process.wait(20)
        wait_for(lambda: not any(map(alive, children)), 10)
        assert "Traceback" not in server.output


def streamed_text(body):
    return "".join(chunk["choices"][0]["text"] for chunk in sse_data(body))


def test_streams_survive_a_killed_core_and_finish_after_sigterm(tiny):
    with Service("serve", tiny, "--port=0") as server:
        api = Api(server.url)
        want = streamed_text(api.post(**LONG).text)
        with api.http.stream("POST", "/v1/completions", json=LONG) as response:
            pieces = response.iter_text()
            text = next(pieces)
            server.children()[0].kill()
            server.process.terminate()
            wait_for(lambda: api.http.get("/health").status_code == 503)
            assert "shutting down" in api.post(prompt="a").json()["error"]["message"]
            assert streamed_text(text + "".join(pieces)) == want
        assert server.process.wait(20) == 0
        assert "the core died" in server.output


@pytest.mark.parametrize(
    ("text", "size"),
    [("77", 77), ("8k", 8000), ("8K", 8192), ("1.5k", 1500), ("2GB", 2e9), ("2GiB", 2**31)],
)
def test_sizes_take_decimal_and_binary_suffixes(text, size):
    assert parse_size(text) == size


def test_underscores_are_rewritten_in_flags_only():
    assert normalise(["a_b", "--chat_template=c_d"]) == ["a_b", "--chat-template=c_d"]


def test_some_flags_take_several_values():
    given = ["--api_key", "a", "b", "c", "--port", "0", "model"]
    assert " ".join(normalise(given)) == "--api-key a --api-key b --api-key c --port 0 model"
