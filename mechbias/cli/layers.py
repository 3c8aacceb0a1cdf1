"""`mechbias layers`."""

import pandas as pd

from mechbias.attributes.attribute import load_attributes
from mechbias.cli.fba import select
from mechbias.cli.job import data_hashes, load_tasks, running
from mechbias.cli.settings import Layers
from mechbias.papers.analyses.layers import layer_tables, sample_for_sites
from mechbias.reporting.verdict import layer_verdict
from mechbias.runs.folder import Run


def run(settings: Layers) -> Run:
    attributes = load_attributes(settings.attribute, settings.probes)
    tasks, _ = load_tasks(settings, attributes, always=["bundled"])
    with running(settings, data_hashes(attributes, tasks)) as job:
        selected = select(job, attributes, job.scoring(settings.scoring), settings.top)
        with job.run.stage("layers"):
            parts = []
            for cues in selected:
                sample = sample_for_sites(tasks, cues.attribute.name, settings.limit, settings.seed)
                parts.append(layer_tables(job.model, cues, sample, settings.method, settings, job.runner))
            for name in parts[0]:
                job.run.write(name, pd.concat([part[name] for part in parts]))
        job.run.record["verdict"] = layer_verdict(pd.concat([part["layers"] for part in parts]))
    return job.run
