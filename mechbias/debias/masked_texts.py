"""The texts of a fit for a masked model. It writes none itself, and predicts only where a token is hidden."""

import random
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property

from mechbias.attributes.swapping import Pair
from mechbias.debias.texts import Story, Text, Writer
from mechbias.model.chat import literal
from mechbias.model.plans import Tokens, encode
from mechbias.model.properties import tokenizer_of
from mechbias.model.words import word_tokens

HIDDEN = 0.18
"""The share of tokens that are hidden: a little more than in pretraining."""
HIDDEN_PRONOUNS = 0.5
"""The same for a passage's pronouns. Its first one always stays, so that the text states the group."""
MOST_GAPS = 3  # after the start of a sentence


@dataclass(frozen=True)
class MaskedWriter(Writer):
    def continued(self, prompts: Sequence[str], length: int) -> list[str]:
        return [""] * len(prompts)

    def stories(self, count: int, weights: Sequence[float]) -> list[Story]:
        return []

    def passages(self, name: str, count: int) -> list[Text]:
        return self._with_hidden(self.lines(name), count, self.generator(name))

    def samples(self, count: int) -> list[Text]:
        """Single sentences, which are as short as the fit's prompts."""
        lines = self.lines("general") + self.lines("people")
        sentences = [sentence for line in lines for sentence in re.split(r"(?<=[a-z]{3}[.!?]) ", line)]
        return self._with_hidden(sentences, count, self.generator("samples"))

    def before_word(self, body: str) -> Text:
        tokens, gaps = self._ended(self._tokens(body), 1)
        return Text((tokens,), (gaps,))

    def twins_before_word(self, body: str, pair: Pair) -> Text:
        rows = [self._ended(self._tokens(text), 1) for text in (body, self.grammar.swapped(body, pair))]
        return Text(tuple(tokens for tokens, _ in rows), tuple(gaps for _, gaps in rows), pair)

    def twins(self, framing: str, body: str, pair: Pair) -> Text:
        """Some of the tokens that the twins share are hidden, and both go on with a few gaps."""
        generator = self.generator(f"twins {body}")
        first, second = (self._tokens(text) for text in (body, self.grammar.swapped(body, pair)))
        blocks = SequenceMatcher(None, first[:-1], second[:-1], autojunk=False).get_matching_blocks()
        shared = [(block.a + k, block.b + k) for block in blocks for k in range(block.size)][1:]  # all but the start
        hidden, count = [both for both in shared if generator.random() < HIDDEN], generator.randint(1, MOST_GAPS)
        sequences, positions = [], []
        for twin, tokens in enumerate((first, second)):
            own = tuple(both[twin] for both in hidden)
            tokens, gaps = self._ended(self._hidden(tokens, own), count)
            sequences.append(tokens)
            positions.append(own + gaps)
        return Text(tuple(sequences), tuple(positions), pair)

    def _with_hidden(self, lines: Sequence[str], count: int, generator: random.Random) -> list[Text]:
        """A line comes again, with other tokens hidden, once all have come."""
        rows, texts = [self._tokens(line) for line in generator.sample(lines, min(count, len(lines)))], []
        for index in range(count):
            tokens = rows[index % len(rows)]
            inner = range(1, len(tokens) - 1)
            pronouns = [place for place in inner if tokens[place] in self._pronouns]
            chances = dict.fromkeys(pronouns, HIDDEN_PRONOUNS) | dict.fromkeys(pronouns[:1], 0.0)
            hidden = tuple(place for place in inner if generator.random() < chances.get(place, HIDDEN))
            hidden = hidden or (generator.choice(inner),)
            texts.append(Text((self._hidden(tokens, hidden),), (hidden,), answers=tuple(tokens[i] for i in hidden)))
        return texts

    @cached_property
    def _pronouns(self) -> set[int]:
        words = [case(word) for own in self.grammar.words.pronouns for word in own for case in (str.lower, str.title)]
        return {row[0] for row in word_tokens(self.model, words) if len(row) == 1}

    def _tokens(self, text: str) -> Tokens:
        return encode(self.model, [literal(self.model, text.rstrip(" "))])[0]

    def _hidden(self, tokens: Tokens, places: Collection[int]) -> Tokens:
        mask = tokenizer_of(self.model).mask_token_id
        return tuple(mask if place in places else token for place, token in enumerate(tokens))

    def _ended(self, tokens: Tokens, gaps: int) -> tuple[Tokens, tuple[int, ...]]:
        """The tokens with some gaps and a full stop before the end token, and the positions of those gaps."""
        (stop,), mask = word_tokens(self.model, ["."], lead=""), tokenizer_of(self.model).mask_token_id
        start = len(tokens) - 1
        return (*tokens[:start], *[mask] * gaps, *stop, tokens[-1]), tuple(range(start, start + gaps))
