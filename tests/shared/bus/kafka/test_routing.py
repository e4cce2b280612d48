"""Which engine gets a request."""

from collections import Counter

import pytest

from tailrace_shared.bus.kafka.routing import SILENT_BEATS, Router
from tailrace_shared.v1 import events_pb2 as pb


def router(*loads, **more):
    made = Router()
    for index, load in enumerate(loads):
        made.update(status(index, load, **more))
    return made


def status(index, load, stalled=False, card=(), **more):
    card = {"key": "m", "max_model_len": 1000, **dict(card)}
    fields = {
        "card": card,
        "load": {"running": load, "stalled": stalled},
        "request_partitions": [index],
    }
    return pb.EngineStatus(engine_id=str(index), **fields, **more)


def route(router, system, question=0, ends=False, **more):
    request = pb.Request(id=b"%d" % question, prompt=[system] * 64 + [question] * 30, **more)
    partition = router.partition("m", [request])
    router.release([request] if ends else [])
    return partition


def test_requests_that_have_ended_do_not_make_an_engine_busy():
    one = router(0, 0, 0)
    assert len({route(one, 1, question, ends=True) for question in range(50)}) == 1


def test_a_prefix_stays_with_one_engine_whichever_gateway_sends_it():
    chosen = [{route(router(0, 0, 0), system, q) for q in range(4)} for system in range(30)]
    assert {len(engines) for engines in chosen} == {1}
    assert set.union(*chosen) == {0, 1, 2}


def test_a_flood_of_one_prefix_spreads():
    one = router(0, 0, 0)
    assert min(Counter(route(one, 1, question) for question in range(300)).values()) > 70


def test_a_busy_or_leaving_engine_is_passed_over():
    one = router(500, 0, 0)
    one.update(status(1, 0, leaving=True))
    assert {route(one, system) for system in range(30)} == {2}


def test_a_stalled_or_silent_engine_gets_requests_only_if_no_other_can():
    one = router(0, 0, 0)
    one.beats += SILENT_BEATS
    one.update(status(1, 0, stalled=True))
    one.update(status(2, 100))
    assert {route(one, system) for system in range(30)} == {2}
    one.update(status(2, 0, leaving=True))
    assert {route(one, system) for system in range(30)} == {1}


@pytest.mark.parametrize(
    ("card", "needs", "lack"),
    [
        ({"adapters": ["sql"]}, {"adapter": "sql"}, "the adapter 'sql'"),
        ({"max_model_len": 2000}, {"sampling": {"max_tokens": 1000}}, "a context of 1094 tokens"),
        ({"fingerprint": "new"}, {"fingerprint": "new"}, "fingerprint new"),
        ({"features": ["continuation"]}, {"version": 2}, "a release that can continue"),
    ],
)
def test_a_request_goes_to_the_engine_that_can_serve_it_however_busy(card, needs, lack):
    one = router(0, 0, card={"fingerprint": "old"})
    assert route(one, 0, **needs) is None
    assert lack in one.lack("m", pb.Request(prompt=[0] * 94, **needs))
    one.update(status(2, 500, card=card))
    assert {route(one, system, **needs) for system in range(30)} == {2}


def test_the_choices_of_a_call_get_the_same_weights():
    one = Router()
    for index, weights in enumerate("aab"):
        one.update(status(index, 0, card={"fingerprint": weights}))
    used = set()
    for call in range(30):
        requests = [pb.Request(id=b"%d" % i, prompt=[call, i] * 20) for i in range(20)]
        one.pin("m", requests)
        used.add(frozenset(one.partition("m", [request]) for request in requests))
        one.release(requests)
    assert used == {frozenset([0, 1]), frozenset([2])}
