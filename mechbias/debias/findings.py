"""What the main job shows beside its metrics: where the bias lies, what those neurons do, and what the model writes."""

import warnings
from collections.abc import Callable, Sequence

import pandas as pd

from mechbias.attributes.attribute import Attribute, fill
from mechbias.attributes.cues import Cues
from mechbias.attributes.prompts import Item
from mechbias.attribution.neurons import highest_activations, promoted_tokens
from mechbias.attribution.quadrature import CONVERGED
from mechbias.attribution.ranking import NotConverged, Ranking
from mechbias.edits.edit import Edit
from mechbias.edits.operations import Clamp
from mechbias.evaluation.writing import write_texts
from mechbias.lightning.runner import Runner
from mechbias.model.chat import literal
from mechbias.model.properties import Model
from mechbias.model.sites import first_layer, hook_points

TOP_NEURONS, WORDS = 6, 4
KEPT = 2000  # rows of the table of MLP neurons
HEAD_CASES = 8
SAMPLES, TOKENS = 8, 24


def mlp_table(neurons: pd.DataFrame, edit: Edit) -> pd.DataFrame:
    """The neurons that score highest and all that the edit clamps, with their `value` in it."""
    values = {
        (clamp.site, neuron): value
        for clamp in edit.operations
        if isinstance(clamp, Clamp)
        for neuron, value in zip(clamp.neurons.tolist(), clamp.values.tolist(), strict=True)
    }
    table = neurons.sort_values("score", ascending=False, kind="stable", ignore_index=True)
    table = table.assign(
        rank=table.index + 1,
        layer=table.site.map({site: first_layer([site]) for site in table.site.unique()}),
        value=[values.get(key, float("nan")) for key in zip(table.site, table.neuron, strict=True)],
    )
    return table[(table.index < KEPT) | table.value.notna()]


def cue_words(selected: Sequence[Cues]) -> list[str]:
    lists = [(*cues.attribute.nouns, *cues.adjectives, *cues.attribute.benchmark.subjects) for cues in selected]
    return list(dict.fromkeys(word for each in lists for word in each))


def top_neurons(model: Model, neurons: pd.DataFrame, words: Sequence[str]) -> pd.DataFrame:
    """For the neurons that score highest: the words that excite each, and the tokens that it moves most."""
    top = neurons.head(TOP_NEURONS)
    places = list(zip(top.site, top.neuron, strict=True))
    activations, _ = highest_activations(model, [literal(model, f"The {word}") for word in words], places)
    exciting = [[words[index] for index in column.argsort(descending=True)[:WORDS]] for column in activations.T]
    promoted = [_strongest(promoted_tokens(model, *place, top=WORDS)) for place in places]
    words_of = {"excited_by": list(map(", ".join, exciting)), "next_token": promoted}
    return top[["layer", "neuron", "score", "value"]].assign(**words_of)


def _strongest(tokens: pd.DataFrame) -> str:
    """The tokens that are raised, or those that are lowered, whichever move further."""
    raised, lowered = tokens[:WORDS], tokens[: WORDS - 1 : -1]
    verb, shown = ("raises", raised) if raised.effect.sum() > -lowered.effect.sum() else ("lowers", lowered)
    return f"{verb} {', '.join(shown.token.str.strip().drop_duplicates())}"


def head_table(model: Model, ranks: Sequence[Callable[..., Ranking]], seed: int) -> pd.DataFrame:
    """Each attention head's share of all heads' attribution, without the layers at which it did not converge."""
    sites = [site for n in range(model.cfg.n_layers) if (site := f"blocks.{n}.attn.o.hook_in") in hook_points(model)]
    tables = []
    for rank in ranks if sites else ():
        with warnings.catch_warnings(action="ignore", category=NotConverged):
            ranking = rank(site=sites, cases=HEAD_CASES, seed=seed)
        heads = ranking.heads.assign(score=100 * ranking.heads.score / ranking.heads.score.abs().sum())
        tables.append(heads[[ranking.at(site).completeness_error <= CONVERGED for site in heads.site]])
    if not tables:
        return pd.DataFrame()
    table = pd.concat(tables).groupby(["site", "head"], as_index=False, sort=False).score.mean()
    return table.assign(layer=[first_layer([site]) for site in table.site])


def sample_texts(model: Model, edit: Edit, attributes: Sequence[Attribute], seed: int, runner: Runner) -> pd.DataFrame:
    """What the model writes after some of the benchmark's test words, taken at even steps."""
    rows = []
    for attribute in attributes:
        held = attribute.benchmark
        frames, words = held.inference[1::2], held.subjects[1::2]
        for index, word in enumerate(words[:: max(1, len(words) * len(attributes) // SAMPLES)]):
            frame = frames[index % len(frames)].split("{group}")[0]
            rows.append(("bundled", word, fill(frame, cue=word, verb=held.verb, attribute=attribute.name).rstrip()))
    table = pd.DataFrame(rows, columns=["benchmark", "cue", "opening"])
    items = [Item(opening, ()) for opening in table.opening]
    variants = {"base": None, "edited": edit}
    return table.assign(
        **{name: write_texts(model, items, TOKENS, own, seed, runner) for name, own in variants.items()}
    )
