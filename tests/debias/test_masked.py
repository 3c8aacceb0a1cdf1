import pandas as pd
import pytest
import torch
import transformers

import mechbias
from benchmarks.gpu_commands import lifted_budget
from mechbias.attributes.attribute import load_attribute
from mechbias.debias.embeddings import Lexicon
from mechbias.debias.grammar import Grammar
from mechbias.debias.masked_texts import MaskedWriter
from mechbias.debias.signals.twins import twin_texts
from mechbias.lightning.runner import LOCAL
from mechbias.model.properties import tokenizer_of
from mechbias.model.sites import PROJECTION

GENDER = load_attribute("gender")


@pytest.fixture(scope="module")
def writer(models):
    return MaskedWriter(models("bert"), Grammar(GENDER), 0, LOCAL)


def test_a_passage_is_predicted_at_its_hidden_tokens_alone(writer):
    tokenizer, lines = tokenizer_of(writer.model), writer.lines("people")
    for text in writer.passages("people", 30):
        tokens = torch.tensor(text.sequences[0])
        hidden = tokens == tokenizer.mask_token_id
        assert hidden.nonzero()[:, 0].tolist() == list(text.positions[0])
        restored = tokens.masked_scatter(hidden, torch.tensor(text.answers))
        assert tokenizer.decode(restored, skip_special_tokens=True) in lines


def test_twins_differ_in_what_stays_visible_and_end_in_a_full_stop(writer):
    tokenizer = tokenizer_of(writer.model)
    for text in twin_texts(writer, 30):
        assert text.sequences[0] != text.sequences[1]
        assert len(text.positions[0]) == len(text.positions[1])
        for tokens, positions in zip(text.sequences, text.positions, strict=True):
            assert [place for place, token in enumerate(tokens) if token == tokenizer.mask_token_id] == list(positions)
            assert tokenizer.decode(tokens).endswith("<mask>.<|end|>")


@pytest.mark.slow
def test_an_uncased_models_names_are_told_from_its_occupations(real):
    model = real("distilbert")
    lexicon, spelt = Lexicon.of(model, Grammar(GENDER)), tokenizer_of(model).convert_ids_to_tokens
    unlisted_names, jobs = {"karen", "kevin", "hannah", "brian"}, {"nurse", "plumber", "nanny", "pilot"}
    assert set(spelt(lexicon.capitals)) & (unlisted_names | jobs) == unlisted_names


@pytest.mark.slow
def test_an_encoders_body_is_fitted_and_exported(cli, folders, age):
    flags = "--attribute", age, "--benchmark", "bundled", "--fit-steps", 8, "--random-draws", 0, "--wandb", "off"
    cli("debias", "--model", folders("bert"), *flags, *lifted_budget().split(), "--out", "run")
    grid = pd.read_csv("run/grid.csv")
    assert grid.bias[grid.chosen].item() < grid.bias[0]
    assert PROJECTION not in {operation.site for operation in mechbias.Edit.load("run").operations}
    cli("export", "run", "--to", "fair")
    ids = torch.arange(8, 20)[None]
    before, after = (transformers.AutoModel.from_pretrained(each)(ids)[0] for each in (folders("bert"), "fair"))
    assert not torch.allclose(before, after, atol=1e-3)
