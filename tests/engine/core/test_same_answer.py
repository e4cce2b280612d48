"""On the native kernels a request's logits have the same bits however it is scheduled."""

from dataclasses import replace

import _tailrace_cpu
import pytest
import torch

from tailrace_engine.messages import AddRequest, Sampling
from tailrace_engine.models.loader import load_model
from tailrace_engine.runner.cache_tensors import layout_of
from tailrace_engine.scheduler.config import SchedulerConfig
from tailrace_engine.speculative_config import SpeculativeConfig
from tailrace_kernels.cpu import CpuOps
from tests.support.checkpoints import find, save
from tests.support.engines import all_logits, generate, make_core, random_tokens
from tests.support.families import VOCAB

ROOMY = SchedulerConfig(num_blocks=200, block_size=16, max_num_seqs=8, max_num_batched_tokens=512)
ALONE = replace(ROOMY, max_num_seqs=1, prefix_caching=False)
SAMPLING = Sampling(
    40, 5, 1.2, 0.95, 0.001, 100, 0, 0.3, 0.2, 1.1, {7: 2.0}, stop_token_ids=frozenset([3])
)
ADDS = [
    AddRequest(
        i, random_tokens(50, VOCAB) + random_tokens(own, VOCAB, i), replace(SAMPLING, seed=i)
    )
    for i, own in enumerate([0, 1, 13, 14, 15, 47, 90], 1)
]


def tight_config(model):
    """Its pool just holds the longest request."""
    num_blocks = layout_of(model, 16).peak_blocks(180, block_size=16, chunk_size=32)
    return replace(ROOMY, num_blocks=num_blocks, max_num_batched_tokens=32)


def assert_same(core, adds, baseline, tokens):
    assert generate(core, adds) == tokens
    for place, [want] in baseline.runner.logits.items():
        assert core.runner.logits[place]
        assert all(torch.equal(got, want) for got in core.runner.logits[place])


@pytest.mark.parametrize("isa", _tailrace_cpu.instruction_sets())
@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        ("mistral", torch.bfloat16),
        ("qwen2-windowed", torch.float16),
        ("qwen3", torch.float16),
        ("gpt2", torch.float32),
        ("qwen3.5-moe", torch.bfloat16),
        ("gemma4-shared-kv", torch.bfloat16),
        ("gpt-oss", torch.float16),
        ("nemotron-h", torch.float32),
        ("lfm2", torch.float16),
        ("deepseek-v3", torch.bfloat16),
    ],
)
def test_scheduling_never_changes_a_bit(tmp_path, isa, family, dtype):
    checkpoint = find(save(tmp_path, family, dtype))
    one_thread, model = (load_model(checkpoint, CpuOps(threads, isa)) for threads in (1, 2))
    baseline = make_core(one_thread, ALONE, dtype, eager=True)
    tokens = generate(baseline, ADDS)
    assert len({token for output in tokens.values() for token in output}) > 50

    for budget in 1, 7, 16, 33:
        core = make_core(model, replace(ROOMY, max_num_batched_tokens=budget), dtype)
        assert_same(core, ADDS, baseline, tokens)

    core = make_core(model, ROOMY, dtype)
    for _cold_then_cached in range(2):
        assert_same(core, ADDS, baseline, tokens)
    assert sum(chunk.size for chunk in scheduled(core, ADDS[-1])) <= 16

    for overlap in 0, 1:
        core = make_core(model, tight_config(model), dtype, overlap)
        assert_same(core, ADDS, baseline, tokens)
        assert core.scheduler.num_preemptions

    resumed = [replace(add, generated=tokens[add.id][:4]) for add in ADDS]
    rest = generate(make_core(model, replace(ROOMY, block_size=32), dtype), resumed)
    assert rest == {i: output[4:] for i, output in tokens.items()}


@pytest.mark.parametrize("family", ["qwen3.5", "granite4", "lfm2", "gemma4-moe", "glm4-moe-lite"])
def test_speculation_never_changes_a_bit(tmp_path, family):
    model = load_model(find(save(tmp_path, family)), CpuOps(2))
    # With two tokens to choose from, drafts are often right and often wrong.
    sampling = Sampling(90, temperature=3, allowed_token_ids=(5, 6))
    adds = [replace(add, sampling=replace(sampling, seed=add.id)) for add in ADDS[:3]]
    baseline = make_core(model, ALONE)
    tokens = generate(baseline, adds)
    for config in ROOMY, tight_config(model):
        core = make_core(model, config, speculation=SpeculativeConfig(4, 3, 1))
        assert generate(core, adds) == tokens
        assert len(core.runner.logits) < len(baseline.runner.logits) - 10  # drafts were accepted
        for place, logits in core.runner.logits.items():
            assert all(torch.equal(got, baseline.runner.logits[place][0]) for got in logits)


def scheduled(core, add):
    core.scheduler.add(add)
    return core.scheduler.schedule().plan.chunks


def test_a_real_model_at_any_chunk_size_and_thread_count(smol):
    tokens = random_tokens(70, 30000)
    one, two = (load_model(find(smol), CpuOps(threads)) for threads in (1, 2))
    want = all_logits(one, tokens, 70, torch.float16)
    for chunk in 1, 23:
        assert torch.equal(all_logits(two, tokens, chunk, torch.float16), want)
