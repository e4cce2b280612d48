"""What makes two engines the same model."""

import asyncio
import contextlib
import shutil
from functools import partial

import pytest

from tailrace_engine.fingerprint import fingerprints
from tailrace_engine.settings import EngineSettings
from tailrace_engine.worker.worker import EngineWorker
from tailrace_shared.bus.memory import MemoryBus
from tailrace_shared.errors import StartupError
from tailrace_shared.settings import LifetimeSettings
from tailrace_shared.v1.events_pb2 import ModelCard
from tests.support import checkpoints
from tests.support.adapters import save_adapter
from tests.support.fakes import FakeCoreFactory
from tests.support.tuning import fine_tune


def of(folder, **settings):
    return fingerprints(checkpoints.find(folder), EngineSettings(**settings))


def test_it_ignores_the_folder_the_shards_and_flags_that_change_no_answer(tiny, tmp_path):
    sharded = checkpoints.save(tmp_path, "served", max_shard_size="20KB")
    assert len(list(sharded.glob("*.safetensors"))) > 1
    assert of(sharded) == of(tiny) == of(tiny, dtype="float", max_model_len=64, threads=1)


def test_it_tells_weights_types_and_quantization_apart(tiny, tmp_path):
    others = [{"dtype": "bfloat16"}, {"quantization": "int8"}, {"quantization": "int4"}]
    found = [of(tiny), of(fine_tune(tiny, tmp_path)), *(of(tiny, **each) for each in others)]
    assert len({each.base for each in found}) == len(found)


def test_an_adapter_has_its_own_and_leaves_the_base_its(tiny, tmp_path):
    folders = [
        save_adapter(tiny, tmp_path / "one"),
        save_adapter(tiny, tmp_path / "retrained", seed=1),
        save_adapter(tiny, tmp_path / "rescaled", lora_alpha=12),
    ]
    found = [of(tiny, lora_modules=(f"sql={folder}",)) for folder in folders]
    assert {each.base for each in found} == {of(tiny).base}
    assert len({each.adapters["sql"] for each in found}) == 3


async def test_a_core_that_restarts_onto_other_weights_ends_its_engine(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    bus = MemoryBus(LifetimeSettings())
    worker = EngineWorker(
        bus, FakeCoreFactory(), ModelCard(), EngineSettings(), read_fingerprints=partial(of, folder)
    )
    with contextlib.closing(worker):
        await worker.ready()
        fine_tune(tiny, folder)
        worker.core.kill()
        with pytest.RaisesGroup(pytest.RaisesExc(StartupError, match="weights changed on disk")):
            await asyncio.wait_for(worker.run(), 60)
