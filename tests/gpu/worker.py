"""A process that runs one stage's cases, until none is left."""

import gc
import platform
import re
import sys
import time
import traceback
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path

import torch
import transformers
import triton

from tests.gpu import interpreter
from tests.gpu.results import Results, Tasks
from tests.gpu.target import SkippedError, Target


def run_case(case):
    """Return the status and the details of its result."""
    torch.manual_seed(0)
    try:
        return "passed", {"figures": case() or {}}
    except SkippedError as skipped:
        return "skipped", {"reason": str(skipped)}
    except Exception as error:
        traceback.print_exc()
        last_frame = traceback.extract_tb(error.__traceback__)[-1]
        message = " ".join(str(error).split())[:500] or last_frame.line
        return "failed", {"error": f"{type(error).__name__}: {message}"}


def main(stage, folder, pattern):
    results = Results.from_environment()
    target = Target.find(is_rehearsal=results.is_rehearsal)
    setting = {
        "card": target.card.name,
        "python": platform.python_version(),
        **{module.__name__: module.__version__ for module in (torch, triton, transformers)},
    }
    all_cases = import_module(f"tests.gpu.stages.{stage}").cases(target)
    cases = [(name, case) for name, case in all_cases if re.search(pattern, f"{stage}/{name}")]
    tasks = Tasks(Path(folder))
    tasks.announce([name for name, _ in cases])
    for index, (name, case) in enumerate(cases):
        if not tasks.take(index):
            continue
        print(f"--- {stage}/{name}", file=sys.stderr, flush=True)
        began = time.monotonic()
        with interpreter.like_a_gpu() if target.is_rehearsal else nullcontext():
            status, details = run_case(case)
        seconds = round(time.monotonic() - began, 2)
        results.write(stage, name, status, seconds=seconds, **details, **setting)
        if not target.is_rehearsal:
            # After a fault in a kernel this raises, and a new process takes the other cases.
            torch.cuda.synchronize()
            gc.collect()
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main(*sys.argv[1:])
