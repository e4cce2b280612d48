"""What a work queue begins, and what it commits."""

import asyncio
import contextlib
import random
from dataclasses import replace
from types import SimpleNamespace

from tailrace_shared.bus.kafka.queue.offsets import (
    ALWAYS_LISTABLE,
    MAX_METADATA_CHARACTERS,
    Commit,
    always_fits,
)
from tailrace_shared.bus.kafka.queue.work_queue import TenantSharing, WorkQueue

BY_TENANT = TenantSharing(
    tenant_of=lambda record: record.value.decode(), may_reorder=lambda: True, look_ahead_bytes=10**6
)


class Owner:
    """Plays the consumer and the handler of a queue. A record's value is its tenant."""

    def __init__(self, tenants, commit):
        self.log = [
            SimpleNamespace(partition=0, offset=offset, timestamp=offset, value=tenant.encode())
            for offset, tenant in enumerate(tenants)
        ]
        self.last_commit = commit
        self.begun = {}

    async def read_all(self):
        for _ in range(len(self.log)):
            await asyncio.sleep(0)
            if not self.paused:
                records = self.log[self.position : self.position + 10]
                self.position += len(records)
                self.queue.feed(0, records)

    async def committed(self, partitions):
        return {0: self.last_commit}

    async def commit(self, generation, commits):
        self.last_commit = commits[0]

    async def spans(self, partitions):
        return {0: range(len(self.log))}

    def seek(self, partition, offset):
        self.position = offset

    def set_paused(self, partition, *, paused):
        self.paused = paused

    def begin(self, item):
        self.begun[item.record.offset] = item

    def confirm(self, item):
        pass

    def abandon(self, item):
        del self.begun[item.record.offset]


@contextlib.asynccontextmanager
async def reading(tenants, capacity, sharing=None, commit=None):
    owner = Owner(tenants, commit or Commit(0, ""))
    owner.queue = WorkQueue(owner, capacity, sharing)
    async with asyncio.TaskGroup() as tasks:
        owner.queue.assign(owner, 1, [0], tasks)
        await owner.read_all()
        yield owner
        owner.queue.revoke()


async def test_a_tenant_behind_a_flood_is_begun_and_the_next_owner_knows_it():
    tenants = "a" * 500 + "b"
    async with reading(tenants, 8, BY_TENANT) as first:
        assert list(first.begun) == [*range(8), 500]
        assert first.last_commit.offset == 8
        assert first.queue.backlog == 492
    async with reading(tenants, 8, BY_TENANT, first.last_commit) as second:
        assert second.begun[500].inherited


async def test_two_floods_share_the_queue_equally():
    async with reading("a" * 200 + "b" * 200, 8, BY_TENANT) as owner:
        for _ in range(100):
            owner.begun.pop(next(iter(owner.begun))).close()
        assert sorted(item.tenant for item in owner.begun.values()) == list("aaaabbbb")


async def test_a_full_queue_fetches_no_more_than_its_look_ahead():
    sharing = replace(BY_TENANT, look_ahead_bytes=20_000)
    async with reading("a" * 500 + "b", 8, sharing) as owner:
        assert owner.position < 100
        assert list(owner.begun) == list(range(8))


async def test_a_queue_that_may_not_reorder_begins_records_in_order():
    sharing = replace(BY_TENANT, may_reorder=lambda: False)
    async with reading("a" * 9 + "b", 8, sharing) as owner:
        assert list(owner.begun) == list(range(8))
        assert not owner.last_commit.out_of_order


async def test_an_ordered_queue_begins_no_more_than_a_commit_can_list():
    async with reading("a" * 3000, 3000) as owner:
        assert len(owner.begun) > 1000
        assert owner.last_commit.open_offsets() == sorted(owner.begun, reverse=True)


def test_the_guaranteed_number_of_open_offsets_fits_with_huge_gaps():
    offsets = [i * 2**50 for i in reversed(range(ALWAYS_LISTABLE))]
    commit = Commit.of(2**62, offsets)
    assert commit.open_offsets() == offsets
    assert len(commit.metadata) <= MAX_METADATA_CHARACTERS


def test_a_commit_that_cannot_list_every_open_offset_is_lowered_and_marked():
    rng = random.Random(0)
    for _ in range(200):
        span = rng.choice([3000, 20_000, 10**6])
        offsets = sorted(rng.sample(range(span), rng.randrange(1, 3000)), reverse=True)
        commit = Commit.of(span, offsets)
        assert len(commit.metadata) <= MAX_METADATA_CHARACTERS
        assert commit.open_offsets() == [each for each in offsets if each < commit.offset]
        assert commit.out_of_order == (commit.offset < span)
        assert not (commit.out_of_order and always_fits(len(offsets), span))
