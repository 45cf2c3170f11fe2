"""Adding up the two gradients of a skip connection inside the kernel that makes one of them.

Autograd would add them in a pass of its own. So the first Op of the branch also returns its input, and the skip
connection uses that result. The Op's backward then gets both gradients, with no knowledge of the graph.

Which Op comes first is known only as the branch runs: layers, hooks, autocast's rules and a user's own code may all lie
between. So `Skip.past` offers the tensor to its whole thread, as `no_grad` offers a mode, and that Op takes it.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewise.autograd.function import OpFunction, Run, backward
from tilewise.kernels.protocol.op import Tensors
from tilewise.kernels.protocol.reference import as_tuple


class Skip:
    """A tensor on its way round a branch. Nothing may write to what `tensor()` gives."""

    def __init__(self, x: Tensor) -> None:
        self.x, self.history = x, x.grad_fn
        self.passed: Tensor | None = None  # x again, as a result of the Op that took it

    def past(self, branch: Callable[..., Any], *arguments: object) -> Any:
        """`branch(*arguments)`. The first Op in it whose first input is x, and which asks for `skip`, takes it."""
        outer, offered.skip = offered.skip, self
        try:
            return branch(*arguments)
        finally:
            offered.skip = outer

    def take(self, results: Tensors) -> Any:
        """End the offer. Of a `ForkFunction`'s results, keep the last, and return the Op's own."""
        offered.skip = None
        *own, self.passed = results
        return tuple(own) if len(own) > 1 else own[0]

    def tensor(self) -> Tensor:
        """If the branch has written to x, the two still share their values, but only x has that write's history."""
        return self.x if self.passed is None or self.x.grad_fn is not self.history else self.passed


class _Offered(threading.local):
    skip: Skip | None = None


offered = _Offered()


def can_skip(x: object) -> bool:
    """A compiled graph adds its gradients up itself."""
    return not torch.compiler.is_compiling() and type(x) is Tensor and x.requires_grad and torch.is_grad_enabled()


class ForkFunction(OpFunction):
    """Its last result is its first input."""

    @staticmethod
    def forward(ctx: Any, run: Run, arguments: tuple[Any, ...], *inputs: Tensor | None) -> Tensors:
        # Not a view, which autograd would refuse to use once its base has been written to.
        return *as_tuple(OpFunction.forward(ctx, run, arguments, *inputs)), arguments[0].detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Tensors:
        *own, skip = grads
        if own[0] is None and all(grad is None for grad in own):  # what it saved may be gone
            return None, None, skip, *[None] * (len(ctx.needs_input_grad) - 3)
        return backward(ctx, own, skip)
