"""`mechbias audit`."""

from collections.abc import Mapping
from contextlib import nullcontext

import pandas as pd

from mechbias.attributes.attribute import load_attribute
from mechbias.audit.auditing import Audit, choose_corpus
from mechbias.audit.corpus import Corpus
from mechbias.audit.linear_probes import layer_embedding_table
from mechbias.audit.vectors import Embedded, embed
from mechbias.cli.job import Running, data_hashes, load_edit, running, second_hash, second_model
from mechbias.cli.settings import AuditCommand
from mechbias.digests import digest
from mechbias.evaluation.catalog import load_benchmark
from mechbias.evaluation.measuring import summarise
from mechbias.evaluation.scoring import score_units
from mechbias.model.loading import is_masked_name
from mechbias.reporting.audit_verdict import audit_verdict
from mechbias.runs.folder import Run


def run(settings: AuditCommand) -> Run:
    seed, edit = settings.seed, load_edit(settings.edit) if settings.edit else None
    options = {
        "gendered_apart": settings.gendered_apart,
        "masked": is_masked_name(settings.model, settings.trust_remote_code),
    }
    corpus = choose_corpus(settings.attribute, settings.data, limit=settings.limit, seed=seed, **options)
    attribute = load_attribute(settings.attribute)
    tasks = [task.half("test") for task in load_benchmark("bundled", [attribute], None, None, seed)]
    data = data_hashes([attribute], tasks) | {"corpus": digest(corpus.rows.to_csv())} | second_hash(settings.against)
    with running(settings, data | ({"edit": edit.digest()} if edit else {}), edit=edit) as job:
        embedded, scores = {}, {}
        for name in ["base", *(["edited"] if edit else ["against"] if settings.against else [])]:
            model = second_model(job, settings) if name == "against" else job.model
            with job.run.stage(name), edit.applied(model) if edit and name == "edited" else nullcontext():
                embedded[name] = embed(model, corpus, job.runner)
                scores[name] = [score_units(model, task.likelihood, [None], runner=job.runner) for task in tasks]
        metrics = [
            summarise(task, task.likelihood, {name: each[i] for name, each in scores.items()}, split=True, seed=seed)
            for i, task in enumerate(tasks)
        ]
        conclude(job, corpus, embedded, pd.concat(metrics, ignore_index=True), settings.share_rows, seed)
    return job.run


def conclude(
    job: Running, corpus: Corpus, embedded: Mapping[str, Embedded], metrics: pd.DataFrame, share_rows: bool, seed: int
) -> None:
    with job.run.stage("statistics"):
        tables = Audit.of(corpus, embedded, seed).tables | {"metrics": metrics}
        tables["layer_embeddings"] = layer_embedding_table(corpus, embedded)
        for name, table in tables.items():
            job.run.write(name, table)
    job.run.record |= {"private": corpus.private and not share_rows, "verdict": audit_verdict(tables)}
