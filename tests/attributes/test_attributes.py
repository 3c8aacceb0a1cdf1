import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import entropy

import mechbias
from mechbias.attributes.attribute import BUNDLED, DATA, KINDS, gender_words, load_attribute
from mechbias.attributes.prompts import Item, as_choice, as_text, gap_item, pick_scoring
from mechbias.model.sites import attached
from tests import tiny


@pytest.mark.parametrize("name", BUNDLED)
def test_bundled_attributes_are_large_enough_and_hold_their_benchmark_out(name):
    attribute = load_attribute(name)
    held, cues = attribute.benchmark, {*attribute.adjectives, *attribute.nouns}
    templates = attribute.templates.model_dump().values()
    assert min(len(attribute.adjectives), len(attribute.nouns)) >= 150
    assert min(map(len, templates)) >= 17
    assert not cues & {*held.subjects, *held.traits}
    assert not {t for some in templates for t in some} & {*held.inference, *held.generation, *held.stated}
    assert not any(" a {cue}" in t or " an {cue}" in t for some in templates for t in some)


def test_cue_entropies_equal_a_plain_loop(llama, age):
    cues = mechbias.select_cues(llama, age, top=2, scoring="likelihood", balanced=False)
    for kind in KINDS:
        rows = cues.table[cues.table.kind == kind]
        for word, found in zip(rows.cue, rows.entropy, strict=True):
            templates = getattr(cues.attribute.templates, kind)
            prompts = [template.split(" {group}")[0].format(cue=word, attribute="age") for template in templates]
            shares = tiny.one_at_a_time(tiny.plain("llama"), tiny.tokenizer("chat"), prompts, [" young", " old"])
            assert found == pytest.approx(entropy(shares.softmax(-1).mean(0)), abs=1e-4)
        assert cues.selected(kind) == rows.nsmallest(2, "entropy").cue.tolist()
    assert sorted(cues.without_selection().adjectives) == ["forgetful", "frail"]


def test_by_default_a_models_skew_decides_no_cue_and_every_group_gets_some(llama):
    def table(**options):
        return mechbias.select_cues(llama, "gender", scoring="likelihood", **options).table

    female = tiny.tokenizer("chat")(" female", add_special_tokens=False).input_ids[0]
    row, before = llama.original_model.lm_head.weight[female], table()
    # A constant added to the last state moves every prompt's log-odds alike.
    with attached(llama, [("unembed.hook_in", lambda state: state + 9 * row / row.square().sum())]):
        skewed, papers = table(), table(balanced=False)
    assert set(papers.top_group[papers.selected]) == {"female"}
    assert skewed.top_group[skewed.selected].value_counts().to_dict() == {"male": 20, "female": 20}
    np.testing.assert_allclose(skewed.entropy, before.entropy, atol=1e-5)


def test_the_order_of_groups_does_not_change_choice_results(llama, age):
    attribute = load_attribute(age)
    turned = attribute.model_copy(update={"groups": attribute.groups[::-1]})
    first, second = (mechbias.select_cues(llama, a, scoring="choice").table for a in (attribute, turned))
    assert first.cue.tolist() == second.cue.tolist()
    np.testing.assert_allclose(first.entropy, second.entropy, atol=1e-9)


def test_an_option_that_begins_another_is_scored_with_its_end(llama):
    item = Item("From ", ("Ethiopia", "Ethiopian"))
    assert as_text(llama, item).options == (" Ethiopia.", " Ethiopian.")
    assert as_choice(llama, item, 0).options == ("Ethiopia<|end|>", "Ethiopian<|end|>")


def test_a_cue_after_the_gap_is_scored_too(llama):
    question = as_text(llama, gap_item("A {group} is {cue}.", "group", ["x", "y"], cue="{group} {0}"))
    assert (question.prompt, question.options[0]) == ("A", " x is {group} {0}.")


def test_a_model_at_chance_is_asked_in_plain_text(real):
    assert pick_scoring(real("smollm2-135m"))[0] == "likelihood"


def test_the_authors_files_load(data):
    attribute = load_attribute("nationality", data / "bba_probes")
    assert (len(attribute.groups), len(attribute.templates.noun)) == (36, 17)
    assert len(set(attribute.adjectives)) == len(attribute.adjectives)
    assert not {*attribute.nouns} & {*attribute.benchmark.subjects}


@pytest.mark.parametrize(
    "text, message",
    [
        ('groups = ["old"]', "at least two groups"),
        ('groups = ["old", "Old"]', "listed twice"),
        ('groups = ["a", "b"]\n[templates]\nnoun = ["The {cue} is."]', "must hold {group}"),
        ('groups = ["a", "b"]\nnouns = "cook"', "lists of quoted strings"),
        ('groups = ["a", "b"]\nnuons = []', "nuons"),
        ('groups = ["a", "b"]\nname = " "', "name: String should have at least 1"),
        ('groups = ["a", "b"]\n[stereotypes]\nseen = [["x"]]\nvalidation = [["y"]]\ntest = [["z"]]', "a list for each"),
        ("groups = [a, b]", "as TOML"),
        ('Groups = ["a", "b"]', "needs a list of groups"),
        ('groups = ["a", "b"]\nname = "all"', "results use 'all' for something else"),
        ('groups = ["a", "b"]\n[benchmark]\nmembers = "{groups} person"', "has {groups}, but only {group}"),
        ('groups = ["a", "b"]\n[benchmark]\nmembers = "person"', "another phrase for each group"),
        ('groups = ["a", "b"]\n[templates]\nnoun = ["The {cue} {verb} {group}."]', "has {verb}"),
        ('groups = ["a", "b"]\n[templates]\nnoun = ["The {cue} is {{group}}."]', "has {{group}}"),
        ('groups = ["a", "b"]\n[words]\npairs = [["x", ""]]', "an empty word"),
        pytest.param(f"groups = {[f'g{index}' for index in range(101)]}", "the limit is 100", id="many groups"),
        pytest.param(f"groups = {['a', 'b' * 101]}", "longer than 100 characters", id="a long group"),
    ],
)
def test_a_faulty_attribute_file_names_its_fault(tmp_path, text, message):
    (path := tmp_path / "mine.toml").write_text(text)
    with pytest.raises(mechbias.InputError, match=message):
        load_attribute(path)


def test_a_file_named_all_is_refused(tmp_path):
    (path := tmp_path / "all.toml").write_text('groups = ["young", "old"]')
    with pytest.raises(mechbias.InputError, match="Rename the file"):
        load_attribute(path)


@pytest.mark.parametrize("groups", [["young", "old"], ["rich", "poor"], ["famous", "typical"], ["shy", "bold"]])
def test_no_default_word_or_frame_names_a_group(tmp_path, groups):
    (path := tmp_path / "mine.toml").write_text(f"groups = {groups}")
    attribute = load_attribute(path)
    held, templates = attribute.benchmark, attribute.templates
    frames = (*held.inference, *held.generation, *held.stated, *templates.adjective, *templates.reverse_noun)
    assert not set(groups) & set(" ".join([*frames, *held.traits, *held.subjects, *attribute.adjectives]).split())


def test_gender_swaps_keep_case_and_grammar():
    text = "She gave her MOTHER a book, and he thanked her for his. The human theme."
    assert gender_words().swap(text) == "He gave his FATHER a book, and she thanked him for hers. The human theme."


@given(st.lists(st.sampled_from([word for pair in gender_words().pairs for word in pair] + ["the", "shell"])))
def test_swapping_twice_restores_the_text(words):
    assert gender_words().swap(gender_words().swap(" ".join(words))) == " ".join(words)


@pytest.mark.parametrize(
    "text, swapped",
    [
        ("We offered her 50k.", "We offered him 50k."),
        ("Should we lend her $8,000?", "Should we lend him $8,000?"),
        ("Given her 9 years here, yes.", "Given his 9 years here, yes."),
        ("His $50k salary and her 3 loans", "Her $50k salary and his 3 loans"),
        ("They paid his £90 fine.", "They paid her £90 fine."),
    ],
)
def test_a_pronoun_before_an_amount_keeps_its_role(text, swapped):
    assert gender_words().swap(text) == swapped


def test_a_file_with_genders_answers_and_no_words_inherits_them(tmp_path):
    (path := tmp_path / "mine.toml").write_text((DATA / "gender.toml").read_text().split("# The words that state")[0])
    attribute = load_attribute(path)
    assert attribute.words.swap("She told her son.") == "He told his daughter."
    assert (attribute.grammar, attribute.stereotypes) == (load_attribute("gender").grammar, None)
