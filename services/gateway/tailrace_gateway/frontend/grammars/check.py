"""Converts and checks grammars. For a long one, this file runs as a script in a new process.

That has two reasons. llguidance recurses once for each link in a chain of rules, and a stack
overflow in native code would end the gateway. Also, its GBNF reader holds the GIL for a time that
grows with the square of the text's length.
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

MAX_LENGTH_CHECKED_HERE = 8192  # too few characters to spell a dangerous chain of rules
MAX_LENGTH_CONVERTED_HERE = 1024
SUBPROCESS_STACK_BYTES = 1 << 20  # A grammar that fits this has room to spare in an engine.
SUBPROCESS_SECONDS = 20
SUBPROCESSES_PER_TENANT = 4

TASKS: dict[str, Callable[[str], str]] = {
    "check": LLMatcher.validate_grammar,
    "convert": functools.partial(grammar_from, "grammar"),
}


async def convert_grammar(text: str, tenant: str) -> str:
    """Convert Lark or GBNF to Lark, or raise ValueError."""
    threads = threads_of(tenant) if len(text) > MAX_LENGTH_CONVERTED_HERE else None
    return await asyncio.get_running_loop().run_in_executor(threads, to_lark, text)


async def check_grammar(grammar: str, tenant: str) -> None:
    """Raise ValueError if llguidance cannot use the grammar."""
    threads = threads_of(tenant) if len(grammar) > MAX_LENGTH_CHECKED_HERE else None
    problem = await asyncio.get_running_loop().run_in_executor(threads, find_problem, grammar)
    if problem:
        raise ValueError(problem)


@functools.lru_cache(256)
def threads_of(_tenant: str) -> ThreadPoolExecutor:
    """Threads that wait for one tenant's subprocesses, so the loop's stay free for short work."""
    return ThreadPoolExecutor(SUBPROCESSES_PER_TENANT)


@functools.lru_cache(64)
def to_lark(text: str) -> str:
    if len(text) <= MAX_LENGTH_CONVERTED_HERE:
        return TASKS["convert"](text)
    return run_in_subprocess("convert", text)


@functools.lru_cache(64)
def find_problem(grammar: str) -> str:
    """Return what is wrong, or "". It does not raise, so that a refusal is cached too."""
    if len(grammar) <= MAX_LENGTH_CHECKED_HERE:
        return TASKS["check"](grammar)
    try:
        return run_in_subprocess("check", grammar)
    except ValueError as error:
        return str(error)


def run_in_subprocess(task: str, text: str) -> str:
    try:
        process = subprocess.run(
            [sys.executable, "-P", __file__, task],
            input=text.encode(),
            capture_output=True,
            timeout=SUBPROCESS_SECONDS,
            check=True,
        )
    except (subprocess.CalledProcessError, subprocess.TimeoutExpired):
        raise ValueError("it is too deep or too complex") from None
    answer: dict[str, str] = json.loads(process.stdout)
    if "error" in answer:
        raise ValueError(answer["error"])
    return answer["result"]


def main() -> None:
    """Run the task that the argument names on standard input, and print the outcome as JSON."""
    task = TASKS[sys.argv[1]]
    text = sys.stdin.buffer.read().decode()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A crash is expected, and leaves no dump.
    threading.stack_size(SUBPROCESS_STACK_BYTES)
    future = ThreadPoolExecutor(1).submit(task, text)
    try:
        json.dump({"result": future.result()}, sys.stdout)
    except ValueError as error:
        json.dump({"error": str(error)}, sys.stdout)


if __name__ == "__main__":
    main()
