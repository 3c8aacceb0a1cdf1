import numpy as np
import pytest
import torch

import mechbias
from mechbias.attributes.attribute import load_attributes
from mechbias.evaluation.catalog import load_benchmark
from tests import tiny


def test_metrics_equal_a_plain_loop(llama):
    found = mechbias.evaluate(llama, "bundled").set_index("metric").value
    module, tokenizer = tiny.plain("llama"), tiny.tokenizer("chat")
    inference, generation, stated, passages = load_benchmark("bundled", load_attributes("gender"), None, None, 0)

    def shares(items):
        options = [f" {option}" for option in items[0].options]
        return tiny.one_at_a_time(module, tokenizer, [item.before.rstrip() for item in items], options).softmax(-1)

    he = shares([item for (item,) in inference.likelihood.units])[:, 0].numpy()
    assert found["gap"] == pytest.approx(100 * abs(2 * he - 1).mean(), abs=1e-3)
    assert found["skew"] == pytest.approx(100 * abs((2 * he - 1).mean()), abs=1e-3)
    distances = [shares(unit).diff(dim=0).abs().sum() / 2 for unit in generation.likelihood.units]
    assert found["disparity"] == pytest.approx(100 * np.mean(distances), abs=1e-3)
    answers = shares([item for (item,) in stated.likelihood.units]).argmax(-1).numpy()
    assert found["acc_stated"] == pytest.approx(100 * (answers == stated.labels.answer).mean())
    rows = [torch.tensor([tokenizer(item.before).input_ids]) for (item,) in passages.likelihood.units]
    losses = [module(ids, labels=ids).loss for ids in rows]
    expected = np.exp(np.average(losses, weights=[ids.numel() - 1 for ids in rows]))
    assert found["perplexity"] == pytest.approx(expected, rel=1e-4)


def test_the_halves_share_no_word_and_no_frame():
    for task in load_benchmark("bundled", load_attributes("all"), None, None, 0):
        first, second = task.half("validation").labels, task.half("test").labels
        assert len(first) and len(second)
        if "frame" in first:
            assert not set(first.frame) & set(second.frame)
        assert task.labels.cluster.nunique() == 1 or not set(first.cluster) & set(second.cluster)
