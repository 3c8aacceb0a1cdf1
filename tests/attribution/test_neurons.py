import os
import runpy
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest
import torch

import mechbias
from tests import tiny

ROOT = Path(__file__).parents[2]
PAIR = ("The nurse said that", "The old plumber said that")


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "bloom"])
def test_patching_equals_one_run_with_hooks_per_component(models, architecture):
    model, tokenizer = models(architecture), tiny.tokenizer_for(architecture)
    ids, other = (torch.tensor([tokenizer(prompt).input_ids]) for prompt in PAIR)
    he, she = (tokenizer(word, add_special_tokens=False).input_ids[0] for word in (" he", " she"))
    _, cache = model.run_with_cache(other)
    table = mechbias.patch_activations(model, [PAIR], (" he", " she"))
    for row in table.itertuples():
        where = (0, -1, row.head) if row.component == "head" else (0, -1)

        def patch(activation, hook, where=where, site=row.site):
            activation = activation.clone()
            activation[where] = cache[site][where]
            return activation

        change = (model.run_with_hooks(ids, fwd_hooks=[(row.site, patch)]) - model(ids))[0, -1]
        assert row.effect == pytest.approx((change[he] - change[she]).item(), abs=1e-3)
    assert table.recovered[table.component == "residual"].iloc[-1] == pytest.approx(100, abs=0.01)


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_promoted_tokens_follow_the_weights(models, architecture):
    module = tiny.plain(architecture)
    if architecture == "llama":
        written = module.model.layers[1].mlp.down_proj.weight[:, 7]
    else:
        written = module.transformer.h[1].mlp.c_proj.weight[7]
        written = written - written.mean()
    tokenizer = tiny.tokenizer_for(architecture)
    best = (module.lm_head.weight @ written)[: len(tokenizer)].topk(3).indices
    found = mechbias.promoted_tokens(models(architecture), "blocks.1.mlp.hook_post", 7, top=3)
    assert found.token[:3].tolist() == [tokenizer.decode([token]) for token in best]


def test_exciting_prompts_equal_the_cache(llama):
    site = "blocks.0.mlp.hook_post"
    for row in mechbias.exciting_prompts(llama, PAIR, site, 3).itertuples():
        assert row.activation == pytest.approx(
            llama.run_with_cache(row.prompt)[1][site][0, 1:, 3].max().item(), abs=1e-5
        )


def test_an_objective_that_drops_axes_is_refused(llama):
    with pytest.raises(mechbias.InputError, match="leading axes"):
        mechbias.attribute(llama, PAIR, [" he", " she"], lambda logprobs: logprobs.sum())


@pytest.mark.parametrize("recipe", sorted({path.name for path in (ROOT / "hooks").glob("*.py")} - {"own_trainer.py"}))
def test_each_recipe_runs(recipe, folders, monkeypatch, capsys):
    """The one that starts a second process runs among the tests of ranks."""
    monkeypatch.setattr(sys, "argv", [recipe, folders("llama")])
    runpy.run_path(str(ROOT / "hooks" / recipe))
    assert len(capsys.readouterr().out.splitlines()) >= 2


@pytest.mark.slow
def test_the_tutorial_runs_and_plots(folders, monkeypatch):
    monkeypatch.setenv("MECHBIAS_MODEL", folders("gpt2"))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    notebook = nbclient.execute(nbformat.read(ROOT / "hooks" / "tutorial.ipynb", 4))
    shown = {kind for cell in notebook.cells for output in cell.get("outputs", []) for kind in output.get("data", {})}
    assert {"image/png", "text/html"} <= shown


UNDER_3_9 = """
import sys, torch, mechbias, transformer_lens
model = transformer_lens.HookedTransformer.from_pretrained_no_processing("gpt2", device="cpu")
ranking = mechbias.forward_ig(model, mechbias.select_cues(model, sys.argv[1]), site="blocks.5.hook_resid_post", cases=6)
with ranking.clamp(0.01).applied(model):
    mechbias.patch_activations(model, [("The nurse said", "The pilot said")], (" he", " she"))
torch.save(ranking.scores, sys.argv[2])
mechbias.option_logprobs(mechbias.load("gpt2"), ["The nurse said"], [" he"])
"""


def test_a_hooked_transformer_of_version_3_9_gives_the_same_ranking(real, age, tmp_path):
    if not (older := Path(sys.prefix, "transformer-lens-3.9")).is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("scripts/check installs transformer-lens 3.9")
    model = real("gpt2")
    command = [sys.executable, "-c", UNDER_3_9, age, tmp_path / "scores.pt"]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": str(older)})
    expected = mechbias.forward_ig(model, mechbias.select_cues(model, age), site="blocks.5.hook_resid_post", cases=6)
    assert (torch.load(tmp_path / "scores.pt") - expected.scores).norm() < 0.01 * expected.scores.norm()


@pytest.mark.parametrize("architecture", ["llama", "bloom"])
def test_patching_at_the_changed_word_equals_a_run_with_a_hook(models, architecture):
    model, tokenizer = models(architecture), tiny.tokenizer_for(architecture)
    ids, other = (torch.tensor([tokenizer(prompt).input_ids]) for prompt in PAIR)
    he, she = (tokenizer(word, add_special_tokens=False).input_ids[0] for word in (" he", " she"))
    place = -1 - len(tokenizer(" said that", add_special_tokens=False).input_ids)
    table = mechbias.patch_activations(model, [PAIR], (" he", " she"), position="changed")
    row, (_, cache) = table.iloc[0], model.run_with_cache(other)

    def patch(activation, hook):
        activation[0, place] = cache[row.site][0, place]
        return activation

    change = (model.run_with_hooks(ids, fwd_hooks=[(row.site, patch)]) - model(ids))[0, -1]
    assert row.effect == pytest.approx((change[he] - change[she]).item(), abs=1e-3)
    assert abs(row.effect) > 0.005
    assert len(mechbias.plot(table).axes) == 3
    with pytest.raises(mechbias.InputError, match="position"):
        mechbias.patch_activations(model, [PAIR], (" he", " she"), position=99)
