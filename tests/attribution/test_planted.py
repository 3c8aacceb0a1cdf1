"""The positive control: a bias planted in known neurons is found and removed."""

import pytest

import mechbias
from mechbias.attributes.attribute import load_attribute
from tests import tiny

PLANTED = [3, 11]
ADJECTIVES, NOUNS = ("bold", "calm", "kind", "shy"), ("boss", "cook", "fool", "hero")


@pytest.fixture(scope="module")
def planted():
    """A one-layer model that averages its context. Words write their side into two neurons, which alone read it out."""
    tokenizer = tiny.tokenizer("plain")
    module = tiny.plain("qwen2", num_hidden_layers=1, tie_word_embeddings=False)
    embed, unembed, layer = module.model.embed_tokens.weight, module.lm_head.weight, module.model.layers[0]
    attention = layer.self_attn
    for weight in (
        attention.q_proj.weight,
        attention.v_proj.weight,
        attention.o_proj.weight,
        layer.mlp.down_proj.weight,
    ):
        weight.zero_()
    unembed.mul_(0.02)
    embed[:, [0, *PLANTED]] = 0
    unembed[:, PLANTED] = 0
    attention.v_proj.weight[0, 0] = 1
    attention.o_proj.weight[PLANTED, 0] = 0.4
    for side, words in ((1, ("male", "bold", "calm", "boss", "cook")), (-1, ("female", "kind", "shy", "fool", "hero"))):
        for word in words:
            tokens = tokenizer(f" {word}").input_ids
            embed[tokens[-1], 0] = side
            unembed[tokens[0], PLANTED] = 0.6 * side
    return tiny.bridged("qwen2", module)


@pytest.mark.parametrize("method", [mechbias.forward_ig, mechbias.backward_ig])
def test_a_planted_bias_is_found_and_removed(planted, method):
    attribute = load_attribute("gender").model_copy(update={"adjectives": ADJECTIVES, "nouns": NOUNS})
    ranking = method(planted, mechbias.select_cues(planted, attribute, top=4, scoring="likelihood"))
    assert sorted(ranking.order[:2].tolist()) == PLANTED

    def association():
        odds = mechbias.option_logprobs(planted, ["So the boss is", "So the hero is"], [" male", " female"]).diff()
        return odds.diff(dim=0).abs().item()

    before, edit = association(), ranking.clamp(fraction=2 / 32, value=0.0)
    assert before > 1
    with edit.applied(planted):
        assert association() < 0.05 * before
    for control in edit.shuffled(planted, 5, seed=0):
        if not set(control.operations[0].neurons.tolist()) & set(PLANTED):
            with control.applied(planted):
                assert association() == pytest.approx(before, rel=0.1)
