"""A backward pass that has nothing to do."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewise.autograd.lazy.layouts import Layout
from tilewise.autograd.lazy.tensor import make
from tilewise.kernels.runtime.deferred import constant_of


def zero_gradients(ctx: Any, grads: Sequence[Tensor | None]) -> tuple[Tensor | None, ...] | None:
    """What a Function's `backward` returns if every incoming gradient is Zero or absent, and otherwise None.

    If all are absent, so are the results, as for PyTorch's own operators.
    """
    present = [grad for grad in grads if grad is not None]
    if not present:
        return (None,) * len(ctx.needs_input_grad)
    # Under create_graph the results are functions of the gradient, and must stay connected to it.
    if torch.is_grad_enabled() or any(constant_of(grad) != 0 for grad in present):
        return None
    # The next node knows the shape and dtype that it expects.
    expected = (node._input_metadata[index] for node, index in ctx.next_functions if node is not None)
    zeros = (make(0, Layout.contiguous(x.shape, x.dtype, present[0].device)) for x in expected)
    return tuple(next(zeros) if needed else None for needed in ctx.needs_input_grad)
