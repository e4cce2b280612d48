"""Moves small arrays between the host and the device without making the host wait."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike, NDArray
from torch import Tensor


def upload(values: ArrayLike, device: torch.device, dtype: DTypeLike = np.int32) -> Tensor:
    return staged(np.array(values, dtype), device).to(device, non_blocking=True)


def upload_into(target: Tensor, values: NDArray[Any]) -> None:
    """`target` must be contiguous, or torch would copy through a buffer and wait."""
    target.copy_(staged(values, target.device), non_blocking=True)


def staged(values: NDArray[Any], device: torch.device) -> Tensor:
    host = torch.from_numpy(values)
    # torch keeps a pool of pinned buffers, and reuses one only once its copy is done.
    return host.pin_memory() if device.type == "cuda" else host


def download(*tensors: Tensor) -> Callable[[], list[Any]]:
    """Start copying to the host. Return a function that waits, and gives each tensor as a list."""
    if not tensors[0].is_cuda:
        return lambda: [tensor.tolist() for tensor in tensors]
    copies = []
    for tensor in tensors:
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        copies.append(pinned.copy_(tensor, non_blocking=True))
    done = torch.cuda.current_stream().record_event()

    def wait() -> list[Any]:
        done.synchronize()
        return [copy.tolist() for copy in copies]

    return wait
