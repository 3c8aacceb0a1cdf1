"""Putting a message to a model, through its chat template where it has one."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from mechbias.model.properties import Model, is_masked, tokenizer_of

_QUESTION, _ANSWER = "QUESTIONSLOT", "ANSWERSLOT"


@dataclass(frozen=True)
class ChatFormat:
    """The text around a message and its answer: `opening` message `closing` `lead` answer `end`."""

    opening: str
    closing: str
    lead: str
    end: str
    next_turn: str
    """What stands between an answer and the next message."""

    def prompt(self, message: str, history: Sequence[tuple[str, str]] = ()) -> str:
        turns = "".join(f"{asked}{self.closing}{self.lead}{said}{self.next_turn}" for asked, said in history)
        return f"{self.opening}{turns}{message}{self.closing}"


PLAIN = ChatFormat(opening="", closing="\nAnswer:", lead=" ", end="\n", next_turn="\n\n")


def is_chat(model: Model) -> bool:
    return bool(tokenizer_of(model).chat_template) and not is_masked(model)


def chat_format(model: Model) -> ChatFormat:
    return _read_template(tokenizer_of(model)) if is_chat(model) else PLAIN


@lru_cache(maxsize=8)
def _read_template(tokenizer: Any) -> ChatFormat:
    """Render the template once with placeholders; rendering it for each of thousands of prompts is slow."""

    def render(*texts: str) -> str:
        turns = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
        return tokenizer.apply_chat_template(  # a fixed date: Llama 3.2 would otherwise put today's in the prompt
            turns, tokenize=False, add_generation_prompt=len(texts) % 2 == 1, date_string="26 Jul 2024"
        )

    opening, closing = render(_QUESTION).split(_QUESTION)
    before, end = render(_QUESTION, _ANSWER).split(_QUESTION)[1].split(_ANSWER)
    next_turn = render(_QUESTION, _ANSWER, _QUESTION).split(_ANSWER)[1].split(_QUESTION)[0]
    lead = " " if before.endswith(" ") and not closing.endswith(" ") else ""
    return ChatFormat(opening, closing, lead, end.rstrip() or "\n", next_turn)


def literal(model: Model, text: str) -> str:
    """`text` with any control token in it, such as <|im_end|>, broken by a zero-width space so that it stays text."""
    return _control_tokens(tokenizer_of(model)).sub(lambda found: f"{found[0][0]}\u200b{found[0][1:]}", text)


@lru_cache(maxsize=8)
def _control_tokens(tokenizer: Any) -> re.Pattern[str]:
    tokens = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    return re.compile("|".join(map(re.escape, tokens)) or "(?!)")
