"""Loads a layer's experts, which a checkpoint may store one by one or fused."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tailrace_engine.layers.experts import Experts, SparseMoE
from tailrace_engine.loading.layer_loader import LayerLoader
from tailrace_engine.loading.parts import Part, fused_part, whole_part
from tailrace_engine.loading.rounding import Role
from tailrace_engine.loading.weights import Slot
from tailrace_kernels.params import Activation, Routing, is_gated
from tailrace_kernels.quantized_weight import UniformWeight
from tailrace_shared.errors import StartupError

SIGMOID_ROUTING_KEYS = (
    "n_group",
    "n_routed_experts",
    "norm_topk_prob",
    "num_experts_per_tok",
    "routed_scaling_factor",
    "topk_group",
)


@dataclass(frozen=True, kw_only=True)
class ExpertShape:
    """The sizes of a layer's experts, before each expert's `inner` units are split across ranks."""

    num_experts: int
    width: int
    inner: int
    activation: Activation = "swiglu"
    # These two are for fused checkpoints.
    has_bias: bool = False
    is_interleaved: bool = False  # whether the gate's rows alternate with the up projection's


def load_sparse_moe(
    loader: LayerLoader,
    shape: ExpertShape,
    routing: Routing,
    *,
    router: str = "gate",
) -> SparseMoE:
    return SparseMoE(
        loader.router(router, inputs=shape.width, outputs=shape.num_experts),
        load_experts(loader.within("experts"), shape, routing),
    )


def load_sigmoid_routing(loader: LayerLoader, config: Any) -> Routing:
    """Return DeepSeek-V3's routing, whose config keys and tensor other families have adopted."""
    num_experts = config.n_routed_experts
    scale = float(config.routed_scaling_factor)
    return Routing(
        top_k=config.num_experts_per_tok,
        scoring="sigmoid",
        renormalizes=bool(config.norm_topk_prob),
        scales=torch.full([num_experts], scale, device=loader.ops.device),
        bias=loader.floats("gate.e_score_correction_bias", num_experts),
        num_groups=config.n_group,
        top_groups=config.topk_group,
    )


def load_experts(loader: LayerLoader, shape: ExpertShape, routing: Routing) -> Experts:
    """`loader` is within the module that holds the experts."""
    try:
        routing.check(shape.num_experts)
    except ValueError as error:
        raise StartupError(f"config.json is not valid: a token {error}") from error
    reader = ExpertReader(loader, shape)
    experts = range(shape.num_experts)
    up = loader.stack(experts, reader.pack_up)
    down = loader.stack(experts, reader.pack_down)
    return Experts(loader.ops, routing, up, down, loader.shard)


class ExpertReader:
    def __init__(self, loader: LayerLoader, shape: ExpertShape) -> None:
        self._loader = loader
        self._shape = shape
        self._units = loader.shard.part(shape.inner)
        self._is_fused = f"{loader.prefix}down_proj" in loader.weights
        self._biases: dict[str, Tensor] = {}

    def pack_up(self, expert: int) -> Any:
        shape = self._shape
        parts = self._up_parts()
        read = partial(self._read, expert, parts, shape.width, range(shape.width))
        bias = self._bias(expert, parts[0])
        return self._loader.pack(f"{expert}.up", read, Role.QKV_OR_UP, bias, shape.activation)

    def pack_down(self, expert: int) -> Any:
        part = whole_part("down_proj", self._shape.width)
        read = partial(self._read, expert, [part], self._shape.inner, self._units)
        bias = self._bias(expert, part)
        if self._loader.shard.rank > 0:
            bias = None  # the ranks' results are summed, so only one of them adds it
        return self._loader.pack(f"{expert}.down", read, Role.DOWN, bias)

    def _up_parts(self) -> list[Part]:
        inner = self._shape.inner
        units = self._units
        if not is_gated(self._shape.activation):
            return [Part("up_proj", inner, [units])]
        if not self._is_fused:
            return [Part("gate_proj", inner, [units]), Part("up_proj", inner, [units])]
        if self._shape.is_interleaved:
            gate_rows = range(2 * units.start, 2 * units.stop, 2)
            up_rows = range(2 * units.start + 1, 2 * units.stop, 2)
            return [Part("gate_up_proj", 2 * inner, [gate_rows, up_rows])]
        return [fused_part("gate_up_proj", [inner, inner], [units, units])]

    def _read(
        self, expert: int, parts: Sequence[Part], inputs: int, columns: range
    ) -> list[UniformWeight]:
        prefix = self._loader.prefix
        pieces = []
        for part in parts:
            if self._is_fused:
                name = prefix + part.module
                slot = Slot(expert, self._shape.num_experts)
            else:
                name = f"{prefix}{expert}.{part.module}.weight"
                slot = None
            pieces += self._loader.read_part(name, part, inputs, columns, slot)
        return pieces

    def _bias(self, expert: int, part: Part) -> Tensor | None:
        if not self._shape.has_bias:
            return None
        name = f"{part.module}_bias"
        if name not in self._biases:
            self._biases[name] = self._loader.floats(name, self._shape.num_experts, part.outputs)
        return part.select(self._biases[name][expert])
