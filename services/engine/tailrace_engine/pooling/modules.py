"""The modules of a sentence-transformers model that follow its encoder."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tailrace_engine.loading.weights import Weights
from tailrace_shared.checkpoint import WEIGHTS, Checkpoint, Module
from tailrace_shared.errors import StartupError
from tailrace_shared.sentence_config import check_known, check_value, count

ORDER = re.compile(r"Transformer Pooling( Dense| Normalize)*")
Stage = Callable[[Tensor], Tensor]  # [texts, width] to [texts, another width]


def weighted_mean(x: Tensor, start: int) -> Tensor:
    weights = torch.arange(start + 1, start + len(x) + 1, device=x.device)
    return (x * weights[:, None]).sum(0) / weights.sum()


# Each takes one text's [tokens, width] and the position of the first of them.
POOLINGS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "cls": lambda x, _: x[0],
    "max": lambda x, _: x.amax(0),
    "mean": lambda x, _: x.mean(0),
    "mean_sqrt_len_tokens": lambda x, _: x.sum(0) / len(x) ** 0.5,
    "weightedmean": weighted_mean,
    "lasttoken": lambda x, _: x[-1],
}
# Older configs have a flag for each mode. The vectors are joined in this order.
FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
POOLING_KEYS = {"pooling_mode", "include_prompt", "embedding_dimension", "word_embedding_dimension"}
DENSE_KEYS = {"in_features", "out_features", "bias", "activation_function", "use_residual"}
FEATURE_KEYS = ("module_input_name", "module_output_name")
ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")


@dataclass(frozen=True)
class Pooling:
    modes: list[str]
    include_prompt: bool

    def __call__(self, hidden: Tensor, start: int) -> Tensor:
        """Pool one text from `start` on. A text that is no longer than that gives zeros."""
        if len(hidden) <= start:
            return hidden.new_zeros(len(self.modes) * hidden.shape[1])
        return torch.cat([POOLINGS[mode](hidden[start:], start) for mode in self.modes])


def checked_modules(checkpoint: Checkpoint) -> list[Module]:
    modules = checkpoint.modules()
    kinds = [module.kind for module in modules]
    if not ORDER.fullmatch(" ".join(kinds)):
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
    check_known(name, config, {*POOLING_KEYS, *FLAGS})
    flagged = [mode for flag, mode in FLAGS.items() if config.get(flag)]
    chosen = config.get("pooling_mode") or flagged or "mean"
    modes = list(map(str, chosen if isinstance(chosen, list) else [chosen]))
    if unknown := set(modes) - POOLINGS.keys():
        raise StartupError(
            f"the pooling {min(unknown)} is not supported: use one of {', '.join(POOLINGS)}"
        )
    return Pooling(modes, bool(config.get("include_prompt", True)))


def load_stage(checkpoint: Checkpoint, module: Module) -> Stage:
    name = f"{module.path}/config.json"
    is_dense = module.kind == "Dense"
    config = (
        required_config(checkpoint, name) if is_dense else checkpoint.optional_config(name) or {}
    )
    check_known(name, config, {*FEATURE_KEYS, *(DENSE_KEYS if is_dense else ())})
    for key in FEATURE_KEYS:
        check_value(name, config, key, "sentence_embedding")
    return load_dense(checkpoint, module, config) if is_dense else functional.normalize


def load_dense(checkpoint: Checkpoint, module: Module, config: dict[str, Any]) -> Stage:
    name = f"{module.path}/config.json"
    check_value(name, config, "use_residual", False)
    function = str(config.get("activation_function", "torch.nn.Tanh"))
    kind = function.rpartition(".")[2]
    if not function.startswith("torch.nn.") or kind not in ACTIVATIONS:
        raise StartupError(
            f"{name} has the activation_function {function}, which is not supported: use one of "
            f"torch's {', '.join(ACTIVATIONS)}"
        )
    activation = getattr(torch.nn, kind)()
    inputs = count(name, config, "in_features") or 0
    outputs = count(name, config, "out_features") or 0
    weights = Weights([checkpoint.folder / module.path / WEIGHTS], torch.float32)
    matrix = weights.matrix("linear.weight", outputs, inputs)
    bias = weights.vector("linear.bias", outputs) if config.get("bias", True) else None
    weights.check_all_read()
    return lambda vectors: activation(functional.linear(vectors, matrix, bias))


def required_config(checkpoint: Checkpoint, name: str) -> dict[str, Any]:
    config = checkpoint.optional_config(name)
    if config is None:
        raise StartupError(f"{checkpoint.source} has no {name}: check that it is complete")
    return config
