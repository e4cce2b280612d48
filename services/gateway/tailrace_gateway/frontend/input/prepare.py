"""Resolves a caller's prompts and options into checked requests."""

import os
import random
import time
from dataclasses import dataclass

from tailrace_gateway.frontend.call import Call, Caller, ResponseOptions
from tailrace_gateway.frontend.catalog import Model
from tailrace_gateway.frontend.input.chat import Chat, Tool
from tailrace_gateway.frontend.input.grammar import build_grammar, forces_a_call
from tailrace_gateway.frontend.input.options import EmbeddingOptions, Options
from tailrace_gateway.frontend.input.prompts import Source, fit
from tailrace_gateway.frontend.limits.checks import check_copies, check_counts, check_response
from tailrace_gateway.frontend.limits.sizes import generated_token_size, repeated_prompts_size
from tailrace_gateway.frontend.output.detokenizer import DetokenizeOptions
from tailrace_gateway.frontend.output.parsers import reasoning
from tailrace_gateway.frontend.output.parsers.tool_calls import MARKERS, ToolParsing
from tailrace_gateway.settings import LimitSettings
from tailrace_shared.errors import RequestError
from tailrace_shared.events import FORMAT_VERSION, ID_BYTES, now_ms
from tailrace_shared.v1.events_pb2 import ModelCard, Request, SamplingParams
from tailrace_shared.validation import check_request

NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "min_p": 0.0, "top_k": 0, "repetition_penalty": 1.0}
COMPLETION_MAX_TOKENS = 16


@dataclass(frozen=True)
class Preparation:
    model: Model
    adapter: str
    card: ModelCard
    source: Source
    options: Options
    caller: Caller
    usual_context: int = 0  # what an answer with no max_tokens may fill, if less than the card's

    @property
    def chat(self) -> Chat | None:
        return self.source if isinstance(self.source, Chat) else None

    async def call(self, limits: LimitSettings, seeds: random.Random, seconds: float) -> Call:
        options, card, source = self.options, self.card, self.source
        self._check_task()
        check_counts(options, 1 if isinstance(source, Chat) else len(source), limits)
        tools = self._tool_parsing()
        prompts, were_cut = await fit(self.model.tokenizer, source, options, card, limits)
        sampling = await self._sampling(limits)
        template = Request(
            version=FORMAT_VERSION,
            priority=options.priority,
            cache_salt=options.cache_salt,
            adapter=self.adapter,
            tenant=self.caller.tenant,
            is_job=self.caller.is_job,
            created_ms=now_ms(),
            deadline_ms=now_ms() + round(seconds * 1000),
        )
        check_copies(
            sampling.ByteSize() * len(prompts) * options.n + 4 * options.n * sum(map(len, prompts)),
            limits,
        )
        requests = []
        for prompt in prompts:
            sampling.max_tokens = self._max_tokens(len(prompt))
            first = Request(prompt=prompt, sampling=sampling)
            first.MergeFrom(template)
            check_request(first, card)
            seed = seeds.getrandbits(64) if options.seed is None else options.seed
            for sample in range(options.n):
                requests.append(request := Request(id=os.urandom(ID_BYTES)))
                request.MergeFrom(first)
                request.sampling.seed = (seed + sample) % 2**64
        shown = self._presentation(requests[0], prompts, were_cut)
        self._bound_answer(requests, prompts, shown, limits)
        return Call(
            self.model,
            prompts,
            requests,
            self._decoding(sampling, prompts[0], tools),
            shown,
            seconds,
        )

    def _bound_answer(
        self,
        requests: list[Request],
        prompts: list[list[int]],
        shown: ResponseOptions,
        limits: LimitSettings,
    ) -> None:
        """Refuses an answer that could be too large, or lowers a max_tokens that was not given."""
        options = self.options
        sampling = requests[0].sampling
        size = options.n * repeated_prompts_size(prompts, sampling, shown)
        # A stream's tokens leave as they come, but a job's result holds them all again.
        if options.embeds or (options.stream and self.caller.door in ("http", "grpc")):
            check_response(size, limits)
            return
        token_size = generated_token_size(sampling)
        if options.ignore_eos:
            tokens = sum(request.sampling.max_tokens for request in requests)
        else:
            tokens = max(1, options.min_tokens) * len(requests)
        # Offline, the caller's own memory is at stake, so only what it is sure to get counts.
        if self.caller.door != "local" and not options.ignore_eos:
            if options.max_tokens is None:
                room = (limits.max_response_bytes - size) // (token_size * len(requests))
                for request in requests:
                    request.sampling.max_tokens = max(0, min(request.sampling.max_tokens, room))
            else:
                tokens = options.max_tokens * len(requests)
        check_response(size + token_size * tokens, limits)

    def _check_task(self) -> None:
        name = self.model.names[0]
        if self.card.embeds and not self.options.embeds:
            raise RequestError(f"{name} is an embedding model: use /v1/embeddings", "model")
        if self.options.embeds and not self.card.embeds:
            raise RequestError(f"{name} generates text, and makes no embeddings", "model")
        if self.chat and self.options.echo:
            raise RequestError("echo is supported only for completions", "echo")

    def _max_tokens(self, prompt_length: int) -> int:
        if self.options.max_tokens is not None:
            if self.options.max_tokens == 0 and not (
                self.options.echo or self.options.prompt_logprobs is not None
            ):
                raise RequestError(
                    "max_tokens must be at least 1, or 0 with echo or prompt_logprobs", "max_tokens"
                )
            return self.options.max_tokens
        context = self.card.max_model_len
        if prompt_length + self.options.min_tokens < self.usual_context:
            context = self.usual_context
        room = max(1, context - prompt_length)
        return min(
            room,
            (self.card.defaults.max_tokens or room)
            if self.chat or self.options.fills_context
            else COMPLETION_MAX_TOKENS,
        )

    async def _sampling(self, limits: LimitSettings) -> SamplingParams:
        """The caller's value, else the model's, else the neutral one."""
        options, card, tokenizer, grammar = self.options, self.card, self.model.tokenizer, ""
        if options.structured_outputs or forces_a_call(self.chat):
            grammar = await build_grammar(options, self.chat, limits, self.caller.tenant)
        eos = () if options.ignore_eos and not grammar else card.eos_token_ids
        echoed = options.logprobs if options.echo else None
        sampling = SamplingParams(
            min_tokens=options.min_tokens,
            presence_penalty=options.presence_penalty,
            frequency_penalty=options.frequency_penalty,
            logit_bias=options.logit_bias,
            stop_token_ids=sorted({*options.stop_token_ids, *eos}),
            allowed_token_ids=options.allowed_token_ids,
            grammar=grammar,
            logprobs=options.logprobs,
            prompt_logprobs=echoed if options.prompt_logprobs is None else options.prompt_logprobs,
        )
        defaults = NEUTRAL | {field.name: value for field, value in card.defaults.ListFields()}
        for name in NEUTRAL:
            value = getattr(options, name)
            setattr(sampling, name, defaults[name] if value is None else value)
        if spellings := [
            space + word.lstrip() for word in options.bad_words for space in ("", " ")
        ]:
            for ids in filter(None, await tokenizer.encode(spellings, add_special_tokens=False)):
                sampling.bad_words.add(ids=ids)
        marks = tokenizer.ids_of(reasoning.OPEN, reasoning.CLOSE)
        if grammar and self.chat and self.model.parses_reasoning and len(marks) == 2:
            sampling.thinking.extend(marks)
        return sampling

    def _tool_parsing(self) -> ToolParsing | None:
        if not (chat := self.chat) or chat.tool_choice == "none":
            return None
        own, names = self.model.tool_format, tuple(tool.function.name for tool in chat.tools)
        form = own if chat.tool_choice == "auto" else "required"
        if isinstance(chat.tool_choice, Tool):
            form, names = "named", (chat.tool_choice.function.name,)
        if not form:
            raise RequestError(
                "tool_choice auto needs to know how this model writes calls: serve it with "
                "--tool-call-parser, or ask for required or a named tool",
                "tool_choice",
            )
        return ToolParsing(form, names, chat.parallel_tool_calls, short_ids=own == "mistral")

    def _decoding(
        self, sampling: SamplingParams, prompt: list[int], tools: ToolParsing | None
    ) -> DetokenizeOptions:
        options, tokenizer = self.options, self.model.tokenizer
        reasons = bool(self.chat and self.model.parses_reasoning)
        opened = reasons and tokenizer.decode(prompt[-16:]).rstrip().endswith(reasoning.OPEN)
        # With a grammar, only a thought that has tokens of its own is let be.
        reasons &= not sampling.grammar or bool(sampling.thinking)
        markers = MARKERS * bool(tools) + (reasoning.OPEN, reasoning.CLOSE) * reasons
        return DetokenizeOptions(
            stop=options.stop,
            stop_token_ids=frozenset(sampling.stop_token_ids),
            eos_token_ids=frozenset(self.card.eos_token_ids),
            min_tokens=options.min_tokens,
            include_stop=options.include_stop_str_in_output,
            skip_special_tokens=options.skip_special_tokens,
            marker_ids=frozenset(tokenizer.ids_of(*markers)),
            reasoning="off" if not reasons else "opened" if opened else "on",
            tools=tools,
        )

    def _presentation(
        self, first: Request, prompts: list[list[int]], were_cut: list[bool]
    ) -> ResponseOptions:
        options, usage, echoes = self.options, self.options.stream_options, []
        if options.echo and not isinstance(self.source, Chat):
            echoes = [
                given if isinstance(given, str) and not cut else self.model.tokenizer.decode(ids)
                for given, ids, cut in zip(self.source, prompts, were_cut, strict=True)
            ]
        return ResponseOptions(
            request_id=options.request_id or first.id[:8].hex(),  # the rest guards its stream id
            created=int(time.time()),
            model_name=options.model or self.model.names[0],
            is_chat=bool(self.chat),
            with_token_ids=options.return_token_ids,
            final_usage=usage.include_usage,
            running_usage=usage.include_usage and usage.continuous_usage_stats,
            with_logprobs=options.logprobs is not None,
            with_prompt_logprobs=options.prompt_logprobs is not None,
            echoes=tuple(echoes),
            embedding_format=options.encoding_format
            if isinstance(options, EmbeddingOptions)
            else None,
        )
