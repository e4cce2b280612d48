"""Runs the `tailrace` command as a real process."""

import contextlib
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil


def wait_for(condition, seconds=60, what="a condition"):
    """Poll until the condition's result is true, and return that result."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.02)
    return result


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Service:
    """One `tailrace` process, which leads its own process group as it would in a shell."""

    def __init__(self, *arguments, python=sys.executable, launcher=("-m", "tailrace"), **options):
        self._log = tempfile.NamedTemporaryFile("ab", suffix=".log")  # noqa: SIM115
        self.process = subprocess.Popen(
            [python, *launcher, *map(str, arguments)],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            process_group=0,
            **options,
        )

    @property
    def output(self):
        return Path(self._log.name).read_text(errors="replace")

    def says(self, pattern, seconds=180):
        """Wait until the output matches the pattern, and return the match."""

        def found():
            ended = self.process.poll() is not None
            match = re.search(pattern, self.output)
            assert match or not ended, self.output
            return match

        return wait_for(found, seconds, pattern)

    @property
    def url(self):
        return self.says(r"Serving +(https?://\S+)/v1")[1]

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def stop(self):
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGCONT)
            self.process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(15)
            self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        self.stop()
        if kind:
            print(self.output[-6000:])
        self._log.close()
