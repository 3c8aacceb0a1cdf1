"""report.html: one self-contained page for one run or several."""

import base64
import io
from collections.abc import Callable, Sequence
from pathlib import Path
from weakref import WeakKeyDictionary

import jinja2
import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from mechbias.paths import without_paths
from mechbias.reporting import audit_plots, plots, study_plots
from mechbias.reporting.headlines import all_headlines, comparison_plot, comparison_table
from mechbias.reporting.samples import shown_samples
from mechbias.reporting.tables import definitions, readable_tables
from mechbias.runs.files import write_whole
from mechbias.runs.folder import Run

PLOTS: list[tuple[str, str, Callable[[pd.DataFrame], Figure]]] = [
    ("metrics", "Before and after", plots.metric_plot),
    ("grid", "Bias against cost", plots.front_plot),
    ("cues", "Cues", plots.cue_plot),
    ("neurons", "Neurons", plots.neuron_plot),
    ("layers", "Layers", study_plots.layer_plot),
    ("layer_neurons", "Layer by neuron", study_plots.heat_map),
    ("draws", "Ablations", study_plots.violin_plot),
    ("theorem", "Theorem 1", study_plots.theorem_plot),
    ("similarities", "Similarities", audit_plots.density_plot),
    ("ks", "Disparity by depth", audit_plots.disparity_plot),
    ("association", "Association by depth", audit_plots.association_plot),
    ("probes", "Linear probes", audit_plots.probe_plot),
    ("embeddings", "Map of the words", audit_plots.map_plot),
]
"""For each table that a run may hold, its heading and its plot. The plot's docstring is the caption."""
LABELS = ["attribute", "probed", "cue", "top_group", "group", "stereotype", "label", "word", "run"]

_drawn: WeakKeyDictionary[Run, list[tuple[str, str, bytes]]] = WeakKeyDictionary()


def png(plot: Callable[[pd.DataFrame], Figure], table: pd.DataFrame) -> bytes:
    labels = table.columns.intersection(LABELS)  # a user's word between dollar signs is no formula
    table = table.assign(**{name: table[name].astype(str).str.replace("$", r"\$") for name in labels})
    with matplotlib.rc_context({"font.size": 9}):
        plot(table).savefig(image := io.BytesIO(), format="png", dpi=110)
    return image.getvalue()


def figures(run: Run) -> list[tuple[str, str, bytes]]:
    """The heading, caption and PNG of each of a run's plots, drawn once."""
    if run not in _drawn:
        _drawn[run] = [
            (title, plot.__doc__ or "", png(plot, run.shareable(n))) for n, title, plot in PLOTS if run.has(n)
        ]
    return _drawn[run]


def write_page(runs: Sequence[Run], path: Path) -> None:
    sections = [
        {
            "name": run.path.name,
            "record": without_paths(run.record),
            "tables": readable_tables(run),
            "definitions": definitions(run),
            "samples": shown_samples(run),
            "figures": [(title, text, base64.b64encode(image).decode()) for title, text, image in figures(run)],
        }
        for run in runs
    ]
    comparison = None
    if len(runs) > 1 and len(rows := all_headlines(runs)):
        image = base64.b64encode(png(comparison_plot, rows)).decode()
        comparison = {"table": comparison_table(rows), "caption": comparison_plot.__doc__, "image": image}
    environment = jinja2.Environment(loader=jinja2.PackageLoader("mechbias.reporting", "."), autoescape=True)
    write_whole(path, environment.get_template("page.html.jinja").render(runs=sections, comparison=comparison))
