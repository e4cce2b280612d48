"""What a work queue begins, and what it commits."""

import asyncio
import contextlib
import random
from types import SimpleNamespace

from tailrace_shared.bus.kafka.queue.offsets import (
    MAX_OPEN,
    METADATA_CHARACTERS,
    Commit,
    surely_fits,
)
from tailrace_shared.bus.kafka.queue.work_queue import Sharing, WorkQueue

BY_TENANT = Sharing(lambda record: record.value.decode(), lambda: True, 10**6)


class Member:
    """The group and the handler of a queue with one partition."""

    def __init__(self, tenants, commit):
        self.log = [
            SimpleNamespace(partition=0, offset=offset, timestamp=offset, value=tenant.encode())
            for offset, tenant in enumerate(tenants)
        ]
        self.last, self.begun = commit, {}

    async def read_all(self):
        for _ in range(len(self.log)):
            await asyncio.sleep(0)
            if not self.paused:
                records = self.log[self.position : self.position + 10]
                self.position += len(records)
                self.queue.feed(0, records)

    async def committed(self, partitions):
        return {0: self.last}

    async def commit(self, generation, commits):
        self.last = commits[0]

    async def spans(self, partitions):
        return {0: range(len(self.log))}

    def seek(self, partition, offset):
        self.position = offset

    def pause(self, partition, paused):
        self.paused = paused

    def begin(self, item):
        self.begun[item.record.offset] = item

    def confirm(self, item):
        pass

    def abandon(self, item):
        del self.begun[item.record.offset]


@contextlib.asynccontextmanager
async def reading(tenants, capacity, sharing=None, commit=None):
    member = Member(tenants, commit or Commit(0, ""))
    member.queue = WorkQueue(member, capacity, sharing)
    async with asyncio.TaskGroup() as tasks:
        member.queue.assign(member, 1, [0], tasks)
        await member.read_all()
        yield member
        member.queue.revoke()


async def test_a_tenant_behind_a_flood_is_begun_and_the_next_owner_knows_it():
    tenants = "a" * 500 + "b"
    async with reading(tenants, 8, BY_TENANT) as first:
        assert list(first.begun) == [*range(8), 500]
        assert (first.last.offset, first.queue.backlog) == (8, 492)
    async with reading(tenants, 8, BY_TENANT, first.last) as second:
        assert second.begun[500].inherited


async def test_two_floods_share_the_queue_equally():
    async with reading("a" * 200 + "b" * 200, 8, BY_TENANT) as member:
        for _ in range(100):
            member.begun.pop(next(iter(member.begun))).close()
        assert sorted(item.tenant for item in member.begun.values()) == list("aaaabbbb")


async def test_it_looks_ahead_only_as_far_as_it_is_told():
    sharing = Sharing(BY_TENANT.tenant_of, lambda: True, 20_000)
    async with reading("a" * 500 + "b", 8, sharing) as member:
        assert (member.position < 100, list(member.begun)) == (True, list(range(8)))


async def test_beside_an_engine_that_does_not_know_of_overtaking_it_keeps_the_order():
    sharing = Sharing(BY_TENANT.tenant_of, lambda: False, 10**6)
    async with reading("a" * 9 + "b", 8, sharing) as member:
        assert (list(member.begun), member.last.overtaken) == (list(range(8)), False)


async def test_in_order_it_begins_no_more_than_a_commit_can_list():
    async with reading("a" * 3000, 3000) as member:
        assert len(member.begun) > 1000
        assert member.last.open_offsets() == sorted(member.begun, reverse=True)


def test_a_full_ledger_fits_a_commit_and_reads_back():
    offsets = [i * 2**50 for i in reversed(range(MAX_OPEN))]
    commit = Commit.of(2**62, offsets)
    assert (commit.open_offsets(), len(commit.metadata) <= METADATA_CHARACTERS) == (offsets, True)


def test_a_commit_that_cannot_list_all_stops_short_and_says_so():
    rng = random.Random(0)
    for _ in range(200):
        span = rng.choice([3000, 20_000, 10**6])
        offsets = sorted(rng.sample(range(span), rng.randrange(1, 3000)), reverse=True)
        commit = Commit.of(span, offsets)
        assert len(commit.metadata) <= METADATA_CHARACTERS
        assert commit.open_offsets() == [each for each in offsets if each < commit.offset]
        assert commit.overtaken == (commit.offset < span)
        assert not (commit.overtaken and surely_fits(len(offsets), span))
