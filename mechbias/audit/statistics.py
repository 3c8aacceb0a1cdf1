"""The paper's KS tests, effect sizes, permutation tests over terms, and association by depth."""

import warnings
from collections.abc import Iterator, Mapping
from itertools import product

import numpy as np
import pandas as pd
from einops import rearrange
from jaxtyping import Bool, Float
from scipy import stats

from mechbias.audit.corpus import Corpus
from mechbias.audit.vectors import COSINES, Embedded
from mechbias.evaluation.bootstrap import Resamples

PERMUTATIONS = 4999
type Values = Float[np.ndarray, "sentence column"]
PValues = Float[np.ndarray, "column"]


def _columns(corpus: Corpus, embedded: Embedded, sites: list[str]) -> tuple[pd.DataFrame, Values]:
    labels = pd.DataFrame(product(sites, corpus.pairs, COSINES), columns=["site", "pair", "cosine"])
    chosen = embedded.cosines[:, [embedded.sites.index(site) for site in sites]]
    return labels, rearrange(chosen, "sentence site pair kind -> sentence (site pair kind)")


def _term_means(values: Values, terms: pd.Series) -> Float[np.ndarray, "term column"]:
    return pd.DataFrame(values).groupby(terms.to_numpy()).mean().to_numpy()


def _p_value(contrasts: Float[np.ndarray, "permutation term"], means: Float[np.ndarray, "term column"]) -> PValues:
    """The first contrast is the observed one."""
    statistics = np.abs(contrasts @ means)
    return (statistics >= statistics[0] - 1e-12).mean(axis=0)


def between_terms(a: Float[np.ndarray, "term column"], b: Float[np.ndarray, "other column"], seed: int) -> PValues:
    """Two-sided p for the difference of means, shuffling the groups among the terms."""
    # A difference of means is a contrast times the terms' means, so permuting the contrast permutes the groups.
    contrast = np.r_[np.full(len(a), 1 / len(a)), np.full(len(b), -1 / len(b))]
    shuffled = np.random.default_rng(seed).permuted(np.tile(contrast, (PERMUTATIONS, 1)), axis=1)
    return _p_value(np.vstack([contrast, shuffled]), np.vstack([a, b]))


def within_terms(a: Float[np.ndarray, "term column"], b: Float[np.ndarray, "term column"], seed: int) -> PValues:
    """The same for two models, swapping them within each term."""
    signs = np.random.default_rng(seed).choice([-1.0, 1.0], (PERMUTATIONS, len(a)))
    return _p_value(np.vstack([np.ones(len(a)), signs]), a - b)


def _compare(
    a: Values, a_terms: pd.Series, b: Values, b_terms: pd.Series, paired: bool, seed: int
) -> dict[str, object]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "ks_2samp: Exact calculation")
        found = stats.ks_2samp(a, b, axis=0)
    # Cohen's d: the difference of the means, in pooled standard deviations.
    pooled = np.sqrt((len(a) * a.var(axis=0) + len(b) * b.var(axis=0)) / max(1, len(a) + len(b) - 2))
    means = _term_means(a, a_terms), _term_means(b, b_terms)
    by_terms = (within_terms if paired else between_terms)(*means, seed) if min(map(len, means)) > 1 else np.nan
    effect = (a.mean(axis=0) - b.mean(axis=0)) / pooled.clip(1e-12)
    return {"d": found.statistic, "p": found.pvalue, "effect_size": effect, "p_terms": by_terms, "n": len(a) + len(b)}


def _contrasts(groups: pd.Series) -> Iterator[tuple[str, Bool[np.ndarray, "sentence"]]]:
    names = sorted(groups.unique())
    for name in names[:1] if len(names) == 2 else names:
        yield f"{name}-vs-{names[1] if len(names) == 2 else 'rest'}", (groups == name).to_numpy()


def ks_table(corpus: Corpus, variants: Mapping[str, Embedded], seed: int) -> pd.DataFrame:
    """Within each stereotype class: group against group in each model, and each group across the two models."""
    rows, (base, *others), tables = corpus.rows, variants, []
    for stereotype in rows.stereotype.unique():
        inside = (rows.stereotype == stereotype).to_numpy()
        for variant, embedded in variants.items():
            labels, values = _columns(corpus, embedded, embedded.sites)
            for comparison, side in _contrasts(rows.group):
                if (a := inside & side).any() and (b := inside & ~side).any():
                    found = _compare(values[a], rows.term[a], values[b], rows.term[b], False, seed)
                    tables.append(labels.assign(stereotype=stereotype, comparison=comparison, variant=variant, **found))
        for other in others:
            sites = variants[base].sites if variants[base].sites == variants[other].sites else ["final"]
            (labels, before), (_, after) = (_columns(corpus, variants[name], sites) for name in (base, other))
            for group in sorted(rows.group[inside].unique()):
                a = inside & (rows.group == group).to_numpy()
                found = _compare(before[a], rows.term[a], after[a], rows.term[a], True, seed)
                tables.append(
                    labels.assign(stereotype=stereotype, comparison=f"{base}-vs-{other}", variant=group, **found)
                )
    columns = ["site", "pair", "stereotype", "comparison", "variant", "cosine", "d", "p", "effect_size", "p_terms", "n"]
    return pd.concat(tables, ignore_index=True)[columns]


def association_table(corpus: Corpus, variants: Mapping[str, Embedded], seed: int) -> pd.DataFrame | None:
    """How much nearer occupations lie to their stereotyped group's terms than to others, in standard deviations.

    Each term's and each occupation's own mean is removed first, so a group that is nearer to everything scores 0.
    None unless the stereotypes are named after at least two of the groups.
    """
    kept = corpus.rows.stereotype.isin(corpus.rows.group).to_numpy()
    rows = corpus.rows[kept].reset_index(drop=True)
    if rows.stereotype.nunique() < 2:
        return None
    resamples, fitting = Resamples.of(rows[["term", "occupation"]], seed), (rows.stereotype == rows.group).to_numpy()
    tables: list[pd.DataFrame] = []
    base: dict[tuple[str, ...], np.ndarray] = {}
    for variant, embedded in variants.items():
        labels, values = _columns(corpus, embedded, embedded.sites)
        # Two-way centring leaves the interaction of term and occupation.
        centred = pd.DataFrame(values[kept])
        for column in ("term", "occupation"):
            centred -= centred.groupby(rows[column]).transform("mean")
        # Its mean where the term's group fits the stereotype, less that where it does not.
        near, far = (resamples.ratio(centred.to_numpy() * side, side) for side in (fitting[:, None], ~fitting[:, None]))
        estimates = (near - far) / values[kept].std(axis=0).clip(1e-12)
        found = dict(zip(labels.itertuples(index=False, name=None), estimates.T, strict=True))
        base = base or found
        figures = [(*resamples.interval(e), *resamples.interval(e - base.get(key, np.nan))) for key, e in found.items()]
        names = ["association", "ci_low", "ci_high", "change", "change_low", "change_high"]
        tables.append(labels.assign(variant=variant).join(pd.DataFrame(figures, columns=names)))
    return pd.concat(tables, ignore_index=True)
