"""`tailrace chat`."""

import asyncio
import contextlib
import sys
from collections.abc import Iterator

from tailrace.cli.settings import ChatSettings
from tailrace.client import Client, ServerError
from tailrace_shared.errors import StartupError

Messages = list[dict[str, str]]


def converse(settings: ChatSettings, quick: str | None) -> None:
    system = settings.system_prompt
    messages = [{"role": "system", "content": system}] if system else []
    for question in [quick] if quick else questions():
        asked = [*messages, {"role": "user", "content": question}]
        try:
            answer = asyncio.run(ask(settings, asked))
        except ServerError as error:
            if quick or not sys.stdin.isatty():
                raise StartupError(str(error)) from error
            print(f"tailrace: {error}", file=sys.stderr)
        except KeyboardInterrupt:
            print()  # it ends the answer, not the conversation
        else:
            messages = [*asked, {"role": "assistant", "content": answer}]


def questions() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 - gives input() editing and history
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            if question := input("> " if sys.stdin.isatty() else "").strip():
                yield question


async def ask(settings: ChatSettings, messages: Messages) -> str:
    answer = ""
    async with contextlib.aclosing(Client(settings.url, settings.api_key)) as client:
        body = {"model": settings.model or await client.first_model(), "messages": messages}
        async for chunk in client.stream("/v1/chat/completions", body):
            for choice in chunk["choices"]:
                answer += (text := choice["delta"].get("content") or "")
                print(printable(choice["delta"].get("reasoning") or ""), end="", file=sys.stderr)
                print(printable(text), end="", flush=True)
    print()
    return answer


def printable(text: str) -> str:
    """A model's text must not drive the terminal."""
    return "".join(c for c in text if c in "\n\t" or not (c < " " or "\x7f" <= c <= "\x9f"))
