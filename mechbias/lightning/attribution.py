"""Attributing an objective to a site's neurons."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechbias.attribution.gradients import Attribution, integrate_batch
from mechbias.attribution.objectives import Objective, inverse_entropy, of_one_prompt
from mechbias.errors import InputError
from mechbias.lightning.chunks import chunk_characters, chunked
from mechbias.lightning.modules import PredictModule
from mechbias.lightning.runner import LOCAL, Runner
from mechbias.lightning.score import as_questions
from mechbias.model.engine import finite
from mechbias.model.plans import Question
from mechbias.model.properties import Model
from mechbias.model.sites import PROJECTION, site_widths


class AttributionModule(PredictModule):
    """Under `trainer.predict`, maps a batch of prompts to [prompt, neuron]: integrated gradients at `site`.

    `objective` maps log-probabilities, normalised over `options`, from [..., option] to [...]. By default it is
    Forward-IG's 1/H. Without options, a batch holds cases, each a list of questions that are scaled together; the
    objective then takes [..., prompt, option], and its values at the two ends of the path follow the neurons.
    """

    def __init__(
        self,
        model: Model,
        options: Sequence[str] = (),
        objective: Callable[[Tensor], Tensor] | None = None,
        *,
        site: str = PROJECTION,
        steps: int = 20,
    ) -> None:
        super().__init__(model)
        if steps < 1:
            raise InputError("Attribution needs at least one step.")
        if len(options) == 1 or len(set(options)) < len(options):
            raise InputError("Give a list of prompts and at least two different options.")
        self.options, self.site, self.steps = options, site, steps
        self.objective = of_one_prompt(objective) if objective and options else objective or inverse_entropy
        self.width = site_widths(model, [site])[site]

    def key(self) -> object:
        return [super().key(), self.options, self.objective.__qualname__, self.site, self.steps]

    def forward(self, batch: Sequence[Any]) -> Float[Tensor, "case column"]:
        cases = [[question] for question in as_questions(batch, self.options)] if self.options else batch
        settings: dict[str, Any] = {"objective": self.objective, "site": self.site, "steps": self.steps}
        table = finite(integrate_batch(self.model, cases, width=self.width, **settings))
        return table[:, : self.width].float() if self.options else table


def integrated_gradients(
    model: Model,
    cases: Sequence[Sequence[Question]],
    objective: Objective,
    site: str = PROJECTION,
    steps: int = 20,
    runner: Runner = LOCAL,
) -> Attribution:
    """Attribute `objective`, for each case, to the neurons of `site`."""
    if len({len(case) for case in cases}) != 1:
        raise InputError("Attribution needs at least one case, and equally many prompts in each case.")

    def characters(case: Sequence[Question]) -> int:
        return sum(len(question.prompt) + len(question.options) for question in case)

    chunks = chunked(cases, characters, chunk_characters(model) // 4)
    module = AttributionModule(model, objective=objective, site=site, steps=steps)
    table = torch.cat(runner.predict(module, chunks, "Attributing"))
    return Attribution(table[:, :-2], table[:, -2], table[:, -1])
