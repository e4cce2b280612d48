"""The prefix cache of a recurrent model: copies of a request's state, kept in the pool's blocks.

A state cannot be rewound, so a hit must end where a snapshot was taken. A snapshot is far larger
than a block, so they are kept only at the block borders that later requests will ask for:

- the end of a prompt, for the same prompt again or a next turn that rewrites the answer;
- the end of its last image, for another question about it;
- where a request left a cached prefix, which is how a shared system prompt shows itself;
- the last border that a request reached, for the next turn or for itself after a preemption.

Nobody holds a snapshot. The runner makes a step's copies in order and before its forward pass, so a
snapshot can be loaded as soon as its save is planned, and evicted as soon as its load is.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from tailrace_engine.kv_cache.block_hashes import BlockHashes
from tailrace_engine.kv_cache.block_pool import BlockPool
from tailrace_engine.kv_cache.copies import Copy, StateCopy
from tailrace_engine.kv_cache.prefixes import STATES, Key

# A chat template may end a prompt with a few tokens, such as <think>, that the next turn drops.
TEMPLATE_TAIL = 4


@dataclass(slots=True)
class SnapshotPlan:
    """Where one running request takes snapshots. Positions count tokens."""

    hashes: BlockHashes
    stops: list[int]  # a chunk must end at each of these, in ascending order
    kept: set[int]  # the stops whose snapshots stay once the request has moved on
    last_position: int  # of its hit or its latest snapshot
    used: list[Key] = field(default_factory=list)  # the snapshots that it loaded or kept
    rolling: Key | None = None  # its latest snapshot, if the next one is to replace it

    def chunk_end(self, start: int, end: int) -> int:
        """Return `end`, or the first stop on the way to it."""
        return next((stop for stop in self.stops if start < stop < end), end)


class StateSnapshots:
    def __init__(
        self,
        pool: BlockPool,
        copies: list[Copy],
        on_kept: Callable[[Key], None],
        *,
        block_size: int,
        blocks_per_state: int,
    ) -> None:
        """It appends to `copies`, which the next step to run must make."""
        self._pool = pool
        self._copies = copies
        self._on_kept = on_kept
        self._block_size = block_size
        self._blocks_per_state = blocks_per_state
        self._num_rolling = Counter[Key]()  # by snapshot that nobody keeps: the requests at it

    def key(self, hashes: BlockHashes, position: int) -> Key:
        return STATES, hashes[position // self._block_size - 1]

    def start(
        self,
        row: int,
        hashes: BlockHashes,
        *,
        hit: int,
        branch_point: int,
        num_prompt_tokens: int,
        num_tokens: int,
        images_end: int = 0,
    ) -> SnapshotPlan:
        """Load the snapshot at the end of a hit. No block may be allocated since it was found."""
        kept = {branch_point, self._border(num_prompt_tokens - TEMPLATE_TAIL)}
        kept.add(self._border(images_end))
        stops = sorted(stop for stop in {*kept, self._border(num_tokens - 1)} if stop > hit)
        plan = SnapshotPlan(hashes, stops, kept, last_position=hit)
        if hit:
            key = self.key(hashes, hit)
            self._copies.append(StateCopy(row, self._pool.use_snapshot(key), is_save=False))
            self._keep(plan, key)
        return plan

    def save(self, row: int, plan: SnapshotPlan, position: int) -> None:
        """Take a snapshot of a row's state, if it is at a new border and the pool has room."""
        if position % self._block_size or position <= plan.last_position:
            return
        plan.last_position = position
        key = self.key(plan.hashes, position)
        is_new = self._pool.find(key) is None
        if is_new and self._pool.num_free < self._blocks_per_state:
            return
        self._leave_rolling(plan)
        if is_new:
            blocks = self._pool.add_snapshot(key, self._blocks_per_state)
            self._copies.append(StateCopy(row, blocks, is_save=True))
        if position in plan.kept:
            self._keep(plan, key)
            self._on_kept(key)
        elif is_new or key in self._num_rolling:
            self._num_rolling[key] += 1
            plan.rolling = key

    def finish(self, plan: SnapshotPlan) -> None:
        """Keep the latest snapshot of a request that has ended or is preempted.

        Call it before the request's blocks are freed, so that its snapshots are evicted just before
        them. Blocks that outlive a snapshot still show where the next one belongs.
        """
        if plan.rolling:
            self._keep(plan, plan.rolling)
            self._on_kept(plan.rolling)
        for key in reversed(plan.used):
            if self._pool.find(key) is not None:
                self._pool.use_snapshot(key)

    def _border(self, position: int) -> int:
        return position // self._block_size * self._block_size

    def _keep(self, plan: SnapshotPlan, key: Key) -> None:
        self._num_rolling.pop(key, None)
        plan.used.append(key)

    def _leave_rolling(self, plan: SnapshotPlan) -> None:
        key = plan.rolling
        plan.rolling = None
        if key is None or key not in self._num_rolling:
            return
        self._num_rolling[key] -= 1
        if not self._num_rolling[key]:
            del self._num_rolling[key]
            self._pool.drop_snapshot(key)
