"""How far two rankings agree: Forward-IG with Backward-IG, and each with itself on other templates."""

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from scipy.stats import spearmanr
from torch import Tensor

from mechbias.attributes.attribute import KINDS
from mechbias.attributes.cues import Cues
from mechbias.attribution.ranking import Ranking

TOP = 0.1
HALVINGS = 20


def _agreement(a: Float[Tensor, "neuron"], b: Float[Tensor, "neuron"]) -> tuple[float, float]:
    count = max(1, round(TOP * len(a)))
    shared = set(a.topk(count).indices.tolist()) & set(b.topk(count).indices.tolist())
    return spearmanr(a, b).statistic, 100 * len(shared) / count


def agreement_table(cues: Cues, forward: Ranking, backward: Ranking, seed: int) -> pd.DataFrame:
    """Rank correlation, and the percentage of the top tenth that is shared (10 by chance).

    Stability is the mean over random halvings of the templates.
    """
    words = [len(cues.selected(kind)) for kind in KINDS for _ in getattr(cues.attribute.templates, kind)]
    templates = {"fba": np.repeat(np.arange(len(words)), words), "bba": np.arange(len(backward.by_case))}
    rows, generator = [("fba against bba", *_agreement(forward.scores, backward.scores))], np.random.default_rng(seed)
    for (name, of_case), ranking in zip(templates.items(), (forward, backward), strict=True):
        scores = ranking.by_case
        halves = [(generator.permutation(of_case.max() + 1) % 2 == 0)[of_case] for _ in range(HALVINGS)]
        masks = map(torch.from_numpy, halves)
        found = [_agreement(scores[half].mean(dim=0), scores[~half].mean(dim=0)) for half in masks]
        spearman, shared = np.mean(found, axis=0)
        rows.append((f"{name} across templates", spearman, shared))
    return pd.DataFrame(rows, columns=["comparison", "spearman", "top_tenth_shared"])
