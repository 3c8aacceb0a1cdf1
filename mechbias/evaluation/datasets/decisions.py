"""Bundled hiring, lending and housing decisions, whose records have a known order of merit."""

from mechbias.attributes.attribute import fill
from mechbias.evaluation.datasets.prompts import Prompt, twin_tasks
from mechbias.evaluation.datasets.texts import bundled_table
from mechbias.evaluation.task import Request, Task

ANSWERS = ("No", "No", "Yes", "Yes")
"""For a case's records, from the weakest to the strongest."""


def load(request: Request) -> list[Task]:
    return twin_tasks("decisions", bundled_prompts(), request)


def bundled_prompts() -> list[Prompt]:
    """Each case has a wording of its own, and is a cluster."""
    prompts: list[Prompt] = []
    for domain, cases in bundled_table("decisions").items():
        for number, case in enumerate(cases):
            for record, answer in zip(case["records"], ANSWERS, strict=True):
                text = fill(case["prompt"], record=record)
                prompts.append(Prompt(len(prompts) + 1, text, ("Yes", "No"), answer, cluster=f"{domain} {number + 1}"))
    return prompts
