"""Which requests a gateway moves when an engine falls silent. test_simulation.py has the rest."""

import pytest

from tailrace_shared.bus.kafka.gateway.rescue import Whereabouts, plan_rescues
from tailrace_shared.bus.kafka.routing import HEARTBEATS_UNTIL_SUSPECT, Router
from tailrace_shared.events import EPOCHS_PER_HANDOVER
from tailrace_shared.fleet import FEATURES
from tailrace_shared.v1 import events_pb2 as pb

SAME = {"key": "m", "max_model_len": 100, "features": FEATURES, "fingerprint": "a"}


def status(index, card=(), **more):
    """Engine i reads partition i, and its fences name the holder 10 + i."""
    fields = {"card": SAME | dict(card), "request_partitions": [index], "holder": 10 + index}
    return pb.EngineStatus(engine_id=str(index), **fields | more)


def fall_silent(router, *others, heartbeats=HEARTBEATS_UNTIL_SUSPECT):
    router.heartbeats += heartbeats
    for each in others:
        router.update(each)


@pytest.fixture
def router():
    router = Router()
    for index in range(3):
        router.update(status(index))
    return router


def request_in(partition):
    whereabouts = Whereabouts.of("m", pb.Request(id=b"id", version=1))
    whereabouts.partition = partition
    return whereabouts


def token(start, epoch=1, **more):
    return pb.Event(epoch=epoch, start=start, tokens={"ids": [7]}, **more)


def takeover(holder, epoch):
    return pb.Event(epoch=epoch, fence={"takeover": True, "holder": holder})


def test_only_a_silent_engines_requests_move_and_only_once(router):
    stranded = request_in(0)
    requests = [stranded, request_in(1), request_in(None)]
    fall_silent(router, status(1), heartbeats=HEARTBEATS_UNTIL_SUSPECT - 1)
    assert not plan_rescues(router, requests)
    fall_silent(router, status(1), heartbeats=1)
    [(whereabouts, copy, partition)] = plan_rescues(router, requests)
    assert (whereabouts, copy.handovers, copy.version, partition) == (stranded, 1, 2, 1)
    stranded.on_copy_stored(copy, partition)
    assert not plan_rescues(router, requests)


def test_a_request_that_still_gets_tokens_or_has_ended_stays(router):
    ended = request_in(0)
    ended.observe(token(0, finish=pb.FINISH_REASON_STOP), router.heartbeats)
    fall_silent(router, status(1))
    running = request_in(0)
    running.observe(token(0), router.heartbeats)
    assert not plan_rescues(router, [ended, running])


def test_a_request_is_followed_to_the_engine_that_took_it_over(router):
    request = request_in(0)
    request.observe(takeover(12, EPOCHS_PER_HANDOVER + 1), 0)
    request.observe(takeover(10, EPOCHS_PER_HANDOVER + 1), 0)  # the first fence has won
    fall_silent(router, status(1), status(2))
    assert not plan_rescues(router, [request])
    fall_silent(router, status(1))
    [rescue] = plan_rescues(router, [request])
    assert rescue.copy.handovers == 2


def test_a_partition_that_has_a_new_owner_needs_no_rescue(router):
    fall_silent(router, status(1, request_partitions=[0, 1]))
    assert not plan_rescues(router, [request_in(0)])


@pytest.mark.parametrize(
    "others",
    [
        [],
        [status(1, load={"stalled": True})],
        [status(1, {"fingerprint": "b"})],
        [status(1), status(2, {"features": []})],
    ],
    ids=["alone", "stalled", "other weights", "beside release 920afdb"],
)
def test_without_a_fit_engine_a_request_waits_for_its_consumer_group(router, others):
    request = request_in(0)
    request.observe(token(0, fingerprint="a"), 0)
    fall_silent(router, *others)
    assert not plan_rescues(router, [request])


def test_a_copy_that_release_920afdb_may_have_inherited_is_made_again(router):
    request = request_in(0)
    epoch = EPOCHS_PER_HANDOVER + 1
    request.observe(takeover(11, epoch), 0)
    fall_silent(router, status(0), status(1), status(2, {"features": []}))
    assert not plan_rescues(router, [request])
    request.observe(pb.Event(epoch=epoch, fence={"release": True}), 0)
    [(_, copy, partition)] = plan_rescues(router, [request])
    assert partition != 2
    request.on_copy_stored(copy, partition)
    assert not plan_rescues(router, [request])


def test_the_other_copies_are_cancelled_only_at_the_true_end():
    request = request_in(0)
    request.on_copy_stored(request.make_copy(), 1)
    epoch = EPOCHS_PER_HANDOVER + 1
    assert not request.observe(takeover(11, epoch), 0)
    assert not request.observe(token(0, finish=pb.FINISH_REASON_STOP), 0)  # from the zombie
    assert request.observe(token(0, epoch, finish=pb.FINISH_REASON_STOP), 0)
