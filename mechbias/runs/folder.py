"""The run folder: run.json, and a file for each stage's whole result."""

import json
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path
from typing import Any, ClassVar, Protocol

import pandas as pd
from filelock import FileLock, Timeout

from mechbias.digests import digest
from mechbias.errors import InputError
from mechbias.runs.files import read_table, write_table, write_whole

FORMAT_VERSION = 1
PACKAGES = ("mechbias", "torch", "transformers", "transformer-lens", "lightning", "datasets", "numpy", "scipy")
RERUN = ".rerun"
INCIDENTAL = {"out", "config", "wandb", "max_memory", "devices", "num_nodes", "spread", "share_rows", "device"}
"""Settings that do not change a result."""


class RunSettings(Protocol):
    """What a run folder needs of a command's settings."""

    command: ClassVar[str]
    model: str
    attribute: str
    out: Path | None

    def model_dump(self, *, mode: str, exclude: set[str] = ...) -> dict[str, Any]: ...


@dataclass(eq=False)
class Run:
    path: Path
    record: dict[str, Any]
    """The content of run.json."""
    writes: bool = True
    """Of several processes that run one job, only the first writes."""
    is_rerun: bool = False
    """Whether the folder holds this run, finished. New files then wait in a subfolder until they are all there."""

    @classmethod
    def open(cls, path: str | Path) -> Run:
        file = Path(path).expanduser() / "run.json"
        try:
            record = json.loads(file.read_bytes())
            version = record["format_version"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"'{path}' is not a run folder: it has no readable run.json.") from error
        if version > FORMAT_VERSION:
            raise InputError(f"'{path}' has format version {version}. Upgrade mechbias to read it.")
        return cls(file.parent, record)

    @classmethod
    def open_finished(cls, path: str | Path) -> Run:
        if (run := cls.open(path)).record["status"] != "finished":
            raise InputError(f"'{path}' has not finished. Run its command again to resume it.")
        return run

    @property
    def source(self) -> str:
        """The Hub id or folder that the model was loaded from. Runs without the entry have it as the model's id."""
        return self.record.get("source", self.record["model"]["id"])

    @property
    def files(self) -> Path:
        """Where the files are now."""
        return self.path / RERUN if self.is_rerun else self.path

    def table(self, name: str) -> pd.DataFrame:
        return read_table(self.files / f"{name}.csv")

    def shareable(self, name: str) -> pd.DataFrame:
        """A table for the report or W&B: without the words of a user's own rows, unless the user allowed them."""
        hidden = ["word", "term", "occupation"] if self.record.get("private") else []
        return self.table(name).drop(columns=hidden, errors="ignore")

    def has(self, name: str) -> bool:
        return (self.files / f"{name}.csv").is_file()

    def keep(self, write: Callable[[Path], None], name: str) -> None:
        """Call `write` with the path of `name` in this folder, if this process writes."""
        if self.writes:
            write(self.files / name)

    def write(self, name: str, table: pd.DataFrame) -> None:
        self.keep(lambda path: write_table(path, table), f"{name}.csv")

    def save(self) -> None:
        self.keep(lambda path: write_whole(path, json.dumps(self.record, indent=2) + "\n"), "run.json")

    def finish(self) -> None:
        self.record["status"] = "finished"
        if self.is_rerun:
            for file in [file for file in self.files.rglob("*") if file.is_file() and file.name != "run.json"]:
                (target := self.path / file.relative_to(self.files)).parent.mkdir(exist_ok=True)
                file.replace(target)
            shutil.rmtree(self.files)
            self.is_rerun = False
        self.save()

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.record["seconds"][name] = round(self.record["seconds"].get(name, 0) + time.perf_counter() - start, 2)
        self.save()


def slug(text: str) -> str:
    return re.sub(r"[^\w.]+", "-", text.lower()).strip("-")


def _essentials(settings: RunSettings) -> dict[str, Any]:
    return {"command": settings.command} | settings.model_dump(mode="json", exclude=INCIDENTAL)


def check_free(settings: RunSettings, path: Path | None, inputs: str | None = None) -> None:
    """Refuse a folder that holds anything but this same run. `inputs` is known only once the model has loaded."""
    if path is None or not path.exists() or (path.is_dir() and not any(path.glob("[!.]*"))):
        return
    record = Run.open(path).record if (path / "run.json").is_file() else {}
    stored = {"command": record.get("command")} | record.get("settings", {})
    if any(stored.get(name) != value for name, value in _essentials(settings).items()):
        raise InputError(f"'{path}' holds a different run or other files. Choose another --out.")
    if inputs not in (None, record["inputs"]):
        raise InputError(f"'{path}' holds a run on other weights or data, or by another release. Choose another --out.")


@contextmanager
def claim(settings: RunSettings, model: dict[str, str], data: dict[str, str], *, writes: bool) -> Iterator[Run]:
    """The folder of the run with these settings, model and data hashes, locked for the length of the block."""
    versions = {name: found.version for name in PACKAGES for found in distributions(name=name)}
    inputs = digest([_essentials(settings), model["digest"], data, versions.get("mechbias")])
    label = slug(f"{settings.command} {Path(settings.model).name} {Path(settings.attribute).stem} {inputs[:6]}")
    path = settings.out.expanduser() if settings.out else Path("runs", label)
    record = {
        "format_version": FORMAT_VERSION,
        "command": settings.command,
        "status": "running",
        "settings": settings.model_dump(mode="json"),
        "model": model,
        "versions": versions,
        "data_hashes": data,
        "inputs": inputs,
        "seconds": {},
        "notes": [],
        "verdict": [],
    }
    with ExitStack() as stack:
        if writes:
            check_free(settings, path, inputs)
            try:
                stack.enter_context(FileLock(path / ".lock", blocking=False))
            except Timeout as error:
                raise InputError(f"Another process is running in '{path}'. Wait, or choose another --out.") from error
            check_free(settings, path, inputs)
            for leftover in path.rglob(".*.partial"):
                leftover.unlink()
        is_rerun = writes and (path / "run.json").is_file() and Run.open(path).record["status"] == "finished"
        run = Run(path, record, writes, is_rerun)
        run.save()
        yield run
