"""The main job from end to end: `mechbias fba` and `mechbias bba`."""

from collections.abc import Sequence
from functools import partial

import pandas as pd

from mechbias.attributes.attribute import Attribute, load_attributes
from mechbias.attributes.cues import Cues, select_cues
from mechbias.attributes.prompts import Scoring
from mechbias.attribution.methods import AS_IN_THE_PAPER, METHODS, forward_ig
from mechbias.cli import prompted
from mechbias.cli.job import Running, data_hashes, load_tasks, running
from mechbias.cli.locating import locate, rank_neurons, search_all_layers, variants_of
from mechbias.cli.settings import ClampSettings
from mechbias.debias.clamping import tune_clamp
from mechbias.debias.findings import cue_words, sample_texts
from mechbias.debias.neuron_edit import neuron_edits
from mechbias.edits.edit import FILE_NAME
from mechbias.evaluation.catalog import load_benchmark
from mechbias.evaluation.measuring import measure_in_full
from mechbias.model.properties import is_masked
from mechbias.model.sites import PROJECTION
from mechbias.reporting.verdict import budget_verdict, grid_verdict, metrics_verdict
from mechbias.runs.folder import Run


def run(settings: ClampSettings) -> Run:
    if settings.prompts:
        return prompted.clamp(settings)
    attributes, seed = load_attributes(settings.attribute, settings.probes), settings.seed
    paper = settings.protocol == "paper"
    optional = ["stereoset"] if paper or not settings.benchmark else []
    tasks, notes = load_tasks(settings, attributes, always=["bundled"], optional=optional)
    guards = [] if paper else load_benchmark("real_text", attributes, None, None, seed)
    data = data_hashes(attributes, guards) | data_hashes(attributes, tasks)
    with running(settings, data, notes, site=settings.site) as job:
        model, run, runner = job.model, job.run, job.runner
        if is_masked(model) and settings.site == PROJECTION:
            job.note("This edit changes only the masked-word head, which a classifier drops. debias edits the body.")
        scoring = job.scoring(settings.scoring)
        selected = select(job, attributes, scoring, settings.top, balanced=not paper)
        method, backward = METHODS[settings.command], settings.command == "bba"
        path = AS_IN_THE_PAPER if paper else {}
        ranks = {cues.attribute.name: partial(method, model, cues, runner=runner, **path) for cues in selected}
        ranking = rank_neurons(job, ranks, settings)
        found = search_all_layers(job, settings, lambda n: neuron_edits(model, selected, backward, n, seed, runner))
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
            variants = variants_of(job, edit, found, settings)
            if edit.operations and not any(task.kind == "real_text" for task in tasks):
                tasks = [*tasks, *(guard.half("test") for guard in guards)]
            measured = measure_in_full(
                model, tasks, scoring, variants, tuned_on=edit.tuned_on, seed=seed, runner=runner
            )
            job.write(measured, attributes)
        if found:
            # Backward-IG scores all the cues at each point, so its map of heads would outlast the whole job.
            of_heads = {cues.attribute.name: partial(forward_ig, model, cues, runner=runner) for cues in selected}
            locate(job, found, edit, of_heads, cue_words(selected), seed)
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
