"""A run in Weights & Biases: its loss curves while it runs, and its folder once it has finished."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from io import BytesIO
from pathlib import Path
from typing import Any, Self

import pandas as pd
from lightning.pytorch.loggers import WandbLogger
from PIL import Image

from mechbias.digests import digest
from mechbias.edits.edit import FILE_NAME
from mechbias.errors import InputError
from mechbias.lightning.progress import console
from mechbias.paths import without_paths
from mechbias.reporting.headlines import headlines
from mechbias.reporting.page import figures
from mechbias.reporting.verdict import reported
from mechbias.runs.cache import cache_folder
from mechbias.runs.folder import Run, slug

TABLES = (
    "metrics",
    "cues",
    "neurons",
    "grid",
    "grids",
    "costs",
    "layers",
    "layer_neurons",
    "mlp_neurons",
    "top_neurons",
    "heads",
    "ablations",
    "agreement",
    "ks",
    "association",
    "probes",
)
PRIVATE = ("moved", "words")
"""They hold a user's prompts, or words of the replies to them."""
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
        return Path(wandb.Api().artifact(name, type="edit").download(cache_folder() / "artifacts" / digest(name)))
    except (wandb.Error, ValueError) as error:
        raise InputError(f"Cannot fetch the artifact {name}: {error}") from error


class _ForgivingLogger(WandbLogger):
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """A lost point of a curve is not worth a fit. A W&B that stays broken is reported when the run ends."""
        with suppress(Exception):
            super().log_metrics(metrics, step)


class Tracker:
    """Holds a W&B run open for the length of a block. Whatever goes wrong in W&B is reported and nothing more."""

    def __init__(self, run: Run, mode: str) -> None:
        self.run, self.mode = run, "off" if os.environ.get("WANDB_MODE") == "disabled" else mode
        self.tracked: Any = None
        self.logger: WandbLogger | None = None

    def __enter__(self) -> Self:
        if self.mode != "off":
            with self._forgiving():
                self.tracked = _start(self.run, online=self.mode == "online" and bool(logged_in()))
                self.logger = _ForgivingLogger(experiment=self.tracked)
                if not self.tracked.offline:
                    console.print(f"W&B: {self.tracked.url}", soft_wrap=True)
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if self.tracked is not None:
            with self._forgiving():
                self.tracked.finish(exit_code=1) if failure else _finish(self.run, self.tracked)

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            console.print(f"W&B failed ({error}). The results go to {self.run.path} all the same.", soft_wrap=True)


def upload(run: Run) -> None:
    """Send a finished run that W&B does not have yet."""
    _finish(run, _start(run, online=True))


def _start(run: Run, *, online: bool) -> Any:
    wandb = _wandb()
    return wandb.init(
        project=project(),
        name=run.path.name,
        job_type=run.record["command"],
        config=without_paths(run.record["settings"])
        | {key: run.record[key] for key in ("command", "inputs")}
        | {"loaded": without_paths(run.record["model"])},
        dir=run.path.resolve(),
        mode="online" if online else "offline",
        reinit="create_new",
        settings=wandb.Settings(  # nothing about the machine
            x_disable_stats=True,
            x_disable_meta=True,
            x_disable_machine_info=True,
            console="off",
            disable_git=True,
            x_save_requirements=False,
            host="mechbias",
        ),
    )


def _finish(run: Run, tracked: Any) -> None:
    wandb = _wandb()
    with tracked:
        names = filter(run.has, TABLES + (PRIVATE if run.record["settings"].get("share_rows") else ()))
        tracked.log({f"tables/{name}": wandb.Table(dataframe=_fitting(run, name)) for name in names})
        tracked.log(
            {f"figures/{slug(each.title)}": wandb.Image(Image.open(BytesIO(each.png))) for each in figures(run)}
        )
        if run.has("ks"):
            tracked.log(_audit_media(wandb, run))
        tracked.summary.update(_summary(run))
        if (run.path / FILE_NAME).is_file():
            artifact = wandb.Artifact(
                f"edit-{run.record['inputs'][:12]}", "edit", metadata=without_paths(run.record["model"])
            )
            artifact.add_file(str(run.path / FILE_NAME), policy="immutable", skip_cache=True)
            tracked.log_artifact(artifact)
        if not tracked.offline:
            run.record["wandb"] = {"entity": tracked.entity, "url": tracked.url}
            run.save()
        where = f"offline; upload with `wandb sync {Path(tracked.dir).parent}`" if tracked.offline else tracked.url
    console.print(f"W&B: {where}", soft_wrap=True)


def _fitting(run: Run, name: str) -> Any:
    """A table within W&B's limit. Of a long ranking, the top of each part stays."""
    table = run.table(name)
    return (table.nsmallest(MOST_ROWS, "rank").sort_index() if "rank" in table else table).head(MOST_ROWS)


def _audit_media(wandb: Any, run: Run) -> dict[str, Any]:
    """Similarities go as histograms, never row by row. The projector takes one list of numbers for each word."""

    def projected(words: pd.DataFrame) -> Any:
        vectors = words.filter(regex=r"^e\d+$")
        lists = [row.dropna().tolist() for _, row in vectors.iterrows()]
        return wandb.Table(dataframe=words.drop(columns=vectors.columns).assign(embedding=lists).head(MOST_ROWS))

    tables = {"tables/embeddings": projected(run.shareable("embeddings"))}
    if run.has("layer_embeddings"):
        layers = run.shareable("layer_embeddings").groupby("layer")
        tables |= {f"embeddings/layer-{layer}": projected(words) for layer, words in layers}
    cells = run.table("similarities").groupby(["pair", "stereotype", "variant", "group"]).raw
    histograms = {f"similarities/{slug(' '.join(map(str, cell)))}": wandb.Histogram(values) for cell, values in cells}
    return histograms | tables


def _summary(run: Run) -> dict[str, Any]:
    rows = reported(run.table("metrics")).itertuples() if run.has("metrics") else ()
    values = {f"{row.benchmark}/{row.attribute}/{row.metric}/{row.variant}": row.value for row in rows}
    if len(top := headlines(run)):
        values |= {"gap_change": top.change.mean(), "perplexity_rise": top.perplexity_rise.mean()}
    return values | {
        "verdict": " ".join(without_paths(run.record["verdict"])),
        "seconds": sum(run.record["seconds"].values()),
    }
