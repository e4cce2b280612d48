"""`tailrace chat`: a conversation with a running server, in the terminal."""

import asyncio
import contextlib
import re
import sys
from collections.abc import Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings

from tailrace.cli.settings import ChatSettings
from tailrace.client import Client, ServerError
from tailrace.runtime.report import printable
from tailrace_shared.errors import StartupError

Messages = list[dict[str, str]]

COMMAND = re.compile(r"(/[a-z]+)(?:\s+(.*))?", re.DOTALL)  # so that /usr/bin is a message

HELP = """\
/system TEXT  Set the system message. With no TEXT, remove it.
/clear        Forget the conversation, apart from the system message.
/help         Show this.
/exit         Leave, as Ctrl-D does.
Enter sends a message, and Alt-Enter adds a line to it. Ctrl-C stops an answer."""


class Conversation:
    def __init__(self, settings: ChatSettings) -> None:
        self._settings = settings
        self._system_prompt = settings.system_prompt
        self._turns: Messages = []

    def answer(self, question: str) -> None:
        """A turn that fails or is interrupted is forgotten."""
        turns = [*self._turns, {"role": "user", "content": question}]
        system = [{"role": "system", "content": self._system_prompt}] if self._system_prompt else []
        answer = asyncio.run(ask(self._settings, system + turns))
        self._turns = [*turns, {"role": "assistant", "content": answer}]

    def obey(self, command: str, argument: str) -> None:
        if command == "/system":
            self._system_prompt = argument
            print("The system message is set." if argument else "There is no system message now.")
        elif command == "/clear":
            self._turns = []
            print("The conversation is forgotten.")
        elif command == "/help":
            print(HELP)
        else:
            print(f"There is no command {command}. /help lists them.")


def converse(settings: ChatSettings, quick: str | None) -> None:
    """Answer the message `quick`, or else each line of a pipe, or else talk at the terminal."""
    conversation = Conversation(settings)
    try:
        if quick:
            conversation.answer(quick)
        elif sys.stdin.isatty():
            talk(conversation, asyncio.run(choose_model(settings)))
        else:
            for line in sys.stdin:
                if line.strip():
                    conversation.answer(line.strip())
    except ServerError as error:
        raise StartupError(printable(str(error))) from error


def talk(conversation: Conversation, model: str) -> None:
    print(f"Chatting with {printable(model)}. /help lists the commands.")
    for text in read_messages():
        command = COMMAND.fullmatch(text)
        if text in ("/exit", "/quit"):
            return
        if command:
            conversation.obey(command[1], command[2] or "")
            continue
        try:
            conversation.answer(text)
        except ServerError as error:
            print(f"tailrace: {printable(str(error))}", file=sys.stderr)
        except KeyboardInterrupt:
            print()  # Ctrl-C ends the answer, not the conversation


def read_messages() -> Iterator[str]:
    """Pasted text stays one message, however many lines it has."""
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    session = PromptSession[str]("> ", key_bindings=keys)
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            text = session.prompt().strip()
            if text:
                yield text


async def choose_model(settings: ChatSettings) -> str:
    """Asking the server shows a wrong URL or key before the user has typed anything."""
    async with contextlib.aclosing(Client(settings.url, settings.api_key)) as client:
        first = await client.first_model()
    return settings.model or first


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
