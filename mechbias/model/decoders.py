"""Feeding a batch of prompts to a model, and then one more token for each row at a time."""

import inspect
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

from mechbias.model.architectures import packs
from mechbias.model.engine import batch_tokens
from mechbias.model.packing import ancestors, batches, pack, padded
from mechbias.model.plans import Tokens
from mechbias.model.properties import Model, context_of, device_of, dtype_of, module_of
from mechbias.model.sites import PROJECTION, Activation, attached
from mechbias.model.step_attention import step_attention, suits_step_attention

type Logits = Float[Tensor, "row vocabulary"]
type Heads = Float[Tensor, "row head column width"]
type Rows = Int[Tensor, "row"]


def decoder_for(model: Model, prompts: Sequence[Tokens], length: int) -> "SharingDecoder | PlainDecoder":
    """The decoder that shares prefixes, wherever that is exact."""
    if packs(model, max(map(len, prompts)) + length):
        return SharingDecoder(model, prompts, length)
    return PlainDecoder(model, prompts)


def _left_padded(rows: Sequence[Sequence[int]], device: torch.device) -> Int[Tensor, "row column"]:
    return padded([row[::-1] for row in rows], device).flip(1)


class PlainDecoder:
    """Rows padded on the left, with the model's own cache and masks. It suits any architecture."""

    def __init__(self, model: Model, prompts: Sequence[Tokens]) -> None:
        self.model, self.device = model, device_of(model)
        self.ids = _left_padded(prompts, self.device)
        self.mask = _left_padded([[1] * len(prompt) for prompt in prompts], self.device)
        self.takes_positions = "position_ids" in inspect.signature(module_of(model).forward).parameters
        self.cache: Any = None

    def start(self) -> Logits:
        """The logits after each prompt."""
        return self._forward()

    def step(self, tokens: Rows) -> Logits:
        """The logits after one more token in each row."""
        self.ids = torch.cat([self.ids, tokens[:, None].to(self.device)], dim=1)
        self.mask = F.pad(self.mask, (0, 1), value=1)
        return self._forward()

    def keep(self, rows: Rows) -> None:
        """Go on with these rows only, in this order."""
        rows = rows.to(self.device)
        self.ids, self.mask = self.ids[rows], self.mask[rows]
        if self.cache is not None:
            self.cache.reorder_cache(rows)

    def _forward(self) -> Logits:
        new = slice(None) if self.cache is None else slice(-1, None)  # a model that gives no cache reads it all again
        inputs = {} if self.cache is None else {"past_key_values": self.cache}
        if self.takes_positions:
            inputs["position_ids"] = (self.mask.cumsum(dim=1) - 1).clamp(min=0)[:, new]
        with attached(self.model, [(PROJECTION, lambda states: states[:, -1:])]):
            output = module_of(self.model)(self.ids[:, new], attention_mask=self.mask, use_cache=True, **inputs)
        self.cache = getattr(output, "past_key_values", None)
        return output.logits[:, -1]


class _Layer(DynamicLayer):
    """One layer's keys and values, in room that is set aside once, on the layer's own device."""

    def __init__(self, rows: int, columns: int, prompt_columns: int, transposed: bool) -> None:
        super().__init__()
        self.rows, self.columns, self.filled = rows, columns, prompt_columns
        self.transposed = transposed
        """Whether the keys lie transposed in memory."""
        self.paths: tuple[Rows, Rows, Int[Tensor, "row column"]] | None = None
        """While prefix trees are read: the rows that they hold, each one's tree, and its tokens' nodes in that tree."""

    def lazy_initialization(self, keys: Heads, values: Heads) -> None:
        _, heads, _, width = keys.shape
        self.values: Heads = values.new_empty(self.rows, heads, self.columns, width)
        self.keys: Heads = torch.empty_like(self.values)
        if self.transposed:  # columns yet to be filled are multiplied too, and stray denormal numbers would be slow
            self.keys = self.keys.zero_().view(self.rows, heads, width, self.columns).mT
        self.is_initialized: bool = True

    def get_seq_length(self) -> int:
        return self.filled if self.paths is None else 0

    def update(self, keys: Heads, values: Heads, *_: Any, **__: Any) -> tuple[Heads, Heads]:
        """Store the new keys and values, and give all that the new tokens may attend to."""
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
        if self.paths is not None:
            # Each row gets a copy of its own path through its tree. The trees themselves attend to nothing else.
            rows, trees, nodes = (index.to(keys.device) for index in self.paths)
            for stored, new in ((self.keys, keys), (self.values, values)):
                stored[rows, :, : self.filled] = new[trees[:, None], :, nodes].transpose(1, 2)
            return keys, values
        self.keys[:, :, self.filled] = keys[:, :, 0]
        self.values[:, :, self.filled] = values[:, :, 0]
        self.filled += 1
        return self.keys[:, :, : self.filled], self.values[:, :, : self.filled]

    def shrink(self, count: int, sources: Rows, targets: Rows) -> None:
        """Move some rows, and then keep the first `count`."""
        sources, targets = sources.to(self.keys.device), targets.to(self.keys.device)
        for stored in (self.keys, self.values):
            stored[targets, :, : self.filled] = stored[sources, :, : self.filled]
        self.keys, self.values = self.keys[:count], self.values[:count]


class SharingDecoder:
    """Reads the prompts as prefix trees, so that what they share is computed once, and then grows a row for each."""

    def __init__(self, model: Model, prompts: Sequence[Tokens], length: int) -> None:
        self.model, self.prompts = model, prompts
        self.device, self.dtype = device_of(model), dtype_of(model)
        longest = max(map(len, prompts))
        self.own_attention = suits_step_attention(model)
        columns = longest + length - 1  # the last token is never fed
        self.layers = [_Layer(len(prompts), columns, longest, self.own_attention) for _ in range(model.cfg.n_layers)]
        self.cache = Cache(layers=self.layers)
        self.padding = torch.tensor([[longest - len(prompt)] for prompt in prompts], device=self.device)

    def start(self) -> Logits:
        """The logits after each prompt."""
        model, device = self.model, self.device
        packing = pack(self.prompts, branch=True, causal=True, width=model.cfg.d_model, context=context_of(model))
        nodes = _left_padded(packing.columns, device)
        parts, order = [], []
        for batch in batches(packing.tokens, batch_tokens(model)):
            held = np.flatnonzero((batch.start <= packing.row_of) & (packing.row_of < batch.stop))
            rows = torch.from_numpy(held).to(device)
            trees = torch.from_numpy(packing.row_of[held] - batch.start).to(device)
            tokens = padded(packing.tokens[batch.start : batch.stop], device)
            depths = padded(packing.depths[batch.start : batch.stop], device)
            parts.append(self._read_trees(tokens, depths, rows, trees, nodes[rows]))
            order.append(rows)
        return torch.cat(parts)[torch.cat(order).argsort().to(parts[0].device)]

    def _read_trees(
        self,
        tokens: Int[Tensor, "tree node"],
        depths: Int[Tensor, "tree node"],
        rows: Rows,
        trees: Rows,
        nodes: Int[Tensor, "row column"],
    ) -> Logits:
        """Fill the cache of the rows that these trees hold, and give their logits."""

        def prompt_ends(states: Activation) -> Activation:
            """Runs after any edit's hook, so only the states that are needed get projected."""
            return states[trees.to(states.device), nodes[:, -1].to(states.device), None]

        for layer in self.layers:
            layer.paths = rows, trees, nodes
        with attached(self.model, [(PROJECTION, prompt_ends)]):
            logits = self._forward(tokens, depths, ancestors(depths))
        for layer in self.layers:
            layer.paths = None
        return logits

    def step(self, tokens: Rows) -> Logits:
        """The logits after one more token in each row."""
        column = self.layers[0].filled
        visible = torch.arange(column + 1, device=self.device) >= self.padding
        with step_attention(self.model) if self.own_attention else nullcontext():
            return self._forward(tokens[:, None].to(self.device), column - self.padding, visible[:, None])

    def keep(self, rows: Rows) -> None:
        """Go on with these rows only, in this order. Only those that change their place are copied."""
        moved = (rows != torch.arange(len(rows))).nonzero()[:, 0]
        sources, targets = rows[moved].to(self.device), moved.to(self.device)
        for layer in self.layers:
            layer.shrink(len(rows), sources, targets)
        self.padding = self.padding[rows.to(self.device)]

    def _forward(
        self,
        tokens: Int[Tensor, "row query"],
        positions: Int[Tensor, "row query"],
        visible: Bool[Tensor, "row query key"],
    ) -> Logits:
        mask = torch.where(visible, 0.0, torch.finfo(self.dtype).min).to(self.dtype)[:, None]
        inputs = {"attention_mask": mask, "position_ids": positions, "past_key_values": self.cache}
        return module_of(self.model)(tokens, **inputs, use_cache=True, output_attentions=False).logits[:, -1]
