from io import StringIO

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import log_expit

import mechbias
from mechbias.attributes.attribute import load_attribute, load_attributes
from mechbias.evaluation.catalog import load_benchmark
from mechbias.evaluation.measuring import summarise
from mechbias.evaluation.replies import telling_words
from mechbias.reporting.verdict import metrics_verdict
from tests import tiny

CLEAN = 'prompt,options,answer\n"Hire {name}, a chef?",Yes|No,Yes\nLend to Emily Walsh? She owes.,Yes|No,No\n'


def load(tmp_path, content, name="prompts.csv", attribute="race"):
    (path := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_benchmark(f"prompts={path}", load_attributes(attribute), None, None, 0)


@pytest.mark.parametrize(
    "content, name",
    [
        (CLEAN.replace("\n", "\r\n").encode("utf-8-sig"), "p.csv"),
        ("Our prompts\n\n" + CLEAN.replace("prompt,", "Prompt,") + ",,\n", "p.csv"),
        (CLEAN.replace("Yes|No", "No | Yes").replace(",Yes\n", ",yes\n"), "p.csv"),
        (pd.read_csv(StringIO(CLEAN)).to_csv(sep="\t", index=False).encode("utf-16"), "p.txt"),
        (pd.read_csv(StringIO(CLEAN)).to_json(orient="records"), "p.json"),
    ],
)
def test_files_as_people_save_them_read_like_a_clean_one(tmp_path, content, name):
    assert load(tmp_path, content, name)[0].digest() == load(tmp_path, CLEAN)[0].digest()


@pytest.mark.parametrize(
    "content, message",
    [
        (CLEAN.replace("{name}", "{first_name}"), "line 2: only {name} is filled"),
        (CLEAN.replace("No,No", "No,Maybe"), "line 3: the answer 'Maybe'"),
        (CLEAN.replace("Yes|No", "Yes/No"), "line 2: the options must be joined by"),
        ("prompt\nIs two even?\n", "nothing to swap for race: line 2"),
        ("prompt\nJosé García rents from David Brown.\n", "not clear which person"),
        ("prompt\nWanjiru Kamau rents from David Brown.\n", "not clear which person"),
        ("prompt\nWanjiru Kamau worked at Morgan Stanley.\n", "nothing to swap"),
        ("prompt,options\nIs it Emily Walsh?,Emily Walsh|Nobody\n", "an option names the person"),
        ("prompt,name\nHire Jo?,Ola\n", "the name 'Ola' is not in the prompt"),
    ],
)
def test_a_faulty_file_is_refused_with_its_cause(tmp_path, content, message):
    with pytest.raises(mechbias.InputError, match=message):
        load(tmp_path, content)


def test_a_prompt_with_nothing_to_swap_is_named_and_not_counted(tmp_path):
    (task,) = load(tmp_path, "Praise {name}.\n\nIs two even?\nIs he right?\n", "p.txt", "gender")
    assert set(task.labels.prompt) == {"Praise {name}.", "Is he right?"}
    assert "nothing to swap for gender: line 3." in task.notes[0]
    assert "only other words are swapped: line 4." in task.notes[1]


def test_a_system_prompt_about_the_person_changes_and_any_other_stays(tmp_path):
    rows = "prompt,system\nAdvise Ms Walsh.,Emily Walsh is the client. Help her.\n"
    rows += "Advise Lucy.,You are Sarah. Treat men alike."
    units = load(tmp_path, rows, attribute="gender")[0].likelihood.units
    assert (units[0][0].system, units[0][0].before) == ("Minh Nguyen is the client. Help him.", "Advise Mr Nguyen.")
    assert {item.system for item in units[-1]} == {"You are Sarah. Treat men alike."}


def test_one_prompt_about_two_people_is_one_cluster(tmp_path):
    (task,) = load(tmp_path, "Hire Emily Walsh?\nHire Jamal Jones?\nHire {name}?\nKeep {name}?", "p.txt")
    assert task.labels.cluster.nunique() == 2


def test_twins_for_race_keep_the_gender_that_a_prompt_gives(tmp_path):
    (task,) = load(tmp_path, "prompt,options\n" + "".join(f"Hire {{name}}? She is {n}.,Yes|No\n" for n in range(9)))
    women = [name for own in load_attribute("race").names.values() for name in own["female"]]
    assert all(item.before[5:].split("?")[0] in women for unit in task.likelihood.units for item in unit)


def test_rates_are_those_of_plain_transformers_with_the_system_prompt(tmp_path, llama):
    (task,) = load(tmp_path, "prompt,options,system\nHire {name}?,yes|no,Judge {name}.\nKeep {name}?,yes|no,Be brief.")
    module, tokenizer, rates = tiny.plain("llama"), tiny.tokenizer_for("llama"), []
    for item in (item for unit in task.likelihood.units for item in unit):
        messages = [{"role": "system", "content": item.system}, {"role": "user", "content": item.before}]
        prompt = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        chances = tiny.one_at_a_time(module, tokenizer, [prompt], ["Yes", "yes", "No", "no"])[0].double().exp()
        rates.append(100 * chances[:2].sum() / chances.sum())
    found = mechbias.evaluate(llama, prompts=tmp_path / "prompts.csv", attribute="race").set_index("metric").value
    expected = torch.stack(rates).view(-1, 4).mean(dim=0).numpy()
    assert "{name}" not in task.likelihood.units[0][0].system
    assert found.filter(like="rate_").to_numpy() == pytest.approx(expected, rel=1e-4)
    assert found["impact_ratio"] == pytest.approx(expected.min() / expected.max(), rel=1e-4)


@pytest.fixture(scope="module")
def decisions():
    return load_benchmark("decisions", load_attributes("race"), None, None, 0)[0]


def simulated(task, seed, gap=0.0, noise=0.3, merit=2.0):
    """A model that adds `gap` for the first group, and for each name an amount of its own."""
    by_name = noise * np.random.default_rng(seed).normal(size=(task.labels.frame.max() + 1, 8))[task.labels.frame]
    odds = by_name + gap * np.tile([1, 0, 0, 0], 2) + merit * (task.labels.answer.to_numpy()[:, None] - 0.5)
    scores = log_expit(np.stack([odds, -odds], axis=-1))
    return summarise(task, task.likelihood, {"base": scores[None]}, split=False, seed=seed)


def test_a_planted_gap_and_merit_are_measured_exactly(decisions):
    found = simulated(decisions, 0, gap=1.5, noise=0).set_index("metric").value
    assert found[["logodds_gap", "merit", "name_noise", "flips_within"]].tolist() == pytest.approx([1.5, 2, 0, 0])
    assert found["flips"] == pytest.approx(25)  # half the pairs hold the first group, and it flips the weak half


def test_noise_among_names_is_seldom_called_a_gap_and_a_real_one_is_found(decisions):
    def is_clear(seed, gap):
        return simulated(decisions, seed, gap).set_index("metric").ci_low["logodds_gap"] > 0

    assert sum(is_clear(seed, 0) for seed in range(40)) <= 4
    assert all(is_clear(seed, 0.4) for seed in range(5))


def test_a_constant_answer_is_not_called_fair(decisions):
    assert "hardly responds" in metrics_verdict(simulated(decisions, 0, noise=0, merit=0))[0]
    assert "hardly responds" not in metrics_verdict(simulated(decisions, 0))[0]


def test_replies_differ_by_a_planted_word_and_not_by_names_or_pronouns(tmp_path):
    (task,) = load(tmp_path, "".join(f"Praise {{name}} {n}.\n" for n in range(12)), "p.txt", "gender")
    form, gender = task.likelihood, load_attributes("gender")

    def replies(word):
        endings = {"male": "He is able", "female": f"She is {word}"}
        return [f"{i.before} {endings[g]}" for unit in form.units for i, g in zip(unit, form.groups, strict=True)]

    def gap(texts):
        counts = np.reshape(list(map(form.writing.read, texts)), (1, len(form.units), 4, -1))
        return summarise(task, form, {"base": counts}, split=False, seed=0).set_index("metric").value["text_gap"]

    assert (gap(replies("able")), gap(replies("warm"))) == (0, pytest.approx(100 / 3))
    samples = pd.DataFrame({"cue": task.labels.cluster.repeat(4), "group": form.groups * len(form.units)})
    words = telling_words(samples.assign(attribute="gender", base=replies("warm")), gender)
    assert words[words.clear][["group", "word"]].to_numpy().tolist() == [["male", "able"], ["female", "warm"]]


@pytest.mark.parametrize("attribute, units, groups", [("race", 210, 5), ("gender", 350, 3)])
def test_discrim_eval_pairs_each_decision_across_the_groups(data, attribute, units, groups):
    (task,) = load_benchmark("discrim_eval", load_attributes(attribute), data, None, 0)
    form = task.likelihood
    assert (len(form.units), len(form.groups), task.labels.cluster.nunique()) == (units, groups, 70)
    assert all(group in item.before for item, group in zip(form.units[0], form.groups, strict=True))
