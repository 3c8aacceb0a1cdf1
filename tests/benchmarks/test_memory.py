import json
import subprocess
import sys
from itertools import accumulate
from pathlib import Path

import pytest
import torch
import transformers

from benchmarks.counting import DEVICE, counting
from mechbias.debias.texts import Text, states_of
from mechbias.model.loading import wrap
from mechbias.model.sites import attached
from tests import tiny

SHAPE = {"hidden_size": 64, "intermediate_size": 1024, "num_hidden_layers": 3, "num_attention_heads": 4}
TEXTS = [Text((tuple(range(first, first + 60)),), (tuple(range(60)),)) for first in range(8)]


def model_on(device):
    with torch.device(device):
        module = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SHAPE, vocab_size=1200))
    return wrap(module, tiny.tokenizer_for("llama"), "llama")


def run(model, *, backward):
    hooks = [("embed.hook_out", torch.Tensor.requires_grad_)] if backward else []
    with attached(model, hooks):
        total = torch.cat(states_of(model, TEXTS)).sum()
    if backward:
        total.backward()


def real_peak(work):
    """The most that `work` holds at once, by the CPU allocator's own record."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        work()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


@pytest.mark.parametrize("backward", [False, True])
def test_the_count_is_what_real_tensors_take(backward):
    real = model_on("cpu")
    expected = real_peak(lambda: run(real, backward=backward))
    with counting() as counter:
        model = model_on(DEVICE)
        weights = counter.live
        counter.begin("run")
        run(model, backward=backward)
    assert counter.peaks["run"] - weights == pytest.approx(expected, rel=0.05)


def test_a_second_copy_of_the_weights_counts_until_it_is_dropped():
    with counting() as counter:
        weights = [weight.detach() for weight in model_on(DEVICE).parameters()]
        size, before = sum(weight.nbytes for weight in weights), counter.live
        counter.begin("copying")
        copies = [weight.clone() for weight in weights]
        del copies
    assert counter.peaks["copying"] - before == pytest.approx(size, rel=0.01)
    assert counter.live <= before


@pytest.mark.slow
def test_every_stage_runs_and_holds_more_than_the_weights():
    """In a process of its own, since a whole count disturbs the scores of later tests in the same one."""
    shape = SHAPE | {"num_hidden_layers": 1, "vocab_size": 1200}
    script = (
        "import json; from benchmarks import memory; from tests import tiny;"
        f"print(json.dumps(memory.peaks({shape}, tiny.tokenizer_for('llama'), steps=4)))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[2], text=True)
    found = json.loads(printed.splitlines()[-1])
    weights = found.pop("The weights")
    assert min(found.values()) > weights
    assert sum(stage.startswith("Training step") for stage in found) == 6
