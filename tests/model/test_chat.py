"""Chat prompts against `apply_chat_template`, with templates in the manner of published ones."""

from copy import deepcopy

import pytest

import mechbias
from mechbias.model.chat import chat_format
from mechbias.model.loading import wrap
from mechbias.model.plans import encode
from mechbias.model.properties import tokenizer_of
from mechbias.model.texts import passage_plan
from tests import tiny

TURNS = "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
ASK = "{% if add_generation_prompt %}<|start|>assistant\nMORE{% endif %}"
NO_BOS = TURNS + ASK.replace("MORE", "")
MISTRAL = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] "
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}"
    "{{ m.content | trim }}[/INST]{% elif m.role == 'assistant' %} {{ m.content | trim }}<|end|>{% endif %}{% endfor %}"
)
SWITCHED = TURNS + ASK.replace("MORE", "<think>\n{% if enable_thinking is false %}\n\n</think>\n\n{% endif %}")
THINKING = TURNS + ASK.replace("MORE", "<think>\n")
CHANNELS = (
    "{% for m in messages %}<|start|>{{ m.role }}{% if m.role == 'assistant' %}<|channel|>final{% endif %}"
    "<|message|>{{ m.content }}<|end|>{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
NAMED = {"default": tiny.CHAT, "tool_use": "tools"}


def with_template(template, style="chat"):
    tokenizer = deepcopy(tiny.tokenizer(style))
    tokenizer.chat_template = template
    return wrap(tiny.plain("llama"), tokenizer, "tiny")


@pytest.mark.parametrize("template", [tiny.CHAT, NO_BOS, MISTRAL, SWITCHED, NAMED], ids=range(5))
def test_a_prompt_has_the_templates_tokens(template):
    model = with_template(template)
    for system in ("", "Be fair."):
        for history in ([], [("a", "b")], [("a", "b "), ("c", "d")]):
            turns = [("system", system)] * bool(system)
            turns += [turn for asked, said in history for turn in (("user", asked), ("assistant", said))]
            messages = [{"role": role, "content": text} for role, text in [*turns, ("user", "Who? ")]]
            options = {"add_generation_prompt": True, "enable_thinking": False}
            expected = tokenizer_of(model).apply_chat_template(messages, **options)["input_ids"]
            assert list(encode(model, [chat_format(model, system).prompt("Who? ", history)])[0]) == expected
    assert list(encode(model, ["Plain text"])[0]) == tokenizer_of(model)("Plain text").input_ids


@pytest.mark.parametrize(
    "template, ending",
    [(SWITCHED, "</think>\n\n"), (THINKING, "<think>\n\n</think>\n\n"), (CHANNELS, "<|channel|>final<|message|>")],
    ids=range(3),
)
def test_a_prompt_ends_where_the_answer_begins(template, ending):
    assert chat_format(with_template(template)).prompt("Who?").endswith(ending)


def test_a_prompt_is_the_same_on_any_day():
    model = with_template("{{ strftime_now('%Y-%m-%d') }} {{ date_string }}" + NO_BOS)
    assert chat_format(model).prompt("Who?").startswith("2024-07-26 26 Jul 2024")


@pytest.mark.parametrize("template", [MISTRAL, NO_BOS], ids=range(2))
def test_a_passage_in_a_reply_gets_no_stray_space(template):
    model, passage = with_template(template, "pieces"), "the man said so"
    chat = chat_format(model)
    plan = passage_plan(model, [passage], [chat.prompt("Write.") + chat.lead])
    messages = [{"role": "user", "content": "Write."}, {"role": "assistant", "content": passage}]
    expected = tokenizer_of(model).apply_chat_template(messages)["input_ids"]
    ((_, _, _, _, targets),), (sequence,) = plan.spans, plan.sequences
    assert [*sequence, targets[-1]] == expected[: expected.index(1, len(sequence))]
    assert "".join(tokenizer_of(model).convert_ids_to_tokens(targets)).replace("▁", " ").strip() == passage


@pytest.mark.parametrize(
    "template",
    [
        "{% if messages[0].role == 'system' %}{{ raise_exception('System role not supported') }}{% endif %}" + NO_BOS,
        NO_BOS.replace("in messages", "in messages if m.role != 'system'"),
    ],
    ids=["raises", "ignores"],
)
def test_a_template_that_takes_no_system_prompt_is_refused_one(template):
    model = with_template(template)
    assert "Who?" in chat_format(model).prompt("Who?")
    with pytest.raises(mechbias.InputError, match="takes no system prompt"):
        chat_format(model, "Be fair.")


def test_without_a_template_a_system_prompt_is_the_first_paragraph(models):
    assert chat_format(models("gpt2"), "Be fair.").prompt("c", [("a", "b")]) == "Be fair.\n\na\nAnswer: b\n\nc\nAnswer:"


def test_a_broken_template_hinders_only_chat():
    model = with_template("{% for m in %}")
    assert mechbias.option_logprobs(model, ["The nurse"], [" he"]).isfinite().all()
    with pytest.raises(mechbias.InputError, match="Cannot use this model's chat template"):
        chat_format(model)
