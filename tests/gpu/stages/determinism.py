"""Stage 3: under --deterministic, a token's logits have the same bits in any batch."""

from dataclasses import replace
from functools import partial

import torch

from tailrace_engine.messages import AddRequest, Sampling
from tailrace_engine.models.loader import load_model
from tailrace_engine.scheduler.scheduler import SchedulerConfig
from tailrace_engine.speculation.ngram import SpeculativeConfig
from tests.gpu import families
from tests.support.checkpoints import find
from tests.support.engines import generate, make_core, random_tokens

BLOCK_SIZE = 16
DTYPE = torch.bfloat16


def requests_for(target, num_adapters):
    """The first two share a prefix."""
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


def generate_with_preemption(core, requests):
    """The last request is urgent, and comes once the others hold both rows and are decoding."""
    *commands, last = requests
    urgent = [replace(last, priority=-1)]
    tokens = {request.id: [] for request in requests}
    while commands or core.busy:
        for output in core.step(commands).outputs:
            tokens[output.id] += output.tokens
        commands = []
        if all(tokens[request.id] for request in requests[:-1]):
            commands = urgent
            urgent = []
    return tokens


def check_same_bits(target, family, method=None, *, has_lora=False):
    folder = families.checkpoint(target, family)
    adapters = [str(families.adapter(folder)[0])] if has_lora else []
    ops = target.ops(deterministic=True, tiles=target.short_spans() if target.is_tiny else None)
    max_len = target.pick(2048, 48)
    model = load_model(find(folder), ops, DTYPE, max_len, adapters=adapters, quantization=method)
    requests = requests_for(target, len(adapters))
    new_core = partial(make_core, model, kv_dtype=DTYPE, max_len=max_len)

    roomy = SchedulerConfig(target.pick(1024, 32), BLOCK_SIZE, 4, max_len, prefix_caching=False)
    alone = new_core(roomy, eager=True)
    tokens = {}
    for request in requests:
        tokens |= generate(alone, [request])

    cached = replace(roomy, prefix_caching=True)
    two_rows = replace(cached, max_num_seqs=2, max_num_batched_tokens=target.pick(203, 11))
    preempting = new_core(two_rows, overlap=1)
    assert generate_with_preemption(preempting, requests) == tokens, "preemption changes tokens"
    assert preempting.scheduler.num_preemptions, "no request was preempted"
    speculating = new_core(
        replace(cached, max_num_batched_tokens=target.pick(1100, 23)),
        speculation=SpeculativeConfig(num_speculative_tokens=3, prompt_lookup_min=1),
    )
    assert generate(speculating, requests) == tokens, "speculation changes tokens"

    num_compared = 0
    for name, core in {"preemption": preempting, "speculation": speculating}.items():
        for (seed, position), all_logits in core.runner.logits.items():
            for logits in all_logits:
                is_same = torch.equal(logits, alone.runner.logits[seed, position][0])
                assert is_same, f"the logits of request {seed} at {position} differ with {name}"
                num_compared += 1
    return {"positions": num_compared}


def cases(target):
    for family in families.FAMILIES:
        yield family, partial(check_same_bits, target, family)
    yield "dense int4+lora", partial(check_same_bits, target, "dense", "int4", has_lora=True)
    yield "experts int8", partial(check_same_bits, target, "experts", "int8")
