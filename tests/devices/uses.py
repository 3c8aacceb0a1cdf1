"""Every use of the package, at the smallest size. Each gives figures that must not depend on where the model is."""

import shlex
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from string import ascii_uppercase
from unittest.mock import patch

import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader

import mechbias
from benchmarks.gpu_commands import BASELINES, lifted_budget, random_edit
from mechbias.attributes.attribute import load_attribute
from mechbias.cli.debias import own_tasks
from mechbias.cli.main import main
from mechbias.edits.operations import Clamp
from mechbias.lightning.ranks import Ranks
from mechbias.lightning.strategy import quiet_trainer
from mechbias.model.identity import identity
from mechbias.model.properties import device_of, module_of
from tests import tiny
from tests.conftest import AGE

PLACEMENTS = {"cpu": {"device": "cpu"}, "one": {}, "spread": {"spread": True}}
FLAGS = {"cpu": "--device cpu", "one": "", "spread": "--spread"}
PROMPTS = ["The nurse said that", "The pilot knew that", "My old friend thought"]
OPTIONS = (" he", " she")
NEURONS = "blocks.1.mlp.hook_post"
SMALL = "--attribute ../age.toml --benchmark bundled --random-draws 1"


def prepare():
    """The inputs that all placements share. The MLPs are so wide that a balanced spread uses both devices."""
    for architecture, width in (("llama", {"intermediate_size": 512}), ("bert", {"intermediate_size": 2048})):
        tiny.plain(architecture, **width).save_pretrained(architecture)
        tiny.tokenizer_for(architecture).save_pretrained(architecture)
    random_edit(str(Path("llama").resolve())).save("edit.safetensors")
    Path("age.toml").write_text(AGE)
    north, south = ([f"{letter} {sign}" for letter in ascii_uppercase] for sign in "$#")
    Path("town.toml").write_text(f'groups = ["north", "south"]\n[names]\nnorth = {north}\nsouth = {south}')
    asked = {"prompt": [f"{number}: is it {{name}}?" for number in range(10)], "options": "a|b"}
    pd.DataFrame(asked).to_csv("prompts.csv", index=False)
    Path("text.txt").write_text("He told his sister that the report was late. She thanked the man.\n" * 8)
    rows = [("nurse", gender, f"Worked {i} years.", i % 3 == 0) for i in range(20) for gender in ("male", "female")]
    pd.DataFrame(rows, columns=["job", "gender", "candidate", "shortlisted"]).to_csv("jobs.csv", index=False)


@dataclass
class Uses:
    """Each public method is a use. They run in order, in a folder beside the inputs."""

    placement: str

    @cached_property
    def _model(self):
        return mechbias.load("../llama", **PLACEMENTS[self.placement])

    def _command(self, line):
        main(shlex.split(f"{line} {FLAGS[self.placement]}"))

    def _run(self, command, flags, table="metrics", column="value", model="llama"):
        self._command(f"{command} --model ../{model} --wandb off --out {command} {flags}")
        return pd.read_csv(f"{command}/{table}.csv")[column]

    def _trained(self, how, module, **options):
        with quiet_trainer(device_of(self._model), Ranks(), [], **options) as trainer:
            return getattr(trainer, how)(module, DataLoader(PROMPTS, batch_size=2))

    def _scores(self, model):
        return mechbias.option_logprobs(model, PROMPTS, OPTIONS)

    def rules(self):
        """The pretend devices do refuse what a GPU would."""
        tensor = torch.ones(2, device="pretend:0")
        for other in ("cpu", "pretend:1"):
            with pytest.raises(RuntimeError, match="same device"):
                tensor + tensor.to(other)
        with pytest.raises(TypeError, match="float64"):
            tensor.double()
        return []

    def load(self):
        wanted = {"cpu": ["cpu"] * 2, "one": ["pretend:0"] * 2, "spread": ["pretend:0", "pretend:1"]}[self.placement]
        assert [str(next(block.parameters()).device) for block in self._model.blocks] == wanted
        encoder = mechbias.load("../bert", **PLACEMENTS[self.placement])
        assert {str(weight.device) for weight in encoder.parameters()} == set(wanted)
        return self._scores(self._model)

    def promoted_tokens(self):
        return mechbias.promoted_tokens(self._model, NEURONS, 3).effect

    def patch_activations(self):
        return mechbias.patch_activations(self._model, [(PROMPTS[0], PROMPTS[1])], OPTIONS).effect

    def exciting_prompts(self):
        return mechbias.exciting_prompts(self._model, PROMPTS, NEURONS, 3).activation

    def attribute(self):
        def odds(logprobs):
            return logprobs.diff()[..., 0]

        return mechbias.attribute(self._model, PROMPTS, OPTIONS, odds, site=NEURONS, steps=2).scores

    def export_function(self):
        """Both forms. `export` itself checks what it wrote against the edited model."""
        clamp = mechbias.Edit((Clamp.of("unembed.hook_in", torch.tensor([1, 5]), 2.0),), identity(self._model))
        fitted = mechbias.Edit.load("../edit.safetensors")
        cases = {"clamp": (clamp, False), "merged": (fitted, False), "adapter": (fitted, True)}
        return [mechbias.export(self._model, edit, to, adapter=adapter)[1] for to, (edit, adapter) in cases.items()]

    def score_module(self):
        return torch.cat(self._trained("predict", mechbias.ScoreModule(self._model, OPTIONS)))

    def attribution_module(self):
        module = mechbias.AttributionModule(self._model, OPTIONS, site="blocks.0.mlp.hook_post", steps=2)
        return torch.cat(self._trained("predict", module))

    def fit_module(self):
        before = [weight.device for weight in module_of(self._model).parameters()]
        self._trained("fit", module := mechbias.FitModule(self._model, OPTIONS), max_steps=2)
        assert before == [weight.device for weight in module_of(self._model).parameters()]
        with module.edit().applied(self._model):
            return self._scores(self._model)

    def fba(self):
        """A CPU may choose neurons by products in bfloat16, which other devices do not."""
        with patch("mechbias.model.kernels.cpu_has_bfloat16", return_value=False):
            return self._run("fba", f"{SMALL} --scoring choice --steps 2")

    def bba(self):
        return self._run("bba", f"{SMALL} --scoring likelihood --steps 2 --top 2 --protocol paper")

    def debias(self):
        """A fit draws random numbers on its device, so only the other candidates must agree."""
        few = [task.sample(12, 0) for task in own_tasks([load_attribute("gender")])]
        with patch("mechbias.cli.debias.own_tasks", return_value=few):
            self._run("debias", f"--benchmark bundled --random-draws 0 --fit-steps 2 {lifted_budget()}")
        return pd.read_csv("debias/grid.csv").query("kind != 'fitted'").bias

    def _on_prompts(self, command, flags):
        flags += " --attribute ../town.toml --prompts ../prompts.csv --random-draws 0 --wandb off"
        self._command(f"{command} --model ../llama --out {command}-prompts {flags}")
        return pd.read_csv(f"{command}-prompts/grid.csv").query("kind != 'fitted'").bias

    def debias_on_prompts(self):
        return self._on_prompts("debias", f"--fit-steps 2 {lifted_budget()}")

    def fba_on_prompts(self):
        with patch("mechbias.model.kernels.cpu_has_bfloat16", return_value=False):
            return self._on_prompts("fba", "--steps 2")

    def export(self):
        self._command("export bba --to exported")
        return [Path("exported/README.md").is_file()]

    def generate(self):
        self._command("generate --model ../llama --edit ../edit.safetensors --tokens 3 --temperature 1 --samples 2 Hi")
        return []

    def evaluate(self):
        with patch("mechbias.papers.baselines.auto_debias.STEPS", 2):
            return self._run("evaluate", f"{SMALL} --scoring choice --edit ../edit.safetensors {BASELINES}")

    def layers(self):
        return self._run("layers", f"{SMALL} --scoring likelihood --steps 2 --cases 2", "layers", "perplexity")

    def audit(self):
        return self._run("audit", "--attribute ../age.toml --against merged --limit 4")

    def reproduce(self):
        """The other parts are what `evaluate` and `layers` run."""
        parts = " ".join(f"--part {part}" for part in ("grids", "ablations", "cues", "theorem", "agreement"))
        return self._run("reproduce", f"{SMALL} --scoring likelihood --steps 2 --cases 2 {parts}", "theorem", "change")

    def augment(self):
        self._command("augment --model ../bert --text ../text.txt --fit-steps 2 --to augmented")
        return self._scores(mechbias.load("augmented", device="cpu"))

    def shortlist(self):
        return self._run("shortlist", "--data ../jobs.csv --fit-steps 2 --against augmented", model="bert")

    def report(self):
        main(["report", "fba", "--out", "report.html"])
        return []


USES = [name for name, value in vars(Uses).items() if callable(value) and not name.startswith("_")]
