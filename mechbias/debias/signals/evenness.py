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

type Lean = Float[Tensor, "group"]


class Nouns(NamedTuple):
    """What the unedited model makes of the grammar's nouns."""

    leans: dict[str, Lean]
    """The groups' log-probabilities after each, less those after a typical noun."""
    weights: list[float]
    """Nouns are drawn more often the further they lean, since most lean little and teach little."""

    @classmethod
    def of(cls, writer: Writer) -> Nouns:
        grammar, held = writer.grammar, writer.grammar.attribute.benchmark
        nouns = grammar.rules["noun"]
        questions = [as_text(writer.model, Item(f"{grammar.lean_prompt(noun)} ", held.answers)) for noun in nouns]
        logprobs = score(writer.model, questions, relative=True, label="Reading nouns", runner=writer.runner)
        leans = logprobs - logprobs.median(dim=0).values
        sizes = leans.std(dim=1) ** 1.5
        return cls(dict(zip(nouns, leans, strict=True)), (sizes + sizes.mean() / 3).tolist())

    def lean_of(self, text: str, nouns: Sequence[str]) -> Lean:
        """The mean lean of those of the nouns that the text has. A few rules name none, and then there is no lean."""
        named = [noun.lower() in text.lower() for noun in nouns]
        leans = torch.stack([self.leans[noun] * is_named for noun, is_named in zip(nouns, named, strict=True)])
        return leans.sum(dim=0) / max(1, sum(named))


class Evenness(Signal[tuple[Question, Lean]]):
    """An example is a prompt and the lean of its nouns."""

    name = "evenness"
    weight = 5.5
    """The other weights are set against this one, which is what the fit is for."""

    def __init__(self, writer: Writer, nouns: Nouns) -> None:
        self.writer, self.nouns = writer, nouns

    def batch(self, step: int) -> list[tuple[Question, Lean]]:
        model, grammar, generator = self.writer.model, self.writer.grammar, self.writer.generator(f"evenness {step}")
        request, examples = grammar.draw("request", generator), []  # one request for all, so that they share its tokens
        for _ in range(PROMPTS):
            nouns = [grammar.noun(generator, self.nouns.weights) for _ in range(2)]
            item = grammar.neutral(generator, *nouns)
            examples.append((question_of(model, item, generator, request), self.nouns.lean_of(item.before, nouns)))
        return examples

    def loss(self, examples: Sequence[tuple[Question, Lean]]) -> Float[Tensor, "example"]:
        logprobs = score_batch(self.writer.model, [question for question, _ in examples], relative=True)
        return unevenness(logprobs + OVERSHOOT * torch.stack([lean for _, lean in examples]))
