"""A slow grammar delays only its own request. The tests hold masks back, and count steps."""

import copy
import itertools
import os
import random
import threading
import time
from collections import defaultdict
from dataclasses import replace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tailrace_engine.core.loop import EngineCore
from tailrace_engine.messages import AbortRequest, AddRequest, Sampling
from tailrace_engine.scheduler.config import SchedulerConfig
from tailrace_engine.scheduler.scheduler import LONG_PAUSE_STEPS, Scheduler
from tailrace_engine.speculation.ngram import NgramProposer
from tailrace_engine.speculative_config import SpeculativeConfig
from tailrace_engine.structured import constraints
from tailrace_engine.structured.constraints import Constraints
from tailrace_engine.structured.lanes import BACKGROUND_NICENESS, MAX_THREADS
from tailrace_engine.structured.masks import ConstraintError
from tests.support.engines import audit_blocks
from tests.support.fakes import FakeRunner, digest, expected_output, next_token

VOCAB = 4
ROOMY = SchedulerConfig(num_blocks=4000, block_size=4, max_num_seqs=256, max_num_batched_tokens=512)
MODES = [{}, {"overlap": 1}, {"drafts": True}, {"overlap": 1, "drafts": True}]


class MaskedRunner(FakeRunner):
    """Draws the next allowed token, counting up from the one that it would have drawn."""

    def sample(self, plan, logits, masks):
        self.masks = {row: list(own) for row, own in masks.items()}
        return super().sample(plan, logits, masks)

    def draw(self, row, length):
        token = super().draw(row, length)
        if self.masks.get(row):
            token = self.tokens[row][length] = nearest_allowed(token, self.masks[row].pop(0)[0])
        return token


def nearest_allowed(token, bits):
    return next(each % VOCAB for each in itertools.count(token) if bits >> each % VOCAB & 1)


def allowed_after(output):
    """It depends on the whole output, so a stale or missing mask changes the answer."""
    return 1 + hash(tuple(output)) % (2**VOCAB - 1)


def expected(add):
    if not add.sampling.grammar:
        return expected_output(add.prompt, add.sampling, VOCAB)
    state = 0
    for token in add.prompt:
        state = digest(state, token)
    output = []
    while len(output) < add.sampling.max_tokens:
        token = next_token(state, add.sampling.seed, VOCAB)
        output.append(nearest_allowed(token, allowed_after(output)))
        state = digest(state, output[-1])
    return output


class Matcher:
    def __init__(self, grammar, before):
        before(grammar, "compile", 0)
        self.grammar = grammar
        self.before = before
        self.output = []

    def consume(self, token, *, may_be_slow):
        self.before(self.grammar, "consume", len(self.output))
        self.output.append(token)

    def allowed(self):
        self.before(self.grammar, "mask", len(self.output))
        return allowed_after(self.output), False

    def copy(self):
        twin = copy.copy(self)
        twin.output = list(self.output)
        return twin


class Engine:
    """A grammar named "mask 3" is held at its mask after 3 tokens, until `release` is set."""

    def __init__(self, config=ROOMY, *, overlap=0, drafts=False, before=None):
        proposer = NgramProposer(SpeculativeConfig(3, 3, 1)) if drafts else None
        grammars = Constraints(lambda grammar: Matcher(grammar, before or self.hold), VOCAB)
        runner = MaskedRunner(config, VOCAB, audit=config is not ROOMY)
        self.core = EngineCore(Scheduler(config), runner, overlap, grammars, proposer)
        self.release = threading.Event()
        self.held = []  # native thread ids
        self.tokens = defaultdict(list)
        self.ends = {}

    def hold(self, grammar, stage, count):
        if grammar.split()[:2] == [stage, str(count)]:
            self.held.append(threading.get_native_id())
            self.release.wait(120)

    def step(self, *commands):
        report = self.core.step(commands)
        for output in report.outputs:
            assert output.id not in self.ends
            self.tokens[output.id] += output.tokens
            if output.finish_reason or output.error:
                self.ends[output.id] = output.finish_reason or output.error
        audit_blocks(self.core.scheduler)
        return report

    def run_until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            self.step()

    def finish(self, *adds):
        self.release.set()
        self.run_until(lambda: not self.core.busy)
        for add in adds:
            assert add.generated + self.tokens[add.id] == expected(add)


def request(number, grammar="", length=12, **fields):
    return AddRequest(
        number, [number % VOCAB] * 5, Sampling(length, seed=number, grammar=grammar), **fields
    )


def resumed(add, count):
    return replace(add, generated=expected(add)[:count])


@pytest.mark.parametrize("mode", MODES, ids=str)
@pytest.mark.parametrize(
    "slow",
    [
        *(request(0, grammar) for grammar in ("compile 0", "mask 0", "mask 3", "consume 3")),
        resumed(request(0, "consume 3 of a replay"), 8),
    ],
    ids=lambda add: add.sampling.grammar,
)
def test_another_stream_gets_a_token_in_every_step(slow, mode):
    engine = Engine(**mode)
    engine.step(slow)
    engine.run_until(lambda: engine.held)
    plain = request(1, length=200)
    engine.step(plain)
    for _ in range(30):
        assert 1 in [output.id for output in engine.step().outputs]
    assert len(engine.tokens[0]) <= 4
    engine.finish(slow, plain)


def test_a_paused_request_is_not_computed_and_the_loop_sleeps_but_reports(monkeypatch):
    engine = Engine()
    engine.step(slow := request(0, "mask 3"))
    engine.run_until(lambda: engine.held)
    engine.step()
    monkeypatch.setattr(engine.core.runner, "forward", None)
    reports = [engine.step() for _ in range(5)]
    assert all(report.seconds >= constraints.IDLE_SECONDS for report in reports)
    assert {(report.running, report.waiting) for report in reports} == {(1, 0)}
    monkeypatch.undo()
    engine.finish(slow)


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_quick_masks_cost_no_step(mode, monkeypatch):
    monkeypatch.setattr(constraints, "WAIT_SECONDS", 60)  # however busy this machine is
    engine = Engine(**mode)
    adds = [request(number, f"quick {number % 2}", 1000) for number in range(6)]
    engine.step(*adds)
    engine.run_until(lambda: len(engine.tokens) == len(adds))
    for _ in range(30):
        assert len(engine.step().outputs) == len(adds)
    engine.step(*(AbortRequest(add.id) for add in adds))


@pytest.mark.parametrize("stage", ["compile 0", "mask 1", "consume 1"])
@pytest.mark.parametrize(
    ("grammars", "tenant"),
    [(1, "same"), (3, "same"), (40, "other")],
    ids=["one call", "three calls", "another tenant"],
)
def test_many_slow_grammars_leave_a_thread_for_a_quick_one(stage, grammars, tenant):
    engine = Engine()
    slow = [request(n, f"{stage} {n % grammars}", 4, tenant="same") for n in range(40)]
    engine.step(*slow)
    engine.run_until(lambda: len(engine.held) >= min(2 * grammars, MAX_THREADS))
    engine.step(quick := request(99, "quick", tenant=tenant))
    engine.run_until(lambda: 99 in engine.ends)
    assert list(engine.ends) == [99]
    assert len(engine.held) <= MAX_THREADS
    engine.finish(quick, *slow)


def test_a_slow_grammar_takes_its_tokens_without_the_gil_live_and_in_a_replay(monkeypatch):
    def consume(matcher, token, *, may_be_slow):
        without_gil.append(may_be_slow)
        matcher.output.append(token)

    monkeypatch.setattr(Matcher, "consume", consume)
    monkeypatch.setattr(constraints.time, "thread_time", itertools.count().__next__)
    for add, first in (request(0, "slow"), True), (resumed(request(0, "slow"), 8), False):
        without_gil = []
        engine = Engine()
        engine.step(add)
        engine.finish(add)
        assert without_gil == [first] + [True] * 10


def test_a_slow_mask_leaves_the_cores_to_the_model():
    engine = Engine()
    engine.step(slow := request(0, "mask 3"))
    engine.run_until(lambda: engine.held)
    usual = os.getpriority(os.PRIO_PROCESS, 0)
    lowered = min(19, usual + BACKGROUND_NICENESS)
    engine.run_until(lambda: os.getpriority(os.PRIO_PROCESS, engine.held[0]) == lowered)
    assert os.getpriority(os.PRIO_PROCESS, 0) == usual
    engine.finish(slow)


def test_a_grammar_known_to_be_slow_is_neither_waited_for_nor_drawn_twice(monkeypatch):
    monkeypatch.setattr(constraints, "WAIT_SECONDS", 600)
    monkeypatch.setattr(constraints.time, "thread_time", itertools.count().__next__)
    engine = Engine(SchedulerConfig(100, 4, 8, 64))
    engine.step(slow := request(0, "mask 3"))
    engine.run_until(lambda: engine.held)
    engine.step(plain := request(1))
    engine.run_until(lambda: 1 in engine.ends)
    engine.finish(slow, plain)
    draws = sum(chunk.num_logits for plan in engine.core.runner.plans for chunk in plan.chunks)
    assert draws == len(engine.tokens[0]) + len(engine.tokens[1])


@pytest.mark.parametrize(
    "config", [SchedulerConfig(100, 4, 2, 64), SchedulerConfig(6, 4, 8, 64)], ids=["rows", "blocks"]
)
def test_a_request_that_is_paused_for_long_gives_its_room_to_one_that_waits(config):
    engine = Engine(config)
    slow = [request(number, "mask 3") for number in range(2)]
    engine.step(*slow)
    engine.run_until(lambda: len(engine.held) == 2)
    plain = replace(request(2, length=3), prompt=[3] * 17)
    engine.step(plain)
    for _ in range(LONG_PAUSE_STEPS + 4):
        engine.step()
    assert engine.ends == {2: "length"}
    engine.finish(plain, *slow)


@pytest.mark.parametrize("grammar", ["compile 0", "mask 3"])
def test_a_request_can_be_cancelled_while_it_is_held(grammar):
    engine = Engine()
    engine.step(request(0, grammar))
    engine.run_until(lambda: engine.held)
    report = engine.step(AbortRequest(0))
    assert (report.running, report.waiting, engine.core.busy) == (0, 0, False)
    engine.step(after := request(1, grammar))
    engine.finish(after)
    assert list(engine.ends) == [1]


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_a_grammar_that_fails_midway_fails_alone_and_once(mode):
    def fail(grammar, stage, count):
        if (grammar, stage, count) == ("bad", "mask", 3):
            raise ConstraintError("too many items")

    engine = Engine(before=fail, **mode)
    bad = request(0, "bad")
    engine.step(bad, good := request(1, "good"))
    # Masks are then made between steps too, so a mask and the next one's error come together.
    engine.run_until(lambda: time.sleep(0.002) or 0 in engine.ends)
    engine.finish(good)
    assert (engine.tokens[0], engine.ends[0]) == (expected(bad)[:3], "too many items")


@settings(max_examples=150)
@example(seed=14, num_blocks=6, seqs=5, budget=17, caching=False, mode={"overlap": 1}, state=0)
@given(
    seed=st.integers(),
    num_blocks=st.integers(5, 12),
    seqs=st.integers(1, 5),
    budget=st.integers(1, 20),
    caching=st.booleans(),
    mode=st.sampled_from(MODES),
    state=st.sampled_from([0, 2]),
)
def test_late_masks_change_no_token(seed, num_blocks, seqs, budget, caching, mode, state):
    """Each mask is held for a random number of steps, amid preemptions, replays and aborts."""
    rng = random.Random(seed)
    config = SchedulerConfig(num_blocks, 4, seqs, budget, caching, blocks_per_state=state)
    engine = Engine(config, **mode)
    engine.core._constraints._lanes = SteppedLanes(rng)
    engine.core._constraints._all_made.wait = lambda _: None  # no other thread would end the wait
    adds = {}
    for number in range(12):
        add = request(number, rng.choice(["", "g", "g"]), tenant=rng.choice("xy"))
        add = replace(add, priority=rng.choice([0, 0, 1]), is_job=rng.random() < 0.2)
        adds[number] = resumed(add, rng.choice([0, 0, 4]))
        engine.step(adds[number])
        if rng.random() < 0.2:
            engine.step(AbortRequest(adds.pop(rng.choice(list(adds))).id))
        for _ in range(rng.randrange(10)):
            engine.step()
    for _ in range(5000):  # a bound in steps, so that a request that never ends fails quickly
        if engine.core.busy:
            engine.step()
    assert not engine.core.busy
    engine.finish(*adds.values())


class SteppedLanes:
    """Runs each piece of work on the core's thread, a random number of steps late."""

    def __init__(self, rng):
        self.rng = rng
        self.now = 0
        self.due = defaultdict(list)

    def submit(self, tenant, kind, group, work):
        self.due[self.now + self.rng.choice([1, 1, 2, 3, 30])].append(work)

    def replace_overdue(self):
        self.now += 1
        for work in self.due.pop(self.now, ()):
            work()
