"""Which engine gets a request."""

from collections import Counter

from tailrace_shared.bus.kafka.routing import Router
from tailrace_shared.v1 import events_pb2 as pb


def router(*loads, **more):
    made = Router()
    for index, load in enumerate(loads):
        made.update(status(index, load, **more))
    return made


def status(index, load, **more):
    fields = {"card": {"key": "m"}, "load": {"running": load}, "request_partitions": [index]}
    return pb.EngineStatus(engine_id=str(index), **fields, **more)


def route(router, system, question=0, ends=False):
    request = pb.Request(id=b"%d" % question, prompt=[system] * 64 + [question] * 30)
    partition = router.partition("m", [request], 3)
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
