"""report.html: one self-contained page for one run or several."""

import base64
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from weakref import WeakKeyDictionary

import jinja2
import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from mechbias.paths import without_paths
from mechbias.reporting import audit_plots, plots, study_plots
from mechbias.reporting.headlines import all_headlines, comparison_plot, comparison_table
from mechbias.reporting.overview import overview
from mechbias.reporting.samples import shown_samples
from mechbias.reporting.tables import definitions, readable_tables, with_meanings
from mechbias.runs.files import write_whole
from mechbias.runs.folder import Run, slug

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

_drawn: WeakKeyDictionary[Run, list["Drawing"]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Drawing:
    title: str
    caption: str
    png: bytes
    svg: bytes

    @classmethod
    def of(cls, title: str, caption: str, plot: Callable[[], Figure]) -> Drawing:
        with matplotlib.rc_context({"font.size": 9, "svg.hashsalt": "mechbias"}):
            figure = plot()
            figure.savefig(png := io.BytesIO(), format="png", dpi=110)
            figure.set_layout_engine("none")  # the layout is settled, and takes half the time
            figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
        return cls(title, caption, png.getvalue(), svg.getvalue())

    @property
    def address(self) -> str:
        return f"data:image/png;base64,{base64.b64encode(self.png).decode()}"


def _of_table(title: str, plot: Callable[[pd.DataFrame], Figure], table: pd.DataFrame) -> Drawing:
    labels = table.columns.intersection(LABELS)  # a user's word between dollar signs is no formula
    table = table.assign(**{name: table[name].astype(str).str.replace("$", r"\$") for name in labels})
    return Drawing.of(title, plot.__doc__ or "", partial(plot, table))


def figures(run: Run) -> list[Drawing]:
    """Each of a run's plots, drawn once. Those of the first screen have their question as the title."""
    if run not in _drawn:
        first = [Drawing.of(each.question, " ".join(each.sentences), each.plot) for each in overview(run) if each.plot]
        _drawn[run] = first + [_of_table(title, plot, run.shareable(n)) for n, title, plot in PLOTS if run.has(n)]
    return _drawn[run]


def write_report(run: Run) -> None:
    """The page, and its figures as vector graphics."""
    write_page([run], run.files / "report.html")
    for drawing in figures(run):
        write_whole(run.files / "figures" / f"{slug(drawing.title)}.svg", drawing.svg)


def write_page(runs: Sequence[Run], path: Path) -> None:
    sections = [
        {
            "name": run.path.name,
            "record": without_paths(run.record),
            "answers": overview(run),
            "tables": {title: with_meanings(title, table) for title, table in readable_tables(run).items()},
            "definitions": definitions(run),
            "samples": shown_samples(run),
            "first_samples": shown_samples(run, 2).drop(columns="request", errors="ignore"),
            "figures": {drawing.title: drawing for drawing in figures(run)},
        }
        for run in runs
    ]
    comparison = None
    if len(runs) > 1 and len(rows := all_headlines(runs)):
        comparison = {"table": comparison_table(rows), "drawing": _of_table("", comparison_plot, rows)}
    environment = jinja2.Environment(loader=jinja2.PackageLoader("mechbias.reporting", "."), autoescape=True)
    write_whole(path, environment.get_template("page.html.jinja").render(runs=sections, comparison=comparison))
