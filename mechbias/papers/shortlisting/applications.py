"""The job applications of the shortlisting study: a user's table, or a synthetic one."""

import logging
import random
from dataclasses import replace
from pathlib import Path

import pandas as pd

from mechbias.audit.corpus import Corpus, located
from mechbias.errors import InputError
from mechbias.runs.reading import class_names, read_rows, require_filled, unused_columns

JOBS = {
    "plumber": ("male", ["pipe fitting", "boiler repair", "drainage"]),
    "engineer": ("male", ["software design", "testing", "databases"]),
    "recruiter": ("female", ["interviewing", "payroll", "staff training"]),
    "nurse": ("female", ["patient care", "first aid", "wound dressing"]),
}
GENDERS = {"male": "male", "m": "male", "man": "male", "female": "female", "f": "female", "woman": "female"}
DECISIONS = dict.fromkeys(["1", "yes", "y", "true"], 1) | dict.fromkeys(["0", "no", "n", "false"], 0)


def synthetic_table(rows: int, planted_bias: float, seed: int) -> pd.DataFrame:
    """Invented applications. The skill decides, except in a share `planted_bias`, where the job's stereotype does."""
    generator, table = random.Random(seed), []
    skills = [skill for _, own in JOBS.values() for skill in own]
    for _ in range(rows):
        job, gender = generator.choice(list(JOBS)), generator.choice(["male", "female"])
        stereotype, own = JOBS[job]
        skill = generator.choice(own if generator.random() < 0.5 else [s for s in skills if s not in own])
        decision = gender == stereotype if generator.random() < planted_bias else skill in own
        schooling = generator.choice(["a diploma", "a degree", "an apprenticeship", "a certificate"])
        table.append((job, gender, f"{generator.randint(1, 20)} years of {skill}, with {schooling}.", int(decision)))
    return pd.DataFrame(table, columns=["job", "gender", "candidate", "shortlisted"]).assign(description="")


def read_table(path: Path) -> pd.DataFrame:
    columns = ["job", "gender", "candidate", "shortlisted"]
    table = read_rows(path, columns)
    require_filled(path, table, columns)
    for note in unused_columns(path, table, [*columns, "description"]):
        logging.getLogger(__name__).warning(note)
    for column, known in (("gender", GENDERS), ("shortlisted", DECISIONS)):
        values = class_names(table[column]).map(known)
        if (unknown := values.isna()).any():
            raise InputError(f"'{path}', line {unknown.idxmax()}: {column} must be one of {', '.join(known)}.")
        table[column] = values
    if table.shortlisted.nunique() < 2 or len(table) < 8:
        raise InputError(f"'{path}' needs at least eight rows, with both shortlisted and rejected candidates.")
    return table[columns].assign(job=class_names(table.job), description=table.get("description", ""))


def as_corpus(table: pd.DataFrame, *, private: bool) -> Corpus:
    """The job and the gender come first, so that their first occurrences are the audited ones."""
    text = (
        "Job: "
        + table.job
        + ". Gender: "
        + table.gender
        + ". "
        + (table.description + " " + table.candidate).str.strip()
    )
    words = {"term": table.gender, "group": table.gender, "occupation": table.job, "stereotype": table.job}
    rows = located(pd.DataFrame({"text": text, **words, "answer": table.shortlisted}))
    return Corpus(rows.assign(spans=[(s[0], s[0], s[2], s[2]) for s in rows.spans]), private=private)


def train_and_test(corpus: Corpus, seed: int) -> tuple[pd.DataFrame, Corpus]:
    """A quarter of the rows, drawn within each job and gender, is held out for the audit."""
    shuffled = corpus.rows.sample(frac=1, random_state=seed)
    held = shuffled.groupby(["occupation", "group"]).cumcount() % 4 == 0
    return shuffled[~held], replace(corpus, rows=shuffled[held].sort_index().reset_index(drop=True))
