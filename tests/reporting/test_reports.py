import json
import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import wandb
import yaml

from mechbias.cli.job import load_edit
from mechbias.edits.edit import Edit
from mechbias.reporting import tracking
from mechbias.reporting.publishing import build_report
from mechbias.runs.folder import Run
from mechbias.runs.toml import read_toml

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_the_report_compares_runs_on_what_they_logged(cli, refused, folders, age):
    model = ["--model", folders("gpt2")]
    cli("fba", *model, "--attribute", age, "--protocol", "paper", "--out", "a")
    cli("layers", *model, "--attribute", age, "--steps", 2, "--out", "b")
    cli("audit", *model, "--edit", "a", "--limit", 10, "--out", "c")
    cli("report", "a", "b", "c")
    page = Path("report.html").read_text()
    assert "3 runs compared" in page
    assert not re.search(r"(src|href)=\"(?!data:)", page)

    runs = [Run.open(name) for name in "abc"]
    spec = json.dumps(build_report(runs, "team")._to_model().model_dump(by_alias=True, mode="json"))
    assert all(run.record["inputs"] in spec for run in runs)
    logged = b"".join(path.read_bytes() for path in Path().glob("*/wandb/offline-*/*.wandb"))
    for section in read_toml(ROOT / "wandb" / "report.toml")["section"]:
        for key in [*section["figures"], *section["tables"], *section.get("scatter", {}).values()]:
            assert key in spec
            assert key.encode() in logged
    assert "wandb login" in refused("report", "a", "--wandb")
    assert "not a mechbias report" in refused("report", "a", "--out", "a/metrics.csv")


def test_a_sweep_agents_arguments_run(cli, folders, age, monkeypatch):
    sweep = yaml.safe_load((ROOT / "wandb" / "sweep.yaml").read_text())
    values = {name: each["values"][0] for name, each in sweep["parameters"].items()}
    values |= {"model": folders("gpt2"), "attribute": age}
    monkeypatch.setattr(sys, "argv", ["", *(f"--{name}={value}" for name, value in values.items())])
    runpy.run_module(sweep["command"][3], run_name="__main__")
    (record,) = Path("runs").glob("fba-*/wandb/offline-*/*.wandb")
    assert sweep["metric"]["name"].encode() in record.read_bytes()


def test_an_artifact_loads_as_an_edit(monkeypatch):
    stored = ROOT / "tests" / "stored" / "v1"
    artifacts = {"team/mechbias/edit-1:v0": SimpleNamespace(download=lambda _: stored)}
    monkeypatch.setattr(tracking, "logged_in", lambda: wandb)
    monkeypatch.setattr(wandb, "Api", lambda: SimpleNamespace(artifact=lambda name, type: artifacts[name]))
    assert load_edit("wandb://team/mechbias/edit-1:v0").digest() == Edit.load(stored).digest()
