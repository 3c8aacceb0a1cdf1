"""`mechbias evaluate`."""

from functools import reduce
from operator import add

from mechbias.baselines.comparison import EDITING, PROMPTING, compare
from mechbias.benchmarks.evaluation import measure, with_controls
from mechbias.pipelines.clamping import select
from mechbias.pipelines.common import data_hashes, load_edit, load_tasks, running
from mechbias.probes.attributes import load_attributes
from mechbias.reporting.verdict import metrics_verdict
from mechbias.runtime.folder import Run
from mechbias.settings import Evaluate


def run(settings: Evaluate) -> Run:
    attributes, seed = load_attributes(settings.attribute), settings.seed
    edit = load_edit(settings.edit) if settings.edit else None
    tasks, skipped = load_tasks(settings, attributes, optional=[] if settings.benchmark else ["bundled", "stereoset"])
    data = data_hashes(attributes, tasks) | ({"edit": edit.digest()} if edit else {})
    editing, prompts = ([name for name in kind if name in settings.baseline] for kind in (EDITING, PROMPTING))
    with running(settings, data, skipped, edit=edit) as job:
        model, tuned_on = job.model, edit.tuned_on if edit else ()
        scoring = job.scoring(settings.scoring, None if editing else tasks)
        variants = with_controls(model, edit, settings.random_draws, seed)
        selected = select(job, attributes, scoring, 20) if editing else []
        for name in editing:
            with job.run.stage(name):
                variants[name] = [reduce(add, [EDITING[name](model, cues, seed) for cues in selected])]
            job.note(f"{name}: {variants[name][0].describe()}.")
        with job.run.stage("evaluation"):
            if settings.baseline:
                metrics, costs = compare(model, tasks, scoring, variants, prompts, tuned_on=tuned_on, seed=seed)
                job.run.write("costs", costs)
            else:
                metrics = measure(model, tasks, scoring, variants, tuned_on=tuned_on, seed=seed)
            job.run.write("metrics", metrics)
        job.run.record["verdict"] = metrics_verdict(metrics)
    return job.run
