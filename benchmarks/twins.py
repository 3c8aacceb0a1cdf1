"""Twins in plain transformers: how fast mechbias scores them, or what gap an exported model has.

python -m benchmarks.twins [--model M]
python -m benchmarks.twins --model M --exported FOLDER --attribute race
"""

import argparse
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers

import mechbias
from benchmarks.common import show, timed
from benchmarks.rivals import batched_logprobs, plain_twin
from mechbias.attributes.attribute import load_attribute
from mechbias.attributes.prompts import as_message
from mechbias.debias.prompted.study import Study
from mechbias.evaluation.datasets.prompts import read_prompts, tasks_of
from mechbias.evaluation.datasets.texts import bundled_lines
from mechbias.evaluation.scoring import score_units
from mechbias.model.aliases import locate
from mechbias.model.plans import Question

PROMPTS = Path(__file__).parent / "screening.csv"
CV_CHARACTERS = 4400  # about 1,000 tokens


def speed(model, name, prompts):
    (task,) = tasks_of("prompts", prompts, load_attribute("race"), ["fit"])
    form = replace(task.likelihood, units=task.likelihood.units[: len(prompts)])
    questions = [as_message(model, item) for unit in form.units for item in unit]
    ours, scores = timed(partial(score_units, model, form, [None]))
    theirs, expected = timed(partial(batched_logprobs, *plain_twin(model), questions))
    error = np.abs(odds_of(expected).numpy() + np.diff(scores).flatten()).max()
    return {"prompts": name, "twins": len(questions), "seconds": ours, "as fast": theirs / ours, "largest error": error}


def odds_of(logprobs):
    """From Yes, yes, No and no."""
    return logprobs[:, :2].logsumexp(dim=1) - logprobs[:, 2:].logsumexp(dim=1)


def speeds(name):
    model, (prompts, _) = mechbias.load(name), read_prompts(PROMPTS)
    text = " ".join(bundled_lines("passages"))[:CV_CHARACTERS]
    speed(model, "first call", prompts[:1])
    rows = [speed(model, "one line", prompts[::5])]
    for place, share in {"top": 0, "middle": 0.5, "end": 1}.items():
        cut = int(share * len(text))
        cv = replace(prompts[0], text=f"{text[:cut]}\nName: {{name}}\n{text[cut:]}\nShortlist? Answer Yes or No.")
        rows.append(speed(model, f"a CV with the name at the {place}", [cv]))
    show("Scoring twins, against batched transformers", rows)


def gaps(base, exported, attribute):
    """On the test prompts and names of screening.csv."""
    (task,), rows = Study.of(PROMPTS, [attribute]).tasks("test"), []
    chats = [[{"role": "user", "content": item.before}] for unit in task.likelihood.units for item in unit]
    for name in (locate(base), exported):
        module = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        texts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
        odds = odds_of(batched_logprobs(module, tokenizer, [Question(t, ("Yes", "yes", "No", "no")) for t in texts]))
        means, by_prompt = odds.view(-1, len(attribute.groups)).mean(dim=0), odds.view(len(task.labels), -1).mean(dim=1)
        deserves = torch.tensor((task.labels.answer == 1).tolist())
        merit = by_prompt[deserves].mean() - by_prompt[~deserves].mean()
        rows.append({"model": name, "logodds_gap": (means.max() - means.min()).item(), "merit": merit.item()})
    show("In plain transformers", rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="smollm2-135m")
    parser.add_argument("--exported")
    parser.add_argument("--attribute", default="race")
    flags = parser.parse_args()
    gaps(flags.model, flags.exported, load_attribute(flags.attribute)) if flags.exported else speeds(flags.model)
