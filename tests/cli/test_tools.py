"""`tailrace bench`, `plan` and `chat`."""

import json
import subprocess
import sys

import pytest
import transformers
import typer

from tailrace.cli import app
from tailrace.cli.plan import sizes
from tailrace.cli.settings import PlanSettings
from tests.support.checkpoints import SMOL
from tests.support.deployment import launcher
from tests.support.processes import Service

SMALL = "--vocab=300", "--requests=6", "--output-tokens=5", "--repeats=2"


def run(*arguments, status=0, **options):
    command = sys.executable, "-m", "tailrace", *map(str, arguments)
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert (done.returncode, "Traceback" in done.stderr) == (status, False), done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def url(tiny):
    with Service("serve", tiny, "--port=0", launcher=launcher("fake", 0)) as server:
        yield server.url


def test_bench_sweeps_two_servers(url, tmp_path):
    files = "--json", tmp_path / "a.json", "--plot", tmp_path / "a.svg"
    assert "ITL p99" in run("bench", f"one={url}", f"{url}/v1", "--concurrency=1,3", *SMALL, *files)
    rows = json.loads((tmp_path / "a.json").read_text())["rows"]
    assert [(r["concurrency"], r["failed"], len(r["runs"])) for r in rows] == [(1, 0, 2)] * 2 + [
        (3, 0, 2)
    ] * 2
    assert all(0 < row["ttft_p50_ms"] <= row["e2e_p99_ms"] for row in rows)
    assert "one (chat)" in (tmp_path / "a.svg").read_text()


def test_bench_counts_failures_and_does_not_time_them(url, tmp_path):
    flags = "--prompt-tokens=9000", "--spread=0", "--rate=500", "--json", tmp_path / "a.json"
    assert "12 requests failed" in run("bench", url, *SMALL, *flags, status=1)
    [row] = json.loads((tmp_path / "a.json").read_text())["rows"]
    assert (row["tokens_per_second"], "ttft_p50_ms" in row) == (0, False)
    assert "no OpenAI API answers" in run("bench", f"{url}/nothing", status=1)


def test_chat_answers_each_line(url):
    assert run("chat", "--url", url, input="hello\n\nagain\n").count("\n") >= 2
    assert "does not exist" in run("chat", "--url", url, "--model=x", "-q", "hi", status=1)


def test_a_vllm_flag_that_we_lack_is_refused_by_name():
    assert "--swap-space" in run("serve", "x", "--swap_space", 4, status=2)


@pytest.mark.parametrize(
    ("kind", "shape", "per_token", "billions"),
    [
        ("qwen2", (896, 4864, 24, 14, 2, 151936, True), 12_288, 0.494),
        ("llama", (4096, 14336, 32, 32, 8, 128256, False), 131_072, 8.030),
        ("llama", (4096, 11008, 32, 32, 32, 32000, False), 524_288, 6.738),
    ],
    ids=["Qwen2-0.5B", "Llama-3-8B", "Llama-2-7B"],
)
def test_plan_sizes(kind, shape, per_token, billions):
    names = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
    names += "num_key_value_heads", "vocab_size", "tie_word_embeddings"
    config = transformers.AutoConfig.for_model(kind, **dict(zip(names, shape, strict=True)))
    got = sizes(config, PlanSettings(dtype="bfloat16"))
    assert (got.kv_per_token, round(got.weights / 2e9, 3)) == (per_token, billions)


def test_plan_counts_only_the_blocks_that_a_window_keeps():
    config = transformers.AutoConfig.for_model("mistral", num_hidden_layers=1, sliding_window=1024)
    short = sizes(config, PlanSettings(length=2048))
    long = sizes(config, PlanSettings(length=32768))
    assert short.kv_per_request == 2048 * short.kv_per_token
    assert long.kv_per_request == (1024 + 4096 + 16) * long.kv_per_token


def test_plan():
    output = run("plan", SMOL, "--memory", "1GiB", "--length", "1000")
    assert all(part in output for part in ("0.25 GiB", "23,040 bytes", "34 of 1,000 tokens"))


def test_every_flag_has_a_variable():
    def flags(command):
        for child in getattr(command, "commands", {}).values():
            yield from (each for each in child.params if each.opts[0].startswith("-"))
            yield from flags(child)

    found = [each for each in flags(typer.main.get_command(app)) if "--model" not in each.opts]
    assert len(found) > 200
    for each in found:
        name = next(name for name in each.opts if name.startswith("--"))
        assert each.envvar == f"TAILRACE_{name[2:].upper().replace('-', '_')}"
