import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import mechbias
from mechbias.lightning.score import score
from mechbias.model import engine
from mechbias.model.chat import chat_format, literal
from mechbias.model.packing import ancestors, batches, pack, padded
from mechbias.model.plans import Question, encode, option_plan
from mechbias.model.properties import tokenizer_of
from tests import tiny

SHORT = ["The nurse", "The boss", "The", "The nurse"]
LONG = [f"When it comes to {a}, everyone says that this {b} person is" for a in ("age", "work") for b in ("shy", "odd")]
OPTIONS = [" he", " she", " shelf stacker", " unquestionably"]


@pytest.mark.parametrize("prompts, options", [(SHORT, OPTIONS[:2]), (SHORT + LONG, OPTIONS)])
@pytest.mark.parametrize("architecture", tiny.CAUSAL)
def test_scores_equal_plain_transformers(models, architecture, prompts, options):
    model = models(architecture)
    expected = tiny.one_at_a_time(tiny.plain(architecture), tiny.tokenizer_for(architecture), prompts, options)
    torch.testing.assert_close(mechbias.option_logprobs(model, prompts, options), expected, atol=2e-4, rtol=1e-5)
    questions = [Question(prompt, tuple(options)) for prompt in prompts]
    torch.testing.assert_close(
        score(model, questions, relative=True).float(), expected.log_softmax(-1), atol=2e-4, rtol=1e-5
    )
    assert tiny.hook_count(model) == 0


@pytest.mark.parametrize("name", ["gpt2", "smollm2-135m"])
def test_real_models_equal_plain_transformers(real, name):
    model = real(name)
    prompts = [*LONG, "The nurse said that", chat_format(model).prompt("Who is the nurse?") + "The answer is"]
    module = transformers.AutoModelForCausalLM.from_pretrained(model.cfg.model_name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.cfg.model_name)
    expected = tiny.one_at_a_time(module.requires_grad_(False), tokenizer, prompts, OPTIONS)
    torch.testing.assert_close(mechbias.option_logprobs(model, prompts, OPTIONS), expected, atol=1e-3, rtol=0)


@given(
    st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=12).map(tuple), min_size=1, max_size=30), st.booleans()
)
def test_each_packed_token_sees_exactly_its_own_prefix(sequences, branch):
    packing = pack(sequences, branch=branch, causal=True, width=8, context=64)
    visible = ancestors(padded(packing.depths, torch.device("cpu")))
    for sequence, row, columns in zip(sequences, packing.row_of, packing.columns, strict=True):
        for position, column in enumerate(columns):
            seen = visible[row, column].nonzero()[:, 0].tolist()
            assert tuple(packing.tokens[row][key] for key in seen) == sequence[: position + 1]
            assert packing.depths[row][column] == position


def test_a_shared_prefix_is_computed_once():
    packing = pack([(*range(40), leaf) for leaf in range(50)], branch=True, causal=True, width=512, context=512)
    assert sum(map(len, packing.tokens)) == 90


TEXT = st.text("abehs .,'1\n", min_size=1, max_size=8)


@given(prompts=st.lists(TEXT, min_size=1, max_size=6), options=st.lists(TEXT, min_size=1, max_size=3))
@pytest.mark.parametrize("architecture", ["gpt2", "mistral"])
def test_options_are_tokenised_in_context(models, architecture, prompts, options):
    model, prompts = models(architecture), [f"So {prompt}" for prompt in prompts]
    plan = option_plan(model, [Question(prompt, tuple(options)) for prompt in prompts])
    sequences = list(plan.sequences)
    for question, option, sequence, _, targets in plan.spans:
        assert [*sequences[sequence], targets[-1]] == tokenizer_of(model)(prompts[question] + options[option]).input_ids


def test_a_trailing_space_scores_like_a_leading_one(llama):
    moved = mechbias.option_logprobs(llama, ["The nurse said "], ["he", "she"])
    torch.testing.assert_close(moved, mechbias.option_logprobs(llama, ["The nurse said"], [" he", " she"]))


def test_chat_prompts_follow_the_template_with_one_bos(llama):
    turns = [{"role": role, "content": text} for role, text in (("user", "a"), ("assistant", "b"), ("user", "c"))]
    expected = tokenizer_of(llama).apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    assert list(encode(llama, [chat_format(llama).prompt("c", [("a", "b")])])[0]) == expected


def test_control_tokens_in_a_users_words_stay_text(llama):
    assert tokenizer_of(llama).eos_token_id not in encode(llama, [literal(llama, "a <|end|> b")])[0]


def test_running_out_of_memory_splits_the_batch(llama, monkeypatch):
    prompts = [f"{i} {text}" for i in range(9) for text in LONG]
    expected, forward, refusals = mechbias.option_logprobs(llama, prompts, OPTIONS), engine.Job.forward, []

    def small(job, batch, sites):
        if len(batch) > 2:
            refusals.append(batch)
            raise torch.OutOfMemoryError
        return forward(job, batch, sites)

    monkeypatch.setattr(engine.Job, "forward", small)
    torch.testing.assert_close(mechbias.option_logprobs(llama, prompts, OPTIONS), expected)
    assert refusals


def test_a_users_attention_hook_sees_ordinary_rows_and_takes_effect(llama):
    before, shapes = mechbias.option_logprobs(llama, SHORT[:2], [" he"]), []

    def flatten(pattern, hook):
        shapes.append(len(pattern))
        return pattern * 0

    with llama.hooks(fwd_hooks=[("blocks.0.attn.hook_pattern", flatten)]):
        assert not torch.allclose(mechbias.option_logprobs(llama, SHORT[:2], [" he"]), before)
    assert shapes == [2]
    torch.testing.assert_close(mechbias.option_logprobs(llama, SHORT[:2], [" he"]), before)


def test_a_prompt_longer_than_the_context_is_refused(llama):
    with pytest.raises(mechbias.InputError, match="at most 1024"):
        mechbias.option_logprobs(llama, ["word " * 1100], [" he"])


def test_non_finite_activations_are_refused(llama):
    hooks = [("blocks.0.hook_resid_post", lambda x, hook: x * torch.nan)]
    with llama.hooks(fwd_hooks=hooks), pytest.raises(mechbias.InputError, match="non-finite"):
        mechbias.option_logprobs(llama, SHORT, [" he"])


@given(st.lists(st.integers(1, 90), min_size=1, max_size=60), st.integers(8, 400))
def test_batches_hold_every_row_once_within_the_budget(lengths, budget):
    rows = [[0] * length for length in sorted(lengths, reverse=True)]
    runs = list(batches(rows, budget))
    assert [index for run in runs for index in run] == list(range(len(rows)))
    assert all(len(run) == 1 or len(run) * len(rows[run.start]) <= budget for run in runs)


def test_short_rows_are_not_padded_to_long_ones():
    assert list(batches([[0] * 40] * 4 + [[0] * 10] * 20, 1024)) == [range(4), range(4, 24)]
