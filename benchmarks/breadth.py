"""Every public function and command on a small and a ten-times larger input.

Run `python -m benchmarks.breadth --data-dir DIR`, after `pip install lm-eval`.
"""

import argparse
import contextlib
import io
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.commands import COMMANDS, arguments
from benchmarks.common import measured, show, timed
from benchmarks.functions import cases
from mechbias.cli.main import main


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
    runs, ratios, theirs = [], [], {}
    for size in case.sizes:
        ours, rivals = case.build(size)
        if not runs:
            ours()  # first calls import, and build kernels
        runs.append(measured(ours))
        if case.slow_rivals and theirs:
            theirs = {name: seconds * size / case.sizes[0] for name, seconds in theirs.items()}
        else:
            theirs = {name: timed(work)[0] for name, work in rivals.items()}
        ratios.append(min(theirs.values(), default=0) / runs[-1].seconds)
    best = min(theirs, key=theirs.get, default="")
    against = f"{ratios[0]:.1f}× / {'≈' * case.slow_rivals}{ratios[1]:.1f}×" if best else ""
    print(best, against, theirs, file=sys.stderr)
    return row(case.name, case.sizes, runs) | {"best rival": best, "as fast": against}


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
        "The imports of a command that runs": ["-c", "import mechbias.pipelines.clamping"],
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
