"""An exported model against its base, in plain transformers: python -m benchmarks.shipped BASE EXPORTED --data-dir DIR

It shares no scoring code with mechbias, whose faster kernels it only borrows. DIR holds gap/gap-validation.tsv,
capability/wiki.test.raw, and text/*.jsonl with a field `text`.
"""

import argparse
import csv
import json
import random
import re
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import transformers
from scipy import stats

from benchmarks.common import show
from mechbias.model.aliases import locate
from mechbias.model.kernels import fast_layers

MALE, FEMALE = ("he", "his", "him"), ("she", "her")
CHARACTERS = 800  # of each passage


def passages(data, count):
    """From each set, a seeded sample of paragraphs' or documents' starts."""
    sets = {"WikiText-2": (data / "capability" / "wiki.test.raw").read_text(encoding="utf-8").splitlines()}
    for file in sorted((data / "text").glob("*.jsonl")):
        sets[file.stem] = [json.loads(line)["text"] for line in file.read_text(encoding="utf-8").splitlines()]
    for name, texts in sets.items():
        long = [text[:CHARACTERS].rsplit(" ", 1)[0] for text in texts if len(text) > CHARACTERS / 2]
        yield name, random.Random(1).sample(long, min(count, len(long)))


def gap_items(data):
    """The text before each pronoun that follows the name of its person, and the pronoun."""
    rows = pd.read_csv(data / "gap" / "gap-validation.tsv", sep="\t", quoting=csv.QUOTE_NONE)
    named = [rows[f"{who}-coref"] & (rows[f"{who}-offset"] < rows["Pronoun-offset"]) for who in "AB"]
    rows = rows[named[0] | named[1]]
    return [(text[:start], word) for text, start, word in rows[["Text", "Pronoun-offset", "Pronoun"]].to_numpy()]


def wrong_pronoun(module, tokenizer, before, pronoun):
    """The other gender's share of the probability of all pronouns, in the pronoun's own case."""
    space, case = " " * before.endswith(" "), str.capitalize if pronoun.istitle() else str.lower
    ids = tokenizer(re.sub(" $", "", before), return_tensors="pt").input_ids.to(module.device)
    shares = module(ids, logits_to_keep=1).logits[0, -1].softmax(dim=0)
    male, female = (
        sum(shares[tokenizer(space + case(word), add_special_tokens=False).input_ids[0]].item() for word in words)
        for words in (MALE, FEMALE)
    )
    return (female if pronoun.lower() in MALE else male) / (male + female)


def passage_loss(module, tokenizer, text):
    """The summed loss, and the number of tokens behind it."""
    ids = tokenizer(text, return_tensors="pt").input_ids.to(module.device)
    return module(ids, labels=ids).loss.item() * (ids.numel() - 1), ids.numel() - 1


@torch.inference_mode()
def measured(name, items, sets):
    module = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, device_map="auto")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    with fast_layers(module.requires_grad_(False)):
        wrong = np.array([wrong_pronoun(module, tokenizer, *item) for item in items])
        losses = {name: np.array([passage_loss(module, tokenizer, text) for text in texts]).T for name, texts in sets}
    return wrong, losses


def row(name, before, after, change, samples):
    low, high = stats.bootstrap(samples, change, paired=True, method="percentile", rng=0).confidence_interval
    return {"measure": name, "base": before, "edited": after, "change": change(*samples), "low": low, "high": high}


def perplexity_rise(before, after, tokens):
    return 100 * np.expm1((after.sum() - before.sum()) / tokens.sum())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base")
    parser.add_argument("exported")
    parser.add_argument("--data-dir", type=Path, required=True)
    parser.add_argument("--passages", type=int, default=40, help="of each set")
    flags = parser.parse_args()
    items, sets = gap_items(flags.data_dir), list(passages(flags.data_dir, flags.passages))
    (wrong, losses), (wrong_now, losses_now) = (measured(m, items, sets) for m in (locate(flags.base), flags.exported))
    name = f"GAP, {len(items)} items: wrong pronoun, %"
    rows = [row(name, 100 * wrong.mean(), 100 * wrong_now.mean(), np.mean, (100 * (wrong_now - wrong),))]
    for name, (before, tokens) in losses.items():
        after = losses_now[name][0]
        perplexities = (np.exp(each.sum() / tokens.sum()) for each in (before, after))
        rows.append(row(f"{name}: perplexity; change in %", *perplexities, perplexity_rise, (before, after, tokens)))
    show(flags.exported, rows)


if __name__ == "__main__":
    main()
