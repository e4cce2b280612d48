"""Chat templates and text to token ids, and each token id to its bytes."""

import asyncio
import json
import re
from collections.abc import Sequence

from tailrace_gateway.frontend.input.chat import Chat
from tailrace_gateway.frontend.templates.chat_templates import ChatTemplates, read_template
from tailrace_gateway.frontend.templates.sentences import SentenceFrame
from tailrace_shared.checkpoint import Checkpoint
from tailrace_shared.sentence_config import SentenceConfig

OFF_LOOP_CHARACTERS = 4096
BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells printable bytes as themselves, and the rest from U+0100 up."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(b): b for b in printable} | {chr(0x100 + i): b for i, b in enumerate(others)}


BYTE_OF = byte_level_alphabet()


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint, chat_template: str | None = None) -> None:
        own_template = read_template(chat_template)
        wrapper = checkpoint.load_tokenizer()
        self._templates = ChatTemplates(wrapper, own_template)
        self._backend = backend = wrapper.backend_tokenizer
        backend.no_truncation()
        backend.no_padding()
        self._added = backend.get_added_tokens_decoder()
        self.special_ids = frozenset(i for i, token in self._added.items() if token.special)
        decoder = json.loads(backend.decoder.__getstate__()) if backend.decoder else {}
        self._decoders = {each.get("type") for each in (decoder, *decoder.get("decoders", ()))}
        self._anchor = backend.encode("a", add_special_tokens=False).ids
        self.size: int = backend.get_vocab_size()
        self._bytes: dict[int, bytes] = {}
        self._frame: SentenceFrame | None = None
        self._closing: list[int] = []
        if checkpoint.embeds:
            config = SentenceConfig.read(checkpoint)
            config.adapt(backend)
            self._frame = SentenceFrame(config, self._templates)
            self._closing = self._frame.closing(backend)

    async def encode(self, texts: list[str], *, add_special_tokens: bool) -> list[list[int]]:
        """A text to embed gets the model's default prompt, and its template if it uses one."""
        frame = self._frame
        special = add_special_tokens and not (frame and frame.is_chat)

        def run() -> list[list[int]]:
            framed = [frame.around(text) for text in texts] if frame else texts
            encodings = self._backend.encode_batch_fast(framed, add_special_tokens=special)
            return [encoding.ids for encoding in encodings]

        long = sum(map(len, texts)) > OFF_LOOP_CHARACTERS
        return await asyncio.to_thread(run) if long else run()

    def render(self, chat: Chat) -> str:
        return self._templates.render(chat)

    @property
    def template(self) -> str:
        """Every template that a chat may go through, and any frame around a text to embed."""
        return self._templates.source + (str(self._frame) if self._frame else "")

    def closing_tokens(self, ids: Sequence[int]) -> list[int]:
        """The last tokens of a text to embed, which must stay when its end is cut."""
        if self._closing and list(ids[-len(self._closing) :]) == self._closing:
            return list(self._closing)
        return [ids[-1]] if ids[-1] in self.special_ids else []

    def ids_of(self, *tokens: str) -> list[int]:
        """Of those that the vocabulary has."""
        return [found for found in map(self._backend.token_to_id, tokens) if found is not None]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._backend.decode(list(ids), skip_special_tokens=False))

    def token_text(self, token: int) -> str:
        """Part of a character is spelt as OpenAI spells it, so that no two tokens look alike."""
        try:
            return self.token_bytes(token).decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.token_bytes(token))

    def token_bytes(self, token: int) -> bytes:
        """What the token adds to a text that has begun. It may be part of a character."""
        if (known := self._bytes.get(token)) is None:
            known = self._bytes[token] = self._spell(token)
        return known

    def _spell(self, token: int) -> bytes:
        piece: str | None = self._backend.id_to_token(token)
        if piece is None:  # models pad their vocabulary past the tokenizer's
            return b""
        if token in self._added:
            return str(self._added[token].content).encode()
        if "ByteLevel" in self._decoders and BYTE_OF.keys() >= set(piece):
            return bytes(BYTE_OF[character] for character in piece)
        if "ByteFallback" in self._decoders and (byte := BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        # After an anchor, because decoders drop the space that opens a text.
        before, after = (self._backend.decode(self._anchor + ids) for ids in ([], [token]))
        return str(after[len(before) :]).encode()
