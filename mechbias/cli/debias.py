"""`mechbias debias`: the best edit of any kind within a budget."""

from mechbias.attributes.attribute import load_attributes
from mechbias.cli.job import data_hashes, load_tasks, running
from mechbias.cli.settings import Debias
from mechbias.debias import search
from mechbias.edits.edit import FILE_NAME
from mechbias.errors import InputError
from mechbias.evaluation.datasets import bundled
from mechbias.evaluation.measuring import measure, with_controls
from mechbias.model.chat import is_chat
from mechbias.model.loading import is_masked_name
from mechbias.reporting.verdict import metrics_verdict, search_verdict
from mechbias.runs.folder import Run


def run(settings: Debias) -> Run:
    attributes, seed = load_attributes(settings.attribute), settings.seed
    optional = [] if settings.benchmark else ["stereoset"]
    tasks, skipped = load_tasks(settings, attributes, always=["bundled"], optional=optional)
    if is_masked_name(settings.model, settings.trust_remote_code):
        raise InputError("debias needs a model that generates text. For a masked model, use fba or bba.")
    with running(settings, data_hashes(attributes, tasks), skipped) as job:
        model, run = job.model, job.run
        plain = [task for task in tasks if task.benchmark == "bundled"]
        in_chat = [bundled.in_chat(task) for task in plain] if is_chat(model) else []
        builders = {
            "clamp": lambda: search.clamps(model, attributes, job.runner),
            "erasure": lambda: search.erasers(model, attributes, seed),
            "fitted": lambda: search.fitted(model, attributes, settings.fit_steps, seed, job.runner),
        }
        candidates: search.Candidates = {}
        for kind in settings.kind or builders:
            with run.stage(kind):
                candidates |= builders[kind]()
        with run.stage("search"):
            edit, grid = search.choose(
                model, candidates, [t.half("validation") for t in plain + in_chat], settings, seed, job.runner
            )
            run.write("grid", grid)
            run.keep(edit.save, FILE_NAME)
        asked_in_chat = [task for task in tasks if task.benchmark == "bundled_chat"]
        tasks = plain + (in_chat or asked_in_chat) + [task for task in tasks if task not in plain + asked_in_chat]
        scoring = job.scoring(settings.scoring, tasks)
        with run.stage("evaluation"):
            variants = with_controls(model, edit, settings.random_draws, seed)
            metrics = measure(model, tasks, scoring, variants, tuned_on=edit.tuned_on, seed=seed, runner=job.runner)
            run.write("metrics", metrics)
        run.record["verdict"] = [search_verdict(grid, edit.describe()), *metrics_verdict(metrics)]
    return run
