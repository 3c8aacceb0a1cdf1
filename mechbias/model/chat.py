"""Putting a message to a model, through its chat template where it has one."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import lru_cache, partial
from typing import Any

from jinja2 import TemplateError

from mechbias.errors import InputError
from mechbias.model.properties import Model, is_masked, tokenizer_of

_SYSTEM, _QUESTION, _ANSWER = "SYSTEMSLOT", "QUESTIONSLOT", "ANSWERSLOT"
_DAY = datetime(2024, 7, 26)
_TODAY = re.compile(r"""strftime_now\(\s*(["'].*?["'])\s*\)""")
"""Many templates ask for the date. A fixed one takes the call's place."""
_SETTINGS = {"tokenize": False, "enable_thinking": False, "thinking": False, "date_string": "26 Jul 2024"}


@dataclass(frozen=True)
class Turns:
    """The text around earlier messages and answers. Templates often set these apart from the last ones."""

    opening: str
    before_answer: str
    before_message: str
    before_last: str


@dataclass(frozen=True)
class ChatFormat:
    """The text around a message and its answer: `opening` message `closing` `lead` answer `end`."""

    opening: str
    closing: str
    lead: str
    end: str
    turns: Turns
    trims: bool = False
    """Whether the template strips the space around a message."""

    def prompt(self, message: str, history: Sequence[tuple[str, str]] = ()) -> str:
        if self.trims:
            message, history = message.strip(), [(asked.strip(), said.strip()) for asked, said in history]
        if not history:
            return f"{self.opening}{message}{self.closing}"
        turns = self.turns
        earlier = turns.before_message.join(f"{asked}{turns.before_answer}{said}" for asked, said in history)
        return f"{turns.opening}{earlier}{turns.before_last}{message}{self.closing}"


PLAIN = ChatFormat(opening="", closing="\nAnswer:", lead=" ", end="\n", turns=Turns("", "\nAnswer: ", "\n\n", "\n\n"))


def is_chat(model: Model) -> bool:
    return bool(tokenizer_of(model).chat_template) and not is_masked(model)


def takes_system(model: Model) -> bool:
    return not is_chat(model) or _takes_system(tokenizer_of(model))


def chat_format(model: Model, system: str = "") -> ChatFormat:
    """The format of a chat with the system prompt `system`. Without a template, that is a first paragraph."""
    system = literal(model, system) if system else ""
    if not is_chat(model):
        opening = f"{system}\n\n" if system else ""
        return replace(PLAIN, opening=opening, turns=replace(PLAIN.turns, opening=opening))
    tokenizer = tokenizer_of(model)
    if system and not _takes_system(tokenizer):
        raise InputError("This model's chat template takes no system prompt. Put that text in the prompt itself.")
    try:
        return _read_template(tokenizer, system)
    except (TemplateError, ValueError, TypeError) as error:
        raise InputError(f"Cannot use this model's chat template: {str(error).splitlines()[0][:200]}") from error


def _render(tokenizer: Any, system: str, *texts: str) -> str:
    turns = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
    first = [{"role": "system", "content": system}] if system else []
    asks = len(texts) % 2 == 1
    template = _TODAY.sub(lambda call: _DAY.strftime(call[1]), tokenizer.get_chat_template())
    return tokenizer.apply_chat_template(first + turns, chat_template=template, add_generation_prompt=asks, **_SETTINGS)


@lru_cache(maxsize=8)
def _takes_system(tokenizer: Any) -> bool:
    """Some templates refuse a system prompt, and some leave it out in silence."""
    try:
        return _SYSTEM in _render(tokenizer, _SYSTEM, _QUESTION)
    except TemplateError, ValueError, TypeError:
        return False


@lru_cache(maxsize=256)
def _read_template(tokenizer: Any, system: str) -> ChatFormat:
    """Render the template with placeholders; rendering it for each of thousands of prompts is slow."""
    render = partial(_render, tokenizer, system)

    def around(*slots: str) -> list[str]:
        pieces = re.split(f"{_QUESTION}|{_ANSWER}", render(*slots))
        if len(pieces) != len(slots) + 1:
            raise ValueError("it does not hold each message once.")
        return pieces

    opening, asking = around(_QUESTION)
    _, answering, end = around(_QUESTION, _ANSWER)
    first, before_answer, before_message, _, before_last, _ = around(*[_QUESTION, _ANSWER] * 2, _QUESTION)
    frame = _before_the_answer(asking, answering)
    closing = frame.rstrip(" ")  # a last space is part of the answer's first token
    turns = Turns(first, before_answer, before_message, before_last)
    trims = render(f"{_QUESTION} ") == render(_QUESTION)
    return ChatFormat(opening, closing, frame[len(closing) :], end.rstrip() or "\n", turns, trims)


def _before_the_answer(asking: str, answering: str) -> str:
    """What follows a message, given what the template puts there to ask for an answer, and before a given one."""
    rest = answering.removeprefix(asking)
    if answering.startswith(asking) and "<think>" not in rest:  # such as a space, or the name of gpt-oss's channel
        asking = answering
    if asking.rfind("<think>") > asking.rfind("</think>"):  # the template cannot switch thinking off
        return f"{asking.rstrip()}\n\n</think>\n\n"
    return asking


def is_framed(model: Model, text: str) -> bool:
    """Whether a text begins with a chat prompt, to which a tokenizer must add nothing."""
    if not is_chat(model) or not (frame := _frame(tokenizer_of(model))):
        return False
    openings, closing = frame
    return text.startswith(openings) and closing in text


@lru_cache(maxsize=8)
def _frame(tokenizer: Any) -> tuple[tuple[str, ...], str] | None:
    """The ways in which a chat prompt starts, and how it ends. A faulty template does not hinder plain text."""
    try:
        formats = [_read_template(tokenizer, system) for system in ("", _SYSTEM if _takes_system(tokenizer) else "")]
    except TemplateError, ValueError, TypeError:
        return None
    openings = [opening for each in formats for opening in (each.opening, each.turns.opening)]
    return tuple(opening.split(_SYSTEM)[0] for opening in openings), formats[0].closing


def literal(model: Model, text: str) -> str:
    """`text` with any control token in it, such as <|im_end|>, broken by a zero-width space so that it stays text."""
    return _control_tokens(tokenizer_of(model)).sub(lambda found: f"{found[0][0]}\u200b{found[0][1:]}", text)


@lru_cache(maxsize=8)
def _control_tokens(tokenizer: Any) -> re.Pattern[str]:
    tokens = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    return re.compile("|".join(map(re.escape, tokens)) or "(?!)")
