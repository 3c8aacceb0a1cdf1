"""What can still be read out of the words' vectors: linear probes, and a map."""

from collections.abc import Mapping
from itertools import product

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy.stats import binomtest
from sklearn.decomposition import PCA
from sklearn.model_selection import StratifiedKFold
from sklearn.preprocessing import normalize

from mechbias.audit.corpus import Corpus
from mechbias.audit.vectors import Embedded

FOLDS = 5
DEPTHS = 5
KINDS = {"term": ("group", 0), "occupation": ("stereotype", 2)}
"""For each kind of word, its label and the span of its first occurrence."""


def word_means(corpus: Corpus, embedded: Embedded, kind: str) -> tuple[pd.Series, Float[np.ndarray, "site word width"]]:
    """Each word's label, and its mean vector over the reference rows."""
    (label, span), rows = KINDS[kind], corpus.reference()
    members = pd.get_dummies(rows[kind], dtype="float32")
    return rows.groupby(kind)[label].first(), (members / members.sum()).to_numpy().T @ embedded.reference[:, :, span]


def held_out_guesses(
    vectors: Float[np.ndarray, "site word width"], truth: Int[np.ndarray, "word"], seed: int
) -> Int[np.ndarray, "site word"]:
    """Each word's class by a ridge classifier that the other folds trained.

    Words are fewer than dimensions, so all sites are solved at once in the dual. Fitting each site and fold with
    scikit-learn would take a third of a small audit's time.
    """
    targets, guesses = np.eye(truth.max() + 1)[truth], np.empty(vectors.shape[:2], dtype=int)
    for seen, unseen in StratifiedKFold(FOLDS, shuffle=True, random_state=seed).split(truth, truth):
        centred, prior = vectors - vectors[:, seen].mean(axis=1, keepdims=True), targets[seen].mean(axis=0)
        # Ridge regression in the dual: the prediction is K(unseen, seen) (K(seen, seen) + I)⁻¹ y, with K = X X'.
        gram = centred @ centred[:, seen].mT
        dual = np.linalg.solve(gram[:, seen] + np.eye(len(seen)), targets[seen] - prior)
        guesses[:, unseen] = (gram[:, unseen] @ dual + prior).argmax(axis=-1)
    return guesses


def probe_table(corpus: Corpus, variants: Mapping[str, Embedded], seed: int) -> pd.DataFrame | None:
    """Accuracy on words that the probe never saw, with Wilson intervals. None where there are too few words."""
    rows = []
    for (variant, embedded), (kind, (label, _)) in product(variants.items(), KINDS.items()):
        labels, vectors = word_means(corpus, embedded, kind)
        usable = (labels.map(labels.value_counts()) >= FOLDS).to_numpy() & (labels != "gendered").to_numpy()
        truth, classes = pd.factorize(labels[usable])
        if len(classes) < 2:
            continue
        vectors = np.stack([normalize(x - x.mean(axis=0)) for x in vectors[:, usable]])
        hits, chance = (held_out_guesses(vectors, truth, seed) == truth).sum(axis=1), np.bincount(truth).max()
        for site, right in zip(embedded.sites, hits.tolist(), strict=True):
            interval = binomtest(right, len(truth)).proportion_ci(method="wilson")
            shares = right / len(truth), *interval, chance / len(truth)
            rows.append((site, variant, f"{kind}'s {label}", *(100 * share for share in shares)))
    columns = ["site", "variant", "target", "accuracy", "ci_low", "ci_high", "chance"]
    return pd.DataFrame(rows, columns=columns) if rows else None


def embedding_table(corpus: Corpus, variants: Mapping[str, Embedded]) -> pd.DataFrame:
    """Each word's final vector, and its place on a map.

    Terms and occupations are centred apart. x runs along the terms' groups; y is the widest direction that remains.
    """
    tables = []
    for variant, embedded in variants.items():
        words = {kind: word_means(corpus, embedded, kind) for kind in KINDS}
        table = pd.concat(
            pd.DataFrame({"variant": variant, "kind": kind, "word": labels.index, "label": labels.to_numpy()})
            for kind, (labels, _) in words.items()
        ).reset_index(drop=True)
        centred = np.vstack([normalize(vectors[-1] - vectors[-1].mean(axis=0)) for _, vectors in words.values()])
        groups = pd.DataFrame(centred)[table.kind == "term"].groupby(table.label).mean().to_numpy()
        # The line through the groups' means, pointing from the first to the last; then the widest direction beside it.
        axis = PCA(1).fit(groups).components_[0]
        x = centred @ axis * np.sign((groups[-1] - groups[0]) @ axis)
        y = PCA(1, svd_solver="full").fit_transform(centred - np.outer(centred @ axis, axis))[:, 0]
        final = pd.DataFrame(np.vstack([vectors[-1] for _, vectors in words.values()])).add_prefix("e")
        tables.append(table.assign(x=x, y=y).join(final))
    return pd.concat(tables, ignore_index=True)


def layer_embedding_table(corpus: Corpus, variants: Mapping[str, Embedded]) -> pd.DataFrame:
    """Each word's vector after a few blocks, at even steps from the first to the last."""
    tables = []
    for (variant, embedded), kind in product(variants.items(), KINDS):
        labels, vectors = word_means(corpus, embedded, kind)
        for layer in np.unique(np.linspace(0, len(vectors) - 2, DEPTHS).round().astype(int)):
            words = {"layer": layer, "variant": variant, "kind": kind, "word": labels.index, "label": labels.to_numpy()}
            tables.append(pd.DataFrame(words).join(pd.DataFrame(vectors[layer]).add_prefix("e")))
    return pd.concat(tables, ignore_index=True)
