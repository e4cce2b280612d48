"""A real Frontend in the test's own process, with no engine behind it."""

from types import SimpleNamespace

from tailrace_gateway.apis.openai.requests import ChatBody, CompletionBody
from tailrace_gateway.frontend.formats.detection import ReplyFormat
from tailrace_gateway.frontend.frontend import Frontend
from tailrace_gateway.frontend.grammars.build import GrammarBuilder
from tailrace_gateway.frontend.request import Caller
from tailrace_gateway.settings import FrontendSettings, LimitSettings
from tailrace_shared.settings import LifetimeSettings
from tailrace_shared.v1 import events_pb2 as pb
from tests.support.families import VOCAB


class SilentBus:
    """Accepts every call and sends no events. A test passes its own to `Stream.receive`."""

    def __init__(self, *cards):
        """There is an engine for each card, or else one engine with a context of 8192."""
        cards = cards or [{"max_model_len": 8192}]
        self.statuses = [pb.EngineStatus(card={"vocab_size": VOCAB} | card) for card in cards]
        self.submitted = []
        self.cancelled = []

    def engines(self, model_key):
        return self.statuses

    async def submit(self, model_key, requests, sink):
        self.submitted += requests
        return pb.Position()

    def cancel(self, request, reason):
        self.cancelled.append(request)

    def release(self, requests):
        pass


def make_frontend(model, bus=None, **limits):
    settings = FrontendSettings(log_requests=False, limits=LimitSettings(**limits))
    return Frontend(bus or SilentBus(), [model], settings, LifetimeSettings())


def openai_request(**fields):
    body = ChatBody if "messages" in fields else CompletionBody
    return body.parse(fields).to_request()


async def open_stream(frontend, transport="http", **fields):
    """Open a call from the fields of an OpenAI body."""
    return await frontend.open(openai_request(**fields), Caller(transport))


async def make_call(frontend, transport="http", **fields):
    """The Call that the fields of an OpenAI body become."""
    with await open_stream(frontend, transport, **fields) as stream:
        return stream.call


async def build_grammar(options, chat, tenant=""):
    """The grammar for a model that has no thoughts, and no form of its own for tool calls."""
    tokenizer = SimpleNamespace(added_token_ids={}, reply_format=ReplyFormat())
    builder = GrammarBuilder(tokenizer, (), LimitSettings(), tenant)
    return (await builder.build(options, chat, thought=None)).text


def token_event(request, *, start, token_id, is_last=False, scores=()):
    return pb.Event(
        request_id=request.id,
        start=start,
        tokens={"ids": [token_id], "scores": scores},
        finish=pb.FINISH_REASON_LENGTH if is_last else pb.FINISH_REASON_UNSPECIFIED,
    )
