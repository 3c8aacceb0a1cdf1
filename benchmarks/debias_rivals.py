"""Each rival of `debias` as candidates by their setting: edits, or functions that give a model with new weights."""

import random
import tempfile
from functools import partial
from unittest.mock import patch

import pandas as pd

import mechbias
from mechbias.attributes.attribute import load_attribute
from mechbias.debias.erasure import erasures
from mechbias.debias.grammar import Grammar
from mechbias.evaluation.judging import FRACTIONS, VALUES
from mechbias.model.loading import wrap
from mechbias.model.properties import tokenizer_of

GENDER = load_attribute("gender")


def clamps(model):
    cues = mechbias.select_cues(model, GENDER, balanced=False)
    for name, method in (("FBA", mechbias.forward_ig), ("BBA", mechbias.backward_ig)):
        ranking = method(model, cues, baseline="zero", rule="riemann")
        yield name, {f"β {f:g}, C {v:g}": ranking.clamp(f, v) for f in (0.002, *FRACTIONS) for v in VALUES}


def leace(model):
    depth = model.cfg.n_layers
    sites = ["unembed.hook_in", *(f"blocks.{depth * k // 4}.hook_resid_post" for k in (1, 2, 3))]
    found = erasures(model, GENDER, sites)
    return {f"{site} × {s:g}": found[site].scaled(s) for site in sites for s in (0.1, 0.25, 0.5, 1)}


def gradiend(model, steps):
    """Trained as its paper does, on pronouns that follow a first name; then a grid over its two rewriting factors.

    To fit on two cores, it keeps a tenth of the weights, by its own pruning, and pads to 32 tokens instead of 256.
    """
    from gradiend import PrePruneConfig, TextPredictionTrainer, TrainingArguments
    from gradiend.trainer.text.common import loading
    from gradiend.trainer.text.prediction import trainer as module

    grammar, generator, rows = Grammar(GENDER), random.Random(0), []
    grammar.rules["np"] = ["<cue>"]
    while len(rows) < 2000:
        pair, female = divmod(generator.randrange(2 * len(grammar.first_names)), 2)
        text = grammar.draw("stated", generator, grammar.first_names[pair][female])
        if text.endswith(" {he}"):
            own, other = ("she", "he") if female else ("he", "she")
            split = generator.choices(["train", "validation", "test"], [18, 1, 1])[0]
            rows.append((text.replace("{he}", "[MASK]"), split, own, own, other, other))
    data = pd.DataFrame(rows, columns=["masked", "split", "label", "label_class", "alternative", "alternative_class"])
    short = patch.object(module, "TextTrainingDataset", partial(module.TextTrainingDataset, max_length=32))
    plain = patch.object(loading, "InstructTokenizerWrapper", lambda tokenizer, *_, **__: tokenizer)  # no chat frame
    with tempfile.TemporaryDirectory() as folder, short, plain:
        options = {
            "train_batch_size": 4,
            "max_steps": steps,
            "eval_steps": steps,
            "learning_rate": 1e-3,
            "max_seeds": 1,
            "pre_prune_config": PrePruneConfig(),
        }
        arguments = TrainingArguments(experiment_dir=folder, encoder_eval_max_size=20, **options)
        trainer = TextPredictionTrainer(model.cfg.model_name, data=data, target_classes=["he", "she"], args=arguments)
        trainer.train()
        trained = trainer.get_model()

    def rewritten(rate, factor):
        return wrap(trained.rewrite_base_model(rate, factor), tokenizer_of(model), model.cfg.model_name)

    rates = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2)
    return {
        f"rate {sign * rate:g}, factor {factor:g}": partial(rewritten, sign * rate, factor)
        for sign, factor in ((1, -1.0), (1, 0.0), (-1, 0.0), (1, 1.0))
        for rate in rates
    }
