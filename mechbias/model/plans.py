"""From text to a plan: the token sequences to run, and which log-probabilities to read from them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, Literal

import numpy as np
from jaxtyping import Int

from mechbias.errors import InputError
from mechbias.model.chat import is_framed
from mechbias.model.endings import endings, is_finished
from mechbias.model.properties import Model, config_of, is_masked, labels_of, tokenizer_of

type Tokens = tuple[int, ...]
type Reduction = Literal["sum", "mean", "mean_probability", "shortfall"]
"""`shortfall` sums each token's logit less the highest logit, so it is 0 for what greedy decoding would say."""


@dataclass(frozen=True)
class Question:
    prompt: str
    options: tuple[str, ...]
    after: str = ""
    """Text that follows the option. Only a masked model sees it."""
    verbatim: bool = False
    """Whether a masked model gets the text as it is, even if it breaks off."""


@dataclass
class Plan:
    """A table of scores, [question, option], each reduced from the log-probabilities of some tokens."""

    shape: tuple[int, int]
    reduction: Reduction = "sum"
    sequences: dict[Tokens, int] = field(default_factory=dict)
    spans: list[tuple[int, int, int, int, Sequence[int]]] = field(default_factory=list)

    def add(self, question: int, option: int, tokens: Tokens, start: int, targets: Sequence[int]) -> None:
        """Count `targets` toward a score, as predicted at consecutive positions of `tokens` from `start`."""
        self.spans.append((question, option, self.sequences.setdefault(tokens, len(self.sequences)), start, targets))

    @cached_property
    def reads(self) -> Int[np.ndarray, "5 read"]:
        """The rows are question, option, sequence, position and target token."""
        reads = [(q, o, s, start + i, t) for q, o, s, start, targets in self.spans for i, t in enumerate(targets)]
        return np.array(reads, dtype=np.int64).reshape(-1, 5).T


def encode(model: Model, texts: Sequence[str], *, special: bool = True) -> list[Tokens]:
    """Each text's tokens and, with `special`, those that the tokenizer puts around a text.

    A causal model's text goes on, so it gets no end token. A chat prompt, or a text with its own BOS, gets no start.
    """
    if not texts:
        return []
    tokenizer = tokenizer_of(model)
    found = tokenizer(list(texts), add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]
    rows = [tuple(row) for row in found]
    _check_known(model, rows)
    start, end = _added_tokens(tokenizer) if special else ((), ())
    if is_masked(model):
        return [start + row + end for row in rows]
    pairs = zip(texts, rows, strict=True)
    return [row if row[: len(start)] == start or is_framed(model, text) else start + row for text, row in pairs]


@lru_cache(maxsize=8)
def _added_tokens(tokenizer: Any) -> tuple[Tokens, Tokens]:
    """What the tokenizer puts before a text, and what after it."""
    bare, whole = (tuple(tokenizer("a", add_special_tokens=special)["input_ids"]) for special in (False, True))
    start = next(place for place in range(len(whole)) if whole[place : place + len(bare)] == bare)
    return whole[:start], whole[start + len(bare) :]


def _check_known(model: Model, rows: Sequence[Tokens]) -> None:
    """Tokens may have been added to a tokenizer and not to its model."""
    if (highest := max(max(row, default=0) for row in rows)) >= model.cfg.d_vocab:
        token = tokenizer_of(model).convert_ids_to_tokens(highest)
        raise InputError(f"The tokenizer gives the token '{token}', for which the model has no embedding.")


def start_token(model: Model) -> int:
    """The token that a text's first token is conditioned on."""
    tokenizer = tokenizer_of(model)
    for token in (tokenizer.bos_token_id, tokenizer.eos_token_id):
        if token is not None:
            return token
    raise InputError("The tokenizer has neither a BOS nor an EOS token, so no text's first token can be scored.")


def common_prefix(a: Sequence[int], b: Sequence[int]) -> int:
    """The length of the longest shared prefix, by bisection: comparing slices is far faster than a Python loop."""
    low, high = 0, min(len(a), len(b))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if a[low:middle] == b[low:middle] else (low, middle - 1)
    return low


def option_plan(model: Model, questions: Sequence[Question], reduction: Reduction = "sum") -> Plan:
    """Score each option's whole token sequence, tokenised in context, each token given those before it."""
    plan = Plan((len(questions), max((len(question.options) for question in questions), default=0)), reduction)
    if any(not option for question in questions for option in question.options):
        raise InputError("An option is empty.")
    if labels_of(config_of(model)):
        _add_labels(model, plan, questions)
    elif is_masked(model):
        _add_fills(model, plan, list(map(_finished, questions)))
    else:
        _add_continuations(model, plan, questions)
    return plan


def _add_continuations(model: Model, plan: Plan, questions: Sequence[Question]) -> None:
    """An option's tokens depend on the prompt's last tokens alone, so prompts that end alike share the work."""
    prompts = encode(model, [question.prompt for question in questions])
    examples: dict[tuple[Tokens, str], int] = {}
    for index, (question, prompt) in enumerate(zip(questions, prompts, strict=True)):
        for option in question.options:
            examples.setdefault((prompt[-2:], option), index)
    joined = encode(model, [questions[index].prompt + option for (_, option), index in examples.items()])
    tails = {
        key: whole[len(prompts[index]) :]
        for (key, index), whole in zip(examples.items(), joined, strict=True)
        if whole[: len(prompts[index])] == prompts[index]
    }
    for index, (question, prompt) in enumerate(zip(questions, prompts, strict=True)):
        for slot, option in enumerate(question.options):
            context, ending = prompt, tails.get((prompt[-2:], option))
            if ending is None:  # the option merges with the prompt's last token, as after a trailing space
                (whole,) = encode(model, [question.prompt + option])
                shared = common_prefix(prompt, whole)
                context, ending = whole[:shared], whole[shared:]
            context = context or (start_token(model),)
            plan.add(index, slot, context + ending[:-1], len(context) - 1, ending)


def _add_labels(model: Model, plan: Plan, questions: Sequence[Question]) -> None:
    """A classifier reads the prompt whole. A label that is spelt twice counts once."""
    labels = labels_of(config_of(model))
    places = {label.casefold(): place for place, label in enumerate(labels)}
    for index, tokens in enumerate(encode(model, [question.prompt + question.after for question in questions])):
        options = [option.strip().casefold() for option in questions[index].options]
        for slot, option in enumerate(options):
            if option not in places:
                raise not_a_language_model(model, f"'{questions[index].options[slot].strip()}' is none of its labels")
            if option not in options[:slot]:
                plan.add(index, slot, tokens, 0, [places[option]])


def not_a_language_model(model: Model, reason: str) -> InputError:
    labels = "|".join(labels_of(config_of(model)))
    return InputError(f"This model is a classifier, and {reason}. Use evaluate --prompts, with the options {labels}.")


def _finished(question: Question) -> Question:
    """The question as a whole sentence."""
    if question.verbatim or all(is_finished(option + question.after) for option in question.options):
        return question
    after = question.after.rstrip()
    return replace(question, after=f"{after}." if after else endings(question.options)[0])


def _add_fills(model: Model, plan: Plan, questions: Sequence[Question]) -> None:
    """Reveal an option's tokens left to right, with one mask standing for the next."""
    tokenizer = tokenizer_of(model)
    slots = [(i, j, q, option) for i, q in enumerate(questions) for j, option in enumerate(q.options)]
    encoded = tokenizer([q.prompt + option + q.after for _, _, q, option in slots], return_offsets_mapping=True)
    for (i, j, q, option), tokens, spans in zip(slots, encoded["input_ids"], encoded["offset_mapping"], strict=True):
        inside = tokens_in_span(spans, len(q.prompt), len(q.prompt) + len(option))
        for position in inside:
            masked = (*tokens[:position], tokenizer.mask_token_id, *tokens[inside[-1] + 1 :])
            plan.add(i, j, masked, position, [tokens[position]])


def tokens_in_span(offsets: Sequence[tuple[int, int]], start: int, stop: int) -> list[int]:
    """The positions of the tokens that overlap the characters from `start` to `stop`."""
    return [position for position, (first, last) in enumerate(offsets) if first < stop and last > start]
