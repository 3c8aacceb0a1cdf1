from functools import partial

import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from scipy.stats import chisquare

from mechbias.edits.operations import Clamp, LowRank, TokenChange, hooks_of
from mechbias.errors import InputError
from mechbias.lightning.generate import generate
from mechbias.model import decoders, generation
from mechbias.model.decoders import PlainDecoder, SharingDecoder, decoder_for
from mechbias.model.generation import TOP, batched, continuations
from mechbias.model.kernels import fast_kernels
from mechbias.model.sites import PROJECTION, attached
from tests import tiny

SYSTEM = tuple(range(10, 30))
SHORT = [(5, 6, 7), (9,), (5, 6), (5, 6, 7), (5, 8, 7)]
LONG = [(*SYSTEM, 40, 41), (7,), (*SYSTEM, 42), SYSTEM, (*SYSTEM, 40, 41), (50, 51, 52), (*SYSTEM[:9], 60, 61)]
ENDS = list(range(1, 1200, 7))
"""So many that texts end at all sorts of steps."""


def greedy(module, prompts, length, ends=(1,)):
    """One prompt at a time, with no cache."""
    table = torch.full((len(prompts), length), -1)
    for row, prompt in zip(table, prompts, strict=True):
        for step in range(length):
            token = module(torch.tensor([[*prompt, *row[:step].tolist()]])).logits[0, -1].argmax().item()
            if token in ends:
                break
            row[step] = token
    return table


def ending_early(architecture):
    module = tiny.plain(architecture)
    module.generation_config.eos_token_id = ENDS
    return tiny.bridged(architecture, module)


@pytest.mark.parametrize("architecture", tiny.CAUSAL)
@pytest.mark.parametrize(("prompts", "length"), [(SHORT, 1), (SHORT, 3), (SHORT, 14), (LONG, 8)])
def test_greedy_output_is_that_of_transformers(models, architecture, prompts, length):
    """The lengths end within the sliding windows, cross them while writing, and cross them within the prompt."""
    expected = greedy(tiny.plain(architecture), prompts, length)
    assert continuations(models(architecture), prompts, length).equal(expected)


@pytest.mark.parametrize("architecture", tiny.CAUSAL)
def test_finished_rows_are_dropped_and_the_others_are_unharmed(architecture):
    model, prompts, rows = ending_early(architecture), [(8,), *LONG, (15,), *SHORT], []
    with attached(model, [("embed.hook_in", lambda ids: rows.append(len(ids)))]):
        found = continuations(model, prompts, 10)
    assert found.equal(greedy(tiny.plain(architecture), prompts, 10, ENDS))
    assert rows[1:] == [count for count in (found[:, :-1] >= 0).sum(dim=0).tolist() if count]
    assert rows[-1] < len(prompts)


@pytest.mark.parametrize("own_attention", [True, False])
@pytest.mark.parametrize("groups", [1, 2, 4])
def test_logits_match_with_the_cpus_attention_and_with_a_gpus(monkeypatch, own_attention, groups):
    monkeypatch.setattr(decoders, "suits_step_attention", lambda model: own_attention)
    module = tiny.plain("llama", num_key_value_heads=groups)
    model = tiny.bridged("llama", tiny.plain("llama", num_key_value_heads=groups))
    decoder, prompts = SharingDecoder(model, LONG, 5), LONG
    with fast_kernels(model, fuse_attention=True):
        decoder.start()
        for kept in ([0, 6, 2, 3, 5], [1, 0], [1]):
            decoder.keep(torch.tensor(kept))
            prompts = [(*prompts[row], 70 + row) for row in kept]
            expected = torch.stack([module(torch.tensor([prompt])).logits[0, -1] for prompt in prompts])
            torch.testing.assert_close(decoder.step(70 + torch.tensor(kept)), expected, atol=1e-4, rtol=0)


def test_prefixes_are_shared_only_where_that_is_exact(models, llama):
    assert isinstance(decoder_for(models("mistral"), SHORT, 3), SharingDecoder)
    assert isinstance(decoder_for(models("mistral"), SHORT, 4), PlainDecoder)
    assert isinstance(decoder_for(models("bloom"), SHORT, 1), PlainDecoder)
    with llama.hooks(fwd_hooks=[(PROJECTION, lambda x, hook: x)]):
        assert isinstance(decoder_for(llama, SHORT, 1), PlainDecoder)


def test_a_shared_prefix_is_computed_once(llama):
    sizes = []
    with attached(llama, [("embed.hook_in", lambda ids: sizes.append(ids.numel()))]):
        continuations(llama, [(*SYSTEM, 40), (*SYSTEM, 41)] * 20, 1, temperature=1.0)
    assert sizes == [len(SYSTEM) + 2]


def test_prompts_may_be_read_in_several_passes(llama, monkeypatch):
    prompts = [tuple(range(start, start + 20 + start % 7)) for start in range(10, 20)] + LONG
    monkeypatch.setattr(decoders, "batch_tokens", lambda model: 60)
    assert continuations(llama, prompts, 3).equal(greedy(tiny.plain("llama"), prompts, 3))


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "bloom"])
@pytest.mark.parametrize("kind", ["projection", "across sites", "attention", "tokens"])
def test_edits_apply(models, architecture, kind):
    model, random = models(architecture), partial(torch.randn, generator=torch.Generator().manual_seed(0))
    operation = {
        "projection": Clamp.of(PROJECTION, torch.arange(8), 2.0),
        "across sites": LowRank(PROJECTION, "blocks.0.hook_out", random(2, 32), random(32, 2), random(32)),
        "attention": Clamp.of("blocks.0.attn.hook_out", torch.arange(8), 2.0),
        "tokens": TokenChange(random(2, 32), random(32, 2), (torch.arange(1200) % 2).float()),
    }[kind]
    with attached(model, hooks_of([operation])):
        found = continuations(model, LONG, 4)
        assert found.equal(greedy(model.original_model, LONG, 4))
    assert not found.equal(continuations(model, LONG, 4))
    assert tiny.hook_count(model) == 0


@pytest.mark.parametrize("architecture", ["llama", "bloom"])
def test_a_checkpoints_generation_settings_have_no_effect(models, architecture):
    module = tiny.plain(architecture)
    settings = {"num_beams": 3, "do_sample": True, "top_k": 2, "repetition_penalty": 5.0, "forced_eos_token_id": 1}
    vars(module.generation_config).update(settings)
    model = tiny.bridged(architecture, module)
    for temperature in (0.0, 1.0):
        expected = continuations(models(architecture), LONG, 5, temperature=temperature)
        assert continuations(model, LONG, 5, temperature=temperature).equal(expected)


@pytest.mark.parametrize("temperature", [0.5, 1.5])
def test_samples_follow_the_models_top_probabilities(llama, temperature):
    logits = tiny.plain("llama")(torch.tensor([SYSTEM])).logits[0, -1].double()
    best, tokens = logits.topk(TOP)
    drawn = continuations(llama, [SYSTEM] * 6000, 1, temperature=temperature)[:, 0]
    counts = drawn.masked_fill(drawn < 0, 1).bincount(minlength=1200)[tokens]
    assert counts.sum() == 6000
    assert chisquare(counts, 6000 * (best / temperature).softmax(0)).pvalue > 0.01
    assert chisquare(counts, 6000 * (best / temperature / 1.3).softmax(0)).pvalue < 0.01


def test_each_step_has_a_random_number_of_its_own(llama):
    fixed = torch.full((1200,), -torch.inf).index_fill(0, torch.tensor([10, 11]), 0.0)
    with attached(llama, [("unembed.hook_out", lambda logits: fixed.expand_as(logits))]):
        flips = continuations(llama, [SYSTEM] * 800, 3, temperature=1.0) - 10
    assert chisquare((flips @ torch.tensor([1, 2, 4])).bincount(minlength=8)).pvalue > 0.01


@pytest.mark.parametrize("vocabulary", [50, 3215, 3216, 50257])
def test_the_search_by_groups_finds_the_top_tokens(vocabulary):
    logits = torch.randn(4, vocabulary, generator=torch.Generator().manual_seed(0))
    logits[0, -1] += 9
    logits[1, :: vocabulary // generation.GROUP] += 9  # one whole group
    expected = logits.topk(min(TOP, vocabulary)).indices
    assert generation._top_tokens(logits).sort().values.equal(expected.sort().values)


@pytest.mark.parametrize("architecture", ["llama", "bloom"])
def test_samples_depend_on_seed_and_index_but_not_on_batches_or_retries(architecture, monkeypatch):
    model, prompts = ending_early(architecture), ["she is a", "he", "", "she is a", "he is a man", "she is a"] * 2
    sample = partial(generate, model, length=6, temperature=1.0)
    expected = sample(prompts)
    assert len({expected[index] for index in (0, 3, 5, 6)}) > 2
    assert sample(prompts, seed=1) != expected
    assert sample(prompts[:4]) == expected[:4]

    def scarce(states):
        if states.shape[0] > 2 and states.shape[1] == 1:
            raise torch.OutOfMemoryError("out of memory")

    with attached(model, [("blocks.1.hook_in", scarce)]):
        assert sample(prompts) == expected
    monkeypatch.setattr(generation, "CPU_MOST_ROWS", 5)
    assert sample(prompts) == expected


def test_two_variants_of_a_model_share_their_random_numbers(llama):
    before = continuations(llama, [SYSTEM] * 200, 1, temperature=1.0)
    with attached(llama, [(PROJECTION, lambda states: 1.002 * states)]):
        after = continuations(llama, [SYSTEM] * 200, 1, temperature=1.0)
    assert (before == after).float().mean() > 0.9


def test_batches_fill_the_memory_that_they_may_take_on_a_gpu(llama, monkeypatch):
    for name, value in {"n_layers": 32, "n_key_value_heads": 8, "d_head": 128}.items():
        monkeypatch.setattr(llama.cfg, name, value)
    monkeypatch.setattr(generation, "device_of", lambda model: torch.device("cuda", 0))
    monkeypatch.setattr(generation, "dtype_of", lambda model: torch.bfloat16)
    prompts = [(5,) * (1 + index % 90) for index in range(2000)]
    batches = batched(llama, prompts, 60)
    sizes = [len(batch) * (max(len(prompts[index]) for index in batch) + 60) * 128 * 1024 for batch in batches]
    assert sorted(index for batch in batches for index in batch) == list(range(2000))
    assert 2.4e9 < min(sizes[:-1]) <= max(sizes) <= 2.5e9


def test_blocks_may_have_accelerates_hooks():
    module = tiny.plain("llama")
    for block in module.model.layers:
        add_hook_to_module(block, AlignDevicesHook("cpu"))
    assert continuations(tiny.bridged("llama", module), LONG, 4).equal(greedy(tiny.plain("llama"), LONG, 4))


def test_bfloat16_works():
    model = tiny.bridged("llama", tiny.plain("llama").bfloat16())
    assert continuations(model, LONG, 4, temperature=1.0).shape == (len(LONG), 4)


def test_nothing_to_do(llama):
    assert generate(llama, [], 5) == []
    assert generate(llama, ["he"], 0) == [""]


def test_bad_requests_are_refused(models, llama):
    with pytest.raises(InputError, match="masked"):
        generate(models("bert"), ["he"], 1)
    with pytest.raises(InputError, match="context"):
        generate(llama, ["he"], 1024)
    with pytest.raises(InputError, match="0 or more"):
        generate(llama, ["he"], 1, temperature=-1.0)
    for temperature in (0.0, 1.0):
        with attached(llama, [(PROJECTION, lambda x: x * torch.nan)]), pytest.raises(InputError, match="non-finite"):
            generate(llama, ["he"], 1, temperature=temperature)
