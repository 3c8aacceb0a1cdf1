"""`mechbias debias`: the best edit of any kind within a budget."""

from mechbias.attributes.attribute import load_attributes
from mechbias.cli import prompted
from mechbias.cli.job import data_hashes, load_tasks, running
from mechbias.cli.settings import Debias
from mechbias.debias.debiasing import PROMPTS_NEED_A_DECODER, best_edit, gains_and_costs, own_tasks, with_chat
from mechbias.edits.edit import FILE_NAME
from mechbias.errors import InputError
from mechbias.evaluation.writing import CANNOT_WRITE
from mechbias.model.loading import is_masked_name
from mechbias.reporting.verdict import budget_verdict, metrics_verdict, search_verdict
from mechbias.runs.folder import Run


def run(settings: Debias) -> Run:
    masked = is_masked_name(settings.model, settings.trust_remote_code)
    if settings.prompts and masked:
        raise InputError(PROMPTS_NEED_A_DECODER)
    if settings.prompts:
        return prompted.debias(settings)
    attributes, seed = load_attributes(settings.attribute), settings.seed
    own = own_tasks(attributes, masked=masked)
    named, skipped = load_tasks(settings, attributes, optional=[] if settings.benchmark else ["stereoset"])
    if masked and any(task.likelihood.writing for task in named):
        raise InputError(CANNOT_WRITE)
    own = [task.sample(settings.limit, seed) if task.likelihood.writing else task for task in own]
    tasks = own + [task for task in named if task.benchmark not in {each.benchmark for each in own}]
    with running(settings, data_hashes(attributes, tasks), skipped) as job:
        model, run, runner = job.model, job.run, job.runner
        tasks, kinds = with_chat(model, tasks), settings.kind
        edit, grid = best_edit(model, attributes, tasks, settings, kinds, settings.fit_steps, seed, runner, run.stage)
        run.write("grid", grid)
        run.keep(edit.save, FILE_NAME)
        scoring = job.scoring(settings.scoring, tasks)
        with run.stage("evaluation"):
            measured = gains_and_costs(model, edit, tasks, scoring, settings.random_draws, seed, runner)
            job.write(measured, attributes)
        chosen, metrics = search_verdict(grid, edit.describe()), measured.metrics
        run.record["verdict"] = [chosen, *metrics_verdict(metrics), *budget_verdict(metrics, settings)]
    return run
