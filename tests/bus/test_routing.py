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


def route(router, system, question=0):
    return router.partition("m", pb.Request(prompt=[system] * 64 + [question] * 30), 1, 3)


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
