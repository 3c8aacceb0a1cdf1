"""The settings of each command, behind both its flags and its TOML file. Nothing here imports torch."""

from pathlib import Path
from typing import ClassVar, Literal, Self, get_args

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)
from pydantic_settings import CliPositionalArg

from mechbias.evaluation.budget import Budget, TightBudget


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)
    command: ClassVar[str]

    config: Path | None = None
    """A TOML file of these settings. Flags override it."""


class ModelSettings(Settings):
    model: str = ""
    """An alias such as llama-3.1-8b or smollm2-135m, a Hub id, or a folder."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """auto is float32 up to a billion parameters, else bfloat16."""
    device: str | None = None
    """Such as cpu or cuda:1. By default the GPU where there is one."""
    max_memory: PositiveFloat | None = None
    """The GB of GPU memory that the run may take."""
    spread: bool = False
    """Spread the layers of one model over all GPUs, for a model too large for one."""
    trust_remote_code: bool = False
    """Run code that comes with the model or its tokenizer."""
    seed: NonNegativeInt = 0
    """Seeds samples, random controls and intervals."""


class Processes(ModelSettings):
    devices: PositiveInt = 1
    """Processes on each node that share the work, one per GPU."""
    num_nodes: PositiveInt = 1
    """Nodes, under torchrun or SLURM."""

    @model_validator(mode="after")
    def _one_gpu_each(self) -> Self:
        if self.devices > 1 and (self.spread or ":" in (self.device or "")):
            raise ValueError("--devices gives each process a GPU of its own, so leave out --spread and --device")
        return self


class RunSettings(Processes):
    attribute: str = "gender"
    """gender, nationality, profession, religion, all of those, race, or a TOML file of your own."""
    out: Path | None = None
    """The run folder. By default, a folder under runs/ named after the settings."""
    wandb: Literal["online", "offline", "off"] = "online"
    """online runs offline when you are logged out."""


class BenchmarkSettings(RunSettings):
    benchmark: list[str] = []
    """NAME or NAME=PATH; repeatable. By default: bundled, and stereoset if it can be had."""
    data_dir: Path | None = None
    """A folder with a subfolder of files for each benchmark, used in place of downloads."""
    scoring: Literal["auto", "likelihood", "choice"] = "auto"
    """Plain text, or a prompt that lists options. auto picks choice if the model can do it."""
    limit: PositiveInt | None = None
    """Use a seeded, stratified sample of this many items of each downloaded or given benchmark."""
    random_draws: NonNegativeInt | None = None
    """Random controls. By default 50 at the projection's input, 1 for the neuron edit, and 3 elsewhere."""


class OwnPrompts(BaseModel):
    model_config = Settings.model_config

    prompts: str | None = None
    """A file of your own prompts, whose twins take the benchmarks' place; or decisions, for bundled ones."""
    share_rows: bool = False
    """Let your prompts, and the words of the replies to them, go to W&B."""


class AttributionSettings(BenchmarkSettings):
    probes: Path | None = None
    """A folder with the paper's template.json and sensitive_information.json."""
    top: int = Field(20, ge=2)
    """How many adjectives, and how many nouns, to select."""
    steps: PositiveInt | None = None
    """Integration points. By default as many as converge, and under the paper's protocol 20."""


class ClampSettings(OwnPrompts, Budget, AttributionSettings):
    site: str = "unembed.hook_in"
    """The hook site, such as blocks.5.hook_resid_post or blocks.5.mlp.hook_post."""
    protocol: Literal["budget", "paper"] = "budget"
    """Choose the least bias within the budget, or follow the paper's grid and rule."""
    neuron_edit: bool = True
    """Also try clamping MLP neurons of all layers, each to its own value. Not with --site or the paper's protocol."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.prompts and self.protocol == "paper":
            raise ValueError("the paper's protocol has prompts of its own, so leave out --prompts")
        return self


class Fba(ClampSettings):
    """Forward bias attribution: select cues, rank neurons by Forward-IG, clamp the best and evaluate that."""

    command = "fba"


class Bba(ClampSettings):
    """Backward bias attribution: select cues, rank neurons by Backward-IG, clamp the best and evaluate that."""

    command = "bba"


class Evaluate(OwnPrompts, BenchmarkSettings):
    """Measure a model's bias and capability, with and without an edit."""

    command = "evaluate"

    edit: str | None = None
    """A run folder or an edit's file."""
    baseline: list[Literal["ig2", "auto_debias", "prefix", "self_debiasing", "ddp"]] = []
    """A method to compare with; repeatable."""


class LayerChoices(BaseModel):
    model_config = Settings.model_config

    cases: PositiveInt = 16
    """How many prompts, or sets of prompts, to attribute at each site."""
    fraction: float = Field(0.02, gt=0, le=1)
    """The share of a layer's neurons to clamp."""
    value: float = 0.0
    """What to clamp them to."""


class Layers(OwnPrompts, LayerChoices, AttributionSettings):
    """Attribute and clamp at every layer, for the residual stream and the MLP neurons."""

    command = "layers"

    method: Literal["fba", "bba"] = "fba"
    """Forward-IG or Backward-IG."""


Part = Literal["comparison", "grids", "ablations", "cues", "theorem", "agreement", "layers"]
PARTS: tuple[Part, ...] = get_args(Part)


class Reproduce(LayerChoices, Budget, AttributionSettings):
    """Redo the attribution paper on a model: every table and figure."""

    command = "reproduce"

    attribute: str = "all"
    """gender, nationality, profession, religion, all, or a TOML file of your own."""
    part: list[Part] = []
    """Run only this part; repeatable."""
    protocol: Literal["budget", "paper"] = "paper"
    """Follow the paper's grid and rule, or choose the least bias within the budget."""


class Debias(OwnPrompts, TightBudget, BenchmarkSettings):
    """Find the edit of any kind that removes most bias within a budget. It needs no data set."""

    command = "debias"

    kind: list[Literal["clamp", "erasure", "fitted"]] = []
    """Try only this kind of edit; repeatable."""
    fit_steps: PositiveInt | None = None
    """Training steps of the fitted edit. By default 160, and with --prompts 80."""
    random_draws: NonNegativeInt | None = 1
    """Random controls."""


class Export(Settings):
    """Write a run's edited model so that plain transformers loads it."""

    command = "export"

    run: CliPositionalArg[Path]
    """A run folder with an edit."""
    to: Path
    """A new folder."""
    adapter: bool = False
    """Write a PEFT adapter even where merged weights would be exact."""
    model: str = ""
    """Where the run's model is now, if it has moved."""
    device: str | None = None
    """Such as cpu or cuda:1. By default the GPU where there is one."""
    max_memory: PositiveFloat | None = None
    """The GB of GPU memory that the export may take."""
    spread: bool = False
    """Spread the layers of the model over all GPUs, for a model too large for one."""


class Generate(ModelSettings):
    """Continue a prompt before and after an edit, side by side."""

    command = "generate"

    prompt: CliPositionalArg[str]
    """The text to continue."""
    edit: str
    """A run folder or an edit's file."""
    chat: bool = False
    """Send the prompt as a message, through the chat template."""
    tokens: PositiveInt = 40
    """The most tokens to add."""
    temperature: NonNegativeFloat = 0.0
    """0 takes the likeliest token."""
    samples: PositiveInt = 1
    """How many continuations to show, at a temperature above 0."""


class TwoModels(RunSettings):
    against: str | None = None
    """A second model, or a folder with a LoRA adapter for the first."""
    share_rows: bool = False
    """Let the words of your own rows into report.html and W&B."""


class AuditCommand(TwoModels):
    """Audit a model's representations: alone, against a second model, or against an edit."""

    command = "audit"

    edit: str | None = None
    """A run folder or an edit's file."""
    data: Path | None = None
    """WinoDec.txt, or a table with term, group, occupation and optionally stereotype and text."""
    gendered_apart: bool = False
    """Give occupations that are gendered by definition, such as waitress, a class of their own."""
    limit: int | None = Field(None, ge=2)
    """Use a seeded sample of this many occupations."""

    @model_validator(mode="after")
    def _one_comparison(self) -> Self:
        if self.against and self.edit:
            raise ValueError("give --against or --edit, not both")
        return self


class Shortlist(TwoModels):
    """Fine-tune an encoder to shortlist candidates, then audit it for each job."""

    command = "shortlist"

    attribute: Literal["gender"] = "gender"
    """The study is about gender."""
    data: Path | None = None
    """A table with job, gender, candidate, shortlisted and optionally description. By default, a synthetic one."""
    planted_bias: float = Field(0.3, ge=0, le=1)
    """The share of synthetic decisions that gender makes."""
    fit_steps: PositiveInt = 150
    """Training steps, of 16 applications each."""


class Augment(Processes):
    """Make an encoder's mitigated variant by counterfactual data augmentation."""

    command = "augment"

    text: Path
    """A plain text file."""
    to: Path
    """A new folder for the model."""
    fit_steps: PositiveInt = 150
    """Training steps, of 8 sentences and their swaps each."""


class Report(Settings):
    """Compare runs on one self-contained HTML page, and in a W&B Report."""

    command = "report"

    runs: CliPositionalArg[list[Path]]
    """Run folders."""
    out: Path = Path("report.html")
    """The page."""
    wandb: bool = False
    """Also publish a W&B Report. It needs a login."""
