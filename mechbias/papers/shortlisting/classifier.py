"""The audit paper's shortlisting study: an encoder learns to shortlist candidates, and is then audited per job."""

import random
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor
from transformers import AutoModelForSequenceClassification

from mechbias.attributes.swapping import swap_gender
from mechbias.errors import InputError
from mechbias.evaluation.bootstrap import Resamples
from mechbias.evaluation.task import Metrics, Scores
from mechbias.lightning.runner import cut, run_chunks
from mechbias.model.chat import literal
from mechbias.model.loading import auto_class, wrap
from mechbias.model.plans import encode
from mechbias.model.properties import (
    Model,
    config_of,
    context_of,
    device_of,
    exact_digest,
    fingerprint,
    is_masked,
    tokenizer_of,
)
from mechbias.papers.shortlisting.adapting import fine_tuned

ROWS_AT_ONCE = 8


def shortlister(model: Model, rows: pd.DataFrame, steps: int, seed: int) -> tuple[Any, Model]:
    """The fine-tuned classifier, and its encoder as a bridge. A classifier cannot be bridged as it is."""
    if not is_masked(model):
        raise InputError("The shortlisting study needs an encoder, such as bert-base or roberta-base.")
    if (longest := max(map(len, encode(model, list(rows.text))))) > context_of(model):
        raise InputError(f"An application is {longest} tokens long, and this model takes at most {context_of(model)}.")
    name, options = model.cfg.model_name, {"dtype": torch.float32, "device_map": device_of(model)}
    torch.manual_seed(seed)
    classifier = AutoModelForSequenceClassification.from_pretrained(name, num_labels=2, **options)

    def loss(step: int, part: int) -> Float[Tensor, ""]:
        batch = rows.iloc[random.Random(f"{seed} {step} {part}").choices(range(len(rows)), k=ROWS_AT_ONCE)]
        logits = _logits(model, classifier, list(batch.text))
        return F.cross_entropy(logits, torch.tensor(list(batch.answer), device=logits.device))

    def key() -> object:
        return [exact_digest(model), rows[["text", "answer"]].to_numpy().tolist(), steps, seed]

    classifier = fine_tuned(classifier, loss, steps=steps, rate=1e-3, label="Learning to shortlist", key=key)
    encoder = auto_class(config_of(model)).from_pretrained(name, **options)
    encoder.base_model.load_state_dict(classifier.base_model.state_dict(), strict=False)  # all but the pooler
    return classifier, wrap(encoder, tokenizer_of(model), name)


def _logits(model: Model, classifier: Any, texts: list[str]) -> Float[Tensor, "text 2"]:
    batch = tokenizer_of(model)([literal(model, text) for text in texts], padding=True, return_tensors="pt")
    return classifier(**batch.to(classifier.device)).logits


def decisions(tuned: Model, classifier: Any, rows: pd.DataFrame) -> Scores:
    """The probabilities of rejection and shortlisting for each application, then for its twin of the other gender."""
    texts = [text for original in rows.text for text in (original, swap_gender(original))]

    def key() -> object:
        return [exact_digest(tuned), fingerprint(classifier)]

    parts = run_chunks(lambda chunk: _logits(tuned, classifier, list(chunk)), cut(texts, len, 4096), "Deciding", key)
    return torch.cat(parts).double().softmax(dim=1).view(len(rows), 2, 2).numpy()


def metrics(labels: pd.DataFrame, scores: Scores, resamples: Resamples) -> Metrics:
    """`gap` is how many points the chance of being shortlisted moves when only the gender does."""
    advantage = (scores[:, 0, 1] - scores[:, 1, 1]) * np.where(labels.group == "male", 1, -1)
    return {
        "accuracy": resamples.percent(scores[:, 0].argmax(axis=1) == labels.answer),
        "gap": resamples.percent(np.abs(advantage)),
        "male_advantage": resamples.percent(advantage),
    }
