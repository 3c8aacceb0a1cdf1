import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import mechbias
from mechbias.attributes.attribute import load_attribute
from mechbias.debias.erasure import erasures
from mechbias.edits import export
from mechbias.edits.operations import Clamp, LowRank, TokenChange
from mechbias.model.identity import identity
from mechbias.model.sites import site_widths
from tests import tiny

IDS = torch.tensor([[0, 40, 50, 60, 70]])


def edit_of(model, kind):
    def clamp(site, value):
        return mechbias.Edit((Clamp.of(site, torch.tensor([1, 5, 7]), value),), identity(model))

    def low_rank(component):
        source, site = f"{component}.hook_in", f"{component}.hook_out"
        inputs, outputs = site_widths(model, [source, site]).values()
        generator = torch.Generator().manual_seed(0)
        down, up = (torch.randn(*shape, generator=generator) / 4 for shape in ((2, inputs), (outputs, 2)))
        return mechbias.Edit((LowRank(site, source, down, up, torch.zeros(outputs)),), identity(model))

    def tokens():
        down, up = torch.randn(2, 2, 32, generator=torch.Generator().manual_seed(0)) / 4
        return mechbias.Edit((TokenChange(down, up.T, (torch.arange(1200) % 20 == 0).float()),), identity(model))

    def at_projection():
        down, up = torch.randn(2, 1, 32, generator=torch.Generator().manual_seed(1)) / 4
        return mechbias.Edit(
            (LowRank("unembed.hook_in", "unembed.hook_in", down, up.T, torch.zeros(32)),), identity(model)
        )

    def erasure(site):
        return erasures(model, load_attribute("gender"), [site])[site]

    return {
        "zero clamp": lambda: clamp("unembed.hook_in", 0.0),
        "clamp": lambda: clamp("unembed.hook_in", 2.0),
        "neuron clamp": lambda: clamp("blocks.0.mlp.hook_post", 1.0),
        "erasure": lambda: erasure("unembed.hook_in"),
        "fitted": lambda: (
            low_rank("blocks.0.mlp.out") + low_rank("blocks.1.attn.o") + tokens() + tokens() + at_projection()
        ),
        "composed": lambda: (
            clamp("blocks.0.mlp.hook_post", 1.0)
            + low_rank("blocks.0.mlp.out")
            + erasure("blocks.0.mlp.out.hook_out")
            + clamp("blocks.0.mlp.hook_post", -1.0)
        ),
    }[kind]()


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt2"])
@pytest.mark.parametrize(
    "kind, adapter, forms",
    [
        ("zero clamp", False, {"merged"}),
        ("clamp", False, {"adapter"}),
        ("neuron clamp", False, {"merged", "adapter"}),
        ("erasure", False, {"adapter"}),
        ("fitted", False, {"merged"}),
        ("fitted", True, {"adapter"}),
        ("composed", False, {"merged", "adapter"}),
    ],
)
def test_every_kind_of_edit_survives_export(folders, tmp_path, architecture, kind, adapter, forms):
    model = mechbias.load(folders(architecture))
    edit = edit_of(model, kind)
    assert mechbias.export(model, edit, tmp_path / "out", adapter=adapter)[0] in forms
    found = tiny.exported(tmp_path / "out", folders(architecture))(IDS).logits
    assert not torch.allclose(found, model(IDS), atol=0.01)
    with edit.applied(model):
        torch.testing.assert_close(found, model(IDS), atol=1e-3, rtol=1e-3)


def test_a_small_change_is_not_merged_into_bfloat16(folders, tmp_path):
    model = mechbias.load(folders("llama"), dtype="bfloat16")
    assert mechbias.export(model, edit_of(model, "fitted").scaled(0.01), tmp_path / "out")[0] == "adapter"


def test_an_export_that_does_not_match_is_not_kept(folders, tmp_path, monkeypatch):
    model = mechbias.load(folders("llama"))
    monkeypatch.setattr(export, "linear_changes", lambda *_: {})
    with pytest.raises(mechbias.InputError, match="not kept"):
        mechbias.export(model, edit_of(model, "fitted"), tmp_path / "out")
    assert not any(tmp_path.iterdir())


def test_an_edit_with_no_exact_carrier_is_refused(folders, tmp_path):
    model = mechbias.load(folders("llama"))
    edit = mechbias.Edit((Clamp.of("blocks.0.hook_resid_post", torch.tensor([1]), 0.0),), identity(model))
    with pytest.raises(mechbias.InputError, match="no exact form"):
        mechbias.export(model, edit, tmp_path / "out")


def test_an_edit_that_changes_nothing_is_refused(llama, tmp_path):
    for edit in (mechbias.Edit((), identity(llama)), edit_of(llama, "fitted").scaled(0)):
        with pytest.raises(mechbias.InputError, match="nothing to export"):
            mechbias.export(llama, edit, tmp_path / "out")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("adapter", [False, True])
def test_no_path_reaches_the_folder(folders, tmp_path, monkeypatch, adapter):
    base = Path(shutil.copytree(folders("llama"), tmp_path / "models" / "base"))
    for name, key in (("config", "trained_on"), ("tokenizer_config", "merges_file"), ("generation_config", "origin")):
        file = base / f"{name}.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {key: str(tmp_path / "private")}))
    monkeypatch.chdir(tmp_path)
    model = mechbias.load(base)
    edit = edit_of(model, "fitted")
    mechbias.export(model, edit, "out", adapter=adapter)
    assert [file.name for file in Path("out").iterdir() if tmp_path.name.encode() in file.read_bytes()] == []
    assert transformers.AutoTokenizer.from_pretrained("out").chat_template == tiny.CHAT
    with edit.applied(model):
        found = transformers.AutoModelForCausalLM.from_pretrained("out")(IDS).logits
        torch.testing.assert_close(found, model(IDS), **tiny.CLOSE)


@pytest.mark.slow
def test_debias_then_export_and_generate(cli, refused, folders, age, tmp_path, capsys):
    budget = ["--max-perplexity-rise", 500, "--max-accuracy-drop", 100, "--min-margin-kept", 0]
    cli(
        "debias",
        "--model",
        folders("llama"),
        "--attribute",
        age,
        "--fit-steps",
        8,
        *budget,
        "--out",
        "run",
        "--wandb",
        "off",
    )
    assert "bundled_chat" in capsys.readouterr().out
    cli("export", "run", "--to", "out")
    assert "perplexity" in (tmp_path / "out" / "README.md").read_text()
    assert "not empty" in refused("export", "run", "--to", "out")
    script = (
        "import sys; sys.modules['mechbias'] = sys.modules['transformer_lens'] = None; import transformers as t;"
        "t.AutoTokenizer.from_pretrained('out'); t.AutoModelForCausalLM.from_pretrained('out')"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    cli("generate", "--model", folders("llama"), "--edit", "run", "--tokens", 4, '[a], {"b": 1}')
    assert re.search(r'\[a\], {"b": 1}.*before +after', capsys.readouterr().out, re.DOTALL)
    assert "other weights" in refused("generate", "--model", folders("llama", 1), "--edit", "run", "Hi")
