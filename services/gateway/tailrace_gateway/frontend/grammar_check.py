"""Finds what is wrong with a grammar. It is also the script that does so in a process of its own.

llguidance recurses once for each link of a chain of rules, and a stack overflow in native code
would end the gateway.
"""

import functools
import resource
import subprocess
import sys
import threading

from llguidance import LLMatcher

SHORT = 8192  # too few characters to spell a dangerous chain
SMALL_STACK = 1 << 20  # what passes here has room to spare in an engine
SECONDS = 20


@functools.lru_cache(64)
def problem_with(grammar: str) -> str:
    if len(grammar) <= SHORT:
        return LLMatcher.validate_grammar(grammar)
    try:
        done = subprocess.run(
            [sys.executable, "-P", __file__],
            input=grammar.encode(),
            capture_output=True,
            timeout=SECONDS,
            check=True,
        )
    except (subprocess.CalledProcessError, subprocess.TimeoutExpired):
        return "it is too deep or too complex"
    return done.stdout.decode().strip()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(SMALL_STACK)
    text = sys.stdin.buffer.read().decode()
    threading.Thread(
        target=lambda: sys.stdout.buffer.write(LLMatcher.validate_grammar(text).encode())
    ).start()
