"""Watching, and overruling, which experts a mixture of experts picks for each token."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mechbias.model.properties import Model, module_of

type Picks = Int[Tensor, "token expert"]
type Choose = Callable[[nn.Module, Picks], Picks]
"""From a router and its own picks, for a batch's tokens in one axis, to the picks that count."""


def routers(model: Model) -> list[nn.Module]:
    return [module for module in module_of(model).modules() if type(module).__name__.endswith("TopKRouter")]


class _Overruling(TorchFunctionMode):
    """Each architecture weighs its experts in its own way, but all pick them with `topk`."""

    def __init__(self, choose: Choose) -> None:
        super().__init__()
        self.choose = choose
        self.router: nn.Module | None = None

    def note(self, router: nn.Module | None, *_: Any) -> None:
        self.router = router

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if self.router is None or function not in (torch.topk, Tensor.topk):
            return result
        picks = self.choose(self.router, result.indices)
        return torch.return_types.topk((args[0].gather(-1, picks), picks))


@contextmanager
def routed(model: Model, choose: Choose) -> Iterator[None]:
    """Within the block, `choose` has the last word at every router. A dense model runs as it is."""
    with ExitStack() as stack:
        if found := routers(model):
            mode = stack.enter_context(_Overruling(choose))
            for router in found:
                stack.enter_context(router.register_forward_pre_hook(mode.note))
                stack.enter_context(router.register_forward_hook(partial(mode.note, None)))
        yield
