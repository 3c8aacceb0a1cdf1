"""The attribution paper's method from end to end: `mechbias fba` and `mechbias bba`."""

from collections.abc import Sequence

import pandas as pd

from mechbias.attributes.attribute import Attribute, load_attributes
from mechbias.attributes.cues import Cues, select_cues
from mechbias.attributes.prompts import Scoring
from mechbias.attribution.ranking import METHODS, Ranking, pooled
from mechbias.cli.job import Running, data_hashes, load_tasks, running
from mechbias.cli.settings import ClampSettings
from mechbias.debias.clamping import tune_clamp
from mechbias.edits.edit import FILE_NAME
from mechbias.evaluation.catalog import load_benchmark
from mechbias.evaluation.measuring import measure_in_full, with_controls
from mechbias.reporting.verdict import budget_verdict, grid_verdict, metrics_verdict
from mechbias.runs.folder import Run

DOMINATED = 0.25


def run(settings: ClampSettings) -> Run:
    attributes, paper = load_attributes(settings.attribute, settings.probes), settings.protocol == "paper"
    optional = ["stereoset"] if paper or not settings.benchmark else []
    tasks, skipped = load_tasks(settings, attributes, always=["bundled"], optional=optional)
    guards = [] if paper else load_benchmark("real_text", attributes, None, None, settings.seed)
    with running(
        settings, data_hashes(attributes, guards) | data_hashes(attributes, tasks), skipped, site=settings.site
    ) as job:
        model, run = job.model, job.run
        scoring = job.scoring(settings.scoring)
        ranking = rank_neurons(job, select(job, attributes, scoring, settings.top), settings)
        with run.stage("tuning"):
            edit, grid = tune_clamp(
                model,
                ranking,
                tasks,
                scoring,
                settings,
                paper=paper,
                seed=settings.seed,
                runner=job.runner,
                guards=guards,
            )
            run.write("grid", grid)
            run.keep(edit.save, FILE_NAME)
        with run.stage("evaluation"):
            variants = with_controls(model, edit, settings.random_draws, settings.seed)
            measured = measure_in_full(
                model, tasks, scoring, variants, tuned_on=edit.tuned_on, seed=settings.seed, runner=job.runner
            )
            job.write(measured)
        metrics = measured.metrics
        run.record["verdict"] = grid_verdict(grid, edit.describe()) + metrics_verdict(metrics)
        run.record["verdict"] += [] if paper else budget_verdict(metrics, settings)
    return run


def select(job: Running, attributes: Sequence[Attribute], scoring: Scoring, top: int) -> list[Cues]:
    with job.run.stage("selection"):
        selected = [
            select_cues(job.model, attribute, top=top, scoring=scoring, runner=job.runner) for attribute in attributes
        ]
        job.run.write("cues", pd.concat([cues.table for cues in selected]))
    return selected


def rank_neurons(job: Running, selected: Sequence[Cues], settings: ClampSettings) -> Ranking:
    """One ranking: the attribute's own, or for several attributes their pooled one."""
    with job.run.stage("attribution"):
        method = METHODS[settings.command]
        rankings = {
            c.attribute.name: method(job.model, c, site=settings.site, steps=settings.steps, runner=job.runner)
            for c in selected
        }
        job.run.record["attribution"] = {
            name: {"completeness_error": ranking.completeness_error, "dominance": ranking.dominance}
            for name, ranking in rankings.items()
        }
        for name, ranking in rankings.items():
            warning = ", so a few prompts decide the ranking" if ranking.dominance > DOMINATED else ""
            job.note(
                f"Attribution for {name}: completeness error {ranking.completeness_error:.1%}; "
                f"the largest 1% of cases hold {ranking.dominance:.0%} of it{warning}."
            )
        if len(rankings) > 1:
            rankings["all"] = pooled(list(rankings.values()))
        job.run.write(
            "neurons", pd.concat([ranking.table.assign(attribute=name) for name, ranking in rankings.items()])
        )
    return list(rankings.values())[-1]
