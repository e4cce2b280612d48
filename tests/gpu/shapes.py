"""Models of real shapes with random weights, which need no files."""

import transformers

from tailrace_engine.loading.layer_loader import LayerLoader
from tailrace_engine.loading.rounding import Rounding
from tailrace_engine.loading.weights import EmptyWeights
from tailrace_engine.models.registry import family_of

LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}


class RandomWeights(EmptyWeights):
    def matrix(self, *arguments, **options):
        return super().matrix(*arguments, **options).normal_(std=0.02)


def config(kind="llama", **changes):
    """Return a config with the shape of Llama-3-8B, apart from the changes."""
    return transformers.AutoConfig.for_model(kind, **LLAMA_3_8B | changes)


def random_model(ops, dtype, config, method=None):
    loader = LayerLoader(ops, RandomWeights(dtype, ops.device), rounding=Rounding(method))
    return family_of(config.model_type)(config, loader, config.max_position_embeddings)
