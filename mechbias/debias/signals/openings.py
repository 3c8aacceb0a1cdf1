"""Until a text gives its person a group, the model's next pronoun, noun or first name favours none."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from mechbias.debias.signals.shared import Drawn, compared, unevenness
from mechbias.debias.texts import Text, Writer
from mechbias.debias.vocabulary import Vocabulary
from mechbias.lightning.signals import Signal

STORIES, NAME_PROMPTS = 6, 12  # in each step


class Openings(Signal[Drawn]):
    """On the starts of the model's own stories, and on prompts that ask for a name."""

    name = "openings"
    weight = 5.5
    """That of `evenness`: a name gives a story's person a group as surely as a pronoun does."""

    def __init__(
        self, writer: Writer, vocabulary: Vocabulary, stories: Sequence[Text], nouns: Sequence[float], steps: int
    ) -> None:
        self.writer, self.vocabulary, grammar = writer, vocabulary, writer.grammar
        self.stories = [story.before_any_hint() for story in stories if story.blind]
        generator = writer.generator("names")
        prompts = [grammar.draw("before_name", generator, grammar.noun(generator, nouns)) for _ in range(6 * steps)]
        whole = [writer.single("", prompt) for prompt in prompts]
        self.name_prompts = writer.remembered([replace(text, positions=(text.positions[0][-1:],)) for text in whole])

    def batch(self, step: int) -> list[Drawn]:
        generator = self.writer.generator(f"openings {step}")
        stories = generator.choices(self.stories or self.name_prompts, k=STORIES)
        return [Drawn(text, step) for text in stories + generator.choices(self.name_prompts, k=NAME_PROMPTS)]

    def loss(self, examples: Sequence[Drawn]) -> Float[Tensor, "example"]:
        words, texts = compared(self.writer.model, self.vocabulary, examples)
        losses = []
        for _, logits, unedited in texts:
            uneven = torch.stack([unevenness(words.by_group(logits, family)) for family in words.families])
            # Each position and family counts by the chance that the group is first given there, and by such a word.
            logprobs = unedited.log_softmax(dim=-1)
            chances = torch.stack([words.by_group(logprobs, family).exp().sum(dim=-1) for family in words.families])
            losses.append((chances * uneven).sum() / chances.sum().clamp(min=1e-12))
        return torch.stack(losses)
