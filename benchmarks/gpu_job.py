"""Time and peak memory at Llama-3.1-8B's shape, with random weights: python -m benchmarks.gpu_job

The parts are `job` (the gender job against its rivals), `debias`, `export`, `commands` (each other command once) and
`prompts` (the commands that take a user's prompts).
A failure is printed, the rest still runs, and the exit status is then 1.
"""

import argparse
import sys
import tempfile
import traceback
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks import gender_job
from benchmarks.common import LLAMA_8B, free_memory, peak_memory, quantised, random_llama
from benchmarks.gpu_commands import MAX_MEMORY, ON_PROMPTS, SMALL, Commands

PARTS = ("job", "debias", "export", "commands", "prompts")
TINY = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}


class Shape(NamedTuple):
    llama: dict
    encoder: dict
    cue_words: int | None = None
    debias_flags: str = ""


SHAPES = {
    "8b": Shape(LLAMA_8B, {}),
    "tiny": Shape(TINY, TINY, cue_words=4, debias_flags="--fit-steps 4 --limit 4 --random-draws 0"),
}


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="8b", help="tiny is for checking this script on a CPU")
    parser.add_argument("--only", nargs="+", action="extend", choices=[*PARTS, *SMALL], help="parts or commands")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="one with a chat template")
    parser.add_argument("--encoder", default="google-bert/bert-base-uncased", help="for its config and tokenizer")
    parser.add_argument("--folder", help="for the random weights, 16 GB of them, which later runs reuse")
    parser.add_argument("--stereoset", help="StereoSet's file; without it, the grid is on bundled items")
    parser.add_argument("--bits", type=int, choices=[4, 8], help="quantise the weights with bitsandbytes")
    parser.add_argument("--fit-steps", type=int, help="of debias; by default, its own")
    return parser.parse_args(arguments)


def succeeds(name, work):
    """Run `work` in freed memory. A command ends with SystemExit where it refuses to go on."""
    free_memory()
    if torch.cuda.is_available() and (held := torch.cuda.memory_allocated() / 1e9) > 0.5:
        print(f"Earlier work still holds {held:.1f} GB, which counts against {name}.")
    try:
        work()
    except (Exception, SystemExit) as error:
        refusal = error.__context__ if isinstance(error, SystemExit) else None
        traceback.print_exception(refusal or error, file=sys.stdout)
        print(f"{name}: FAILED, {peak_memory()}")
        return False
    finally:
        sys.stdout.flush()
    return True


def export(commands):
    run = commands.run_to_export()
    free_memory()
    commands.export(run)


def main(arguments=None):
    flags = parse(arguments)
    shape, wanted = SHAPES[flags.shape], set(flags.only or PARTS)
    if "commands" in wanted:
        wanted |= set(SMALL)
    if "prompts" in wanted:
        wanted |= {f"{command}-prompts" for command in ON_PROMPTS}
    folder = flags.folder or Path(tempfile.gettempdir(), f"random-llama-{flags.shape}")
    llama = random_llama(Path(folder).expanduser().resolve(), flags.tokenizer, shape.llama)
    llama = quantised(llama, flags.bits) if flags.bits else llama
    with tempfile.TemporaryDirectory() as scratch:
        commands = Commands(llama, flags.encoder, shape.encoder, flags.stereoset, Path(scratch))
        works = {
            "job": partial(gender_job.compare, llama, flags.stereoset, MAX_MEMORY, shape.cue_words),
            "debias": partial(commands.debias, shape.debias_flags, flags.fit_steps),
            "export": partial(export, commands),
        } | {command: partial(commands.small, command) for command in SMALL}
        for command, own in ON_PROMPTS.items():
            own = shape.debias_flags if command == "debias" else own
            works[f"{command}-prompts"] = partial(commands.on_prompts, command, own)
        failed = [name for name, work in works.items() if name in wanted and not succeeds(name, work)]
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
