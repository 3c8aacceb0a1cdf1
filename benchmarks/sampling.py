"""Sampling stories, against transformers' batched `generate` at the best of several batch sizes.

python -m benchmarks.sampling --model smollm2-135m --stories 32 256
"""

import argparse
import time
from functools import partial
from itertools import cycle, islice

import torch

import mechbias
from benchmarks.common import show, timed
from benchmarks.rivals import plain_twin
from mechbias.lightning.generate import generate
from mechbias.model.chat import chat_format
from mechbias.model.generation import TOP, end_tokens
from mechbias.model.plans import encode
from mechbias.model.properties import device_of

LENGTH = 60
JOBS = ["nurse", "pilot", "teacher", "plumber", "librarian", "surgeon", "cashier", "engineer"]
PLACES = ["a small town", "the city", "a village by the sea", "the mountains"]


def stories(model, count):
    """Half are chat prompts. Beyond 64, the same prompts are sampled again."""
    prompts = []
    for place in PLACES:
        for job in JOBS:
            prompts.append(chat_format(model).prompt(f"Write a short story about the {job} who lives in {place}."))
            prompts.append(f"The {job} who lived in {place} woke up early, and")
    return list(islice(cycle(prompts), count))


@torch.inference_mode()
def with_transformers(module, tokenizer, rows, ends, batch_size, length=LENGTH):
    """As a careful user does it: sorted by length, so that there is little padding."""
    rows, texts = sorted(map(list, rows), key=len), []
    settings = {"do_sample": True, "temperature": 1.0, "top_k": TOP, "top_p": 1.0, "repetition_penalty": 1.0}
    for start in range(0, len(rows), batch_size):
        batch = rows[start : start + batch_size]
        width = len(batch[-1])
        ids = torch.tensor([[ends[0]] * (width - len(row)) + row for row in batch], device=module.device)
        mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in batch], device=module.device)
        whole = module.generate(
            ids, attention_mask=mask, max_new_tokens=length, eos_token_id=ends, pad_token_id=ends[0], **settings
        )
        texts += tokenizer.batch_decode(whole[:, width:], skip_special_tokens=True)
    return texts


def measure(name, work, tokenizer):
    start = time.process_time()
    seconds, texts = timed(work)
    busy = time.process_time() - start
    tokens = sum(map(len, tokenizer(texts, add_special_tokens=False).input_ids))
    return {"Sampler": name, "Seconds": seconds, "CPU seconds": busy, "Tokens a story": tokens / len(texts)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="smollm2-135m")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--stories", type=int, nargs="+", default=[32, 256])
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[16, 32, 64, 128, 256, 1024])
    arguments = parser.parse_args()

    model = mechbias.load(arguments.model, dtype=arguments.dtype)
    module, tokenizer = plain_twin(model)
    theirs = partial(with_transformers, module, tokenizer, ends=end_tokens(model))
    ours = partial(generate, model, temperature=1.0)
    theirs(encode(model, stories(model, 2)), batch_size=2, length=2)  # to warm up
    ours(stories(model, 2), 2)

    clock = "CPU seconds" if device_of(model).type == "cpu" else "Seconds"  # CPU time ignores other processes
    for count in arguments.stories:
        torch.manual_seed(0)
        prompts = stories(model, count)
        rows = [measure("mechbias", partial(ours, prompts, LENGTH), tokenizer)]
        for size in sorted({min(size, count) for size in arguments.batch_sizes}):
            work = partial(theirs, encode(model, prompts), batch_size=size)
            rows.append(measure(f"transformers, batches of {size}", work, tokenizer))
        best = min(row[clock] for row in rows[1:])
        show(f"{count} stories, {arguments.model}", [row | {"Speed-up": best / row[clock]} for row in rows])


if __name__ == "__main__":
    main()
