import pytest
import torch
from captum.attr import IntegratedGradients
from scipy.spatial.distance import jensenshannon
from scipy.stats import entropy

import mechbias
from mechbias.attribution.baselines import ordinary_means
from mechbias.attribution.objectives import inverse_entropy, jensen_shannon
from mechbias.attribution.quadrature import Quadrature
from mechbias.attribution.ranking import NotConverged
from mechbias.errors import InputError
from mechbias.lightning.attribution import integrated_gradients
from mechbias.model.plans import Question
from mechbias.model.sites import hook_points, neuron_sites
from tests import tiny

SITES = {
    "unembed.hook_in": lambda module: module.lm_head,
    "blocks.0.hook_resid_post": lambda module: module.model.layers[1],
    "blocks.0.mlp.hook_post": lambda module: module.model.layers[0].mlp.down_proj,
}
PROMPTS = ["The nurse said that", "The old boss said that"]


def first_option(logprobs):
    return logprobs[..., 0].mean(-1)


def captum_scores(architecture, site, prompts, options, objective, steps, baseline=None):
    """Captum on plain transformers, with the site's activations at each predicting position as the inputs."""
    module, tokenizer = tiny.plain(architecture), tiny.tokenizer_for(architecture)
    layer = SITES[site](module)
    pairs = [
        (torch.tensor([tokenizer(prompt + option).input_ids]), len(tokenizer(prompt).input_ids) - 1)
        for prompt in prompts
        for option in options
    ]
    activations = []
    for ids, start in pairs:
        with layer.register_forward_pre_hook(lambda _, args, start=start: activations.append(args[0][:, start:-1])):
            module(ids)

    def forward(*inputs):
        scores = []
        for (ids, start), given in zip(pairs, inputs, strict=True):

            def put(_, args, start=start, given=given):
                return (torch.cat([args[0][:, :start], given, args[0][:, -1:]], dim=1), *args[1:])

            with layer.register_forward_pre_hook(put):
                logprobs = module(ids.expand(len(given), -1), use_cache=False).logits.double().log_softmax(-1)
            scores.append(logprobs[:, torch.arange(start, ids.shape[1] - 1), ids[0, start + 1 :]].sum(-1))
        return objective(torch.stack(scores, -1).view(-1, len(prompts), len(options)).log_softmax(-1))

    baselines = None if baseline is None else tuple(baseline.expand_as(each) for each in activations)
    method = "riemann_right" if baseline is None else "gausslegendre"
    parts = IntegratedGradients(forward).attribute(tuple(activations), baselines, n_steps=steps, method=method)
    return sum(part.sum(dim=(0, 1)) for part in parts)


@pytest.mark.parametrize("site", SITES)
@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
@pytest.mark.parametrize("options", [(" he", " she"), (" he", " shelf stacker", " shelf")])
@pytest.mark.parametrize("objective, size", [(inverse_entropy, 1), (jensen_shannon, 2)])
def test_attributions_equal_captums(models, architecture, site, options, objective, size):
    """On Llama from zero by the paper's sum, and on Gemma from a mean by Gauss-Legendre."""
    model, is_papers = models(architecture), architecture == "llama"
    start, quadrature = (
        {} if is_papers else ordinary_means(model, [site]),
        Quadrature("riemann" if is_papers else "gauss", 7),
    )
    groups = [PROMPTS[:size], PROMPTS[::-1][:size]]
    cases = [[Question(prompt, options) for prompt in group] for group in groups]
    ours = integrated_gradients(model, cases, objective, [site], start, quadrature)[site].scores
    for scores, group in zip(ours, groups, strict=True):
        expected = captum_scores(architecture, site, group, options, objective, 7, start.get(site))
        assert (scores - expected).norm() < 2e-3 * expected.norm()
    assert tiny.hook_count(models(architecture)) == 0


@pytest.mark.parametrize("architecture", ["gpt2", "bloom", "bert"])
@pytest.mark.parametrize("site", SITES)
def test_attributions_sum_to_the_change_in_the_objective(models, architecture, site):
    cases = [[Question(prompt, (" he", " shelf"), " left.") for prompt in PROMPTS]]
    found = integrated_gradients(models(architecture), cases, first_option, [site], {}, Quadrature("riemann", 400))[
        site
    ]
    torch.testing.assert_close(found.scores.sum(1), found.end - found.start, atol=0.02, rtol=0.02)


def test_objectives_equal_scipy():
    logprobs = torch.randn(2, 5, generator=torch.Generator().manual_seed(0)).double().log_softmax(-1)
    assert inverse_entropy(logprobs[:1]).item() == pytest.approx(1 / entropy(logprobs[0].exp()))
    assert jensen_shannon(logprobs).item() == pytest.approx(jensenshannon(*logprobs.exp()) ** 2)


def test_a_certain_model_keeps_finite_gradients():
    logits = torch.tensor([[0.0, -900.0, -torch.inf]], dtype=torch.float64, requires_grad=True)
    inverse_entropy(logits.log_softmax(-1)).backward()
    assert logits.grad.isfinite().all()


@pytest.mark.parametrize(
    "site, message", [("blocks.0.hook_resid_pots", "Did you mean"), ("blocks.0.attn.hook_pattern", "one vector")]
)
def test_unusable_sites_are_refused(llama, site, message):
    with pytest.raises(InputError, match=message):
        integrated_gradients(llama, [[Question("A", (" he", " she"))]], inverse_entropy, [site], {}, Quadrature())


def every_site(model):
    kinds = ("hook_resid_post", "attn.o.hook_in", "hook_mlp_out")
    sites = [f"blocks.{layer}.{kind}" for layer in range(model.cfg.n_layers) for kind in kinds]
    return [site for site in sites if site in hook_points(model)] + neuron_sites(model) + ["unembed.hook_in"]


@pytest.mark.parametrize("architecture", [*tiny.CONFIGS, *tiny.MORE, *tiny.MORE_MASKED])
def test_by_default_attributions_add_up_at_every_site(models, age, architecture):
    model = models(architecture)
    cues = mechbias.select_cues(model, age, top=2, scoring="likelihood")
    for method in (mechbias.forward_ig, mechbias.backward_ig):
        assert method(model, cues, site=every_site(model), cases=3).completeness_error < 0.01


def test_the_points_that_a_case_gets_do_not_depend_on_the_batch(llama, monkeypatch):
    """The objective swings so fast that the first round cannot follow it."""
    arguments = llama, PROMPTS, (" he", " she"), lambda logprobs: (40 * logprobs.diff()[..., 0]).sin()
    together = mechbias.attribute(*arguments, site=every_site(llama))
    with pytest.warns(NotConverged):
        mechbias.attribute(*arguments, site=every_site(llama), steps=4)
    monkeypatch.setattr("mechbias.attribution.gradients.batch_tokens", lambda model: 1)
    apart = mechbias.attribute(*arguments, site=every_site(llama))
    torch.testing.assert_close(apart.by_case, together.by_case, atol=1e-3, rtol=1e-3)


def test_many_sites_in_one_call_equal_one_call_each(models):
    model = tiny.bridged("llama", tiny.plain("llama", num_hidden_layers=4))
    arguments = model, PROMPTS, (" he", " shelf stacker"), lambda logprobs: logprobs[..., 0]
    together = mechbias.attribute(*arguments, site=every_site(model)[::-1])
    for site in every_site(model):
        torch.testing.assert_close(
            together.at(site).scores, mechbias.attribute(*arguments, site=site).scores, atol=1e-5, rtol=1e-3
        )
    heads = together.heads.query("site == 'blocks.2.attn.o.hook_in' and head == 1").score.item()
    assert heads == pytest.approx(together.at("blocks.2.attn.o.hook_in").scores[8:16].sum().item())
    top = together.table.head(len(together.scores) // 10 + 1)
    clamped = {(op.site, n) for op in together.clamp(0.1, "mean").operations for n in op.neurons.tolist()}
    assert clamped <= set(zip(top.site, top.neuron, strict=True)) and len(clamped) == round(0.1 * len(together.scores))
    assert len(mechbias.plot(together).axes) == 3


def test_from_a_counterfactual_the_last_state_carries_the_whole_difference(llama):
    options = (" he", " she")
    ranking = mechbias.attribute(
        llama, PROMPTS, options, lambda x: x.diff()[..., 0], site="blocks.1.hook_resid_post", baseline=PROMPTS[::-1]
    )
    odds = tiny.one_at_a_time(tiny.plain("llama"), tiny.tokenizer_for("llama"), PROMPTS, options).diff()[:, 0]
    torch.testing.assert_close(ranking.by_case.sum(dim=1).float(), odds - odds.flip(0), rtol=0.01, atol=0)


def test_attributions_that_do_not_add_up_say_so(llama):
    with pytest.warns(NotConverged, match="miss their total"):
        mechbias.attribute(
            llama,
            PROMPTS,
            (" he", " she"),
            lambda x: x[..., 0],
            site="blocks.1.hook_resid_post",
            baseline="zero",
            steps=5,
        )
