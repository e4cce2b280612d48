"""The base class of a model family, and helpers that most families use."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Protocol, TypeVar

from torch import Tensor

from tailrace_engine.kv_cache.spec import CacheSpec
from tailrace_engine.layers.attention import AttentionShape
from tailrace_engine.layers.embedding import LMHead
from tailrace_engine.layers.mtp import MtpHead
from tailrace_engine.layers.rope import check_rope
from tailrace_engine.loading.config_keys import declared_value
from tailrace_engine.loading.layer_loader import LayerLoader
from tailrace_engine.speculative_config import refusal
from tailrace_kernels.ops import Batch
from tailrace_shared.errors import StartupError

AllowedValues = Mapping[str, tuple[object, ...]]

SILU = ("silu", "swish")
TANH_GELU = ("gelu_new", "gelu_fast", "gelu_pytorch_tanh")


class HasCacheSpec(Protocol):
    @property
    def cache_spec(self) -> CacheSpec | None:
        """None if the layer writes to no cache."""


Layer = TypeVar("Layer", bound=HasCacheSpec)


class CausalLM(ABC):
    """A `Model` that loads itself. A family's constructor must set `lm_head` and `cache_specs`.

    The constructor gets all of its tensors from `loader`. `tailrace plan` runs it with a loader
    that has shapes but no values. Load the layers before the embedding: unless `--dtype` is set,
    every matrix gets the type of the first one, and some checkpoints keep a wider embedding.
    """

    # The keys of config.json that the family applies, beyond `config_keys.COMMON_KEYS`.
    config_keys: ClassVar[tuple[str, ...]]
    # The keys of which it can apply only some values.
    allowed_values: ClassVar[AllowedValues] = {}
    layer_types: ClassVar[tuple[str, ...]] = ("full_attention", "sliding_attention")
    has_partial_rope: ClassVar[bool] = False
    has_rope_per_layer_type: ClassVar[bool] = False
    # Parts of the tensor names in published checkpoints, and what the constructor calls them.
    tensor_renames: ClassVar[Mapping[str, str]] = {}

    can_capture = True
    mtp_head: MtpHead | None = None
    lm_head: LMHead
    cache_specs: Sequence[CacheSpec]

    def __init__(self, config: Any, loader: LayerLoader, max_positions: int) -> None:
        self.config = config
        self.ops = loader.ops
        self.shard = loader.shard
        self.vocab_size: int = config.vocab_size
        self.max_positions = max_positions
        self._adapters = loader.adapters

    @classmethod
    def check_config(cls, config: Any) -> None:
        """Raise a StartupError for a value that the family would not apply as Transformers does."""
        for key, allowed in cls.allowed_values.items():
            value = getattr(config, key)
            if value not in allowed:
                raise StartupError(
                    f"{key} {value!r} is not supported: use a model with {allowed[0]!r}"
                )
        check_layer_types(config, cls.layer_types)
        check_rope(
            config,
            allows_partial=cls.has_partial_rope,
            allows_layer_types=cls.has_rope_per_layer_type,
        )

    @abstractmethod
    def forward(self, batch: Batch, caches: Sequence[Any]) -> Tensor:
        """Return each token's last hidden state. It may touch tensors only through `ops`."""

    def load_mtp_head(self, loader: LayerLoader) -> None:
        """Set `mtp_head`, and add its cache to `cache_specs`."""
        raise refusal(
            f"the method mtp is for Qwen3.5 and Qwen3-Next, not {self.config.model_type}: use a "
            "draft model or ngram"
        )

    def compute_logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head(hidden)

    def set_adapter(self, number: int, source: str | None) -> None:
        if source:
            self._adapters.load(number, source)
        else:
            self._adapters.unload(number)


def check_layer_types(config: Any, allowed: Sequence[str]) -> None:
    for layer_type in getattr(config, "layer_types", None) or ():
        if layer_type not in allowed:
            raise StartupError(
                f"layer_types has {layer_type!r}, which is not supported: use a model with only "
                f"{', '.join(allowed)}"
            )


def cache_specs(layers: Sequence[HasCacheSpec]) -> list[CacheSpec]:
    return [layer.cache_spec for layer in layers if layer.cache_spec]


def each_layer(
    layers: Sequence[Layer], caches: Sequence[Any], batch: Batch
) -> Iterator[tuple[Layer, Any, Batch]]:
    """Yield each layer with its own cache, or None, and its batch.

    The batch marks tokens as not wanted only from the last layer with a cache on. Any earlier layer
    must compute every token, because a later one fills its cache from the result.
    """
    all_wanted = replace(batch, wanted=None)
    remaining = list(caches)
    for layer in layers:
        cache = remaining.pop(0) if layer.cache_spec else None
        yield layer, cache, all_wanted if remaining else batch


def attention_shape(config: Any) -> AttentionShape:
    """Read the sizes from the keys that most of Transformers' configs use."""
    num_heads = config.num_attention_heads
    return AttentionShape(
        hidden_size=config.hidden_size,
        num_heads=num_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=getattr(config, "head_dim", None) or config.hidden_size // num_heads,
    )


def sliding_window(config: Any, index: int) -> int | None:
    """Return the window of one layer, or None if it attends to the whole context."""
    layer_types = getattr(config, "layer_types", None)
    if layer_types and layer_types[index] != "sliding_attention":
        return None
    window: int | None = declared_value(config, "sliding_window")
    return window
