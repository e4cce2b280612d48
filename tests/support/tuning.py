"""Checkpoints that differ from another only in their weights."""

import shutil

import torch
from safetensors.torch import load_file, save_file


def fine_tune(model, folder):
    shutil.copytree(model, folder, dirs_exist_ok=True)
    tensors = load_file(folder / "model.safetensors")
    noise = torch.Generator().manual_seed(1)
    for tensor in tensors.values():
        tensor += 0.05 * torch.randn(tensor.shape, generator=noise)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
