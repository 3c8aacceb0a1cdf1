"""An audit of one model, or of two side by side."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from mechbias.attributes.attribute import load_attribute
from mechbias.audit.corpus import Corpus, bundled_corpus, read_corpus
from mechbias.audit.linear_probes import embedding_table, probe_table
from mechbias.audit.statistics import association_table, ks_table
from mechbias.audit.vectors import Embedded, embed
from mechbias.edits.edit import Edit
from mechbias.errors import InputError
from mechbias.model.properties import Model, is_masked


@dataclass(frozen=True, eq=False)
class Audit:
    ks: pd.DataFrame
    similarities: pd.DataFrame
    """Each sentence's cosines in the last hidden state."""
    embeddings: pd.DataFrame
    association: pd.DataFrame | None
    probes: pd.DataFrame | None

    @classmethod
    def of(cls, corpus: Corpus, variants: Mapping[str, Embedded], seed: int) -> Audit:
        words = corpus.rows[["term", "group", "occupation", "stereotype"]]
        similarities = [
            words.assign(variant=variant, pair=pair, raw=e.cosines[:, -1, index, 0], centred=e.cosines[:, -1, index, 1])
            for variant, e in variants.items()
            for index, pair in enumerate(corpus.pairs)
        ]
        return cls(
            ks_table(corpus, variants, seed),
            pd.concat(similarities, ignore_index=True),
            embedding_table(corpus, variants),
            association_table(corpus, variants, seed),
            probe_table(corpus, variants, seed),
        )

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        return {name: table for name, table in vars(self).items() if table is not None}

    def _repr_html_(self) -> str:
        return self.ks[self.ks.site == "final"].to_html(index=False)


def choose_corpus(
    attribute: str, data: str | Path | None, *, masked: bool, gendered_apart: bool, limit: int | None, seed: int
) -> Corpus:
    if attribute.lower() == "all":
        raise InputError("An audit takes one attribute at a time.")
    loaded = load_attribute(attribute)
    corpus = read_corpus(Path(data).expanduser(), loaded.name) if data else bundled_corpus(loaded, masked=masked)
    return (corpus.with_gendered_apart() if gendered_apart else corpus).sample(limit, seed)


def audit_model(
    model: Model,
    against: Model | None = None,
    *,
    edit: Edit | None = None,
    attribute: str = "gender",
    data: str | Path | None = None,
    gendered_apart: bool = False,
    limit: int | None = None,
    seed: int = 0,
) -> Audit:
    """Audit a model alone, against a second model, or against itself under an edit. `limit` counts occupations."""
    if against is not None and edit is not None:
        raise InputError("Audit against a second model or against an edit, not both.")
    corpus = choose_corpus(
        attribute, data, masked=is_masked(model), gendered_apart=gendered_apart, limit=limit, seed=seed
    )
    variants = {"base": embed(model, corpus)}
    if against is not None:
        variants["against"] = embed(against, corpus)
    if edit is not None:
        with edit.applied(model):
            variants["edited"] = embed(model, corpus)
    return Audit.of(corpus, variants, seed)
