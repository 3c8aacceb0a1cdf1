"""Every public function and command on a small and a ten-times larger input.

Run `python -m benchmarks.breadth --data-dir DIR`, after `pip install lm-eval`.
"""

import argparse
import contextlib
import io
import math
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.commands import COMMANDS, arguments
from benchmarks.common import measured, show, timed
from benchmarks.functions import cases
from mechbias.cli.main import main

PATIENCE = 9  # seconds
LONGEST_RIVAL = 150  # seconds; a longer time is scaled up from the small input


def row(name, sizes, runs):
    line = {
        "work": name,
        "sizes": " / ".join(map(str, sizes)),
        "seconds": " / ".join(f"{run.seconds:.2f}" if run.seconds < 1 else f"{run.seconds:.1f}" for run in runs),
        "GB": " / ".join(f"{run.gigabytes:.1f}" for run in runs),
        "outside the model": " / ".join(f"{run.outside:.0f}%" for run in runs),
    }
    print(*line.values(), sep=" | ", file=sys.stderr)
    return line


def function_row(case):
    """The large input goes only to the rival that was fastest on the small one."""
    (ours, rivals), (small, large) = case.build(case.sizes[0]), case.sizes
    ours()  # first calls import, and build kernels
    first, theirs = race(ours, rivals)
    best = min(theirs, key=theirs.get, default="")
    ours, rivals = case.build(large)
    scaled = theirs.get(best, 0) > LONGEST_RIVAL / 10
    second, longer = race(ours, {best: rivals[best]} if best and not scaled else {})
    against = ""
    if best:
        seconds = theirs[best] * large / small if scaled else longer[best]
        against = f"{theirs[best] / first.seconds:.1f}× / {'≈' * scaled}{seconds / second.seconds:.1f}×"
        print(best, against, file=sys.stderr)
    return row(case.name, case.sizes, [first, second]) | {"best rival": best, "as fast": against}


def race(ours, rivals):
    """Our measurement and each rival's seconds. Short work takes turns up to three times, and the fastest counts."""
    runs, theirs, start = [], {}, time.perf_counter()
    while len(runs) < 3 and time.perf_counter() - start < PATIENCE:
        runs.append(measured(ours))
        theirs = {name: min(timed(work)[0], theirs.get(name, math.inf)) for name, work in rivals.items()}
    return min(runs, key=lambda run: run.seconds), theirs


def command_row(name, data, folder):
    (command, *sizes), runs = COMMANDS[name], []
    for size in sizes:
        os.environ["MECHBIAS_CACHE"] = tempfile.mkdtemp(dir=folder)
        with contextlib.redirect_stdout(io.StringIO()):
            runs.append(measured(partial(main, arguments(command, size, data, folder))))
    return row(name, sizes, runs)


def start_rows():
    for name, words in {
        "`mechbias fba --help`": ["-m", "mechbias", "fba", "--help"],
        "A misspelt attribute": ["-m", "mechbias", "fba", "--model", "gpt2", "--attribute", "gendr"],
        "The imports of a command that runs": ["-c", "import mechbias.cli.fba"],
    }.items():
        yield {
            "work": name,
            "seconds": timed(partial(subprocess.run, [sys.executable, *words], capture_output=True))[0],
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", required=True)
    parser.add_argument("--model", default="smollm2-135m", help="for the functions; a Llama-like one")
    parser.add_argument("--only", nargs="+", default=[""], help="the rows whose name holds one of these")
    flags = parser.parse_args()

    def wanted(name):
        return any(part in name for part in flags.only)

    import lm_eval.models.huggingface  # noqa: F401  # so that no rival is timed importing

    with tempfile.TemporaryDirectory() as scratch:
        chosen = [case for case in cases(flags.model, flags.data_dir, Path(scratch)) if wanted(case.name)]
        show(f"Functions, {flags.model}", [function_row(case) for case in chosen])
        del chosen
        show("Commands", [command_row(name, flags.data_dir, scratch) for name in filter(wanted, COMMANDS)])
    show("Starting", list(start_rows()))
