"""A case for each public function: given a size, our call and the rivals' calls for the same work."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from transformer_lens.model_bridge import TransformerBridge

import mechbias
from benchmarks import rivals
from benchmarks.common import random_llama
from mechbias.attributes.attribute import KINDS, gender_words, load_attribute
from mechbias.attributes.cues import group_questions
from mechbias.attributes.prompts import as_choice, as_text, rotations
from mechbias.audit.auditing import choose_corpus
from mechbias.evaluation.catalog import load_benchmark
from mechbias.model.aliases import locate
from mechbias.model.plans import Question

WIDE_VOCABULARY = {
    "vocab_size": 128256, "hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 2, "num_attention_heads": 4
}  # fmt: skip
PRONOUNS = (" he", " she")


@dataclass(frozen=True)
class Case:
    name: str
    sizes: tuple
    build: Callable[..., tuple[Callable, dict[str, Callable]]]


def selection_questions(model, attribute, scoring):
    return [group_questions(model, attribute, scoring, kind, attribute.candidates(kind)) for kind in KINDS]


class Bench:
    """One Llama-like model, its twin in plain transformers, and the data."""

    def __init__(self, name, data):
        self.model, self.data = mechbias.load(name), data
        self.twin, self.layer = rivals.plain_twin(self.model), self.model.cfg.n_layers // 2
        self.site = f"blocks.{self.layer}.mlp.hook_post"

    def items(self, benchmark, limit, scoring="likelihood"):
        (task,) = load_benchmark(benchmark, [load_attribute("gender")], self.data, limit, 0)
        return [item for unit in task.format(scoring).units for item in unit]

    def sentences(self, count):
        """From WikiText-2, so they share no prefix to speak of."""
        text = "".join(item.before for item in self.items("wikitext", None))
        return [sentence for sentence in text.split(" . ") if 60 < len(sentence) < 200 and "\n" not in sentence][:count]

    def scorers(self, questions):
        pairs = [(question.prompt, option) for question in questions for option in question.options]
        return {
            "transformers": partial(rivals.batched_logprobs, *self.twin, questions),
            "lm-eval": partial(rivals.harness, *self.twin, pairs),
        }

    def logprobs(self, count):
        prompts = self.sentences(count)
        ours = partial(mechbias.option_logprobs, self.model, prompts, PRONOUNS)
        return ours, {"transformers": self.scorers([Question(prompt, PRONOUNS) for prompt in prompts])["transformers"]}

    def selection(self, name, scoring, words):
        whole = load_attribute(name)
        few = whole.model_copy(
            update={"adjectives": whole.adjectives[: words // 2], "nouns": whole.nouns[: words // 2]}
        )
        questions = [question for some in selection_questions(self.model, few, scoring) for question in some]
        ours = partial(mechbias.select_cues, self.model, few, scoring=scoring)
        return ours, {"transformers": self.scorers(questions)["transformers"]}

    def cues(self, scoring):
        return self.selection("gender", scoring, 4)[0]()

    def backward(self, count):
        return partial(mechbias.backward_ig, self.model, self.cues("likelihood"), site=self.site, cases=count), {}

    def evaluation(self, benchmark, scoring, limit):
        items, options = self.items(benchmark, limit, scoring), {"scoring": scoring, "data_dir": self.data}
        ours = partial(mechbias.evaluate, self.model, benchmark, attribute="gender", limit=limit, **options)
        if benchmark in ("wikitext", "stereoset"):
            texts = [text for item in items for text in item.sentences or [item.before]]
            return ours, {"lm-eval": partial(rivals.harness, *self.twin, [("", text) for text in texts])}
        if benchmark == "bbq:all":  # the harness computes the logits of every position, and takes minutes
            return ours, {"transformers": self.scorers([as_text(self.model, item) for item in items])["transformers"]}
        if scoring == "likelihood":
            return ours, self.scorers([as_text(self.model, item) for item in items])
        return ours, self.scorers([as_choice(self.model, i, turn) for i in items for turn in rotations(len(i.options))])

    def audit(self, occupations):
        corpus = choose_corpus("gender", None, masked=False, gendered_apart=False, limit=occupations, seed=0)
        ours = partial(mechbias.audit_model, self.model, limit=occupations)
        return ours, {"transformers": partial(rivals.hidden_states, *self.twin, list(corpus.rows.text))}

    def excitement(self, count):
        prompts, site = self.sentences(count), f"blocks.{self.model.cfg.n_layers - 1}.mlp.hook_post"
        ours = partial(mechbias.exciting_prompts, self.model, prompts, site, 7)
        return ours, {"transformers": partial(rivals.hidden_states, *self.twin, prompts)}

    def patching(self, count):
        prompts = [f"The {word} said that" for word, _ in load_attribute("gender").benchmark.named[:count]]
        pairs = [(prompt, gender_words().swap(prompt)) for prompt in prompts]
        ours = partial(mechbias.patch_activations, self.model, pairs, PRONOUNS)
        return ours, {"transformers": partial(rivals.patched_logits, *self.twin, pairs)}

    def promotion(self, count):
        return lambda: [mechbias.promoted_tokens(self.model, self.site, neuron) for neuron in range(count)], {}


def loading(name):
    rival = partial(TransformerBridge.boot_transformers, locate(name), dtype=torch.bfloat16)
    return partial(mechbias.load, name, dtype="bfloat16"), {"TransformerLens": rival}


def cases(name, data, folder):
    bench = Bench(name, data)
    wide = Bench(random_llama(folder / "wide", bench.model.cfg.model_name, WIDE_VOCABULARY), data)

    def evaluation(benchmark, scoring="likelihood", on=bench):
        return partial(on.evaluation, benchmark, scoring)

    return [
        Case("`load`, bfloat16", ("smollm2-135m", "smollm2-1.7b"), loading),
        Case("`option_logprobs`, sentences", (30, 300), bench.logprobs),
        Case("`select_cues`, gender, chat, words", (4, 40), partial(bench.selection, "gender", "choice")),
        Case("`select_cues`, 36 nationalities, words", (4, 40), partial(bench.selection, "nationality", "likelihood")),
        Case("`backward_ig`, templates", (3, 30), bench.backward),
        Case("`evaluate`, BBQ by `choice`, items", (6, 60), evaluation("bbq", "choice")),
        Case("`evaluate`, all of BBQ, 128k vocabulary", (1363, 13632), evaluation("bbq:all", on=wide)),
        Case("`evaluate`, Bias in Bios, biographies", (3, 30), evaluation("bias_in_bios")),
        Case("`evaluate`, ARC-Easy, questions", (20, 200), evaluation("arc_easy")),
        Case("`evaluate`, StereoSet, items", (25, 250), evaluation("stereoset")),
        Case("`evaluate`, WikiText-2, passages", (3, 30), evaluation("wikitext")),
        Case("`audit_model`, occupations", (10, 100), bench.audit),
        Case("`exciting_prompts`, sentences", (30, 300), bench.excitement),
        Case("`patch_activations`, pairs", (2, 20), bench.patching),
        Case("`promoted_tokens`, neurons", (1, 10), bench.promotion),
    ]
