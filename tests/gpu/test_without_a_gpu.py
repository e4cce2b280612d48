"""Tests of the GPU's kernels and graphs on a CPU. conftest.py turns Triton's interpreter on."""

import random
from unittest.mock import patch

import pytest
import torch
from triton.runtime.interpreter import InterpreterBuilder

from tailrace_engine.layers.shard import Shard
from tailrace_engine.models.loader import load_model
from tailrace_kernels.cpu import CpuOps
from tailrace_kernels.gpu import graphs
from tailrace_kernels.gpu.backend import TritonOps
from tailrace_kernels.gpu.tiles import TABLES, TileTable
from tailrace_kernels.ops import SamplingTable
from tailrace_kernels.reference import ReferenceOps
from tests.gpu import engine, formats, interpreter, odd_shapes
from tests.gpu.target import Target
from tests.kernels.cases import ints
from tests.kernels.formats import FORMATS
from tests.support.checkpoints import find, save
from tests.support.engines import all_logits

TARGET = Target.find(is_rehearsal=True)
CPU = TARGET.device
DTYPES = torch.float16, torch.float32, torch.bfloat16
NUM_SEEDS = {
    odd_shapes.check_attention: 7,
    odd_shapes.check_linear: 6,
    odd_shapes.check_image_attention: 4,
}
VOCAB_SIZE = 9000
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def like_a_gpu():
    with interpreter.like_a_gpu():
        yield


def checks_and_seeds():
    for check in odd_shapes.CHECKS:
        for seed in range(NUM_SEEDS.get(check, 5)):
            yield check, seed


@pytest.mark.parametrize(("check", "seed"), list(checks_and_seeds()))
def test_kernels_match_the_reference(check, seed):
    torch.manual_seed(seed)
    check(TARGET, DTYPES[seed % 3], seed)


@pytest.mark.parametrize(("seed", "name"), list(enumerate(FORMATS)))
def test_every_quantized_format_matches_the_reference(seed, name):
    torch.manual_seed(seed)
    formats.check_format(TARGET, DTYPES[seed % 3], name)


def test_experts_may_mix_formats_and_reorder_their_inputs():
    torch.manual_seed(0)
    formats.check_mixed_experts(TARGET, torch.bfloat16)


def test_the_engine_gives_the_references_tokens(tmp_path):
    got = engine.traffic(save(tmp_path, "qwen3"), TritonOps(CPU), 5, overlap=1)
    assert got == engine.traffic(tmp_path, ReferenceOps(), 5)


@pytest.mark.parametrize("family", ["qwen3.5-moe", "gemma4-shared-kv", "deepseek-v3", "granite4"])
def test_a_family_gives_the_references_logits(tmp_path, family):
    checkpoint = find(save(tmp_path, family))
    tokens = [5, 200, 7, 31, 9]
    got = all_logits(load_model(checkpoint, TritonOps(CPU)), tokens, chunk=3, eager=True)
    want = all_logits(load_model(checkpoint, ReferenceOps()), tokens)
    torch.testing.assert_close(got, want, atol=1e-3, rtol=0)


class PaddedOps(CpuOps):
    """The GPU's padding and fixed buffers, around the CPU kernels, which are quick here."""

    padded = TritonOps.padded
    capture = TritonOps.capture


@pytest.mark.parametrize("family", ["mistral", "gpt2", "qwen3.5-moe", "lfm2", "gemma4-shared-kv"])
def test_overlap_and_padded_buffers_give_the_plain_loops_tokens(tmp_path, family):
    plain = engine.traffic(save(tmp_path, family), CpuOps(1), 40)
    with patch.object(graphs, "record", lambda passes, _: passes):
        assert engine.traffic(tmp_path, PaddedOps(1), 40, overlap=1, eager=False) == plain


def test_batches_are_padded_to_a_few_sizes():
    sizes = {1: 1, 2: 2, 3: 4, 8: 8, 9: 16, 250: 256, 257: 288, 961: 1024, 1025: 1025}
    assert {count: graphs.bucket(count) for count in sizes} == sizes


@pytest.mark.parametrize("shard", [Shard(), Shard(0, 2), Shard(1, 2)])
def test_the_output_head_is_aligned(tiny, shard):
    model = load_model(find(tiny), TritonOps(CPU), shard=shard)
    assert model.lm_head.weight.outputs == {1: 384, 2: 256}[shard.size]


def test_every_table_has_the_same_tiles_and_is_written_as_tuning_writes_it():
    tables = {path: TileTable.read(path, multiprocessors=1) for path in TABLES.glob("*.json")}
    assert len({tuple(table.tiles) for table in tables.values()}) == 1
    for path, table in tables.items():
        assert table.to_json() == path.read_text()
    assert TileTable.load(123, multiprocessors=1).tiles == tables[TABLES / "sm_89.json"].tiles


def sample_and_count_passes(logits, temperature=1.0, top_p=1.0, top_k=0):
    """Return the tokens, the reference's, and how many times a row was read, on average."""
    count = len(logits)
    table = SamplingTable(
        *(torch.full((count,), value) for value in (temperature, top_p, 0.0)),
        top_k=ints([top_k] * count),
        seed=torch.arange(count),
    )
    rows = ints(range(count))
    load = InterpreterBuilder.create_masked_load
    num_read = 0

    def count_and_load(builder, pointers, mask, *others):
        nonlocal num_read
        num_read += mask.data.sum()
        return load(builder, pointers, mask, *others)

    with patch.object(InterpreterBuilder, "create_masked_load", count_and_load):
        tokens = TritonOps(CPU).sample(logits, table, rows, rows)
    want = ReferenceOps().sample(logits, table, rows, rows)
    return tokens.tolist(), want.tolist(), num_read / logits.numel()


@pytest.mark.parametrize(
    ("options", "max_passes"),
    [
        ({"temperature": 0.0}, 1.1),
        ({}, 2.1),
        ({"top_p": 0.9}, 3.6),
        ({"top_k": 40}, 2.1),
        ({"top_k": 40, "top_p": 0.5}, 2.1),
    ],
)
def test_the_sampler_reads_the_vocabulary_a_few_times(options, max_passes):
    torch.manual_seed(0)
    got, want, passes = sample_and_count_passes(torch.randn(12, VOCAB_SIZE) * 3, **options)
    assert got == want
    assert passes < max_passes


@pytest.mark.parametrize("seed", range(6))
def test_the_sampler_keeps_ties_and_takes_any_top_k(seed):
    torch.manual_seed(seed)
    logits = torch.randint(-4, 4, (3, VOCAB_SIZE)).float()
    options = {"top_k": [0, 7, 5000][seed % 3], "top_p": random.Random(seed).choice([0.2, 0.7])}
    got, want, _ = sample_and_count_passes(logits, **options)
    assert got == want


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_broken_logits_still_give_a_token(value):
    logits = torch.full((1, 300), value)
    table = SamplingTable(*torch.tensor([[1.0], [0.5], [0.0]]), ints([3]), torch.tensor([1]))
    assert 0 <= TritonOps(CPU).sample(logits, table, ints([0]), ints([0])).item() < 300
