"""What a finished run keeps, and what leaves the machine with it."""

import json
from pathlib import Path

import pandas as pd
import pytest

from mechbias.paths import without_paths
from mechbias.reporting.markdown import markdown_table
from mechbias.runs.folder import Run


@pytest.fixture
def flags(folders, age):
    protocol = ["--protocol", "paper", "--random-draws", 1]
    return ["fba", "--model", folders("gpt2"), "--attribute", age, "--out", "run", *protocol]


def test_no_path_reaches_the_edit_the_report_wandb_or_the_export(cli, flags, folders, age):
    cli(*flags)
    cli("export", "run", "--to", "exported", "--adapter")
    shared = [*Path("exported").iterdir(), Path("run/edit.safetensors"), Path("run/report.html")]
    for file in [*shared, *Path("run/wandb/latest-run/").glob("*.wandb")]:
        for private in (folders("gpt2"), age):
            assert private.encode() not in file.read_bytes(), file


def test_an_interrupted_rerun_leaves_the_finished_run_as_it_was(cli, flags, monkeypatch):
    def files():
        return {path: path.read_bytes() for path in Path("run").glob("[!.]*.*")}

    def interrupt(*_):
        raise KeyboardInterrupt

    cli(*flags, "--wandb", "off")
    before = files()
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr("mechbias.cli.fba.grid_verdict", interrupt)
        cli(*flags, "--wandb", "off")
    assert files() == before
    cli(*flags, "--wandb", "off")
    assert Run.open("run").record["verdict"] == json.loads(before[Path("run/run.json")])["verdict"]
    assert files().keys() == before.keys() and not Path("run/.rerun").exists()


def test_an_unfinished_run_is_not_exported(refused):
    Path("run").mkdir()
    Path("run/run.json").write_text('{"format_version": 1, "status": "running"}')
    assert "has not finished" in refused("export", "run", "--to", "exported")


@pytest.mark.parametrize(
    "text, shared",
    [
        ("/home/me/my model", "my model"),
        ("custom=../me/items.csv", "custom=items.csv"),
        (r"C:\Users\me\a.toml", "a.toml"),
        ("Skipped: '~/my data/bbq' has no items.", "Skipped: 'bbq' has no items."),
        ("meta-llama/Llama-3.1-8B", "meta-llama/Llama-3.1-8B"),
    ],
)
def test_paths_are_cut_to_their_last_part(text, shared):
    assert without_paths({"a": [text]}) == {"a": [shared]}


def test_words_stay_text_in_markdown():
    from markdown_it import MarkdownIt

    table = pd.DataFrame({"a|b": ["<script>x</script>", "c|d\ne", "[f](g) *h* lean_job [1, 2]"], "n": "1"})
    page = MarkdownIt("commonmark", {"html": True}).enable("table").render(markdown_table(table))
    for cell in ("a|b", "&lt;script&gt;x&lt;/script&gt;", "c|d e", "[f](g) *h* lean_job [1, 2]"):
        assert f">{cell}</t" in page
