"""Stage 2: whole engines against Transformers, with each feature off, on alone, and on with others.

Transformers reads each request's prompt and the engine's own output, so one token that rounding
changed does not make all later ones differ.
"""

import math
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import torch

from tailrace_engine.core.build import build_runner
from tailrace_engine.core.loop import EngineCore
from tailrace_engine.layers.shard import Shard
from tailrace_engine.messages import AddRequest, Sampling
from tailrace_engine.scheduler.scheduler import Scheduler
from tailrace_engine.settings import EngineSettings
from tailrace_engine.speculation.ngram import NgramProposer
from tailrace_engine.structured.constraints import Constraints
from tailrace_engine.structured.grammars import GrammarCompiler
from tailrace_kernels.gpu.libraries import LIBRARIES
from tailrace_kernels.gpu.tiles import TileTable
from tests.gpu import families
from tests.gpu.stages import images
from tests.support.checkpoints import find
from tests.support.engines import random_tokens

METHODS = "int8", "int4"
FEATURES = "graphs", "overlap", "lora", "grammar", "speculation", *METHODS
# Steps with drafts never overlap, so it takes two sets to have everything on with everything else.
TOGETHER = [
    ("graphs", "overlap", "lora", "grammar", "int4"),
    ("graphs", "speculation", "lora", "grammar", "int8"),
]
NUM_LOGPROBS = 20
# Of a position's log-probabilities, as a share of the spread of its logits. Unrelated logits give
# about 1.4. With the reference's ops rounded to bfloat16, the worst position of these models has
# 0.02, or 0.08 with an fp8 cache.
TOLERANCE = 0.1
OTHER_TOLERANCES = {"float16": 0.02, "fp8": 0.2}
# Rounding changes the last expert of about one token in 30. This share of them may be further out.
SHARE_OF_ROUTING_TIES = 0.2
SPECULATION = '{"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}'
LETTERS = "abcdefghijklm"
REPEATED_TOKENS = 5, 6
TOKENIZER_SIZE = 258


def first_of(features, names):
    return next((feature for feature in features if feature in names), None)


def settings_for(target, folder, features):
    dtype = "float16" if "float16" in features else "bfloat16"
    return EngineSettings(
        backend="triton",
        dtype=dtype,
        kv_cache_dtype="fp8" if "fp8" in features else dtype,
        max_model_len=target.pick(2048, 64),
        max_num_seqs=4,
        max_num_batched_tokens=target.pick(1100, 20),
        kv_cache_memory_bytes=target.pick(1 << 28, 1 << 20),
        enforce_eager="graphs" not in features,
        quantization=first_of(features, METHODS),
        lora_modules=(f"tuned={families.adapter(folder)[0]}",) if "lora" in features else (),
        speculative_config=SPECULATION if "speculation" in features else None,
        attention_backend=first_of(features, LIBRARIES) or "TRITON_ATTN",
    )


@contextmanager
def quick_start(target):
    """A rehearsal has nothing to compile, and its short contexts need short spans to be split."""
    if not target.is_tiny:
        yield
        return
    with (
        patch.object(TileTable, "load", return_value=target.short_spans(multiprocessors=6)),
        patch("tailrace_engine.runner.builder.warm_up"),
    ):
        yield


def build_core(target, folder, features):
    settings = settings_for(target, folder, features)
    checkpoint = find(folder)
    threads = torch.get_num_threads()
    with quick_start(target):
        runner, info, *_ = build_runner(checkpoint, replace(settings, threads=threads), Shard())
    torch.set_num_threads(threads)  # for Transformers
    proposer = settings.speculation and NgramProposer(settings.speculation)
    constraints = Constraints(GrammarCompiler(checkpoint, info.vocab_size), info.vocab_size)
    overlap = int("overlap" in features)
    return EngineCore(Scheduler(runner.config), runner, overlap, constraints, proposer)


def requests_for(target, features):
    """The first decodes while the second's prompt is cut into chunks. The third hits its prefix."""
    length = target.pick(24, 4)
    greedy = Sampling(length, logprobs=NUM_LOGPROBS)
    # With only two tokens to choose from, drafts are made, and some of them are right.
    repeating = replace(greedy, max_tokens=2 * length, allowed_token_ids=REPEATED_TOKENS)
    seeded = replace(greedy, temperature=1, top_p=0.9, top_k=50, seed=3)
    if "grammar" in features:
        seeded = replace(seeded, grammar=f"start: /[{LETTERS}]{{400}}/")
    tuned = replace(greedy, adapter=int("lora" in features))
    long_prompt = random_tokens(target.pick(1300, 22), TOKENIZER_SIZE)
    return [
        AddRequest(0, [5, 6, 6, 5], replace(repeating, temperature=5, seed=1)),
        AddRequest(1, long_prompt, replace(greedy, prompt_logprobs=NUM_LOGPROBS)),
        AddRequest(2, [*long_prompt[: target.pick(1296, 16)], 7, 8], seeded),
        AddRequest(3, random_tokens(target.pick(300, 2), TOKENIZER_SIZE, seed=1), tuned),
    ]


def serve(core, requests):
    """Start one request in each step. Return each one's outputs, and the drafts that were run."""
    outputs = defaultdict(list)
    waiting = list(requests)
    with patch.object(core.runner, "forward", wraps=core.runner.forward) as forward:
        while waiting or core.busy:
            for output in core.step(waiting[:1]).outputs:
                assert not output.error, output.error
                outputs[output.id].append(output)
            waiting = waiting[1:]
    return outputs, sum(len(call.args[0].drafts) for call in forward.call_args_list)


def position_errors(oracle, request, outputs):
    tokens = [token for output in outputs for token in output.tokens]
    assert len(tokens) == request.sampling.max_tokens, f"request {request.id} ended early"
    scores = [each for output in outputs for each in output.prompt_logprobs]
    scores += [each for output in outputs for each in output.logprobs]
    text = request.prompt + tokens
    want = families.oracle_logprobs(oracle, text[:-1], len(scores))
    ids = [[token, *each.top_ids] for token, each in zip(text[-len(scores) :], scores, strict=True)]
    got = torch.tensor([[each.logprob, *each.top_logprobs] for each in scores])
    errors = (got - want.gather(1, torch.tensor(ids))).square().mean(1).sqrt() / want.std(1)
    # Prompt and output are judged apart, or a long prompt would outvote a fault in decoding.
    return [part for part in errors.split([len(scores) - len(tokens), len(tokens)]) if len(part)]


def check_choices(folder, request, outputs):
    """The tokens must be those that the request's options allow."""
    sampling = request.sampling
    tokens = [token for output in outputs for token in output.tokens]
    ranks = [each.rank for output in outputs for each in output.logprobs]
    if sampling.grammar:
        text = find(folder).load_tokenizer().decode(tokens)
        assert set(text) <= set(LETTERS), f"{text!r} breaks the grammar"
        assert len(text) >= len(tokens), f"{tokens} has tokens that are not text"
    elif sampling.allowed_token_ids:
        assert set(tokens) <= set(sampling.allowed_token_ids), f"{tokens} are not all allowed"
    else:
        assert max(ranks) <= (sampling.top_k or 1), f"the tokens have the ranks {ranks}"


def check_model(target, family, features):
    if "fp8" in features:
        target.require_fp8()
    for name in set(features) & set(LIBRARIES):
        target.library_ops(name)  # skips the case if it is not installed
    folder = families.checkpoint(target, family)
    requests = requests_for(target, features)
    outputs, num_drafts = serve(build_core(target, folder, features), requests)
    assert bool(num_drafts) == ("speculation" in features), f"{num_drafts} drafts were run"

    oracle_folder = families.rounded(folder, first_of(features, METHODS))
    base = families.load_oracle(oracle_folder)
    tolerance = OTHER_TOLERANCES.get(first_of(features, OTHER_TOLERANCES), TOLERANCE)
    worst = 0.0
    for request in requests:
        oracle = families.adapter(oracle_folder)[1] if request.sampling.adapter else base
        for errors in position_errors(oracle, request, outputs[request.id]):
            excused = math.ceil(SHARE_OF_ROUTING_TIES * len(errors)) if family == "experts" else 0
            error = errors.nan_to_num(math.inf).topk(excused + 1).values[-1].item()
            assert error <= tolerance, f"request {request.id} is off by {error:.3g} of the spread"
            worst = max(worst, error)
        check_choices(folder, request, outputs[request.id])
    return {"error": worst}


def cases(target):
    def case(family, features):
        name = f"{family} {'+'.join(features) or 'plain'}"
        return name, partial(check_model, target, family, features)

    # Families take turns, so that workers do not all compile the same kernels at once.
    for features in [(), *TOGETHER, *((feature,) for feature in FEATURES)]:
        for family in families.FAMILIES:
            yield case(family, features)
    yield case("dense", ("graphs", "overlap", "float16"))
    yield case("dense", ("graphs", "overlap", "fp8"))
    for name in LIBRARIES:
        yield case("dense", ("graphs", "overlap", name))
    for family in images.FAMILIES:
        yield f"{family} with an image", partial(images.check_images, target, family)
