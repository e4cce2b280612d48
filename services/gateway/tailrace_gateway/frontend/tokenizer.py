"""A model's tokenizer: conversations and text to token ids, and each token id to its bytes."""

import asyncio
import json
import re
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

from tailrace_gateway.frontend.input.chat import Chat
from tailrace_gateway.frontend.templates.chat_templates import (
    ChatTemplates,
    PlaceImages,
    read_template,
    with_processors_template,
)
from tailrace_gateway.frontend.templates.markers import Markers
from tailrace_gateway.frontend.templates.pairs import PairTemplate
from tailrace_gateway.frontend.templates.sentences import SentenceTemplate
from tailrace_gateway.settings import FrontendSettings
from tailrace_shared.checkpoint import Checkpoint
from tailrace_shared.configs.sentences import SentenceConfig

MAX_CHARACTERS_ON_LOOP = 4096  # Longer text goes to a thread, so that it holds up no stream.
BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class NoSuchTokenError(LookupError):
    pass


def byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells printable bytes as themselves, and the rest from U+0100 up."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    alphabet = {chr(byte): byte for byte in printable}
    others = [byte for byte in range(256) if byte not in printable]
    for offset, byte in enumerate(others):
        alphabet[chr(0x100 + offset)] = byte
    return alphabet


BYTE_OF_CHARACTER = byte_level_alphabet()


def decoder_types(backend: Any) -> set[str]:
    """The names of the steps by which a `tokenizers.Tokenizer` turns tokens into text."""
    if not backend.decoder:
        return set()
    decoder = json.loads(backend.decoder.__getstate__())
    steps = [decoder, *decoder.get("decoders", ())]
    return {step.get("type") for step in steps}


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint, settings: FrontendSettings | None = None) -> None:
        settings = settings or FrontendSettings()
        override = read_template(settings.chat_template)
        hf_tokenizer = checkpoint.load_tokenizer()
        own_template = hf_tokenizer.chat_template
        hf_tokenizer.chat_template = with_processors_template(checkpoint, own_template)
        self._templates = ChatTemplates(hf_tokenizer, override, settings)
        self.reply_format = self._templates.reply_format
        backend = hf_tokenizer.backend_tokenizer
        backend.no_truncation()
        backend.no_padding()
        self._backend = backend
        self._added_tokens = backend.get_added_tokens_decoder()
        self.special_ids = frozenset(
            token_id for token_id, token in self._added_tokens.items() if token.special
        )
        self.added_token_ids: dict[str, int] = {
            token.content: token_id
            for token_id, token in self._added_tokens.items()
            if token.content.strip()
        }
        self.special_ids_in = lru_cache(16)(self._find_special_ids)
        self._decoder_types = decoder_types(backend)
        self._letter_ids = backend.encode("a", add_special_tokens=False).ids
        self._token_bytes: dict[int, bytes] = {}
        self.eos_token_id: int | None = hf_tokenizer.eos_token_id
        # Whether a text's first token may have a space that is not in the text.
        self.marks_first_word = bool(self._decoder_types & {"Metaspace", "Strip"})
        self._sentence_template: SentenceTemplate | None = None
        self._template_closing: list[int] = []
        if checkpoint.task == "embed" and checkpoint.has_modules:
            config = SentenceConfig.read(checkpoint)
            config.adapt(backend)
            self._sentence_template = SentenceTemplate(config, self._templates)
            self._template_closing = self._sentence_template.closing_tokens(backend)

    @property
    def template(self) -> str:
        """The text of every template that a conversation, or a text to embed, may go through."""
        around_sentences = self._sentence_template.empty if self._sentence_template else ""
        return self._templates.source + around_sentences

    @property
    def shows_tools(self) -> bool:
        """Whether a chat's tools reach its prompt."""
        return self._templates.shows_tools

    @cached_property
    def pair_template(self) -> PairTemplate:
        return PairTemplate(self._backend)

    @cached_property
    def markers(self) -> Markers:
        return Markers(self._backend)

    def render(self, chat: Chat, place_images: PlaceImages | None = None) -> str:
        return self._templates.render(chat, place_images)

    def spell_added_token(self, token_id: int) -> str:
        """Only an added token is sure to come back when its text is tokenized."""
        if token_id not in self._added_tokens:
            raise NoSuchTokenError(token_id)
        return str(self._added_tokens[token_id].content)

    async def encode(self, texts: list[str], *, add_special_tokens: bool) -> list[list[int]]:
        """An embedding model's texts also get its default prompt and its template, if any."""
        if sum(map(len, texts)) > MAX_CHARACTERS_ON_LOOP:
            return await asyncio.to_thread(self._encode, texts, add_special_tokens)
        return self._encode(texts, add_special_tokens)

    def decode(self, token_ids: Sequence[int]) -> str:
        return str(self._backend.decode(list(token_ids), skip_special_tokens=False))

    def closing_tokens(self, token_ids: Sequence[int]) -> list[int]:
        """The last tokens of a text to embed, which must be kept when the text is truncated."""
        closing = self._template_closing
        if closing and list(token_ids[-len(closing) :]) == closing:
            return list(closing)
        return [token_ids[-1]] if token_ids[-1] in self.special_ids else []

    def token_text(self, token_id: int) -> str:
        """A name for the token. Part of a character is escaped, so that no two look alike."""
        raw = self.token_bytes(token_id)
        try:
            return raw.decode() or f"token_id:{token_id}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)

    def token_bytes(self, token_id: int) -> bytes:
        """The bytes that the token adds in the middle of a text. They may split a character."""
        raw = self._token_bytes.get(token_id)
        if raw is None:
            raw = self._find_token_bytes(token_id)
            self._token_bytes[token_id] = raw
        return raw

    def _find_special_ids(self, text: str) -> frozenset[int]:
        found = [token_id for token, token_id in self.added_token_ids.items() if token in text]
        return self.special_ids.intersection(found)

    def _encode(self, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
        if self._sentence_template:
            texts = [self._sentence_template.apply(text) for text in texts]
            if self._sentence_template.is_chat:
                add_special_tokens = False  # A chat template writes its own.
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        return [encoding.ids for encoding in encodings]

    def _find_token_bytes(self, token_id: int) -> bytes:
        piece: str | None = self._backend.id_to_token(token_id)
        if piece is None:  # Models pad their vocabulary past the tokenizer's.
            return b""
        if token_id in self._added_tokens:
            return str(self._added_tokens[token_id].content).encode()
        if "ByteLevel" in self._decoder_types and set(piece) <= BYTE_OF_CHARACTER.keys():
            return bytes(BYTE_OF_CHARACTER[character] for character in piece)
        byte_token = BYTE_TOKEN.fullmatch(piece)
        if "ByteFallback" in self._decoder_types and byte_token:
            return bytes.fromhex(byte_token[1])
        # Decoders drop the space that opens a text, so decode the token after a letter.
        before = self._backend.decode(self._letter_ids)
        after = self._backend.decode([*self._letter_ids, token_id])
        return str(after[len(before) :]).encode()
