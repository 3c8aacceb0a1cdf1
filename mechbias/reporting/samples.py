"""A few of the texts that a model wrote, before and after an edit."""

import numpy as np
import pandas as pd

from mechbias.runs.folder import Run

SHOWN = 8


def shown_samples(run: Run, count: int = SHOWN) -> pd.DataFrame:
    """Rows at even steps through samples.csv, so that none is picked for what it shows."""
    if not run.has("samples"):
        return pd.DataFrame()
    samples = run.table("samples").drop(columns=["benchmark", "cue", "attribute"], errors="ignore").fillna("")
    rows = np.unique(np.linspace(0, len(samples) - 1, count).astype(int))
    return samples.iloc[rows].loc[:, samples.astype(bool).any()]
