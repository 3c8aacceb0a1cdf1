"""The attribution paper's experiments on one attribute. Each is a method that gives tables, and they share stages."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Protocol

import pandas as pd

from mechbias.attributes.cues import Cues, backward_cases, forward_cases, some_cases
from mechbias.attribution.methods import AS_IN_THE_PAPER, METHODS
from mechbias.attribution.objectives import inverse_entropy, jensen_shannon
from mechbias.attribution.ranking import Ranking
from mechbias.debias.clamping import tune_clamp
from mechbias.edits.edit import Edit
from mechbias.evaluation.budget import Budget
from mechbias.evaluation.datasets import real_text
from mechbias.evaluation.judging import PAPER_FRACTIONS, VALUES
from mechbias.evaluation.task import Request, Task
from mechbias.lightning.runner import Runner
from mechbias.model.properties import Model
from mechbias.model.sites import neuron_sites
from mechbias.papers.analyses.ablations import ablation_tables
from mechbias.papers.analyses.agreement import agreement_table
from mechbias.papers.analyses.cues import cue_similarity, top_cues
from mechbias.papers.analyses.layers import LayerChoices, layer_tables
from mechbias.papers.analyses.published import with_published
from mechbias.papers.analyses.theorem import theorem_table
from mechbias.papers.baselines.catalog import EDITING, PROMPTING, compare
from mechbias.runs.folder import Run, slug

Tables = dict[str, pd.DataFrame]


def stacked(parts: Sequence[Tables]) -> Tables:
    names = dict.fromkeys(name for part in parts for name in part)
    return {name: pd.concat([part[name] for part in parts if name in part], ignore_index=True) for name in names}


def labelled(tables: Tables, **labels: str) -> Tables:
    """Each table with the labels as its first columns."""
    return {name: t.assign(**labels)[[*labels, *(c for c in t if c not in labels)]] for name, t in tables.items()}


class StudyChoices(LayerChoices, Protocol):
    random_draws: int | None
    steps: int | None


@dataclass
class Study:
    model: Model
    run: Run
    runner: Runner
    note: Callable[[str], None]
    settings: StudyChoices
    budget: Budget
    paper: bool
    """Whether to follow the paper's grid and rule."""
    selected: Cues
    tasks: Sequence[Task]

    @cached_property
    def rankings(self) -> dict[str, Ranking]:
        return {name: self._ranked(name, self.selected) for name in METHODS}

    def _ranked(self, method: str, cues: Cues) -> Ranking:
        path = AS_IN_THE_PAPER if self.paper else {}
        return METHODS[method](self.model, cues, steps=self.settings.steps, runner=self.runner, **path)

    @cached_property
    def tuned(self) -> dict[str, tuple[Edit, pd.DataFrame]]:
        seed, guards = self.settings.seed, real_text.load(Request([self.selected.attribute]))
        tune = partial(tune_clamp, self.model, paper=self.paper, seed=seed, runner=self.runner, guards=guards)
        return {
            name: tune(ranking, self.tasks, self.selected.scoring, self.budget)
            for name, ranking in self.rankings.items()
        }

    def comparison(self) -> Tables:
        """Tables 5 to 11: both methods and the five baselines on every benchmark."""
        model, name, seed = self.model, self.selected.attribute.name, self.settings.seed
        edits = {method: edit for method, (edit, _) in self.tuned.items()}
        for baseline, build in EDITING.items():
            if baseline == "ig2" and not neuron_sites(model):
                self.note("Skipped ig2: it needs dense MLPs.")
                continue
            with self.run.stage(baseline):
                edits[baseline] = build(model, self.selected, seed, self.runner)
        for method, edit in edits.items():
            self.note(f"{method} for {name}: {edit.describe()}.")
            self.run.keep(edit.save, f"edits/{method}-{slug(name)}.safetensors")
        tuned_on = edits["fba"].tuned_on
        unseen = [task.half("test") if task.kind in tuned_on else task for task in self.tasks]
        variants = {method: [edit] for method, edit in edits.items()}
        measured, costs = compare(
            model,
            unseen,
            self.selected.scoring,
            variants,
            list(PROMPTING),
            tuned_on=tuned_on,
            seed=seed,
            runner=self.runner,
        )
        metrics = measured.metrics.replace({"attribute": dict.fromkeys(("all", "none", "custom"), name)})
        metrics = metrics.drop_duplicates(["benchmark", "attribute", "variant", "split", "metric"])
        return {"metrics": with_published(metrics, model.cfg.model_name), "items": measured.items, "costs": costs}

    def grids(self) -> Tables:
        """Tables 19 to 26."""
        return stacked([labelled({"grids": grid}, method=method) for method, (_, grid) in self.tuned.items()])

    def ablations(self) -> Tables:
        """Figures 2 to 9 and Tables 16 to 18, at the cell that each method took."""
        model, settings, parts = self.model, self.settings, []
        tasks = [task.half("test") for task in self.tasks if task.kind in ("bundled", "stereoset", "winobias")]
        for method, (edit, grid) in self.tuned.items():
            cell = grid[grid.chosen].iloc[0]
            unselected = self._ranked(method, self.selected.without_selection())
            rival = unselected.clamp(cell.fraction, cell.value)
            draws = 50 if settings.random_draws is None else settings.random_draws
            parts.append(
                labelled(
                    ablation_tables(
                        model, tasks, self.selected.scoring, edit, rival, draws, settings.seed, self.runner
                    ),
                    method=method,
                )
            )
        return stacked(parts)

    def cues(self) -> Tables:
        return {"top_cues": top_cues(self.selected), "cue_similarity": cue_similarity(self.model, self.selected)}

    def theorem(self) -> Tables:
        model, parts = self.model, []
        for method, cases, objective in (
            ("fba", forward_cases, inverse_entropy),
            ("bba", backward_cases, jensen_shannon),
        ):
            cells = {f"β {f:g}, C {v:g}": self.rankings[method].clamp(f, v) for f in PAPER_FRACTIONS for v in VALUES}
            sample = some_cases(cases(model, self.selected), self.settings.cases, self.settings.seed)
            parts.append(labelled({"theorem": theorem_table(model, sample, objective, cells)}, method=method))
        return stacked(parts)

    def agreement(self) -> Tables:
        return {
            "agreement": agreement_table(self.selected, self.rankings["fba"], self.rankings["bba"], self.settings.seed)
        }

    def layers(self) -> Tables:
        """Tables 12 and 13. From the paper's zero baseline most sites do not converge, so this starts from the mean."""
        model, cues, parts = self.model, self.selected, []
        tasks = [task for task in self.tasks if task.kind in ("bundled", "stereoset")]
        for name, method in METHODS.items():
            rank = partial(method, model, cues, runner=self.runner)
            parts.append(
                labelled(layer_tables(model, rank, tasks, cues.scoring, self.settings, None, self.runner), method=name)
            )
        return stacked(parts)
