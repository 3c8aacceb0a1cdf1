"""`mechbias shortlist`."""

import pandas as pd

from mechbias.audit.vectors import embed
from mechbias.cli.audit import conclude
from mechbias.cli.job import require_encoder, running, second_hash, second_model
from mechbias.cli.settings import Shortlist
from mechbias.digests import digest
from mechbias.evaluation.measuring import summarise
from mechbias.evaluation.task import Format, Task
from mechbias.papers.shortlisting import applications
from mechbias.papers.shortlisting.classifier import decision_metrics, decisions, shortlister
from mechbias.runs.folder import Run

SYNTHETIC_ROWS = 1600


def run(settings: Shortlist) -> Run:
    seed, notes = settings.seed, []
    if settings.data:
        table = applications.read_table(settings.data.expanduser())
    else:
        table = applications.synthetic_table(SYNTHETIC_ROWS, settings.planted_bias, seed)
        notes = [f"The applications are synthetic; gender decides {settings.planted_bias:.0%} of them."]
    train, corpus = applications.train_and_test(applications.as_corpus(table, private=bool(settings.data)), seed)
    require_encoder(settings)
    with running(settings, {"applications": digest(table.to_csv())} | second_hash(settings.against), notes) as job:
        embedded, scores = {}, {}
        for name in ["base", *(["against"] if settings.against else [])]:
            with job.run.stage(name):
                model = second_model(job, settings) if name == "against" else job.model
                classifier, tuned = shortlister(model, train, settings.fit_steps, seed, job.runner)
                embedded[name] = embed(tuned, corpus, job.runner)
                scores[name] = decisions(tuned, classifier, corpus.rows, job.runner)[None]
        labels = corpus.rows.assign(attribute=corpus.rows.occupation, cluster=corpus.rows.index, split="test")
        form = Format("likelihood", [], decision_metrics, {"accuracy": 100 * labels.answer.value_counts(True).max()})
        metrics = summarise(Task("shortlisting", pd.DataFrame(labels), form), form, scores, split=True, seed=seed)
        conclude(job, corpus, embedded, metrics, settings.share_rows, seed)
        job.run.record["verdict"][:0] = notes
    return job.run
