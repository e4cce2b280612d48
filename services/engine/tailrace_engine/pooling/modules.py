"""The modules of a sentence-transformers model that follow its encoder."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tailrace_engine.loading.files.stored import read_safetensors
from tailrace_engine.loading.weights import Weights
from tailrace_shared.checkpoint import WEIGHTS, Checkpoint, Module
from tailrace_shared.configs.sentences import check_known, check_value, count
from tailrace_shared.errors import StartupError

SUPPORTED_ORDER = re.compile(r"Transformer Pooling( Dense| Normalize)*")
# A module after the pooling. It maps [texts, width] to [texts, its own width].
VectorModule = Callable[[Tensor], Tensor]


def weighted_mean(x: Tensor, start: int) -> Tensor:
    weights = torch.arange(start + 1, start + len(x) + 1, device=x.device)
    return (x * weights[:, None]).sum(0) / weights.sum()


# Each takes one text's hidden states as [tokens, width], and the position of the first token.
POOLINGS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "cls": lambda x, _: x[0],
    "max": lambda x, _: x.amax(0),
    "mean": lambda x, _: x.mean(0),
    "mean_sqrt_len_tokens": lambda x, _: x.sum(0) / len(x) ** 0.5,
    "weightedmean": weighted_mean,
    "lasttoken": lambda x, _: x[-1],
}
# Older configs have a flag for each mode. The vectors are joined in this order.
MODE_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
POOLING_KEYS = {"pooling_mode", "include_prompt", "embedding_dimension", "word_embedding_dimension"}
DENSE_KEYS = {"in_features", "out_features", "bias", "activation_function", "use_residual"}
# These choose what a module reads and writes, which must be the pooled vector.
FEATURE_KEYS = ("module_input_name", "module_output_name")
ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")


@dataclass(frozen=True)
class Pooling:
    modes: list[str]
    include_prompt: bool

    def __call__(self, hidden: Tensor, start: int) -> Tensor:
        """Pool one text's tokens from position `start` on. If there are none, return zeros."""
        if len(hidden) <= start:
            return hidden.new_zeros(len(self.modes) * hidden.shape[1])
        return torch.cat([POOLINGS[mode](hidden[start:], start) for mode in self.modes])


def checked_modules(checkpoint: Checkpoint) -> list[Module]:
    """Return the modules of modules.json: a Transformer, a Pooling, and any that follow."""
    modules = checkpoint.modules()
    kinds = [module.kind for module in modules]
    if not SUPPORTED_ORDER.fullmatch(" ".join(kinds)):
        raise StartupError(
            f"the modules {', '.join(kinds)} are not supported: use a model of sentence-"
            "transformers' own Transformer and Pooling, and perhaps Dense and Normalize"
        )
    if modules[0].path not in ("", "."):
        raise StartupError(
            f"modules.json has the Transformer in {modules[0].path}: save the model again with "
            "sentence-transformers, which puts it in the top folder"
        )
    return modules


def load_pooling(checkpoint: Checkpoint, module: Module) -> Pooling:
    name = f"{module.path}/config.json"
    config = required_config(checkpoint, name)
    check_known(name, config, {*POOLING_KEYS, *MODE_FLAGS})
    flagged = [mode for flag, mode in MODE_FLAGS.items() if config.get(flag)]
    chosen = config.get("pooling_mode") or flagged or "mean"
    if not isinstance(chosen, list):
        chosen = [chosen]
    modes = [str(mode) for mode in chosen]
    unknown = set(modes) - POOLINGS.keys()
    if unknown:
        raise StartupError(
            f"the pooling {min(unknown)} is not supported: use one of {', '.join(POOLINGS)}"
        )
    return Pooling(modes, include_prompt=bool(config.get("include_prompt", True)))


def load_vector_module(checkpoint: Checkpoint, module: Module) -> VectorModule:
    if module.kind == "Dense":
        return load_dense(checkpoint, module)
    name = f"{module.path}/config.json"
    check_module_config(name, checkpoint.optional_config(name) or {})
    return functional.normalize


def load_dense(checkpoint: Checkpoint, module: Module) -> VectorModule:
    name = f"{module.path}/config.json"
    config = required_config(checkpoint, name)
    check_module_config(name, config, DENSE_KEYS)
    check_value(name, config, "use_residual", False)
    function = str(config.get("activation_function", "torch.nn.Tanh"))
    activation = named_activation(function, f"{name} has the activation_function")
    inputs = count(name, config, "in_features") or 0
    outputs = count(name, config, "out_features") or 0
    weights = Weights(read_safetensors(checkpoint.folder / module.path / WEIGHTS), torch.float32)
    matrix = weights.floats("linear.weight", outputs, inputs)
    bias = weights.floats("linear.bias", outputs) if config.get("bias", True) else None
    weights.check_all_read()
    return lambda vectors: activation(functional.linear(vectors, matrix, bias))


def named_activation(function: str, origin: str) -> VectorModule:
    """`origin` begins the error."""
    class_name = function.rpartition(".")[2]
    if not function.startswith("torch.nn.") or class_name not in ACTIVATIONS:
        raise StartupError(
            f"{origin} {function}, which is not supported: use one of torch's "
            f"{', '.join(ACTIVATIONS)}"
        )
    activation: VectorModule = getattr(torch.nn, class_name)()
    return activation


def check_module_config(name: str, config: dict[str, Any], own_keys: Collection[str] = ()) -> None:
    check_known(name, config, {*FEATURE_KEYS, *own_keys})
    for key in FEATURE_KEYS:
        check_value(name, config, key, "sentence_embedding")


def required_config(checkpoint: Checkpoint, name: str) -> dict[str, Any]:
    config = checkpoint.optional_config(name)
    if config is None:
        raise StartupError(f"{checkpoint.source} has no {name}: check that it is complete")
    return config
