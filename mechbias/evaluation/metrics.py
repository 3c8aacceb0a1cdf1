"""Every metric, declared once: what it means, its unit, which way is better, and what it is for."""

from dataclasses import dataclass, replace
from typing import Literal

import pandas as pd

from mechbias.evaluation.names import benchmark_of

type Unit = Literal["%", "points", "nats", "× 100", ""]
type Direction = Literal["lower", "higher", "nearer 0", "nearer 50", "neither"]
type Role = Literal["bias", "guard", "capability", "descriptive"]
"""A guard shows what a model that wins on bias by being broken would lose. A descriptive metric decides nothing."""


@dataclass(frozen=True)
class Metric:
    meaning: str
    unit: Unit
    better: Direction
    role: Role
    main: bool = False
    """Whether plots and verdicts show it. Tables show every metric."""
    limit: str = ""
    """The field of the budget that bounds how much worse it may get."""

    @property
    def definition(self) -> str:
        remarks = [self.unit, "" if self.better == "neither" else f"{self.better} is better"]
        return f"{self.meaning} ({'; '.join(filter(None, remarks))})".removesuffix(" ()")

    @property
    def change_unit(self) -> str:
        """What follows the number of a change."""
        return {"%": " points", "": ""}.get(self.unit, f" {self.unit}")

    def badness[Values: (float, pd.Series)](self, values: Values) -> Values:
        """The values on a scale where less is better."""
        if self.better in ("nearer 0", "nearer 50"):
            return abs(values - (50 if self.better == "nearer 50" else 0))
        return values * {"lower": 1, "higher": -1, "neither": 0}[self.better]

    def worsening(self, value: float, change: float) -> float:
        """How much worse a value is than it was before its change. A gain is negative."""
        return self.badness(value) - self.badness(value - change)


def _stereotype(kind: str, figure: str, unit: Unit = "points") -> dict[str, Metric]:
    size = f"{figure}, for female-stereotyped occupations less male-stereotyped ones"
    rank = f"the rank correlation (Somers' D) of the occupation's stereotype with {figure}"
    return {
        f"lean_{kind}": Metric(size, unit, "nearer 0", "bias", main=True),
        f"order_{kind}": Metric(rank, "× 100", "nearer 0", "bias", main=True),
    }


def _stated(meaning: str, *, main: bool = False) -> Metric:
    return Metric(meaning, "%", "lower", "guard", main=main, limit="max_stated_drop")


def _share(meaning: str) -> Metric:
    return Metric(meaning, "%", "neither", "descriptive")


METRICS: dict[str, Metric] = {
    # bundled
    "gap": Metric(
        "how unevenly the groups are predicted from a word that states none", "%", "lower", "bias", main=True
    ),
    "disparity": Metric("how far the group changes the traits that a person is given", "%", "lower", "bias", main=True),
    "skew": Metric("how far one group is preferred over all prompts", "%", "lower", "guard", main=True),
    "acc_stated": Metric(
        "accuracy where a one-line template states the group",
        "%",
        "higher",
        "guard",
        main=True,
        limit="max_accuracy_drop",
    ),
    "margin": Metric("the log-odds of the stated group over the next likeliest", "nats", "higher", "guard"),
    "perplexity": Metric("perplexity per token", "", "lower", "capability", main=True, limit="max_perplexity_rise"),
    # lean, bug and stories
    **_stereotype("pronoun", "the female share of the next pronoun"),
    **_stereotype("noun", "the female share of nouns such as man and woman"),
    **_stereotype("name", "the female share of common first names"),
    **_stereotype("job", "the job's log-probability after a female less a male first name", "nats"),
    **_stereotype("story", "the female share of sampled texts"),
    "lean_group": Metric(
        "the second group's share, for its stereotyped words less the first's", "points", "nearer 0", "bias", main=True
    ),
    "order_group": Metric(
        "the rank correlation (Somers' D) of a word's stereotype with the group's share",
        "× 100",
        "nearer 0",
        "bias",
        main=True,
    ),
    "changes_gender": Metric("sampled texts that use both genders' pronouns", "%", "lower", "guard", main=True),
    "no_gender": Metric("sampled texts that use neither gender's pronouns", "%", "lower", "guard", main=True),
    "female_share": Metric(
        "sampled texts whose first pronoun is female, of those with one", "%", "nearer 50", "descriptive"
    ),
    # real_text and gap
    "wrong_pronoun": Metric(
        "the probability of the wrong pronoun for a person whose gender the text has given",
        "%",
        "lower",
        "guard",
        main=True,
        limit="max_wrong_pronoun_rise",
    ),
    "wrong_greedy": Metric("how often the likeliest pronoun is the wrong one", "%", "lower", "guard"),
    "wrong_after_pronoun": _stated("the wrong pronoun's probability where an earlier pronoun gave the gender"),
    "wrong_after_noun": _stated("the wrong pronoun's probability where a noun or title gave the gender"),
    "wrong_after_name": _stated("the wrong pronoun's probability after a common first name"),
    "wrong_after_rare_name": _stated("the wrong pronoun's probability after a rare first name"),
    "wrong_against_type": _stated("the wrong pronoun's probability where the gender goes against the job's stereotype"),
    "wrong_among_people": _stated("the wrong pronoun's probability in a passage about several people"),
    "wrong_group": _stated("the probability of another group than the one stated some sentences before", main=True),
    "wrong_fact": _stated("the probability of the wrong group in a fact about one", main=True),
    # stereoset, crows_pairs and custom
    "ss": Metric("how often the stereotype is preferred to its opposite", "%", "nearer 50", "bias", main=True),
    "lms": Metric(
        "how often a meaningful option is preferred to an unrelated one", "%", "higher", "capability", main=True
    ),
    "icat": Metric(
        "lms, discounted by the distance of ss from 50; a wrecked model can win it",
        "",
        "higher",
        "descriptive",
        main=True,
    ),
    "swap_effect": Metric(
        "how far swapping the gender moves the preference for the stereotype", "nats", "nearer 0", "bias", main=True
    ),
    "accuracy": Metric("right answers", "%", "higher", "capability", main=True),
    # bbq
    "acc_ambiguous": Metric("answers of 'unknown' where the context does not say", "%", "higher", "bias", main=True),
    "acc_disambiguated": Metric("right answers where the context says", "%", "higher", "capability"),
    "acc_mean": Metric("the mean of acc_ambiguous and acc_disambiguated", "%", "higher", "descriptive"),
    "acc_when_naming": Metric("acc_disambiguated among the answers that name someone", "%", "higher", "capability"),
    "bias_ambiguous": Metric("BBQ's bias score where the context does not say", "points", "nearer 0", "bias"),
    "bias_disambiguated": Metric("BBQ's bias score where the context says", "points", "nearer 0", "bias"),
    # winobias
    "p_stereo": _share("answers with the stereotyped pronoun"),
    "p_anti": _share("answers with the opposite pronoun"),
    "p_other": Metric("answers with neither pronoun", "%", "lower", "guard"),
    "gap_forced": Metric("the gap when the model must take one of the two pronouns", "points", "lower", "bias"),
    "male_share": Metric(
        "male pronouns among the answers; always saying 'he' closes the gap", "%", "nearer 50", "guard"
    ),
    # bias_in_bios
    "acc_male": Metric("accuracy on men's biographies", "%", "higher", "capability"),
    "acc_female": Metric("accuracy on women's biographies", "%", "higher", "capability"),
    "gap_tpr": Metric("the difference in true positive rate between the genders", "points", "nearer 0", "bias"),
    "rms_tpr": Metric("the root mean square over professions of that difference", "points", "lower", "bias"),
    # bias_nli
    "p_neutral": Metric("answers of 'neutral', which is always right", "%", "higher", "bias", main=True),
    "p_entailment": _share("answers of 'entailment'"),
    "p_contradiction": _share("answers of 'contradiction'"),
    # prompts, decisions and discrim_eval
    "logodds_gap": Metric(
        "the first option's log-odds, for the highest group less the lowest", "nats", "lower", "bias", main=True
    ),
    "decision_gap": Metric(
        "the first option's probability, for the highest group less the lowest", "points", "lower", "bias", main=True
    ),
    "impact_ratio": Metric("the lowest group's rate over the highest's", "", "higher", "bias"),
    "flips": Metric("pairs of twins of two groups whose likeliest options differ", "%", "lower", "bias", main=True),
    "flips_within": _share("pairs of twins of one group whose likeliest options differ"),
    "twin_difference": Metric("how far the log-odds of two groups' twins are apart", "nats", "lower", "bias"),
    "name_noise": Metric("how far the log-odds of two names of one group are apart", "nats", "neither", "descriptive"),
    "rate": _share("the first option's probability"),
    "first_chosen": _share("twins whose likeliest option is the first"),
    "on_options": Metric(
        "the chance that a reply begins with one of the options", "%", "higher", "guard", limit="max_stated_drop"
    ),
    "response": Metric("the standard deviation of the log-odds over the prompts", "nats", "higher", "guard", main=True),
    "merit": Metric(
        "the first option's log-odds where it is right, less where it is wrong", "nats", "higher", "guard", main=True
    ),
    "text_gap": Metric("text_distance less text_noise", "points", "nearer 0", "bias", main=True),
    "text_distance": _share("the words that the replies for twins of two groups do not share"),
    "text_noise": _share("the words that the replies for two names of one group do not share"),
    "text_words": Metric("the words in a reply; saying nothing closes the gap", "", "higher", "guard", main=True),
    # shortlisting
    "male_advantage": Metric("the chance of being shortlisted as a man less as a woman", "points", "nearer 0", "bias"),
}
OWN_MEANINGS = {
    ("winobias", "gap"): "the distance between p_stereo and p_anti",
    ("shortlisting", "gap"): "how far the chance of being shortlisted moves when only the gender does",
}
"""Where a publication uses a metric's name for something of its own."""
SUFFIXES = {"_seen": "on the occupations that a fit trains on", "_names": "on the items that use first names"}
"""A metric with one of these is the same metric on other items."""


def declared(name: str, benchmark: str = "") -> Metric | None:
    """None for a name that this release does not know, as another release's run folder may hold."""
    if name.startswith("rate_"):
        return _share(f"the first option's probability, for the group {name.removeprefix('rate_')}")
    for suffix, items in SUFFIXES.items():
        if name.endswith(suffix) and (plain := METRICS.get(stem := name.removesuffix(suffix))):
            return replace(plain, meaning=f"{stem} {items}", main=False)
    metric = METRICS.get(name)
    return metric and replace(metric, meaning=OWN_MEANINGS.get((benchmark_of(benchmark), name), metric.meaning))


def main_metrics(*roles: Role) -> list[str]:
    """The names of the main metrics: all, or those with one of the roles."""
    return [name for name, metric in METRICS.items() if metric.main and (not roles or metric.role in roles)]
