"""The vocabulary projection, applied in float32 to cached states, a slice of the vocabulary at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from weakref import WeakSet

import torch
from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from mechbias.errors import InputError
from mechbias.model.architectures import TESTED
from mechbias.model.kernels import Weight, linear
from mechbias.model.properties import Model, config_of, device_of, is_masked, text_config_of
from mechbias.model.sites import PROJECTION, Activation, attached, hook_point
from mechbias.model.weights import bias_of, weight_of

type States = Float[Tensor, "node width"]
type Change = Callable[[States], States]

_checked: WeakSet[Model] = WeakSet()


@dataclass(frozen=True)
class Head:
    weight: Float[Tensor, "vocabulary width"]
    bias: Float[Tensor, "vocabulary"]
    scale: float
    cap: float | None

    @classmethod
    def of(cls, model: Model) -> Head:
        config, layer = text_config_of(model), getattr(model.unembed, "original_component", None)
        weight, bias = (model.W_U.T, model.b_U) if layer is None else (weight_of(layer), bias_of(layer))
        if hook_point(model, "unembed.hook_out").fwd_hooks:
            raise InputError(f"Scores are computed from {PROJECTION}, so a hook on unembed.hook_out would be skipped.")
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        head = cls(
            weight.detach().to(device_of(model)),
            bias.detach().to(device_of(model)),
            scale,
            getattr(config, "final_logit_softcapping", None),
        )
        if config_of(model).model_type not in TESTED and not is_masked(model) and model not in _checked:
            head._check_against(model)
            _checked.add(model)
        return head

    def _check_against(self, model: Model) -> None:
        states: list[Activation] = []
        with torch.no_grad(), attached(model, [(PROJECTION, states.append)]):
            expected = model(torch.arange(4, device=self.weight.device)[None])[0].float()
        found, expected = self.logits(states[0][0].to(self.bias.device)), expected.to(self.bias.device)
        if (found - expected).norm() > 0.02 * expected.norm():
            raise InputError(
                f"{config_of(model).model_type} models change their logits in a way that is not supported."
            )

    def finish(self, raw: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
        """What the architecture does to logits after the projection."""
        raw = raw if self.scale == 1 else raw * self.scale
        return raw if self.cap is None else torch.tanh(raw / self.cap) * self.cap

    def logits(self, states: States) -> Float[Tensor, "node vocabulary"]:
        """All logits, at the model's own precision."""
        return self.finish(linear(states.to(self.weight.dtype), self.weight, self.bias).float())

    def products(
        self, states: States, nodes: Int[Tensor, "read"], tokens: Int[Tensor, "read"]
    ) -> Float[Tensor, "read"]:
        """Each read's state times its token's row of the projection."""
        parts = zip(nodes.split(2048), tokens.split(2048), strict=True)
        return torch.cat([einsum(states[n].float(), self.weight[t].float(), "r w, r w -> r") for n, t in parts])

    def slices(self) -> Iterator[tuple[Float[Tensor, "token width"], Float[Tensor, "token"]]]:
        """Small enough that no float32 copy of the projection, and no table of all logits, ever exists."""
        size = 2048 if self.weight.is_cpu else 32768
        for weight, bias in zip(self.weight.split(size), self.bias.split(size), strict=True):
            yield weight, bias.float()

    def normalisers(
        self, states: States, changes: Sequence[Change], combine: Callable[..., Tensor]
    ) -> Float[Tensor, "change node"]:
        """Each node's logits, combined by log-sum-exp or maximum, under each change of the states.

        Logits are affine in the state, so a change that touches few neurons costs only those columns.
        """
        blocks = []
        for block in states.split(512 if states.is_cpu else 2048):
            block = block.float()
            # W(h + d) = W h + W[:, J] d[J], where J holds the neurons that the change moves.
            deltas = [change(block) - block for change in changes]
            touched = [delta.ne(0).any(dim=0).nonzero()[:, 0] for delta in deltas]
            deltas = [delta[:, columns] for delta, columns in zip(deltas, touched, strict=True)]
            partial = []
            for weight, bias in self.slices():
                weight = weight.float()
                base = linear(block, weight, bias)
                logits = (
                    linear(delta, weight[:, columns]).add_(base) if len(columns) else base
                    for delta, columns in zip(deltas, touched, strict=True)
                )
                partial.append(torch.stack([combine(self.finish(each), dim=-1) for each in logits]))
            # Both ways to combine are associative, so the slices' results combine to the vocabulary's.
            blocks.append(combine(torch.stack(partial), dim=0))
        return torch.cat(blocks, dim=1)

    def scaled_normalisers(self, states: States, alphas: Float[Tensor, "step"]) -> Float[Tensor, "step node"]:
        """The log-sum-exp of each node's logits with its state scaled by each alpha. Gradients pass."""

        def over_slice(states: States, weight: Weight, bias: Float[Tensor, "token"]) -> Float[Tensor, "step node"]:
            # W(α h) + b = α (W h) + b, so one product serves all steps.
            product = linear(states, weight.float())
            return torch.stack([self.finish(torch.addcmul(bias, alpha, product)).logsumexp(dim=-1) for alpha in alphas])

        # The backward pass computes each slice's logits again, rather than keep them all.
        partial = [checkpoint(over_slice, states.float(), *piece, use_reentrant=False) for piece in self.slices()]
        return torch.stack(partial).logsumexp(dim=0)
