"""Tensor parallelism: the core is rank 0, and the other ranks repeat what its runner does."""

import os
import select
import socket
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, distributed

from tailrace_engine.core import ipc
from tailrace_engine.core.main import WorkerLink
from tailrace_engine.layers.shard import Shard
from tailrace_engine.runner.model_runner import ModelRunner
from tailrace_engine.scheduler.plan import Masks, SamplerOutput, StepPlan
from tailrace_engine.worker.core_process import spawn
from tailrace_shared.errors import StartupError

LOOPBACK = "127.0.0.1"
GRACE_SECONDS = 10

RunnerFactory = Callable[[Shard], tuple[ModelRunner, Any]]  # must pickle


def join(shard: Shard, backend: str, port: int, listener: int | None = None) -> None:
    for name in "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME":
        os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
    store = distributed.TCPStore(  # type: ignore[attr-defined]
        LOOPBACK, port, shard.size, is_master=shard.rank == 0, master_listen_fd=listener
    )
    distributed.init_process_group(backend, store=store, rank=shard.rank, world_size=shard.size)


@dataclass(frozen=True)
class Follower:
    build: RunnerFactory
    shard: Shard
    backend: str
    port: int

    def __call__(self, link: WorkerLink) -> None:
        join(self.shard, self.backend, self.port)
        try:
            runner, _ = self.build(self.shard)
        except StartupError as error:
            time.sleep(GRACE_SECONDS)  # rank 0 most likely has the same error, and will report it
            sys.exit(f"tailrace: rank {self.shard.rank}: {error}")
        plan, logits = StepPlan(), None
        while True:
            for message in link.receive(wait=True):
                if isinstance(message, StepPlan):
                    plan, logits = message, runner.forward(message)
                else:
                    runner.sample(plan, logits, message)


class Leader:
    """Every rank has all the logits and draws the same tokens, so nothing comes back."""

    def __init__(self, build: RunnerFactory, size: int, backend: str) -> None:
        listener = socket.create_server((LOOPBACK, 0))
        port = listener.getsockname()[1]
        followers = (Follower(build, Shard(rank, size), backend, port) for rank in range(1, size))
        self._links = [spawn(follower)[1] for follower in followers]
        threading.Thread(target=self._die_with_any_rank, daemon=True).start()
        join(Shard(0, size), backend, port, listener.detach())
        self._runner, self.capacity = build(Shard(0, size))

    def forward(self, plan: StepPlan) -> Tensor | None:
        self._send(plan)
        return self._runner.forward(plan)

    def sample(
        self, plan: StepPlan, logits: Tensor | None, masks: Masks
    ) -> Callable[[], list[SamplerOutput]]:
        self._send(masks)
        return self._runner.sample(plan, logits, masks)

    def _send(self, message: object) -> None:
        data = ipc.encode(message)
        for link in self._links:
            link.sendall(data)

    def _die_with_any_rank(self) -> None:
        """A collective would wait for it for ever. The worker starts all ranks again."""
        select.select(self._links, [], [])
        os._exit(1)
