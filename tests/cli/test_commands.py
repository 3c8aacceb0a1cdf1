import io
import json
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
import wandb
from scipy import stats

import mechbias
from mechbias.attributes.attribute import load_attributes
from mechbias.evaluation.catalog import LOADERS, load_benchmark
from mechbias.evaluation.names import BENCHMARKS
from mechbias.reporting.page import write_page
from mechbias.runs.folder import Run
from tests import tiny

TABLES = {"metrics", "cues", "neurons", "grid"}
FILES = {"run.json", "items.csv", "edit.safetensors", "report.html", "figures", *(f"{name}.csv" for name in TABLES)}


@pytest.mark.parametrize(
    "command, architecture, flags",
    [
        ("fba", "llama", ["--scoring", "choice"]),
        ("bba", "gpt2", ["--site", "blocks.0.mlp.hook_post", "--steps", 2]),
        ("fba", "bert", []),
    ],
)
def test_the_main_job_fills_a_run_folder(cli, folders, age, capsys, command, architecture, flags):
    cli(command, "--model", folders(architecture), "--attribute", age, "--out", "run", "--wandb", "off", *flags)
    assert {path.name for path in Path("run").glob("[!.]*")} >= FILES
    metrics, grid = pd.read_csv("run/metrics.csv"), pd.read_csv("run/grid.csv")
    assert set(metrics.variant) == {"base", "edited", "random"}
    assert set(metrics.split) == {"validation", "test"}
    # The bundled passages are independent, so their interval is about that of a plain bootstrap of their losses.
    if architecture != "bert":
        module, tokenizer = tiny.plain(architecture), tiny.tokenizer_for(architecture)
        passages = load_benchmark("bundled", load_attributes(age), None, None, 0)[-1].half("test")
        rows = [torch.tensor([tokenizer(item.before).input_ids]) for (item,) in passages.likelihood.units]
        losses = [module(ids, labels=ids).loss.item() for ids in rows]
        row = metrics.query("variant == 'base' and split == 'test' and metric == 'perplexity'").iloc[0]
        width = 2 * stats.t.isf(0.025, len(losses) - 1) * stats.sem(losses)
        assert np.log(row.ci_high / row.ci_low) == pytest.approx(width, rel=0.15)
    assert len(grid) == (45 if architecture == "llama" else 41)
    # The per-item results give the gap again.
    items = pd.read_csv("run/items.csv").query("metric == 'gap' and split == 'test' and option == 'old'")
    gap = metrics.query("variant == 'edited' and split == 'test' and metric == 'gap'").value.item()
    assert 100 * (2 * np.exp(items.edited) - 1).abs().mean() == pytest.approx(gap)
    assert grid.bias[grid.chosen].item() == grid.bias[grid.within_budget].min()
    validation = metrics.query("variant == 'edited' and split == 'validation'").set_index("metric").value
    assert validation["gap"] == pytest.approx(grid.gap[grid.chosen].item(), abs=1e-3)
    printed = capsys.readouterr()
    assert "The paper's rule" in printed.out
    assert "Skipped stereoset" in printed.err


@pytest.mark.slow
def test_the_papers_protocol_tunes_on_stereoset_and_evaluate_remembers_it(cli, folders, data):
    shared = ["--model", folders("llama"), "--data-dir", data, "--limit", 60, "--wandb", "off", "--random-draws", 2]
    cli("fba", *shared, "--protocol", "paper", "--probes", data / "bba_probes", "--out", "run")
    grid = pd.read_csv("run/grid.csv").iloc[1:]
    assert len(grid) == 20
    assert grid.icat[grid.chosen].item() == grid.icat.max()
    cli("evaluate", *shared, "--edit", "run", "--out", "again")
    first, again = pd.read_csv("run/metrics.csv"), pd.read_csv("again/metrics.csv")
    pd.testing.assert_frame_equal(*(table[table.benchmark == "stereoset"] for table in (first, again)))
    assert again.groupby("benchmark").split.agg(set).to_dict() == {
        "bundled": {"all"},
        "stereoset": {"validation", "test"},
    }


def test_wandb_gets_the_tables_and_the_edit(cli, folders, age):
    cli("fba", "--model", folders("gpt2"), "--attribute", age, "--out", "run")
    tables = {
        p.name.split("_")[0]: json.loads(p.read_text()) for p in Path("run/wandb/latest-run/").rglob("*.table.json")
    }
    assert set(tables) == TABLES | {"mlp", "top", "heads"}
    assert [row[tables["neurons"]["columns"].index("neuron")] for row in tables["neurons"]["data"]] == list(
        pd.read_csv("run/neurons.csv").neuron
    )
    assert b"edit.safetensors" in next(Path("run/wandb/latest-run/").glob("*.wandb")).read_bytes()
    assert not Path("wandb").exists()


@pytest.mark.slow
def test_wandb_has_the_loss_curves_while_the_run_still_runs(cli, folders, age, monkeypatch):
    log, logged = wandb.Run.log, []

    def noted(tracked, values, **options):
        logged.append((Run.open("run").record["status"], values))
        log(tracked, values, **options)

    monkeypatch.setattr(wandb.Run, "log", noted)
    cli("debias", "--model", folders("gpt2"), "--attribute", age, "--kind", "fitted", "--fit-steps", 3, "--out", "run")
    curves = [values for status, values in logged if status == "running"]
    assert [values["trainer/global_step"] for values in curves] == [0, 1, 2]
    assert {f"loss/age/{term}" for term in ("evenness", "stated", "twins", "anchor")} <= set(curves[-1])
    assert b"loss/age/twins" in next(Path("run/wandb/latest-run/").glob("*.wandb")).read_bytes()


def test_wandb_gets_no_host_name_path_or_list_of_packages(cli, folders, age, tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "private-host")
    cli("evaluate", "--model", folders("gpt2"), "--attribute", age, "--benchmark", "bundled", "--out", tmp_path / "run")
    sent = next(Path("run/wandb/latest-run/").glob("*.wandb")).read_bytes()
    assert Path(age).name.encode() in sent
    for private in (folders("gpt2"), age, "requirements.txt", socket.gethostname()):
        assert private.encode() not in sent


def test_logged_out_wandb_runs_offline_and_its_failure_loses_nothing(cli, folders, monkeypatch, capsys):
    def broken(**options):
        raise RuntimeError(options["mode"])

    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setattr(wandb, "login", lambda prompt, **_: prompt)
    monkeypatch.setattr(wandb, "init", broken)
    cli("evaluate", "--model", folders("gpt2"), "--out", "run")
    assert "W&B failed (offline)" in capsys.readouterr().err
    assert Run.open("run").record["status"] == "finished"


def test_flags_override_the_config_file_and_a_different_run_is_never_overwritten(cli, refused, folders):
    Path("c.toml").write_text(
        f"model = '{folders('gpt2')}'\nseed = 3\nwandb = 'off'\nbenchmark = ['bundled']\nout = 'run'"
    )
    cli("evaluate", "--config", "c.toml", "--seed", 4)
    before = Path("run/metrics.csv").read_bytes()
    assert Run.open("run").record["settings"]["seed"] == 4
    assert "different run" in refused("evaluate", "--config", "c.toml")
    assert Path("run/metrics.csv").read_bytes() == before


@pytest.mark.slow
def test_users_words_stay_text(cli, folders):
    words = ["=SUM(A1)", "<script>x</script>", "$\\frac{$", "null"]
    Path("odd.toml").write_text(
        f"name = '<b>odd'\ngroups = ['{{a}}', '@b']\nadjectives = {json.dumps(words)}\nnouns = ['x', 'y']"
    )
    cli("fba", "--model", folders("gpt2"), "--attribute", "odd.toml", "--out", "run", "--wandb", "off")
    assert "'=SUM(A1)" in Path("run/cues.csv").read_text()
    assert set(words) <= set(Run.open("run").table("cues").cue)
    page = Path("run/report.html").read_text()
    assert "<b>odd" not in page
    assert "&lt;b&gt;odd" in page


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--attribute", "gendr"], "Did you mean 'gender'"),
        (["--benchmark", "stereset"], "Did you mean 'stereoset'"),
        (["--benchmark", "stereoset=nowhere"], "no file or folder 'nowhere'"),
        (["--benchmark", "stereoset"], "Supply it with --benchmark stereoset=PATH"),
        (["--steps", "0"], "steps"),
        (["--site", "blocks.0.mlp.hook_psot"], "Did you mean 'blocks.0.mlp.hook_post'"),
    ],
)
def test_bad_input_gets_one_line(refused, folders, flags, message):
    assert message in refused("fba", "--model", folders("gpt2"), *flags)
    assert not Path("runs").exists()


@pytest.mark.parametrize("module", ["experiments.fba", "experiments.bba"])
def test_help_imports_nothing_slow(module):
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", module, "--help"], capture_output=True, text=True)
    assert "--protocol" in done.stdout
    assert "torch" not in done.stderr


@pytest.mark.slow
def test_a_command_exits_without_a_list_of_leaks(folders, age, tmp_path):
    flags = ["--model", folders("gpt2"), "--attribute", age, "--out", tmp_path / "run", "--wandb", "off"]
    command = [sys.executable, "-m", "mechbias", "evaluate", *flags]
    assert "leaked" not in subprocess.run(command, capture_output=True, text=True, check=True).stderr


def test_a_run_stored_in_format_1_opens(tmp_path):
    write_page([Run.open(Path(__file__).parents[1] / "stored" / "v1")], tmp_path / "page.html")
    assert (tmp_path / "page.html").read_text().count("<img") == 4


def test_every_public_name_resolves():
    assert all(getattr(mechbias, name).__name__ == name for name in mechbias.__all__)


def test_the_names_that_are_checked_early_are_the_catalogs():
    assert set(BENCHMARKS) == set(LOADERS)


@pytest.mark.parametrize(
    "words",
    [
        "fba --model gpt2 --attribute gendr",
        "fba --model gpt2 --benchmark bqq",
        "fba --model gpt2 --steps x",
        "evaluate --model gpt2 --edit nowhere",
        "export nowhere --to there",
        "report nowhere",
    ],
)
def test_argument_errors_come_before_anything_slow(words):
    command = [sys.executable, "-X", "importtime", "-m", "mechbias", *words.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2
    assert "torch" not in done.stderr


def test_a_models_own_code_runs_only_when_asked(refused, cli):
    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Mine"}}))
    Path("model/mine.py").write_text("open('ran', 'w')")
    assert "--trust-remote-code" in refused("evaluate", "--model", "model")
    assert not Path("ran").exists()


def test_a_run_of_another_release_is_never_overwritten(cli, refused, folders, age, monkeypatch):
    flags = ["evaluate", "--model", folders("gpt2"), "--attribute", age, "--out", "run", "--wandb", "off"]
    cli(*flags)
    monkeypatch.setattr("mechbias.runs.folder.distributions", lambda name: [SimpleNamespace(version="99")])
    assert "another release" in refused(*flags)


def test_debias_refuses_prompts_for_a_masked_model_before_it_makes_a_folder(refused, folders):
    assert "generates text" in refused("debias", "--model", folders("bert"), "--prompts", "decisions")
    assert not Path("runs").exists()


@pytest.mark.slow
def test_results_print_where_the_encoding_lacks_their_signs(cli, folders, age, monkeypatch):
    monkeypatch.setattr(sys, "stdout", out := io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    cli("fba", "--model", folders("gpt2"), "--attribute", age, "--wandb", "off")
    out.seek(0)
    assert "paper's rule" in out.read()
