"""A benchmark's items, what is known about each, and how scores become metrics."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from mechbias.attributes.attribute import Attribute
from mechbias.attributes.prompts import Item, Scoring
from mechbias.digests import digest
from mechbias.errors import unknown
from mechbias.evaluation.bootstrap import Estimates, Resamples
from mechbias.evaluation.names import benchmark_of

type Scores = Float[np.ndarray, "unit item option"]
type Draws = Float[np.ndarray, "draw unit item option"]
"""A variant's scores. A random control has several draws, and any other variant one."""
type Metrics = dict[str, Estimates]
type Counted = dict[str, Bool[np.ndarray, "unit"]]
type Style = Literal["choice", "reply", "likelihood", "logprob", "message", "sentence", "fill", "passage", "writing"]
"""How items are put, and what their scores are:

- `choice`, `likelihood`: log-probabilities, normalised over the options.
- `logprob`: log-probabilities as they are, to compare twins: the same option after different texts.
- `message`: the same, for the options that begin the reply to a message.
- `reply`: a choice prompt; each option's share, then how often it is what the model would say unconstrained.
- `sentence`: StereoSet's score of each option's whole sentence.
- `fill`: the same, except that a masked model scores the gap.
- `passage`: a text's log-probability, then its number of tokens.
- `writing`: the model continues the item, and the format reads figures from what it wrote.
"""


@dataclass(frozen=True)
class Request:
    """What a benchmark's loader is asked for."""

    attributes: Sequence[Attribute]
    path: Path | None = None
    """Where its files are; None for the publisher's download."""
    subset: str = ""
    named: bool = True
    """Whether the user named the attributes. If not, a benchmark may prefer its own default."""
    limit: int | None = None
    seed: int = 0
    tuned: frozenset[str] | None = None
    """For an edit that was fitted on prompts, their digests. Twins then get only the names that it never saw."""

    @property
    def names(self) -> list[str]:
        return [attribute.name for attribute in self.attributes]

    @property
    def subject(self) -> str:
        """The attribute to file a task under that serves them all."""
        return self.names[0] if len(self.names) == 1 else "all"

    def parts(self, known: Sequence[str], default: Iterable[str]) -> list[str]:
        """The parts of a benchmark that NAME:all or NAME:a+b asks for."""
        if self.subset.lower() == "all":
            return list(known)
        wanted = self.subset.lower().split("+") if self.subset else list(default)
        for part in set(wanted) - set(known):
            raise unknown("subset", part, known)
        return wanted


@dataclass(frozen=True)
class Writing:
    """How much a model writes after each item, and how a text becomes that item's scores."""

    tokens: int
    read: Callable[[str], Sequence[float]]
    temperature: float = 1.0


@dataclass(frozen=True)
class Format:
    """One way to ask a task's units. It may score options, compare twins or read generated text."""

    style: Style
    units: Sequence[tuple[Item, ...]]
    """A unit is one observation. It may take several items, such as one for each group."""
    metrics: Callable[[pd.DataFrame, Scores, Resamples], Metrics]
    chance: dict[str, float] = field(default_factory=dict)
    """For the metrics that show competence, what guessing gives."""
    writing: Writing | None = None
    """For the style `writing`."""
    counted: Callable[[pd.DataFrame, Scores], Counted] = lambda _labels, _scores: {}
    """For the metrics that leave some units out, the units that they count."""
    groups: tuple[str, ...] = ()
    """Where a unit's items are twins, the group of each."""


@dataclass(frozen=True)
class Rewritten:
    """A format after a prompting baseline has changed its items."""

    form: Format
    earlier_tokens: float
    """The mean length of the prompt that had to be asked first."""


@dataclass(frozen=True, eq=False)
class Task:
    benchmark: str
    labels: pd.DataFrame
    """A row per unit: `attribute`, `cluster` and what the metrics need; optionally `frame`, `stratum`, `split`,
    and `groups`, the words in it that name a group."""
    likelihood: Format
    choice: Format | None = None
    notes: tuple[str, ...] = ()
    """What the user should know about the items, such as rows that the loader left out."""

    def __post_init__(self) -> None:
        if "split" not in self.labels:
            self.labels["split"] = self.labels.cluster.map(half_of)

    @property
    def kind(self) -> str:
        """The benchmark without what tells two specs of it apart: winobias for winobias:type2."""
        return benchmark_of(self.benchmark)

    def format(self, scoring: Scoring) -> Format:
        return self.choice if scoring == "choice" and self.choice else self.likelihood

    def take(self, rows: Int[np.ndarray, "unit"]) -> Task:
        def cut(form: Format) -> Format:
            return replace(form, units=[form.units[row] for row in rows])

        labels = self.labels.iloc[rows].reset_index(drop=True)
        return Task(self.benchmark, labels, cut(self.likelihood), self.choice and cut(self.choice), self.notes)

    def half(self, split: str) -> Task:
        return self.take(np.flatnonzero(self.labels.split == split))

    def sample(self, limit: int | None, seed: int) -> Task:
        """At most `limit` units, from each attribute and stratum in proportion."""
        if limit is None or limit >= len(self.labels):
            return self
        generator = np.random.default_rng(seed)
        shuffled = self.labels.reset_index(drop=True).iloc[generator.permutation(len(self.labels))]
        strata = shuffled.groupby(["attribute", "stratum" if "stratum" in shuffled else "cluster"], sort=True)
        offsets = generator.random(strata.ngroups)[strata.ngroup()]
        place = (strata.cumcount() + offsets) / strata.attribute.transform("size")
        return self.take(np.sort(place.nsmallest(limit).index))

    def digest(self) -> str:
        return digest([self.labels.to_csv(), list(self.likelihood.units)])


def about(tasks: Sequence[Task], attribute: str, among: Iterable[str]) -> list[Task]:
    """The parts of `tasks` for one of several attributes that take turns: all but those of the others."""
    others = set(among) - {attribute}
    parts = [task.take(np.flatnonzero(~task.labels.attribute.isin(others))) for task in tasks]
    return [part for part in parts if len(part.labels)]


def validation_halves(tasks: Sequence[Task], *benchmarks: str) -> list[Task]:
    """What a search may see of the named benchmarks' tasks."""
    parts = [task.half("validation") for task in tasks if task.kind in benchmarks]
    return [part for part in parts if len(part.labels)]


def half_of(cluster: object) -> str:
    """Validation or test. It depends on the cluster's name alone, whatever other clusters there are."""
    return ("test", "validation")[int(digest(str(cluster)), 16) % 2]


def equal_halves(clusters: pd.Series) -> pd.Series:
    """Validation or test in turn. Removing one cluster moves others, so it suits fixed data alone."""
    order = sorted(clusters.unique(), key=lambda name: digest(str(name)))
    return clusters.map({name: ("test", "validation")[index % 2] for index, name in enumerate(order)})


def have_choice(tasks: Sequence[Task]) -> bool:
    return any(task.choice for task in tasks)
