"""Builds a Call from a FrontendRequest. Every check of a request happens before this ends."""

import os
import random
import time

from tailrace_gateway.frontend.call import Call, ResponseOptions
from tailrace_gateway.frontend.catalog import Catalog, Model
from tailrace_gateway.frontend.grammars.build import GrammarBuilder
from tailrace_gateway.frontend.images.prompts import check_reads_images
from tailrace_gateway.frontend.input.chat import Chat
from tailrace_gateway.frontend.input.prompts import PromptTokenizer, TokenizedPrompt
from tailrace_gateway.frontend.input.sampling import (
    eos_token_ids,
    resolve_max_tokens,
    resolve_sampling,
)
from tailrace_gateway.frontend.input.tasks import check_task, pooling_params, texts_to_compare
from tailrace_gateway.frontend.limits.checks import check_requests_size
from tailrace_gateway.frontend.limits.response_size import limit_response_size
from tailrace_gateway.frontend.limits.sizes import requests_size
from tailrace_gateway.frontend.output.resolve import (
    check_tool_choice,
    plan_thought,
    resolve_detokenize_options,
    resolve_reply_parsing,
)
from tailrace_gateway.frontend.request import Caller, FrontendRequest
from tailrace_gateway.settings import LimitSettings
from tailrace_shared.events import ID_BYTES, now_ms, version_of
from tailrace_shared.fleet import fingerprint_for
from tailrace_shared.v1.events_pb2 import Request, SamplingParams
from tailrace_shared.validation import check_request, check_token_ids

# The rest of a request's id stays secret, since it proves that a client owns a stream.
PUBLIC_ID_BYTES = 8


class CallBuilder:
    """Builds one call, and checks it against the card of one of the model's engines."""

    def __init__(
        self,
        request: FrontendRequest,
        caller: Caller,
        *,
        catalog: Catalog,
        model: Model,
        adapter: str,
        limits: LimitSettings,
    ) -> None:
        self._request = request
        self._caller = caller
        self._catalog = catalog
        self._model = model
        self._adapter = adapter
        self._limits = limits
        self._has_images = bool(request.images.parts)
        if self._has_images:
            check_reads_images(catalog, model, request.images.parts, caller)
        self._card = catalog.card(
            model, adapter, can_wait=caller.is_job, for_images=self._has_images
        )
        self._usual_context = catalog.usual_context(model, adapter, for_images=self._has_images)

    async def build(self, *, seeds: random.Random, timeout_seconds: float) -> Call:
        """`seeds` gives a seed to each prompt whose caller set none."""
        request = self._request
        model = self._model
        card = self._card
        limits = self._limits

        check_task(request, model.names[0], card)
        check_tool_choice(request.chat, model)
        tokenized, compared = await self._tokenize()
        prompts = [prompt.token_ids for prompt in tokenized]
        thought = plan_thought(request, model, prompts[0])
        check_token_ids(request.options.stop_token_ids, card, "stop_token_ids")
        stop_ids = eos_token_ids(model, card).union(request.options.stop_token_ids)
        grammars = GrammarBuilder(model.tokenizer, stop_ids, limits, self._caller.tenant)
        grammar = await grammars.build(request.options, request.chat, thought)
        reply = resolve_reply_parsing(request.chat, model, thought, grammar)
        sampling = await resolve_sampling(request, model, card, grammar=grammar.text)
        size = requests_size(prompts, sampling, request.options.n, tokenized[0].images)
        check_requests_size(size, limits)
        requests = self._make_requests(tokenized, sampling, seeds=seeds, timeout=timeout_seconds)
        call = Call(
            model=model,
            prompts=prompts,
            requests=requests,
            detokenize_options=resolve_detokenize_options(
                request, model, card, sampling=sampling, reply=reply, grammar=grammar
            ),
            response_options=self._response_options(requests[0], tokenized),
            writer=request.writer,
            timeout=timeout_seconds,
            labels=list(card.labels),
            compared=compared,
            resumable=request.options.resumable,
        )
        limit_response_size(call, request, self._caller, limits)
        return call

    async def _tokenize(self) -> tuple[list[TokenizedPrompt], list[tuple[int, int]]]:
        """A cross-encoder reads a pair as one prompt. An embedding model reads its texts apart."""
        request = self._request
        tokenizer = PromptTokenizer(request, self._model.tokenizer, self._card, self._limits)
        if self._has_images:
            return [await tokenizer.tokenize_with_images(self._model)], []
        if not request.pairs:
            return await tokenizer.tokenize(request.inputs), []
        if self._card.labels:
            return await tokenizer.tokenize_pairs(request.pairs), []
        texts, compared = texts_to_compare(request.pairs)
        return await tokenizer.tokenize(texts), compared

    def _make_requests(
        self,
        prompts: list[TokenizedPrompt],
        sampling: SamplingParams,
        *,
        seeds: random.Random,
        timeout: float,
    ) -> list[Request]:
        """Make n requests for each prompt. They differ only in their ids and their seeds."""
        options = self._request.options
        common = self._common_fields(timeout)
        requests = []
        for prompt, _, token_type_ids, images in prompts:
            pooling = pooling_params(self._request.pooling, token_type_ids)
            template = Request(prompt=prompt, sampling=sampling, pooling=pooling, images=images)
            template.MergeFrom(common)
            template.version = version_of(template)
            template.sampling.max_tokens = resolve_max_tokens(
                self._request,
                self._card,
                num_prompt_tokens=len(prompt),
                usual_context=self._usual_context,
            )
            check_request(template, self._card)
            seed = seeds.getrandbits(64) if options.seed is None else options.seed
            for sample in range(options.n):
                request = Request(id=os.urandom(ID_BYTES))
                request.MergeFrom(template)
                request.sampling.seed = (seed + sample) % 2**64
                requests.append(request)
        public_id = self._caller.public_id
        requests[0].id = public_id + requests[0].id[len(public_id) :]
        return requests

    def _common_fields(self, timeout: float) -> Request:
        created_ms = now_ms()
        common = Request(
            priority=self._request.options.priority,
            cache_salt=self._request.options.cache_salt,
            adapter=self._adapter,
            tenant=self._caller.tenant,
            is_job=self._caller.is_job,
            created_ms=created_ms,
            deadline_ms=created_ms + round(timeout * 1000),
        )
        if "generation_config" in self._catalog.differences(self._model):
            # The call has this card's defaults and stop tokens, so it needs its weights too.
            common.fingerprint = fingerprint_for(common, self._card)
        return common

    def _response_options(self, first: Request, prompts: list[TokenizedPrompt]) -> ResponseOptions:
        options = self._request.options
        return ResponseOptions(
            request_id=options.request_id or first.id[:PUBLIC_ID_BYTES].hex(),
            created=int(time.time()),
            model_name=options.model or self._model.names[0],
            is_chat=bool(self._request.chat),
            with_token_ids=options.return_token_ids,
            with_logprobs=options.logprobs is not None,
            with_prompt_logprobs=options.prompt_logprobs is not None,
            echoes=self._echoes(prompts),
        )

    def _echoes(self, prompts: list[TokenizedPrompt]) -> tuple[str, ...]:
        """Echo the caller's own text where the model saw all of it, or else decode the tokens."""
        inputs = self._request.inputs
        if not self._request.options.echo or isinstance(inputs, Chat):
            return ()
        echoes = []
        for given, prompt in zip(inputs, prompts, strict=True):
            if isinstance(given, str) and not prompt.was_truncated:
                echoes.append(given)
            else:
                echoes.append(self._model.tokenizer.decode(prompt.token_ids))
        return tuple(echoes)
