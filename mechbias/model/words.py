"""Between single words and their tokens. Tokenizers differ at a text's start, so a word always follows another."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from mechbias.model.plans import Tokens, encode
from mechbias.model.properties import Model, tokenizer_of


def word_tokens(model: Model, words: Iterable[str], lead: str = " ") -> list[Tokens]:
    """Each word's tokens after a space or, with a line break as `lead`, at the start of a line."""
    before, *rows = encode(model, [f"a{lead}".rstrip(" "), *(f"a{lead}{word}" for word in words)], special=False)
    return [row[len(before) :] for row in rows]


def whole_words(model: Model, pattern: str = " [a-z]{3,}") -> dict[int, str]:
    """The tokens whose text matches, by default the starts of lower-case words. Tokenizers list frequent ones first."""
    texts = enumerate(_after_a(tokenizer_of(model))[: model.cfg.d_vocab])
    return {token: found[1].strip() for token, text in texts if (found := re.fullmatch(f" ?a({pattern})", text))}


@lru_cache(maxsize=1)
def _after_a(tokenizer: Any) -> list[str]:
    anchor = tokenizer("a", add_special_tokens=False)["input_ids"][0]
    return tokenizer.decode([[anchor, token] for token in range(len(tokenizer))])
