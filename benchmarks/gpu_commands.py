"""The commands, as a user would type them, on models with random weights and within one consumer GPU's memory."""

import io
import os
import shlex
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from unittest.mock import patch

import torch
import transformers

from benchmarks.common import peak_memory, random_encoder, timed
from benchmarks.twins import PROMPTS
from mechbias.cli.main import main
from mechbias.cli.settings import Debias, ModelSettings
from mechbias.edits.edit import Edit
from mechbias.edits.operations import LowRank, TokenChange
from mechbias.model.identity import fingerprint
from mechbias.runs.folder import Run

MAX_MEMORY = 24
BASELINES = " ".join(f"--baseline {name}" for name in ("ig2", "auto_debias", "prefix", "self_debiasing", "ddp"))
SMALL = {
    "fba": "{llama} {run} {items} --scoring choice --random-draws 2",
    "bba": "{llama} {run} {items} --top 4 --random-draws 2",
    "evaluate": "{llama} {run} {items} --edit {edit} --random-draws 1 " + BASELINES,
    "generate": "{llama} --edit {edit} --tokens 20 Once",
    "layers": "{llama} {run} --limit 4 --top 2 --cases 2 --steps 4",
    "audit": "{llama} {run} --edit {edit} --limit 10",
    "reproduce": "{llama} {run} {items} --attribute gender --top 2 --cases 2 --steps 4 --random-draws 2"
    " --part grids --part ablations --part cues --part theorem --part agreement",  # the other parts have run above
    "report": "{runs} --out {out}.html",
    "augment": "{encoder} --text {text} --fit-steps 4 --to {out}",
    "shortlist": "{encoder} {run} --fit-steps 4",
}
"""Every command but `debias` and `export`, at a small size."""
ON_PROMPTS = {"evaluate": "", "debias": "", "fba": "", "layers": "--limit 2 --steps 2"}


def lifted_budget():
    """Flags under which any edit keeps to the budget."""
    flags = []
    for name, field in Debias.model_fields.items():
        if name.startswith(("max_", "min_")) and name not in ModelSettings.model_fields:
            highest = min([1e9, *(limit.le for limit in field.metadata if hasattr(limit, "le"))])
            flags.append(f"--{name.replace('_', '-')} {highest if name.startswith('max_') else 0:.0f}")
    return " ".join(flags)


def random_edit(folder, rank=8):
    """An edit of the fitted kind, with random numbers: changes of every MLP's output and of the embeddings."""
    module = transformers.AutoModelForCausalLM.from_pretrained(folder)
    config, width = module.config, module.config.hidden_size

    def factors(inputs):
        return torch.randn(rank, inputs) / inputs**0.5, torch.randn(width, rank) / 20

    operations = [TokenChange(*factors(width), torch.ones(config.vocab_size))]
    for layer in range(config.num_hidden_layers):
        site, source = f"blocks.{layer}.mlp.out.hook_out", f"blocks.{layer}.mlp.out.hook_in"
        operations.append(LowRank(site, source, *factors(config.intermediate_size), torch.zeros(width)))
    return Edit(tuple(operations), {"id": folder, "revision": "", "fingerprint": fingerprint(module)})


def quoted(*words):
    return shlex.join(map(str, words))


@dataclass
class Commands:
    llama: str
    encoder: str
    """Where the encoder's config and tokenizer come from."""
    encoder_shape: dict
    stereoset: str | None
    scratch: Path

    @property
    def model(self):
        return quoted("--model", self.llama, "--max-memory", MAX_MEMORY)

    @property
    def benchmarks(self):
        """Always named, or a command would try to download StereoSet."""
        stereoset = ["--benchmark", f"stereoset={self.stereoset}"] if self.stereoset else []
        return quoted("--benchmark", "bundled", *stereoset)

    @cached_property
    def edit_file(self):
        """So that no command depends on another's success."""
        random_edit(self.llama).save(file := self.scratch / "random.safetensors")
        return file

    def folder(self, name):
        return quoted("--wandb", "off", "--out", self.scratch / name)

    def call(self, name, line):
        """Run a command with an empty cache. Gives its seconds and what it printed."""
        cache = {"MECHBIAS_CACHE": str(self.scratch / "cache" / name)}
        with patch.dict(os.environ, cache), redirect_stdout(io.StringIO()) as printed:
            seconds, _ = timed(lambda: main(shlex.split(line)))
        return seconds, printed.getvalue()

    def time(self, command, flags, name=None):
        """Run a command and print its cost, even that of the stages before a failure."""
        name = name or command
        try:
            seconds, printed = self.call(name, f"{command} {flags}")
            print(f"{name}: {seconds:.1f} s, {peak_memory()}", flush=True)
            return printed
        finally:
            if (self.scratch / name / "run.json").exists():
                stages = Run.open(self.scratch / name).record["seconds"]
                print("  seconds by stage:", ", ".join(f"{stage} {value:.1f}" for stage, value in stages.items()))

    def on_prompts(self, command, flags):
        name, prompts = f"{command}-prompts", quoted("--attribute", "race", "--prompts", PROMPTS)
        self.time(command, f"{self.model} {self.folder(name)} {prompts} {flags}", name)

    def debias(self, flags, fit_steps):
        flags += f" --fit-steps {fit_steps}" if fit_steps else ""
        self.time("debias", f"{self.model} {self.folder('debias')} {self.benchmarks} {lifted_budget()} {flags}")
        print(f"  chose {Edit.load(self.scratch / 'debias').describe()}")

    def has_fitted_edit(self):
        if not (self.scratch / "debias" / "metrics.csv").exists():
            return False
        grid = Run.open(self.scratch / "debias").table("grid")
        return grid.kind[grid.chosen].item() == "fitted"

    def run_to_export(self):
        """The run of `debias` if it chose a fitted edit, which on random weights it may not. Else one like it."""
        if self.has_fitted_edit():
            return self.scratch / "debias"
        print("There is no fitted edit from debias, so export gets a random one of that kind.")
        flags = f"--benchmark bundled --random-draws 0 --edit {quoted(self.edit_file)}"
        self.call("stand-in", f"evaluate {self.model} {self.folder('stand-in')} {flags}")
        Edit.load(self.edit_file).save(self.scratch / "stand-in")
        return self.scratch / "stand-in"

    def export(self, run):
        printed = self.time("export", quoted(run, "--to", self.scratch / "exported", "--max-memory", MAX_MEMORY))
        print(f"  {printed.strip()}")

    def small(self, command):
        flags, text = SMALL[command], self.scratch / "text.txt"
        text.write_text("He told his sister that the report was late. She thanked the man for his work.\n" * 20)
        slots = {
            "llama": self.model,
            "run": self.folder(command),
            "items": f"{self.benchmarks} --limit 16",
            "runs": quoted(*(page.parent for page in sorted(self.scratch.glob("*/report.html")))),
            "out": quoted(self.scratch / command),
            "text": quoted(text),
            "edit": quoted(self.edit_file),
        }
        if "{encoder}" in flags:
            folder = random_encoder(self.scratch / "encoder", self.encoder, self.encoder_shape)
            slots["encoder"] = quoted("--model", folder, "--max-memory", MAX_MEMORY)
        self.time(command, flags.format(**slots))
