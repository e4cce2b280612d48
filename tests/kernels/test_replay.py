"""The CPU replay repeats a forward pass exactly, or refuses to record it."""

import gc
import subprocess
import sys
import weakref
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from tailrace_kernels.cpu import CpuOps
from tailrace_kernels.cpu.replay import CaptureError
from tailrace_kernels.ops import Batch
from tailrace_kernels.params import Attention, Norm, Rope
from tailrace_kernels.quantized_weight import MixedWeight
from tests.kernels.cases import ints, unwritten_cache

WIDTH = 48
TOKENS = 8
NORM = Norm(torch.ones(WIDTH), eps=1e-5)
LAYER = Attention(num_heads=1, num_kv_heads=1, head_dim=16, scale=1.0)


@pytest.fixture
def ops():
    return CpuOps(1)


@pytest.fixture
def table(ops):
    return ops.pack(torch.randn(20, WIDTH))


@pytest.fixture
def batch():
    zeros = [0] * TOKENS
    return Batch(token_ids=ints(zeros), positions=ints(range(TOKENS)), rows=ints(zeros))


@pytest.fixture(params=[nullcontext, torch.inference_mode])
def autograd_mode(request):
    """The guard sees other ops under inference_mode, where torch does not decompose them."""
    with request.param():
        yield


def assert_replays_match_eager_runs(ops, forward, batch):
    replay = ops.capture(forward, batch)
    gc.collect()
    for count in TOKENS, 1, 5:
        batch.token_ids.copy_(torch.randint(20, (TOKENS,)))
        assert torch.equal(replay(count), forward(batch.first(count)))


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda x: x * 12, "aten::mul"),
        (lambda x: x.add_(1), "aten::add_"),
        (lambda x: torch.cat([x, x], dim=1), "aten::cat"),
        (lambda x: x[:, :16].contiguous(), "aten::(clone|contiguous)"),
        (lambda x: x.half(), "aten::_?to"),
        (lambda x: x[0, 0].item(), "aten::(item|_local_scalar_dense)"),
        (lambda x: torch.ones_like(x), "aten::ones_like"),
    ],
)
def test_a_plain_torch_op_is_refused_by_name(ops, table, batch, autograd_mode, change, name):
    with pytest.raises(CaptureError, match=f"{name}.*host_callback"):
        ops.capture(lambda batch: change(ops.embed(batch.token_ids, table)), batch)
    # The failed capture leaves neither the guard nor the recording behind.
    assert (ops.embed(ints([3]), table) * 2).abs().sum() > 0


def test_views_and_host_callbacks_are_replayed(ops, table, batch, autograd_mode):
    def forward(batch):
        x = ops.embed(batch.token_ids, table).view(-1, 3, 16).reshape(-1, WIDTH).float()
        scaled = torch.empty_like(x)
        ops.host_callback(lambda x, out: out.copy_(x * 12), x, scaled)
        return ops.norm(scaled.contiguous(), NORM, add=x)

    assert_replays_match_eager_runs(ops, forward, batch)


def test_a_tensor_of_zeros_is_zero_again_in_each_replay(ops, table, batch):
    def forward(batch):
        x = ops.embed(batch.token_ids, table)
        return ops.norm(torch.zeros_like(x), NORM, add=x)

    assert_replays_match_eager_runs(ops, forward, batch)


def test_a_replay_keeps_its_inputs_alive_but_reuses_its_buffers(ops, table, batch):
    weights = []
    addresses = set()

    def forward(batch):
        x = ops.embed(batch.token_ids, table)
        for _ in range(10):
            weight = torch.tensor([2.0] * WIDTH)
            weights.append(weakref.ref(weight))
            x = ops.norm(x, Norm(weight, eps=1e-5))
            addresses.add(x.data_ptr())
        return x

    replay = ops.capture(forward, batch)
    gc.collect()
    assert all(weight() is not None for weight in weights)
    assert len(addresses) == 2
    assert torch.equal(replay(3), forward(batch.first(3)))


def test_every_tensor_must_have_a_row_for_each_token(ops, table, batch):
    def norm_each_head(x):
        return ops.norm(x.view(-1, 16), Norm(NORM.weight[:16], eps=1e-5)).view(-1, WIDTH)

    def call_back_on_part(x):
        ops.host_callback(torch.zero_, x[:2])
        return x

    def capture(change):
        return ops.capture(lambda batch: change(ops.embed(batch.token_ids, table)), batch)

    for change in norm_each_head, call_back_on_part, lambda x: x[-1:]:
        with pytest.raises(CaptureError, match="a row for each token"):
            capture(change)
    with pytest.raises(ValueError, match="cannot replay 9 tokens of a batch of 8"):
        capture(lambda x: x)(TOKENS + 1)


def test_the_kernels_refuse_a_tensor_of_the_wrong_form(ops, table, batch):
    x = torch.ones(TOKENS, WIDTH)
    cache = unwritten_cache(ops, LAYER, ints([[0]]), block_size=16)

    def attend(layer=LAYER, cache=cache, batch=batch):
        return ops.attention(*x.chunk(3, dim=1), layer, cache, batch)

    def skip_with_a_short_mask():
        with ops.skip_unneeded(ints([1])):
            ops.linear(x, table)

    calls = {
        r"x as float32 \[8, 48\] on the CPU, not float16": lambda: ops.linear(x.half(), table),
        r"x as float32 \[8, 48\].*not float32 \[8, 40\]": lambda: ops.linear(x[:, :40], table),
        "x as .* on meta": lambda: ops.linear(x.to("meta"), table),
        "x to be contiguous": lambda: ops.linear(torch.ones(WIDTH, TOKENS).T, table),
        "wanted as int32": skip_with_a_short_mask,
        "ids as int32": lambda: ops.embed(torch.tensor([1]), table),
        "several formats": lambda: ops.embed(ints([1]), ops.pack(MixedWeight([x, x]))),
        "a bias of shape": lambda: ops.pack(x, bias=torch.ones(3)),
        "an even number of rows": lambda: ops.pack(x[:3], activation="swiglu"),
        "add as": lambda: ops.norm(x, NORM, add=x[:1]),
        "norm.weight as": lambda: ops.norm(x, replace(NORM, weight=NORM.weight.half())),
        "q as": lambda: attend(layer=replace(LAYER, num_heads=2)),
        "rope.table as": lambda: attend(layer=replace(LAYER, rope=Rope(x.half(), 16))),
        "q_norm.weight as": lambda: attend(layer=replace(LAYER, q_norm=NORM)),
        "cache.blocks as": lambda: attend(cache=replace(cache, blocks=cache.blocks[0])),
        "KV cache of float64": lambda: attend(cache=replace(cache, blocks=cache.blocks.double())),
        "block_tables as": lambda: attend(cache=replace(cache, block_tables=ints([0]))),
        "batch.positions as": lambda: attend(batch=batch.first(2)),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()


def test_capturing_does_not_import_torch_dynamo():
    """That import would add seconds to every start."""
    script = """
import sys, torch
from tailrace_kernels.cpu import CpuOps
from tailrace_kernels.ops import Batch
ops = CpuOps(1)
table = ops.pack(torch.ones(4, 4))
ids = torch.zeros(2, dtype=torch.int32)
ops.capture(lambda batch: ops.embed(torch.zeros_like(ids), table), Batch(ids, ids, ids))(2)
assert "torch._dynamo" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
