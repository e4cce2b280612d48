"""The first half of --tune: compiles the tiles to try, in parallel, so that timing need not."""

from functools import partial

from tests.gpu.stages import tune


def compile_candidates(target, name, benchmarks):
    works = [benchmark.make_work() for benchmark in benchmarks]
    tiles = tune.candidates(name, target.tiles().tiles[name])
    usable = [tile for tile in tiles if tune.try_tile(target, name, tile, works)]
    return {"tiles": len(tiles), "that fit": len(usable)}


def cases(target):
    for name, benchmarks in tune.benchmarks_by_tile(target).items():
        yield name, partial(compile_candidates, target, name, benchmarks)
