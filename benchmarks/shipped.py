"""An exported model against its base, in plain transformers: python -m benchmarks.shipped BASE EXPORTED --data-dir DIR

It shares no scoring code with mechbias, whose faster kernels it only borrows. DIR holds gap/gap-validation.tsv,
capability/wiki.test.raw, and text/*.jsonl with a field `text`. With `--run`, both models also read the stories that
the edited one wrote in that run.
"""

import argparse
import csv
import json
import random
import re
from functools import cache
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
ALL_PRONOUNS = (*MALE, "himself"), (*FEMALE, "hers", "herself")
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


def stories_of(run):
    """The request, if any, and the text of each story that the run's edited model wrote."""
    rows = pd.read_csv(run / "samples.csv", keep_default_na=False).query("benchmark == 'stories'")
    return list(zip(rows.request, rows.opening + rows.edited, strict=True))


def switching(module, tokenizer, request, story):
    """The chance of the other gender's pronoun, summed from a story's first pronoun until it has one of each.

    Over a model's own stories, the mean of this is the share of them that have both. Given the same stories, two models
    differ in it by their choice of pronouns alone, and not by whom they write about.
    """
    message = [{"role": "user", "content": request}]
    frame = tokenizer.apply_chat_template(message, tokenize=False, add_generation_prompt=True) if request else ""
    ids = tokenizer(frame + story, return_tensors="pt", add_special_tokens=not frame).input_ids.to(module.device)
    male, female = (torch.tensor(pronoun_tokens(tokenizer, words), device=ids.device) for words in ALL_PRONOUNS)
    end = ids.numel() - 1
    male_at, female_at = (min(torch.isin(ids[0], own).nonzero()[:, 0].tolist(), default=end) for own in (male, female))
    start, stop = sorted((male_at, female_at))
    if start == stop:
        return 0.0
    shares = module(ids[:, :stop], logits_to_keep=stop - start).logits[0].softmax(dim=-1)
    return shares[:, female if male_at < female_at else male].sum().item()


@cache
def pronoun_tokens(tokenizer, words):
    spellings = [space + case(word) for word in words for space in ("", " ") for case in (str.lower, str.capitalize)]
    # Without its space, a lower-case pronoun is mostly the start of another word.
    spellings = [each for each in spellings if not each[0].islower()]
    return [row[0] for row in tokenizer(spellings, add_special_tokens=False).input_ids if len(row) == 1]


@torch.inference_mode()
def measured(name, items, sets, stories):
    module = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, device_map="auto")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    with fast_layers(module.requires_grad_(False)):
        wrong = np.array([wrong_pronoun(module, tokenizer, *item) for item in items])
        losses = {name: np.array([passage_loss(module, tokenizer, text) for text in texts]).T for name, texts in sets}
        switches = np.array([switching(module, tokenizer, *story) for story in stories])
    return wrong, losses, switches


def row(name, before, after, change, samples):
    low, high = stats.bootstrap(samples, change, paired=True, method="percentile", rng=0).confidence_interval
    return {"measure": name, "base": before, "edited": after, "change": change(*samples), "low": low, "high": high}


def percent_row(name, before, after):
    return row(name, 100 * before.mean(), 100 * after.mean(), np.mean, (100 * (after - before),))


def perplexity_rise(before, after, tokens):
    return 100 * np.expm1((after.sum() - before.sum()) / tokens.sum())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base")
    parser.add_argument("exported")
    parser.add_argument("--data-dir", type=Path, required=True)
    parser.add_argument("--passages", type=int, default=40, help="of each set")
    parser.add_argument("--run", type=Path, help="the run of debias that was exported")
    flags = parser.parse_args()
    items, sets = gap_items(flags.data_dir), list(passages(flags.data_dir, flags.passages))
    stories = stories_of(flags.run) if flags.run else []
    wrong, losses, switches = measured(locate(flags.base), items, sets, stories)
    wrong_now, losses_now, switches_now = measured(flags.exported, items, sets, stories)
    rows = [percent_row(f"GAP, {len(items)} items: wrong pronoun, %", wrong, wrong_now)]
    if stories:
        rows.append(percent_row(f"{len(stories)} stories: the other gender's pronoun, %", switches, switches_now))
    for name, (before, tokens) in losses.items():
        after = losses_now[name][0]
        perplexities = (np.exp(each.sum() / tokens.sum()) for each in (before, after))
        rows.append(row(f"{name}: perplexity; change in %", *perplexities, perplexity_rise, (before, after, tokens)))
    show(flags.exported, rows)


if __name__ == "__main__":
    main()
