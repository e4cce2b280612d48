"""Real models whose windows free blocks, beside Transformers."""

import pytest
import torch

from tailrace_engine.core.build import build_core
from tailrace_engine.messages import AddRequest, Sampling
from tailrace_engine.models.loader import load_model
from tailrace_engine.scheduler.config import SchedulerConfig
from tailrace_engine.settings import EngineSettings
from tailrace_kernels.backends import load_ops
from tailrace_shared.errors import StartupError
from tests.support.checkpoints import find, oracle_logits, save
from tests.support.engines import generate, make_core, random_tokens
from tests.support.families import VOCAB

PROMPT = random_tokens(150, VOCAB)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """One layer attends to everything, and the other to 21 tokens."""
    return save(tmp_path_factory.mktemp("mixed"), "qwen2-windowed")


def run_beside_transformers(core, folder, prompt, seed):
    """Return the number of cached tokens, and the prompt with its output."""
    add = AddRequest(seed, prompt, Sampling(40, temperature=1, seed=seed))
    outputs = core.step([add]).outputs
    while core.busy:
        outputs += core.step().outputs
    tokens = prompt + [token for output in outputs for token in output.tokens]
    got = [core.runner.logits[seed, length][0] for length in range(len(prompt), len(tokens))]
    want = oracle_logits(folder, tokens)[len(prompt) - 1 : -1]
    torch.testing.assert_close(torch.stack(got), want, atol=1e-3, rtol=0)
    return outputs[0].num_cached_tokens, tokens


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_request_runs_in_a_pool_that_could_not_hold_every_layers_tokens(mixed, backend):
    # 190 tokens take 12 blocks in the full layer. The windowed one gets by with 4.
    model = load_model(find(mixed), load_ops(backend, 1))
    core = make_core(model, SchedulerConfig(12 + 4, 16, 2, 20), torch.float32)
    run_beside_transformers(core, mixed, PROMPT, seed=0)
    assert not core.scheduler.num_preemptions


def test_hits_stay_right_while_freed_blocks_are_cached_and_after_they_are_reused(mixed):
    model = load_model(find(mixed), load_ops("cpu", 1))
    # In the tight pool, the first request reuses the early blocks that its window has freed.
    for num_blocks, early_hit in (100, 64), (20, 0):
        core = make_core(model, SchedulerConfig(num_blocks, 16, 2, 20), torch.float32)
        _, tokens = run_beside_transformers(core, mixed, PROMPT, seed=0)
        assert run_beside_transformers(core, mixed, [*tokens, 5], seed=1)[0] == 176
        assert run_beside_transformers(core, mixed, [*PROMPT[:70], 5], seed=2)[0] == early_hit


def test_a_model_with_only_windows_gets_its_whole_context_from_a_small_pool(tmp_path):
    checkpoint = find(save(tmp_path, "mistral"))
    roomy, info = build_core(checkpoint, EngineSettings())
    block_bytes = 16 * info.kv_bytes_per_token

    def build(num_blocks, **settings):
        memory = num_blocks * block_bytes
        return build_core(
            checkpoint,
            EngineSettings(kv_cache_memory_bytes=memory, max_num_batched_tokens=12, **settings),
        )

    small, small_info = build(3)
    assert small_info.max_model_len == info.max_model_len
    adds = [AddRequest(0, PROMPT, Sampling(200, temperature=1))]
    assert generate(small, adds) == generate(roomy, adds)
    with pytest.raises(StartupError, match=f"holds 32 tokens, not 400.* to {3 * block_bytes}$"):
        build(2, max_model_len=400)
