"""Which engine gets a request."""

from collections import Counter

import pytest

from tailrace_shared.bus.kafka.routing import HEARTBEATS_UNTIL_SUSPECT, Router
from tailrace_shared.v1 import events_pb2 as pb


def router_with(*loads, **more):
    """Engine i has the load loads[i], and reads partition i."""
    router = Router()
    for index, load in enumerate(loads):
        router.update(status(index, load, **more))
    return router


def status(index, load, stalled=False, card=(), **more):
    card = {"key": "m", "max_model_len": 1000, **dict(card)}
    fields = {
        "card": card,
        "load": {"running": load, "stalled": stalled},
        "request_partitions": [index],
    }
    return pb.EngineStatus(engine_id=str(index), **fields, **more)


def route(router, system, question=0, ends=False, **more):
    """The engine for a prompt made of a system prompt and a question."""
    request = pb.Request(id=b"%d" % question, prompt=[system] * 64 + [question] * 30, **more)
    partition = router.choose_partition("m", [request])
    if ends:
        router.release([request])
    return partition


def test_requests_that_have_ended_do_not_make_an_engine_busy():
    router = router_with(0, 0, 0)
    assert len({route(router, 1, question, ends=True) for question in range(50)}) == 1


def test_a_prefix_stays_with_one_engine_whichever_gateway_sends_it():
    chosen = [{route(router_with(0, 0, 0), system, q) for q in range(4)} for system in range(30)]
    assert {len(engines) for engines in chosen} == {1}
    assert set.union(*chosen) == {0, 1, 2}


def test_a_flood_of_one_prefix_spreads():
    router = router_with(0, 0, 0)
    assert min(Counter(route(router, 1, question) for question in range(300)).values()) > 70


def test_a_busy_or_leaving_engine_is_passed_over():
    router = router_with(500, 0, 0)
    router.update(status(1, 0, leaving=True))
    assert {route(router, system) for system in range(30)} == {2}


def test_a_stalled_or_silent_engine_gets_requests_only_if_no_other_can():
    router = router_with(0, 0, 0)
    router.heartbeats += HEARTBEATS_UNTIL_SUSPECT
    router.update(status(1, 0, stalled=True))
    router.update(status(2, 100))
    assert {route(router, system) for system in range(30)} == {2}
    router.update(status(2, 0, leaving=True))
    assert {route(router, system) for system in range(30)} == {1}


@pytest.mark.parametrize(
    ("card", "needs", "missing"),
    [
        ({"adapters": ["sql"]}, {"adapter": "sql"}, "the adapter 'sql'"),
        ({"max_model_len": 2000}, {"sampling": {"max_tokens": 1000}}, "a context of 1094 tokens"),
        ({"fingerprint": "new"}, {"fingerprint": "new"}, "fingerprint new"),
        ({"features": ["continuation"]}, {"version": 2}, "a release that can continue"),
    ],
)
def test_a_request_goes_to_the_engine_that_can_serve_it_however_busy(card, needs, missing):
    router = router_with(0, 0, card={"fingerprint": "old"})
    assert route(router, 0, **needs) is None
    assert missing in router.shortfall("m", pb.Request(prompt=[0] * 94, **needs))
    router.update(status(2, 500, card=card))
    assert {route(router, system, **needs) for system in range(30)} == {2}


def test_the_choices_of_a_call_get_the_same_weights():
    router = Router()
    for index, weights in enumerate("aab"):
        router.update(status(index, 0, card={"fingerprint": weights}))
    used = set()
    for call in range(30):
        requests = [pb.Request(id=b"%d" % i, prompt=[call, i] * 20) for i in range(20)]
        router.pin_weights("m", requests)
        used.add(frozenset(router.choose_partition("m", [request]) for request in requests))
        router.release(requests)
    assert used == {frozenset([0, 1]), frozenset([2])}
