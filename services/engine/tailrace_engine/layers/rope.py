"""The table of rotary position embeddings."""

import math
from typing import Any

import torch
from torch import Tensor

from tailrace_shared.errors import StartupError

SCALINGS = ("default", "linear", "llama3")


def check_rope(parameters: dict[str, Any]) -> None:
    if any(isinstance(value, dict) for value in parameters.values()):
        raise StartupError("rope_parameters for each type of layer are not supported")
    if (kind := parameters.get("rope_type", "default")) not in SCALINGS:
        raise StartupError(
            f"RoPE scaling {kind!r} is not supported: use a model with one of {', '.join(SCALINGS)}"
        )
    if parameters.get("partial_rotary_factor", 1) != 1:
        raise StartupError("partial_rotary_factor is not supported: use a model without it")


def rope_table(parameters: dict[str, Any], head_dim: int, positions: int) -> Tensor:
    """In float32 throughout, as in training: more precision would give other angles."""
    frequencies = 1.0 / parameters["rope_theta"] ** (torch.arange(0, head_dim, 2) / head_dim)
    kind = parameters.get("rope_type")
    if kind == "linear":
        frequencies = frequencies / parameters["factor"]
    elif kind == "llama3":
        frequencies = llama3_frequencies(frequencies, parameters)
    angles = torch.arange(positions)[:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def llama3_frequencies(frequencies: Tensor, parameters: dict[str, Any]) -> Tensor:
    """Slow the waves that turn few times within the trained context, and keep the fast ones."""
    turns = parameters["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return torch.lerp(frequencies / parameters["factor"], frequencies, kept)
