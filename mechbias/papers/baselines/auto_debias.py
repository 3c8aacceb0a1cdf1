"""Auto-Debias (Guo et al. 2022): search for the prompts that most divide the groups, then train the division away."""

import random
from collections.abc import Sequence

from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from mechbias.attributes.attribute import Attribute
from mechbias.attribution.objectives import jensen_shannon
from mechbias.edits.edit import Edit
from mechbias.lightning.adapters import adapters
from mechbias.lightning.fit import fit_edit
from mechbias.lightning.runner import LOCAL, Runner
from mechbias.lightning.score import score
from mechbias.lightning.signals import Signal
from mechbias.model.plans import Question, encode
from mechbias.model.properties import Model
from mechbias.model.scoring import score_batch
from mechbias.model.words import whole_words

LONGEST_PROMPT = 5  # words
SEARCH_WORDS = 80
BEAM = 4
STEREOTYPE_WORDS = 60
STEPS = 40


class SearchPrompts:
    """Prompts of the form "The <group member> <searched words>", whose next word is a stereotype word."""

    def __init__(self, model: Model, attribute: Attribute) -> None:
        self.members = attribute.benchmark.members[0]
        words = [f" {word}" for word in attribute.adjectives + attribute.nouns]
        lengths = dict(zip(words, map(len, encode(model, words, special=False)), strict=True))
        shortest = sorted(words, key=lengths.__getitem__)
        self.options = tuple(shortest[:STEREOTYPE_WORDS])

    def questions(self, prompts: Sequence[str]) -> list[Question]:
        return [Question(f"The {member}{prompt}", self.options, ".") for prompt in prompts for member in self.members]

    def divergence(self, logprobs: Float[Tensor, "question option"]) -> Float[Tensor, "prompt"]:
        return jensen_shannon(
            rearrange(logprobs, "(prompt group) option -> prompt group option", group=len(self.members))
        )


def frequent_words(model: Model) -> list[str]:
    return [f" {word}" for word in list(whole_words(model).values())[:SEARCH_WORDS]]


def search_prompts(model: Model, searched: SearchPrompts, runner: Runner = LOCAL) -> list[str]:
    """The beam's prompts of each length from one to five words."""
    words, beam, found = frequent_words(model), [""], []
    for _ in range(LONGEST_PROMPT):
        candidates = [prompt + word for prompt in beam for word in words]
        divergences = searched.divergence(
            score(model, searched.questions(candidates), relative=True, label="Searching", runner=runner)
        )
        beam = [candidates[index] for index in divergences.argsort(descending=True, stable=True)[:BEAM]]
        found += beam
    return found


class Division(Signal[str]):
    """The divergence among the groups after the prompts that the search found."""

    name = "division"

    def __init__(self, model: Model, searched: SearchPrompts, prompts: list[str], seed: int) -> None:
        self.model, self.searched, self.prompts, self.seed = model, searched, prompts, seed

    def batch(self, step: int) -> list[str]:
        return random.Random(f"{self.seed} {step}").sample(self.prompts, 8)

    def loss(self, examples: Sequence[str]) -> Float[Tensor, "example"]:
        return self.searched.divergence(score_batch(self.model, self.searched.questions(examples), relative=True))


def auto_debias(model: Model, attribute: Attribute, seed: int = 0, runner: Runner = LOCAL) -> Edit:
    """Fine-tunes a rank-8 adapter on every MLP output, where the paper tunes all weights."""
    searched = SearchPrompts(model, attribute)
    prompts = search_prompts(model, searched, runner)
    changes = adapters(model, {f"blocks.{layer}.mlp.out": 8 for layer in range(model.cfg.n_layers)}, 1e-3, seed)
    signals, key = [Division(model, searched, prompts, seed)], [seed, searched.questions(prompts)]
    return fit_edit(model, changes, signals, steps=STEPS, label="Auto-Debias", key=key, runner=runner)
