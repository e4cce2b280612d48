"""Gives each of a model's engines GPUs of its own."""

import os

import torch

from tailrace_engine.settings import EngineSettings
from tailrace_shared.errors import StartupError

VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"


def select_gpus(settings: EngineSettings, replica: int) -> None:
    """Hide all other GPUs from this process and its ranks. CUDA must not have started yet."""
    if settings.data_parallel_size == 1 and not settings.device_ids:
        return
    # Counting does not start CUDA.
    num_visible = torch.cuda.device_count() if settings.backend in ("auto", "triton") else 0
    if not num_visible:
        if settings.device_ids:
            raise StartupError("--device-ids names GPUs, but none is in use: leave it out")
        return
    visible = split(os.environ.get(VISIBLE_DEVICES)) or [str(each) for each in range(num_visible)]
    devices = visible[:num_visible]
    if settings.device_ids:
        devices = [find_gpu(name, devices) for name in split(settings.device_ids)]
    per_engine = settings.tensor_parallel_size
    needed = settings.data_parallel_size * per_engine
    if len(set(devices)) < needed:
        raise StartupError(
            f"--data-parallel-size times --tensor-parallel-size needs {needed} GPUs, and there "
            f"are {len(set(devices))}"
        )
    first = replica * per_engine
    os.environ[VISIBLE_DEVICES] = ",".join(devices[first : first + per_engine])


def find_gpu(name: str, visible: list[str]) -> str:
    """As in vLLM, a number counts among the visible GPUs. Any other name is a UUID."""
    if not name.isdecimal():
        return name
    if int(name) >= len(visible):
        raise StartupError(f"--device-ids names GPU {name}, but only {len(visible)} are visible")
    return visible[int(name)]


def split(names: str | None) -> list[str]:
    return [name.strip() for name in (names or "").split(",") if name.strip()]
