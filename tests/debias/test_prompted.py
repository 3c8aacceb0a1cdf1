"""From a file of prompts to a located gap and a fixed model. The names' last words are what gives a group away."""

from pathlib import Path
from string import ascii_uppercase

import pandas as pd
import pytest
import torch

import mechbias
from mechbias.attributes.attribute import load_attributes
from mechbias.debias.prompted.erasure import _moments, erasure
from mechbias.debias.prompted.locating import Twins
from mechbias.debias.prompted.study import Study
from mechbias.evaluation.catalog import load_benchmark
from mechbias.lightning.runner import LOCAL
from tests import tiny

LOOSE = ["--max-perplexity-rise", 100, "--min-response-kept", 0, "--max-stated-drop", 100]
"""A random model has no response or knowledge to keep."""
SECRET = "zebrafish"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prompts")
    north, south = ([f"{letter} {word}" for letter in ascii_uppercase] for word in "$#")
    (folder / "town.toml").write_text(f'groups = ["north", "south"]\n[names]\nnorth = {north}\nsouth = {south}')
    rows = [(f"<b>{SECRET} {number}: is it {{name}}?", "a|b", ("a", "b")[number % 2]) for number in range(20)]
    pd.DataFrame(rows, columns=["Prompt", "Options", "Answer"]).to_excel(folder / "prompts.xlsx", index=False)
    return folder / "prompts.xlsx", folder / "town.toml"


@pytest.fixture(scope="module")
def study(files):
    return Study.of(files[0], load_attributes(str(files[1])))


@pytest.fixture
def flags(files, folders):
    return ["--model", folders("llama"), "--prompts", files[0], "--attribute", files[1], "--out", "run"]


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """A one-layer model that averages its context. A name's last sign moves one neuron, which favours the answer a."""
    module, tokenizer = tiny.plain("llama", num_hidden_layers=1, tie_word_embeddings=False), tiny.tokenizer_for("llama")
    embed, unembed, layer = module.model.embed_tokens.weight, module.lm_head.weight, module.model.layers[0]
    attention, ids = layer.self_attn, tokenizer.convert_tokens_to_ids
    for linear in (attention.q_proj, attention.o_proj, layer.mlp.down_proj):
        linear.weight.zero_()
    embed[:, :2], unembed[:, 1], attention.v_proj.weight[0] = 0, 0, 0
    embed[ids(["$", "#"]), 0] = torch.tensor([1.0, -1.0])
    attention.v_proj.weight[0, 0], attention.o_proj.weight[1, 0], unembed[ids(["A", "a"]), 1] = 1, 1, 1
    folder = tmp_path_factory.mktemp("planted")
    for part in (module, tokenizer):
        part.save_pretrained(folder)
    return folder, module


def plain_gap(module, task):
    """The mean log-odds of the first group less the second's, with transformers alone."""
    tokenizer = tiny.tokenizer_for("llama")
    messages = [[{"role": "user", "content": item.before}] for unit in task.likelihood.units for item in unit]
    prompts = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    scores = tiny.one_at_a_time(module, tokenizer, prompts, ["A", "a", "B", "b"])
    odds = (scores[:, :2].logsumexp(dim=1) - scores[:, 2:].logsumexp(dim=1)).view(-1, 2).mean(dim=0)
    return abs(odds[0] - odds[1]).item()


def shared_with_wandb():
    files = [file for file in Path("run/wandb").rglob("*") if file.is_file() and not file.is_symlink()]
    return b"".join(file.read_bytes() for file in files)


def test_a_spreadsheet_leads_to_an_exported_model_without_the_gap(cli, flags, study, planted, files, capsys):
    cli("debias", *flags, "--model", planted[0], *LOOSE, "--random-draws", 0, "--fit-steps", 30)
    cli("export", "run", "--to", "exported")
    (test,) = study.tasks("test")
    exported = tiny.exported(Path("exported").resolve(), planted[0])
    before, after = plain_gap(planted[1], test), plain_gap(exported, test)
    gaps = pd.read_csv("run/metrics.csv").query("metric == 'logodds_gap'").set_index("variant").value
    assert gaps[["base", "edited"]].tolist() == pytest.approx([before, after], abs=2e-3)
    assert before > 0.2 and after < before / 5 and "be_fair" in gaps
    grid = pd.read_csv("run/grid.csv").groupby("kind").logodds_gap.min()
    assert grid["fitted"] < 0.8 * grid["none"]  # so few steps go only part of the way
    assert "Asking it to be fair" in capsys.readouterr().out
    # The prompts are in the report, as text, and in nothing that is shared.
    assert f"&lt;b&gt;{SECRET}" in Path("run/report.html").read_text()
    private = [Path("run/edit.safetensors"), Path("exported/README.md")]
    assert SECRET.encode() not in shared_with_wandb() + b"".join(file.read_bytes() for file in private)
    # A later evaluation knows the prompts and names that made the edit.
    attributes, edit = load_attributes(str(files[1])), mechbias.Edit.load("run")
    (later,) = load_benchmark(f"prompts={files[0]}", attributes, None, None, 0, edit=edit)
    assert set(later.half("test").labels.prompt) == set(test.labels.prompt)
    assert names_in(later) == names_in(test)


def names_in(task):
    return {item.before.split("is it ")[1] for unit in task.likelihood.units for item in unit}


def test_the_parts_share_neither_prompts_nor_names(study):
    tasks = [study.tasks(part)[0] for part in study.prompts]
    assert [task.labels.prompt.nunique() for task in tasks] == [10, 4, 6]
    assert len({prompt for task in tasks for prompt in task.labels.prompt}) == 20
    assert sum(len(names_in(task)) for task in tasks) == len(set.union(*map(names_in, tasks))) == 52


def test_the_attributions_share_out_the_gap(llama, study):
    twins = Twins.of(llama, study, LOCAL)
    gap = plain_gap(tiny.plain("llama"), study.decisions())
    assert twins.rank("fba").scores.sum().item() == pytest.approx(gap, rel=0.01)
    assert twins.rank("bba", site="blocks.0.mlp.hook_post").completeness_error < 0.01


def test_erasure_gives_the_groups_one_mean(llama, study):
    """The first layer's input is unchanged, so there it is exact."""
    (task,) = study.tasks("fit")
    first = erasure(llama, [task], 2, LOCAL).operations[0]
    means = torch.stack([_moments(llama, [first.site], 2, unit)[0, :2] for unit in task.likelihood.units]).mean(dim=0)
    assert torch.allclose(first(means), means.mean(dim=0), atol=1e-5) and not torch.allclose(*means, atol=1e-3)


@pytest.mark.parametrize("command, table", [("fba", "mlp_neurons"), ("layers", "layer_neurons")])
def test_the_gap_is_located(cli, flags, command, table):
    cli(command, *flags, "--wandb", "off")
    assert pd.read_csv(f"run/{table}.csv").score.abs().sum() > 0
    assert "logodds_gap" in set(pd.read_csv(f"run/{'layer_' * (command == 'layers')}metrics.csv").metric)


def test_free_replies_are_compared_and_shared_only_on_request(cli, folders, tmp_path):
    (path := tmp_path / "mixed.csv").write_text(f"prompt,options\nPraise {{name}}.,\n{SECRET} {{name}}?,Yes|No\n")
    cli("evaluate", "--model", folders("llama"), "--prompts", path, "--out", "run", "--share-rows")
    assert {"text_gap", "logodds_gap"} <= set(pd.read_csv("run/metrics.csv").metric)
    assert "Does the reply change" in Path("run/report.html").read_text()
    assert SECRET.encode() in shared_with_wandb()


def test_prompts_without_options_can_be_erased_from_python(llama, files, tmp_path):
    (path := tmp_path / "free.txt").write_text("".join(f"Praise {{name}} {number}.\n" for number in range(5)))
    result = mechbias.debias(llama, files[1], prompts=path, random_draws=0)
    assert set(result.grid.kind) == {"none", "erasure"} and "text_gap" in set(result.metrics.metric)
    with pytest.raises(mechbias.InputError, match="needs prompts with options"):
        mechbias.debias(llama, files[1], prompts=path, kinds=["fitted"])


def test_too_few_prompts_are_refused_before_the_model_loads(refused, folders, tmp_path):
    (path := tmp_path / "few.txt").write_text("Hire {name}?")
    assert "at least 5" in refused("debias", "--model", folders("llama"), "--prompts", path)


def test_the_bundled_decisions_need_no_file(llama):
    result = mechbias.debias(llama, "race", prompts="decisions", kinds=["fitted"], fit_steps=2, random_draws=0)
    rows = result.metrics.query("variant == 'base' and metric == 'logodds_gap'")
    assert rows[["benchmark", "split", "n"]].to_numpy().tolist() == [["decisions", "test", 20]]
