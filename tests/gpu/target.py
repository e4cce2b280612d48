"""Where the check runs, and what its cases share."""

from dataclasses import replace
from typing import NamedTuple

import torch

from tailrace_kernels.gpu.backend import TritonOps
from tailrace_kernels.gpu.card import MIN_ARCH_FOR_FP8, Card
from tailrace_kernels.gpu.tiles import TileTable
from tailrace_kernels.ops import BackendError

FP8 = torch.float8_e4m3fn
# Of the relative norm. One rounding to bfloat16 costs about 0.002, and one to float16 0.0002.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


class SkippedError(Exception):
    """The case needs something that this machine lacks."""


class Target(NamedTuple):
    device: torch.device
    card: Card
    is_tiny: bool

    @classmethod
    def find(cls, *, is_rehearsal):
        device = torch.device("cpu") if is_rehearsal else torch.device("cuda", 0)
        return cls(device, Card.of(device), is_tiny=is_rehearsal)

    @property
    def is_rehearsal(self):
        return self.device.type != "cuda"

    def pick(self, real, tiny):
        return tiny if self.is_tiny else real

    def tiles(self):
        return TileTable.load(self.card.arch, self.card.multiprocessors)

    def short_spans(self, multiprocessors=2):
        """Return the table with spans so short that contexts of a few tokens are split."""
        table = self.tiles()
        tiles = {
            name: tile._replace(n=16, k=16) if is_attention(name) else tile
            for name, tile in table.tiles.items()
        }
        return replace(table, tiles=tiles, multiprocessors=multiprocessors)

    def ops(self, **options):
        return TritonOps(self.device, **options)

    def library_ops(self, name):
        try:
            return self.ops(attention_library=name)
        except BackendError as error:
            raise SkippedError(str(error)) from error

    @property
    def has_fp8(self):
        return self.card.arch >= MIN_ARCH_FOR_FP8

    def require_fp8(self):
        if not self.has_fp8:
            raise SkippedError(f"{self.card.name} has no fp8")


def is_attention(tile_name):
    return tile_name.endswith(("_128", "_256", "_512", "_latent", "attention_float32"))


def relative_error(got, want, *, by_row=False):
    """Return |got - want| / |want|, of the whole or of the worst row."""
    assert got.shape == want.shape, f"the shape is {list(got.shape)}, not {list(want.shape)}"
    dim = -1 if by_row else None
    want = want.cpu().double()
    errors = (got.cpu().double() - want).norm(dim=dim) / want.norm(dim=dim)
    return errors.max().item()


def assert_close(got, want, tolerance, *, by_row=False):
    """NaN never passes. It returns the error."""
    error = relative_error(got, want, by_row=by_row)
    assert error <= tolerance, f"the relative error is {error:.3g}, and {tolerance:g} is allowed"
    return error
