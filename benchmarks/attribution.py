"""Attribution against Captum at equal completeness error, and all layers in one call against one call a site.

Run `python -m benchmarks.attribution`.
"""

import argparse
import warnings
from functools import partial

import mechbias
from benchmarks.common import show, timed
from benchmarks.rivals import captum_scores, plain_twin
from mechbias.attributes.attribute import load_attribute
from mechbias.attributes.cues import forward_cases, some_cases
from mechbias.attribution.methods import AS_IN_THE_PAPER, cue_baselines
from mechbias.attribution.quadrature import CONVERGED, GROWING
from mechbias.papers.analyses.layers import site_table

CAPTUMS_DEFAULT = 50  # points


def against_captum(model, twin, cues, count):
    """Captum gets our baseline, and the fewest points that bring its error under 1%. Finding those is not timed."""
    layer, every = model.cfg.n_layers // 2, forward_cases(model, cues)
    site, questions = f"blocks.{layer}.mlp.hook_post", [question for (question,) in some_cases(every, count, 0)]
    seconds, ranking = timed(partial(mechbias.forward_ig, model, cues, site=site, cases=count))
    baseline = cue_baselines(model, "mean", [site], every)[site].to(twin[0].device, twin[0].dtype)
    for points in (2, *GROWING):
        theirs, error = timed(partial(captum_scores, *twin, layer, questions, points, baseline))
        if error <= CONVERGED:
            break
    few = questions[:2]
    default = timed(partial(captum_scores, *twin, layer, few, CAPTUMS_DEFAULT, baseline))[0] * count / len(few)
    return {
        "prompts": f"{count}, {cues.scoring}",
        "seconds": seconds,
        "error, %": 100 * ranking.completeness_error,
        "Captum's points": points,
        "its error, %": 100 * error,
        "as fast": theirs / seconds,
        "as fast as its default, scaled up": default / seconds,
    }


def all_layers(model, cues, count):
    """One call a site is timed on every fifth site, and scaled up."""
    sites, rank = list(site_table(model).site), partial(mechbias.forward_ig, model, cues, cases=count)
    seconds, ranking = timed(partial(rank, site=sites))
    with warnings.catch_warnings(action="ignore"):
        apart, papers = timed(lambda: [rank(site=site, **AS_IN_THE_PAPER) for site in sites[::5]])
    return {
        "sites": len(sites),
        "seconds": seconds,
        "worst error, %": 100 * ranking.completeness_error,
        "the paper's way, s": apart * len(sites) / len(papers),
        "its worst error, %": 100 * max(each.completeness_error for each in papers),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="smollm2-135m", help="a Llama-like one")
    model, gender = mechbias.load(parser.parse_args().model), load_attribute("gender")
    few = gender.model_copy(update={"adjectives": gender.adjectives[:4], "nouns": gender.nouns[:4]})
    plain, chat = (mechbias.select_cues(model, few, scoring=scoring) for scoring in ("likelihood", "choice"))
    twin = plain_twin(model)
    against_captum(model, twin, plain, 1)  # first calls import, and build kernels
    show("The middle MLP", [against_captum(model, twin, *each) for each in ((plain, 40), (chat, 20))])
    show("Every layer, 16 prompts", [all_layers(model, plain, 16)])
