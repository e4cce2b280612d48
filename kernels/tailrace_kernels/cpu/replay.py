"""Records a forward pass once, so that each step replays it with almost no Python.

Recording computes nothing. Each `Ops` call appends a kernel and its tensors' addresses to a native
program. A replay runs that program on the first rows of those same tensors. A plain torch op in the
model would run once, on meaningless values, and be missing from every replay, so it raises.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import _tailrace_cpu as native
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from tailrace_kernels.memory import Scratch

ALLOCATING_OPS = {"aten::empty", "aten::empty_like", "aten::new_empty"}
ZEROING_OPS = {"aten::zeros", "aten::zeros_like", "aten::new_zeros"}


class CaptureError(RuntimeError):
    """A forward pass did something that a replay could not repeat."""


class Recording:
    """The steps of a forward pass over at most `num_tokens` tokens."""

    def __init__(self, device: Any, num_tokens: int) -> None:
        self.scratch = Scratch()
        self._device = device
        self._num_tokens = num_tokens
        self._program = native.Program(device)
        self._steps: list[Callable[[int], object]] = [self._program.run]
        self._kept_alive: list[object] = []

    def program_for(self, num_tokens: int) -> Any:
        """Return the native program that an op on `num_tokens` rows must be appended to."""
        self.check_rows(num_tokens)
        return self._program

    def add_callback(self, callback: Callable[..., object], tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            self.check_rows(len(tensor))
        self._program = native.Program(self._device)
        self._steps.append(partial(call_on_first_rows, callback, tensors))
        self._steps.append(self._program.run)

    def keep_alive(self, owner: object) -> None:
        """Hold an object whose memory a program points to.

        Tensors in `scratch` are not held, so that later ops of the pass can reuse their buffers.
        """
        if not (isinstance(owner, Tensor) and self.scratch.owns(owner)):
            self._kept_alive.append(owner)

    def check_rows(self, rows: int) -> None:
        if rows != self._num_tokens:
            raise CaptureError(
                f"the CPU replay needs a row for each token, but a tensor has {rows} rows "
                f"in a batch of {self._num_tokens} tokens"
            )

    def replay(self, result: Tensor, num_tokens: int) -> Tensor:
        if not 0 <= num_tokens <= self._num_tokens:
            raise ValueError(f"cannot replay {num_tokens} tokens of a batch of {self._num_tokens}")
        for step in self._steps:
            step(num_tokens)
        return result[:num_tokens]


def call_on_first_rows(
    callback: Callable[..., object], tensors: Sequence[Tensor], count: int
) -> None:
    callback(*(tensor[:count] for tensor in tensors))


class TorchOpGuard(TorchDispatchMode):
    """Raises on any torch op other than a view, or a new tensor that is empty or zero.

    `Tensor.tolist` and `Tensor.numpy` bypass torch's dispatcher, so the guard cannot see them.
    """

    def __init__(self, recording: Recording) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._recording = recording

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first op imports torch._dynamo, which takes seconds

    def __torch_dispatch__(
        self,
        func: Any,
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name = func.name().partition(".")[0]
        if not (func.is_view or name in ALLOCATING_OPS or name in ZEROING_OPS):
            raise cannot_record(name)
        result = func(*args, **(kwargs or {}))
        # Under inference_mode, `reshape`, `contiguous` and `to` count as views even when they copy.
        if func.is_view and not shares_memory(result, args[0]):
            raise cannot_record(name)
        if name in ZEROING_OPS:
            self._recording.add_callback(torch.zero_, [result])
        return result


def shares_memory(views: Tensor | Sequence[Tensor], base: Tensor) -> bool:
    view = views if isinstance(views, Tensor) else views[0]
    return view.untyped_storage().data_ptr() == base.untyped_storage().data_ptr()


def cannot_record(name: str) -> CaptureError:
    return CaptureError(
        f"the CPU replay cannot record the torch op {name}: in a model's forward pass, "
        "use a method of Ops, or run the op inside Ops.host_callback"
    )
