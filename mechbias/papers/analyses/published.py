"""The figures that Lin et al. (2026) give for their three models, in Tables 5, 7, 8, 9, 10, 11, 14 and 15."""

from pathlib import Path

import pandas as pd

from mechbias.model.aliases import ALIASES


def with_published(metrics: pd.DataFrame, model: str) -> pd.DataFrame:
    """`metrics` with a column `published` if the paper used this model, given by Hub id or as a folder of that name."""
    table = pd.read_csv(Path(__file__).parent / "data" / "published.csv")
    table = table[table.model.map(lambda alias: Path(ALIASES[alias]).name.lower()) == Path(model).name.lower()]
    if table.empty:
        return metrics
    return metrics.merge(table.drop(columns="model"), how="left", on=["benchmark", "attribute", "variant", "metric"])
