"""Each format's reader takes what was released, and the stubs match the protos.

tests/release opens the same samples through running services.
"""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tailrace_gateway.frontend.resume import CallContext
from tailrace_shared.bus.kafka.queue.offsets import Commit
from tailrace_shared.bus.kafka.records import parse
from tailrace_shared.errors import StartupError
from tests.release import builds, samples
from tests.release.compare import differences

SHARED = Path(__file__).parents[3] / "shared"


@pytest.fixture(params=builds.RELEASES)
def stored(request):
    return samples.load(builds.RECORDED / request.param, "kafka.json")


def test_the_bus_accepts_every_released_record(stored):
    for record in stored["records"]:
        if message := samples.message_of(record):
            assert parse(type(message), samples.value_of(record)) == message


def test_every_field_of_a_released_context_is_kept(stored):
    requests = map(samples.message_of, samples.in_topic(stored["records"], "requests"))
    contexts = [request.context for request in requests if request.context]
    assert contexts
    for context in contexts:
        read = CallContext.model_validate_json(context).model_dump(mode="json")
        assert differences(json.loads(context), read) == []


def test_a_commit_of_version_1_is_read_and_a_later_version_is_refused():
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
