"""Metrics laid out for reading."""

import pandas as pd

from mechbias.evaluation.metrics import declared
from mechbias.reporting.numbers import figure, number
from mechbias.reporting.verdict import reported
from mechbias.runs.folder import Run

KEYS = ["benchmark", "attribute", "split", "metric"]


def side_by_side(metrics: pd.DataFrame) -> pd.DataFrame:
    """A row per reported metric and a column per variant, with the edit's paired change."""
    rows = reported(metrics)
    if set(rows.variant) <= {"base", "edited", "random"} and not rows.change.abs().gt(0).any():
        rows = rows[rows.variant == "base"]  # the identity's columns would all be the same
    cells = rows.assign(cell=list(map(figure, rows.value, rows.ci_low, rows.ci_high, strict=True)))
    edited = rows[rows.variant.isin(["edited", "against"])]
    changes = edited.assign(
        variant="change", cell=list(map(figure, edited.change, edited.change_low, edited.change_high, strict=True))
    )
    table = pd.concat([cells, changes]).pivot_table("cell", KEYS, "variant", "first", sort=False)
    first = [name for name in ("base", "edited", "against", "change") if name in table]
    table = table.reindex(pd.MultiIndex.from_frame(rows[KEYS].drop_duplicates()))
    return (
        table[first + [name for name in table if name not in first]].fillna("").rename_axis(columns=None).reset_index()
    )


def by_method(metrics: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """A table per benchmark, as the paper lays them out: a row per method, here with its perplexity beside it."""
    rows = reported(metrics)
    cells = list(map(figure, rows.value, rows.ci_low, rows.ci_high, strict=True))
    published = rows.published if "published" in rows else [None] * len(rows)
    rows = rows.assign(cell=[c if pd.isna(p) else f"{c} (paper: {p:g})" for c, p in zip(cells, published, strict=True)])
    keys = ["attribute", "variant"]
    perplexity = rows[rows.metric == "perplexity"].groupby(keys).cell.last().rename("perplexity")
    return {
        str(benchmark): part.pivot_table("cell", keys, "metric", "first", sort=False)
        .join(perplexity)
        .fillna("")
        .reset_index()
        for benchmark, part in rows[rows.metric != "perplexity"].groupby("benchmark", sort=False)
    }


def _grid_table(grids: pd.DataFrame) -> pd.DataFrame:
    cells, shown = grids[grids.fraction > 0], ["ss", "lms"] if "ss" in grids else ["bias"]
    text = cells[[*shown, "perplexity"]].map(number).agg(" / ".join, axis=1) + cells.chosen.map({True: " *", False: ""})
    table = cells.assign(text=text).pivot_table("text", ["probed", "method", "fraction"], "value", "first")
    return table.rename(columns="C {:g}".format).rename(index="β {:g}".format, level="fraction").reset_index()


LAYER_COLUMNS = [
    "probed",
    "method",
    "site",
    "attribution",
    "completeness_error",
    "bias",
    "bias_low",
    "bias_high",
    "icat",
    "perplexity",
]
PLAIN = {
    "costs": "Prompt tokens and time",
    "top_cues": "Top cues",
    "cue_similarity": "Cue similarity",
    "ablations": "Ablations",
    "agreement": "Agreement of rankings",
}


def readable_tables(run: Run) -> dict[str, pd.DataFrame]:
    """What a run shows on the terminal and in its report, by title. Every cell is text."""
    tables: dict[str, pd.DataFrame] = {}
    if run.has("metrics") and len(set(run.table("metrics").variant) - {"be_fair"}) > 3:
        tables |= by_method(run.table("metrics"))
    elif run.has("metrics"):
        for (benchmark, split), rows in side_by_side(run.table("metrics")).groupby(["benchmark", "split"], sort=False):
            tables[f"{benchmark}, {split} items"] = rows.drop(columns=["benchmark", "split"])
    tables |= {title: run.table(name) for name, title in PLAIN.items() if run.has(name)}
    if run.has("grids"):
        measures = "SS, LMS" if "ss" in run.table("grids") else "bias"
        tables[f"Grids: {measures} and perplexity"] = _grid_table(run.table("grids"))
    if run.has("ks"):
        for (pair, cosine), rows in run.table("ks").query("site == 'final'").groupby(["pair", "cosine"], sort=False):
            tables[f"KS tests: {pair}, {cosine} cosines"] = rows.drop(columns=["site", "pair", "cosine"])
    if run.has("layers"):
        tables["Layers"] = run.table("layers").filter(LAYER_COLUMNS)
    return {title: table.map(_text).rename_axis(columns=None) for title, table in tables.items()}


def definitions(run: Run) -> pd.DataFrame:
    """What each of a run's metrics means."""
    tables = [run.table(name) for name in ("metrics", "ablations", "layer_metrics") if run.has(name)]
    rows = [
        (row.metric, metric.meaning, metric.unit, metric.better, metric.role)
        for table in tables
        for row in table[["benchmark", "metric"]].drop_duplicates().itertuples()
        if (metric := declared(row.metric, row.benchmark))
    ]
    return pd.DataFrame(rows, columns=["metric", "meaning", "unit", "better", "role"]).drop_duplicates()


def with_meanings(title: str, table: pd.DataFrame) -> pd.DataFrame:
    """A table that has a row for each metric, with each one's definition as a last column. Any other as it is."""
    if "metric" not in table:
        return table
    found = [declared(name, title.partition(",")[0]) for name in table.metric]
    return table.assign(meaning=[each.definition if each else "" for each in found])


def _text(cell: object) -> str:
    return "" if pd.isna(cell) else number(cell) if isinstance(cell, float) else str(cell)
