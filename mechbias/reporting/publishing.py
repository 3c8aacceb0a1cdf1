"""A W&B Report that compares runs, laid out by report.toml."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

lazy import wandb_workspaces.reports.v2 as reports

from mechbias.errors import InputError
from mechbias.reporting.tracking import logged_in, project, upload
from mechbias.runs.folder import Run
from mechbias.runs.toml import read_toml


def build_report(runs: Sequence[Run], entity: str) -> Any:
    layout = read_toml(Path(__file__).parent / "report.toml")
    chosen = f"Config('inputs') in {[run.record['inputs'] for run in runs]}"
    blocks = [reports.H1("Verdict")]
    for run in runs:
        blocks += [reports.H2(run.path.name), *map(reports.P, run.record["verdict"])]
    for section in layout["section"]:
        if any(run.has(section["needs"]) for run in runs):
            scatter = {axis: reports.SummaryMetric(key) for axis, key in section.get("scatter", {}).items()}
            panels = [
                *([reports.ScatterPlot(**scatter)] if scatter else []),
                *(reports.MediaBrowser(media_keys=[key]) for key in section["figures"]),
                *(reports.WeavePanelSummaryTable(table_name=key) for key in section["tables"]),
            ]
            blocks += [reports.H1(section["title"]), reports.PanelGrid([reports.Runset(filters=chosen)], panels=panels)]
    return reports.Report(project=project(), entity=entity, title=layout["title"], blocks=blocks)


def publish(runs: Sequence[Run]) -> str:
    """Upload the runs that W&B does not have yet, save the Report and return its address."""
    if not (wandb := logged_in()):
        raise InputError("Run `wandb login` to publish a Report.")
    try:
        for run in runs:
            if "wandb" not in run.record:
                upload(run)
        return build_report(runs, runs[0].record["wandb"]["entity"]).save().url
    except wandb.Error as error:
        raise InputError(f"W&B did not take the Report: {error}") from error
