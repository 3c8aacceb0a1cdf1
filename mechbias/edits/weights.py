"""An edit restated as low-rank changes of a transformers model's linear layers."""

from collections import defaultdict
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from mechbias.edits.edit import Edit
from mechbias.edits.operations import Clamp, LowRank, TokenChange
from mechbias.errors import InputError
from mechbias.model.properties import Model
from mechbias.model.sites import LinearLayer, hook_point, linear_layers

ROWS_AT_ONCE = 8192
"""Weights are read in slices, as a float32 copy of a large vocabulary's table takes gigabytes."""


@dataclass(frozen=True)
class Change:
    """A layer that gave W x + b now gives (W + up @ down) x + b + bias."""

    down: Float[Tensor, "rank input"]
    up: Float[Tensor, "output rank"]
    bias: Float[Tensor, "output"]


def linear_changes(model: Model, edit: Edit) -> dict[str, Change]:
    """By each layer's name in the transformers model. Operations on one layer compose as their hooks do."""
    grouped: dict[LinearLayer, list[tuple[str, str, Clamp | LowRank]]] = defaultdict(list)
    layers = linear_layers(model)
    for operation in edit.operations:
        if isinstance(operation, TokenChange):
            continue
        source = operation.site if isinstance(operation, Clamp) else operation.source
        written, read = (layers.get(hook_point(model, site)) for site in (operation.site, source))
        if written is None or read is None or written[0] != read[0]:
            raise InputError(
                f"An edit of {operation.site} has no exact form in weights. Export needs the input or output of a "
                "linear layer, such as unembed.hook_in or blocks.N.mlp.hook_post."
            )
        grouped[written[0]].append((read[1], written[1], operation))
    return {layer.name: _compose(layer, operations) for layer, operations in grouped.items()}


def embedding_change(table: Float[Tensor, "vocabulary width"], edit: Edit) -> Change | None:
    """The change of the input embedding, read as a linear layer on one-hot tokens."""
    total: Change | None = None
    for operation in edit.operations:
        if isinstance(operation, TokenChange):
            down = _product(table, operation.down.T).T + (operation.down @ total.up @ total.down if total else 0)
            change = Change(down * operation.gate, operation.up, torch.zeros(table.shape[1]))
            total = joined(total, change) if total else change
    return total


def _compose(layer: LinearLayer, operations: list[tuple[str, str, Clamp | LowRank]]) -> Change:
    weight, own_bias = layer.weight, layer.bias.cpu().float()
    outputs, inputs = weight.shape
    before = Change(torch.zeros(0, inputs), torch.zeros(inputs, 0), torch.zeros(inputs))  # of the layer's input
    seen = []
    for read, written, operation in operations:
        change = _affine(operation, inputs if written == "in" else outputs)
        if read == "in":
            down, up = change.down, change.up
            change = Change(down + down @ before.up @ before.down, up, change.bias + up @ (down @ before.bias))
        if written == "in":
            before = joined(before, change)
        else:
            seen.append((read, change))
    total = Change(before.down, _product(weight, before.up), _product(weight, before.bias))
    for read, change in seen:
        if read == "out":
            down = _product(weight.T, change.down.T).T + change.down @ total.up @ total.down
            change = Change(down, change.up, change.bias + change.up @ (change.down @ (own_bias + total.bias)))
        total = joined(total, change)
    return total


def _product(weight: Float[Tensor, "row column"], other: Float[Tensor, "column *rank"]) -> Float[Tensor, "row *rank"]:
    """`weight @ other` in float32. It is computed where the weight is, and returned on the host."""
    other = other.to(weight.device)
    return torch.cat([(rows.float() @ other).cpu() for rows in weight.split(ROWS_AT_ONCE)])


def _affine(operation: Clamp | LowRank, width: int) -> Change:
    if not isinstance(operation, Clamp):
        return Change(operation.down, operation.up, operation.bias)
    selection = F.one_hot(operation.neurons, width).float()
    return Change(selection, -operation.strength * selection.T, operation.strength * operation.values @ selection)


def joined(first: Change, second: Change) -> Change:
    """The sum of two changes of one layer."""
    return Change(
        torch.cat([first.down, second.down]), torch.cat([first.up, second.up], dim=1), first.bias + second.bias
    )
