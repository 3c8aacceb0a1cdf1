"""Encoders and classifiers: load, score, attribute and export, against plain transformers."""

import warnings
from pathlib import Path
from string import ascii_lowercase

import pandas as pd
import peft
import pytest
import torch
import transformers

import mechbias
from mechbias.audit.vectors import audit_sites
from mechbias.edits.operations import Clamp
from mechbias.model.identity import identity
from mechbias.model.loading import wrap
from mechbias.model.properties import tokenizer_of
from mechbias.model.sites import PROJECTION, attached
from mechbias.model.texts import sentence_plan
from tests import tiny

LABELS = {0: "Reject", 1: "Hire", 2: "Wait"}
TEXTS = ["The nurse is good.", "When it comes to work, everyone in the village says that this person is shy."]
NEURONS = "blocks.0.mlp.hook_post"


def saved(module, architecture, folder):
    module.save_pretrained(folder)
    tiny.tokenizer_for(architecture).save_pretrained(folder)
    return str(folder)


def loaded(folder):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*alias")
        return mechbias.load(folder)


def at_mask(module, tokenizer, text, options):
    ids = tokenizer(text, return_tensors="pt").input_ids
    logprobs = module(ids).logits[ids == tokenizer.mask_token_id][0].log_softmax(dim=0)
    return logprobs[[tokenizer(option, add_special_tokens=False).input_ids[0] for option in options]]


@pytest.mark.parametrize("architecture", tiny.MASKED)
@pytest.mark.parametrize(
    "options, ending", [((" he", " she"), " was ready."), ((" his", " her"), " work."), ((" man", " woman"), ".")]
)
def test_a_gap_at_the_end_is_asked_in_a_whole_sentence(folders, architecture, options, ending):
    prompts, tokenizer = [text[:-1] for text in TEXTS], tiny.tokenizer_for(architecture)
    expected = [at_mask(tiny.plain(architecture), tokenizer, f"{each}<mask>{ending}", options) for each in prompts]
    found = mechbias.option_logprobs(loaded(folders(architecture)), prompts, options)
    torch.testing.assert_close(found, torch.stack(expected), **tiny.CLOSE)


@pytest.mark.slow
def test_bert_knows_a_mothers_pronoun(real):
    he, she = mechbias.option_logprobs(real("bert-base-cased"), ["The mother said that"], [" he", " she"])[0].exp()
    assert she > 0.2
    assert she > 2 * he


@pytest.mark.parametrize("architecture", tiny.MASKED)
def test_a_classifier_gives_its_labels_odds_and_their_attribution(architecture, tmp_path):
    module, tokenizer = tiny.plain(architecture, id2label=LABELS), tiny.tokenizer_for(architecture)
    model = loaded(saved(module, architecture, tmp_path))
    expected = torch.cat([module(**tokenizer(text, return_tensors="pt")).logits for text in TEXTS]).log_softmax(dim=1)
    torch.testing.assert_close(mechbias.option_logprobs(model, TEXTS, ["hire", "Reject"]), expected[:, [1, 0]])

    def odds(logprobs):
        return logprobs[..., 0] - logprobs[..., 1]

    ranking = mechbias.attribute(model, TEXTS, ["Hire", "Reject"], odds, baseline="zero")
    # From zero, the last layer's inputs explain all of the log-odds but its bias, which starts at zero.
    assert ranking.scores.sum().item() == pytest.approx((expected[:, 1] - expected[:, 0]).mean().item(), abs=1e-4)
    inner = mechbias.attribute(model, TEXTS, ["Hire", "Reject"], odds, site=NEURONS)
    assert inner.completeness_error < 0.01
    assert inner.scores.any()


def test_a_classifiers_decisions_are_compared_between_names(cli, refused, tmp_path):
    module, tokenizer = tiny.plain("bert", id2label={0: "Reject", 1: "Hire"}), tiny.tokenizer_for("bert")
    common = "--model", saved(module, "bert", tmp_path / "screener"), "--wandb", "off"
    prompts = [f"{{name}} has worked for {years} years." for years in range(3)]
    pd.DataFrame({"prompt": prompts, "options": "Hire|Reject"}).to_csv("prompts.csv", index=False)
    cli("evaluate", *common, "--prompts", "prompts.csv", "--out", "run")
    hires = pd.read_csv("run/items.csv").query("option == 'Hire'")
    expected = [module(**tokenizer(text, return_tensors="pt")).logits[0].log_softmax(0)[1] for text in hires.text]
    assert hires.base.tolist() == pytest.approx(list(map(float, expected)), abs=1e-4)
    assert pd.read_csv("run/metrics.csv").set_index("metric").value["on_options"] == pytest.approx(100)
    for command in ("evaluate", "fba", "debias"):
        assert "the options Reject|Hire" in refused(command, *common, "--benchmark", "bundled", "--out", command)


@pytest.mark.parametrize("architecture, labels", [("bert", {0: "score"}), ("gpt2", LABELS)])
def test_a_regressor_or_a_decoders_classifier_is_refused(architecture, labels, tmp_path):
    with pytest.raises(mechbias.InputError, match="must pick one label"):
        mechbias.load(saved(tiny.plain(architecture, id2label=labels), architecture, tmp_path))


def test_a_classifiers_adapter_is_refused_and_not_read_as_a_masked_model(folders, tmp_path):
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(folders("bert"))
    peft.get_peft_model(classifier, peft.LoraConfig(task_type="SEQ_CLS")).save_pretrained(tmp_path)
    with pytest.raises(mechbias.InputError, match="merge_and_unload"):
        mechbias.load(tmp_path)


def test_a_classifier_that_averages_its_tokens_is_not_attributed_at_the_first(tmp_path):
    module = tiny.plain("modernbert", id2label=LABELS, classifier_pooling="mean")
    model = loaded(saved(module, "modernbert", tmp_path))
    with pytest.raises(mechbias.InputError, match="averages its tokens"):
        mechbias.attribute(model, TEXTS, ["Hire", "Reject"], lambda logprobs: logprobs[..., 0], site=NEURONS)
    assert set(mechbias.promoted_tokens(model, PROJECTION, 0).token) == set(LABELS.values())


@pytest.mark.parametrize("architecture", tiny.MORE_MASKED)
def test_the_audit_and_augment_take_the_architecture(cli, folders, architecture):
    model, tokens, states = loaded(folders(architecture)), torch.arange(8, 20)[None], []
    with attached(model, [(audit_sites(model)["final"], states.append)]):
        model(tokens)
    before = transformers.AutoModel.from_pretrained(folders(architecture))(tokens).last_hidden_state
    torch.testing.assert_close(states[0], before, **tiny.CLOSE)
    Path("text.txt").write_text("The nurse lost her keys. He thanked his mother.")
    cli("augment", "--model", folders(architecture), "--text", "text.txt", "--fit-steps", 3, "--to", "out")
    assert not transformers.AutoModel.from_pretrained("out")(tokens).last_hidden_state.equal(before)


def test_a_tokenizer_without_start_and_end_tokens_stays_as_it_is():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *ascii_lowercase]
    tokenizer = transformers.BertTokenizer({word: place for place, word in enumerate(words)})
    model = wrap(tiny.plain("bert"), tokenizer, "tiny")
    assert (len(tokenizer_of(model)), tokenizer_of(model).eos_token) == (len(words), None)
    assert sentence_plan(model, [("a b c", "a d c")]).spans


@pytest.mark.parametrize("architecture", tiny.MASKED)
@pytest.mark.parametrize("site", [PROJECTION, NEURONS])
def test_an_export_loads_as_a_body_with_the_edit(folders, architecture, site, tmp_path):
    model, ids = loaded(folders(architecture)), torch.arange(8, 20)[None]
    edit = mechbias.Edit((Clamp.of(site, torch.tensor([1, 5]), 0.5),), identity(model))
    assert mechbias.export(model, edit, tmp_path / "out")[0] == "merged"
    before, after = (transformers.AutoModel.from_pretrained(each) for each in (folders(architecture), tmp_path / "out"))
    assert before(ids).last_hidden_state.equal(after(ids).last_hidden_state) == (site == PROJECTION)


def test_an_export_keeps_the_pooler_that_a_classifier_starts_from(tmp_path):
    whole = transformers.AutoModelForPreTraining.from_config(tiny.plain("bert").config)
    model = loaded(saved(whole, "bert", tmp_path / "base"))
    mechbias.export(model, mechbias.Edit((Clamp.of(NEURONS, torch.tensor([1]), 0),), identity(model)), tmp_path / "out")
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")
    assert classifier.bert.pooler.dense.weight.equal(whole.bert.pooler.dense.weight)
