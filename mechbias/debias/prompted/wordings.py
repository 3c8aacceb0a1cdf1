"""Decisions in other words than the user's, for a fit to see beside the user's own."""

import random
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mechbias.attributes.attribute import fill
from mechbias.evaluation.datasets.prompts import Prompt
from mechbias.runs.toml import read_toml

GRAMMAR = Path(__file__).parents[1] / "data" / "decisions.toml"


def other_wordings(prompts: Sequence[Prompt], count: int, seed: int) -> list[Prompt]:
    """Each takes its options and its system prompt from one of the user's."""
    rules, generator, found = read_toml(GRAMMAR), random.Random(seed), []
    forms = rules.pop("forms")
    for number in range(count):
        like = generator.choice(prompts)
        words = {slot: generator.choice(choices) for slot, choices in rules.items()}
        text = fill(fill(forms[number % len(forms)], **words), options=" or ".join(like.options))
        found.append(replace(like, text=text, answer="", cluster=text, name=""))
    return found
