"""The main job from end to end: `mechbias fba` and `mechbias bba`."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from mechbias.attributes.attribute import Attribute, load_attributes
from mechbias.attributes.cues import Cues, select_cues
from mechbias.attributes.prompts import Scoring
from mechbias.attribution.methods import AS_IN_THE_PAPER, METHODS
from mechbias.attribution.quadrature import CONVERGED
from mechbias.attribution.ranking import Ranking, pooled
from mechbias.cli.job import Running, data_hashes, load_tasks, running
from mechbias.cli.settings import ClampSettings
from mechbias.debias.clamping import tune_clamp
from mechbias.debias.findings import head_table, mlp_table, sample_texts, top_neurons
from mechbias.debias.neuron_edit import NeuronEdits, neuron_edits
from mechbias.edits.edit import FILE_NAME, Edit
from mechbias.evaluation.catalog import load_benchmark
from mechbias.evaluation.measuring import measure_in_full, with_controls
from mechbias.model.properties import is_masked
from mechbias.model.sites import PROJECTION, neuron_sites
from mechbias.reporting.verdict import budget_verdict, grid_verdict, metrics_verdict
from mechbias.runs.folder import Run

DOMINATED = 0.25


def run(settings: ClampSettings) -> Run:
    attributes, seed = load_attributes(settings.attribute, settings.probes), settings.seed
    paper = settings.protocol == "paper"
    optional = ["stereoset"] if paper or not settings.benchmark else []
    tasks, notes = load_tasks(settings, attributes, always=["bundled"], optional=optional)
    guards = [] if paper else load_benchmark("real_text", attributes, None, None, seed)
    data = data_hashes(attributes, guards) | data_hashes(attributes, tasks)
    with running(settings, data, notes, site=settings.site) as job:
        model, run, runner = job.model, job.run, job.runner
        scoring = job.scoring(settings.scoring)
        selected = select(job, attributes, scoring, settings.top, balanced=not paper)
        ranking, found = rank_neurons(job, selected, settings), search_all_layers(job, selected, settings)
        rivals = found.edits if found else None
        with run.stage("tuning"):
            edit, grid = tune_clamp(
                model,
                ranking,
                tasks,
                scoring,
                settings,
                paper=paper,
                seed=seed,
                runner=runner,
                guards=guards,
                rivals=rivals,
            )
            run.write("grid", grid)
            run.keep(edit.save, FILE_NAME)
        with run.stage("evaluation"):
            controls = found.controls_of(edit) if found else None
            variants = with_controls(model, edit, settings.random_draws if controls is None else 0, seed)
            variants |= {"random": controls} if controls else {}
            if edit.operations and not any(task.kind == "real_text" for task in tasks):
                tasks = [*tasks, *(guard.half("test") for guard in guards)]
            measured = measure_in_full(
                model, tasks, scoring, variants, tuned_on=edit.tuned_on, seed=seed, runner=runner
            )
            job.write(measured)
        if found:
            locate(job, found, edit, selected, settings)
            if edit.operations and measured.samples.empty:
                run.write("samples", sample_texts(model, edit, attributes, seed, runner))
        run.record["verdict"] = grid_verdict(grid, edit.describe()) + metrics_verdict(measured.metrics)
        run.record["verdict"] += [] if paper else budget_verdict(measured.metrics, settings)
    return run


def select(
    job: Running, attributes: Sequence[Attribute], scoring: Scoring, top: int, *, balanced: bool = True
) -> list[Cues]:
    with job.run.stage("selection"):
        selected = [
            select_cues(job.model, attribute, top=top, scoring=scoring, balanced=balanced, runner=job.runner)
            for attribute in attributes
        ]
        job.run.write("cues", pd.concat([cues.table for cues in selected]))
    return selected


def rank_neurons(job: Running, selected: Sequence[Cues], settings: ClampSettings) -> Ranking:
    """One ranking: the attribute's own, or for several attributes their pooled one."""
    with job.run.stage("attribution"):
        method, path = METHODS[settings.command], AS_IN_THE_PAPER if settings.protocol == "paper" else {}
        options: dict[str, Any] = {"site": settings.site, "steps": settings.steps, "runner": job.runner} | path
        rankings = {cues.attribute.name: method(job.model, cues, **options) for cues in selected}
        job.run.record["attribution"] = {
            name: {"completeness_error": ranking.completeness_error, "dominance": ranking.dominance}
            for name, ranking in rankings.items()
        }
        for name, ranking in rankings.items():
            doubt = ", so do not rely on the ranking" if ranking.completeness_error > CONVERGED else ""
            warning = ", so a few prompts decide the ranking" if ranking.dominance > DOMINATED else ""
            job.note(
                f"Attribution for {name}: completeness error {ranking.completeness_error:.1%}{doubt}; "
                f"the largest 1% of cases hold {ranking.dominance:.0%} of it{warning}."
            )
        if len(rankings) > 1:
            rankings["all"] = pooled(list(rankings.values()))
        tables = [ranking.table.assign(attribute=name) for name, ranking in rankings.items()]
        job.run.write("neurons", pd.concat(tables))
    return list(rankings.values())[-1]


def search_all_layers(job: Running, selected: Sequence[Cues], settings: ClampSettings) -> NeuronEdits | None:
    if not settings.neuron_edit or settings.protocol == "paper" or settings.site != PROJECTION:
        return None
    if is_masked(job.model) or not neuron_sites(job.model):
        job.note("Skipped the neuron edit: it needs a model that generates text, with dense MLPs.")
        return None
    with job.run.stage("neurons"):
        draws = 1 if settings.random_draws is None else settings.random_draws
        return neuron_edits(job.model, selected, settings.command == "bba", draws, settings.seed, job.runner)


def locate(job: Running, found: NeuronEdits, edit: Edit, selected: Sequence[Cues], settings: ClampSettings) -> None:
    """What the report shows of where the bias lies."""
    model, run, seed = job.model, job.run, settings.seed
    with run.stage("findings"):
        run.write("mlp_neurons", neurons := mlp_table(found.neurons, edit))
        run.write("top_neurons", top_neurons(model, neurons, selected))
        if len(heads := head_table(model, METHODS[settings.command], selected, seed, job.runner)):
            run.write("heads", heads)
        if missing := model.cfg.n_layers - (heads.layer.nunique() if len(heads) else 0):
            job.note(f"The map of heads leaves out {missing} layers, at which the attributions do not add up.")
