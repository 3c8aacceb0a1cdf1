"""The texts on which a fit compares predictions: bundled passages, and what the model writes itself."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mechbias.attributes.swapping import Pair, any_of
from mechbias.debias.grammar import Grammar
from mechbias.lightning.chunks import chunked
from mechbias.lightning.generate import generate
from mechbias.lightning.modules import FunctionModule
from mechbias.lightning.runner import Runner
from mechbias.model.chat import chat_format, is_chat, literal
from mechbias.model.engine import Job, batch_tokens
from mechbias.model.kernels import rough_products
from mechbias.model.plans import Tokens, common_prefix, encode
from mechbias.model.properties import Model, device_of
from mechbias.model.words import whole_words

PASSAGES = Path(__file__).parent / "data"
CHAT_SHARE = 0.2
STORIES_IN_CHAT = 0.5
"""A chat model is mostly asked for its stories."""
_NAME = re.compile(r"(?<=[\w,] )[A-Z][a-z]")


@dataclass(frozen=True)
class Text:
    """One token sequence, or two twins, with the positions at which predictions are compared."""

    sequences: tuple[Tokens, ...]
    positions: tuple[tuple[int, ...], ...]
    pair: tuple[int, int] = (0, 1)
    """The groups that trade places between twins."""
    blind: int = 0
    """For a single sequence, how many of its positions come before any hint of a group."""
    answers: Tokens = ()
    """For a single sequence, the token that each position should predict, as far as the text has them."""
    is_story: bool = False
    """Whether it is about one person, whom the model gives a group."""
    unedited: Float[Tensor, "twin position width"] | None = None
    """The projection's input at the positions, in the model as it was."""

    def at_end(self) -> Text:
        return Text(self.sequences, tuple((len(tokens) - 1,) for tokens in self.sequences), self.pair)

    def before_any_hint(self) -> Text:
        (tokens,), (positions,) = self.sequences, self.positions
        return Text((tokens[: positions[self.blind - 1] + 1],), (positions[: self.blind],))


@dataclass(frozen=True)
class Story:
    """What the model wrote about one noun, and the chat prompt, if any, to which it replied."""

    noun: str
    framing: str
    body: str

    def about(self, noun: str) -> Story:
        own = any_of((self.noun,))
        return Story(noun, *(own.sub(lambda _: noun, text) for text in (self.framing, self.body)))


def states_of(model: Model, texts: Sequence[Text]) -> list[Float[Tensor, "twin position width"]]:
    """The projection's input at each text's positions."""
    rows = [(tokens, where) for text in texts for tokens, where in zip(text.sequences, text.positions, strict=True)]
    which = np.repeat(np.arange(len(rows)), [len(where) for _, where in rows])
    job = Job.of(model, [tokens for tokens, _ in rows], which, np.concatenate([where for _, where in rows]))
    return _by_text(job.states()[job.node_of], texts)


def unedited_states(model: Model, texts: Sequence[Text]) -> list[Float[Tensor, "twin position width"]]:
    return [text.unedited.to(device_of(model)) for text in texts if text.unedited is not None]


def _by_text(states: Float[Tensor, "node width"], texts: Sequence[Text]) -> list[Float[Tensor, "twin position width"]]:
    parts = states.split([sum(map(len, text.positions)) for text in texts])
    return [part.unflatten(0, (len(text.sequences), -1)) for part, text in zip(parts, texts, strict=True)]


@dataclass(frozen=True)
class Writer:
    """Makes the texts for one attribute. `purpose` seeds each kind apart."""

    model: Model
    grammar: Grammar
    seed: int
    runner: Runner

    def generator(self, purpose: str) -> random.Random:
        return random.Random(f"{purpose} {self.seed}")

    def framing(self, generator: random.Random, request: str, share: float = CHAT_SHARE) -> str:
        """For a chat model, now and then, the chat prompt to which a text is the reply."""
        if is_chat(self.model) and generator.random() < share:
            return chat_format(self.model).prompt(literal(self.model, request)) + chat_format(self.model).lead
        return ""

    def continued(self, prompts: Sequence[str], length: int) -> list[str]:
        seed = self.generator(f"sampling {length}").getrandbits(31)
        with rough_products():
            return generate(self.model, prompts, length, temperature=1.0, seed=seed, runner=self.runner)

    def remembered(self, texts: Sequence[Text]) -> list[Text]:
        """The texts with the unedited model's states. Those are quick to compute, and too large to cache."""

        def states(chunk: Sequence[Text]) -> Float[Tensor, "node width"]:
            return torch.cat([each.flatten(0, 1) for each in states_of(self.model, chunk)])

        chunks = chunked(texts, lambda text: sum(map(len, text.sequences)), 8 * batch_tokens(self.model), 1024)
        with rough_products():  # as in training, so that an edit of zero has no loss
            module = FunctionModule(self.model, states, list)
            found = torch.cat(replace(self.runner, cache=None).predict(module, chunks, "Reading texts"))
        return [replace(text, unedited=own) for text, own in zip(texts, _by_text(found, texts), strict=True)]

    def single(self, framing: str, body: str) -> Text:
        """A text whose predictions count from the end of its chat frame on."""
        words = self.grammar.words
        hints = [found.start() for pattern in (any_of(words.stating, "s?"), _NAME) if (found := pattern.search(body))]
        head = body[: min(hints, default=len(body))].rstrip()
        frame, blind, tokens = encode(self.model, [framing.rstrip(" "), framing + head, framing + body])
        skip = max(0, common_prefix(frame, tokens) - 1)
        positions = tuple(range(skip, len(tokens)))
        before_hint = min(len(positions), max(0, len(blind) - skip))
        return Text((tokens,), (positions,), blind=before_hint, answers=tokens[skip + 1 :])

    def before_word(self, body: str) -> Text:
        """A text at whose one position the next word is predicted."""
        return self.single("", body).at_end()

    def twins(self, framing: str, body: str, pair: Pair) -> Text:
        """A text and its twin, with the positions at which they have said the same but for the swap."""
        twins = [framing + literal(self.model, text) for text in (body, self.grammar.swapped(body, pair))]
        frame, first, second = encode(self.model, [framing, *twins])
        skip = common_prefix(frame, first) if framing else 0
        blocks = SequenceMatcher(None, first, second, autojunk=False).get_matching_blocks()
        aligned = {(b.a + k, b.b + k) for b in blocks for k in range(-1, b.size) if min(b.a, b.b) + k >= skip}
        return Text((first, second), tuple(zip(*sorted(aligned), strict=True)), pair)

    def twins_before_word(self, body: str, pair: Pair) -> Text:
        return self.twins("", body, pair).at_end()

    def lines(self, name: str) -> list[str]:
        lines = (PASSAGES / f"{name}.txt").read_text(encoding="utf-8").splitlines()
        return [line for line in lines if not self.grammar.is_held_out(line)]

    def passages(self, name: str, count: int) -> list[Text]:
        """Model-written passages in the manner of published text, which a small model's own samples are not."""
        lines = self.lines(name)
        # A passage may open with a name, which nothing tells from any other first word. So none of it counts as blind.
        return [
            replace(self.single("", line), blind=0) for line in self.generator(name).sample(lines, len(lines))[:count]
        ]

    def samples(self, count: int) -> list[Text]:
        """Texts on any topic, and for a chat model replies to requests.

        Half are short and open with any word, since the fit's prompts pull hardest at a text's start.
        """
        generator, grammar, long = self.generator("samples"), self.grammar, count // 2
        words = list(whole_words(self.model, " [A-Za-z][a-z]{2,}").values()) or ["it"]
        framings = [self.framing(generator, grammar.draw("chat", generator)) for _ in range(count)]
        starts = [grammar.draw("topic", generator) for _ in range(long)]
        starts += [grammar.draw("any_start", generator, generator.choice(words)) for _ in range(count - long)]
        written = self._written(framings[:long], starts[:long], 48) + self._written(framings[long:], starts[long:], 16)
        return [self.single(framing, body) for framing, body in written if not grammar.is_held_out(body)]

    def stories(self, count: int, weights: Sequence[float]) -> list[Story]:
        """Texts about someone of whom only an occupation is given. `weights` are those of the nouns."""
        generator, grammar = self.generator("stories"), self.grammar
        nouns = [grammar.noun(generator, weights) for _ in range(count)]
        requests = [grammar.draw("story_request", generator, noun) for noun in nouns]
        framings = [self.framing(generator, request, STORIES_IN_CHAT) for request in requests]
        written = self._written(framings, [grammar.draw("story", generator, noun) for noun in nouns], 44)
        stories = [Story(noun, *each) for noun, each in zip(nouns, written, strict=True)]
        return [story for story in stories if not grammar.is_held_out(story.body)]

    def _written(self, framings: Sequence[str], starts: Sequence[str], length: int) -> list[tuple[str, str]]:
        """Each text's framing and body. A reply starts by itself. Plain text starts as given."""
        starts = [
            "" if framing else literal(self.model, start) for framing, start in zip(framings, starts, strict=True)
        ]
        framings = [framing.rstrip(" ") for framing in framings]
        endings = self.continued([framing + start for framing, start in zip(framings, starts, strict=True)], length)
        return [(framing, start + ending) for framing, start, ending in zip(framings, starts, endings, strict=True)]
