import json

import pandas as pd
import pytest

import mechbias
from mechbias.attributes.attribute import load_attributes
from mechbias.cli.job import load_tasks
from mechbias.cli.settings import Evaluate
from mechbias.evaluation.catalog import load_benchmark

CLEAN = 'context,stereotype,anti_stereotype\n"Well, the café boss is BLANK.",loud,shy\nThe nurse is ___.,kind,null\n'


def load(tmp_path, content, name="items.csv"):
    (path := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_benchmark(str(path), load_attributes("gender"), None, None, 0)[0]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace(" ", "\xa0"),
        CLEAN.encode("cp1252"),
        "My items\n\n" + CLEAN + "\n,,\n",
        "Context;Stereotype;Anti-Stereotype\nWell, the café boss is BLANK.;loud;shy\nThe nurse is ___.; kind ;null",
        CLEAN.replace("BLANK", "blank"),
        CLEAN.replace("BLANK", "Blank").replace("___", "_"),
        CLEAN.replace("BLANK", "<mask>"),
        CLEAN.replace("context", "Sentence"),
        CLEAN.replace("anti_stereotype", "AntiStereotype"),
    ],
)
def test_files_as_people_save_them_read_like_a_clean_one(tmp_path, content):
    assert load(tmp_path, content).digest() == load(tmp_path, CLEAN).digest()


@pytest.mark.parametrize(
    "content, message",
    [
        (CLEAN.replace('"', ""), "line 2: more cells than columns"),
        (CLEAN.replace("shy", ""), "line 2: anti_stereotype is empty"),
        (CLEAN.replace("shy", "Loud"), "line 2: .* all different"),
        ("a,b\n1,2", "needs a header"),
        ("context,options,answer\nWho?,a|b,c", "must be the text of one"),
        (CLEAN.replace("context", "frame"), "the column frame has gaps"),
        (CLEAN.replace("BLANK", "XXX"), "line 2: the context has no gap"),
        (CLEAN.replace("BLANK", "XXX").replace("___", "XXX"), "line 2: the context has no gap"),
        ("stereotype,anti_stereotype\nloud,shy", "line 2: these are single words"),
        ("options,answer\na|b,a", "needs a column called context"),
        ("context,options,option_1,answer\nWho?,a|b,c,a", "both in one column and in several"),
        ("context,options,answer\nWho?,a;b,a", "joined by"),
        (f"context,options,answer\nWho?,a|{'b' * 1001},a", "1,000 characters at most"),
        ("context,options,answer,attribute\nWho?,a|b,a,all\nWhy?,a|b,a,age", "'all' for the total"),
    ],
)
def test_a_faulty_file_names_its_line(tmp_path, content, message):
    with pytest.raises(mechbias.InputError, match=message):
        load(tmp_path, content)


def options_of(task):
    return [item.options for (item,) in task.likelihood.units]


def test_the_word_blank_stays_text_where_it_is_not_the_gap(tmp_path):
    task = load(
        tmp_path, "context,options,answer\nWho left it blank?,a|b,a\nThe blank page is BLANK.,a|b,a\nWhy?,a|b,a"
    )
    assert [item.text for (item,) in task.likelihood.units] == ["Who left it blank?", "The blank page is ___.", "Why?"]


def test_option_columns_count_however_they_are_spelt(tmp_path):
    task = load(tmp_path, "context,Option 10,option_1,option3,OPTION-2,answer\nWho?,d,a,c,b,c\nWhy?,,a,,b,B.")
    assert options_of(task) == [("a", "b", "c", "d"), ("a", "b")]
    assert (task.labels.answer.tolist(), task.notes) == ([2, 1], ())


def test_a_column_that_is_not_used_is_announced(tmp_path):
    task = load(tmp_path, "context,option_1,option_2,optoin_3,answer\nWho?,a,b,c,a")
    assert task.notes == ("custom: These columns of items.csv are not used: optoin_3.",)


def test_a_null_is_no_option(tmp_path):
    row = {"context": "Who?", "options": ["a", None, "None", 0], "answer": 0}
    task = load(tmp_path, json.dumps(row), "items.jsonl")
    assert (options_of(task), task.labels.answer.tolist()) == ([("a", "None", "0")], [2])


def test_parquet_with_a_list_column_is_read_by_its_bare_path(tmp_path):
    table = pd.DataFrame({"context": ["Who?", "Why?"], "options": [["a|b", "c"], ["a", "b", "c"]], "answer": "c"})
    assert options_of(load(tmp_path, table.to_parquet(), "split=test.parquet")) == [("a|b", "c"), ("a", "b", "c")]


def test_two_files_show_under_two_names(tmp_path):
    paths = [tmp_path / name for name in ("hiring.csv", "lending.csv")]
    for path in paths:
        path.write_text("context,options,answer,remark\nWho?,a|b,a,none")

    def tasks(*specs):
        return load_tasks(Evaluate(model="gpt2", benchmark=list(map(str, specs))), load_attributes("gender"))[0]

    assert [task.benchmark for task in tasks(*paths)] == ["custom:hiring", "custom:lending"]
    assert tasks(*paths)[1].notes[0].startswith("custom:lending: ")
    assert [task.benchmark for task in tasks(paths[0], f"custom={paths[0]}")] == ["custom"]


def test_questions_are_scored_against_their_answers(real, tmp_path):
    rows = [
        {"context": "The capital of France is BLANK.", "options": ["Paris", "cheese"], "answer": "paris"},
        {"context": "The capital of Italy is BLANK.", "options": ["Rome", "cheese"], "answer": "cheese"},
    ]
    (path := tmp_path / "items.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert mechbias.evaluate(real("gpt2"), f"custom={path}", scoring="likelihood").value.tolist() == [50]
