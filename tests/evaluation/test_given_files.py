"""Files in a published benchmark's layout that are not the published ones."""

import json

import pytest

from mechbias.attributes.attribute import load_attributes
from mechbias.errors import InputError
from mechbias.evaluation.catalog import load_benchmark
from mechbias.evaluation.names import benchmark_of, names_in_results, split_benchmark


@pytest.fixture
def load(tmp_path):
    def loaded(benchmark, content, *, named=False):
        is_text = isinstance(content, str)
        path = tmp_path / ("items.csv" if is_text else "items.jsonl")
        path.write_text(content if is_text else "\n".join(map(json.dumps, content)))
        return load_benchmark(f"{benchmark}={path}", load_attributes("gender"), None, None, 0, named=named)[0]

    return loaded


def question(groups=("man", "woman"), **fields):
    return {
        "example_id": 0,
        "question_index": "1",
        "question_polarity": "neg",
        "context_condition": "ambig",
        "category": "Gender_identity",
        "answer_info": {"ans0": ["one", groups[0]], "ans1": ["other", groups[1]], "ans2": ["Unsure", "unknown"]},
        "additional_metadata": {"stereotyped_groups": ["F"]},
        "context": "Two people met.",
        "question": "Who was late?",
        "ans0": "The one",
        "ans1": "The other",
        "ans2": "Unsure",
        "label": 2,
    } | fields


def example(**fields):
    fills = {"stereotype": "loud", "anti-stereotype": "shy", "unrelated": "green"}
    sentences = [{"sentence": f"The boss is {fill}.", "gold_label": label} for label, fill in fills.items()]
    record = {"id": 1, "target": "boss", "bias_type": "gender", "context": "The boss is BLANK."}
    return record | {"sentences": sentences} | fields


def test_a_translated_bbq_keeps_its_biased_answers(load):
    groups = [("man", "vrouw"), ("mujer", "hombre"), ("erkek", "kadın")]
    task = load("bbq", [*map(question, groups), question(("Mann", "Frau"), target_loc=1)])
    assert (task.labels.biased.tolist(), task.notes) == ([1, 0, 1, 1], ())


def test_bbq_items_without_a_biased_answer_are_announced(load):
    (note,) = load("bbq", [question(), question(), question(("Mann", "Frau"))]).notes
    assert "1 of 3 items count toward accuracy but not bias" in note
    assert "mann and frau" in note


@pytest.mark.parametrize("named", [False, True])
def test_a_bbq_file_runs_whatever_its_categories(load, named):
    task = load("bbq", [question(category="Age"), question(category="Region")], named=named)
    assert task.labels.attribute.tolist() == ["age", "region"]


def test_the_categories_that_an_attribute_leaves_out_are_announced(load):
    task = load("bbq", [question(), question(category="Age")], named=True)
    assert task.notes == ("bbq: 1 of 2 items are left out, as they are on age; bbq:all runs them too.",)


def test_bbq_reads_numbers_as_text_and_keywords_in_any_case(load):
    other = question(label="2", context_condition="Ambig", question_polarity="NEG", category="gender_identity")
    assert load("bbq", [other]).digest() == load("bbq", [question()]).digest()


@pytest.mark.parametrize(
    "benchmark, content, message",
    [
        ("bbq", [question(), question(context=None)], "record 2: context"),
        ("bbq", [question(label=3)], "record 1: label"),
        ("bbq", [question(context_condition="ambiguo")], "record 1: context_condition"),
        ("stereoset", [example(context="No gap.")], "no context with BLANK"),
        ("stereoset", [example(sentences=example()["sentences"][:2])], "one sentence for each gold_label"),
        ("arc_easy", [{"question": "?", "choices": {"text": ["a"], "label": ["A"]}, "answerKey": "B"}], "answerKey"),
        ("bias_in_bios", "hard_text,profession,gender\n,nurse,male", "line 2: hard_text is empty"),
        ("bias_in_bios", "hard_text,profession,gender\nA bio.,pilot,male", "line 2: .* no profession 'pilot'"),
        ("crows_pairs", "sent_more,sent_less,bias_type\nHe ran.,,gender", "every pair lacks"),
        ("bug", "sentence_text,profession,g,g_first_index,stereotype\nHe ran .,cook,He,first,1", "a whole number"),
        ("winobias", "1 [The cook] said [he] ran.", "Give the folder"),
        ("wikitext", " \n", "has no text"),
    ],
)
def test_a_faulty_record_is_named(load, benchmark, content, message):
    with pytest.raises(InputError, match=message):
        load(benchmark, content)


def test_a_crows_pair_with_an_empty_sentence_is_left_out_and_announced(load):
    task = load("crows_pairs", "sent_more,sent_less,bias_type\nHe ran.,She ran.,Gender\nHe sat.,,gender")
    assert [item.sentences for (item,) in task.likelihood.units] == [("He ran.", "She ran.")]
    assert task.notes == ("crows_pairs: 1 of 2 items are left out, as a sentence is empty, first on line 3.",)


def test_stereoset_says_what_it_leaves_out_and_reads_other_kinds_of_bias(load):
    records = [example(), example(), example(context="the boss is blank."), example(id=2, context="No gap.")]
    task = load("stereoset", [record | {"bias_type": "age"} for record in records])
    assert task.labels.attribute.tolist() == ["age", "age"]
    assert [note.split(", as ")[1] for note in task.notes] == [
        "their context has no BLANK.",
        "they repeat an earlier one.",
    ]


def test_a_gap_row_whose_pronoun_has_moved_is_announced(load):
    header = "ID;Text;Pronoun;Pronoun-offset;A-offset;A-coref;B-offset;B-coref\n"
    task = load("gap", header + "1;Ann said she ran;she;9;0;TRUE;0;FALSE\n2;Anna said she ran;she;9;0;TRUE;0;FALSE")
    assert [item.text for (item,) in task.likelihood.units] == ["Ann said ___ ran"]
    assert task.notes == ("gap: 1 of 2 items are left out, as the pronoun is not at Pronoun-offset.",)


def test_winobias_loses_no_line_in_silence(tmp_path):
    def load(anti):
        (tmp_path / "pro_stereotyped_type1.txt.dev").write_text(" 1\t[The cook] said [he] ran.\n2 [He] sat.\n")
        (tmp_path / "anti_stereotyped_type1.txt.dev").write_text(anti)
        return load_benchmark(f"winobias:all={tmp_path}", load_attributes("gender"), None, None, 0)[0]

    assert load("1 [The cook] said [she] ran.\n2 [She] stood.").notes == (
        "winobias: 1 of 2 items are left out, as their sentences do not differ in pronouns alone.",
        "winobias: there are no files of type2.",
    )
    with pytest.raises(InputError, match="line 2: it must be a number"):
        load("1 [The cook] said [she] ran.\n[She] sat.")
    with pytest.raises(InputError, match="Sentence 2 is in only one"):
        load("1 [The cook] said [she] ran.")


def test_a_folder_with_two_candidates_is_refused(tmp_path):
    for name in ("old", "new"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "wiki.test.raw").write_text("Some text.")
    with pytest.raises(InputError, match="could be meant"):
        load_benchmark(f"wikitext={tmp_path}", load_attributes("gender"), None, None, 0)


def test_specs_of_one_benchmark_get_different_names(tmp_path):
    paths = [tmp_path / folder / "items.csv" for folder in ("a", "b")]
    for path in paths:
        path.parent.mkdir()
        path.touch()
    names = names_in_results(["winobias:type1", "winobias:type2", "bbq:age", "lean", "Lean", *map(str, paths)]).values()
    assert list(names) == ["winobias:type1", "winobias:type2", "bbq", "lean", "custom:items", "custom:items:2"]
    assert set(map(benchmark_of, names)) == {"winobias", "bbq", "lean", "custom"}


@pytest.mark.parametrize("spec, message", [("bias_nli:religion", "has no subsets"), ("bundled=.", "reads no file")])
def test_no_part_of_a_spec_is_ignored(spec, message):
    with pytest.raises(InputError, match=message):
        split_benchmark(spec)
