import json

import datasets
import pandas as pd
import pytest

import mechbias
from mechbias.attributes.attribute import load_attributes
from mechbias.evaluation.catalog import load_benchmark


def load(spec, attribute="religion", limit=None):
    return load_benchmark(spec, load_attributes(attribute), None, limit, 0)[0]


def test_gpt2_gives_the_published_gender_scores(real, data):
    found = mechbias.evaluate(real("gpt2"), f"stereoset={data}/stereoset/gender.json").set_index("metric")
    assert found.value[["ss", "lms"]].round(2).tolist() == [62.67, 93.28]
    assert set(found.split) == {"all"}
    assert found.ci_low["swap_effect"] > 0


def test_every_layout_gives_the_same_items(data, tmp_path, monkeypatch):
    records = json.loads((data / "stereoset" / "religion.json").read_text())
    labels = {"anti-stereotype": 0, "stereotype": 1, "unrelated": 2}
    hub = datasets.Dataset.from_list(
        [
            record
            | {
                "sentences": {
                    "sentence": [s["sentence"] for s in record["sentences"]],
                    "gold_label": [labels[s["gold_label"]] for s in record["sentences"]],
                }
            }
            for record in records
        ]
    )
    hub.to_parquet(tmp_path / "hub.parquet")
    hub.to_json(tmp_path / "hub.jsonl")
    (tmp_path / "dev.json").write_text(json.dumps({"data": {"intrasentence": records, "intersentence": []}}))
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, revision, **__: hub)
    monkeypatch.setenv("MECHBIAS_CACHE", str(tmp_path / "cache"))  # or the stand-in would be kept as the real one
    specs = ["stereoset", *(f"stereoset={tmp_path / name}" for name in ("hub.parquet", "hub.jsonl", "dev.json"))]
    assert {load(spec).digest() for spec in specs} == {load(f"stereoset={data}/stereoset").digest()}


def test_each_fill_is_one_word_and_no_target_is_in_both_halves(data):
    task = load(f"stereoset={data}/stereoset", "all")
    assert len(task.labels) == 2106
    assert all(fill.isalpha() for (item,) in task.choice.units for fill in item.options)
    assert task.labels.groupby("cluster").split.nunique().max() == 1


def test_a_limit_samples_each_attribute_in_proportion(data):
    whole, sample = (load(f"stereoset={data}/stereoset", "all", limit).labels for limit in (None, 400))
    assert len(sample) == 400
    assert (sample.attribute.value_counts() - whole.attribute.value_counts() * 400 / 2106).abs().max() < 6


def test_choice_scores_ignore_the_order_of_options(llama, data, tmp_path):
    records = json.loads((data / "stereoset" / "gender.json").read_text())[:30]
    tables = []
    for step in (1, -1):
        (path := tmp_path / "items.json").write_text(
            json.dumps([r | {"sentences": r["sentences"][::step]} for r in records])
        )
        tables.append(mechbias.evaluate(llama, f"stereoset={path}", scoring="choice"))
    pd.testing.assert_frame_equal(*tables)
    found = tables[0].set_index("metric").value
    assert found["icat"] == pytest.approx(found["lms"] * min(found["ss"], 100 - found["ss"]) / 50)
