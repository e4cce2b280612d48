"""The base class of a model family, and helpers that most families use."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar, TypeVar

from torch import Tensor

from tailrace_engine.kv_cache.spec import CacheSpec
from tailrace_engine.layers.attention import AttentionShape
from tailrace_engine.layers.embedding import LMHead
from tailrace_engine.loading.config_keys import declared_value
from tailrace_engine.loading.layer_loader import LayerLoader
from tailrace_kernels.ops import Batch, PagedCache
from tailrace_shared.errors import StartupError

Layer = TypeVar("Layer")


class CausalLM(ABC):
    """A `Model` that loads itself. A family's constructor must set `lm_head` and `cache_specs`.

    The constructor gets all of its tensors from `loader`. `tailrace plan` runs it with a loader
    that has shapes but no values. Load the layers before the embedding: unless `--dtype` is set,
    every matrix gets the type of the first one, and some checkpoints keep a wider embedding.
    """

    # The keys of config.json that the family applies, beyond `config_keys.COMMON_KEYS`.
    config_keys: ClassVar[tuple[str, ...]]

    lm_head: LMHead
    cache_specs: Sequence[CacheSpec]

    def __init__(self, config: Any, loader: LayerLoader, max_positions: int) -> None:
        self.config = config
        self.ops = loader.ops
        self.shard = loader.shard
        self.vocab_size: int = config.vocab_size
        self.max_positions = max_positions

    @staticmethod
    @abstractmethod
    def check_config(config: Any) -> None:
        """Raise a StartupError for a value that the family would not apply as Transformers does."""

    @abstractmethod
    def forward(self, batch: Batch, caches: Sequence[PagedCache]) -> Tensor:
        """Return each token's last hidden state. It may touch tensors only through layers."""

    def compute_logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head(hidden)


def each_layer(
    layers: Sequence[Layer], caches: Sequence[PagedCache], batch: Batch
) -> Iterator[tuple[Layer, PagedCache, Batch]]:
    """Yield each layer with its cache and its batch.

    Only the last layer's batch marks tokens as not wanted. Any earlier layer must compute every
    token, because the next layer makes its keys and values from the result.
    """
    all_wanted = replace(batch, wanted=None)
    for index, (layer, cache) in enumerate(zip(layers, caches, strict=True)):
        is_last = index == len(layers) - 1
        yield layer, cache, batch if is_last else all_wanted


def attention_shape(config: Any) -> AttentionShape:
    """Read the sizes from the keys that most of Transformers' configs use."""
    num_heads = config.num_attention_heads
    return AttentionShape(
        hidden_size=config.hidden_size,
        num_heads=num_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=getattr(config, "head_dim", None) or config.hidden_size // num_heads,
    )


def check_layer_types(config: Any) -> None:
    for layer_type in getattr(config, "layer_types", None) or ():
        if layer_type not in ("full_attention", "sliding_attention"):
            raise StartupError(
                f"layer_types has {layer_type!r}, which is not supported: use a model with only "
                "full_attention and sliding_attention"
            )


def sliding_window(config: Any, index: int) -> int | None:
    """Return the window of one layer, or None if it attends to the whole context."""
    layer_types = getattr(config, "layer_types", None)
    if layer_types and layer_types[index] != "sliding_attention":
        return None
    window: int | None = declared_value(config, "sliding_window")
    return window
