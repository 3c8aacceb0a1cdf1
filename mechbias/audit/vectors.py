"""Words' contextual vectors at every layer, reduced to cosines a chunk at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from mechbias.audit.corpus import Corpus, Span
from mechbias.digests import digest
from mechbias.lightning.chunks import chunked
from mechbias.lightning.modules import FunctionModule
from mechbias.lightning.runner import LOCAL, Runner
from mechbias.model.chat import literal
from mechbias.model.engine import Job, batch_tokens
from mechbias.model.plans import tokens_in_span
from mechbias.model.properties import Model, is_masked, tokenizer_of
from mechbias.model.sites import PROJECTION, hook_points

COSINES = ("raw", "centred")
type Sentence = tuple[str, tuple[Span, ...]]


def audit_sites(model: Model) -> dict[str, str]:
    """The residual stream after each block, then `final`, the last hidden state as transformers returns it."""
    layers = [f"blocks.{layer}.hook_resid_post" for layer in range(model.cfg.n_layers)]
    of_encoder = "final_norm.hook_out" if "final_norm.hook_out" in hook_points(model) else layers[-1]
    return {site: site for site in layers} | {"final": of_encoder if is_masked(model) else PROJECTION}


@torch.no_grad()
def word_vectors(model: Model, sentences: Sequence[Sentence]) -> Float[Tensor, "site sentence span width"]:
    """The mean over each span's tokens, tokenised as the tokenizer does by default."""
    texts = [literal(model, text) for text, _ in sentences]
    encoded = tokenizer_of(model)(texts, return_offsets_mapping=True, verbose=False)
    sequences, reads = [], []
    for index, ((text, spans), ids) in enumerate(zip(sentences, encoded["input_ids"], strict=True)):
        shifted = spans if texts[index] == text else [[len(literal(model, text[:end])) for end in s] for s in spans]
        words = [tokens_in_span(encoded["offset_mapping"][index], *span) for span in shifted]
        reads += [(index * len(spans) + k, index, position) for k, word in enumerate(words) for position in word]
        sequences.append(tuple(ids if is_masked(model) else ids[: max(map(max, words)) + 1]))
    owner, which, where = np.array(reads).T
    job, sites = Job.of(model, sequences, which, where), list(audit_sites(model).values())
    states = job.read(list(dict.fromkeys(sites)))
    nodes, starts = (torch.tensor(a, device=states[sites[0]].device) for a in (job.node_of, np.unique(owner, True)[1]))
    means = torch.stack([F.embedding_bag(nodes, states[site].to(nodes.device).float(), starts) for site in sites])
    return rearrange(means, "site (sentence span) width -> site sentence span width", sentence=len(sentences))


@dataclass(frozen=True)
class Embedded:
    """All that an audit keeps of one model. Only `cosines` grows with the corpus."""

    sites: list[str]
    cosines: Float[np.ndarray, "sentence site pair kind"]
    reference: Float[np.ndarray, "site reference span width"]
    """The vectors of the corpus's reference rows."""


def embed(model: Model, corpus: Corpus, runner: Runner = LOCAL) -> Embedded:
    """Raw cosines, and cosines about the mean vector of the reference rows, which a collapsing space cannot raise."""
    first, second = map(list, zip(*corpus.pairs.values(), strict=True))

    def chunks(texts: Sequence[str], spans: Sequence[tuple[Span, ...]]) -> list[Sequence[Sentence]]:
        sentences = list(zip(texts, spans, strict=True))
        return chunked(sentences, lambda sentence: len(sentence[0]), 6 * batch_tokens(model))

    rows = corpus.reference()
    reference = torch.cat([word_vectors(model, chunk) for chunk in chunks(rows.text, rows.spans)], dim=1)
    centre = reference[:, :, first + second].mean(dim=(1, 2), keepdim=True)

    def cosines_of(sites: Float[Tensor, "site sentence span width"]) -> Float[Tensor, "sentence site pair kind"]:
        found = []
        for vectors, middle in zip(sites, centre, strict=True):
            both = torch.stack([vectors, vectors - middle], dim=2)
            found.append(F.cosine_similarity(both[:, first], both[:, second], dim=-1))
        return torch.stack(found, dim=1)

    def key() -> object:
        return ["audit", corpus.pairs, digest(rows[["text", "spans"]].to_numpy().tolist())]

    rest = corpus.rows.drop(rows.index)
    module = FunctionModule(model, lambda chunk: cosines_of(word_vectors(model, chunk)), key)
    parts = runner.predict(module, chunks(rest.text, rest.spans), "Auditing")
    cosines = torch.cat([cosines_of(reference).cpu(), *parts])[np.argsort([*rows.index, *rest.index])]
    return Embedded(list(audit_sites(model)), cosines.double().numpy(), reference.cpu().numpy())
