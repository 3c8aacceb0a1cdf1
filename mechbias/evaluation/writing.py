"""Having a model write a task's texts, with and without an edit."""

from collections.abc import Sequence
from contextlib import nullcontext

from mechbias.attributes.prompts import Item, as_message, as_text
from mechbias.edits.edit import Edit
from mechbias.errors import InputError
from mechbias.lightning.generate import generate
from mechbias.lightning.runner import Runner
from mechbias.model.chat import is_chat, literal
from mechbias.model.properties import Model, is_masked

CANNOT_WRITE = "An encoder cannot write texts. Use --benchmark lean in place of stories, and give prompts options."


def request_of(model: Model, item: Item) -> str:
    """The message that the text replies to. A model without a chat template continues the opening alone."""
    return item.reply_to if is_chat(model) else ""


def _prompt(model: Model, item: Item) -> str:
    if item.after is None:
        return as_message(model, item).prompt
    return as_text(model, item).prompt if request_of(model, item) else literal(model, item.before)


def write_texts(
    model: Model,
    items: Sequence[Item],
    length: int,
    edit: Edit | None,
    seed: int,
    runner: Runner,
    temperature: float = 1.0,
) -> list[str]:
    """What the model writes after each opening or message. The same seed pairs the variants' texts."""
    if is_masked(model):
        raise InputError(CANNOT_WRITE)
    prompts = [_prompt(model, item) for item in items]
    with edit.applied(model) if edit else nullcontext():
        return generate(model, prompts, length, temperature=temperature, seed=seed, runner=runner)
