"""Running token sequences through a model and keeping the states that are asked for."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mechbias.errors import InputError
from mechbias.model.architectures import packs
from mechbias.model.kernels import fast_kernels, inside_attention, skipping
from mechbias.model.packing import Packing, ancestors, batches, pack, padded
from mechbias.model.plans import Tokens
from mechbias.model.properties import Model, context_of, device_of, dtype_of, is_bridge, is_masked
from mechbias.model.sites import PROJECTION, Activation, attached, has_attached_hooks

TAG = 1 << 24
"""Add a multiple of this to a token to get a separate node for the same token."""


def batch_tokens(model: Model) -> int:
    """Enough tokens to fill the processor; on a CPU, few enough that activations stay in cache."""
    return 1024 if device_of(model).type == "cpu" else 16384


def is_out_of_memory(error: RuntimeError) -> bool:
    """Only CUDA has an exception of its own for it."""
    return isinstance(error, torch.OutOfMemoryError) or bool(re.search("can't allocate|out of memory", str(error)))


def halving[Part](step: Callable[[range], Part], work: range) -> list[Part]:
    """`step` of the whole of `work` or, where memory runs out, of its halves."""
    try:
        return [step(work)]
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
    if len(work) == 1:  # out here, the failed step's tensors are no longer held by the traceback
        raise InputError("Out of memory on the smallest batch. Use --dtype bfloat16, a smaller model or more memory.")
    torch.cuda.empty_cache()
    return halving(step, work[: len(work) // 2]) + halving(step, work[len(work) // 2 :])


class _Done(Exception):
    """Ends a forward pass early: no caller needs all of the logits."""


@dataclass(frozen=True)
class Job:
    """Sequences laid out in rows for one model, and the distinct nodes whose states are wanted."""

    model: Model
    packing: Packing
    branch: bool
    rows: Int[np.ndarray, "node"]
    columns: Int[np.ndarray, "node"]
    node_of: Int[np.ndarray, "read"]
    skipped: int = 0
    """How many blocks have already run."""
    residuals: Sequence[Float[Tensor, "column width"]] = ()
    """What those blocks gave for each row."""

    @classmethod
    def of(
        cls, model: Model, sequences: Sequence[Tokens], which: Int[np.ndarray, "read"], where: Int[np.ndarray, "read"]
    ) -> Job:
        """A job that reads position `where` of sequence `which`."""
        longest, context = max(map(len, sequences)), context_of(model)
        if longest > context:
            raise InputError(f"A prompt is {longest} tokens long, and this model takes at most {context}.")
        branch = packs(model, longest)
        packing = pack(sequences, branch=branch, causal=not is_masked(model), width=model.cfg.d_model, context=context)
        rows, columns = packing.locate(which, where)
        nodes, node_of = np.unique(rows * context + columns, return_inverse=True)
        return cls(model, packing, branch, nodes // context, nodes % context, node_of)

    def batches(self) -> list[range]:
        return list(batches(self.packing.tokens, batch_tokens(self.model)))

    def running(self, sites: Iterable[str]) -> AbstractContextManager[None]:
        """The context in which to call `forward`, given the sites that will be read or hooked."""
        return fast_kernels(self.model, fuse_attention=self.branch and not any(map(inside_attention, sites)))

    def tags(self, batch: range) -> Int[Tensor, "row column"]:
        return padded(self.packing.tokens[batch.start : batch.stop], device_of(self.model)) // TAG

    def wanted(self, batch: range) -> tuple[Int[Tensor, "node"], Int[Tensor, "node"]]:
        """The index into a batch's activations of the wanted nodes that lie in it."""
        nodes, device = slice(*np.searchsorted(self.rows, [batch.start, batch.stop])), device_of(self.model)
        rows, columns = torch.from_numpy(self.rows[nodes] - batch.start), torch.from_numpy(self.columns[nodes])
        return rows.to(device, non_blocking=True), columns.to(device, non_blocking=True)

    def forward(self, batch: range, sites: Sequence[str] = (PROJECTION,)) -> dict[str, Float[Tensor, "node width"]]:
        """The activations at the wanted nodes of a batch of rows."""
        index, device = self.wanted(batch), device_of(self.model)
        return self._pass(batch, sites, lambda whole: whole[tuple(i.to(whole.device) for i in index)].to(device))

    def _pass(self, batch: range, sites: Sequence[str], select: Callable[[Activation], Tensor]) -> dict[str, Tensor]:
        """What `select` takes of each site's activations. The pass ends once it has them all."""
        model, device, dtype = self.model, device_of(self.model), dtype_of(self.model)
        rows, kept = self.packing.tokens[batch.start : batch.stop], {}
        inputs: dict[str, object] = {"use_cache": False} if is_bridge(model) and not is_masked(model) else {}
        if self.branch:
            depths = padded(self.packing.depths[batch.start : batch.stop], device)
            mask = torch.where(ancestors(depths), 0.0, torch.finfo(dtype).min).to(dtype)[:, None]
            inputs |= {"attention_mask": mask, "position_ids": depths}
        else:
            inputs |= {"attention_mask": padded([[1] * len(row) for row in rows], device)}

        def keep(site: str, activation: Activation) -> None:
            kept[site] = select(activation)
            if len(kept) == len(set(sites)):
                raise _Done

        residuals = list(self.residuals[batch.start : batch.stop])
        start = skipping(model, self.skipped, pad_sequence(residuals, batch_first=True)) if residuals else nullcontext()
        with start, attached(model, [(site, partial(keep, site)) for site in sites]), suppress(_Done):
            model(padded(rows, device) % TAG, **inputs)
        return kept

    def advanced(self, layer: int) -> Job:
        """The same job with the blocks before `layer` run once, for several passes that differ only from there on."""
        if layer <= self.skipped or not self.branch or has_attached_hooks(self.model):
            return self
        site = f"blocks.{layer}.hook_in"
        step = partial(self._pass, sites=[site], select=lambda whole: whole)
        with self.running([site]):
            rows = [row for batch in self.batches() for part in halving(step, batch) for row in part[site]]
        residuals = [row[: len(tokens)] for row, tokens in zip(rows, self.packing.tokens, strict=True)]
        return replace(self, skipped=layer, residuals=residuals)

    def read(self, sites: Sequence[str]) -> dict[str, Float[Tensor, "node width"]]:
        """The activations at every wanted node."""
        step = partial(self.forward, sites=sites)
        with self.running(sites):
            if torch.is_grad_enabled():  # the graph outlives a batch, so only the caller can make do with less
                parts = [step(batch) for batch in self.batches()]
            else:
                parts = [part for batch in self.batches() for part in halving(step, batch)]
        return {site: finite(torch.cat([part[site] for part in parts])) for site in sites}

    def states(self) -> Float[Tensor, "node width"]:
        return self.read([PROJECTION])[PROJECTION]


def finite(values: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    if not values.detach().sum().isfinite():
        raise InputError("The model gave non-finite values. Check its weights and the edit, or use --dtype float32.")
    return values
