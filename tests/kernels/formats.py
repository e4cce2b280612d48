"""Random quantized matrices, with the fields that each kind of checkpoint has."""

import torch

from tailrace_kernels.quantized_weight import CODE_BITS, NO_INPUT, QuantizedWeight

E4M3 = torch.float8_e4m3fn
TWO_LEVELS = {"block_size": 256, "multipliers": torch.int8}
FORMATS = {
    "Q4_0": {"kind": "int4", "zero": 8},
    "Q5_1": {"kind": "int5", "mins": True},
    "Q8_0": {"kind": "int8"},
    "Q2_K": {"kind": "int4", "group_size": 16, "mins": True, **TWO_LEVELS},
    "Q4_K": {"kind": "int4", "mins": True, **TWO_LEVELS},
    "Q6_K": {"kind": "int6", "group_size": 16, "zero": 32, **TWO_LEVELS},
    "IQ4_XS": {"kind": "iq4", **TWO_LEVELS},
    "AWQ": {"kind": "int4", "block_size": 128, "zeros": True},
    "GPTQ 8 desc_act": {"kind": "int8", "block_size": 64, "zeros": True, "input_order": True},
    "FP8": {"kind": "fp8", "block_size": 128, "scales": torch.float32},
    "MXFP4": {"kind": "fp4", "scales": torch.bfloat16},
    "NVFP4": {
        "kind": "fp4",
        "group_size": 16,
        "block_size": 256,
        "scales": torch.float32,
        "multipliers": E4M3,
    },
    "column scales": {"kind": "int5", "zero": 16, "input_scales": True, **TWO_LEVELS},
}


def random_quantized(name, outputs, inputs, dtype=torch.float32):
    """Its outputs are about as large as its inputs."""
    fields = {"group_size": 32, "block_size": 32, "scales": torch.float16} | FORMATS[name]
    bits = CODE_BITS[fields["kind"]]
    columns = inputs + -inputs % fields["group_size"]
    by_block = outputs, -(-columns // fields["block_size"])
    by_group = outputs, columns // fields["group_size"]
    codes = torch.randint(1 << bits, (outputs, columns), dtype=torch.uint8)
    if fields["kind"] == "fp8":
        codes[codes & 127 == 127] = 1  # in place of NaN
    scale_type = fields["scales"]
    fields["scales"] = torch.randn(by_block)
    if "zeros" in fields:
        fields["zeros"] = torch.randint(16, by_block).to(scale_type)
    if "mins" in fields:
        fields["mins"] = fields["scales"] * torch.rand(by_block) * (1 << bits)
    if fields.get("multipliers") == E4M3:
        fields["multipliers"] = (8 * torch.rand(by_group) ** 4 + 1e-3).to(E4M3)
    elif "multipliers" in fields:
        fields["multipliers"] = torch.randint(-60, 60, by_group, dtype=torch.int8)
        if "mins" in fields:
            fields["min_multipliers"] = torch.randint(60, by_group, dtype=torch.int8)
    if "input_order" in fields:
        order = torch.randperm(columns, dtype=torch.int32)
        fields["input_order"] = order.where(order < inputs, NO_INPUT)
    if "input_scales" in fields:
        fields["input_scales"] = torch.rand(columns) + 0.5
    weight = QuantizedWeight(inputs=inputs, dtype=dtype, codes=codes, **fields)
    size = weight[:64].restore().square().mean().sqrt().clamp(min=1e-3) * inputs**0.5
    return weight.changed(["scales", "mins"], lambda tensor: (tensor / size).to(scale_type))


def exact_inputs(tokens, weight):
    """Each group's largest is 127, so rounding to 8 bits changes none, and to 16 next to none."""
    columns = torch.randint(-127, 128, (tokens, weight.codes.shape[1])).float()
    order = torch.arange(columns.shape[1]) if weight.input_order is None else weight.input_order
    columns[:, ::16] = 127
    if weight.input_scales is not None:
        columns /= weight.input_scales
    is_used = (order >= 0) & (order < weight.inputs)
    x = torch.zeros(tokens, weight.inputs)
    x[:, order[is_used]] = columns[:, is_used] / 64
    return x
