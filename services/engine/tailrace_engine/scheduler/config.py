"""The limits that a scheduler and its runner agree on."""

from dataclasses import dataclass

from tailrace_engine.image_spec import ImageSpec
from tailrace_engine.kv_cache.layout import Windows


@dataclass(frozen=True)
class SchedulerConfig:
    num_blocks: int
    block_size: int
    max_num_seqs: int
    max_num_batched_tokens: int
    prefix_caching: bool = True
    chunked_prefill: bool = True
    windows: Windows = (None,)
    blocks_per_state: int = 0  # the size of a request's recurrent states, if the model has any
    images: ImageSpec | None = None

    @property
    def max_step_tokens(self) -> int:
        """A step exceeds its budget to finish an image whose tokens see each other."""
        return self.max_num_batched_tokens + (self.images.max_joint_span if self.images else 0)
