"""`tailrace chat`: a conversation with a running server, in the terminal."""

import asyncio
import contextlib
import re
import sys
from collections.abc import Iterator

from tailrace.cli.settings import ChatSettings
from tailrace.client import Client, ServerError
from tailrace_shared.errors import StartupError

Messages = list[dict[str, str]]

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and newline


def converse(settings: ChatSettings, quick: str | None) -> None:
    """Answer the message `quick`, or else each line of the input."""
    messages = []
    if settings.system_prompt:
        messages.append({"role": "system", "content": settings.system_prompt})
    questions = [quick] if quick else read_questions()
    for question in questions:
        asked = [*messages, {"role": "user", "content": question}]
        try:
            answer = asyncio.run(ask(settings, asked))
        except ServerError as error:
            if quick or not sys.stdin.isatty():
                raise StartupError(str(error)) from error
            print(f"tailrace: {error}", file=sys.stderr)
        except KeyboardInterrupt:
            print()  # Ctrl-C ends the answer, not the conversation
        else:
            messages = [*asked, {"role": "assistant", "content": answer}]


def read_questions() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 - gives input() editing and history
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            question = input("> " if sys.stdin.isatty() else "").strip()
            if question:
                yield question


async def ask(settings: ChatSettings, messages: Messages) -> str:
    """Print the answer as it arrives, with any reasoning on stderr, and return it."""
    answer = ""
    async with contextlib.aclosing(Client(settings.url, settings.api_key)) as client:
        body = {"model": settings.model or await client.first_model(), "messages": messages}
        async for chunk in client.stream("/v1/chat/completions", body):
            for choice in chunk["choices"]:
                reasoning = choice["delta"].get("reasoning") or ""
                text = choice["delta"].get("content") or ""
                print(printable(reasoning), end="", file=sys.stderr)
                print(printable(text), end="", flush=True)
                answer += text
    print()
    return answer


def printable(text: str) -> str:
    """Remove control characters, so that a model's text cannot send commands to the terminal."""
    return CONTROL_CHARACTERS.sub("", text)
