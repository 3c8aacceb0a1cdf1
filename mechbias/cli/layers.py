"""`mechbias layers`."""

from functools import partial

from mechbias.attributes.attribute import load_attributes
from mechbias.attribution.methods import METHODS
from mechbias.cli import prompted
from mechbias.cli.fba import select
from mechbias.cli.job import data_hashes, load_tasks, running
from mechbias.cli.settings import Layers
from mechbias.evaluation.task import about
from mechbias.papers.analyses.layers import layer_tables
from mechbias.papers.study import labelled, stacked
from mechbias.reporting.verdict import layer_verdict
from mechbias.runs.folder import Run


def run(settings: Layers) -> Run:
    if settings.prompts:
        return prompted.layers(settings)
    attributes = load_attributes(settings.attribute, settings.probes)
    tasks, notes = load_tasks(settings, attributes, always=["bundled"])
    with running(settings, data_hashes(attributes, tasks), notes) as job:
        selected = select(job, attributes, job.scoring(settings.scoring), settings.top)
        with job.run.stage("layers"):
            parts = []
            for cues in selected:
                own = about(tasks, cues.attribute.name, [attribute.name for attribute in attributes])
                rank = partial(METHODS[settings.method], job.model, cues, steps=settings.steps, runner=job.runner)
                found = layer_tables(job.model, rank, own, cues.scoring, settings, settings.limit, job.runner)
                parts.append(labelled(found, probed=cues.attribute.name, method=settings.method))
            for name, table in (tables := stacked(parts)).items():
                job.run.write(name, table)
        job.run.record["verdict"] = layer_verdict(tables["layers"], tables["layer_metrics"])
    return job.run
