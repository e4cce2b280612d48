"""Stage 3: under --deterministic, a token's logits have the same bits in any batch."""

import json
import shutil
import tempfile
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from tailrace_engine.core.build import build_core
from tailrace_engine.messages import AddRequest, Sampling
from tailrace_engine.models.loader import load_model
from tailrace_engine.scheduler.config import SchedulerConfig
from tailrace_engine.speculative_config import SpeculativeConfig
from tests.gpu import families
from tests.gpu.stages import models
from tests.support.checkpoints import find
from tests.support.drafts import add_mtp_head
from tests.support.engines import answers, generate, make_core, random_tokens
from tests.support.stores import drain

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


def build(target, folder, **options):
    """Return a core as a server builds it."""
    features = ("graphs",)
    threads = torch.get_num_threads()
    settings = replace(models.settings_for(target, folder, features), threads=threads, **options)
    with models.quick_start(target):
        core, _ = build_core(find(folder), replace(settings, deterministic=True))
    torch.set_num_threads(threads)
    return core


def with_logprobs(requests):
    return [replace(each, sampling=replace(each.sampling, logprobs=2)) for each in requests]


def check_drafts(target, family, method):
    folder = families.checkpoint(target, family)
    speculation = {"model": str(folder)}
    if method == "mtp":
        folder = shutil.copytree(folder, Path(tempfile.mkdtemp()) / "mtp")
        add_mtp_head(folder)
        speculation = {"method": "mtp"}
    requests = with_logprobs(requests_for(target, 0))
    want = [each.output for each in answers(build(target, folder), requests)]
    config = json.dumps({**speculation, "adaptive": False, "num_speculative_tokens": 3})
    counts = Counter()
    got = answers(build(target, folder, speculative_config=config), requests, counts)
    assert [each.output for each in got] == want, "drafts change tokens or log-probabilities"
    assert counts["accepted_tokens"], "no draft was accepted"
    if method != "mtp":
        assert counts["accepted_tokens"] == counts["draft_tokens"], "it failed to draft for itself"
    return {"accepted": counts["accepted_tokens"]}


def check_store(target, family):
    """The second engine reads the first one's files, and then its own tier of host memory."""
    folder = families.checkpoint(target, family)
    requests = with_logprobs(requests_for(target, 0))
    store = tempfile.mkdtemp()
    first = build(target, folder, kv_store=store)
    want = [each.output for each in answers(first, requests)]
    drain(first)
    second = build(target, folder, kv_store=store, kv_store_host_bytes=target.pick(None, 1 << 24))
    pool = second.scheduler.kv_cache.pool
    counts = Counter()
    for tier in "disk", "host memory":
        second.scheduler.connector._seconds_per_token = 1e6  # these models outrun any disk
        counts.clear()
        got = answers(second, requests, counts)
        assert [each.output for each in got] == want, f"the blocks from {tier} change the answers"
        assert counts["store_hit_tokens"], f"nothing was loaded from {tier}"
        second.scheduler.connector.flush()
        shutil.rmtree(store, ignore_errors=True)
        pool.release([pool.allocate() for _ in range(pool.num_blocks)])  # evicts everything
    return {"loaded tokens": counts["store_hit_tokens"]}


def cases(target):
    for family in families.FAMILIES:
        yield family, partial(check_same_bits, target, family)
    yield "dense int4+lora", partial(check_same_bits, target, "dense", "int4", has_lora=True)
    yield "experts int8", partial(check_same_bits, target, "experts", "int8")
    for family in "dense", "windowed", "recurrent":
        yield f"{family} draft model", partial(check_drafts, target, family, "draft_model")
        yield f"{family} store", partial(check_store, target, family)
    yield "recurrent mtp", partial(check_drafts, target, "recurrent", "mtp")
