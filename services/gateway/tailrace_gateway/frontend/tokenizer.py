"""Chat templates and text to token ids, and each token id to its bytes."""

import asyncio
import json
import re
from collections.abc import Sequence
from pathlib import Path

from tailrace_gateway.frontend.chat import Chat
from tailrace_shared.checkpoint import Checkpoint
from tailrace_shared.errors import RequestError, StartupError, first_line

OFF_LOOP_CHARACTERS = 4096
BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# Arguments of apply_chat_template itself, which a caller's template variables must not reach.
RESERVED = frozenset(
    [
        "self",
        "conversation",
        "conversations",
        "messages",
        "tools",
        "documents",
        "chat_template",
        "tokenize",
        "padding",
        "truncation",
        "max_length",
        "return_tensors",
        "return_dict",
        "return_assistant_tokens_mask",
        "tokenizer_kwargs",
        "add_generation_prompt",
        "continue_final_message",
    ]
)


def byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells printable bytes as themselves, and the rest from U+0100 up."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(b): b for b in printable} | {chr(0x100 + i): b for i, b in enumerate(others)}


BYTE_OF = byte_level_alphabet()


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint, chat_template: str | None = None) -> None:
        self._template = read_template(chat_template)
        self._wrapper = checkpoint.load_tokenizer()
        self._backend = backend = self._wrapper.backend_tokenizer
        backend.no_truncation()
        backend.no_padding()
        self._added = backend.get_added_tokens_decoder()
        self.special_ids = frozenset(i for i, token in self._added.items() if token.special)
        decoder = json.loads(backend.decoder.__getstate__()) if backend.decoder else {}
        self._decoders = {each.get("type") for each in (decoder, *decoder.get("decoders", ()))}
        self._anchor = backend.encode("a", add_special_tokens=False).ids
        self.size: int = backend.get_vocab_size()
        self._bytes: dict[int, bytes] = {}

    async def encode(self, texts: list[str], *, add_special_tokens: bool) -> list[list[int]]:
        def run() -> list[list[int]]:
            encodings = self._backend.encode_batch_fast(
                texts, add_special_tokens=add_special_tokens
            )
            return [encoding.ids for encoding in encodings]

        long = sum(map(len, texts)) > OFF_LOOP_CHARACTERS
        return await asyncio.to_thread(run) if long else run()

    def render(self, chat: Chat) -> str:
        if not (self._template or self._wrapper.chat_template):
            raise RequestError(
                "this model has no chat template: use /v1/completions, or serve it with "
                "--chat-template",
                "messages",
            )
        if reserved := RESERVED & chat.chat_template_kwargs.keys():
            raise RequestError(
                f"chat_template_kwargs may not set {min(reserved)}", "chat_template_kwargs"
            )
        if chat.add_generation_prompt and chat.continue_final_message:
            raise RequestError(
                "add_generation_prompt and continue_final_message cannot both be true",
                "continue_final_message",
            )
        opens_reply = chat.add_generation_prompt is not False and not chat.continue_final_message
        try:
            text: str = self._wrapper.apply_chat_template(
                [message.for_template() for message in chat.messages],
                tools=[tool.model_dump(exclude_none=True) for tool in chat.tools] or None,
                chat_template=self._template,
                tokenize=False,
                add_generation_prompt=opens_reply,
                continue_final_message=chat.continue_final_message,
                **chat.chat_template_kwargs,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise RequestError(
                f"the chat template refused the messages: {first_line(error)}", "messages"
            ) from error
        return text

    @property
    def template(self) -> str:
        return str(self._template or self._wrapper.chat_template)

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


def read_template(template: str | None) -> str | None:
    if template is None or "{{" in template or "{%" in template:
        return template
    try:
        return Path(template).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartupError(
            f"--chat-template must be a Jinja template or a UTF-8 file that holds one ({error})"
        ) from error
