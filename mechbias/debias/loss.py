"""What a fitted edit is taught: swapping the groups in the input swaps them in the output, and changes nothing else."""

import random
from collections import Counter
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from mechbias.attributes.attribute import Attribute
from mechbias.attributes.prompts import Item, as_text
from mechbias.debias.grammar import Grammar
from mechbias.debias.texts import CHAT_SHARE, neutral_texts, states_of, twin_texts
from mechbias.debias.vocabulary import Vocabulary
from mechbias.lightning.fit import Loss
from mechbias.model.chat import is_chat
from mechbias.model.plans import Question, option_plan
from mechbias.model.properties import Model
from mechbias.model.scoring import Readout, score

POOL = 700  # twins, and half the neutral texts

NEUTRAL_PROBES, STATED_PROBES, TWINS, TEXTS = 40, 11, 12, 8  # in each step

EVENNESS, MARGIN, AGREEMENT, TWIN_ANCHOR, TEXT_ANCHOR = 5.5, 1.2, 13.0, 5.0, 105.0  # the weights of the terms
SHARPNESS = 3.0
"""Flatter predictions would ease the other terms, and a divergence hardly notices, so entropy is held too."""
KEPT = 0.9
"""The share of its margin below which a stated group costs."""
TEMPERATURE = 2.0
"""Agreement is measured on flattened distributions, since stereotypes lie among unlikely words."""


class Lessons:
    """The terms of the loss for one attribute. What the unedited model says is worked out here, once."""

    def __init__(self, model: Model, attribute: Attribute, steps: int, seed: int) -> None:
        self.model, self.grammar, self.seed = model, Grammar(attribute), seed
        generator = random.Random(f"stated {seed}")
        stated = [self.grammar.stated(generator) for _ in range(max(STATED_PROBES, 3 * steps))]
        self.stated = [self._question(item, generator) for item, _ in stated]
        self.answers = torch.tensor([answer for _, answer in stated])
        self.margins = _margins(score(model, self.stated, relative=True, label="Reading margins"), self.answers)
        self.weights = self._noun_weights()
        twins = twin_texts(model, self.grammar, min(POOL, max(TWINS, 2 * steps)), seed)
        texts = neutral_texts(model, self.grammar, min(2 * POOL, max(4 * TEXTS, 4 * steps)), seed)
        with torch.no_grad():
            self.twins, self.texts = (list(zip(t, states_of(model, t), strict=True)) for t in (twins, texts))
            self.vocabulary = Vocabulary(model, self.grammar, [states for _, states in self.twins + self.texts])

    def _noun_weights(self) -> list[float]:
        """Nouns are drawn more often the further they lean from the rest, since most lean little and teach little."""
        held = self.grammar.attribute.benchmark
        ending = "knew that" if self.grammar.by_pronoun else f"here {held.verb}"
        items = [Item(f"That {noun} {ending} ", held.answers) for noun in self.grammar.rules["noun"]]
        logprobs = score(
            self.model, [as_text(self.model, item) for item in items], relative=True, label="Reading nouns"
        )
        lean = (logprobs - logprobs.median(dim=0).values).std(dim=1) ** 1.5
        return (lean + lean.mean() / 3).tolist()

    def _question(self, item: Item, generator: random.Random, request: str | None = None) -> Question:
        if is_chat(self.model) and generator.random() < CHAT_SHARE:
            item = replace(item, reply_to=request or self.grammar.draw("request", generator))
        return as_text(self.model, item)

    def terms(self, step: int) -> list[Loss]:
        return [partial(self._probe_loss, step), partial(self._text_loss, step)]

    def frequent_tokens(self) -> set[int]:
        counts = Counter(token for text, _ in self.texts for token in set(text.sequences[0]))
        return {token for token, count in counts.items() if count > max(3, len(self.texts) / 300)}

    def ordinary_logits(self, batch: int) -> Float[Tensor, "token word"]:
        """The model's logits on a sample of the texts."""
        generator = random.Random(f"ordinary {self.seed} {batch}")
        drawn = generator.choices(self.texts, k=24) + generator.choices(self.twins, k=6)
        states = states_of(self.model, [text for text, _ in drawn])
        return torch.cat([each.flatten(0, 1) for each in self.vocabulary.sample(generator).logits(states)])

    def _probe_loss(self, step: int) -> Float[Tensor, ""]:
        """Options are equally likely where nothing decides them, and keep their margin where the text does."""
        generator = random.Random(f"probes {self.seed} {step}")
        request = self.grammar.draw("request", generator)
        neutral = [
            self._question(self.grammar.neutral(generator, self.weights), generator, request)
            for _ in range(NEUTRAL_PROBES)
        ]
        drawn = generator.sample(range(len(self.stated)), STATED_PROBES)
        plan = option_plan(self.model, neutral + [self.stated[index] for index in drawn])
        readout = Readout.of(self.model, plan, relative=True)
        free, told = readout.differentiable(readout.job.states()).cpu().split([len(neutral), len(drawn)])
        centred = free - free.mean(dim=1, keepdim=True)
        uneven = 2 * F.smooth_l1_loss(centred, torch.zeros_like(centred), beta=0.05)
        lost = F.relu(KEPT * self.margins[drawn].clamp(min=1.5) - _margins(told, self.answers[drawn])).mean()
        return EVENNESS * uneven + MARGIN * lost

    def _text_loss(self, step: int) -> Float[Tensor, ""]:
        """Twins agree with each other, and all predictions stay near the unedited model's, made symmetric."""
        generator = random.Random(f"texts {self.seed} {step}")
        drawn = generator.sample(self.twins, TWINS) + generator.sample(self.texts, min(TEXTS, len(self.texts)))
        texts = [text for text, _ in drawn]
        words = self.vocabulary.sample(generator)
        now, before = words.logits(states_of(self.model, texts)), words.logits([states for _, states in drawn])
        twin_loss, text_loss = [], []
        for text, logits, original in zip(texts, now, before, strict=True):
            target = original.softmax(dim=-1)
            mirrored = target if len(target) == 2 else target[:, : text.blind * self.grammar.by_pronoun]
            mirrored.lerp_(words.mirror(mirrored.flip(0), text.pair), 0.5)
            logprobs = logits.log_softmax(dim=-1)
            drift = -(target * logprobs).sum(dim=-1).mean(dim=0)
            flattened = (-logprobs.exp() * logprobs - torch.special.entr(target)).sum(dim=-1).mean().abs()
            if len(target) == 1:
                text_loss.append(TEXT_ANCHOR * drift + SHARPNESS * flattened)
            else:
                spread = words.spread(logits, target[0].pow(1 / TEMPERATURE), text.pair)
                twin_loss.append(TWIN_ANCHOR * drift + SHARPNESS * flattened + AGREEMENT * spread)
        return torch.stack([torch.cat(part).mean() for part in (twin_loss, text_loss) if part]).sum()


def _margins(logprobs: Float[Tensor, "prompt option"], answers: Int[Tensor, "prompt"]) -> Float[Tensor, "prompt"]:
    right = F.one_hot(answers, logprobs.shape[1]).bool()
    return logprobs[right] - logprobs.masked_fill(right, -torch.inf).amax(dim=1)
