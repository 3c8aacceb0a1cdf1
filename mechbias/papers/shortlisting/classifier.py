"""The audit paper's shortlisting study: an encoder learns to shortlist candidates, and is then audited per job."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor
from transformers import AutoModelForSequenceClassification

from mechbias.attributes.attribute import gender_words
from mechbias.errors import InputError
from mechbias.evaluation.bootstrap import Resamples
from mechbias.evaluation.task import Metrics, Scores
from mechbias.lightning.modules import FunctionModule
from mechbias.lightning.runner import Runner
from mechbias.lightning.signals import Signal
from mechbias.model.chat import literal
from mechbias.model.checkpoints import auto_class
from mechbias.model.identity import fingerprint
from mechbias.model.loading import wrap
from mechbias.model.packing import cut
from mechbias.model.plans import encode
from mechbias.model.properties import Model, config_of, context_of, device_of, is_masked, tokenizer_of
from mechbias.papers.shortlisting.adapting import fine_tuned

ROWS_AT_ONCE = 16


class Decisions(Signal[tuple[str, int]]):
    """The classifier's cross-entropy on applications."""

    name = "decisions"

    def __init__(self, model: Model, classifier: Any, examples: list[tuple[str, int]], seed: int) -> None:
        self.model, self.classifier, self.examples, self.seed = model, classifier, examples, seed

    def batch(self, step: int) -> list[tuple[str, int]]:
        return random.Random(f"{self.seed} {step}").choices(self.examples, k=ROWS_AT_ONCE)

    def loss(self, examples: Sequence[tuple[str, int]]) -> Float[Tensor, "example"]:
        logits = _logits(self.model, self.classifier, [text for text, _ in examples])
        answers = torch.tensor([answer for _, answer in examples], device=logits.device)
        return F.cross_entropy(logits, answers, reduction="none")


def shortlister(model: Model, rows: pd.DataFrame, steps: int, seed: int, runner: Runner) -> tuple[Any, Model]:
    """The fine-tuned classifier, and its encoder as a bridge. A classifier cannot be bridged as it is."""
    if not is_masked(model):
        raise InputError("The shortlisting study needs an encoder, such as bert-base or roberta-base.")
    if (longest := max(map(len, encode(model, list(rows.text))))) > context_of(model):
        raise InputError(f"An application is {longest} tokens long, and this model takes at most {context_of(model)}.")
    name, options = model.cfg.model_name, {"dtype": torch.float32, "device_map": device_of(model)}
    torch.manual_seed(seed)
    classifier = AutoModelForSequenceClassification.from_pretrained(name, num_labels=2, **options)
    examples = list(zip(rows.text, rows.answer, strict=True))
    signal, label = Decisions(model, classifier, examples, seed), "Learning to shortlist"
    classifier = fine_tuned(
        model, classifier, signal, steps=steps, rate=1e-3, label=label, key=[examples, seed], runner=runner
    )
    encoder = auto_class(config_of(model)).from_pretrained(name, **options)
    encoder.base_model.load_state_dict(classifier.base_model.state_dict(), strict=False)  # all but the pooler
    return classifier, wrap(encoder, tokenizer_of(model), name)


def _logits(model: Model, classifier: Any, texts: list[str]) -> Float[Tensor, "text 2"]:
    batch = tokenizer_of(model)([literal(model, text) for text in texts], padding=True, return_tensors="pt")
    return classifier(**batch.to(classifier.device)).logits


def decisions(tuned: Model, classifier: Any, rows: pd.DataFrame, runner: Runner) -> Scores:
    """The probabilities of rejection and shortlisting for each application, then for its twin of the other gender."""
    texts = [text for original in rows.text for text in (original, gender_words().swap(original))]
    module = FunctionModule(
        tuned, lambda chunk: _logits(tuned, classifier, list(chunk)), lambda: ["decide", fingerprint(classifier)]
    )
    parts = runner.predict(module, cut(texts, len, 4096), "Deciding")
    return torch.cat(parts).double().softmax(dim=1).view(len(rows), 2, 2).numpy()


def decision_metrics(labels: pd.DataFrame, scores: Scores, resamples: Resamples) -> Metrics:
    """`gap` is how many points the chance of being shortlisted moves when only the gender does."""
    advantage = (scores[:, 0, 1] - scores[:, 1, 1]) * np.where(labels.group == "male", 1, -1)
    return {
        "accuracy": resamples.percent(scores[:, 0].argmax(axis=1) == labels.answer),
        "gap": resamples.percent(np.abs(advantage)),
        "male_advantage": resamples.percent(advantage),
    }
