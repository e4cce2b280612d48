"""Rotary position embeddings (RoPE): the tables of angles that attention rotates Q and K by."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tailrace_kernels.params import MROPE_AXES, Rope
from tailrace_shared.errors import StartupError, first_line

# A kind that a later Transformers adds may depend on a batch's length, so it is not taken on trust.
ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "longrope", "llama3", "proportional")


def rope_parameters(config: Any) -> dict[str | None, dict[str, Any]]:
    """Return the parameters by layer type. If all layers have the same, their key is None."""
    parameters = getattr(config, "rope_parameters", None) or {}
    by_type = {key: value for key, value in parameters.items() if isinstance(value, dict)}
    if by_type or not parameters:
        return by_type
    return {None: parameters}


def check_rope(config: Any, *, allows_partial: bool, allows_layer_types: bool) -> None:
    """Refuse `rope_parameters` that the family's model in Transformers would not follow."""
    for layer_type, parameters in rope_parameters(config).items():
        if layer_type and not allows_layer_types:
            raise StartupError(
                f"rope_parameters for each type of layer are not supported in {config.model_type}"
            )
        rope_type = parameters.get("rope_type", "default")
        if rope_type not in ROPE_TYPES:
            raise StartupError(
                f"RoPE scaling {rope_type!r} is not supported: use a model with one of "
                f"{', '.join(ROPE_TYPES)}"
            )
        is_partial = parameters.get("partial_rotary_factor") not in (None, 1)
        if is_partial and rope_type != "proportional" and not allows_partial:
            raise StartupError(
                f"partial_rotary_factor is not supported in {config.model_type}: "
                "use a model without it"
            )


def layer_ropes(config: Any, max_positions: int, device: torch.device) -> list[Rope | None]:
    by_type = rope_parameters(config)
    if None in by_type:
        return [make_rope(config, None, max_positions, device)] * config.num_hidden_layers
    ropes = {}
    for layer_type in set(config.layer_types):
        if layer_type not in by_type:
            raise StartupError(f"rope_parameters in config.json has nothing for {layer_type}")
        ropes[layer_type] = make_rope(config, layer_type, max_positions, device)
    return [ropes[layer_type] for layer_type in config.layer_types]


def with_mrope(
    ropes: Sequence[Rope | None], sections: Sequence[int], *, is_interleaved: bool
) -> list[Rope | None]:
    """Share the angles among time, height and width. All the layers must have one RoPE."""
    rope = ropes[0]
    if rope is None:
        return list(ropes)
    if len(sections) < MROPE_AXES or not (is_interleaved or sum(sections) == rope.num_angles):
        raise StartupError(f"mrope_section {sections} does not divide {rope.num_angles} angles")
    if is_interleaved:
        axes = [0] * rope.num_angles
        for axis in range(1, MROPE_AXES):
            for angle in range(axis, min(MROPE_AXES * sections[axis], len(axes)), MROPE_AXES):
                axes[angle] = axis
    else:
        axes = [index % MROPE_AXES for index, size in enumerate(sections) for _ in range(size)]
    on_device = torch.tensor(axes, dtype=torch.int32, device=rope.table.device)
    return [replace(rope, axes=on_device)] * len(ropes)


def make_rope(
    config: Any, layer_type: str | None, max_positions: int, device: torch.device
) -> Rope | None:
    """It is computed in float32, as in training, because more precision would give other angles."""
    try:
        frequencies, factor = frequencies_of(config, layer_type, max_positions)
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        message = f"rope_parameters in config.json is not valid: {first_line(error)}"
        raise StartupError(message) from error
    dim = 2 * len(frequencies)
    frequencies = frequencies[frequencies != 0]  # proportional RoPE ends with zeros
    if not len(frequencies):
        return None
    angles = torch.arange(max_positions)[:, None] * frequencies
    table = torch.cat([angles.cos(), angles.sin()], dim=1) * factor
    return Rope(table.to(device), dim)


def frequencies_of(config: Any, layer_type: str | None, max_positions: int) -> tuple[Tensor, float]:
    """Return each angle's frequency, and the factor that multiplies its cosine and its sine."""
    parameters = rope_parameters(config)[layer_type]
    if layer_type and config.is_heterogeneous:
        config = config.per_layer_config[config.layer_types.index(layer_type)]
    rope_type = parameters.get("rope_type", "default")
    # Dynamic RoPE changes only past max_position_embeddings, where the context ends.
    if rope_type in ("default", "dynamic"):
        head_dim = getattr(config, "head_dim", None)
        head_dim = head_dim or config.hidden_size // config.num_attention_heads
        dim = int(head_dim * (parameters.get("partial_rotary_factor") or 1))
        return 1.0 / parameters["rope_theta"] ** (torch.arange(0, dim, 2) / dim), 1.0
    # Transformers chooses longrope's factors by each batch's length. Here the context does, once.
    compute = ROPE_INIT_FUNCTIONS[rope_type]
    frequencies, factor = compute(config, seq_len=max_positions, layer_type=layer_type)
    return frequencies, factor
