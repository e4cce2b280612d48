"""What `--quantization` makes of a checkpoint, as a plain one that Transformers can run."""

import shutil
from unittest.mock import patch

import torch
from safetensors.torch import load_file, save_file

from tailrace_engine.loading.files.stored import Safetensor
from tailrace_engine.loading.rounding import Rounding
from tailrace_engine.models.loader import load_model
from tailrace_kernels.quantized_weight import restore
from tailrace_kernels.reference import ReferenceOps
from tests.support.checkpoints import find

APPLY = Rounding.apply


def save_rounded(folder, target, method):
    """The loader gets views of tensors in memory, and its results are written back into them."""
    stored = load_file(folder / "model.safetensors")
    tensors = {name: tensor.float().clone() for name, tensor in stored.items()}

    def load(tensor, position=None):
        return tensors[tensor.name] if position is None else tensors[tensor.name][position]

    def apply(rounding, pieces, role, ops):
        weight = APPLY(rounding, pieces, role, ops)
        for piece, rows in zip(pieces, restore(weight).split([*map(len, pieces)]), strict=True):
            piece.copy_(rows)
        return weight

    with patch.object(Safetensor, "load", load), patch.object(Rounding, "apply", apply):
        load_model(find(folder), ReferenceOps(), torch.float32, quantization=method)
    shutil.copytree(folder, target, dirs_exist_ok=True)
    save_file(tensors, target / "model.safetensors", {"format": "pt"})
    return target
