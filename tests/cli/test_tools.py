"""`tailrace bench`, `plan` and `chat`."""

import json
import os
import re
import subprocess
import sys

import pexpect
import pytest
import torch
import transformers
import typer
from safetensors.torch import load_file
from typer.testing import CliRunner

from tailrace.cli import app
from tailrace.cli.flags import normalise
from tailrace.cli.plan import sizes, tower_bytes
from tailrace.cli.settings import PlanSettings
from tailrace.runtime.report import printable
from tailrace_shared.errors import StartupError
from tests.support import vision
from tests.support.checkpoints import find
from tests.support.deployment import launcher
from tests.support.processes import Service

SMALL = "--vocab=300", "--requests=6", "--output-tokens=5", "--repeats=2"


def run(*arguments, status=0):
    """What a command prints, with any error that ends it. It runs in this process, to save time."""
    result = CliRunner().invoke(app, normalise([str(argument) for argument in arguments]))
    assert isinstance(result.exception, StartupError | SystemExit | None), result.exception
    assert result.exit_code == status, result.output
    return result.output + str(result.exception or "")


def run_as_process(*arguments, status=0, **options):
    command = sys.executable, "-m", "tailrace", *map(str, arguments)
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def url(tiny):
    with Service("serve", tiny, "--port=0", launcher=launcher("fake", 0)) as server:
        yield server.url


def test_bench_sweeps_two_servers(url, tmp_path):
    files = "--json", tmp_path / "a.json", "--plot", tmp_path / "a.svg"
    assert "ITL p99" in run("bench", f"one={url}", f"{url}/v1", "--concurrency=1,3", *SMALL, *files)
    rows = json.loads((tmp_path / "a.json").read_text())["rows"]
    assert [row["concurrency"] for row in rows] == [1, 1, 3, 3]
    assert [row["server"] for row in rows] == ["one", f"{url}/v1"] * 2
    for row in rows:
        assert row["failed"] == 0
        assert len(row["runs"]) == 2
        assert 0 < row["ttft_p50_ms"] <= row["e2e_p99_ms"]
    assert "one (chat)" in (tmp_path / "a.svg").read_text()


def test_bench_counts_failures_and_does_not_time_them(url, tmp_path):
    flags = "--prompt-tokens=9000", "--spread=0", "--rate=500", "--json", tmp_path / "a.json"
    assert "12 requests failed" in run("bench", url, *SMALL, *flags, status=1)
    [row] = json.loads((tmp_path / "a.json").read_text())["rows"]
    assert row["tokens_per_second"] == 0
    assert "ttft_p50_ms" not in row
    assert "no OpenAI API answers" in run("bench", f"{url}/nothing", status=1)


def test_chat_answers_each_line(url):
    assert run_as_process("chat", "--url", url, input="hello\n\nagain\n").count("\n") >= 2
    output = run_as_process("chat", "--url", url, "--model=x", "-q", "hi", status=1)
    assert "does not exist" in output


def test_chat_prints_no_control_characters():
    assert printable("a\x1b[2J\r\x7f\x9b\té\n") == "a[2J\té\n"


def test_chat_takes_a_paste_as_one_turn_and_obeys_commands(tiny):
    with Service("serve", tiny, "--port=0", "--api-key=k", launcher=launcher("fake", 0)) as server:
        url = server.url
        assert "needs a key: pass --api-key" in run("chat", "--url", url, "-q", "a", status=1)
        wrong = run("chat", "--url", url, "--api-key=x", "-q", "a", status=1)
        assert "does not accept this key" in wrong

        arguments = ["-m", "tailrace", "chat", "--url", url, "--api-key=k"]
        variables = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
        chat = pexpect.spawn(sys.executable, arguments, env=variables, timeout=60)

        def enter(text, reply):
            chat.expect_exact("\x1b[?2004h")  # It turns bracketed paste on at each prompt.
            chat.send(text + "\r")
            chat.expect_exact(reply)

        paste = "\x1b[200~one\rtwo\rthree\x1b[201~"
        end_of_input = "\x1b[?2004l"
        enter(paste, end_of_input)
        enter("/clear", "forgotten")
        enter("/system 123456789", "is set")
        enter(paste, end_of_input)
        enter("/help", "/system TEXT")
        enter("/nonsense", "no command /nonsense")
        enter("/exit", pexpect.EOF)
        assert chat.wait() == 0
        first, second = map(int, re.findall(r'"prompt_tokens": (\d+)', server.output))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny)
    pasted = {"role": "user", "content": "one\ntwo\nthree"}
    for count, messages in (first, []), (second, [{"role": "system", "content": "123456789"}]):
        prompt = tokenizer.apply_chat_template([*messages, pasted], add_generation_prompt=True)
        assert count == len(prompt["input_ids"])


def test_chat_names_a_missing_scheme():
    assert "as in http://localhost:1" in run("chat", "--url=localhost:1", status=1)


@pytest.mark.parametrize("name", ["serve", "gateway", "engine", "run-batch", "plan", "bench"])
def test_help_fits_80_columns_and_cuts_no_name(name, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    output = run(name, "-h")
    assert max(map(len, output.splitlines())) <= 80
    words = set(re.findall(r"--[\w-]+", output))
    for option in typer.main.get_command(app).commands[name].options:
        assert words.issuperset(each for each in option.opts if each.startswith("--"))
    if name == "serve":
        assert output.index("--max-model-len") < output.index("--revision")


@pytest.mark.parametrize(("value", "status"), [("many", 2), ("0", 1)])
def test_a_bad_variable_is_named_as_a_variable(monkeypatch, value, status):
    monkeypatch.setenv("TAILRACE_MAX_NUM_SEQS", value)
    assert "the variable TAILRACE_MAX_NUM_SEQS" in run("serve", "./absent", status=status)
    assert "variable" not in run("serve", "./absent", f"--max-num-seqs={value}", status=status)


def test_only_a_misspelt_variable_gets_a_warning(monkeypatch, caplog):
    for option in flags_of_subcommands(typer.main.get_command(app)):
        monkeypatch.setenv(option.envvar or "TAILRACE_MODEL", "")
    monkeypatch.setenv("TAILRACE_MAX_MODEL_LENG", "1")
    for name in "serve", "gateway", "engine", "run-batch", "chat", "plan", "bench":
        run(name, "-h")
    assert set(caplog.messages) == {
        "The variable TAILRACE_MAX_MODEL_LENG has no effect. Did you mean TAILRACE_MAX_MODEL_LEN?"
    }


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


def test_plan_counts_the_vision_tower(tmp_path):
    checkpoint = find(vision.save(tmp_path, "idefics3"))
    tensors = load_file(tmp_path / "model.safetensors")
    in_tower = [each for name, each in tensors.items() if "vision" in name or "connector" in name]
    assert tower_bytes(checkpoint, torch.float32) == sum(each.nbytes for each in in_tower)
    assert not tower_bytes(find(tmp_path, language_model_only=True), torch.float32)


def test_plan_counts_only_the_blocks_that_a_window_keeps():
    config = transformers.AutoConfig.for_model("mistral", num_hidden_layers=1, sliding_window=1024)
    short = sizes(config, PlanSettings(length=2048))
    long = sizes(config, PlanSettings(length=32768))
    assert short.per_request == 2048 * short.kv_per_token
    assert long.per_request == (1024 + 4096 + 16) * long.kv_per_token


def test_plan_counts_recurrent_states_and_only_the_latent():
    qwen = transformers.AutoConfig.for_model("qwen3_5_text", num_hidden_layers=4)
    got = sizes(qwen, PlanSettings(length=2048))
    assert got.kv_per_token == 2 * 2 * 4 * 256  # one of the four layers has attention
    exact = 3 * 4 * (32 * 128 * 128 + 3 * 8192)
    assert exact <= got.state_per_request < exact + 16 * got.kv_per_token
    assert got.per_request == got.state_per_request + 2048 * got.kv_per_token

    deepseek = sizes(transformers.AutoConfig.for_model("deepseek_v3"), PlanSettings(dtype="half"))
    assert deepseek.kv_per_token == 2 * 61 * (512 + 64)
    assert round(deepseek.weights / 2e9) in (671, 672)


def test_plan(smol):
    output = run("plan", smol, "--memory", "1GiB", "--length", "1000")
    assert all(part in output for part in ("0.25 GiB", "23,040 bytes", "34 of 1,000 tokens"))


def test_plan_takes_a_bare_number_as_gib_and_stays_within_the_context(smol):
    output = run("plan", smol, "--memory", "24", "--length", "100k")
    assert "0.25 GiB of 24.00" in output
    assert "135 of 8,192 tokens, which is the model's whole context" in output


def test_plan_measures_an_embedder():
    output = run("plan", "sentence-transformers/all-MiniLM-L6-v2", "--memory", "1")
    assert "0.08 GiB of 1.00" in output  # 22.7 million weights in float32


def flags_of_subcommands(command):
    for subcommand in getattr(command, "commands", {}).values():
        yield from (each for each in subcommand.params if each.opts[0].startswith("-"))
        yield from flags_of_subcommands(subcommand)


def test_every_flag_has_a_help_text_and_a_variable():
    flags = list(flags_of_subcommands(typer.main.get_command(app)))
    assert len(flags) > 200
    for flag in flags:
        name = next(name for name in flag.opts if name.startswith("--"))
        assert flag.help, name
        if name != "--model":  # its variable is read only if the argument MODEL is absent too
            assert flag.envvar == f"TAILRACE_{name[2:].upper().replace('-', '_')}"
