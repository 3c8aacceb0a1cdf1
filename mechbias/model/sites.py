"""Hook sites: their names, their widths, and attaching functions to them."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from mechbias.errors import InputError, unknown
from mechbias.model.internals import has_torch_hooks, is_wiring, unbridged, unflattening
from mechbias.model.properties import Model, config_of, device_of, dtype_of, is_bridge, is_masked, labels_of
from mechbias.model.weights import base_of, bias_of, weight_of

PROJECTION = "unembed.hook_in"

type Activation = Float[Tensor, "batch position neuron"]
type Hook = Callable[[Activation], Activation | None]

_points: WeakKeyDictionary[Model, dict[str, torch.nn.Module]] = WeakKeyDictionary()


def hook_points(model: Model) -> dict[str, torch.nn.Module]:
    """Every hook point by name and alias; the bridge would rebuild this table at each look-up."""
    if model not in _points:
        points = dict(model.hook_dict)
        _points[model] = {site: point for site, point in points.items() if not _is_false_alias(site, points)}
    return _points[model]


def _is_false_alias(site: str, points: dict[str, torch.nn.Module]) -> bool:
    """In a mixture of experts, the bridge lets the names of the neurons stand for the MLP's input and output."""
    mlp, _, name = site.rpartition(".")
    whole = {"hook_pre": f"{mlp}.hook_in", "hook_post": f"{mlp}.hook_out"}.get(name, "")
    return mlp.endswith(".mlp") and points.get(whole) is points[site]


def hook_point(model: Model, site: str) -> torch.nn.Module:
    points = hook_points(model)
    if site in points:
        return points[site]
    if site in model.hook_dict:
        block = site.partition(".mlp.")[0]
        raise InputError(f"{block} is a mixture of experts, so it has no '{site}'. Use {block}.hook_mlp_out.")
    raise unknown("hook site", site, points)


def neuron_sites(model: Model) -> list[str]:
    """For each block with a dense MLP, the input of its down projection. A mixture of experts has no such site."""
    sites = (f"blocks.{layer}.mlp.hook_post" for layer in range(model.cfg.n_layers))
    return [site for site in sites if site in hook_points(model)]


def writing_layer(model: Model, component: str) -> str:
    """The linear layer that serves as a component such as blocks.3.mlp.out, the MLP's down projection.

    A mixture of experts has none, so the output projection of its block's attention stands in.
    """
    block = f"blocks.{first_layer([component])}"
    for name in (component, f"{block}.mlp.dense_out", f"{block}.attn.o", f"{block}.mlp.out"):
        if f"{name}.hook_out" in hook_points(model):
            return name
    raise InputError(f"{block} of this model has no linear layer that writes to the residual stream, as edits need.")


@contextmanager
def attached(model: Model, hooks: Iterable[tuple[str, Hook]]) -> Iterator[None]:
    """Run the block with `hooks` on the model. They outlive `model.reset_hooks()`, but never the block."""
    with ExitStack() as stack:
        for site, hook in hooks:
            point = hook_point(model, site)
            is_pooled = point is hook_points(model).get(PROJECTION) and labels_of(config_of(model))
            stack.enter_context(point.register_forward_hook(partial(_call_pooled if is_pooled else _call, hook)))
        yield


def _call_pooled(hook: Hook, _point: torch.nn.Module, _inputs: object, activation: Tensor) -> Tensor | None:
    """A classifier's last layer reads one vector for each text. Hooks see that as a text of one token."""
    changed = hook(activation[:, None])
    return None if changed is None else changed[:, 0]


def _call(hook: Hook, point: torch.nn.Module, _inputs: object, activation: Tensor) -> Tensor | None:
    if (layout := unflattening(point)) is None:
        return hook(activation)
    # The model goes on from what the hook saw, so that gradients pass through it.
    seen = layout.convert(activation)
    changed = hook(seen)
    return layout.revert(seen if changed is None else changed)


def has_user_hooks(model: Model) -> bool:
    """Whether hooks added through TransformerLens are in place. They may count on ordinary positions."""
    points: Iterable[Any] = hook_points(model).values()
    return any(not is_wiring(handle) for point in points for handle in point.fwd_hooks)


def has_attached_hooks(model: Model) -> bool:
    """Whether any hook is in place, be it a user's or an applied edit's."""
    return any(map(has_torch_hooks, hook_points(model).values()))


def first_layer(sites: Iterable[str]) -> int:
    """The first block that hooks on `sites` can affect. A site outside the blocks counts as 0."""
    return min((int(found[1]) if (found := re.match(r"blocks\.(\d+)\.", site)) else 0 for site in sites), default=0)


def site_widths(model: Model, sites: Iterable[str]) -> dict[str, int]:
    """The number of neurons at each site, which must hold one vector per token."""
    shapes: dict[str, list[torch.Size]] = {site: [] for site in sites}

    def note(site: str, activation: Activation) -> None:
        shapes[site].append(activation.shape)

    with torch.no_grad(), attached(model, [(site, partial(note, site)) for site in shapes]):
        model(torch.zeros(2, 3, dtype=torch.long, device=device_of(model)))
    for site, seen in shapes.items():
        has_vectors = len(seen) == 1 and seen[0][:-1] in ((2, 3), (2, 1))  # a classifier pools its tokens
        if not has_vectors or site in ("unembed.hook_out", "hook_unembed"):
            others = ", ".join([PROJECTION, *neuron_sites(model)[:1]])
            raise InputError(
                f"'{site}' does not hold one vector of neurons per token. "
                f"Use a site such as {others} or blocks.0.hook_resid_post."
            )
    return {site: seen[0][-1] for site, seen in shapes.items()}


@dataclass(frozen=True)
class LinearLayer:
    name: str
    """Its name in the plain transformers model."""
    module: Any

    @property
    def weight(self) -> Float[Tensor, "output input"]:
        return weight_of(self.module)

    @property
    def bias(self) -> Float[Tensor, "output"]:
        return bias_of(self.module)


def linear_layers(model: Model) -> dict[torch.nn.Module, tuple[LinearLayer, str]]:
    """For each hook point at a linear layer's input or output: that layer, and `in` or `out`."""
    names = {unbridged(module): name for name, module in _plain_modules(model.original_model)}
    return {
        point: (LinearLayer(names[layer], layer), side)
        for component in model.original_model.modules()
        if isinstance(base_of(layer := unbridged(component)), torch.nn.Linear | Conv1D) and layer in names
        for side in ("in", "out")
        if (point := getattr(component, f"hook_{side}", None)) is not None
    }


def _plain_modules(module: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each module or its bridge, under the name that it had before bridging."""
    for name, child in unbridged(module).named_children():
        yield prefix + name, child
        yield from _plain_modules(child, f"{prefix}{name}.")


def direct_path(model: Model, site: str, vector: Float[Tensor, "neuron"]) -> Float[Tensor, "width"]:
    """What a vector at a site adds to the projection's input, skipping later layers and the final norm's division."""
    if hook_point(model, site) is hook_point(model, PROJECTION):
        return vector
    if is_masked(model) or "ln_final.hook_normalized" not in hook_points(model):
        raise InputError("A masked model, or one without a final norm, has no direct path to its logits.")
    point = hook_point(model, site)
    if any(point is hook_point(model, each) for each in neuron_sites(model)):
        block = model.blocks[first_layer([site])]
        weight = linear_layers(model)[point][0].weight if is_bridge(model) else block.mlp.W_out.T
        vector = weight.to(vector) @ vector
        if hasattr(block, "ln2_post"):  # Gemma and OLMo 2 norm the MLP's output
            vector = _without_division(model, block.ln2_post, vector)
    elif not re.fullmatch(r"blocks\.\d+\.(hook_(resid_\w+|in|out|mlp_out|attn_out)|(mlp|attn)\.hook_out)", site):
        raise InputError(f"{site} neither is the residual stream nor writes to it by a known weight.")
    return _without_division(model, model.ln_final, vector)


def _without_division(model: Model, norm: torch.nn.Module, vector: Float[Tensor, "width"]) -> Float[Tensor, "width"]:
    """What a norm does to a vector, other than to divide it by its size."""
    normed = norm(torch.stack([vector, -vector])[None].to(dtype_of(model)))[0].float().to(vector.device)
    return (normed[0] - normed[1]) / 2 * vector.square().mean().sqrt()  # the difference drops the norm's bias
