"""Converts and checks grammars. It is also the script that does so in a process of its own.

llguidance recurses once for each link of a chain of rules, and a stack overflow in native code
would end the gateway. Its reader of GBNF holds the GIL, for a time that grows with the square of
the text's length.
"""

import asyncio
import functools
import json
import resource
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher, grammar_from

MAX_LENGTH_CHECKED_HERE = 8192  # too few characters to spell a dangerous chain
MAX_LENGTH_CONVERTED_HERE = 1024
SMALL_STACK = 1 << 20  # what passes here has room to spare in an engine
SECONDS = 20
PROCESSES_FOR_A_TENANT = 4

TASKS: dict[str, Callable[[str], str]] = {
    "check": LLMatcher.validate_grammar,
    "convert": functools.partial(grammar_from, "grammar"),
}


async def convert_grammar(text: str, tenant: str) -> str:
    """From Lark or GBNF to Lark. Raises ValueError if it cannot be done."""
    threads = threads_of(tenant) if len(text) > MAX_LENGTH_CONVERTED_HERE else None
    return await asyncio.get_running_loop().run_in_executor(threads, to_lark, text)


async def check_grammar(grammar: str, tenant: str) -> str:
    """What is wrong with a grammar, if anything."""
    threads = threads_of(tenant) if len(grammar) > MAX_LENGTH_CHECKED_HERE else None
    return await asyncio.get_running_loop().run_in_executor(threads, problem_with, grammar)


@functools.lru_cache(256)
def threads_of(_tenant: str) -> ThreadPoolExecutor:
    """They wait for a tenant's processes. The loop's own threads stay free for short work."""
    return ThreadPoolExecutor(PROCESSES_FOR_A_TENANT)


@functools.lru_cache(64)
def to_lark(text: str) -> str:
    return (
        TASKS["convert"](text)
        if len(text) <= MAX_LENGTH_CONVERTED_HERE
        else run_in_subprocess("convert", text)
    )


@functools.lru_cache(64)
def problem_with(grammar: str) -> str:
    if len(grammar) <= MAX_LENGTH_CHECKED_HERE:
        return TASKS["check"](grammar)
    try:
        return run_in_subprocess("check", grammar)
    except ValueError as error:
        return str(error)


def run_in_subprocess(task: str, text: str) -> str:
    try:
        done = subprocess.run(
            [sys.executable, "-P", __file__, task],
            input=text.encode(),
            capture_output=True,
            timeout=SECONDS,
            check=True,
        )
    except (subprocess.CalledProcessError, subprocess.TimeoutExpired):
        raise ValueError("it is too deep or too complex") from None
    answer: dict[str, str] = json.loads(done.stdout)
    if "error" in answer:
        raise ValueError(answer["error"])
    return answer["result"]


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(SMALL_STACK)
    work = ThreadPoolExecutor(1).submit(TASKS[sys.argv[1]], sys.stdin.buffer.read().decode())
    try:
        json.dump({"result": work.result()}, sys.stdout)
    except ValueError as error:
        json.dump({"error": str(error)}, sys.stdout)


if __name__ == "__main__":
    main()
