"""Models of real shapes with random weights, which need no files."""

import torch
import transformers

from tailrace_engine.loading.layer_loader import LayerLoader
from tailrace_engine.models import llama

EIGHT_B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}


class RandomWeights:
    def __init__(self, device, dtype):
        self.device, self.dtype = device, dtype

    def __contains__(self, name):
        return name.endswith("weight")

    def matrix(self, name, height, width, rows=None, columns=None):
        return torch.empty(height, width, dtype=self.dtype, device=self.device).normal_(std=0.02)

    def vector(self, name, size):
        return torch.ones(size)


def config(kind="llama", **changes):
    return transformers.AutoConfig.for_model(kind, **EIGHT_B | changes)


def random_model(ops, dtype, shape, bits=None):
    make = LayerLoader(ops, RandomWeights(ops.device, dtype), bits=bits)
    return llama.build(shape, make, shape.max_position_embeddings)
