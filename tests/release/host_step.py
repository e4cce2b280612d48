"""`make host-bench` times the host's work for a step of 256 decodes, beside a release.

The two take short turns, since the host's speed drifts. idle_core.py says what is timed.
"""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from subprocess import PIPE

from tests.release.builds import CHECKOUT, Build, clean_environment
from tests.support.checkpoints import save

ROUNDS = 61
IDLE_CORE = Path(__file__).with_name("idle_core.py")


def start(build, model):
    environment = clean_environment() | {"TRITON_INTERPRET": "1"}
    command = [build.python, "-I", IDLE_CORE, model]
    return subprocess.Popen(command, env=environment, stdin=PIPE, stdout=PIPE, bufsize=0)


def step_milliseconds(process):
    process.stdin.write(b"\n")
    return float(process.stdout.readline())


def main(release):
    with tempfile.TemporaryDirectory() as folder:
        save(folder, "served")
        with start(CHECKOUT, folder) as ours, start(Build.of_release(release), folder) as theirs:
            # The first round waits for both to start, and does not count.
            pairs = [
                (step_milliseconds(ours), step_milliseconds(theirs)) for _ in range(1 + ROUNDS)
            ]
    our_times, their_times = zip(*pairs[1:], strict=True)
    ratios = [our_time / their_time for our_time, their_time in pairs[1:]]
    low, middle, high = statistics.quantiles(ratios)
    print(f"The checkout takes {statistics.median(our_times):.2f} ms a step.")
    print(f"{release} takes {statistics.median(their_times):.2f} ms.")
    print(f"The median ratio is {middle:.2f}, and its quartiles are {low:.2f} and {high:.2f}.")


if __name__ == "__main__":
    main(sys.argv[1])
