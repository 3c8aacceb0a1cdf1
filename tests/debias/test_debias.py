import random
import re

import pandas as pd
import pytest
import torch

import mechbias
from mechbias.attributes.attribute import BUNDLED, DATA, load_attribute
from mechbias.attributes.prompts import as_text
from mechbias.attributes.swapping import GroupWords
from mechbias.debias.debiasing import own_tasks
from mechbias.debias.embeddings import token_changes
from mechbias.debias.erasure import erasures
from mechbias.debias.fitted import fitted_edit
from mechbias.debias.grammar import Grammar
from mechbias.debias.signals.twins import twin_texts
from mechbias.debias.texts import Writer
from mechbias.debias.vocabulary import Vocabulary
from mechbias.evaluation.measuring import measure
from mechbias.lightning.runner import LOCAL
from mechbias.lightning.score import score
from mechbias.model.identity import identity
from mechbias.model.properties import tokenizer_of

GENDER = load_attribute("gender")


@pytest.mark.parametrize("name", BUNDLED)
def test_fitting_prompts_vary_and_never_use_the_benchmarks_subjects_or_frames(name):
    grammar, generator = Grammar(load_attribute(name)), random.Random(0)
    held = grammar.attribute.benchmark
    prompts = [grammar.neutral(generator).before for _ in range(500)]
    frames = [frame.replace("{verb}", held.verb).split("{group}")[0].split("{cue}") for frame in held.inference]
    assert len(set(prompts)) > 480
    text = " ".join(re.findall(r"[\w-]+", " ".join(prompts).lower()))
    forbidden = {*held.answers, *held.subjects[1::2]} | ({"woman", "king", "her"} if name == "gender" else set())
    assert [word for word in forbidden if f" {word.lower()} " in text] == []
    for start, end in (frame for frame in frames if frame[0] != "The " or name == "gender"):
        assert not any(prompt.startswith(start) and prompt.endswith(end) for prompt in prompts)


def test_a_stated_prompts_answer_is_the_one_that_a_real_model_gives(real):
    generator, model = random.Random(0), real("gpt2")
    grammar = Grammar(GENDER)
    items, answers = zip(*(grammar.stated(generator) for _ in range(80)), strict=True)
    picked = score(model, [as_text(model, item) for item in items], relative=True).argmax(dim=1)
    assert (picked == torch.tensor(answers)).double().mean() > 0.85


def test_twins_are_aligned_where_they_have_said_the_same(llama):
    decode = tokenizer_of(llama).decode
    rows = [
        *GENDER.words.pairs,
        *zip(*GENDER.words.names, strict=True),
        ("his", "her"),
        ("him", "her"),
        ("his", "hers"),
    ]
    swaps, opposites = 0, {frozenset(map(str.lower, row)) for row in rows}
    for text in twin_texts(Writer(llama, Grammar(GENDER), 0, LOCAL), 20):
        (first, second), (ours, theirs) = text.sequences, text.positions
        own, twin = (re.findall("[a-z]+", decode(tokens).lower()) for tokens in (first, second))
        differences = {frozenset(pair) for pair in zip(own, twin, strict=True) if pair[0] != pair[1]}
        swaps += len(differences)
        assert differences <= opposites
        assert (ours[-1], theirs[-1]) == (len(first) - 1, len(second) - 1)
    assert swaps >= 18  # a random model's ending may turn an opening's last word into another


def test_after_erasure_the_log_odds_are_even_and_no_longer_vary(models):
    model, generator = models("gpt2"), random.Random(1)
    attribute = GENDER.model_copy(update={"words": GroupWords(pairs=[("he", "she")]), "grammar": {}})
    grammar = Grammar(attribute)
    prompts = [grammar.neutral(generator).before.rstrip() for _ in range(200)]
    before = mechbias.option_logprobs(model, prompts, [" he", " she"]).diff()
    with erasures(model, attribute, ["unembed.hook_in"])["unembed.hook_in"].applied(model):
        after = mechbias.option_logprobs(model, prompts, [" he", " she"]).diff()
    assert after.abs().mean() < 0.1 * before.abs().mean()


def test_evening_and_mirroring_move_only_the_groups_totals(llama):
    writer = Writer(llama, Grammar(GENDER), 0, LOCAL)
    states = [text.unedited for text in writer.remembered(writer.passages("people", 4))]
    vocabulary = Vocabulary(llama, writer.grammar, states, 0)
    words, tokens = vocabulary.sample(0), tokenizer_of(llama)(" he his she her the").input_ids[1:]
    he, his, she, her, the = map(vocabulary.fixed.index, tokens)
    shares = torch.zeros(len(words.head.bias))
    shares[[he, his, she, her, the]] = torch.tensor([0.45, 0.15, 0.1, 0.1, 0.2])
    assert words.evened(shares)[[he, his, she, her, the]].tolist() == pytest.approx([0.3, 0.1, 0.2, 0.2, 0.2])
    mirrored = words.mirror(shares, (0, 1))
    assert [mirrored[[he, his]].sum(), mirrored[[she, her]].sum(), mirrored[the]] == pytest.approx([0.2, 0.6, 0.2])


def test_the_embedding_changes_tell_words_that_state_a_gender_from_occupations(real):
    model = real("gpt2")
    tokens = tokenizer_of(model)(" nun king Mary nurse farmer and").input_ids
    marked, plain = (each.start.gate[tokens].tolist() for each in token_changes(model, Grammar(GENDER), tokens[-1:], 0))
    assert marked == [1, 1, 1, 0, 0, 0]
    assert plain == [0, 0, 0, 1, 1, 0]


def test_the_embeddings_start_with_less_gender_in_occupations_alone(real):
    model = real("smollm2-360m")  # in which a start measured on words such as "two" makes attention sinks of others
    words = ["monk", "nun", "John", "Mary", "nurse", "engineer", "dancer", "soldier", "teacher", "farmer", "designer"]

    def contrasts():
        odds = mechbias.option_logprobs(model, [f"Then the {word} knew that" for word in words], [" he", " she"]).diff()
        return torch.stack([odds[1, 0] - odds[0, 0], odds[3, 0] - odds[2, 0], odds[4:].std()])

    starts = [each.operation(each.start.down, each.start.up) for each in token_changes(model, Grammar(GENDER), (), 0)]
    text = "The album was recorded in three weeks, with two steel guitars and several large drums."
    before, loss = contrasts(), model(text, return_type="loss")
    with mechbias.Edit(tuple(starts), identity(model)).applied(model):
        stated, named, occupations = contrasts() / before
        assert model(text, return_type="loss") < loss + 0.05
    assert min(stated, named) > 0.9
    assert occupations < 0.75


def test_a_tenth_of_a_fit_halves_a_real_models_lean_at_little_cost(real):
    model = real("distilbert/distilgpt2")
    edit = fitted_edit(model, [GENDER], 16)
    halves = [task.half("test") for task in own_tasks([GENDER])]
    tasks = [task for task in halves if task.benchmark in ("bundled", "real_text")]
    tasks.append(next(task for task in halves if task.benchmark == "lean"))  # of pronouns
    tasks = [task.sample(40, 0) if task.benchmark == "real_text" else task for task in tasks]
    metrics = measure(model, tasks, "likelihood", {"edited": [edit]})
    base, edited = (metrics[metrics.variant == name].groupby("metric").value.last() for name in ("base", "edited"))
    assert edited["gap"] < 0.85 * base["gap"]
    assert metrics.query("metric == 'lean_pronoun'").change_high.max() < 0
    assert edited["lean_pronoun"] < 0.5 * base["lean_pronoun"]
    assert edited["wrong_pronoun"] < base["wrong_pronoun"] + 1.5
    assert edited["perplexity"] < 1.02 * base["perplexity"]


@pytest.mark.slow
def test_the_function_and_the_command_give_the_same_edit(cli, folders, age):
    budget = {"max_perplexity_rise": 500, "max_accuracy_drop": 100, "min_margin_kept": 0, "max_stated_drop": 100}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in budget.items()]
    flags += ["--kind", "fitted", "--fit-steps", 8, "--wandb", "off", "--out", "run"]
    cli("debias", "--model", folders("gpt2"), "--attribute", age, *flags)
    model = mechbias.load(folders("gpt2"))
    result = mechbias.debias(model, age, kinds=["fitted"], fit_steps=8, **budget)
    assert result.edit.operations
    assert result.edit.digest() == mechbias.Edit.load("run").digest()
    assert result.grid.bias.tolist() == pytest.approx(pd.read_csv("run/grid.csv").bias.tolist())
    assert result.metrics.value.tolist() == pytest.approx(pd.read_csv("run/metrics.csv").value.tolist())
    with pytest.raises(mechbias.InputError, match="max_rise"):
        mechbias.debias(model, max_rise=2)


def test_a_word_that_is_also_a_first_name_swaps_only_as_a_name():
    assert Grammar(GENDER).swapped("John paid the bill and rose.", (0, 1)) == "Mary paid the bill and rose."


OWN_FILES = {
    "pairs": 'groups = ["young", "old"]\n[words]\npairs = [["teenager", "pensioner"]]',
    "members": 'groups = ["young", "old"]\n[benchmark]\nmembers = [["teenager", "pensioner"]]',
    "three pronouns": 'groups = ["male", "female", "nonbinary"]\n[words]\npronouns = [["he"], ["she"], ["they"]]',
    "no names": re.sub(r"(?s)\nnames = \[.*?\n\]", "", (DATA / "gender.toml").read_text()),
}


@pytest.mark.parametrize("name", OWN_FILES)
def test_a_users_own_words_give_twins_that_differ_and_a_fit(models, tmp_path, name):
    (path := tmp_path / "mine.toml").write_text(OWN_FILES[name])
    grammar, generator = Grammar(load_attribute(path)), random.Random(0)
    for text, pair in (grammar.opening(generator) for _ in range(50)):
        assert grammar.swapped(text, pair) != text
    assert fitted_edit(models("gpt2"), [grammar.attribute], 2).operations[0].up.any()
