"""Quantized checkpoints, each beside a plain one with the weights that its own library unpacks.

A packer takes a matrix's name and values. It returns the tensors to store, and what they mean.
"""

import json
import shutil
from typing import ClassVar

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.entrypoints.convert import AutoAWQConverter, ModelOptNvfp4Converter
from compressed_tensors.quantization import (
    QuantizationConfig,
    initialize_module_for_quantization,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from torch.nn import functional
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support.checkpoints import edit_json


def is_projection(name):
    return name.endswith(("_proj.weight", ".w1.weight", ".w2.weight", ".w3.weight"))


def save_pair(plain, root, packer_of, config):
    """`packer_of` takes a tensor's name, and returns None to leave it. Return the two folders."""
    stored = {}
    unpacked = {}
    for name, tensor in load_file(plain / "model.safetensors").items():
        packer = packer_of(name)
        tensors, unpacked[name] = packer(name, tensor) if packer else ({name: tensor}, tensor)
        stored |= tensors
    folders = root / "quantized", root / "unpacked"
    for folder, tensors in zip(folders, (stored, unpacked), strict=True):
        shutil.copytree(plain, folder)
        tensors = {name: tensor.detach().contiguous().clone() for name, tensor in tensors.items()}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit_json(folders[0] / "config.json", quantization_config=config)
    return folders


def named(name, tensors):
    return {name.removesuffix("weight") + key: tensor for key, tensor in tensors.items()}


class Compressed:
    """One of compressed-tensors' preset schemes, with changes to its weights' arguments."""

    def __init__(self, preset, format_name, **changes):
        self.scheme = preset_name_to_scheme(preset, ["Linear"])
        self.scheme.weights = self.scheme.weights.model_copy(update=changes)
        self.scheme.format = format_name
        self.config = compressed_config(self)

    def __call__(self, name, weight):
        arguments = self.scheme.weights
        module = torch.nn.Linear(*weight.shape[::-1], bias=False)
        initialize_module_for_quantization(module, self.scheme)
        state = {key: tensor.data.fill_(1) for key, tensor in module.state_dict().items()}
        low, high = self._extremes(weight, state["weight_scale"].shape)
        global_scale = None
        if "weight_global_scale" in state:
            global_scale = state["weight_global_scale"] = generate_gparam(low.min(), high.max())
        scale, zero_point = calculate_qparams(low, high, arguments, global_scale)
        state |= {"weight": weight, "weight_scale": scale, "weight_zero_point": zero_point}
        compressor = BaseCompressor.get_value_from_registry(self.scheme.format)
        # Its own decompressor would round 4-bit floats to bfloat16.
        meaning = fake_quantize(weight, scale, zero_point, arguments, global_scale=global_scale)
        return named(name, compressor.compress(state, self.scheme)), meaning

    def _extremes(self, weight, shape):
        arguments = self.scheme.weights
        if len(shape) == 1:
            return weight.min()[None], weight.max()[None]
        size = arguments.block_structure or (1, arguments.group_size or weight.shape[1])
        low, high = (
            functional.max_pool2d(sign * weight[None], size, ceil_mode=True)[0] for sign in (-1, 1)
        )
        return -low, high


def compressed_config(*packers):
    groups = {f"group_{index}": packer.scheme for index, packer in enumerate(packers)}
    format_name = packers[0].scheme.format if len(packers) == 1 else "mixed-precision"
    config = QuantizationConfig(
        config_groups=groups, format=format_name, quantization_status="compressed"
    )
    return json.loads(config.model_dump_json())


class ModelOpt:
    """The library's converter says that these tensors mean the same as compressed-tensors' own."""

    config: ClassVar = {
        "quant_method": "modelopt",
        "quant_algo": "NVFP4",
        "kv_cache_quant_algo": "FP8",
    }

    def __call__(self, name, weight):
        theirs, meaning = Compressed("NVFP4", "nvfp4-pack-quantized")(name, weight)
        tensors = {
            name: theirs[f"{name}_packed"],
            f"{name}_scale": theirs[f"{name}_scale"],
            f"{name}_scale_2": 1 / theirs[f"{name}_global_scale"][0],
            name.replace("weight", "input_scale"): torch.tensor(1.0),
        }
        converted = ModelOptNvfp4Converter(targets=["re:.*"]).process(dict(tensors))
        for key in f"{name}_packed", f"{name}_global_scale":
            torch.testing.assert_close(converted[key].flatten(), theirs[key].flatten())
        return tensors, meaning


def random_words(*shape):
    return torch.randint(256, (*shape[:-1], 4 * shape[-1]), dtype=torch.uint8).view(torch.int32)


class Awq:
    config: ClassVar = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM"}

    def __call__(self, name, weight):
        outputs, inputs = weight.shape
        tensors = {
            "qweight": random_words(inputs, outputs // 8),
            "qzeros": random_words(inputs // 64, outputs // 8),
            "scales": (0.01 + 0.03 * torch.rand(inputs // 64, outputs)).half(),
        }
        converted = AutoAWQConverter(group_size=64).process(named("m.weight", tensors))
        state = {key.removeprefix("m."): tensor for key, tensor in converted.items()}
        state["weight_scale"] = state["weight_scale"].float()
        scheme = Compressed("W4A16_ASYM", "pack-quantized", group_size=64).scheme
        compressor = BaseCompressor.get_value_from_registry("pack-quantized")
        return named(name, tensors), compressor.decompress(state, scheme)["weight"]


class Gptq:
    """GPTQModel is too large to install for a test, so this writes its layout itself."""

    def __init__(self, bits, group_size, *, desc_act=False, checkpoint_format="gptq"):
        self.config = {
            "quant_method": "gptq",
            "bits": bits,
            "group_size": group_size,
            "desc_act": desc_act,
            "checkpoint_format": checkpoint_format,
        }

    def __call__(self, name, weight):
        outputs, inputs = weight.shape
        levels = 1 << self.config["bits"]
        size = self.config["group_size"]
        groups = torch.arange(inputs) // (size if size > 0 else inputs)
        if self.config["desc_act"]:
            groups = groups[torch.randperm(inputs)]
        codes = torch.randint(levels, (outputs, inputs))
        zeros = torch.randint(levels // 4, 3 * levels // 4, (int(groups.max()) + 1, outputs))
        scales = ((0.3 + 0.5 * torch.rand(zeros.shape)) / levels).half()
        offset = int(self.config["checkpoint_format"] == "gptq")
        if self.config["bits"] == 4:
            zeros[0, 2] = 0  # in version 1 it borrows from the next one, as in GPTQModel 7.7
        tensors = {
            "qweight": self._pack(codes).T,
            "qzeros": self._pack(zeros - offset),
            "scales": scales,
            "g_idx": groups.int(),
        }
        return named(name, tensors), (codes - zeros[groups].T) * scales[groups].T.float()

    def _pack(self, rows):
        bits = self.config["bits"]
        numbers = [sum(code << bits * at for at, code in enumerate(row)) for row in rows.tolist()]
        data = b"".join(number.to_bytes(rows.shape[1] * bits // 8, "little") for number in numbers)
        return torch.frombuffer(bytearray(data), dtype=torch.int32).view(len(rows), -1)


class BlockFp8:
    """It is Transformers' own quantizer, whose ops take it as their `hf_quantizer`."""

    quantization_config = FineGrainedFP8Config(weight_block_size=(32, 64))
    config = json.loads(quantization_config.to_json_string())

    def __call__(self, name, weight):
        tensors = Fp8Quantize(self).convert({name: [weight]})
        stored = {"weight": [tensors[name]], "weight_scale_inv": [tensors[f"{name}_scale_inv"]]}
        model = torch.nn.Linear(1, 1)  # which says that the result should be float32
        meaning = Fp8Dequantize(self).convert(stored, "weight", model)["weight"]
        return tensors, meaning


class GptOssMxfp4:
    config: ClassVar = {
        "quant_method": "mxfp4",
        "modules_to_not_convert": ["model.layers.*.self_attn"],
    }

    def __call__(self, name, weight):
        experts, inputs, outputs = weight.shape
        shape = experts, outputs, inputs // 32
        blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        scales = torch.randint(121, 125, shape, dtype=torch.uint8)
        meaning = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}, meaning
