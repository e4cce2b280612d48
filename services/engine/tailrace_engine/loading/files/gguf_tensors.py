"""Presents a GGUF file's tensors as Transformers has them, by undoing llama.cpp's changes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tailrace_engine.loading.files.gguf_names import transformers_name
from tailrace_engine.loading.files.stored import FLOAT_DTYPES, StoredTensor
from tailrace_engine.loading.quantized.ggml import decode_blocks
from tailrace_kernels.quantized_weight import UniformWeight
from tailrace_shared.checkpoint import Checkpoint, read_json
from tailrace_shared.errors import StartupError
from tailrace_shared.gguf.header import TensorInfo, read_headers

Config = dict[str, Any]

# llama.cpp rotates adjacent dims of these families' heads, where Transformers pairs their halves.
ROTATES_NEIGHBOURS = ("llama", "mixtral", "granite", "granitemoe", "granitemoehybrid")
# These store a norm's weight less one in Transformers, and whole in GGUF.
HAS_NORM_OFFSET = ("gemma2", "gemma3_text", "qwen3_5_text", "qwen3_5_moe_text")
# A file may hold two matrices as one.
FUSED = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}


@dataclass(frozen=True)
class GgufTensor:
    info: TensorInfo  # of the run of bytes that holds it
    name: str
    shape: tuple[int, ...]
    # Each of these names the stored row or column that comes to each place.
    rows: Tensor | None = None
    columns: Tensor | None = None
    convert: Callable[[Tensor], Tensor] | None = None

    @property
    def path(self) -> Path:
        return self.info.path

    @property
    def dtype(self) -> torch.dtype | None:
        return FLOAT_DTYPES.get(self.info.type.name)

    def load(self, position: int | None = None) -> UniformWeight:
        assert position is None, "experts are presented one by one"
        info = self.info
        data = torch.from_numpy(np.fromfile(info.path, np.uint8, info.size, offset=info.offset))
        data = data.view(info.shape[0], -1)
        if self.rows is not None:
            data = data[self.rows]
        if self.dtype is None:
            blocks = data.unflatten(1, (-1, info.type.block_bytes))
            weight = decode_blocks(info.type.name, blocks)
            return weight if self.columns is None else weight.select_inputs(self.columns)
        tensor = data.view(self.dtype)
        if self.columns is not None:
            tensor = tensor[:, self.columns]
        tensor = tensor.view(self.shape)
        return self.convert(tensor.float()) if self.convert else tensor


def read_gguf(checkpoint: Checkpoint) -> list[StoredTensor]:
    config = read_json(checkpoint.config_path)
    infos = read_headers(checkpoint.gguf_files).tensors
    infos.pop("rope_freqs.weight", None)  # it is in the config
    tensors: list[StoredTensor] = []
    for whole in infos.values():
        for expert, matrix in enumerate(matrices_of(whole)):
            tensors += [present(part, expert, config) for part in unfuse(matrix, config)]
    return tensors


def matrices_of(info: TensorInfo) -> list[TensorInfo]:
    """Split a layer's experts, and leave any other tensor whole."""
    if len(info.shape) != 3 or "_exps." not in info.name:
        return [info]
    first = info._replace(shape=info.shape[1:])
    return [
        first._replace(offset=info.offset + index * first.size) for index in range(info.shape[0])
    ]


def unfuse(info: TensorInfo, config: Config) -> list[TensorInfo]:
    module = info.name.removesuffix(".weight").rpartition(".")[2]
    if module not in FUSED or len(info.shape) != 2:
        return [info]
    height, width = info.shape
    last_height = height // 2
    if module == "attn_qkv_gate":
        last_height = config.get("linear_num_value_heads", 0) * config.get(
            "linear_value_head_dim", 0
        )
    first_name, last_name = (info.name.replace(module, part) for part in FUSED[module])
    first = info._replace(name=first_name, shape=(height - last_height, width))
    last = info._replace(name=last_name, shape=(last_height, width))
    return [first, last._replace(offset=first.offset + first.size)]


def present(info: TensorInfo, expert: int, config: Config) -> GgufTensor:
    model_type = config["model_type"]
    name = transformers_name(info.name, model_type, config["num_hidden_layers"])
    name = name.replace("{}", str(expert))
    tensor = GgufTensor(info, name, info.shape)
    module = name.removesuffix(".weight").removesuffix(".bias").rpartition(".")[2]
    if ".linear_attn." in name:
        tensor = in_delta_net(tensor, module, config)
    elif ".mamba." in name:
        tensor = in_mamba2(tensor, module)
    elif module in ("q_proj", "k_proj") and model_type in ROTATES_NEIGHBOURS:
        num_heads = config["num_attention_heads" if module == "q_proj" else "num_key_value_heads"]
        tensor = replace(tensor, rows=swapped_order(num_heads, config["head_dim"] // 2, 2, 1))
    elif module.endswith("norm") and model_type in HAS_NORM_OFFSET:
        tensor = replace(tensor, convert=lambda weight: weight - 1)
    elif module == "shared_expert_gate":
        tensor = replace(tensor, shape=(1, math.prod(info.shape)))
    check(tensor)
    return tensor


def in_delta_net(tensor: GgufTensor, module: str, config: Config) -> GgufTensor:
    """GGUF has the first value head of every key head, then the second of each, and so on."""
    num_key_heads = config["linear_num_key_heads"]
    per_key_head = config["linear_num_value_heads"] // num_key_heads
    heads = swapped_order(1, per_key_head, num_key_heads, 1)
    channels = swapped_order(1, per_key_head, num_key_heads, config["linear_value_head_dim"])
    qk_width = 2 * num_key_heads * config["linear_key_head_dim"]
    qkv = torch.cat([torch.arange(qk_width), qk_width + channels])
    changes: dict[str, dict[str, Any]] = {
        "in_proj_qkv": {"rows": qkv},
        "in_proj_z": {"rows": channels},
        "in_proj_a": {"rows": heads},
        "in_proj_b": {"rows": heads},
        "dt_bias": {"rows": heads},
        "A_log": {"rows": heads, "convert": to_a_log},
        "conv1d": {"rows": qkv, "shape": (tensor.shape[0], 1, *tensor.shape[1:])},
        "out_proj": {"columns": channels},
    }
    return replace(tensor, **changes.get(module, {}))


def in_mamba2(tensor: GgufTensor, module: str) -> GgufTensor:
    if module == "conv1d" and len(tensor.shape) == 2:
        return replace(tensor, shape=(tensor.shape[0], 1, tensor.shape[1]))
    if module in ("A_log", "D", "norm"):
        convert = to_a_log if module == "A_log" else None
        return replace(tensor, shape=(math.prod(tensor.shape),), convert=convert)
    return tensor


def to_a_log(rates: Tensor) -> Tensor:
    """GGUF holds -exp(A_log)."""
    return (-rates).log()


def swapped_order(*shape: int) -> Tensor:
    """Return the order that swaps the middle two of four dims."""
    return torch.arange(math.prod(shape)).view(shape).transpose(1, 2).flatten()


def check(tensor: GgufTensor) -> None:
    info = tensor.info
    orders = (tensor.rows, info.shape[0]), (tensor.columns, info.shape[-1])
    fits = all(order is None or len(order) == size for order, size in orders)
    is_matrix = len(info.shape) == 2 and tensor.shape == info.shape and not tensor.convert
    if not fits or min(info.shape) <= 0 or (tensor.dtype is None and not is_matrix):
        raise StartupError(
            f"{info.name} in {info.path.name} is {info.type.name} {info.shape}, which does not fit "
            "the file's own metadata"
        )
