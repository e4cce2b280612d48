"""The length of a draft follows its chances and the load. The costs are given, not timed."""

import random
from collections import Counter

import pytest

from tailrace_engine.core.loop import EngineCore
from tailrace_engine.messages import AddRequest, Sampling
from tailrace_engine.scheduler.config import SchedulerConfig
from tailrace_engine.scheduler.plan import Guess
from tailrace_engine.scheduler.scheduler import Scheduler
from tailrace_engine.speculation.adaptive import AdaptiveProposer
from tailrace_engine.speculation.costs import Costs
from tailrace_engine.speculative_config import SpeculativeConfig
from tests.support.engines import answers
from tests.support.fakes import FakeRunner, expected_output

VOCAB = 1000
LENGTH = 600
# As on a CPU: a few tokens cost as much as one, and each further token costs the same.
STEP_COSTS = Costs([0, 6, 16], [100, 100, 270])
GUESS_COSTS = Costs([0, 1], [10, 10])


class Drafter:
    """It claims a `probability` for each guess, and is right with the chance `accuracy`."""

    def __init__(self, accuracy, probability):
        self.accuracy = accuracy
        self.probability = probability
        self.num_passes = 0
        self.random = random.Random(0)
        self.texts = {}

    def keep_only(self, requests):
        pass

    def guess(self, drafts):
        self.num_passes += 1
        guesses = {}
        for request, draft in drafts.items():
            token = self.texts[request.id][len(request.token_ids) + len(draft)]
            is_wrong = self.random.random() > self.accuracy
            guesses[request] = Guess((token + is_wrong) % VOCAB, self.probability)
        return guesses


def make_core(drafter):
    config = SchedulerConfig(1000, 16, 16, 256)
    proposer = AdaptiveProposer(SpeculativeConfig(), drafter, STEP_COSTS, GUESS_COSTS)
    return EngineCore(Scheduler(config), FakeRunner(config, VOCAB, audit=False), proposer=proposer)


def run(core, drafter, batch_size=1):
    adds = [AddRequest(index, [1], Sampling(LENGTH, seed=index)) for index in range(batch_size)]
    want = [expected_output(add.prompt, add.sampling, VOCAB) for add in adds]
    drafter.texts = {index: [1, *output] for index, output in enumerate(want)}
    counts = Counter()
    assert [each.tokens for each in answers(core, adds, counts)] == want
    return counts


def mean_length(accuracy, batch_size=1):
    drafter = Drafter(accuracy, probability=accuracy)
    counts = run(make_core(drafter), drafter, batch_size)
    return counts["draft_tokens"] / (batch_size * LENGTH - counts["accepted_tokens"])


def test_drafts_are_longer_where_more_of_them_are_accepted():
    assert 4.5 < mean_length(0.95) <= 5
    assert 1.5 < mean_length(0.55) < 3
    assert mean_length(0.02) < 0.2


def test_drafts_shorten_as_the_batch_grows():
    lengths = [mean_length(0.7, batch_size) for batch_size in (1, 2, 8)]
    assert lengths[0] > lengths[1] > 1
    assert lengths[2] < 0.1


def test_a_drafter_that_is_sure_and_wrong_is_given_up_and_later_tried_again():
    drafter = Drafter(accuracy=0, probability=0.99)
    core = make_core(drafter)
    run(core, drafter)
    assert drafter.num_passes < LENGTH / 5
    drafter.accuracy = 1
    assert run(core, drafter)["accepted_tokens"] > 0.7 * LENGTH


def test_costs_ignore_noise_and_go_on_in_a_straight_line():
    noise = iter([50, 0, 0, 9, 0, 0, 50, 0, 7, 0, 0, 0])
    costs = Costs.measure(lambda size: max(4, size) + next(noise), max_tokens=16)
    assert [costs.of(size) for size in (1, 4, 5, 100)] == pytest.approx([4, 4, 5, 100])
