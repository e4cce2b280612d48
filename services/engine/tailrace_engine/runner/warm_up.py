"""Steps that run at start-up: to measure memory, and so that no request waits for a compiler."""

from dataclasses import replace

from tailrace_engine.messages import Sampling
from tailrace_engine.runner.model_runner import PROMPT_LOGITS_AT_ONCE, ModelRunner
from tailrace_engine.scheduler.config import SchedulerConfig
from tailrace_engine.scheduler.plan import Chunk, NewRequest, StepPlan
from tailrace_shared.settings import MAX_LOGPROBS

COSTLIEST_SAMPLING = Sampling(
    max_tokens=1,
    temperature=1,
    top_p=0.9,
    frequency_penalty=1,
    repetition_penalty=1.1,
    logit_bias={0: 1},
    allowed_token_ids=(0,),
    logprobs=MAX_LOGPROBS,
)
WARM_UP_CONTEXT = 512  # kernels do not depend on the context's length, and a long one is slow


def worst_step(config: SchedulerConfig, max_model_len: int, *, drafts: int = 0) -> StepPlan:
    """Return a step with as many tokens and logits as it can have, at the end of the context.

    `drafts` is the most tokens that speculation may add to a request's logits.
    """
    budget = config.max_step_tokens
    end = max_model_len - 1
    num_requests = min(config.max_num_seqs, budget)
    share, rest = divmod(budget, num_requests)
    plan = StepPlan()
    for row in range(num_requests):
        size = min(end, share + 1 if row < rest else share)
        plan.new_requests.append(NewRequest(row, [0], 1, COSTLIEST_SAMPLING))
        plan.chunks.append(Chunk(row, end - size, size, num_logits=min(size, 1 + drafts)))
    return plan


def run_step(runner: ModelRunner, plan: StepPlan) -> None:
    """Its requests hold no blocks, so they all write to block 0. Nothing may be cached yet."""
    runner.sample(plan, runner.forward(plan), {})()


def warm_up(runner: ModelRunner, max_model_len: int, *, drafts: int = 0) -> None:
    """Run a step of each size for which the back end may have a kernel of its own."""
    config = runner.config
    for size in runner.model.ops.warm_up_sizes(config.max_step_tokens):
        context = min(max_model_len, max(WARM_UP_CONTEXT, size + 1))
        crowd = replace(config, max_num_batched_tokens=size, images=None)
        run_step(runner, worst_step(crowd, context, drafts=drafts))

        # The output head also runs on a prompt's positions, however few the requests are.
        plan = worst_step(replace(crowd, max_num_seqs=1), context)
        row, start, num_tokens, _ = plan.chunks[0]
        plan.prompt_logprobs[row] = range(start, start + min(num_tokens, PROMPT_LOGITS_AT_ONCE))
        run_step(runner, plan)
