"""Keeps a call's response within --max-response-bytes."""

from tailrace_gateway.frontend.call import Call
from tailrace_gateway.frontend.limits.checks import check_response_size
from tailrace_gateway.frontend.limits.sizes import generated_token_size, repeated_prompts_size
from tailrace_gateway.frontend.request import Caller, FrontendRequest
from tailrace_gateway.settings import LimitSettings


def limit_response_size(
    call: Call, request: FrontendRequest, caller: Caller, limits: LimitSettings
) -> None:
    """Refuse a call whose response could be too large, or lower a max_tokens that was not given."""
    options = request.options
    sampling = call.requests[0].sampling
    num_choices = len(call.requests)
    prompts_size = repeated_prompts_size(call.prompts, sampling, call.response_options, call.n)
    token_size = generated_token_size(sampling)
    # A streamed job is not like this: its last record holds the whole answer again.
    sends_tokens_as_they_come = options.stream and caller.transport in ("http", "grpc")

    if request.task != "generate" or sends_tokens_as_they_come:
        num_held_tokens = 0
    elif options.ignore_eos:
        num_held_tokens = sum(each.sampling.max_tokens for each in call.requests)
    elif caller.transport == "local":
        # Only the caller's own memory is at stake, so count just the tokens that it is sure to get.
        num_held_tokens = max(1, options.min_tokens) * num_choices
    elif options.max_tokens is not None:
        num_held_tokens = options.max_tokens * num_choices
    else:
        room = (limits.max_response_bytes - prompts_size) // (token_size * num_choices)
        for each in call.requests:
            each.sampling.max_tokens = max(0, min(each.sampling.max_tokens, room))
        # If even the fewest tokens that it can make do not fit, the check below refuses it.
        num_held_tokens = max(1, options.min_tokens) * num_choices
    check_response_size(prompts_size + token_size * num_held_tokens, limits)
