"""`make host-bench` times the host's work for a step of 256 decodes, beside a release.

The two take turns, in processes of their own. idle_core.py says what is timed.
"""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.release.builds import CHECKOUT, Build, clean_environment
from tests.support.checkpoints import save

ROUNDS = 11
IDLE_CORE = Path(__file__).with_name("idle_core.py")


def step_milliseconds(build, model):
    environment = clean_environment() | {"TRITON_INTERPRET": "1"}
    command = [build.python, "-I", IDLE_CORE, model]
    return float(subprocess.check_output(command, env=environment, stderr=subprocess.DEVNULL))


def main(release):
    times = {CHECKOUT: [], Build.of_release(release): []}
    with tempfile.TemporaryDirectory() as folder:
        save(folder, "served")
        for _ in range(ROUNDS):
            for build, own in times.items():
                own.append(step_milliseconds(build, folder))
    for build, own in times.items():
        spread = f"from {min(own):.3f} to {max(own):.3f}"
        print(f"{build.name}: {statistics.median(own):.3f} ms a step ({spread})")
    ours, theirs = map(statistics.median, times.values())
    print(f"The checkout takes {ours / theirs:.2f} of the release's time.")


if __name__ == "__main__":
    main(sys.argv[1])
