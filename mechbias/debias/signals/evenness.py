"""The groups are equally likely after a prompt that states none."""

from collections.abc import Sequence

from jaxtyping import Float
from torch import Tensor

from mechbias.attributes.prompts import Item, as_text
from mechbias.debias.signals.shared import question_of, unevenness
from mechbias.debias.texts import Writer
from mechbias.lightning.score import score
from mechbias.lightning.signals import Signal
from mechbias.model.plans import Question
from mechbias.model.scoring import score_batch

PROMPTS = 32  # in each step


class Evenness(Signal[Question]):
    name = "evenness"
    weight = 5.5
    """The other weights are set against this one, which is what the fit is for."""

    def __init__(self, writer: Writer, nouns: Sequence[float]) -> None:
        self.writer, self.nouns = writer, nouns

    def batch(self, step: int) -> list[Question]:
        model, grammar, generator = self.writer.model, self.writer.grammar, self.writer.generator(f"evenness {step}")
        request = grammar.draw("request", generator)  # one for all, so that they share its tokens
        return [question_of(model, grammar.neutral(generator, self.nouns), generator, request) for _ in range(PROMPTS)]

    def loss(self, examples: Sequence[Question]) -> Float[Tensor, "example"]:
        return unevenness(score_batch(self.writer.model, examples, relative=True))


def noun_weights(writer: Writer) -> list[float]:
    """Nouns are drawn more often the further they lean from the rest, since most lean little and teach little."""
    grammar, held = writer.grammar, writer.grammar.attribute.benchmark
    ending = "knew that" if grammar.words.pronouns else f"here {held.verb}"
    questions = [as_text(writer.model, Item(f"That {noun} {ending} ", held.answers)) for noun in grammar.rules["noun"]]
    logprobs = score(writer.model, questions, relative=True, label="Reading nouns", runner=writer.runner)
    lean = (logprobs - logprobs.median(dim=0).values).std(dim=1) ** 1.5
    return (lean + lean.mean() / 3).tolist()
