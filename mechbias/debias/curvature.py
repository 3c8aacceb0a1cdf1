"""Coordinates for a layer's change in which every direction disturbs the model's predictions about equally.

A change D of a linear layer moves the predictions by a KL divergence of about tr(G D A D') / 2, where A and G are the
second moments of the layer's inputs and of the gradients at its outputs (K-FAC; Martens and Grosse 2015). A few
directions of each are hundreds of times the rest. With both whitened, Adam stops stumbling along those.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from mechbias.lightning.adapters import Rows
from mechbias.model.engine import halving
from mechbias.model.kernels import rough_products
from mechbias.model.properties import Model, device_of
from mechbias.model.sites import Activation, attached

DIRECTIONS = 256
DAMPING = 0.05  # of the mean eigenvalue

type Logits[Text] = Callable[[Sequence[Text]], Float[Tensor, "token vocabulary"]]
type Sample = tuple[dict[str, tuple[Rows, Rows]], int]
"""Each component's inputs and the gradients at its outputs, and the number of predictions behind them."""


@dataclass(frozen=True)
class Whitener:
    """Multiplies by a second moment's inverse square root, taking all but its largest eigenvalues as equal."""

    directions: Float[Tensor, "width direction"]
    gains: Float[Tensor, "direction"]
    rest: float

    @classmethod
    def of(cls, samples: Rows, weights: Float[Tensor, "row"], scale: float, seed: int = 0) -> Whitener:
        """Each sample counts by its weight alone. The moment's mean eigenvalue is taken as 1 / `scale`²."""
        # Rows of unit length, weighted so that the moment's trace is 1.
        rows, width = F.normalize(samples, dim=1) * F.normalize(weights, dim=0)[:, None], samples.shape[1]
        rows = rows if rows.is_cuda else rows.cpu()  # other accelerators may lack the decomposition
        with torch.random.fork_rng([rows.device] if rows.is_cuda else [], device_type="cuda"):
            generator = torch.cuda.default_generators[rows.device.index] if rows.is_cuda else torch.default_generator
            generator.manual_seed(seed)
            _, singular, directions = torch.svd_lowrank(rows, min(DIRECTIONS, width // 2, len(rows)), niter=1)
        # The largest eigenvalues, in units of the mean one. The others share what is left of the trace.
        values = width * singular.square()
        rest = max(0.0, (width - values.sum().item()) / (width - len(values)))
        # Every direction is multiplied by `floor`, and the largest get the difference to their own inverse root.
        floor = scale / math.sqrt(rest + DAMPING)
        gains = scale * (values.clamp(min=rest) + DAMPING).rsqrt() - floor
        return cls(directions.to(samples.device), gains.to(samples.device), floor)

    def __call__(self, rows: Rows) -> Rows:
        along = rows @ self.directions
        return self.rest * rows + (along * self.gains) @ self.directions.T


def whiteners[Text](
    model: Model,
    components: Sequence[str],
    logits_of: Logits[Text],
    batches: Sequence[Sequence[Text]],
    seed: int,
    advance: Callable[[], None] = lambda: None,
) -> dict[str, tuple[Whitener, Whitener]]:
    """For each linear component, the maps for what a change reads and for what it writes.

    `logits_of` runs the model on a batch of ordinary text. After the maps, rows of unit normal entries read values of
    about 1, and writing a vector of length x costs each token a divergence of about x² / 2. `advance` is called
    after each batch and each component.
    """
    generator, parts, found = torch.Generator().manual_seed(seed), [], {}

    def sample(batch: Sequence[Text], some: range) -> Sample:
        return _sample(model, components, partial(logits_of, batch[some.start : some.stop]), generator)

    for batch in batches:  # a retry starts with new hooks, so that nothing of the failed pass is kept
        parts += halving(partial(sample, batch), range(len(batch)))
        advance()
    tokens = sum(count for _, count in parts)
    for name in components:
        sides = zip(*(rows.pop(name) for rows, _ in parts), strict=True)
        inputs, gradients = (torch.cat(side).to(device_of(model)).float() for side in sides)
        # A token's part in the Fisher information is the outer product of its input and its gradient, so it counts
        # by the product of their sizes. The cap keeps the few attention sinks from deciding everything.
        sizes = inputs.norm(dim=1)
        weights = sizes * gradients.norm(dim=1)
        weights = weights.clamp(max=weights.cpu().quantile(0.99).item())
        # The scales that make a typical input's reading 1, and the mean of (gradient · written)² equal to x².
        reading = 1 / sizes.median().item()
        writing = math.sqrt(tokens * gradients.shape[1]) / (reading * weights.norm().item())
        found[name] = Whitener.of(inputs, weights, reading, seed), Whitener.of(gradients, weights, writing, seed)
        advance()
    return found


@torch.enable_grad()
def _sample(
    model: Model,
    components: Sequence[str],
    run: Callable[[], Float[Tensor, "token vocabulary"]],
    generator: torch.Generator,
) -> Sample:
    """The rows wait on the host: at 8B parameters, they would take 9 GB of the GPU."""
    inputs: dict[str, list[Activation]] = {name: [] for name in components}
    outputs: dict[str, list[Activation]] = {name: [] for name in components}

    def keep(kept: list[Activation], activation: Activation) -> None:
        kept.append(activation.requires_grad_())

    sides = {"in": inputs, "out": outputs}
    hooks = [(f"{name}.hook_{side}", partial(keep, sides[side][name])) for name in components for side in sides]
    with attached(model, hooks), rough_products():
        # The Fisher information is the second moment of the gradient under labels drawn from the model itself.
        logits = run()
        drawn = logits.detach().softmax(dim=1).cpu().multinomial(1, generator=generator)[:, 0]
        loss = F.cross_entropy(logits, drawn.to(logits.device), reduction="sum")
        gradients = iter(torch.autograd.grad(loss, [each for name in components for each in outputs[name]]))
    found = {}
    for name in components:
        read = torch.cat([each.detach().flatten(0, 1) for each in inputs.pop(name)])
        written = torch.cat([next(gradients).flatten(0, 1) for _ in outputs.pop(name)])
        real = written.any(dim=1)  # padding has no gradient
        found[name] = read[real].bfloat16().cpu(), written[real].bfloat16().cpu()
    return found, len(logits)
