"""The second half of --tune: times each tile's neighbours, and writes the best to the table.

One run takes one step from each tile, so run it again until nothing changes. The tiles of
--deterministic are left alone, because they decide its bits.
"""

import math
import sys
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

from triton.compiler.errors import CompilationError
from triton.runtime.errors import OutOfResources, PTXASError
from triton.runtime.jit import JITFunction

from tailrace_kernels.gpu.kernels.matmul import PIECE
from tailrace_kernels.gpu.launch import MIN_TENSOR_CORE_SIDE
from tailrace_kernels.gpu.tiles import TileTable, table_path
from tests.gpu.benchmarks import DTYPE, all_benchmarks
from tests.gpu.results import Results
from tests.gpu.target import TOLERANCES, is_attention, relative_error
from tests.gpu.timing import beyond_the_cache, replay_seconds

MIN_SPEED_UP = 1.02  # less than this may be noise
MAX_SIDE = 256


def benchmarks_by_tile(target):
    by_tile = defaultdict(list)
    for benchmark in all_benchmarks(target):
        if benchmark.tile:
            by_tile[benchmark.tile].append(benchmark)
    return by_tile


def candidates(name, tile):
    """Return the tiles that differ from `tile` by one step in one field."""
    # Attention's loads go through the block table, so one more block in flight takes two stages.
    stage_step = 2 if is_attention(name) else 1
    steps = {field: [value // 2, value * 2] for field, value in tile._asdict().items()}
    steps["stages"] = [tile.stages - stage_step, tile.stages + stage_step]
    if tile.occupancy:
        steps["occupancy"] = [max(1, tile.occupancy - 1), tile.occupancy + 1]
    neighbours = [tile._replace(**{field: value}) for field in steps for value in steps[field]]
    return [each for each in dict.fromkeys(neighbours) if each != tile and is_valid(name, each)]


def is_valid(name, tile):
    if name == "stepwise_recurrence":
        return tile.m == 1 and tile.stages == 1 and 1 <= tile.warps <= 8 and 8 <= tile.n <= 128
    if not all(MIN_TENSOR_CORE_SIDE <= side <= MAX_SIDE for side in (tile.m, tile.n)):
        return False
    if not (2 <= tile.warps <= 8 and tile.stages >= 2):
        return False
    if name.startswith("tiled_"):
        return True
    if is_attention(name):
        return tile.k >= tile.n
    return tile.k >= (32 if name.endswith("plain") else PIECE.value)


def with_tile(table, name, tile):
    return replace(table, tiles={**table.tiles, name: tile})


@contextmanager
def spill_counts():
    """Yield a list, which gains the spilled registers of each kernel that is launched."""
    counts = []
    run = JITFunction.run

    def run_and_count(*arguments, **named):
        kernel = run(*arguments, **named)
        counts.append(kernel.n_spills)
        return kernel

    with patch.object(JITFunction, "run", run_and_count):
        yield counts


def try_tile(target, name, tile, works):
    """Return each workload's result, or None if the tile does not fit the card."""
    ops = target.ops(tiles=with_tile(target.tiles(), name, tile))
    try:
        with spill_counts() as counts:
            outputs = [work.bind(ops)() for work in works]
    except (CompilationError, OutOfResources, PTXASError):
        return None
    return None if any(counts) else outputs


def tune_tile(target, name, benchmarks):
    all_works = [beyond_the_cache(target, benchmark.make_work) for benchmark in benchmarks]
    first_works = [works[0] for works in all_works]
    current = target.tiles().tiles[name]
    expected = [work.bind(target.ops())() for work in first_works]

    def mean_seconds(tile):
        ops = target.ops(tiles=with_tile(target.tiles(), name, tile))
        times = [replay_seconds(target, [work.bind(ops) for work in works]) for works in all_works]
        return math.prod(times) ** (1 / len(times))

    times = {current: mean_seconds(current)}
    for tile in candidates(name, current):
        outputs = try_tile(target, name, tile, first_works)
        if outputs:
            for got, want in zip(outputs, expected, strict=True):
                error = relative_error(got, want)
                assert error <= TOLERANCES[DTYPE], f"{tile} changes the result by {error:.3g}"
            times[tile] = mean_seconds(tile)
    for tile, seconds in times.items():
        print(f"{tile}: {seconds * 1e6:.1f} microseconds", file=sys.stderr)
    best = min(times, key=times.get)
    if times[current] / times[best] < MIN_SPEED_UP:
        best = current
    write_tile(target, name, best)
    return {"tried": len(times), "best": str(best), "speed-up": times[current] / times[best]}


def write_tile(target, name, tile):
    """A copy goes beside the results. A rehearsal writes only that, since its times are void."""
    own_path = table_path(target.card.arch)
    copy_path = Path(Results.from_environment().folder, own_path.name)
    table = target.tiles()
    if target.is_rehearsal and copy_path.exists():
        table = TileTable.read(copy_path, table.multiprocessors)
    text = replace(with_tile(table, name, tile), tuned_on=target.card.name).to_json()
    copy_path.write_text(text)
    if not target.is_rehearsal:
        own_path.write_text(text)


def cases(target):
    for name, benchmarks in benchmarks_by_tile(target).items():
        yield name, partial(tune_tile, target, name, benchmarks)
