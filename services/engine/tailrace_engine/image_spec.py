"""What the scheduler and the runner must know of a model's images."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ImageSpec:
    """A *span* is a run of a prompt's tokens that an image's features replace."""

    num_features: int  # of each token: its embedding, and then what later layers add
    has_mrope: bool = False
    pad_token_id: int = 0  # a span's tokens have this id in the forward pass
    # If a span's tokens see each other, it is computed in one step, and is at most this long.
    max_joint_span: int = 0
    sees_behind_window: bool = False  # whether they do so beyond a sliding window too
