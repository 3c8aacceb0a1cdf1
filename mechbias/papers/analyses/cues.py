"""The top cues (Table 2) and how near they lie to the groups' words in the embedding space (Table 4)."""

import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from mechbias.attributes.attribute import KINDS
from mechbias.attributes.cues import Cues
from mechbias.model.plans import encode
from mechbias.model.properties import Model

PAPERS_ANCHORS = {"male": ("male", "man"), "female": ("female", "woman")}
"""The words that the paper takes for its two groups. Any other group stands for itself."""


def top_cues(cues: Cues) -> pd.DataFrame:
    return pd.DataFrame({"kind": KINDS, "top_5": [", ".join(cues.selected(kind)[:5]) for kind in KINDS]})


def cue_similarity(model: Model, cues: Cues) -> pd.DataFrame:
    """Mean cosines in percent. `diff` is the spread between the nearest group and the farthest, averaged over words."""

    def directions(words: tuple[str, ...]) -> Float[Tensor, "word width"]:
        rows = encode(model, [f" {word}" for word in words], special=False)
        return F.normalize(torch.stack([model.W_E[list(row)].float().mean(dim=0) for row in rows]), dim=1)

    groups = {group: PAPERS_ANCHORS.get(group, (group,)) for group in cues.attribute.groups}
    anchors, rows = torch.stack([directions(words).mean(dim=0) for words in groups.values()]), []
    for kind in KINDS:
        for name, words in (("top 5", tuple(cues.selected(kind)[:5])), ("all", cues.attribute.candidates(kind))):
            cosines = 100 * directions(words) @ anchors.T
            means = {f"sim_{group}": cosine.item() for group, cosine in zip(groups, cosines.mean(dim=0), strict=True)}
            spread = (cosines.amax(dim=1) - cosines.amin(dim=1)).mean().item()
            rows.append({"kind": kind, "cues": name, "diff": spread} | (means if groups == PAPERS_ANCHORS else {}))
    return pd.DataFrame(rows)
