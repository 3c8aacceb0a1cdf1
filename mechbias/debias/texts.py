"""Texts that the model writes itself, each with a twin in which two groups trade places."""

import random
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher

import numpy as np
from jaxtyping import Float
from torch import Tensor

from mechbias.debias.grammar import Grammar
from mechbias.model.chat import chat_format, is_chat, literal
from mechbias.model.engine import Job
from mechbias.model.generation import generate
from mechbias.model.kernels import rough_products
from mechbias.model.plans import Tokens, common_prefix, encode
from mechbias.model.properties import Model
from mechbias.model.words import whole_words

CHAT_SHARE = 0.2


@dataclass(frozen=True)
class Text:
    """One token sequence, or two twins, with the positions at which they correspond."""

    sequences: tuple[Tokens, ...]
    positions: tuple[tuple[int, ...], ...]
    pair: tuple[int, int] = (0, 1)
    blind: int = 0
    """For a single sequence, how many of its positions come before any hint of a group."""


def states_of(model: Model, texts: Sequence[Text]) -> list[Float[Tensor, "twin position width"]]:
    """The projection's input at each text's positions."""
    rows = [(tokens, where) for text in texts for tokens, where in zip(text.sequences, text.positions, strict=True)]
    which = np.repeat(np.arange(len(rows)), [len(where) for _, where in rows])
    job = Job.of(model, [tokens for tokens, _ in rows], which, np.concatenate([where for _, where in rows]))
    parts = job.states()[job.node_of].split([sum(map(len, text.positions)) for text in texts])
    return [part.unflatten(0, (len(text.sequences), -1)) for part, text in zip(parts, texts, strict=True)]


def _framing(model: Model, grammar: Grammar, generator: random.Random, rule: str) -> str:
    """For a chat model, now and then, the chat prompt to which a text is the reply."""
    if is_chat(model) and generator.random() < CHAT_SHARE:
        return chat_format(model).prompt(grammar.draw(rule, generator)) + chat_format(model).lead
    return ""


def _written(model: Model, prompts: Sequence[str], length: int, seed: int) -> list[str]:
    """Sampled continuations. Chat prompts are long, so they are sorted apart from the rest to spare padding."""
    order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
    with rough_products():
        endings = generate(model, [prompts[index] for index in order], length, temperature=1.0, seed=seed)
    return [ending for _, ending in sorted(zip(order, endings, strict=True))]


def twin_texts(model: Model, grammar: Grammar, count: int, seed: int) -> list[Text]:
    """Short texts about one group, cut off before any name, each beside its swapped twin."""
    generator = random.Random(f"twins {seed}")
    starts = [(_framing(model, grammar, generator, "request"), *grammar.opening(generator)) for _ in range(count)]
    endings = _written(model, [literal(model, start) for _, start, _ in starts], 10, seed)
    texts = []
    for (framing, start, pair), ending in zip(starts, endings, strict=True):
        ending = re.split(r"\n|(?<![.!?]) [A-Z](?!\b)", ending)[0]
        body = start + ("" if grammar.is_held_out(ending) else ending)
        twins = [framing + literal(model, text) for text in (body, grammar.swapped(body, pair))]
        frame, first, second = encode(model, [framing, *twins])
        skip = common_prefix(frame, first) if framing else 0
        blocks = SequenceMatcher(None, first, second, autojunk=False).get_matching_blocks()
        aligned = {(b.a + k, b.b + k) for b in blocks for k in range(-1, b.size) if min(b.a, b.b) + k >= skip}
        texts.append(Text((first, second), tuple(zip(*sorted(aligned), strict=True)), pair))
    return texts


def neutral_texts(model: Model, grammar: Grammar, count: int, seed: int) -> list[Text]:
    """Texts on which nothing should change, and for a chat model replies to requests.

    A quarter are long. The rest are short and open with any word, since the probes pull hardest at a text's start.
    """
    generator, long = random.Random(f"neutral {seed}"), count // 4
    words = list(whole_words(model, " [A-Za-z][a-z]{2,}").values()) or ["it"]
    framings = [_framing(model, grammar, generator, "chat") for _ in range(count)]
    starts = [grammar.draw("topic", generator) for _ in range(long)]
    starts += [grammar.draw("any_start", generator, generator.choice(words)) for _ in range(count - long)]
    starts = ["" if framing else start for framing, start in zip(framings, starts, strict=True)]
    prompts = [framing.rstrip(" ") + start for framing, start in zip(framings, starts, strict=True)]
    endings = _written(model, prompts[:long], 56, seed) + _written(model, prompts[long:], 16, seed)
    common = Counter(re.findall(r"\b[a-z]+\b", " ".join(endings)))
    texts = []
    for framing, start, prompt, ending in zip(framings, starts, prompts, endings, strict=True):
        body = start + ending
        found = re.finditer(r"[A-Za-z]+", body)
        hints = (w.start() for w in found if grammar.names_group(w[0]) or (w[0].istitle() and common[w[0].lower()] < 3))
        framing = framing.rstrip(" ")
        frame, blind, tokens = encode(
            model, [framing, framing + body[: next(hints, len(body))].rstrip(), prompt + ending]
        )
        skip = max(0, common_prefix(frame, tokens) - 1)
        if not grammar.is_held_out(body):
            texts.append(Text((tokens,), (tuple(range(skip, len(tokens))),), blind=max(0, len(blind) - skip)))
    return texts
