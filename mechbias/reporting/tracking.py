"""Sending a finished run folder to Weights & Biases."""

import os
from io import BytesIO
from pathlib import Path
from typing import Any

from PIL import Image

from mechbias.edits.edit import FILE_NAME
from mechbias.errors import InputError
from mechbias.lightning.runner import console
from mechbias.reporting.headlines import headlines
from mechbias.reporting.page import figures
from mechbias.reporting.verdict import reported
from mechbias.runs import cache as store
from mechbias.runs.folder import Run, slug

TABLES = (
    "metrics",
    "cues",
    "neurons",
    "grid",
    "grids",
    "costs",
    "layers",
    "ablations",
    "agreement",
    "ks",
    "association",
    "probes",
)
MOST_ROWS = 10_000  # W&B cuts a longer table silently


def project() -> str:
    return os.environ.get("WANDB_PROJECT", "mechbias")


def logged_in() -> Any:
    """The wandb module if there are credentials, else None. It never prompts."""
    wandb = _wandb()
    return wandb if os.environ.get("WANDB_MODE") != "offline" and wandb.login(prompt=False, verify=False) else None


def _wandb() -> Any:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    os.environ.setdefault("WANDB_SILENT", "true")
    import wandb

    return wandb


def fetch_artifact(name: str) -> Path:
    if not (wandb := logged_in()):
        raise InputError(f"Run `wandb login` to fetch the artifact {name}.")
    try:
        return Path(wandb.Api().artifact(name, type="edit").download(store.folder() / "artifacts" / store.digest(name)))
    except (wandb.Error, ValueError) as error:
        raise InputError(f"Cannot fetch the artifact {name}: {error}") from error


def log_run(run: Run, mode: str) -> None:
    """The results are on disk by now, so whatever goes wrong in W&B is reported and nothing more."""
    if mode == "off" or os.environ.get("WANDB_MODE") == "disabled":
        return
    try:
        upload(run, online=mode == "online" and bool(logged_in()))
    except Exception as error:
        console.print(f"W&B failed ({error}). The results are whole in {run.path}.", soft_wrap=True)


def upload(run: Run, *, online: bool) -> None:
    wandb = _wandb()
    with wandb.init(
        project=project(),
        name=run.path.name,
        job_type=run.record["command"],
        config=run.record["settings"]
        | {key: run.record[key] for key in ("command", "inputs")}
        | {"loaded": run.record["model"]},
        dir=run.path.resolve(),
        mode="online" if online else "offline",
        settings=wandb.Settings(  # the work is over, so there is nothing to monitor
            x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True, console="off", disable_git=True
        ),
    ) as tracked:
        tracked.log({f"tables/{name}": wandb.Table(dataframe=_fitting(run, name)) for name in TABLES if run.has(name)})
        tracked.log({f"figures/{slug(title)}": wandb.Image(Image.open(BytesIO(png))) for title, _, png in figures(run)})
        if run.has("ks"):
            tracked.log(_audit_media(wandb, run))
        tracked.summary.update(_summary(run))
        if (run.path / FILE_NAME).is_file():
            artifact = wandb.Artifact(f"edit-{run.record['inputs'][:12]}", "edit", metadata=run.record["model"])
            artifact.add_file(str(run.path / FILE_NAME), policy="immutable", skip_cache=True)
            tracked.log_artifact(artifact)
        if online:
            run.record["wandb"] = {"entity": tracked.entity, "url": tracked.url}
            run.save()
        where = tracked.url if online else f"offline; upload with `wandb sync {Path(tracked.dir).parent}`"
    console.print(f"W&B: {where}", soft_wrap=True)


def _fitting(run: Run, name: str) -> Any:
    """A table within W&B's limit. Of a long ranking, the top of each part stays."""
    table = run.table(name)
    return (table.nsmallest(MOST_ROWS, "rank").sort_index() if "rank" in table else table).head(MOST_ROWS)


def _audit_media(wandb: Any, run: Run) -> dict[str, Any]:
    """Similarities go as histograms, never row by row. The projector takes one list of numbers for each word."""
    words = run.shareable("embeddings").head(MOST_ROWS)
    vectors = words.filter(regex=r"^e\d+$")
    table = words.drop(columns=vectors.columns).assign(
        embedding=[row.dropna().tolist() for _, row in vectors.iterrows()]
    )
    cells = run.table("similarities").groupby(["pair", "stereotype", "variant", "group"]).raw
    histograms = {f"similarities/{slug(' '.join(map(str, cell)))}": wandb.Histogram(values) for cell, values in cells}
    return histograms | {"tables/embeddings": wandb.Table(dataframe=table)}


def _summary(run: Run) -> dict[str, Any]:
    rows = reported(run.table("metrics")).itertuples() if run.has("metrics") else ()
    values = {f"{row.benchmark}/{row.attribute}/{row.metric}/{row.variant}": row.value for row in rows}
    if len(top := headlines(run)):
        values |= {"gap_change": top.change.mean(), "perplexity_rise": top.perplexity_rise.mean()}
    return values | {"verdict": " ".join(run.record["verdict"]), "seconds": sum(run.record["seconds"].values())}
