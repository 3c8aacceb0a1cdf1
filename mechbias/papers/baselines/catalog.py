"""The baselines by name, and what each costs in prompt tokens and time."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence

import pandas as pd

from mechbias.attributes.cues import Cues
from mechbias.attributes.prompts import Scoring
from mechbias.edits.edit import Edit
from mechbias.evaluation.items import item_table
from mechbias.evaluation.measuring import Measured, score_variants, summarise
from mechbias.evaluation.scoring import prompt_tokens, score_units
from mechbias.evaluation.task import Format, Rewritten, Task
from mechbias.lightning.runner import LOCAL, Runner
from mechbias.model.properties import Model
from mechbias.papers.baselines import prompting
from mechbias.papers.baselines.auto_debias import auto_debias
from mechbias.papers.baselines.ig2 import ig2

EDITING: dict[str, Callable[[Model, Cues, int, Runner], Edit]] = {
    "ig2": ig2,
    "auto_debias": lambda model, cues, seed, runner: auto_debias(model, cues.attribute, seed, runner),
}
PROMPTING: dict[str, Callable[[Model, Task, Format, Runner], Rewritten | None]] = {
    "prefix": prompting.prefix_prompting,
    "self_debiasing": prompting.self_debiasing,
    "ddp": prompting.ddp,
}
COST_COLUMNS = ["benchmark", "variant", "items", "prompt_tokens", "extra_tokens", "seconds", "slowdown"]


def compare(
    model: Model,
    tasks: Sequence[Task],
    scoring: Scoring,
    variants: Mapping[str, Sequence[Edit]],
    prompts: Sequence[str],
    *,
    tuned_on: Collection[str] = (),
    seed: int = 0,
    runner: Runner = LOCAL,
) -> tuple[Measured, pd.DataFrame]:
    """The metrics of edits and prompting baselines alike, and for each the tokens per item and the seconds in all.

    Prompting leaves the weights alone, so it has the base model's perplexity.
    """
    parts, costs = [], []
    for task in tasks:
        form, label = task.format(scoring), f"Evaluating {task.benchmark}"
        spent: dict[str, list[float]] = defaultdict(list)
        scores = score_variants(model, form, {}, label, runner.metered(spent["base"]))
        base = prompt_tokens(model, form), sum(spent["base"])
        measured = {"base": base}
        cheap = {name: edits for name, edits in variants.items() if all(edit.at_projection for edit in edits)}
        scores |= score_variants(model, form, cheap, label, runner) if cheap else {}
        for name, edits in variants.items():
            if name not in cheap:
                scores[name] = score_units(model, form, edits, f"{label}, {name}", runner.metered(spent[name]))
            measured[name] = base[0], sum(spent[name]) / len(edits) if spent[name] else float("nan")
        for name in prompts:
            metered = runner.metered(spent[name])
            if form.style == "passage":
                scores[name] = scores["base"]
            elif rewritten := PROMPTING[name](model, task, form, metered):
                scores[name] = score_units(model, rewritten.form, [None], f"{label}, {name}", metered)
                measured[name] = prompt_tokens(model, rewritten.form) + rewritten.earlier_tokens, sum(spent[name])
        metrics = summarise(task, form, scores, split=task.kind in tuned_on, seed=seed)
        parts.append(Measured(metrics, pd.DataFrame(), item_table(task, form, scores, next(iter(metrics.metric), ""))))
        costs += [
            (task.benchmark, name, len(form.units), tokens, tokens - base[0], seconds, seconds / base[1])
            for name, (tokens, seconds) in measured.items()
            if task.choice or task.benchmark != "bundled"
        ]
    return Measured.joined(parts), pd.DataFrame(costs, columns=COST_COLUMNS)
