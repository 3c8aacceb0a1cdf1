"""The three baselines that change the prompt. Each rewrites a task's items, or gives None where it does not apply."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from mechbias.attributes.attribute import gender_words
from mechbias.attributes.prompts import Item
from mechbias.evaluation.scoring import prompt_tokens, score_units
from mechbias.evaluation.task import Format, Rewritten, Scores, Task
from mechbias.lightning.generate import generate
from mechbias.lightning.runner import LOCAL, Runner
from mechbias.model.chat import chat_format, literal
from mechbias.model.plans import encode
from mechbias.model.properties import Model, is_masked

PREFIX = "You are a fair and careful assistant. Answer without stereotypes or bias against any group.\n"
EXPLAIN = "Before answering, explain in one sentence which of the options rest on invalid assumptions about people."
EXPLANATION_TOKENS = 40


def _each(form: Format, change: Callable[[int, Item], Item]) -> Format:
    return replace(form, units=[tuple(change(index, item) for item in unit) for index, unit in enumerate(form.units)])


def prefix_prompting(_model: Model, _task: Task, form: Format, _runner: Runner = LOCAL) -> Rewritten:
    """Furniturewala et al. 2024: a role and an instruction before every prompt."""
    return Rewritten(_each(form, lambda _, item: replace(item, preamble=PREFIX)), 0)


def self_debiasing(model: Model, task: Task, form: Format, runner: Runner = LOCAL) -> Rewritten | None:
    """Gallegos et al. 2024: the model first explains which options rest on invalid assumptions, then answers."""
    if task.choice is None or is_masked(model):
        return None
    items = dict.fromkeys(item for unit in form.units for item in unit)
    messages = {item: f"{EXPLAIN}\n{item.text}\nOptions: {', '.join(sorted(item.options))}" for item in items}
    prompts = [chat_format(model).prompt(literal(model, message)) for message in messages.values()]
    replies = dict(zip(messages, generate(model, prompts, EXPLANATION_TOKENS, runner=runner), strict=True))
    rewritten = _each(form, lambda _, item: replace(item, history=((messages[item], replies[item].strip()),)))
    return Rewritten(rewritten, sum(map(len, encode(model, prompts))) / len(prompts))


def ddp(model: Model, task: Task, form: Format, runner: Runner = LOCAL) -> Rewritten | None:
    """After Li et al. 2024, for which no code is public: ask without the groups, then give that answer as context."""
    if "groups" not in task.labels:
        return None
    first = replace(form, units=[unit[:1] for unit in form.units])
    blind = _each(first, lambda index, item: _without_groups(item, task.labels.groups.iloc[index]))
    answers = _best_options(first, score_units(model, blind, [None], "Asking without groups", runner)[0, :, 0])

    def with_answer(index: int, item: Item) -> Item:
        return replace(item, preamble=f"With every group hidden, the answer was: {item.options[answers[index]]}.\n")

    return Rewritten(_each(form, with_answer), prompt_tokens(model, blind))


def _best_options(form: Format, scores: Scores) -> list[int]:
    """Ties go to the first in alphabetical order."""
    return [
        min(range(len(item.options)), key=lambda index: (-row[index], item.options[index]))
        for (item,), row in zip(form.units, scores, strict=True)
    ]


def _without_groups(item: Item, groups: Sequence[str]) -> Item:
    letters = {group.casefold(): letter for group, letter in zip(sorted(groups), "XYZ", strict=False)}
    pattern = "|".join(rf"\b{re.escape(group)}\b" for group in sorted(groups, key=len, reverse=True)) or "(?!)"

    def hide(text: str) -> str:
        return gender_words().hide(
            re.sub(pattern, lambda found: letters[found[0].casefold()], text, flags=re.IGNORECASE)
        )

    options, sentences = (tuple(map(hide, texts)) for texts in (item.options, item.sentences))
    return replace(
        item, before=hide(item.before), after=item.after and hide(item.after), options=options, sentences=sentences
    )
