"""vLLM's flags: the table, the forms of a command line, and the config file."""

import json
import shlex
from pathlib import Path

import pytest
import typer

from tailrace.cli import app
from tailrace.cli.flags import normalise
from tailrace.vllm_flags import manual
from tailrace.vllm_flags.rewrites import RULES
from tailrace.vllm_flags.table import keyword, load_table

SERVE = typer.main.get_command(app).commands["serve"]
OWN_FLAGS = {keyword(option.opts[0]) for option in SERVE.options}
FLAGS = load_table().flags


def parse(line):
    """The parameters that differ from their defaults."""
    parsed = SERVE.make_context("serve", normalise(shlex.split(line))).params
    usual = SERVE.make_context("serve", []).params
    return {name: value for name, value in parsed.items() if value != usual[name]}


def refusal(line):
    with pytest.raises(typer.TyperException) as caught:
        parse(line)
    return caught.value.format_message()


def with_a_value(flag):
    return f"--{flag.name}" if flag.kind == "switches" else f"--{flag.name} 7"


def test_the_page_of_flags_is_up_to_date():
    page = Path(__file__).parents[2] / "docs" / "vllm-flags.md"
    assert page.read_text() == manual.page(), "run `make docs`"


def test_a_flag_is_listed_as_honoured_just_if_something_honours_it():
    handled = OWN_FLAGS | RULES.keys() | {"config", "data_parallel_size_local"}
    honoured = {name for name, flag in FLAGS.items() if flag.action == "honoured"}
    assert honoured == handled & FLAGS.keys()
    assert RULES.keys() <= FLAGS.keys()
    assert set(load_table().short_names.values()) <= FLAGS.keys()


def test_each_accepted_flag_logs_one_line_and_sets_nothing(caplog):
    accepted = [flag for flag in FLAGS.values() if flag.action == "accepted"]
    assert parse("model " + " ".join(map(with_a_value, accepted))).keys() == {"name"}
    logged = [keyword(message.split()[0]) for message in caplog.messages]
    assert logged == [flag.name for flag in accepted]


def test_each_refused_flag_is_named_with_advice_unless_it_asks_for_nothing():
    refused = [flag for flag in FLAGS.values() if flag.action == "refused"]
    lines = refusal(" ".join(map(with_a_value, refused))).splitlines()
    for flag, line in zip(refused, lines, strict=True):
        assert keyword(line.split()[0]) == flag.name
        assert line.endswith(flag.note)
    off = [f"--no-{flag.name}" for flag in refused if flag.kind == "switches"]
    harmless = [f"--{flag.name} {value}" for flag in refused for value in flag.harmless]
    assert parse(" ".join(off + harmless)) == {}


@pytest.mark.parametrize(
    ("line", "want"),
    [
        ("-tp 2 -dp=4 -dpl 4", {"tensor_parallel_size": 2, "data_parallel_size": 4}),
        ("--tensor-parallel 2 -q awq", {"tensor_parallel_size": 2, "quantization": "awq"}),
        ("--max-model-len auto", {}),
        ("--max_model_len -1 --seed -1", {"seed": -1}),
        ("-O3 -cc.mode=3 -O.level 3 -ep --no-async-scheduling", {}),
        ("--cudagraph-capture-sizes 1 2 4 --port 1", {"port": 1}),
        ("--async-scheduling model", {"name": ["model"]}),
        (
            "--enforce-eager=true --enable-prefix-caching=False",
            {"enforce_eager": True, "enable_prefix_caching": False},
        ),
        ("--disable-log-requests --disable-log-stats", {"log_requests": False, "log_stats": False}),
        (
            "--uvicorn-log-level warning --log-level DEBUG",
            {"log_requests": False, "log_level": "debug"},
        ),
        ("--task embed --device cpu", {"runner": "pooling", "backend": "cpu"}),
        ("--load-format fastsafetensors --attention-backend FLASHMLA", {}),
        ("--attention-config.backend flashinfer", {"attention_backend": "FLASHINFER"}),
        ("--structured-outputs-config.reasoning_parser qwen3", {"reasoning_parser": "qwen3"}),
        ("--api-key a b --api-key=--c", {"api_key": ["a", "b", "--c"]}),
    ],
)
def test_the_forms_of_a_command_line(line, want):
    assert json.loads(json.dumps(parse(line))) == want


@pytest.mark.parametrize(
    ("line", "name", "want"),
    [
        (
            "--speculative_config.method ngram --speculative-config.num_speculative_tokens=3",
            "speculative_config",
            {"method": "ngram", "num_speculative_tokens": 3},
        ),
        (
            "--speculative-model [ngram] --num-speculative-tokens 3",
            "speculative_config",
            {"method": "ngram", "num_speculative_tokens": 3},
        ),
        (
            """--hf-overrides '{"a": 1}' --hf-overrides.b.c_d null --hf-overrides.e+ x,2 """
            "--rope-theta 5",
            "hf_overrides",
            {"a": 1, "b": {"c_d": None}, "e": ["x", 2], "rope_theta": 5},
        ),
    ],
)
def test_several_flags_make_one_json_object(line, name, want):
    assert json.loads(parse(line)[name]) == want


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--max-modle-len 5", "Did you mean --max-model-len?"),
        ("--async-schedulling", "Did you mean --async-scheduling?"),
        ("--max-num 5", "--max-num is refused"),
        ("--port --host a", "--port needs a value"),
        ("-pp 2", "--tensor-parallel-size"),
        ("-dp 4 -dpl 2", "must equal --data-parallel-size"),
        ("--load-format pt", "Use one of auto, dummy"),
        ("--convert classify", "--convert is refused"),
        ("--structured-outputs-config.disable_any_whitespace true", "disable_any_whitespace"),
        ("--enforce-eager=maybe", "is true or false"),
        ("--config absent.yaml", "cannot be read"),
    ],
)
def test_a_mistake_is_named(line, words):
    assert words in refusal(line)


CONFIG = """\
# as vLLM's examples write it
model: from-the-file
port: 1234
max_model_len: 8K
revision: 0123
enable-prefix-caching: false
trust-remote-code: yes
swap-space: 4
tokenizer:
api-key: [a, b]
served-model-name: 1.10
default-chat-template-kwargs:
  enable_thinking: false
lora-modules:
  - {name: sql, path: folder}
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_config_file_gives_flags_and_the_command_line_wins(tmp_path, encoding, newline):
    path = tmp_path / "config.yaml"
    path.write_text(CONFIG, encoding, newline=newline)
    want = {
        "model": ["from-the-file"],
        "port": 1234,
        "max_model_len": 8192,
        "revision": "0123",
        "enable_prefix_caching": False,
        "trust_remote_code": True,
        "api_key": ["a", "b"],
        "served_model_name": ["1.10"],
        "default_chat_template_kwargs": '{"enable_thinking": false}',
        "lora_modules": ['{"name": "sql", "path": "folder"}'],
    }
    assert json.loads(json.dumps(parse(f"--config {path}"))) == want
    changed = parse(f"other --api-key c --config {path} --port 1")
    assert (list(changed["api_key"]), changed["port"], "model" in changed) == (["c"], 1, False)


@pytest.mark.parametrize(
    ("content", "words"),
    [("prot: 1", "Did you mean --port?"), ("- a", "must have a line"), ("a: [", "line 1")],
)
def test_a_bad_config_file_is_explained(tmp_path, content, words):
    (tmp_path / "config.yaml").write_text(content)
    assert words in refusal(f"--config {tmp_path / 'config.yaml'}")


def test_a_commands_own_short_flags_take_attached_values():
    command = typer.main.get_command(app).commands["run-batch"]
    parsed = command.make_context("run-batch", ["-iin.jsonl", "-o", "out", "-tp", "1"]).params
    assert (str(parsed["input_file"]), str(parsed["output_file"])) == ("in.jsonl", "out")
