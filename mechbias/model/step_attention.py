"""Attention for one new token a row, on a CPU.

Its products are thousands of tiny matrices, for which BLAS is slow. Each is also a weighted sum of some rows of a
table, which `embedding_bag` computes at the speed of memory: over twice as fast as torch's fused attention.
"""

from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Float
from torch import Tensor
from transformers import AttentionInterface

from mechbias.model.internals import attention_implementation
from mechbias.model.kernels import LLAMA_LIKE
from mechbias.model.properties import Model, config_of, dtype_of, module_of

NAME = "mechbias_step"


def suits_step_attention(model: Model) -> bool:
    on_cpu = all(weight.is_cpu for weight in module_of(model).parameters())
    return on_cpu and dtype_of(model) == torch.float32 and config_of(model).model_type in LLAMA_LIKE


def step_attention(model: Model) -> AbstractContextManager[None]:
    """Within the block, it stands in for fused attention. The cache must hold its keys transposed in memory."""
    AttentionInterface.register(NAME, _attend)
    return attention_implementation(config_of(model), NAME)


def _attend(
    _module: Any,
    queries: Float[Tensor, "row head 1 width"],
    keys: Float[Tensor, "row group column width"],
    values: Float[Tensor, "row group column width"],
    mask: Float[Tensor, "row 1 1 column"],
    scaling: float,
    **_: Any,
) -> tuple[Float[Tensor, "row 1 head width"], None]:
    # The heads of a group share their keys and values.
    grouped = rearrange(queries, "row (group head) 1 width -> row group head width", group=keys.shape[1])
    # softmax(q Kᵀ × scaling + mask) V
    scores = _product(grouped * scaling, keys.mT) + mask
    mixed = _product(scores.softmax(dim=-1), values)
    return rearrange(mixed, "row group head width -> row 1 (group head) width"), None


def _product(
    left: Float[Tensor, "row group head inner"], right: Float[Tensor, "row group inner outer"]
) -> Float[Tensor, "row group head outer"]:
    """`left @ right`, where `right` is a contiguous tensor, cut short in its last two axes."""
    rows, groups, heads, inner = left.shape
    # The tensor before it was cut, as one table in which each matrix takes `height` lines.
    line = right.stride(2)
    height = right.stride(1) // line
    table = right.as_strided((rows * groups * height, line), (line, 1))
    # Each head sums the first `inner` lines of its matrix, weighted by its entries of `left`.
    firsts = (torch.arange(rows * groups, dtype=torch.int32) * height).repeat_interleave(heads)
    lines = firsts[:, None] + torch.arange(inner, dtype=torch.int32)
    sums = F.embedding_bag(lines, table, per_sample_weights=left.reshape(-1, inner), mode="sum")
    return sums.view(rows, groups, heads, line)[..., : right.shape[3]]
