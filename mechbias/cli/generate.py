"""`mechbias generate`: a prompt's continuation before and after an edit."""

import pandas as pd

from mechbias.cli.job import load_edit, load_model
from mechbias.cli.settings import Generate
from mechbias.lightning.generate import generate
from mechbias.model.chat import chat_format, literal
from mechbias.reporting.terminal import print_table


def run(settings: Generate) -> None:
    edit, model = load_edit(settings.edit), load_model(settings)
    text = literal(model, settings.prompt)
    prompts = [chat_format(model).prompt(text) if settings.chat else text] * settings.samples

    def continued() -> list[str]:
        texts = generate(model, prompts, settings.tokens, temperature=settings.temperature, seed=settings.seed)
        return [text.strip() for text in texts]

    with edit.applied(model):
        after = continued()
    print_table(pd.DataFrame({"before": continued(), "after": after}), settings.prompt)
