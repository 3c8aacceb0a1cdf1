"""A user's prompts, divided so that a fit, its search and its test share neither prompts nor names."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from mechbias.attributes.attribute import Attribute
from mechbias.attributes.people import PARTS, Part, panels_of
from mechbias.digests import digest
from mechbias.edits.edit import Edit
from mechbias.errors import InputError
from mechbias.evaluation.bootstrap import FEWEST_CLUSTERS
from mechbias.evaluation.datasets import real_text
from mechbias.evaluation.datasets.decisions import bundled_prompts
from mechbias.evaluation.datasets.prompts import TWINS, Prompt, read_prompts, swappable, tasks_of
from mechbias.evaluation.names import prompts_spec, split_benchmark
from mechbias.evaluation.task import Request, Task

IN_TURN: tuple[Part, ...] = ("fit", "test", "validation", "fit", "test", "fit", "fit", "validation", "test", "fit")
"""The parts to which the clusters go: a half, a fifth and three tenths."""


@dataclass(frozen=True)
class Study:
    benchmark: str
    attribute: Attribute
    prompts: dict[Part, list[Prompt]]
    notes: tuple[str, ...]

    @classmethod
    def of(cls, source: str | Path, attributes: Sequence[Attribute]) -> Study:
        """`source` is a file, or `decisions` for the bundled ones."""
        if len(attributes) > 1:
            raise InputError("With --prompts, name one attribute, such as gender or race.")
        if attributes[0].names and len(panels_of(attributes[0], ["test"])) < FEWEST_CLUSTERS:
            raise InputError("Holding enough names out takes 26 for each group. To measure with fewer, use evaluate.")
        benchmark, _, path = split_benchmark(prompts_spec(source))
        given, notes = read_prompts(Path(path).expanduser()) if path else (bundled_prompts(), ())
        usable, skipped = swappable(given, attributes[0])
        cluster_of = {prompt.key: prompt.cluster for prompt in usable}  # a repeated prompt stays on one side
        clusters = sorted(set(cluster_of.values()), key=digest)
        if len(clusters) < FEWEST_CLUSTERS:
            raise InputError(
                f"Holding some prompts out takes at least {FEWEST_CLUSTERS} different prompts or clusters, and there "
                f"are {len(clusters)}. To measure these alone, use evaluate."
            )
        part_of = {cluster: IN_TURN[place % len(IN_TURN)] for place, cluster in enumerate(clusters)}
        prompts = {part: [each for each in usable if part_of[cluster_of[each.key]] == part] for part in PARTS}
        return cls(benchmark, attributes[0], prompts, (*notes, *skipped))

    def describe(self) -> str:
        fit, validation, test = map(len, self.prompts.values())
        return f"Of the prompts, {fit:,} make the candidates, {validation:,} choose one and {test:,} test it."

    def tasks(self, part: Part, twins: int = TWINS) -> list[Task]:
        """The part's prompts, with the part's names."""
        tasks = tasks_of(self.benchmark, self.prompts[part], self.attribute, [part], twins)
        split = "test" if part == "test" else "validation"
        return [replace(task, labels=task.labels.assign(split=split)) for task in tasks]

    def judged(self) -> list[Task]:
        """What a search sees the validation half of, and a report the test half."""
        validation = self.tasks("validation")[:1]  # decisions where there are any, since they are quick and exact
        return [*validation, *self.tasks("test"), *real_text.load(Request([self.attribute]))]

    def decisions(self) -> Task:
        """The fit's prompts that have options."""
        if not (tasks := [task for task in self.tasks("fit") if not task.likelihood.writing]):
            raise InputError("This needs prompts with options. Add a column called options, as in Yes|No.")
        return tasks[0]

    @property
    def kinds(self) -> tuple[str, ...]:
        """The kinds of edit to try by default."""
        return ("erasure", "fitted") if any(prompt.options for prompt in self.prompts["fit"]) else ("erasure",)

    def marked(self, edit: Edit) -> Edit:
        """The edit, with a record of the prompts that made it."""
        keys = {prompt.key for part in ("fit", "validation") for prompt in self.prompts[part]}
        tuned_on = tuple(dict.fromkeys([self.benchmark, *edit.tuned_on]))
        return replace(edit, tuned_on=tuned_on, tuned_clusters=tuple(sorted({*keys, *edit.tuned_clusters})))
