"""Tile sizes, which come from a table for each GPU architecture."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from tailrace_kernels.ops import BackendError

TABLES = Path(__file__).with_name("tile_tables")
TABLE_VERSION = 1
FALLBACK_ARCH = 89  # its tiles need the least shared memory
MAX_REGISTERS = 255  # of a thread
REGISTERS_PER_LANE = 2048  # a multiprocessor's 65,536, over the 32 lanes of a warp


class Tile(NamedTuple):
    """What one program computes at a time, and how it is compiled.

    | Kernel     | m                    | n                | k                       |
    | attention  | pairs of token, head | keys at a time   | keys in a span          |
    | product    | tokens               | outputs          | inputs at a time        |
    | recurrence | tokens at a time     | columns of state | 0                       |
    """

    m: int
    n: int
    k: int
    warps: int
    stages: int
    # So many programs are meant to share a multiprocessor, and keys or inputs are split until they
    # do. With 0, nothing is split.
    occupancy: int

    @property
    def options(self) -> dict[str, int]:
        # Left to guess the occupancy, the assembler would spill registers to raise it.
        registers = min(MAX_REGISTERS, REGISTERS_PER_LANE // (self.warps * max(1, self.occupancy)))
        return {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": registers}


@dataclass(frozen=True)
class TileTable:
    tiles: Mapping[str, Tile]
    multiprocessors: int
    tuned_on: str | None = None  # the name of the card, if the tiles were measured

    @classmethod
    def load(cls, arch: int, multiprocessors: int) -> "TileTable":
        if table_path(arch).exists():
            return cls.read(table_path(arch), multiprocessors)
        return replace(cls.read(table_path(FALLBACK_ARCH), multiprocessors), tuned_on=None)

    @classmethod
    def read(cls, path: Path, multiprocessors: int) -> "TileTable":
        stored = json.loads(path.read_bytes())
        if stored["version"] != TABLE_VERSION:
            raise BackendError(f"{path} has version {stored['version']}, not {TABLE_VERSION}")
        tiles = {name: Tile(**fields) for name, fields in stored["tiles"].items()}
        return cls(tiles, multiprocessors, stored["tuned_on"])

    def to_json(self) -> str:
        """It has a line for each tile, so that a change is easy to read."""
        lines = [f'    "{name}": {json.dumps(tile._asdict())}' for name, tile in self.tiles.items()]
        head = f'  "version": {TABLE_VERSION},\n  "tuned_on": {json.dumps(self.tuned_on)},\n'
        return "{\n" + head + '  "tiles": {\n' + ",\n".join(lines) + "\n  }\n}\n"


def table_path(arch: int) -> Path:
    """`arch` is 90 for compute capability 9.0."""
    return TABLES / f"sm_{arch}.json"
