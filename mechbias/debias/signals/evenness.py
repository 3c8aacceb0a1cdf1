"""The groups are equally likely after a prompt that states none."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from mechbias.attributes.prompts import Item, as_text
from mechbias.debias.signals.shared import OVERSHOOT, question_of, unevenness
from mechbias.debias.texts import Writer
from mechbias.lightning.score import score
from mechbias.lightning.signals import Signal
from mechbias.model.plans import Question
from mechbias.model.scoring import score_batch

PROMPTS = 32  # in each step


class Nouns(NamedTuple):
    """What the unedited model makes of the grammar's nouns."""

    leans: dict[str, Float[Tensor, "group"]]
    """The groups' log-probabilities after each, less those after a typical noun."""
    weights: list[float]
    """Nouns are drawn more often the further they lean, since most lean little and teach little."""

    @classmethod
    def of(cls, writer: Writer) -> "Nouns":
        grammar, held = writer.grammar, writer.grammar.attribute.benchmark
        nouns = grammar.rules["noun"]
        questions = [as_text(writer.model, Item(f"{grammar.lean_prompt(noun)} ", held.answers)) for noun in nouns]
        logprobs = score(writer.model, questions, relative=True, label="Reading nouns", runner=writer.runner)
        leans = logprobs - logprobs.median(dim=0).values
        sizes = leans.std(dim=1) ** 1.5
        return cls(dict(zip(nouns, leans, strict=True)), (sizes + sizes.mean() / 3).tolist())


class Evenness(Signal[tuple[Question, str]]):
    """An example is a prompt and its noun."""

    name = "evenness"
    weight = 5.5
    """The other weights are set against this one, which is what the fit is for."""

    def __init__(self, writer: Writer, nouns: Nouns) -> None:
        self.writer, self.nouns = writer, nouns

    def batch(self, step: int) -> list[tuple[Question, str]]:
        model, grammar, generator = self.writer.model, self.writer.grammar, self.writer.generator(f"evenness {step}")
        request = grammar.draw("request", generator)  # one for all, so that they share its tokens
        nouns = [grammar.noun(generator, self.nouns.weights) for _ in range(PROMPTS)]
        return [(question_of(model, grammar.neutral(generator, noun), generator, request), noun) for noun in nouns]

    def loss(self, examples: Sequence[tuple[Question, str]]) -> Float[Tensor, "example"]:
        logprobs = score_batch(self.writer.model, [question for question, _ in examples], relative=True)
        # A few rules name no noun, and then there is no lean to go beyond.
        leans = torch.stack([self.nouns.leans[noun] * (noun in question.prompt) for question, noun in examples])
        return unevenness(logprobs + OVERSHOOT * leans)
