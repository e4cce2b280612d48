"""What the core's process does: it builds a core, then steps it for as long as the worker lives."""

import gc
import logging
from collections.abc import Callable
from itertools import chain

from tailrace_engine.core.process import ParentLink
from tailrace_engine.messages import EngineInfo, Loop
from tailrace_shared.errors import StartupError

# It runs in the core's process, so it must pickle. After a restart, it gets the last core's info.
CoreFactory = Callable[[EngineInfo | None], tuple[Loop, EngineInfo]]

# Several times what a full step makes and frees again, so only real garbage starts a collection.
OBJECTS_BEFORE_COLLECTION = 20_000


def resume_garbage_collection() -> None:
    gc.freeze()  # a full collection would walk torch's and Transformers' objects mid-stream
    gc.set_threshold(OBJECTS_BEFORE_COLLECTION)
    gc.enable()


def run_core(
    build: CoreFactory, previous: EngineInfo | None, log_level: int, worker: ParentLink
) -> None:
    """Send the worker a StartupError, or else an EngineInfo and then a StepOutput for each step."""
    logging.root.setLevel(log_level)
    gc.disable()  # imports make many objects and little garbage
    try:
        core, info = build(previous)
    except StartupError as error:
        worker.send(error)
        return
    resume_garbage_collection()
    worker.send(info)
    while True:
        command_lists = worker.receive(wait=not core.busy)
        worker.send(core.step(chain.from_iterable(command_lists)))
