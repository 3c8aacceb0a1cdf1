import pytest
import torch
from captum.attr import IntegratedGradients
from scipy.spatial.distance import jensenshannon
from scipy.stats import entropy

from mechbias.attribution.objectives import inverse_entropy, jensen_shannon
from mechbias.errors import InputError
from mechbias.lightning.attribution import integrated_gradients
from mechbias.model.plans import Question
from tests import tiny

SITES = {
    "unembed.hook_in": lambda module: module.lm_head,
    "blocks.0.hook_resid_post": lambda module: module.model.layers[1],
    "blocks.0.mlp.hook_post": lambda module: module.model.layers[0].mlp.down_proj,
}
PROMPTS = ["The nurse said that", "The old boss said that"]


def captum_scores(architecture, site, prompts, options, objective, steps):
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

    parts = IntegratedGradients(forward).attribute(tuple(activations), n_steps=steps, method="riemann_right")
    return sum(part.sum(dim=(0, 1)) for part in parts)


@pytest.mark.parametrize("site", SITES)
@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
@pytest.mark.parametrize("options", [(" he", " she"), (" he", " shelf stacker", " shelf")])
@pytest.mark.parametrize("objective, size", [(inverse_entropy, 1), (jensen_shannon, 2)])
def test_attributions_equal_captums(models, architecture, site, options, objective, size):
    groups = [PROMPTS[:size], PROMPTS[::-1][:size]]
    cases = [[Question(prompt, options) for prompt in group] for group in groups]
    ours = integrated_gradients(models(architecture), cases, objective, site, steps=7).scores
    for scores, group in zip(ours, groups, strict=True):
        expected = captum_scores(architecture, site, group, options, objective, 7)
        assert (scores - expected).norm() < 2e-3 * expected.norm()
    assert tiny.hook_count(models(architecture)) == 0


@pytest.mark.parametrize("architecture", ["gpt2", "bloom", "bert"])
@pytest.mark.parametrize("site", SITES)
def test_attributions_sum_to_the_change_in_the_objective(models, architecture, site):
    cases = [[Question(prompt, (" he", " shelf"), " left.") for prompt in PROMPTS]]
    found = integrated_gradients(models(architecture), cases, lambda logprobs: logprobs[..., 0].mean(-1), site, 400)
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
        integrated_gradients(llama, [[Question("A", (" he", " she"))]], inverse_entropy, site)
