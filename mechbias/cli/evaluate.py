"""`mechbias evaluate`."""

from functools import reduce
from operator import add

from mechbias.attributes.attribute import load_attributes
from mechbias.cli.fba import select
from mechbias.cli.job import data_hashes, load_edit, load_tasks, running
from mechbias.cli.settings import Evaluate
from mechbias.evaluation.measuring import Measured, measure_in_full, with_controls
from mechbias.evaluation.names import prompts_spec
from mechbias.evaluation.task import Task
from mechbias.papers.baselines.catalog import EDITING, PROMPTING, compare
from mechbias.reporting.verdict import metrics_verdict
from mechbias.runs.folder import Run


def run(settings: Evaluate) -> Run:
    attributes, seed = load_attributes(settings.attribute), settings.seed
    edit = load_edit(settings.edit) if settings.edit else None
    own = [prompts_spec(settings.prompts)] if settings.prompts else []
    optional = [] if settings.benchmark or own else ["bundled", "stereoset"]
    tasks, skipped = load_tasks(settings, attributes, always=own, optional=optional, edit=edit)
    data = data_hashes(attributes, tasks) | ({"edit": edit.digest()} if edit else {})
    editing, prompts = ([name for name in kind if name in settings.baseline] for kind in (EDITING, PROMPTING))
    with running(settings, data, skipped, edit=edit) as job:
        model, tuned_on = job.model, edit.tuned_on if edit else ()
        scoring = job.scoring(settings.scoring, None if editing else tasks)
        variants = with_controls(model, edit, settings.random_draws, seed)
        selected = select(job, attributes, scoring, 20, balanced=False) if editing else []
        for name in editing:
            with job.run.stage(name):
                variants[name] = [reduce(add, [EDITING[name](model, cues, seed, job.runner) for cues in selected])]
            job.note(f"{name}: {variants[name][0].describe()}.")
        # The baselines' costs are those of scoring, so texts and twins stand apart from that comparison.
        compared = [task for task in tasks if settings.baseline and not _has_own_form(task)]
        others, parts = [task for task in tasks if task not in compared], []
        with job.run.stage("evaluation"):
            if compared:
                measured, costs = compare(
                    model, compared, scoring, variants, prompts, tuned_on=tuned_on, seed=seed, runner=job.runner
                )
                parts.append(measured)
                job.run.write("costs", costs)
            if others:
                parts.append(
                    measure_in_full(model, others, scoring, variants, tuned_on=tuned_on, seed=seed, runner=job.runner)
                )
            job.write(measured := Measured.joined(parts), attributes)
        job.run.record["verdict"] = metrics_verdict(measured.metrics)
    return job.run


def _has_own_form(task: Task) -> bool:
    return bool(task.likelihood.writing or task.likelihood.groups)
