"""Resolves a caller's prompts and options into checked requests."""

import os
import random
import time
from dataclasses import dataclass

from tailrace_gateway.frontend.choice import Decoding
from tailrace_gateway.frontend.options import Options
from tailrace_gateway.frontend.tokenizer import Tokenizer
from tailrace_shared.errors import RequestError
from tailrace_shared.events import FORMAT_VERSION, ID_BYTES, now_ms
from tailrace_shared.v1.events_pb2 import ModelCard, Request, SamplingParams
from tailrace_shared.validation import check_prompt, check_request

NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "min_p": 0.0, "top_k": 0, "repetition_penalty": 1.0}
COMPLETION_MAX_TOKENS = 16


@dataclass(frozen=True)
class Model:
    key: str
    names: tuple[str, ...]
    tokenizer: Tokenizer


@dataclass(frozen=True)
class Presentation:
    """What a door needs to write the answer, beside the deltas."""

    request_id: str
    created: int
    model_name: str
    is_chat: bool
    with_token_ids: bool
    final_usage: bool
    running_usage: bool


@dataclass(frozen=True)
class Call:
    """One API call. Choice i is requests[i], a sample of prompts[i // n]."""

    model: Model
    prompts: list[list[int]]
    requests: list[Request]
    decoding: Decoding
    presentation: Presentation
    timeout: float

    @property
    def resumable(self) -> bool:
        return bool(self.requests[0].context)

    @property
    def n(self) -> int:
        return len(self.requests) // len(self.prompts)


def build_call(
    model: Model,
    card: ModelCard,
    prompts: list[list[int]],
    options: Options,
    *,
    is_chat: bool,
    is_job: bool,
    seeds: random.Random,
    timeout: float,
) -> Call:
    prompts = [truncate(prompt, options, card) for prompt in prompts]
    sampling = resolve_sampling(options, card)
    requests = []
    for prompt in prompts:
        check_prompt(prompt, card, "messages" if is_chat else "prompt")
        room = card.max_model_len - len(prompt)
        default = (card.defaults.max_tokens or room) if is_chat else COMPLETION_MAX_TOKENS
        sampling.max_tokens = options.max_tokens or min(default, room)
        template = Request(
            version=FORMAT_VERSION,
            prompt=prompt,
            sampling=sampling,
            priority=options.priority,
            cache_salt=options.cache_salt,
            is_job=is_job,
            deadline_ms=now_ms() + round(timeout * 1000),
        )
        check_request(template, card)
        seed = seeds.getrandbits(64) if options.seed is None else options.seed
        for sample in range(options.n):
            request = Request(id=os.urandom(ID_BYTES))
            request.MergeFrom(template)
            request.sampling.seed = (seed + sample) % 2**64
            requests.append(request)
    decoding = Decoding(
        stop=options.stop,
        stop_token_ids=frozenset(sampling.stop_token_ids),
        eos_token_ids=frozenset(card.eos_token_ids),
        min_tokens=options.min_tokens,
        include_stop=options.include_stop_str_in_output,
        skip_special_tokens=options.skip_special_tokens,
    )
    usage = options.stream_options
    presentation = Presentation(
        request_id=options.request_id or requests[0].id.hex(),
        created=int(time.time()),
        model_name=options.model or model.names[0],
        is_chat=is_chat,
        with_token_ids=options.return_token_ids,
        final_usage=usage.include_usage,
        running_usage=usage.include_usage and usage.continuous_usage_stats,
    )
    return Call(model, prompts, requests, decoding, presentation, timeout)


def resolve_sampling(options: Options, card: ModelCard) -> SamplingParams:
    """The caller's value, else the model's, else the neutral one."""
    eos = () if options.ignore_eos else card.eos_token_ids
    sampling = SamplingParams(
        min_tokens=options.min_tokens,
        presence_penalty=options.presence_penalty,
        frequency_penalty=options.frequency_penalty,
        logit_bias=options.logit_bias,
        stop_token_ids=sorted({*options.stop_token_ids, *eos}),
        allowed_token_ids=options.allowed_token_ids,
    )
    defaults = NEUTRAL | {field.name: value for field, value in card.defaults.ListFields()}
    for name in NEUTRAL:
        value = getattr(options, name)
        setattr(sampling, name, defaults[name] if value is None else value)
    return sampling


def truncate(prompt: list[int], options: Options, card: ModelCard) -> list[int]:
    """Keep the prompt's end. -1 keeps as much as leaves room for the output."""
    keep = options.truncate_prompt_tokens
    if keep == 0:
        raise RequestError(
            "truncate_prompt_tokens must be -1 or at least 1", "truncate_prompt_tokens"
        )
    if keep == -1:
        keep = max(1, card.max_model_len - (options.max_tokens or 1))
    return prompt[-keep:] if keep else prompt
