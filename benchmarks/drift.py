"""How far bfloat16 moves the rankings from float32's: python -m benchmarks.drift --model NAME"""

import argparse

import numpy as np
import pandas as pd
from scipy.stats import spearmanr

import mechbias
from benchmarks.common import show
from mechbias.attribution.methods import AS_IN_THE_PAPER, METHODS
from mechbias.model.sites import PROJECTION

TOP_SHARE = 0.1
CASES = 32


def rankings(name, dtype, cues=None):
    """Each ranking's scores, highest first in rank, and the cues that the neurons were ranked on."""
    model = mechbias.load(name, dtype=dtype)
    own = mechbias.select_cues(model, "gender", scoring="likelihood", balanced=False)
    found = {"cues": -own.table.sort_values(["kind", "cue"]).entropy.to_numpy()}
    for site in (PROJECTION, f"blocks.{model.cfg.n_layers // 2}.mlp.hook_post"):
        for method, rank in METHODS.items():
            found[f"{method}, {site}"] = rank(
                model, cues or own, site=site, cases=CASES, **AS_IN_THE_PAPER
            ).scores.numpy()
    return found, cues or own


def agreement(exact, rough):
    count = round(TOP_SHARE * len(exact))
    kept = pd.Index(np.argsort(-exact)[:count]).isin(np.argsort(-rough)[:count]).mean()
    error = np.linalg.norm(rough - exact) / np.linalg.norm(exact - exact.mean())
    return {"Spearman": spearmanr(exact, rough).statistic, "top tenth kept, %": 100 * kept, "error, %": 100 * error}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="smollm2-135m")
    name = parser.parse_args().model
    exact, cues = rankings(name, "float32")
    rough, _ = rankings(name, "bfloat16", cues)
    show(name, [{"ranking": key} | agreement(exact[key], rough[key]) for key in exact])
