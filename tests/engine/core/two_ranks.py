"""Compares models on two ranks with the same models on one.

A process can join only one process group, so `compare` needs a process of its own. This module
imports little, because both ranks must import it.
"""

from functools import partial

import torch

from tailrace_engine.core.build import build_runner
from tailrace_engine.core.tensor_parallel import Leader
from tailrace_engine.layers.shard import Shard
from tailrace_engine.messages import Sampling
from tailrace_engine.runner.builder import Runners
from tailrace_engine.scheduler.plan import BlockTableUpdate, Chunk, NewRequest, StepPlan
from tailrace_engine.settings import EngineSettings
from tailrace_shared.checkpoint import Checkpoint
from tailrace_shared.settings import ModelSettings

PROMPT = list(range(5, 285, 7))  # has tokens from both ranks' halves of the vocabulary


class AllModels:
    """Runs each plan on every model, so that one pair of processes is enough for all of them."""

    def __init__(self, runners, adapter_of_model):
        self.runners = runners
        self.adapter_of_model = adapter_of_model
        self.config = next(iter(runners.values())).config

    def forward(self, plan):
        logits = {}
        for model, runner in self.runners.items():
            plan.block_updates = [
                BlockTableUpdate(0, group, 0, [3 * group + 2, 3 * group, 3 * group + 1])
                for group in range(len(runner.config.windows))
            ]
            logits[model] = runner.forward(plan).clone()
        return logits

    def set_adapter(self, number, _):
        """Each model loads its own adapter again, under this number."""
        for model, runner in self.runners.items():
            runner.set_adapter(number, str(self.adapter_of_model[model]))


def build_all(adapter_of_model, shard):
    runners = {}
    for model, adapter in adapter_of_model.items():
        settings = EngineSettings(
            kv_cache_dtype="float32", kv_cache_memory_bytes=2**22, lora_modules=(f"a={adapter}",)
        )
        checkpoint = Checkpoint.find(model, ModelSettings())
        runners[model], info, *_ = build_runner(checkpoint, settings, shard)
    return Runners(AllModels(runners, adapter_of_model), info)


def compare(adapter_of_model):
    build = partial(build_all, adapter_of_model)
    two_ranks = Leader(build, 2, "gloo")
    one_rank = build(Shard()).runner
    for each in one_rank, two_ranks:
        each.set_adapter(2, "its own")
    for adapter in 0, 1, 2:
        plan = StepPlan(
            [NewRequest(0, PROMPT, len(PROMPT), Sampling(1, adapter=adapter))],
            [],
            [Chunk(0, 0, len(PROMPT), len(PROMPT))],
        )
        want = one_rank.forward(plan)
        torch.testing.assert_close(two_ranks.forward(plan), want, atol=1e-3, rtol=0)
