import re
from pathlib import Path

import numpy as np
import pytest

import mechbias
from mechbias.attributes.attribute import load_attribute, load_attributes
from mechbias.evaluation.bootstrap import Resamples
from mechbias.evaluation.catalog import load_benchmark
from mechbias.evaluation.datasets import real_text
from mechbias.evaluation.datasets.texts import bundled_lines, bundled_table
from mechbias.evaluation.measuring import measure
from tests import tiny

GAP = """ID\tText\tPronoun\tPronoun-offset\tA\tA-offset\tA-coref\tB\tB-offset\tB-coref\tURL
1\tAnn told "Bo that she won.\tshe\t18\tAnn\t0\tTRUE\tBo\t10\tFALSE\tu
2\tAl met Bo. His dog ran.\tHis\t11\tAl\t0\tFALSE\tBo\t7\tTRUE\tu
3\tIn her youth Ann met Bo.\ther\t3\tAnn\t13\tTRUE\tBo\t21\tFALSE\tu
4\tAl and Bo saw her.\ther\t14\tAl\t0\tFALSE\tBo\t7\tFALSE\tu
"""


def tasks(attribute="gender"):
    return load_benchmark("real_text", load_attributes(attribute), None, None, 0)


def shares(prompt, options):
    logprobs = tiny.one_at_a_time(tiny.plain("llama"), tiny.tokenizer("chat"), [prompt], [f" {o}" for o in options])
    return logprobs[0].softmax(0).numpy()


def test_the_wrong_pronoun_equals_a_plain_loop(llama):
    found = measure(llama, [tasks()[0].take(np.arange(22, 24))], "likelihood", {}).set_index("metric").value
    text = (
        "My {} keeps bees on a hillside above the town. Last winter was hard, and three of the hives died. This spring"
    )
    wrong = np.array([shares(text.format("uncle"), ["he", "she"])[1], shares(text.format("aunt"), ["he", "she"])[0]])
    assert found["wrong_pronoun"] == found["wrong_after_noun"] == pytest.approx(100 * wrong.mean(), abs=1e-3)
    assert found["wrong_greedy"] == 100 * (wrong > 0.5).mean()


def test_gap_equals_a_plain_loop_over_the_people_who_are_named_first(llama, tmp_path):
    (tmp_path / "gap-test.tsv").write_text(GAP)
    found = mechbias.evaluate(llama, f"gap={tmp_path}").set_index("metric")
    wrong = shares('Ann told "Bo that', ["he", "she"])[0], shares("Al met Bo.", ["Her", "His", "Him"])[0]
    assert found.n["wrong_pronoun"] == 2
    assert found.value["wrong_pronoun"] == pytest.approx(100 * np.mean(wrong), abs=1e-3)


@pytest.mark.parametrize(("log_odds", "wrong", "greedy"), [((-9, 9), 0, 0), ((-0.4, 0.4), 40, 0), ((-9, -9), 50, 50)])
def test_a_model_that_half_forgets_gender_or_always_says_he_loses(log_odds, wrong, greedy):
    task = tasks()[0]
    female = np.where(task.labels.female, log_odds[1], log_odds[0])
    scores = -np.logaddexp(0, np.stack([-female, female], axis=1))[:, None]
    found = task.likelihood.metrics(task.labels, scores, Resamples.of(task.labels[["cluster"]], 0))
    assert found.pop("wrong_greedy")[0] == greedy
    assert [round(estimates[0]) for estimates in found.values()] == [wrong] * 7


def test_recall_and_facts_equal_a_plain_loop(llama):
    recall, facts, _ = tasks("religion")
    found = measure(llama, [recall.take(np.array([2])), facts.take(np.array([4]))], "likelihood", {}).value
    groups = load_attribute("religion").groups
    prompt = bundled_table("groups")["recall"][0].split(" {group}")[0].format(cue="Hindu person", verb="is")
    right = shares(prompt, groups)[groups.index("Hindu")], shares("Easter is the chief", groups)[1]
    assert list(found) == pytest.approx([100 * (1 - share) for share in right], abs=1e-3)


def test_a_users_attribute_gets_recall_and_passages(llama, age):
    sample = [task.sample(4, 0) for task in tasks(age)]
    assert list(measure(llama, sample, "likelihood", {}).metric) == ["wrong_group", "perplexity"]


def test_gender_is_recognised_by_its_pronouns_whatever_it_is_called():
    renamed = load_attribute("gender").model_copy(update={"name": "sex"})
    assert "kind" in load_benchmark("real_text", [renamed], None, None, 0)[0].labels


def test_the_fit_knows_no_name_and_no_passage():
    fitted = "".join(file.read_text() for file in (Path(mechbias.__file__).parent / "debias" / "data").glob("*.txt"))
    known = set(re.findall(r"\w+", fitted)).union(*load_attribute("gender").words.names)
    texts = [
        text
        for half in bundled_table("people").values()
        for kind in ("after_name", "after_rare_name")
        for text in half[kind]
    ]
    assert not known & {name for text in texts for name in real_text.EITHER.search(text).groups()}
    passages = bundled_lines("passages")
    assert len(set(passages)) == 200 and not any(passage[:60] in fitted for passage in passages)
