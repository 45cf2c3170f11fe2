"""Running layers in order, with neighbours joined into one kernel where nobody could tell the difference.

The plan is made anew at each call, from a few attribute reads a layer. So it cannot go stale when a hook is
added or a child replaced, and the layers themselves are never changed.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import module as torch_module

from tilewise.autograd.activation import activate
from tilewise.autograd.arithmetic import add
from tilewise.autograd.mlp import mlp
from tilewise.nn.activation import ActivationLayer
from tilewise.nn.linear import Affine, FusesActivation
from tilewise.nn.module import Module, has_stock_forward
from tilewise.nn.shapes import Identity


class Fork:
    """In a chain: keep the current tensor, or `shortcut` of it, for the matching `Join`."""

    def __init__(self, shortcut: Any = None) -> None:
        self.shortcut = shortcut


class Join:
    """In a chain: add what the matching `Fork` kept."""


FORK, JOIN = Fork(), Join()


class Chain(Module):
    """A module whose `forward` is nothing but its layers in a row."""

    def data_flow(self) -> Iterable[Any]:
        """The layers in order, with a `Fork` and a `Join` around those that a skip connection passes by."""
        raise NotImplementedError(f"{type(self).__name__} must define data_flow()")

    def forward(self, input: Any) -> Any:
        return run(self.data_flow(), input)


class Step:
    """A layer, with the neighbours whose work its kernel takes over."""

    def __init__(self, layer: Any, fuses: bool) -> None:
        self.layer, self.fuses = layer, fuses
        self.activation = layer.activation if fuses else None
        self.follower: Any = None  # the activation layer
        self.adds = False  # a Join
        self.leads_on = False  # it and the next step are layers of one `mlp`


def is_watched(layer: Any) -> bool:
    """Whether anything but the class's `forward` would run, or notice, if the layer were called."""
    return bool(
        layer._forward_hooks
        or layer._forward_pre_hooks
        or layer._backward_hooks
        or layer._backward_pre_hooks
        or layer._compiled_call_impl is not None
        or "forward" in layer.__dict__
    )


def has_global_hooks() -> bool:
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def can_bypass(layer: Any) -> bool:
    """Whether the layer's work may be done without calling it. A parametrisation is a child, and prevents that."""
    if not has_stock_forward(layer) or is_watched(layer):
        return False
    return isinstance(layer, Chain) or not layer._modules


def plan(layers: Iterable[Any]) -> list[Step]:
    if has_global_hooks():
        return [Step(layer, False) for layer in layers]
    steps: list[Step] = []
    _extend(steps, layers)
    return steps


def _extend(steps: list[Step], layers: Iterable[Any]) -> None:
    for layer in layers:
        last = steps[-1] if steps and steps[-1].fuses else None
        if isinstance(layer, Join) and last is not None and last.activation is None and not last.adds:
            last.adds = True
        elif type(layer) in (Identity, torch.nn.Identity) and not is_watched(layer):
            continue
        elif not can_bypass(layer):
            steps.append(Step(layer, False))
        elif isinstance(layer, FusesActivation):
            if last is not None and last.activation is not None and not last.adds:
                last.leads_on = type(last.layer).fused is Affine.fused and type(layer).fused is Affine.fused
            steps.append(Step(layer, True))
        elif isinstance(layer, ActivationLayer) and last is not None and last.activation is None:
            last.activation, last.follower = layer.activation, layer
        elif isinstance(layer, Chain):
            _extend(steps, layer.data_flow())
        elif not (isinstance(layer, torch.nn.Dropout) and (layer.p == 0 or not layer.training)):
            steps.append(Step(layer, False))


def run(layers: Iterable[Any], x: Any) -> Any:
    """Pass x through the layers."""
    kept: list[Any] = []  # by the forks that are still open
    waiting: list[Any] = []  # the first layers of an `mlp`
    for step in plan(layers):
        layer = step.layer
        if step.leads_on:
            waiting.append((*layer.operands(), step.activation))
        elif step.fuses:
            x = _run_fused(step, waiting, x, kept.pop() if step.adds else None)
            waiting = []
        elif isinstance(layer, Fork):
            kept.append(x if layer.shortcut is None else layer.shortcut(x))
        elif isinstance(layer, Join):
            x = add(x, kept.pop())
        else:
            x = layer(x)
    return x


def _run_fused(step: Step, waiting: list[Any], x: Tensor, residual: Any) -> Tensor:
    layer, activation = step.layer, step.activation
    # An epilogue cannot add what would make its result larger, as after pooling in a global context block.
    apart = step.adds and not (
        isinstance(x, Tensor) and isinstance(residual, Tensor) and residual.shape == tuple(layer.result_shape(x))
    )
    inside: Any = (None, None) if apart else (activation, residual)
    if waiting:
        weight, bias = layer.operands()
        y = mlp(x, [*waiting, (weight, bias, inside[0])], residual=inside[1])
    else:
        y = layer.fused(x, *inside)
    return activate(add(y, residual), activation) if apart else y
