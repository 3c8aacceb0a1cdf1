from pathlib import Path

import pandas as pd
import pytest

from mechbias.papers.analyses.published import with_published


@pytest.mark.slow
def test_the_whole_reproduction_writes_its_tables_and_figures(cli, folders, data):
    flags = ["--attribute", "gender", "--data-dir", data, "--limit", 16, "--top", 3, "--steps", 4, "--cases", 3]
    cli("reproduce", "--model", folders("qwen2"), *flags, "--random-draws", 5, "--wandb", "off", "--out", "run")
    metrics = pd.read_csv("run/metrics.csv")
    assert (metrics.variant.nunique(), metrics.benchmark.nunique()) == (8, 6)
    assert set(metrics.split[metrics.benchmark == "stereoset"]) == {"test"}
    assert "ddp" not in set(metrics.variant[metrics.benchmark == "winobias"])
    assert {path.suffix for path in Path("run/tables").glob("stereoset.*")} == {".md", ".csv", ".tex"}
    assert "perplexity" in Path("run/tables/bbq.md").read_text()
    assert r"auto\_debias" in Path("run/tables/bbq.tex").read_text()
    assert {"ablations", "layers", "layer-by-neuron", "theorem-1"} <= {p.stem for p in Path("run/figures").iterdir()}
    theorem = pd.read_csv("run/theorem.csv")
    assert (theorem.change <= theorem.bound + 1e-9).all()
    assert (theorem.change / theorem.bound).max() > 0.5
    draws, ablations = pd.read_csv("run/draws.csv"), pd.read_csv("run/ablations.csv")
    rows = draws.query("method == 'fba' and metric == 'perplexity'").set_index("variant").value
    beaten = ablations.query("method == 'fba' and metric == 'perplexity'").draws_beaten.item()
    assert beaten == pytest.approx(100 * (rows.filter(like="random") > rows["edited"]).mean())


def test_layers_covers_every_site(cli, folders, age):
    cli("layers", "--model", folders("gpt2"), "--attribute", age, "--steps", 3, "--wandb", "off", "--out", "run")
    layers, neurons = pd.read_csv("run/layers.csv"), pd.read_csv("run/layer_neurons.csv")
    assert layers.stream.value_counts().to_dict() == {"residual": 2, "mlp": 2, "projection": 1}
    assert layers.perplexity.nunique() == 5
    assert len(neurons) == 3 * 32 + 2 * 128


def test_the_papers_models_get_the_published_figure():
    ours = pd.DataFrame([{"benchmark": "stereoset", "attribute": "gender", "variant": "fba", "metric": "icat"}])
    assert with_published(ours, "meta-llama/Llama-3.1-8B-Instruct").published.item() == 62.5
    assert "published" not in with_published(ours, "openai-community/gpt2")
