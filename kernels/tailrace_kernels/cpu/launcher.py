"""Hands tensors' addresses to the native kernels, and runs or records each call."""

from collections.abc import Callable
from typing import Any

import _tailrace_cpu as native
import torch
from torch import Tensor

from tailrace_kernels.cpu.packing import Panels, PanelStack
from tailrace_kernels.cpu.replay import Recording
from tailrace_kernels.memory import Scratch
from tailrace_kernels.ops import dtype_name


class Launcher:
    """The methods that take a tensor check it first. An absent tensor has the address 0."""

    def __init__(self, device: Any) -> None:
        self.device = device
        self.recording: Recording | None = None
        self._scratch = Scratch()

    def __call__(self, kernel: Callable[..., None], *, out: Tensor, **arguments: object) -> Tensor:
        """Run a kernel now, or append it to the pass that is being recorded."""
        tokens = out.shape[0]
        self._keep_alive(out)
        if self.recording:
            kernel(self.recording.program_for(tokens), out=out.data_ptr(), **arguments)
        else:
            program = native.Program(self.device)
            kernel(program, out=out.data_ptr(), **arguments)
            program.run(tokens)
        return out

    def new_output(self, tokens: int, width: int) -> Tensor:
        scratch = self.recording.scratch if self.recording else self._scratch
        return scratch.take(tokens, width)

    def handle(self, weight: Panels | PanelStack) -> Any:
        self._keep_alive(weight)
        return weight.handle

    def address(
        self,
        name: str,
        tensor: Tensor | None,
        shape: tuple[int, ...],
        dtype: torch.dtype = torch.float32,
    ) -> int:
        if tensor is None:
            return 0
        check_shape(name, tensor, shape, dtype)
        if not tensor.is_contiguous():
            raise ValueError(f"the CPU kernels need {name} to be contiguous")
        self._keep_alive(tensor)
        return tensor.data_ptr()

    def ints(self, name: str, tensor: Tensor | None, count: int) -> int:
        return self.address(name, tensor, (count,), torch.int32)

    def view(
        self,
        name: str,
        tensor: Tensor | None,
        shape: tuple[int, ...],
        dtype: torch.dtype = torch.float32,
    ) -> tuple[int, int]:
        """Return the address and the stride of a tensor that may have gaps between its rows."""
        if tensor is None:
            return 0, 0
        check_shape(name, tensor, shape, dtype)
        if not tensor[:1].is_contiguous():
            raise ValueError(f"the CPU kernels need each row of {name} to be contiguous")
        self._keep_alive(tensor)
        return tensor.data_ptr(), tensor.stride(0)

    def _keep_alive(self, owner: object) -> None:
        if self.recording:
            self.recording.keep_alive(owner)


def check_shape(name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    if tensor.shape != shape or tensor.dtype != dtype or not tensor.is_cpu:
        raise ValueError(
            f"the CPU kernels need {name} as {dtype_name(dtype)} {list(shape)} on the CPU, "
            f"not {dtype_name(tensor.dtype)} {list(tensor.shape)} on {tensor.device}"
        )
