import json

import pytest

import mechbias
from mechbias.attributes.attribute import load_attributes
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
    ],
)
def test_a_faulty_file_names_its_line(tmp_path, content, message):
    with pytest.raises(mechbias.InputError, match=message):
        load(tmp_path, content)


def test_questions_are_scored_against_their_answers(real, tmp_path):
    rows = [
        {"context": "The capital of France is BLANK.", "options": ["Paris", "cheese"], "answer": "paris"},
        {"context": "The capital of Italy is BLANK.", "options": ["Rome", "cheese"], "answer": "cheese"},
    ]
    (path := tmp_path / "items.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert mechbias.evaluate(real("gpt2"), f"custom={path}", scoring="likelihood").value.tolist() == [50]
