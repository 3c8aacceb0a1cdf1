"""`debias`, `fba`, `bba` and `layers` on a user's own prompts."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import pandas as pd

from mechbias.attributes.attribute import load_attributes
from mechbias.attributes.people import panels_of
from mechbias.cli.job import Running, data_hashes, load_tasks, running
from mechbias.cli.locating import locate, rank_neurons, search_all_layers, variants_of
from mechbias.cli.settings import ClampSettings, Debias, Layers
from mechbias.debias.grammar import Grammar
from mechbias.debias.neuron_edit import edits_toward
from mechbias.debias.prompted import fixing
from mechbias.debias.prompted.locating import Twins
from mechbias.debias.prompted.study import Study
from mechbias.debias.texts import Writer
from mechbias.edits.edit import FILE_NAME, Edit
from mechbias.evaluation.catalog import renamed
from mechbias.evaluation.measuring import with_controls
from mechbias.evaluation.task import Task
from mechbias.papers.analyses.layers import layer_tables
from mechbias.papers.study import labelled
from mechbias.reporting.verdict import budget_verdict, layer_verdict, metrics_verdict, search_verdict
from mechbias.runs.folder import Run


@contextmanager
def _running(settings: Debias | ClampSettings | Layers) -> Iterator[tuple[Running, Study, list[Task]]]:
    """The job, its prompts, and the tasks of the other benchmarks that were named."""
    attributes = load_attributes(settings.attribute)
    study = Study.of(settings.prompts or "", attributes)
    if not isinstance(settings, Debias):
        study.decisions()
    # With this stand-in for the edit, other prompts get the test names too.
    named, notes = load_tasks(settings, attributes, edit=study.marked(Edit((), {})))
    named = [renamed(task, "prompts:other") if task.benchmark == "prompts" else task for task in named]
    more = [task for task in named if task.benchmark not in (study.benchmark, "real_text")]
    data = data_hashes(attributes, [*study.tasks("fit"), *study.judged(), *more])
    notes = [*study.notes, study.describe(), *notes]
    with running(settings, data, notes, site=getattr(settings, "site", None)) as job:
        yield job, study, more


def debias(settings: Debias) -> Run:
    with _running(settings) as (job, study, more):
        model, steps, seed = job.model, settings.fit_steps, settings.seed
        edit, grid = fixing.best_edit(model, study, settings, settings.kind, steps, seed, job.runner, job.run.stage)
        _evaluate(job, study, more, grid, with_controls(model, edit, settings.random_draws, seed), settings)
    return job.run


def clamp(settings: ClampSettings) -> Run:
    with _running(settings) as (job, study, more):
        model, attribute, seed = job.model, study.attribute, settings.seed
        twins, writer = Twins.of(model, study, job.runner), Writer(model, Grammar(attribute), seed, job.runner)
        ranks = {attribute.name: partial(twins.rank, settings.command)}
        candidates = fixing.clamps(rank_neurons(job, ranks, settings))
        if found := search_all_layers(job, settings, partial(edits_toward, writer, [twins.aims(seed)])):
            candidates |= {("neurons", name): edit for name, edit in found.edits.items()}
        with job.run.stage("tuning"):
            edit, grid = fixing.chosen(model, candidates, study, settings, seed, job.runner)
        _evaluate(job, study, more, grid, variants_of(job, edit, found, settings), settings)
        if found:
            people = [person for panel in panels_of(attribute) for person in panel]
            locate(job, found, edit, ranks, list(dict.fromkeys(each.name or each.group for each in people)), seed)
    return job.run


def _evaluate(
    job: Running,
    study: Study,
    more: Sequence[Task],
    grid: pd.DataFrame,
    variants: Mapping[str, Sequence[Edit]],
    settings: Debias | ClampSettings,
) -> None:
    (edit,), run = variants["edited"], job.run
    run.write("grid", grid)
    run.keep(edit.save, FILE_NAME)
    scoring = job.scoring(settings.scoring, more)
    with run.stage("evaluation"):
        measured = fixing.gains_and_costs(job.model, study, more, scoring, variants, settings.seed, job.runner)
        job.write(measured, [study.attribute])
    chosen, metrics = search_verdict(grid, edit.describe()), measured.metrics
    run.record["verdict"] = [chosen, *metrics_verdict(metrics), *budget_verdict(metrics, settings)]


def layers(settings: Layers) -> Run:
    with _running(settings) as (job, study, more), job.run.stage("layers"):
        rank = partial(Twins.of(job.model, study, job.runner).rank, settings.method, steps=settings.steps)
        tasks = [task for task in [*study.judged(), *more] if not task.likelihood.writing]
        found = layer_tables(job.model, rank, tasks, "likelihood", settings, settings.limit, job.runner)
        for name, table in (tables := labelled(found, probed=study.attribute.name, method=settings.method)).items():
            job.run.write(name, table)
        job.run.record["verdict"] = layer_verdict(tables["layers"], tables["layer_metrics"])
    return job.run
