"""Rotary position embeddings (RoPE): the table of angles that attention rotates Q and K by."""

import math
from typing import Any

import torch
from torch import Tensor

from tailrace_shared.errors import StartupError

ROPE_TYPES = ("default", "linear", "llama3")


def check_rope(parameters: dict[str, Any]) -> None:
    """Refuse the `rope_parameters` of a config that `rope_table` would not follow."""
    if any(isinstance(value, dict) for value in parameters.values()):
        raise StartupError("rope_parameters for each type of layer are not supported")
    rope_type = parameters.get("rope_type", "default")
    if rope_type not in ROPE_TYPES:
        raise StartupError(
            f"RoPE scaling {rope_type!r} is not supported: use a model with one of "
            f"{', '.join(ROPE_TYPES)}"
        )
    if parameters.get("partial_rotary_factor", 1) != 1:
        raise StartupError("partial_rotary_factor is not supported: use a model without it")


def rope_table(parameters: dict[str, Any], head_dim: int, max_positions: int) -> Tensor:
    """Return [max_positions, head_dim]: each position's cosines, and then its sines.

    It is computed in float32, as in training, because more precision would give other angles.
    """
    frequencies = 1.0 / parameters["rope_theta"] ** (torch.arange(0, head_dim, 2) / head_dim)
    rope_type = parameters.get("rope_type")
    if rope_type == "linear":
        frequencies = frequencies / parameters["factor"]
    elif rope_type == "llama3":
        frequencies = llama3_frequencies(frequencies, parameters)
    angles = torch.arange(max_positions)[:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def llama3_frequencies(frequencies: Tensor, parameters: dict[str, Any]) -> Tensor:
    """Divide the low frequencies by `factor`, keep the high ones, and blend those between."""
    cycles = parameters["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    low = parameters["low_freq_factor"]
    high = parameters["high_freq_factor"]
    unscaled_share = ((cycles - low) / (high - low)).clamp(0, 1)
    return torch.lerp(frequencies / parameters["factor"], frequencies, unscaled_share)
