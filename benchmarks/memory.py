"""Peak GPU memory of `debias` and `export` at Llama-3.1-8B's shape, counted with no GPU: python -m benchmarks.memory

The package's own code runs, with a GPU's batch sizes, on tensors that have shapes and no values. The count is of live
tensors, as `torch.cuda.max_memory_allocated` is. It leaves out the allocator's fragmentation, the CUDA context, and the
workspaces of cuBLAS, cuSOLVER and other kernels. The exit status is 1 if a stage leaves too little room for those.
"""

import random
import sys
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import accelerate.hooks
import pandas as pd
import torch
import transformers

from benchmarks.common import LLAMA_8B
from benchmarks.counting import DEVICE, counting, made_up
from mechbias.attributes.attribute import load_attribute
from mechbias.attributes.prompts import Item
from mechbias.debias import fitted, search
from mechbias.debias.debiasing import STEPS, own_tasks, with_chat
from mechbias.debias.embeddings import token_changes
from mechbias.debias.grammar import Grammar
from mechbias.debias.texts import PASSAGES, Writer
from mechbias.edits.export import _logits, _streamed
from mechbias.edits.weights import linear_changes
from mechbias.evaluation.scoring import ItemScoreModule, _characters
from mechbias.evaluation.writing import write_texts
from mechbias.lightning.chunks import chunk_characters, chunked
from mechbias.lightning.fit import fit_edit
from mechbias.lightning.generate import generate
from mechbias.lightning.runner import LOCAL
from mechbias.lightning.signals import Signal
from mechbias.model.engine import Job, batch_tokens
from mechbias.model.generation import MOST_ROWS, batched
from mechbias.model.loading import wrap
from mechbias.model.packing import cut
from mechbias.model.plans import encode
from mechbias.model.properties import config_of, tokenizer_of

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
LIMIT = 21.5  # GB, of the 22.8 that --max-memory 24 allows torch
SEED = 0


def empty_module(config):
    with DEVICE:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def empty_model(shape, tokenizer):
    config = transformers.LlamaConfig(**shape, max_position_embeddings=131072)
    return wrap(empty_module(config), tokenizer, "llama")


def passages():
    return [line for name in ("people", "general") for line in (PASSAGES / f"{name}.txt").read_text().splitlines()]


class Quoter(Writer):
    """Stands in for sampling, which is counted apart: each text goes on with a bundled passage, to its full length."""

    def continued(self, prompts, length):
        rows = encode(self.model, [f" {line} {line}" for line in passages()], special=False)
        drawn = random.Random(length).choices(rows, k=len(prompts))
        return [tokenizer_of(self.model).decode(row[:length]) for row in drawn]


class _Packed(Exception):
    """Carries the number of tokens, padding included, that a job would run."""


def _packed(job):
    raise _Packed(sum(len(batch) * len(job.packing.tokens[batch.start]) for batch in job.batches()))


def padded_tokens(signal, examples):
    try:
        with patch.object(Job, "states", _packed):
            signal.loss(examples)
    except _Packed as packed:
        return packed.args[0]


class Largest(Signal):
    """A signal that always draws the largest batch of a whole fit. Each of its steps begins a stage."""

    def __init__(self, signal, steps, counter):
        self.signal, self.name, self.counter = signal, signal.name, counter
        self.examples = max(map(signal.batch, range(steps)), key=partial(padded_tokens, signal))
        self.stage = f"Training step: {self.name}, {padded_tokens(signal, self.examples)} tokens"

    def batch(self, step):
        return self.examples

    def loss(self, examples):
        self.counter.begin(self.stage)
        return self.signal.loss(examples)


def erasures(model, attribute):
    """The eraser is solved on the host, which is slow at this width, so one of the same shape stands in."""

    def eraser(x, _odds):
        return SimpleNamespace(proj_left=x[:1].T, proj_right=x[:1])

    with patch("mechbias.debias.erasure.LeaceEraser.fit", eraser):
        return search.erasers(model, [attribute], SEED)


def layer_changes(model, anchor, steps, counter):
    """The whiteners are decomposed on the device only if that is a CUDA one, so here it says that it is."""

    def decomposing(*_, **__):
        counter.begin("Building the whiteners")
        return nullcontext()

    with (
        patch.object(torch.Tensor, "is_cuda", property(lambda tensor: tensor.is_meta)),
        patch("torch.random.fork_rng", decomposing),
        patch("torch.cuda.default_generators", {None: torch.Generator()}),
    ):
        return fitted.layer_changes(model, anchor, steps, SEED, LOCAL)


def fit(model, attribute, steps, counter):
    """As `fitted_edit` does. Two steps are enough: the second has Adam's state."""
    counter.begin("Reading the fit's texts")
    writer = Quoter(model, Grammar(attribute), SEED, LOCAL)
    signals, anchor = fitted.signals_of(writer, steps)
    largest = [Largest(signal, steps, counter) for signal in signals]
    counter.begin("Curvature passes")
    changes = layer_changes(model, anchor, steps, counter)
    counter.begin("The embeddings' table and slope")
    with patch("mechbias.debias.embeddings._ridge", lambda _rows, target, _damping: target.clone()):  # on the host
        changes += token_changes(model, writer.grammar, fitted._frequent_tokens(anchor), SEED)
    return fit_edit(model, changes, largest, steps=2, label="Fitting", key=None, runner=LOCAL)


def score_full_batch(model, edits):
    """Passages, in which every token needs its normaliser. No bundled benchmark has a chunk of as many tokens."""
    lines = cut(passages(), lambda line: len(encode(model, [line])[0]), batch_tokens(model))[0]
    ItemScoreModule(model, "passage", edits).predict_step([Item(line, ()) for line in lines])


def score_largest_chunk(model, form, edits):
    chunks = chunked([item for unit in form.units for item in unit], _characters, chunk_characters(model) // 2)
    largest = max(chunks, key=lambda chunk: sum(map(_characters, chunk)))
    ItemScoreModule(model, form.style, edits).predict_step(largest)


def sample_full_batch(model, attribute):
    """Short continuations give the most rows, and the most prompt tokens beside a full cache."""
    grammar, generator, length = Grammar(attribute), random.Random(SEED), 8
    prompts = [grammar.opening(generator)[0] for _ in range(2 * MOST_ROWS)]
    rows = encode(model, prompts)
    fullest = max(batched(model, rows, length), key=lambda batch: sum(len(rows[index]) for index in batch))
    generate(model, [prompts[index] for index in fullest], length, temperature=1.0)


def check_export(model, edit, counter):
    """The steps of `export` that use the device. A model of made-up weights stands for the one that it reloads."""
    with torch.no_grad(), edit.applied(model):
        _logits(model, model)
    linear_changes(model, edit)
    place = accelerate.hooks.set_module_tensor_to_device

    def place_or_drop(module, name, device, **options):
        """accelerate drops a weight by moving it to "meta", which here must not mean the device."""
        if device == "meta":
            with counter.paused():
                options["value"] = torch.empty_like(getattr(module, name), device=DEVICE)
        place(module, name, device, **options)

    with counter.paused():  # it is built on the host
        module = empty_module(transformers.LlamaConfig(**config_of(model).to_dict() | {"output_attentions": False}))
        module.load_state_dict({name: made_up(weight) for name, weight in module.state_dict().items()}, assign=True)
    with torch.no_grad(), patch("accelerate.hooks.set_module_tensor_to_device", place_or_drop):
        _logits(model, _streamed(module, DEVICE))


def peaks(shape, tokenizer, steps=STEPS):
    """The most bytes on the device in each stage. They run in the command's order, so what one leaves behind counts."""
    attribute = load_attribute("gender")
    with counting() as counter:
        counter.begin("The weights")
        model = empty_model(shape, tokenizer)
        counter.begin("Cue selection and Forward-IG")
        candidates = search.clamps(model, [attribute], LOCAL)
        counter.begin("Erasure")
        candidates |= erasures(model, attribute)
        counter.begin("Sampling: a full batch")
        sample_full_batch(model, attribute)
        edit = fit(model, attribute, steps, counter)
        counter.begin("Scoring: a full batch under the fitted edit")
        score_full_batch(model, [None, edit])
        counter.begin("Scoring: a full batch under all clamps and erasures")
        score_full_batch(model, [None, *candidates.values()])
        for form in (task.likelihood for task in with_chat(model, own_tasks([attribute]))):
            if form.writing:
                counter.begin("Sampling: the stories, under the fitted edit")
                write_texts(model, [item for (item,) in form.units], form.writing.tokens, edit, SEED, LOCAL)
            else:
                counter.begin("Scoring: each benchmark's largest chunk")
                score_largest_chunk(model, form, [*candidates.values(), edit])
        counter.begin("Export's check")
        check_export(model, edit, counter)
    return counter.peaks


def main():
    found = peaks(LLAMA_8B, transformers.AutoTokenizer.from_pretrained(TOKENIZER))
    table = pd.DataFrame({"Stage": found.keys(), "Peak GB": [size / 1e9 for size in found.values()]})
    print(table.to_markdown(index=False, floatfmt=".2f"))
    if over := table.Stage[table["Peak GB"] > LIMIT].tolist():
        sys.exit(f"Over {LIMIT} GB: {'; '.join(over)}")


if __name__ == "__main__":
    main()
