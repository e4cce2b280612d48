"""`make gpu-check`: proves the GPU path, measures it, and says what to tune. It needs no network.

This process only starts the stages' workers, holds them to their time limits, and sums up.
"""

import argparse
import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from tests.gpu.results import Results, Tasks, summarize


class Stage(NamedTuple):
    seconds: int
    is_parallel: bool  # compiling takes most of a check's time, but a timing must run alone


STAGES = {
    "kernels": Stage(110, is_parallel=True),
    "models": Stage(120, is_parallel=True),
    "determinism": Stage(60, is_parallel=True),
    "serve": Stage(80, is_parallel=False),
    "speed": Stage(150, is_parallel=False),
}
TUNING_STAGES = {
    "candidates": Stage(200, is_parallel=True),
    "tune": Stage(320, is_parallel=False),
}
MAX_WORKERS = 8
REHEARSAL_TIME_FACTOR = 10
PROBE = "import sys, torch; sys.exit(None if torch.cuda.is_available() else 3)"


def parse_arguments():
    parser = argparse.ArgumentParser(prog="make gpu-check ARGS=", description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default=Path("gpu-check"), help="The folder for results and logs.")
    chosen = parser.add_mutually_exclusive_group()
    chosen.add_argument("--stages", nargs="+", choices=STAGES, help="Run only these stages.")
    chosen.add_argument("--tune", action="store_true", help="Measure and write the tile table.")
    add("--only", default="", help="Run only the cases whose STAGE/NAME matches this pattern.")
    add("--rehearse", action="store_true", help="Run with no GPU, at tiny sizes.")
    add("--time-factor", type=float, default=1, help="Multiply every time limit by this.")
    arguments = parser.parse_args()
    try:
        re.compile(arguments.only)
    except re.error as error:
        parser.error(f"--only is not a regular expression: {error}")
    return arguments


def run_stage(name, stage, deadline, arguments, results):
    """Workers take cases until none is left. One that dies is replaced, and its case fails."""
    cores = len(os.sched_getaffinity(0))
    num_workers = min(MAX_WORKERS, cores) if stage.is_parallel else 1
    log_path = arguments.out / f"{name}.log"
    with tempfile.TemporaryDirectory() as folder, log_path.open("a") as log:
        tasks = Tasks(Path(folder))
        command = [sys.executable, "-m", "tests.gpu.worker", name, folder, arguments.only]
        environment = os.environ | results.to_environment()
        environment |= {
            "TRITON_INTERPRET": str(int(arguments.rehearse)),
            "OMP_NUM_THREADS": str(cores // num_workers),
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
            "TMPDIR": folder,
        }
        if arguments.rehearse:
            environment["CUDA_VISIBLE_DEVICES"] = ""

        def start():
            return subprocess.Popen(command, env=environment, stderr=log, process_group=0)

        workers = [start() for _ in range(num_workers)]
        try:
            while workers and time.monotonic() < deadline:
                time.sleep(0.1)
                for worker in [each for each in workers if each.poll() is not None]:
                    workers.remove(worker)
                    kill(worker)
                    if worker.returncode and tasks.has_taken(worker.pid) and tasks.untaken():
                        workers.append(start())
        finally:
            for worker in workers:
                kill(worker)

        cause = "its process died"
        if workers:
            cause = "the stage's time ran out; --time-factor gives more"
        finished = {each["case"] for each in results.read() if each["stage"] == name}
        for case in tasks.names(default=["start"]):
            if case not in finished:
                results.write(name, case, "failed", error=f"{cause} (see {log_path})")


def kill(worker):
    """Its group holds any server that it started."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(worker.pid, signal.SIGKILL)
    worker.wait()


def main():
    arguments = parse_arguments()
    if not arguments.rehearse and subprocess.call([sys.executable, "-c", PROBE]):
        sys.exit("gpu-check: torch sees no CUDA device: check the driver, or use --rehearse")
    try:
        results = Results.start(arguments.out, is_rehearsal=arguments.rehearse)
    except OSError as error:
        sys.exit(f"gpu-check: cannot write to --out: {error}")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("gpu-check: terminated"))

    stages = TUNING_STAGES if arguments.tune else STAGES
    factor = arguments.time_factor * (REHEARSAL_TIME_FACTOR if arguments.rehearse else 1)
    deadline = time.monotonic()
    for name, stage in stages.items():
        if name in (arguments.stages or stages):
            deadline += stage.seconds * factor  # so a stage also gets what earlier ones left over
            run_stage(name, stage, deadline, arguments, results)
    records = results.read()
    if not records:
        sys.exit(f"gpu-check: no case matches --only {arguments.only}")
    print(f"\n{summarize(records)}\nThe results are in {results.path}.")
    sys.exit(any(each["status"] == "failed" for each in records))


if __name__ == "__main__":
    main()
