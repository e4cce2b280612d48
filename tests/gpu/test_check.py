"""`make gpu-check` itself: it passes a short rehearsal, and fails on each planted fault."""

import os
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tailrace_engine.runner.input_batch import InputBatch
from tailrace_kernels.gpu import attention, graphs
from tailrace_kernels.gpu.tiles import TileTable, table_path
from tailrace_kernels.gpu.work_lists import NUM_PARTS, AttentionPlanner
from tests.gpu import interpreter
from tests.gpu.results import read_all, summarize
from tests.gpu.stages import determinism, kernels, models
from tests.gpu.target import Target

ROOT = Path(__file__).parents[2]
TARGET = Target.find(is_rehearsal=True)
SHORT_REHEARSAL = [
    "kernels/(attention 128 bfloat16 fp8|product int4 bfloat16|delta rule bfloat16)",
    "models/dense graphs.*int4",
    "determinism/dense$",
    "serve/",
    "speed/(limits|llama bfloat16|decode 1x32k( by SDPA)?$|product up 1 |sampler top-p$)",
]
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def gpu_check(out, arguments, **variables):
    command = ["make", "--silent", "gpu-check", f"ARGS=--out {out} {arguments.replace('$', '$$')}"]
    environment = os.environ | variables
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.mark.timeout(600)
def test_a_short_rehearsal_passes_every_stage(tmp_path):
    done = gpu_check(tmp_path, f"--rehearse --only '{'|'.join(SHORT_REHEARSAL)}'")
    assert done.returncode == 0, done.stdout + done.stderr
    records = read_all(tmp_path / "results.jsonl")
    stages = [record["stage"] for record in records]
    assert list(dict.fromkeys(stages)) == ["kernels", "models", "determinism", "serve", "speed"]
    assert {(record["status"], record["rehearsal"]) for record in records} == {("passed", True)}
    assert "This was a rehearsal" in done.stdout


def test_a_rehearsal_of_tuning_writes_only_a_copy_of_the_table(tmp_path):
    before = table_path(90).read_text()
    done = gpu_check(tmp_path, "--rehearse --tune --only tune/few_int4")
    assert done.returncode == 0, done.stdout + done.stderr
    assert read_all(tmp_path / "results.jsonl")[0]["figures"]["tried"] > 5
    assert TileTable.read(tmp_path / "sm_90.json", 1).tuned_on == "interpreted"
    assert table_path(90).read_text() == before


def test_a_stage_that_runs_out_of_time_fails_and_the_next_one_starts(tmp_path):
    done = gpu_check(tmp_path, "--rehearse --stages serve speed --time-factor 0.0001")
    assert done.returncode
    records = read_all(tmp_path / "results.jsonl")
    assert [(each["stage"], each["status"]) for each in records] == [
        ("serve", "failed"),
        ("speed", "failed"),
    ]
    assert "--time-factor gives more" in records[0]["error"]


def test_a_case_that_kills_its_process_fails_alone(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\n"
        "if 'tests.gpu.worker' in sys.orig_argv:\n"
        "    from tailrace_kernels.gpu.backend import TritonOps\n"
        "    TritonOps.mask = lambda *_: os._exit(9)\n"
    )
    arguments = "--rehearse --stages kernels --only 'kernels/sampler|shapes norm 0'"
    done = gpu_check(tmp_path, arguments, PYTHONPATH=str(tmp_path))
    assert done.returncode
    statuses = {each["case"]: each["status"] for each in read_all(tmp_path / "results.jsonl")}
    assert statuses == {"sampler": "failed", "odd shapes norm 0": "passed"}


def test_without_a_gpu_it_says_what_to_do(tmp_path):
    done = gpu_check(tmp_path, "", CUDA_VISIBLE_DEVICES="")
    assert done.returncode
    assert done.stderr.splitlines()[0].endswith("check the driver, or use --rehearse")


def test_the_summary_names_the_tile_to_tune():
    figures = {"share": 0.61, "goal": 0.8, "tile": "decode_128", "limit": "bandwidth"}
    slow = {"stage": "speed", "case": "a", "status": "passed", "rehearsal": False}
    records = [slow | {"figures": figures}, slow | {"figures": figures | {"share": 0.9}}]
    assert summarize(records).splitlines() == [
        "speed: 2 passed",
        "To tune: decode_128. a reaches 61% of the card's bandwidth, and its goal is 80%.",
    ]


def zero_output(monkeypatch):
    attend = attention.PagedAttention.__call__
    monkeypatch.setattr(attention.PagedAttention, "__call__", lambda *args: attend(*args) * 0)


def dropped_last_span(monkeypatch):
    fill = AttentionPlanner.fill

    def fill_wrongly(planner, work, chunks):
        fill(planner, work, chunks)
        work[: planner.num_pieces, NUM_PARTS] -= 1

    monkeypatch.setattr(AttentionPlanner, "fill", fill_wrongly)


def wrong_kv_head(monkeypatch):
    attend = attention.PagedAttention.__call__

    def attend_wrongly(self, q, layer, cache, batch):
        return attend(self, q, layer, replace(cache, blocks=cache.blocks.roll(1, dims=2)), batch)

    monkeypatch.setattr(attention.PagedAttention, "__call__", attend_wrongly)


def stale_token_ids(monkeypatch):
    """The graphs are given a copy, which no step refills."""
    start = graphs.Graphs.__init__

    def start_wrongly(self, forward, batch):
        start(self, forward, replace(batch, token_ids=batch.token_ids.clone()))

    monkeypatch.setattr(graphs.Graphs, "__init__", start_wrongly)


def stale_work_lists(monkeypatch):
    """Each step makes new lists. That is right when eager, but a graph has the old addresses."""
    fill = InputBatch.fill

    def fill_wrongly(self, plan):
        lists = self.batch.work_lists
        lists._lists.clear()
        lists._filled.clear()
        return fill(self, plan)

    monkeypatch.setattr(InputBatch, "fill", fill_wrongly)


@pytest.fixture
def like_a_gpu():
    torch.manual_seed(0)
    with interpreter.like_a_gpu():
        yield


@pytest.mark.parametrize("plant", [zero_output, dropped_last_span, wrong_kv_head])
def test_the_kernel_stage_catches(plant, monkeypatch, like_a_gpu):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match="the relative error is"):
        kernels.check_attention(TARGET, "128", torch.bfloat16)


@pytest.mark.parametrize(
    "plant", [zero_output, dropped_last_span, wrong_kv_head, stale_token_ids, stale_work_lists]
)
def test_the_model_stage_catches(plant, monkeypatch, like_a_gpu):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match="is off by"):
        models.check_model(TARGET, "dense", ("graphs",))


def test_a_stale_work_list_shows_only_under_graphs(monkeypatch, like_a_gpu):
    stale_work_lists(monkeypatch)
    assert models.check_model(TARGET, "dense", ())["error"] < models.TOLERANCE


def test_the_determinism_stage_catches_a_split_that_changes_bits(monkeypatch, like_a_gpu):
    start = attention.PagedAttention.__init__

    def start_wrongly(self, table, deterministic):
        start(self, table, deterministic=False)

    monkeypatch.setattr(attention.PagedAttention, "__init__", start_wrongly)
    with pytest.raises(AssertionError, match="differ with"):
        determinism.check_same_bits(TARGET, "dense")
