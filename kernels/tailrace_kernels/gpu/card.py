"""What the back end needs to know of a GPU."""

from typing import NamedTuple

import torch

from tailrace_kernels.ops import BackendError

MIN_ARCH = 80  # on older cards Triton uses no tensor cores, and attention spills its registers
MIN_ARCH_FOR_FP8 = 89


class Card(NamedTuple):
    name: str
    arch: int  # 90 for compute capability 9.0
    multiprocessors: int

    @classmethod
    def of(cls, device: torch.device) -> "Card":
        if device.type != "cuda":
            return cls("interpreted", arch=90, multiprocessors=2)
        found = torch.cuda.get_device_properties(device)
        return cls(found.name, 10 * found.major + found.minor, found.multi_processor_count)

    def require(self, arch: int, what: str, advice: str) -> None:
        if self.arch < arch:
            raise BackendError(
                f"{what} needs compute capability {arch / 10}, and {self.name} has "
                f"{self.arch / 10}: {advice}"
            )

    def check_age(self) -> None:
        self.require(MIN_ARCH, "the GPU back end", "use an Ampere or newer card, or --backend cpu")
