"""The whole engine on a back end, through stops, cancels and preemption."""

from dataclasses import replace

import torch

from tailrace_engine.core.loop import EngineCore
from tailrace_engine.messages import AbortRequest, AddRequest, Sampling
from tailrace_engine.models.loader import load_model
from tailrace_engine.runner.model_runner import ModelRunner
from tailrace_engine.scheduler.config import SchedulerConfig
from tailrace_engine.scheduler.scheduler import Scheduler
from tests.support.checkpoints import find
from tests.support.engines import for_model, random_tokens
from tests.support.families import VOCAB

TIGHT = SchedulerConfig(num_blocks=6, block_size=16, max_num_seqs=4, max_num_batched_tokens=21)
CANCELLED = 2


def traffic(folder, ops, length, *, overlap=0, eager=True, dtype=torch.float32):
    """The tokens of each request. One is cancelled after its third, and the rest run to an end."""
    sampling = Sampling(length, 2, 1.1, top_p=0.95, frequency_penalty=0.2, repetition_penalty=1.1)
    adds = [
        AddRequest(
            i, random_tokens(16, VOCAB) + random_tokens(own, VOCAB, i), replace(sampling, seed=i)
        )
        for i, own in enumerate([14, 13, 1, 15, 11])
    ]
    adds[0] = replace(adds[0], sampling=Sampling(length, logit_bias={5: 1.0}, logprobs=2))
    adds[1] = replace(adds[1], sampling=replace(sampling, stop_token_ids=frozenset(range(150))))
    model = load_model(find(folder), ops, dtype)
    config = for_model(TIGHT, model, dtype)
    config = replace(config, num_blocks=config.num_blocks * len(config.windows))
    core = EngineCore(
        Scheduler(config), ModelRunner(model, config, 96, dtype, eager=eager), overlap
    )
    commands = adds
    finishes = set()
    tokens = {add.id: [] for add in adds}
    while commands or core.busy:
        outputs = core.step(commands).outputs
        commands = []
        for output in outputs:
            tokens[output.id] += output.tokens
            finishes.add(output.finish_reason)
            if output.id == CANCELLED and len(tokens[CANCELLED]) == 3:
                commands.append(AbortRequest(CANCELLED))
    assert core.scheduler.num_preemptions
    assert finishes == {None, "stop", "length"}
    return tokens
