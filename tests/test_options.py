"""Every declaration of the options agrees, so an option that is forgotten in one place fails here.

An option is declared in these places. Between them it is copied by its field name.

| Declaration                  | File                                           | Has              |
|------------------------------|------------------------------------------------|------------------|
| `Options`, which HTTP uses   | tailrace_gateway/frontend/input/options.py     | every option     |
| gRPC's `Options`             | inference.proto                                | every option     |
| `tailrace.SamplingParams`    | tailrace/sampling_params.py                    | nearly every one |
| the bus's `SamplingParams`   | events.proto                                   | sampling options |
| the engine's `Sampling`      | tailrace_engine/messages.py                    | sampling options |
| the allowed values           | tailrace_shared/validation.py                  | sampling options |
"""

import dataclasses
import json

import pytest

import tailrace
from tailrace import offline_api
from tailrace_engine.messages import Sampling
from tailrace_engine.worker.tracked_request import sampling_from_proto
from tailrace_gateway.frontend.catalog import load_model
from tailrace_gateway.frontend.input.options import Options, StructuredOutputs
from tailrace_gateway.frontend.request import Caller
from tailrace_gateway.grpc.requests import parse_generate
from tailrace_gateway.settings import FrontendSettings, LimitSettings
from tailrace_shared.errors import RequestError
from tailrace_shared.v1 import events_pb2, inference_pb2
from tailrace_shared.validation import check_sampling
from tests.support.checkpoints import EOS, find
from tests.support.families import VOCAB
from tests.support.frontends import make_frontend, openai_request

# For each sampling option: a value that is not its default, and one that must be refused.
# Any seed is valid, and the limit on max_tokens depends on the prompt, so those two have None.
SAMPLES = {
    "max_tokens": (9, None),
    "min_tokens": (3, 17),
    "temperature": (0.5, -1),
    "top_p": (0.75, 2),
    "min_p": (0.25, 2),
    "top_k": (7, -2),
    "seed": (11, None),
    "presence_penalty": (0.5, 3),
    "frequency_penalty": (-0.5, 3),
    "repetition_penalty": (1.5, 0),
    "logit_bias": ({7: 2.0}, {VOCAB: 1}),
    "stop_token_ids": ([EOS, 8], [VOCAB]),
    "allowed_token_ids": ([5, 6], [VOCAB]),
    "logprobs": (0, 21),
    "prompt_logprobs": (2, 21),
}
# The gateway makes these fields of the bus's SamplingParams from options of another form.
TRANSLATED = {"bad_words", "grammar", "thinking"}
# These options are not sampling options: the gateway acts on them, or puts them in the Request.
NOT_SAMPLING = {
    "add_special_tokens",
    "cache_salt",
    "echo",
    "ignore_eos",
    "include_stop_str_in_output",
    "model",
    "n",
    "priority",
    "request_id",
    "resumable",
    "return_token_ids",
    "skip_special_tokens",
    "stop",
    "stream",
    "structured_outputs",
    "thinking_token_budget",
    "truncate_prompt_tokens",
    "truncation_side",
}
# As in vLLM, these belong to a server's request, and SamplingParams does not have them.
NOT_OFFLINE = {
    "add_special_tokens",
    "cache_salt",
    "echo",
    "model",
    "priority",
    "request_id",
    "resumable",
    "return_token_ids",
    "stream",
}


def fields_of(declaration):
    if dataclasses.is_dataclass(declaration):
        return {field.name for field in dataclasses.fields(declaration)}
    if hasattr(declaration, "DESCRIPTOR"):
        return set(declaration.DESCRIPTOR.fields_by_name)
    return {field.alias or name for name, field in declaration.model_fields.items()}


def from_http(options):
    return openai_request(prompt="a", **json.loads(json.dumps(options)))


def from_grpc(options):
    request = inference_pb2.GenerateRequest(text="a", options=options)
    return parse_generate(request, LimitSettings(), stream=False)


def from_python(options):
    fields = offline_api.option_fields(tailrace.SamplingParams(**options), adapter=None)
    return offline_api.generation_request(["a"], fields)


@pytest.fixture(scope="module")
def what_the_core_gets(tiny):
    model = load_model(find(tiny), FrontendSettings())

    async def what_the_core_gets(request):
        with await make_frontend(model).open(request, Caller()) as stream:
            return sampling_from_proto(stream.call.requests[0].sampling)

    return what_the_core_gets


def test_grpc_has_every_option():
    # The model is a field of the request, and each RPC either streams or does not.
    assert fields_of(inference_pb2.Options) == fields_of(Options) - {"model", "stream"}


def test_the_llm_class_has_every_option_that_applies_offline():
    only_offline = {"detokenize", "output_kind", "skip_reading_prefix_cache"}
    assert fields_of(tailrace.SamplingParams) == fields_of(Options) - NOT_OFFLINE | only_offline


def test_the_bus_carries_every_sampling_option():
    on_the_bus = fields_of(events_pb2.SamplingParams) - {"grammar", "thinking"}
    assert on_the_bus == fields_of(Options) - NOT_SAMPLING


def test_the_engine_has_every_field_that_the_bus_carries():
    assert fields_of(Sampling) - {"adapter"} == fields_of(events_pb2.SamplingParams)


def test_a_models_defaults_are_all_for_options_that_the_caller_can_leave_out():
    for name in fields_of(events_pb2.SamplingDefaults):
        assert Options.model_fields[name].default is None, name


def test_structured_outputs_are_declared_alike():
    declared = fields_of(StructuredOutputs) - {"origin", "strict"}
    assert fields_of(inference_pb2.StructuredOutputs) == declared
    assert fields_of(tailrace.StructuredOutputsParams) == declared


def test_every_sampling_option_has_samples():
    assert set(SAMPLES) == fields_of(events_pb2.SamplingParams) - TRANSLATED
    assert {name for name, (_, bad) in SAMPLES.items() if bad is None} == {"max_tokens", "seed"}


def test_grpc_can_send_a_zero_wherever_it_differs_from_the_default():
    """Unless a proto field is `optional`, a zero in it cannot be told from its absence."""
    for field in inference_pb2.Options.DESCRIPTOR.fields:
        if field.has_presence or field.is_repeated or field.name == "request_id":
            continue
        assert Options.model_fields[field.name].default == field.default_value, field.name


@pytest.mark.parametrize("parse", [from_http, from_grpc, from_python])
async def test_with_no_options_the_core_gets_its_own_defaults(what_the_core_gets, parse):
    # The core's default is greedy, which suits tests. The APIs' is vLLM's.
    expected = Sampling(max_tokens=16, temperature=1.0, seed=1, stop_token_ids=frozenset([EOS]))
    assert await what_the_core_gets(parse({"seed": 1})) == expected


@pytest.mark.parametrize("parse", [from_http, from_grpc, from_python])
@pytest.mark.parametrize("name", SAMPLES)
async def test_each_option_reaches_the_core_and_changes_nothing_else(
    what_the_core_gets, parse, name
):
    value, _ = SAMPLES[name]
    usual = await what_the_core_gets(parse({"seed": 1}))
    changed = await what_the_core_gets(parse({"seed": 1} | {name: value}))
    arrived = getattr(changed, name)
    assert arrived != getattr(usual, name)
    assert (sorted(arrived) if isinstance(value, list) else arrived) == value
    assert changed == dataclasses.replace(usual, **{name: arrived})


@pytest.mark.parametrize("name", [name for name in SAMPLES if SAMPLES[name][1] is not None])
def test_the_check_that_the_gateway_and_the_engine_share_refuses_a_bad_value(name):
    good, bad = SAMPLES[name]
    card = events_pb2.ModelCard(vocab_size=VOCAB)
    valid = {"max_tokens": 16, "top_p": 1, "repetition_penalty": 1}
    check_sampling(events_pb2.SamplingParams(**valid | {name: good}), card)
    with pytest.raises(RequestError) as caught:
        check_sampling(events_pb2.SamplingParams(**valid | {name: bad}), card)
    assert caught.value.param == name
