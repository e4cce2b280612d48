"""Applies --hf-overrides to a model's config."""

from typing import Any


def overridden(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """A nested config, such as text_config, keeps its other keys. Other values are replaced."""
    result = config | overrides
    for key, value in overrides.items():
        if (
            key.endswith("_config")
            and isinstance(config.get(key), dict)
            and isinstance(value, dict)
        ):
            result[key] = overridden(config[key], value)
    # RoPE has an older and a newer spelling, and the overrides may use the one that the file lacks.
    if "rope_parameters" in overrides:
        result.pop("rope_scaling", None)
    own_rope = config.get("rope_parameters")
    if isinstance(own_rope, dict) and "rope_theta" in own_rope:
        new_rope = overrides.get("rope_parameters") or overrides.get("rope_scaling")
        theta = {"rope_theta": overrides.get("rope_theta", own_rope["rope_theta"])}
        kept = {key: value for key, value in own_rope.items() if key == "partial_rotary_factor"}
        rope = kept | theta | new_rope if isinstance(new_rope, dict) else own_rope | theta
        result["rope_parameters"] = rope
        result.pop("rope_scaling", None)
    return result
