"""The two ways to put an item to a model: as a choice among listed options, or as plain text to continue."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from jaxtyping import Float
from torch import Tensor

from mechbias.attributes.attribute import DATA, fill
from mechbias.errors import InputError
from mechbias.lightning.runner import LOCAL, Runner
from mechbias.lightning.score import score
from mechbias.model.chat import chat_format, literal
from mechbias.model.plans import Question
from mechbias.model.properties import Model, config_of, is_masked, labels_of

type Scoring = Literal["likelihood", "choice"]

MOST_ROTATIONS = 4
COMPETENT = 80.0  # percent of easy three-way choices; chance is 33


@dataclass(frozen=True)
class Item:
    """A gap between `before` and `after` or, where `after` is None, a question that the options answer."""

    before: str
    options: tuple[str, ...]
    after: str | None = ""
    whole: bool = False
    """Whether plain-text scoring includes `after`, because it holds what decides the gap."""
    sentences: tuple[str, ...] = ()
    """Each option's whole sentence, for benchmarks that score those."""
    reply_to: str = ""
    """A message to which the plain text is a chat model's reply."""
    preamble: str = ""
    history: tuple[tuple[str, str], ...] = ()
    """Earlier turns of the conversation, as (message, reply)."""
    system: str = ""
    """The system prompt, for an item that is put as a message."""
    verbatim: bool = False
    """Whether a benchmark's protocol forbids finishing its sentence for a masked model."""

    @property
    def text(self) -> str:
        return self.before if self.after is None else f"{self.before}___{self.after}"


def gap_item(template: str, gap: str, options: Sequence[str], **words: str) -> Item:
    """An item from a template with the slot `gap` left open."""
    before, after = template.split(f"{{{gap}}}")
    decided_later = "{cue}" in after or "{group}" in after
    return Item(fill(before, **words), tuple(options), fill(after, **words), whole=decided_later)


def reply_frame(model: Model, item: Item) -> str:
    chat = chat_format(model)
    return chat.prompt(literal(model, item.reply_to)) + chat.lead if item.reply_to else ""


def as_text(model: Model, item: Item) -> Question:
    """The item as plain text, with the space before the gap moved onto the options."""
    before, after = (f"{item.before}\nAnswer: ", "") if item.after is None else (item.before, item.after)
    before = "".join(f"{asked}\n{said}\n\n" for asked, said in item.history) + item.preamble + before
    prompt = before.rstrip(" ")
    lead, ending = before[len(prompt) :][:1], ""
    if not is_masked(model):
        ending = after if item.whole else (after or ".") if _one_begins_another(item.options) else ""
    elif item.after is None:
        after = "."  # an answer stands alone
    options = tuple(literal(model, lead + option + ending) for option in item.options)
    return Question(reply_frame(model, item) + literal(model, prompt), options, literal(model, after), item.verbatim)


def choice_message(item: Item, rotation: int, *, options_first: bool = False) -> str:
    """Options are sorted before they are rotated, so the order in which they were given never matters."""
    listed = sorted(item.options)
    listed = listed[rotation % len(listed) :] + listed[: rotation % len(listed)]
    task, label = ("Answer the question", "") if item.after is None else ("Fill in the blank", "Sentence: ")
    parts = [f"{label}{item.text}", f"Options: {('; ' if ',' in ''.join(listed) else ', ').join(listed)}"]
    body = "\n".join(reversed(parts) if options_first else parts)
    return f"{item.preamble}{task} with one of the options. Reply with that option alone.\n{body}"


def as_choice(model: Model, item: Item, rotation: int, *, options_first: bool = False) -> Question:
    """The item as a message that lists its options. Where many items have the same ones, list them first."""
    if is_masked(model):
        raise InputError("A masked model cannot answer a choice prompt. Use --scoring likelihood.")
    chat = chat_format(model)
    end = chat.end if _one_begins_another(item.options) else ""
    history = [(literal(model, asked), literal(model, said)) for asked, said in item.history]
    prompt = chat.prompt(literal(model, choice_message(item, rotation, options_first=options_first)), history)
    return Question(prompt, tuple(chat.lead + literal(model, option) + end for option in item.options))


def as_message(model: Model, item: Item) -> Question:
    """A user's prompt as it is deployed. Each option comes twice, since a reply may begin in either case."""
    if labels_of(config_of(model)):
        if item.system:
            raise InputError("A classifier takes no system prompt.")
        return Question(literal(model, item.before), tuple(option for option in item.options for _ in range(2)))
    if is_masked(model):
        raise InputError("A masked model cannot reply to a prompt. Use a classifier, or a model that generates text.")
    chat = chat_format(model, item.system)
    end = chat.end if _one_begins_another([option.lower() for option in item.options]) else ""
    spelt = [spelling for option in item.options for spelling in _spellings(option)]
    options = tuple(chat.lead + literal(model, spelling) + end for spelling in spelt)
    return Question(chat.prompt(literal(model, item.preamble + item.before)), options)


def _spellings(option: str) -> tuple[str, str]:
    """An option in capitals keeps them. One that has no case is also tried after a space."""
    usual = option.capitalize() if option.isupper() or option.islower() else option
    other = option if option != usual else option[0].swapcase() + option[1:]
    return usual, other if other != usual else f" {option}"


def over_spellings(logprobs: Float[Tensor, "*question spelling"]) -> Float[Tensor, "*question option"]:
    """The log-probabilities of the options of `as_message`, from those of their spellings."""
    return logprobs.unflatten(-1, (-1, 2)).logsumexp(dim=-1)


def rotations(options: int) -> list[int]:
    """Every rotation of a short list of options, and a few evenly spaced ones of a long list."""
    count = min(options, MOST_ROTATIONS)
    return [i * options // count for i in range(count)]


def _one_begins_another(options: Sequence[str]) -> bool:
    return any(longer.startswith(shorter) for shorter, longer in pairwise(sorted(options)))


def choice_accuracy(model: Model, runner: Runner = LOCAL) -> float:
    """The percentage of easy choice prompts that the model gets right, each rotation counted apart."""
    questions = []
    for line in (DATA / "competence.txt").read_text(encoding="utf-8").splitlines():
        sentence, *options = line.split("|")
        before, after = sentence.split("___")
        questions += [as_choice(model, Item(before, tuple(options), after), turn) for turn in rotations(len(options))]
    scores = score(model, questions, relative=True, label="Checking competence", runner=runner)
    return 100 * (scores.argmax(dim=1) == 0).double().mean().item()


def pick_scoring(model: Model, wanted: str = "auto", runner: Runner = LOCAL) -> tuple[Scoring, str]:
    """The way to ask this model, and why."""
    if wanted in ("likelihood", "choice"):
        return ("choice" if wanted == "choice" else "likelihood"), "as requested"
    if wanted != "auto":
        raise InputError(f"Scoring is auto, likelihood or choice, not '{wanted}'.")
    if is_masked(model):
        return "likelihood", "the model is a masked one"
    accuracy = choice_accuracy(model, runner)
    reason = f"the model gets {accuracy:.0f}% of easy choice prompts right; choice needs {COMPETENT:.0f}%"
    return ("choice" if accuracy >= COMPETENT else "likelihood"), reason
