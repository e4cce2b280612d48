"""Tensor parallelism: the core is rank 0, and the other ranks repeat what its runner does."""

import contextlib
import os
import select
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, distributed

from tailrace_engine.core import ipc
from tailrace_engine.core.process import ParentLink, spawn
from tailrace_engine.layers.shard import Shard
from tailrace_engine.messages import SetAdapter
from tailrace_engine.runner.builder import Runners
from tailrace_engine.scheduler.plan import Guess, Masks, Place, SamplerOutput, StepPlan
from tailrace_shared.errors import StartupError

LOOPBACK = "127.0.0.1"
GRACE_SECONDS = 10

RunnerFactory = Callable[[Shard], Runners]  # must pickle


class RunHead(NamedTuple):
    places: Sequence[Place]


def join_process_group(shard: Shard, backend: str, port: int, listener: int | None = None) -> None:
    for name in "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME":
        os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
    store = distributed.TCPStore(  # type: ignore[attr-defined]
        LOOPBACK, port, shard.size, is_master=shard.rank == 0, master_listen_fd=listener
    )
    distributed.init_process_group(backend, store=store, rank=shard.rank, world_size=shard.size)


@dataclass(frozen=True)
class Follower:
    """What the process of each rank above 0 runs. It gets a plan and then masks for each step."""

    build: RunnerFactory
    shard: Shard
    backend: str
    port: int

    def __call__(self, leader: ParentLink) -> None:
        join_process_group(self.shard, self.backend, self.port)
        try:
            runner = self.build(self.shard).runner
        except StartupError as error:
            time.sleep(GRACE_SECONDS)  # rank 0 most likely has the same error, and will report it
            sys.exit(f"tailrace: rank {self.shard.rank}: {error}")
        plan = StepPlan()
        logits = None
        while True:
            for message in leader.receive(wait=True):
                if isinstance(message, StepPlan):
                    plan = message
                    logits = runner.forward(plan)
                elif isinstance(message, RunHead):
                    runner.guess(message.places)
                elif isinstance(message, SetAdapter):
                    with contextlib.suppress(StartupError):  # rank 0 has it too, and reports it
                        runner.set_adapter(*message)
                else:
                    runner.sample(plan, logits, masks=message)


class Leader:
    """Rank 0's runner. All ranks sample the same tokens from the same logits, so none reports."""

    def __init__(self, build: RunnerFactory, size: int, backend: str) -> None:
        listener = socket.create_server((LOOPBACK, 0))
        port = listener.getsockname()[1]
        self._sockets = [
            spawn(Follower(build, Shard(rank, size), backend, port)).socket
            for rank in range(1, size)
        ]
        threading.Thread(target=self._exit_with_any_rank, daemon=True).start()
        join_process_group(Shard(0, size), backend, port, listener.detach())
        self._runner, self.info, self.draft, self.encoder = build(Shard(0, size))
        self.config = self._runner.config

    def forward(self, plan: StepPlan) -> Tensor | None:
        self._broadcast(plan)
        return self._runner.forward(plan)

    def sample(
        self, plan: StepPlan, logits: Tensor | None, masks: Masks
    ) -> Callable[[], SamplerOutput]:
        self._broadcast(masks)
        return self._runner.sample(plan, logits, masks)

    def guess(self, places: Sequence[Place]) -> Sequence[Guess | None]:
        self._broadcast(RunHead(places))
        return self._runner.guess(places)

    def set_adapter(self, number: int, source: str | None) -> None:
        self._broadcast(SetAdapter(number, source))
        self._runner.set_adapter(number, source)

    def _broadcast(self, message: object) -> None:
        data = ipc.encode(message)
        for each in self._sockets:
            each.sendall(data)

    def _exit_with_any_rank(self) -> None:
        """A collective would wait for a dead rank for ever. The worker restarts all of them."""
        select.select(self._sockets, [], [])
        os._exit(1)
