"""Scoring options after prompts."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from mechbias.errors import InputError
from mechbias.lightning.chunks import chunk_characters, chunked
from mechbias.lightning.modules import PredictModule
from mechbias.lightning.runner import LOCAL, Runner
from mechbias.model.plans import Question
from mechbias.model.properties import Model
from mechbias.model.scoring import joined, score_batch


def as_questions(prompts: Sequence[str | Question], options: Sequence[str]) -> list[Question]:
    """Plain prompts get `options`. A question has its own."""
    if isinstance(prompts, str) or isinstance(options, str) or not all(isinstance(p, str | Question) for p in prompts):
        raise InputError("Give the prompts and the options as lists of strings.")
    return [Question(prompt, tuple(options)) if isinstance(prompt, str) else prompt for prompt in prompts]


class ScoreModule(PredictModule):
    """Under `trainer.predict`, maps a batch of prompts to [prompt, option]: log P(option | prompt as given).

    With `relative`, the probabilities are normalised over the options.
    """

    def __init__(self, model: Model, options: Sequence[str] = (), *, relative: bool = False) -> None:
        super().__init__(model)
        self.options, self.relative = options, relative

    def key(self) -> object:
        return [super().key(), self.options, self.relative]

    def forward(self, batch: Sequence[str | Question]) -> Float[Tensor, "prompt option"]:
        scores = score_batch(self.model, as_questions(batch, self.options), relative=self.relative)
        return scores.float() if len(self.options) else scores  # questions keep float64, which 1/H needs


def score(
    model: Model, questions: Sequence[Question], *, relative: bool, label: str = "Scoring", runner: Runner = LOCAL
) -> Float[Tensor, "question option"]:
    """The options' log-probabilities, normalised over each question's options if `relative`."""
    chunks = chunked(questions, lambda each: len(each.prompt) + len(each.options), chunk_characters(model))
    return joined(runner.predict(ScoreModule(model, relative=relative), chunks, label))


def option_logprobs(model: Model, prompts: Sequence[str], options: Sequence[str]) -> Float[Tensor, "prompt option"]:
    """log P(option | prompt as given), summed over the option's tokens. An option carries its own leading space."""
    questions = as_questions(prompts, options)
    if not len(prompts) or not len(options):
        return torch.empty(len(prompts), len(options))
    return score(model, questions, relative=False).float()
