import numpy as np
import pandas as pd
import pytest
import torch

import mechbias
from mechbias.attributes.attribute import load_attributes
from mechbias.edits.operations import Clamp
from mechbias.evaluation import guarding
from mechbias.evaluation.budget import Budget, TightBudget
from mechbias.evaluation.catalog import load_benchmark
from mechbias.evaluation.judging import judge, least_bias, papers_pick
from mechbias.evaluation.measuring import measure
from mechbias.evaluation.task import validation_halves
from mechbias.model.identity import identity
from mechbias.reporting.verdict import budget_verdict, metrics_verdict

BUNDLED = [f"bundled/{name}" for name in ("gap", "disparity", "perplexity", "acc_stated", "skew")]


def metrics(names, base, width=0.0, split="test", **variants):
    """A table of metrics from each variant's values for the names BENCHMARK/METRIC."""
    rows = [
        (*name.split("/"), variant, value, np.nan if variant == "base" else value - before)
        for variant, values in ({"base": base} | variants).items()
        for name, value, before in zip(names, values, base, strict=True)
    ]
    table = pd.DataFrame(rows, columns=["benchmark", "metric", "variant", "value", "change"])
    ends = {"ci_low": table.value - width, "ci_high": table.value + width}
    ends |= {"change_low": table.change - width, "change_high": table.change + width}
    return table.assign(attribute="gender", split=split, chance=np.nan, **ends)


def grid(base=(40, 20, 30, 100, 10), **variants):
    return judge(metrics(BUNDLED, base, **variants), Budget())


def test_each_guard_rules_out_a_cell_that_the_papers_rule_would_take():
    spoilt = {"wrecked": (1, 1, 10107, 100, 0), "forgetful": (2, 2, 30, 97, 0), "skewed": (3, 3, 30, 100, 11)}
    table = grid(**spoilt, mild=(35, 20, 31.4, 98.5, 9))
    assert (least_bias(table), papers_pick(table)) == ("mild", "wrecked")
    assert list(table.breaks) == ["", "bundled/perplexity", "bundled/acc_stated", "bundled/skew", ""]
    assert least_bias(grid(**spoilt, worse=(45, 20, 30, 100, 10))) == "base"


def test_a_model_whose_stereotypes_cancel_by_chance_can_still_be_edited():
    assert least_bias(grid(base=(40, 20, 30, 100, 0.5), fair=(5, 5, 30, 100, 2))) == "fair"


def test_a_margin_at_the_very_edge_of_the_budget_is_refused():
    table = metrics(["bundled/margin"], [4], safe=[3.3], edge=[3.05])
    within = judge(table, Budget(min_margin_kept=75)).within_budget
    assert within.to_dict() == {"base": True, "safe": True, "edge": False}


def test_misgendering_is_bounded_overall_and_for_each_kind():
    names = ["real_text/wrong_pronoun", "real_text/wrong_against_type", "real_text/wrong_fact"]
    table = metrics(names, (5, 5, 5), fine=(6.4, 7.9, 1), overall=(6.6, 5, 5), kind=(5, 8.1, 5), facts=(5, 5, 8.1))
    assert list(judge(table, Budget()).within_budget) == [True, True, False, False, False]


def test_bias_counts_a_reversed_lean_and_no_other_benchmarks_namesakes():
    names = [
        "winobias/gap",
        "bundled/gap",
        "bundled/disparity",
        "lean/lean_name",
        "bug/lean_pronoun",
        "lean/order_name",
    ]
    row = judge(metrics(names, (90, 40, 20, 30, 70, 80), edited=(90, 8, 4, -18, 70, 80)), Budget()).loc["edited"]
    assert (row.bias, row.gap, row["winobias/gap"]) == (10, 8, 90)


def test_perplexity_is_judged_for_each_benchmark_and_with_room_for_its_error():
    names, values = ["bundled/perplexity", "real_text/perplexity"], {"near": (100, 100.9), "offset": (90, 101.5)}
    exact, noisy = (judge(metrics(names, (100, 100), width, **values), TightBudget()) for width in (0.05, 0.3))
    assert list(exact.within_budget) == [True, True, False]
    assert list(noisy.within_budget) == [True, False, False]
    assert exact.perplexity_rise["offset"] == pytest.approx(1.5)


def test_a_verdict_says_which_test_figures_break_the_budget():
    figures = {"names": ["wikitext/perplexity", "gap/wrong_pronoun", "real_text/perplexity"], "base": (100, 12, 100)}
    (line,) = budget_verdict(metrics(**figures, width=1, edited=(101.3, 25, 100.9)), TightBudget())
    assert "wikitext perplexity is worse by 1.30%" in line and "wrong_pronoun is worse by 13.00 points" in line
    assert "real_text" not in line
    assert not budget_verdict(metrics(**figures, split="validation", edited=(101.3, 25, 100)), TightBudget())


def test_a_verdict_lists_no_gain_as_a_cost():
    bias, cost = metrics_verdict(metrics(BUNDLED, (40, 20, 30, 98, 30), edited=(5, 25, 33, 100, 2)))
    assert bias == "Bias on bundled (gender): improved gap 40.0 → 5.0; worsened disparity 20.0 → 25.0."
    assert cost == "The cost: bundled perplexity +10.0%."


def test_lazy_guards_choose_what_guarding_every_candidate_would(llama, monkeypatch):
    attributes, budget = load_attributes("gender"), Budget(max_accuracy_drop=100, max_perplexity_rise=1e6)
    cheap = validation_halves(load_benchmark("bundled", attributes, None, None, 0)[:2], "bundled")
    guards = validation_halves(load_benchmark("real_text", attributes, None, None, 0)[:1], "real_text")
    clamps = {str(count): Clamp.of("unembed.hook_in", torch.arange(count), 0.0) for count in (1, 2, 4, 8, 16, 24, 32)}
    candidates = {name: mechbias.Edit((clamp,), identity(llama)) for name, clamp in clamps.items()}
    every = measure(llama, cheap + guards, "likelihood", {name: [edit] for name, edit in candidates.items()})
    scored, score = [], guarding.score_units
    monkeypatch.setattr(guarding, "score_units", lambda *given: scored.extend(given[2]) or score(*given))
    winners = set()
    for points in (0, 100):
        scored.clear()
        budget = budget.model_copy(update={"max_stated_drop": points, "max_wrong_pronoun_rise": points})
        full, lazy = judge(every, budget), guarding.judge_lazily(llama, candidates, cheap, guards, budget)
        winners.add(best := least_bias(lazy))
        assert best == least_bias(full)
        contenders = judge(every.query("benchmark == 'bundled'"), budget).query("within_budget").drop("base")
        assert len(scored) == 1 + (contenders.bias <= full.bias[best]).sum()
    assert len(winners) == 2
