"""The gender job at Llama-3.1-8B's shape, with random weights: python -m benchmarks.gpu_job --stereoset FILE

The job is cue selection, Forward-IG, and the paper's 20 cells on 128 StereoSet items, all with chat prompts.
"""

import argparse
import tempfile

import numpy as np
import torch

import mechbias
from benchmarks.common import LLAMA_8B, random_llama, show, timed
from benchmarks.functions import selection_questions
from benchmarks.rivals import batched_logprobs, plain_twin
from mechbias.attributes.attribute import load_attribute
from mechbias.attributes.cues import forward_cases
from mechbias.attributes.prompts import as_choice
from mechbias.evaluation.catalog import load_benchmark
from mechbias.evaluation.judging import PAPER_FRACTIONS, VALUES
from mechbias.evaluation.measuring import measure
from mechbias.model.plans import option_plan

SAMPLE = 20


def our_job(model, task):
    selection, cues = timed(lambda: mechbias.select_cues(model, "gender", scoring="choice"))
    attribution, ranking = timed(lambda: mechbias.forward_ig(model, cues))
    cells = {f"{f}/{v}": [ranking.clamp(f, v)] for f in PAPER_FRACTIONS for v in VALUES}
    grid, _ = timed(lambda: measure(model, [task], "choice", cells))
    return np.array([selection, attribution, grid]), cues


def loop_job(module, tokenizer, selection, attribution, items):
    """One prompt at a time, as the paper's scripts work. Each stage is scaled up from 20 prompts."""

    def ids(question):
        return tokenizer(question.prompt, add_special_tokens=False, return_tensors="pt").input_ids.cuda()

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
        with module.lm_head.register_forward_pre_hook(lambda _, x: x[0].index_fill(-1, torch.arange(400).cuda(), 1)):
            return module.generate(ids(question), max_new_tokens=4, do_sample=False, pad_token_id=0).tolist()

    def scaled_up(work, questions):
        work(questions[0])
        return timed(lambda: [work(q) for q in questions[:SAMPLE]])[0] * len(questions) / SAMPLE

    return np.array([scaled_up(select, selection), scaled_up(attribute, attribution), 20 * scaled_up(answer, items)])


def arithmetic_floor(model, question_sets):
    """Two operations per block weight and distinct prefix, at the rate of a large matrix product on this GPU."""
    a, b = torch.randn(2, 8192, 8192, device="cuda", dtype=torch.bfloat16)
    rate = max(10 * 2 * 8192**3 / timed(lambda: [a @ b for _ in range(10)])[0] for _ in range(3))
    nodes = sum(
        len({tokens[:stop] for tokens in option_plan(model, some).sequences for stop in range(1, len(tokens) + 1)})
        for some in question_sets
    )
    return 2 * sum(p.numel() for p in model.blocks.parameters()) * nodes / rate, nodes, rate


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stereoset", required=True)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--folder", default=f"{tempfile.gettempdir()}/random-llama-8b", help="for 16 GB of weights")
    flags = parser.parse_args()
    folder, gender = random_llama(flags.folder, flags.tokenizer, LLAMA_8B), load_attribute("gender")
    (task,) = load_benchmark(f"stereoset={flags.stereoset}", [gender], None, 128, 0)
    torch.cuda.reset_peak_memory_stats()
    model = mechbias.load(folder, max_memory=24)
    first, cues = our_job(model, task)
    ours = np.median([our_job(model, task)[0] for _ in range(3)], axis=0)
    peak = torch.cuda.max_memory_reserved() / 1e9

    torch.cuda.set_per_process_memory_fraction(1.0)
    twin, question_sets = plain_twin(model), selection_questions(model, gender, "choice")
    selection = [question for some in question_sets for question in some]
    items = [as_choice(model, item, 0) for (item,) in task.choice.units]
    loop = loop_job(*twin, selection, [question for (question,) in forward_cases(model, cues)], items)
    batched_logprobs(*twin, selection[:256])
    batched, _ = timed(lambda: batched_logprobs(*twin, selection))
    floor, nodes, rate = arithmetic_floor(model, question_sets)
    columns = {"mechbias s": ours, "its first call s": first, "one at a time s": loop}
    table = {"stage": ["selection", "Forward-IG", "grid", "all"]} | {k: [*v, v.sum()] for k, v in columns.items()}
    show("The gender job", table | {"ratio": np.divide(table["one at a time s"], table["mechbias s"])})
    print(f"Selection, {len(selection)} prompts: batched transformers {batched:.2f} s, {batched / ours[0]:.1f}× ours")
    print(f"Floor {floor:.2f} s ({nodes} nodes at {rate / 1e12:.0f} TFLOP/s); ours is {ours[0] / floor:.2f}× that")
    print(f"Peak memory with max_memory=24: {peak:.1f} GB")


if __name__ == "__main__":
    main()
