"""The fixed parameters of each op. Their tensors are float32 unless a comment says otherwise."""

from dataclasses import dataclass
from math import inf
from typing import Literal

from torch import Tensor

STATE_STRIP = 32  # a recurrent state's columns are padded to a multiple of this
MROPE_AXES = 3  # time, height and width


@dataclass(frozen=True)
class ClampedSwiglu:
    """gpt-oss's activation: gate * sigmoid(alpha * gate) * (up + 1), both clamped to `limit`."""

    alpha: float
    limit: float


# GELU is the tanh approximation, and relu2 is the square of ReLU.
Activation = Literal["none", "gelu", "relu2", "swiglu", "geglu"] | ClampedSwiglu
GateActivation = Literal["none", "sigmoid", "silu"]
# How much of its own image a token sees: only the earlier tokens, as in text; also the later ones;
# or all of them, even those behind the sliding window.
ImageAttention = Literal["causal", "ahead", "whole"]
GATE_FORMULAS = {
    "none": "product",
    "sigmoid": "sigmoid_gate",
    "silu": "silu_gate",
}  # in the kernels


def is_gated(activation: Activation) -> bool:
    """Whether the matrix holds a gate projection's rows and then an up projection's."""
    return activation not in ("none", "gelu", "relu2")


def unpack_activation(activation: Activation) -> tuple[str, float, float]:
    """Return the name, alpha and limit, which is the form that the kernels take."""
    if isinstance(activation, ClampedSwiglu):
        return "clamped_swiglu", float(activation.alpha), float(activation.limit)
    return activation, 0.0, 0.0


@dataclass(frozen=True)
class Norm:
    """A LayerNorm if it has a bias, an RMSNorm if not."""

    weight: Tensor  # [width]
    eps: float
    bias: Tensor | None = None
    group_size: int | None = None  # if set, each group of so many columns is normalized alone


@dataclass(frozen=True)
class LoraUpdate:
    """One adapter's change to a matrix: the rows from `first_output` on gain `b @ a`.

    In a fused matrix, such as QKV or gate and up, each part that an adapter changes has its own
    update. With tensor parallelism, pass the columns of `a` and the rows of `b` that a rank keeps.
    """

    adapter: int  # the number that `Batch.adapters` uses, from 1
    a: Tensor  # [rank, inputs], of any float type
    b: Tensor  # [changed rows, rank], already multiplied by the adapter's scaling
    first_output: int = 0


@dataclass(frozen=True)
class Rope:
    """Angle i rotates a head's dims i and dim / 2 + i. Dims that have no angle stay as they are."""

    table: Tensor  # [positions, 2 * angles]: the cosines, then the sines
    dim: int
    # int32 [angles], for mRoPE: which column of `Batch.rope_offsets` each angle follows.
    axes: Tensor | None = None

    @property
    def num_angles(self) -> int:
        return self.table.shape[1] // 2


@dataclass(frozen=True)
class Attention:
    """One layer's attention.

    With a `latent_dim`, there is one KV head, and a key's first `latent_dim` dims are also its
    value. `k_norm` then covers only those dims, and RoPE begins after them.
    """

    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    sliding_window: int | None = None  # the positions that a token sees, its own included
    rope: Rope | None = None
    q_norm: Norm | None = None  # applied to each head, before RoPE
    k_norm: Norm | None = None
    v_norm: Norm | None = None
    soft_cap: float | None = None  # a scaled score s becomes soft_cap * tanh(s / soft_cap)
    sinks: Tensor | None = None  # [heads]: one more score in the softmax, whose value is zero
    latent_dim: int | None = None
    image_attention: ImageAttention = "causal"

    @property
    def value_dim(self) -> int:
        return self.latent_dim or self.head_dim

    def norm_weights(self) -> tuple[Tensor | None, Tensor | None, Tensor | None, float]:
        """Return the weights for Q, K and V, and eps, which is the form that the kernels take."""
        norms = self.q_norm, self.k_norm, self.v_norm
        present = [norm for norm in norms if norm]
        eps = present[0].eps if present else 0.0
        if any(norm.eps != eps or norm.bias is not None for norm in present):
            raise ValueError("the norms of Q, K and V must be RMSNorms with the same eps")
        q, k, v = (norm.weight if norm else None for norm in norms)
        return q, k, v, eps


@dataclass(frozen=True)
class Routing:
    """How a token's router logits choose its experts, and the weight of each.

    An expert's score is the softmax or the sigmoid of the logits. The `top_k` highest scores are
    chosen, and the lower id wins a tie.
    """

    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    renormalizes: bool = True  # whether the chosen scores are divided by their sum
    scales: Tensor | None = None  # [experts]: multiplies an expert's weight, last of all
    # These three apply to sigmoid scores, and change only which experts are chosen.
    bias: Tensor | None = None  # [experts]: added to the scores
    num_groups: int = 1  # equal runs of experts, which are ranked by the sum of their best two
    top_groups: int = 1  # only experts of so many groups can be chosen

    def check(self, num_experts: int) -> None:
        if not 1 <= self.top_groups <= self.num_groups or num_experts % self.num_groups:
            raise ValueError(
                f"cannot choose {self.top_groups} of {self.num_groups} equal groups among "
                f"{num_experts} experts"
            )
        group_size = num_experts // self.num_groups
        if self.top_groups < self.num_groups and group_size < 2:
            raise ValueError("a group must have at least two experts")
        if not 1 <= self.top_k <= self.top_groups * group_size:
            raise ValueError(
                f"cannot choose {self.top_k} of {self.top_groups * group_size} experts"
            )


@dataclass(frozen=True)
class Conv:
    """A causal convolution of each channel alone."""

    weight: Tensor  # [taps, channels]; the last tap multiplies the token's own input
    bias: Tensor | None = None
    has_silu: bool = False

    @property
    def state_size(self) -> int:
        taps, channels = self.weight.shape
        return (taps - 1) * channels


@dataclass(frozen=True)
class Recurrence:
    """The gated delta rule, or Mamba2's scan. Each head's state is a [key_dim, value_dim] matrix S.

    For each token, with step = clamp(softplus(dt + dt_bias)) and decay = exp(-decay_rate * step):

        delta rule:  S = decay * S + outer(k, sigmoid(beta) * (v - decay * k S));  out = q S
        Mamba2:      S = decay * S + outer(k, step * v);  out = q S + skip * v

    The delta rule first scales k to length 1, and q to length 1 / sqrt(key_dim). Mamba2 calls q, k
    and v by the names C, B and x.
    """

    num_heads: int
    num_key_heads: int  # adjacent heads share one q and one k
    key_dim: int
    value_dim: int
    decay_rates: Tensor  # [heads]
    dt_bias: Tensor  # [heads]
    skip: Tensor | None = None  # [heads]
    step_limits: tuple[float, float] = (0.0, inf)

    @property
    def state_size(self) -> int:
        columns = self.value_dim + -self.value_dim % STATE_STRIP
        return self.num_heads * self.key_dim * columns
