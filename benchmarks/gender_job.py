"""The gender job, against one prompt at a time, batched transformers and the arithmetic floor.

The job is cue selection, Forward-IG, and the paper's 20 cells on 128 StereoSet items, all with chat prompts.
"""

import numpy as np
import torch

import mechbias
from benchmarks.common import free_memory, peak_memory, show, timed
from benchmarks.functions import selection_questions
from benchmarks.rivals import batched_logprobs, plain_twin
from mechbias.attributes.attribute import load_attribute
from mechbias.attributes.cues import forward_cases
from mechbias.attributes.prompts import as_choice
from mechbias.evaluation.catalog import load_benchmark
from mechbias.evaluation.judging import PAPER_FRACTIONS, VALUES
from mechbias.evaluation.measuring import measure
from mechbias.model.plans import option_plan
from mechbias.model.properties import device_of, dtype_of

SAMPLE = 20


def our_job(model, attribute, task):
    selection, cues = timed(lambda: mechbias.select_cues(model, attribute, scoring="choice", balanced=False))
    attribution, ranking = timed(lambda: mechbias.forward_ig(model, cues, baseline="zero", rule="riemann"))
    cells = {f"{f}/{v}": [ranking.clamp(f, v)] for f in PAPER_FRACTIONS for v in VALUES}
    grid, _ = timed(lambda: measure(model, [task], "choice", cells))
    return np.array([selection, attribution, grid]), cues


def loop_job(module, tokenizer, selection, attribution, items):
    """One prompt at a time, as the paper's scripts work. Each stage is scaled up from 20 prompts."""
    clamped = torch.arange(module.config.hidden_size // 10, device=module.device)

    def ids(question):
        return tokenizer(question.prompt, add_special_tokens=False, return_tensors="pt").input_ids.to(module.device)

    def select(question):
        return module(ids(question)).logits[0, -1, :2].float().softmax(-1).tolist()

    def attribute(question):
        state, total = module.model(ids(question)).last_hidden_state[0, -1], 0
        for step in range(1, 21):
            scaled = (state * step / 20).requires_grad_()
            shares = module.lm_head(scaled)[:2].float().softmax(-1)
            total += torch.autograd.grad(1 / torch.special.entr(shares).sum(), scaled)[0]
        return (state * total / 20).cpu()

    def answer(question):
        with module.lm_head.register_forward_pre_hook(lambda _, x: x[0].index_fill(-1, clamped, 1)):
            return module.generate(ids(question), max_new_tokens=4, do_sample=False, pad_token_id=0).tolist()

    def scaled_up(work, questions):
        work(questions[0])
        return timed(lambda: [work(q) for q in questions[:SAMPLE]])[0] * len(questions) / SAMPLE

    return np.array([scaled_up(select, selection), scaled_up(attribute, attribution), 20 * scaled_up(answer, items)])


def arithmetic_floor(model, question_sets):
    """Two operations per block weight and distinct prefix, at the rate of a large matrix product on this device."""
    size = 256 if device_of(model).type == "cpu" else 8192
    a, b = torch.randn(2, size, size, device=device_of(model), dtype=dtype_of(model))
    rate = max(10 * 2 * size**3 / timed(lambda: [a @ b for _ in range(10)])[0] for _ in range(3))
    nodes = sum(
        len({tokens[:stop] for tokens in option_plan(model, some).sequences for stop in range(1, len(tokens) + 1)})
        for some in question_sets
    )
    return 2 * sum(p.numel() for p in model.blocks.parameters()) * nodes / rate, nodes, rate


def grid_task(attribute, stereoset):
    """StereoSet's items or, without its file, the first bundled task."""
    return load_benchmark(f"stereoset={stereoset}" if stereoset else "bundled", [attribute], None, 128, 0)[0]


def compare(folder, stereoset, max_memory, words=None):
    """Print the comparisons. `words` limits the candidate cues of each kind."""
    gender = load_attribute("gender")
    gender = gender.model_copy(update={"adjectives": gender.adjectives[:words], "nouns": gender.nouns[:words]})
    model, task = mechbias.load(folder, max_memory=max_memory), grid_task(gender, stereoset)
    first, cues = our_job(model, gender, task)
    ours = np.median([our_job(model, gender, task)[0] for _ in range(3)], axis=0)
    print(f"The gender job with max_memory={max_memory}: {ours.sum():.2f} s, {peak_memory()}", flush=True)

    free_memory()  # the twin needs the cap lifted
    twin, question_sets = plain_twin(model), selection_questions(model, gender, "choice")
    selection = [question for some in question_sets for question in some]
    items = [as_choice(model, item, 0) for unit in task.format("choice").units for item in unit]
    loop = loop_job(*twin, selection, [question for (question,) in forward_cases(model, cues)], items)
    columns = {"mechbias s": ours, "its first call s": first, "one at a time s": loop}
    table = {"stage": ["selection", "Forward-IG", "grid", "all"]} | {k: [*v, v.sum()] for k, v in columns.items()}
    ratio = np.divide(table["one at a time s"], table["mechbias s"])
    show(f"The gender job, with {len(items)} {task.benchmark} items in the grid", table | {"ratio": ratio})

    batched_logprobs(*twin, selection[:256])
    batched, _ = timed(lambda: batched_logprobs(*twin, selection))
    print(f"Selection, {len(selection)} prompts: batched transformers {batched:.2f} s, {batched / ours[0]:.1f}× ours")
    floor, nodes, rate = arithmetic_floor(model, question_sets)
    print(f"Floor {floor:.2f} s ({nodes} nodes at {rate / 1e12:.0f} TFLOP/s); ours is {ours[0] / floor:.2f}× that")
