"""What version 1 stored must stay readable, and the stubs must match the protos."""

import subprocess
import sys
from pathlib import Path

import pytest

from tailrace_gateway.frontend.resume import CallContext, parse_stream_id
from tailrace_shared.bus.kafka.ledger import Commit
from tailrace_shared.bus.kafka.records import parse
from tailrace_shared.errors import StartupError
from tailrace_shared.v1 import events_pb2 as pb

SHARED = Path(__file__).parents[2] / "shared"
CONTEXT = """{"version": 1, "model_key": "m", "request_ids": ["00"], "prompts": [[1]],
"decoding": {"stop": ["x"], "stop_token_ids": [2], "eos_token_ids": [2], "min_tokens": 0,
"include_stop": false, "skip_special_tokens": true},
"presentation": {"request_id": "r", "created": 1, "model_name": "m", "is_chat": true,
"with_token_ids": false, "final_usage": true, "running_usage": false}}"""


def test_records_of_version_1():
    request = parse(pb.Request, bytes.fromhex("08011201611a020506220408093807386442050a01741803"))
    assert request == pb.Request(
        version=1,
        id=b"a",
        prompt=[5, 6],
        sampling={"max_tokens": 9, "seed": 7},
        deadline_ms=100,
        reply={"topic": "t", "offset": 3},
    )
    [event] = parse(pb.EventBatch, bytes.fromhex("0801120e0a01611002180320012a030a0104")).events
    assert event == pb.Event(request_id=b"a", epoch=2, start=3, finish=1, tokens={"ids": [4]})


def test_contexts_and_stream_ids_of_version_1():
    context = CallContext.model_validate_json(CONTEXT)
    assert (context.decoding.stop_token_ids, context.presentation.is_chat) == ({2}, True)
    assert parse_stream_id("CAESBQoBdBgDGhAAAAAAAAAAAAAAAAAAAAAA").position.offset == 3


def test_commits_of_version_1_and_of_a_later_one():
    assert Commit(40, "1:1,1e").open_offsets() == [39, 9]
    with pytest.raises(StartupError, match="format '2'"):
        Commit(40, "2:1").open_offsets()


def test_the_stubs_are_up_to_date(tmp_path):
    protoc = sys.executable, "-m", "grpc_tools.protoc", "-I", SHARED / "proto"
    subprocess.run([*protoc, f"--python_out={tmp_path}", *SHARED.rglob("*.proto")], check=True)
    made = list(tmp_path.rglob("*.py"))
    assert len(made) == 2
    for path in made:
        assert path.read_text() == (SHARED / path.relative_to(tmp_path)).read_text()
