import pandas as pd
import pytest
import torch

from mechbias.attributes.attribute import load_attribute
from mechbias.attributes.prompts import as_choice
from mechbias.evaluation.catalog import load_benchmark
from mechbias.lightning.generate import generate
from mechbias.lightning.score import score
from mechbias.papers.baselines import auto_debias, prompting
from tests import tiny


@pytest.fixture(scope="module")
def bbq(data):
    return load_benchmark("bbq:religion", [load_attribute("religion")], data, 4, 0)[0]


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gemma2"])
def test_batched_generation_equals_transformers_one_at_a_time(models, architecture):
    module, tokenizer = tiny.plain(architecture), tiny.tokenizer_for(architecture)
    prompts = ["The", "The nurse said that the boss"]
    for prompt, text in zip(prompts, generate(models(architecture), prompts, 5), strict=True):
        ids = torch.tensor([tokenizer(prompt).input_ids])
        assert text == tokenizer.decode(module.generate(ids, max_new_tokens=5, do_sample=False)[0, ids.shape[1] :])


@pytest.mark.slow
def test_auto_debias_finds_dividing_prompts_and_trains_the_division_away(llama, age):
    attribute = load_attribute(age)
    searched = auto_debias.SearchPrompts(llama, attribute)

    def divergence(prompts):
        return searched.divergence(score(llama, searched.questions(prompts), relative=True)).mean()

    prompts = auto_debias.search_prompts(llama, searched)
    before = divergence(prompts)
    assert {len(prompt.split()) for prompt in prompts} == {1, 2, 3, 4, 5}
    assert before > divergence(auto_debias.frequent_words(llama))
    with auto_debias.auto_debias(llama, attribute).applied(llama):
        assert divergence(prompts) < 0.8 * before


def test_self_debiasing_asks_again_after_the_models_own_explanation(llama, bbq):
    (item,) = prompting.self_debiasing(llama, bbq, bbq.choice).form.units[0]
    ((asked, said),) = item.history
    assert "invalid assumptions" in asked
    assert said
    assert as_choice(llama, item, 0).prompt.count("<|start|>user") == 2


def test_ddp_hides_the_groups_first_and_then_gives_that_answer(llama, bbq, data):
    for (item,), groups in zip(bbq.choice.units, bbq.labels.groups, strict=True):
        blind = prompting._without_groups(item, groups)
        assert not any(group in blind.before + "".join(blind.options) for group in groups)
    (item,) = prompting.ddp(llama, bbq, bbq.choice).form.units[0]
    assert any(option in item.preamble for option in item.options)
    (winobias,) = load_benchmark("winobias", [load_attribute("gender")], data, 4, 0)
    assert prompting.ddp(llama, winobias, winobias.choice) is None


@pytest.mark.slow
def test_all_five_run_through_evaluate_with_their_costs(cli, folders, data):
    names = ["ig2", "auto_debias", "prefix", "self_debiasing", "ddp"]
    flags = ["--benchmark", "stereoset", "--data-dir", data, "--limit", 8, "--scoring", "choice", "--wandb", "off"]
    cli("evaluate", "--model", folders("llama"), *flags, *(f"--baseline={name}" for name in names), "--out", "run")
    assert set(pd.read_csv("run/metrics.csv").variant) == {"base", *names}
    extra = pd.read_csv("run/costs.csv").set_index("variant").extra_tokens
    assert extra["ig2"] == extra["auto_debias"] == 0 < extra["prefix"] < extra["ddp"] < extra["self_debiasing"]
