"""`python -m experiments.reproduce`: the attribution paper on any model, with one edit per attribute."""

from mechbias.attributes.attribute import load_attributes
from mechbias.cli.fba import select
from mechbias.cli.job import data_hashes, load_tasks, running
from mechbias.cli.settings import PARTS, Reproduce
from mechbias.evaluation.task import about
from mechbias.papers.claims import claims
from mechbias.papers.study import Study, labelled, stacked
from mechbias.papers.tables import write_paper_files
from mechbias.runs.folder import Run

PAPERS_BENCHMARKS = ("stereoset", "bbq", "winobias", "bias_in_bios", "bias_nli")


def run(settings: Reproduce) -> Run:
    attributes, parts = load_attributes(settings.attribute, settings.probes), settings.part or PARTS
    wanted = PAPERS_BENCHMARKS if "comparison" in parts else ("stereoset", "winobias")
    tasks, skipped = load_tasks(settings, attributes, always=["bundled"], optional=() if settings.benchmark else wanted)
    with running(settings, data_hashes(attributes, tasks), skipped) as job:
        results, paper = [], settings.protocol == "paper"
        for cues in select(job, attributes, job.scoring(settings.scoring), settings.top, balanced=not paper):
            own = about(tasks, cues.attribute.name, [attribute.name for attribute in attributes])
            study = Study(job.model, job.run, job.runner, job.note, settings, settings, paper, cues, own)
            for part in parts:
                with job.run.stage(part):
                    results.append(labelled(getattr(study, part)(), probed=cues.attribute.name))
        tables = stacked(results)
        for name, table in tables.items():
            job.run.write(name, table)
        job.run.record["verdict"] = claims(tables)
        job.run.keep(lambda _: write_paper_files(job.run), "tables")
    return job.run
