"""A model with a tokenizer and no weights, whose replies a test writes itself."""

import asyncio
import json

import llguidance.hf
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tailrace_gateway.frontend.catalog import load_model
from tailrace_gateway.frontend.input.chat import Chat
from tailrace_gateway.frontend.output.delta import Delta
from tailrace_gateway.frontend.output.detokenizer import Detokenizer
from tailrace_gateway.settings import FrontendSettings
from tests.support.checkpoints import edit_json, find
from tests.support.frontends import make_call, make_frontend
from tests.support.templates import END, REPLY

QUESTION = [{"role": "user", "content": "Well?"}]


def tool(name, **properties):
    schema = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "parameters": schema}}


def tool_calls(calls):
    functions = [{"name": name, "arguments": json.dumps(arguments)} for name, arguments in calls]
    return [{"id": f"call_{index}", "function": each} for index, each in enumerate(functions)]


def calls_of(reply):
    return [(call.name, json.loads(call.arguments)) for call in reply.by_kind()[2]]


class Pieces:
    """A tokenizer whose tokens are given pieces of bytes."""

    special_ids = frozenset()

    def __init__(self, pieces):
        self.token_bytes = lambda token_id: pieces[-1 - token_id] if token_id < 0 else b""


class Speaker:
    def __init__(self, folder, template, tokens=(), response_template=None, **settings):
        """Every byte is a token, and so is each of `tokens`."""
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        backend = Tokenizer(models.BPE({each: index for index, each in enumerate(alphabet)}, []))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        backend.add_special_tokens([END, "<start>", *tokens])
        self.tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend, eos_token=END, chat_template=template
        )
        self.tokenizer.save_pretrained(folder)
        if response_template:
            edit_json(folder / "tokenizer_config.json", response_template=response_template)
        (folder / "config.json").write_text('{"model_type": "llama"}')
        self.model = load_model(find(folder), FrontendSettings(**settings))
        self.grammar_tokenizer = llguidance.hf.from_tokenizer(self.tokenizer)

    def call(self, messages=QUESTION, **fields):
        return asyncio.run(make_call(make_frontend(self.model), messages=messages, **fields))

    def prompt(self, messages, **fields):
        return self.model.tokenizer.render(Chat.parse({"messages": messages, **fields}))

    def write(self, calls=(), **fields):
        """Return the text that the template makes of a reply."""
        reply = {"role": "assistant", "tool_calls": tool_calls(calls), **fields}
        prompt = self.prompt([*QUESTION, reply], add_generation_prompt=False)
        return prompt.partition(REPLY)[2].removesuffix(END)

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def deltas(self, call, token_ids, tokenizer=None, *, is_cut_short=False):
        """Return a delta for each token, up to the end of the reply."""
        options = call.detokenize_options
        detokenizer = Detokenizer(0, tokenizer or self.model.tokenizer, options, b"id")
        if not is_cut_short:
            token_ids = [*token_ids, self.tokenizer.eos_token_id]
        deltas = []
        for count, token_id in enumerate(token_ids, start=1):
            deltas.append(detokenizer.feed([token_id], is_last=count == len(token_ids)))
            if deltas[-1].finish_reason:
                break
        return deltas

    def say(self, text, *, is_cut_short=False, **fields):
        """Return the whole reply of a model that writes `text`."""
        call = self.call(**fields)
        return joined(self.deltas(call, self.encode(text), is_cut_short=is_cut_short))

    def say_in_pieces(self, call, pieces):
        token_ids = [-1 - index for index in range(len(pieces))]
        return joined(self.deltas(call, token_ids, Pieces(pieces)))

    def matcher(self, call):
        grammar = call.requests[0].sampling.grammar
        return llguidance.LLMatcher(self.grammar_tokenizer, grammar, log_level=0)

    def allows(self, call, text):
        matcher = self.matcher(call)
        return all(map(matcher.consume_token, self.encode(text))) and matcher.is_accepting()


def joined(deltas):
    whole = Delta(0)
    for delta in deltas:
        whole.extend(delta)
    return whole
