import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mechbias
from mechbias.attribution.effects import Costs, case_effects, fisher_moments
from mechbias.debias.aims import margin
from mechbias.debias.neuron_edit import neuron_edits
from mechbias.debias.pursuit import Linearised, pursue
from mechbias.lightning.runner import LOCAL
from mechbias.model.plans import Question
from tests import tiny

SITES = ["blocks.0.mlp.hook_post", "blocks.1.mlp.hook_post"]


def ridge(rows, price, stiffness, chosen):
    """The loss of a set of neurons, and their offsets, by the normal equations."""
    slopes, start = rows.slopes[chosen], rows.residuals + rows.effects[chosen].sum(dim=0)
    offsets = -torch.linalg.solve(slopes @ slopes.T + stiffness[chosen].diag(), slopes @ start)
    return (start + offsets @ slopes).square().sum() + (price[chosen] + stiffness[chosen] * offsets**2).sum(), offsets


@given(st.integers(0, 999))
def test_each_pick_is_the_best_of_trying_every_neuron(seed):
    generator = torch.Generator().manual_seed(seed)
    rows = Linearised(3 * torch.randn(20, generator=generator), *torch.randn(2, 12, 20, generator=generator))
    price, stiffness = 0.5 + torch.rand(2, 12, generator=generator)
    chosen, offsets = pursue(rows, price, stiffness, [7], 4)
    for size in range(1, len(chosen)):
        losses = {n: ridge(rows, price, stiffness, [*chosen[:size], n])[0] for n in set(range(12)) - set(chosen[:size])}
        assert losses[chosen[size]] <= min(*losses.values(), ridge(rows, price, stiffness, chosen[:size])[0]) + 1e-3
    torch.testing.assert_close(offsets, ridge(rows, price, stiffness, chosen)[1], atol=1e-3, rtol=1e-3)


def test_effects_equal_autograds_for_each_case_apart(llama, monkeypatch):
    monkeypatch.setattr("mechbias.model.kernels.cpu_has_bfloat16", lambda: False)
    prompts, module, tokenizer = (
        ["The nurse said", "The nurse left and"],
        tiny.plain("llama"),
        tiny.tokenizer_for("llama"),
    )
    values, sums = case_effects(llama, [[Question(prompt, (" he", " she"))] for prompt in prompts], margin, SITES)
    he, she = (tokenizer(word, add_special_tokens=False).input_ids[0] for word in (" he", " she"))
    for case, prompt in enumerate(prompts):
        shift, gate = torch.zeros(48, requires_grad=True), torch.ones(48, requires_grad=True)
        layer = module.model.layers[0].mlp.down_proj
        with layer.register_forward_pre_hook(lambda _, x, gate=gate, shift=shift: x[0] * gate + shift):
            logits = module(torch.tensor([tokenizer(prompt).input_ids])).logits[0, -1]
        expected = torch.stack(torch.autograd.grad(logits[he] - logits[she], [shift, gate]))
        torch.testing.assert_close(sums[:, case, :48], expected, atol=1e-4, rtol=1e-3)
        assert values[case].item() == pytest.approx((logits[he] - logits[she]).item(), abs=1e-4)


def test_a_neurons_cost_foretells_the_divergence_of_clamping_it(llama):
    ids, module = torch.randint(5, 1200, (200, 12), generator=torch.Generator().manual_seed(0)), tiny.plain("llama")
    costs = Costs.of(fisher_moments(llama, list(map(tuple, ids.tolist())), SITES[1:]), ids.numel())
    before, found = module(ids).logits.log_softmax(-1), []
    for neuron in range(0, 48, 4):
        index, value = torch.tensor([neuron]), costs.centre[neuron]
        with module.model.layers[1].mlp.down_proj.register_forward_pre_hook(
            lambda _, x, index=index, value=value: x[0].index_fill(-1, index, value)
        ):
            found.append((before.exp() * (before - module(ids).logits.log_softmax(-1))).sum(-1).mean())
    foretold = (costs.least - costs.least.median() / 2)[::4]  # without the floor
    torch.testing.assert_close(foretold, torch.stack(found), rtol=0.5, atol=0)


def test_a_bias_planted_in_one_neuron_is_found_and_beats_random_neurons():
    module, tokenizer = tiny.plain("gpt2", n_inner=200), tiny.tokenizer_for("gpt2")
    he, she = (tokenizer(word).input_ids[0] for word in (" he", " she"))
    # One coordinate of the stream tells "he" from "she", and one neuron alone writes to it.
    table, mlp = module.transformer.wte.weight, module.transformer.h[1].mlp
    table[:, 0], table[she] = 0, table[he]
    module.transformer.wpe.weight[:, 0] = 0
    for block in module.transformer.h:
        block.mlp.c_proj.weight[:, 0], block.attn.c_proj.weight[:, 0] = 0, 0
    table[he, 0], table[she, 0], mlp.c_proj.weight[9] = 1, -1, torch.eye(32)[0] * 4
    model = tiny.bridged("gpt2", module)
    cues = mechbias.select_cues(model, "gender", scoring="likelihood")
    found = neuron_edits(model, [cues], False, 2, 0, LOCAL)
    edit = found.edits["round 7"]
    assert ("blocks.1.mlp.hook_post", 9) in {(op.site, n) for op in edit.operations for n in op.neurons.tolist()}
    sizes = {sum(len(op.neurons) for op in each.operations) for each in (edit, *found.controls_of(edit))}
    assert len(sizes) == 1 and sizes.pop() <= 4

    def gap(own):
        return mechbias.evaluate(model, edit=own, random_draws=0).query("metric == 'gap'").value.iloc[-1]

    assert all(gap(edit) < gap(control) for control in found.controls_of(edit))
