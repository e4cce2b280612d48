"""`tailrace run-batch`."""

import json
import shutil
import signal
import sqlite3

import pytest

from tailrace.cli.batch import made_with
from tailrace_engine.fingerprint import fingerprints
from tailrace_engine.settings import EngineSettings
from tailrace_engine.worker.model_card import draft_card
from tailrace_gateway.batch_files import input_file
from tailrace_gateway.batch_files.results import Results
from tailrace_gateway.frontend.catalog import load_model
from tailrace_gateway.settings import FrontendSettings
from tailrace_shared.checkpoint import Checkpoint
from tailrace_shared.errors import StartupError
from tailrace_shared.settings import ModelSettings
from tests.release.builds import RECORDED
from tests.support.checkpoints import edit_json
from tests.support.deployment import launcher
from tests.support.jobs import job, text
from tests.support.processes import Service, wait_for
from tests.support.tuning import fine_tune

CLEAN = "".join(job(f"é{i}", prompt="a\u2028b \U0001f30a").decode() + "\n" for i in range(3))


def start(model, lines, results, *more, core="fake", step_seconds=0):
    flags = "-i", lines, "-o", results, "--model", model, *more
    return Service("run-batch", *flags, launcher=launcher(core, step_seconds))


def finish(*arguments, status=0, **options):
    """Run the command to its end, and return what it printed."""
    with start(*arguments, **options) as batch:
        assert batch.process.wait(120) == status, batch.output
        assert "Traceback" not in batch.output
        return batch.output


def load(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def read(tmp_path, content):
    path = tmp_path / "in.jsonl"
    path.write_bytes(content)
    return list(input_file.InputFile(path, 200))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", " \n\t\n\n", "\n\ufeff"])
@pytest.mark.parametrize("trim", [False, True])
def test_any_encoding_and_line_ending_gives_the_same_lines(tmp_path, encoding, newline, trim):
    saved = (CLEAN.rstrip() if trim else CLEAN).replace("\n", newline).encode(encoding)
    assert [line.raw for line in read(tmp_path, saved)] == CLEAN.encode().splitlines()


def test_a_giant_line_fails_alone(tmp_path):
    lines = read(tmp_path, b"x" * 1000 + b"\n" + job("a"))
    assert [(line.number, bool(line.problem)) for line in lines] == [(1, True), (2, False)]


def test_bad_lines_get_errors_with_their_numbers_and_the_rest_runs(tiny, tmp_path):
    lines = tmp_path / "in"
    results = tmp_path / "out"
    latin = job("café").decode().encode("latin-1")
    content = (
        job("a", seed=1),
        b"{oops",
        b"",
        job("b", top_p=7),
        latin,
        job("c", seed=1, stream=True),
    )
    lines.write_bytes(b"\n".join(content))
    assert "5 results (3 errors)" in finish(tiny, lines, results, core=None)
    a, oops, b, cafe, c = load(results)
    assert text(a) == text(c)
    assert [each["custom_id"] for each in (a, oops, b, cafe, c)] == ["a", None, "b", None, "c"]
    assert oops["error"]["message"].startswith("line 2: the request is not valid JSON")
    assert b["error"]["message"].startswith("line 4: top_p")
    assert cafe["error"]["message"].startswith("line 5: it is not valid utf-8")


def test_a_repeated_custom_id_is_named_before_work_starts(tiny, tmp_path):
    (tmp_path / "in").write_bytes(b"\n".join([job("a"), job("b"), job("a")]))
    output = finish(tiny, tmp_path / "in", tmp_path / "out", status=1)
    assert "lines 1 and 3 both have the custom_id 'a'" in output
    assert not (tmp_path / "out").exists()


def test_an_interrupted_run_continues_and_gives_the_same_results(tiny, tmp_path):
    lines = tmp_path / "in"
    whole = tmp_path / "whole"
    pieces = tmp_path / "pieces"
    count = 1200  # more than the 1,024 lines that run at once
    lines.write_bytes(b"\n".join(job(str(i), max_tokens=20) for i in range(count)))
    finish(tiny, lines, whole)
    pieces.touch()
    for number in signal.SIGINT, signal.SIGKILL:
        enough = pieces.stat().st_size + 10_000
        with start(tiny, lines, pieces, step_seconds=0.02) as batch:
            wait_for(lambda enough=enough: pieces.stat().st_size > enough)
            batch.process.send_signal(number)
            assert batch.process.wait(20)
            assert "Traceback" not in batch.output
    pieces.write_bytes(pieces.read_bytes()[:-25])
    assert "of an earlier run" in finish(tiny, lines, pieces)
    assert [result["custom_id"] for result in load(pieces)] == [str(i) for i in range(count)]
    assert [text(result) for result in load(pieces)] == [text(result) for result in load(whole)]


def test_a_run_is_not_continued_by_another_model(tiny, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "model")
    # A loaded engine drops an id outside its vocabulary, which must not look like a change.
    edit_json(model / "generation_config.json", eos_token_id=[0, 10**6])
    lines = tmp_path / "in"
    results = tmp_path / "out"
    lines.write_bytes(job("a"))
    finish(model, lines, results)
    assert "with the 1 of an earlier run" in finish(model, lines, results)
    begun = results.read_bytes()
    lines.write_bytes(job("a") + b"\n" + job("b"))
    causes = {"--quantization=int8": "quantization", "--chat-template={{ 1 }}": "chat template"}
    for flag, cause in causes.items():
        assert cause in finish(model, lines, results, flag, status=1)
    fine_tune(tiny, model)
    assert "other weights" in finish(model, lines, results, status=1)
    assert results.read_bytes() == begun


def test_the_hashes_that_results_store_do_not_change():
    """If they did, no output file of an earlier version could be continued."""
    checkpoint = Checkpoint.find(str(RECORDED / "920afdb" / "model"), ModelSettings())
    weights = fingerprints(checkpoint, EngineSettings())
    card = draft_card(checkpoint, EngineSettings())
    settings = FrontendSettings()
    assert made_with(weights, card, load_model(checkpoint, settings), settings) == {
        "weights": "8e894bdfb5d23d2b",
        "template": "b2804eff5ffbadf0",
        "generation_config": "cac5b2ef8f67f7aa",
    }


@pytest.mark.parametrize("content", [b"my notes", b"my notes\n", job("a") + b"\n"])
def test_someone_elses_file_is_not_overwritten(tmp_path, content):
    path = tmp_path / "out"
    path.write_bytes(content)
    results = Results(path)
    with pytest.raises(StartupError, match="another run is writing"):
        Results(path)
    with pytest.raises(StartupError, match="not a result of this input"):
        results.resume(iter(["batch_req_1"]))
    assert path.read_bytes() == content


def test_lines_that_finish_behind_a_slow_one_are_counted_and_kept(tiny, tmp_path):
    lines = tmp_path / "in"
    results = tmp_path / "out"
    count = 1100  # more than run at once, so the slow line must not hold up the rest
    quick = [job(str(i), max_tokens=1) for i in range(count)]
    lines.write_bytes(b"\n".join([job("slow", max_tokens=8000, ignore_eos=True), *quick]))
    with start(tiny, lines, results, step_seconds=0.01) as batch:
        batch.says(f"{count}/{count + 1}")
        batch.process.send_signal(signal.SIGINT)
        assert batch.process.wait(20) == 1
        assert "stopped after 1,100 of 1,101 lines" in batch.output
    assert results.read_bytes() == b""

    # A line that has been changed since is run again, and the others are not.
    quick[5] = job("changed", max_tokens=2)
    lines.write_bytes(b"\n".join([job("slow", max_tokens=3), *quick]))
    assert "with the 1,099 of an earlier run" in finish(tiny, lines, results)
    want = [json.loads(line)["custom_id"] for line in lines.read_bytes().splitlines()]
    assert [result["custom_id"] for result in load(results)] == want
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "out"]


def test_the_summary_covers_the_file_and_failed_lines_can_be_corrected(tiny, tmp_path):
    lines = tmp_path / "in"
    results = tmp_path / "out"
    good = [job(name, prompt=[5, 6], max_tokens=3, ignore_eos=True) for name in "abcd"]
    lines.write_bytes(b"\n".join([good[0], job("b", top_p=7), good[2], job("d", top_p=8), b"{"]))
    finish(tiny, lines, results)
    output = finish(tiny, lines, results)
    assert "5 results (3 errors)" in output
    assert "4 of prompts and 6 of output" in output
    assert "line 2: top_p must be from 0 to 1, not 7.0 (and 1 more like it)" in output
    before = load(results)

    lines.write_bytes(b"\n".join(good))
    assert "--retry-failed" in finish(tiny, lines, results, status=1)
    assert load(results) == before
    assert "4 results (0 errors)" in finish(tiny, lines, results, "--retry-failed")
    after = load(results)
    assert [result["custom_id"] for result in after] == list("abcd")
    assert (after[0], after[2]) == (before[0], before[2])

    results.write_bytes(
        results.read_bytes() + json.dumps(before[4], separators=",:").encode() + b"\n"
    )
    finish(tiny, lines, results, "--retry-failed")
    assert load(results) == after


def test_a_run_in_which_nothing_succeeds_fails(tiny, tmp_path):
    (tmp_path / "in").write_bytes(job("a", top_p=7))
    assert "no line succeeded" in finish(tiny, tmp_path / "in", tmp_path / "out", status=1)


def test_pending_results_of_a_later_format_are_left_alone(tmp_path):
    database = sqlite3.connect(tmp_path / "out.pending")
    database.executescript("create table results (x); pragma user_version = 2")
    database.close()
    with pytest.raises(StartupError, match="not in a format that this release reads"):
        Results(tmp_path / "out")
