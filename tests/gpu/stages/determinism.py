"""Stage 3: under --deterministic, a token's logits have the same bits in any batch."""

from dataclasses import replace
from functools import partial

import torch

from tailrace_engine.kv_cache.layout import count_blocks
from tailrace_engine.messages import AddRequest, Sampling
from tailrace_engine.models.loader import load_model
from tailrace_engine.scheduler.scheduler import SchedulerConfig
from tailrace_engine.speculation.ngram import SpeculativeConfig
from tests.gpu import families
from tests.support.checkpoints import find
from tests.support.engines import for_model, generate, make_core, random_tokens

BLOCK_SIZE = 16
DTYPE = torch.bfloat16


def requests_for(target, num_adapters):
    """Each prompt ends just before a block does, and two of them share a prefix."""
    sampling = Sampling(target.pick(40, 6), temperature=5, allowed_token_ids=(5, 6))
    prefix = random_tokens(target.pick(1200, 16), 256)
    prompts = [
        [*prefix, *random_tokens(14, 256, seed=1)],
        [*prefix, *random_tokens(13, 256, seed=2)],
        random_tokens(target.pick(605, 13), 256, seed=3),
    ]
    return [
        AddRequest(index, prompt, replace(sampling, seed=index, adapter=index // 2 * num_adapters))
        for index, prompt in enumerate(prompts)
    ]


def check_same_bits(target, family, bits=None, *, has_lora=False):
    folder = families.checkpoint(target, family)
    adapters = [str(families.adapter(folder)[0])] if has_lora else []
    ops = target.ops(deterministic=True, tiles=target.short_spans() if target.is_tiny else None)
    max_len = target.pick(2048, 48)
    model = load_model(find(folder), ops, DTYPE, max_len, adapters=adapters, bits=bits)
    requests = requests_for(target, len(adapters))
    new_core = partial(make_core, model, kv_dtype=DTYPE, max_len=max_len)

    roomy = SchedulerConfig(target.pick(1024, 32), BLOCK_SIZE, 4, max_len, prefix_caching=False)
    alone = new_core(roomy, eager=True)
    tokens = {}
    for request in requests:
        tokens |= generate(alone, [request])

    # This pool holds little more than the longest request, so that another has to be preempted.
    longest = len(requests[0].prompt) + requests[0].sampling.max_tokens
    num_groups = len(for_model(roomy, model, DTYPE).windows)
    tight = replace(roomy, num_blocks=num_groups * count_blocks(longest, BLOCK_SIZE))
    tight = replace(tight, max_num_batched_tokens=target.pick(203, 11), prefix_caching=True)
    speculation = SpeculativeConfig(num_speculative_tokens=3, prompt_lookup_min=1)
    together = replace(roomy, max_num_batched_tokens=target.pick(1100, 23), prefix_caching=True)
    crowds = {
        "with overlap and preemption": new_core(tight, overlap=1),
        "with speculation": new_core(together, speculation=speculation),
    }
    num_compared = 0
    for name, core in crowds.items():
        assert generate(core, requests) == tokens, f"the tokens differ {name}"
        for (seed, position), all_logits in core.runner.logits.items():
            for logits in all_logits:
                is_same = torch.equal(logits, alone.runner.logits[seed, position][0])
                assert is_same, f"the logits of request {seed} at {position} differ {name}"
                num_compared += 1
    preemptions = sum(core.scheduler.num_preemptions for core in crowds.values())
    assert preemptions, "no request was preempted"
    return {"positions": num_compared, "preemptions": preemptions}


def cases(target):
    for family in families.FAMILIES:
        yield family, partial(check_same_bits, target, family)
    yield "dense int4+lora", partial(check_same_bits, target, "dense", 4, has_lora=True)
    yield "experts int8", partial(check_same_bits, target, "experts", 8)
