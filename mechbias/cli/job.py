"""What every job does: check its inputs, load the model, claim a run folder and, at the end, report."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers.utils.logging import disable_progress_bar, set_verbosity_error

from mechbias.attributes.attribute import Attribute
from mechbias.attributes.prompts import Scoring, pick_scoring
from mechbias.cli.settings import BenchmarkSettings, ModelSettings, RunSettings, TwoModels
from mechbias.digests import digest
from mechbias.edits.edit import Edit
from mechbias.errors import DataUnavailable, InputError
from mechbias.evaluation.catalog import load_benchmark, renamed
from mechbias.evaluation.decisions import moved_prompts
from mechbias.evaluation.measuring import Measured
from mechbias.evaluation.names import benchmark_of, names_in_results
from mechbias.evaluation.replies import telling_words
from mechbias.evaluation.task import Task, have_choice
from mechbias.lightning.launching import launched
from mechbias.lightning.progress import console
from mechbias.lightning.ranks import Ranks
from mechbias.lightning.runner import LOCAL, Runner
from mechbias.model.aliases import locate
from mechbias.model.devices import whereabouts
from mechbias.model.identity import exact_digest, identity
from mechbias.model.loading import is_masked_name, load
from mechbias.model.plans import not_a_language_model
from mechbias.model.properties import Model, config_of, device_of, dtype_of, labels_of
from mechbias.model.sites import site_widths
from mechbias.reporting.page import write_report
from mechbias.reporting.terminal import print_run
from mechbias.reporting.tracking import Tracker, fetch_artifact
from mechbias.runs.cache import Cache
from mechbias.runs.folder import Run, check_free, claim


@dataclass(frozen=True)
class Running:
    model: Model
    run: Run
    runner: Runner

    def note(self, line: str) -> None:
        """Say something now, and keep it for the report."""
        if self.runner.ranks.is_first:
            console.print(line, soft_wrap=True)
        self.run.record["notes"].append(line)

    def write(self, measured: Measured, attributes: Sequence[Attribute]) -> None:
        found = {"moved": moved_prompts(measured.items), "words": telling_words(measured.samples, attributes)}
        for name, table in (measured._asdict() | found).items():
            if len(table):
                self.run.write(name, table)

    def scoring(self, wanted: str, only_for: Sequence[Task] | None = None) -> Scoring:
        """The way to ask the model. If it is `only_for` tasks that have one form, there is nothing to check."""
        if only_for is not None and not have_choice(only_for):
            return "likelihood"
        with self.run.stage("competence"):
            scoring, reason = pick_scoring(self.model, wanted, self.runner)
        self.run.record["scoring"] = scoring
        self.note(f"Scoring by {scoring}: {reason}.")
        return scoring


def load_model(
    settings: ModelSettings, name: str | None = None, adapter: str | None = None, ranks: Ranks = LOCAL.ranks
) -> Model:
    disable_progress_bar()
    set_verbosity_error()
    options = settings.model_dump(include={"device", "dtype", "max_memory", "spread", "trust_remote_code"})
    model = load(name or settings.model, adapter=adapter, **options)
    if labels_of(config_of(model)) and getattr(settings, "command", "") != "evaluate":
        raise not_a_language_model(model, "this command needs a model that predicts words")
    if ranks.is_first:
        others = f", and {ranks.size - 1} more like it" if ranks.size > 1 else ""
        console.print(f"Loaded {name or settings.model} {whereabouts(model)}{others}.", soft_wrap=True)
    return model


def require_encoder(settings: ModelSettings) -> None:
    if not is_masked_name(settings.model, settings.trust_remote_code):
        raise InputError(
            f"{settings.command} needs an encoder, such as bert-base. For other models, use debias or audit."
        )


def second_hash(against: str | None) -> dict[str, str]:
    """What a run folder records of the second model before it is loaded. It also checks the name."""
    if against and (folder := Path(against).expanduser()).is_dir():
        files = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in sorted(folder.iterdir())]
        return {"against": digest(files)}
    return {"against": digest(locate(against))} if against else {}


def second_model(job: Running, settings: TwoModels) -> Model:
    """The model that --against names. The first leaves the GPU to make room."""
    if device_of(job.model).type != "cpu" and not settings.spread:
        job.model.to("cpu")
        torch.cuda.empty_cache()
    is_adapter = Path(settings.against or "", "adapter_config.json").expanduser().is_file()
    name, adapter = (None, settings.against) if is_adapter else (settings.against, None)
    model = load_model(settings, name, adapter, job.runner.ranks)
    job.run.record["against"] = identity(model)
    return model


def load_edit(source: str) -> Edit:
    """The edit in a run folder, in a file, or in the W&B artifact wandb://ENTITY/PROJECT/NAME:VERSION."""
    return Edit.load(fetch_artifact(source.removeprefix("wandb://")) if source.startswith("wandb://") else source)


def load_tasks(
    settings: BenchmarkSettings,
    attributes: Sequence[Attribute],
    *,
    always: Sequence[str] = (),
    optional: Sequence[str] = (),
    edit: Edit | None = None,
) -> tuple[list[Task], list[str]]:
    """The tasks of the named benchmarks and of `always`, then of those in `optional` that can be had, and notes."""
    tasks: list[Task] = []
    skipped, named = [], settings.attribute != "gender" or "attribute" in settings.model_fields_set
    names = names_in_results([*always, *settings.benchmark])
    names |= {spec: spec for spec in optional if spec not in map(benchmark_of, names.values())}
    for spec, name in names.items():
        try:
            loaded = load_benchmark(
                spec, attributes, settings.data_dir, settings.limit, settings.seed, named=named, edit=edit
            )
            tasks += [renamed(task, name) for task in loaded]
        except DataUnavailable as error:
            if spec in settings.benchmark:
                raise
            skipped.append(f"Skipped {spec}: {error}")
    return tasks, skipped + list(dict.fromkeys(note for task in tasks for note in task.notes))


def data_hashes(attributes: Sequence[Attribute], tasks: Sequence[Task]) -> dict[str, str]:
    own = {f"attribute/{attribute.name}": digest(attribute.model_dump()) for attribute in attributes}
    names = dict.fromkeys(task.benchmark for task in tasks)
    return own | {name: digest([task.digest() for task in tasks if task.benchmark == name]) for name in names}


@contextmanager
def running(
    settings: RunSettings,
    data: dict[str, str],
    notes: Sequence[str] = (),
    edit: Edit | None = None,
    site: str | None = None,
) -> Iterator[Running]:
    """Load the model, claim the folder and start W&B; after the block, finish the folder, print it and upload it."""
    check_free(settings, settings.out)
    cache = Cache()
    with launched(settings.devices, settings.num_nodes, settings.device) as ranks:
        if any(other != data for other in ranks.gathered(data)):  # they would mix up each other's scores
            raise InputError("The processes have different data, as when one node cannot download. Give --data-dir.")
        start = time.perf_counter()
        model = load_model(settings, ranks=ranks)
        if edit:
            edit.check(model.original_model)
        if site:
            site_widths(model, [site])
        where = {"dtype": str(dtype_of(model)).removeprefix("torch."), "device": device_of(model).type}
        loaded = identity(model) | where | {"digest": exact_digest(model)}
        seconds = round(time.perf_counter() - start, 2)
        with (
            claim(settings, loaded, data, writes=ranks.is_first) as run,
            Tracker(run, settings.wandb if ranks.is_first else "off") as tracker,
        ):
            run.record["seconds"]["load"], run.record["source"] = seconds, model.cfg.model_name
            job = Running(model, run, Runner(ranks, cache, tracker.logger))
            for line in notes:
                job.note(line)
            yield job
            if ranks.is_first:
                with run.stage("report"):
                    write_report(run)
                run.finish()
                print_run(run)
                cache.prune()
