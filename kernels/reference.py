"""The PyTorch side of what operators share: the fused extras, and the gradients of activations.

An operator's reference serves CPU and other tensors that the kernels do not, and second derivatives. It is
also the tests' oracle and the benchmarks' eager baseline.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from tilewise.kernels.activation import Activation
from tilewise.kernels.activation.device import MASK_BITS


@contextmanager
def as_launcher(like: Tensor) -> Iterator[None]:
    """Level 1 knows neither autograd nor autocast, also where its reference runs."""
    with torch.no_grad(), torch.autocast("cpu" if like.is_meta else like.device.type, enabled=False):
        yield


def finish(y: Tensor, residual: Tensor | None, activation: Activation | None) -> Tensor:
    """activation(y + residual)."""
    if residual is not None:
        y = y + residual
    return y if activation is None else activation.reference(y)


def vjp(function: Callable[..., Tensor], inputs: Sequence[Tensor], dy: Tensor) -> tuple[Tensor, ...]:
    """The gradients of `function(*inputs)`. If gradients are enabled, these can be differentiated in turn."""
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False), torch.no_grad():
            return vjp(function, [x.clone() for x in inputs], dy.clone())
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # An alias for each, so that a tensor passed twice gets each gradient apart.
        leaves = [x.view_as(x) if create_graph and x.requires_grad else x.detach().requires_grad_() for x in inputs]
        y = function(*leaves)
    return torch.autograd.grad(y, leaves, dy, create_graph=create_graph, materialize_grads=True)


def activation_gradient(dy: Tensor, saved: Tensor, activation: Activation) -> Tensor:
    """The gradient before an activation, from its input, from its output if it saves that, or from booleans."""
    definition = activation.definition
    if saved.dtype == torch.bool:
        clear, set_ = definition.slopes(*activation.values)
        return torch.where(saved, dy * set_, 0.0 if definition.cuts_gradient else dy * clear)
    if definition.saves != "output":
        return vjp(activation.reference, [saved], dy)[0]
    if definition.output_derivative is None:
        raise RuntimeError(
            f"activation {activation.name!r} saves its output, so this gradient (create_graph=True, or tensors "
            "that the kernels do not serve) needs output_derivative= in its definition"
        )
    return dy * definition.output_derivative(saved, *activation.values)


def gated_gradients(dy: Tensor, gate: Tensor, up: Tensor, activation: Activation) -> tuple[Tensor, ...]:
    return vjp(lambda g, u: activation.reference(g) * u, [gate, up], dy)


def unpack_mask(words: Tensor, width: int) -> Tensor:
    """Words [..., n] as booleans [..., width]."""
    shifts = torch.arange(MASK_BITS, dtype=torch.int32, device=words.device)
    return ((words[..., None] >> shifts) & 1).bool().flatten(-2)[..., :width]


def deliver(value: Tensor, out: Tensor, accumulate: bool) -> Tensor:
    return out.add_(value) if accumulate else out.copy_(value)


def deliver_all(
    values: Sequence[Tensor | None], outs: Sequence[Tensor | None], accumulate: bool
) -> list[Tensor | None]:
    pairs = zip(values, outs, strict=True)
    return [None if out is None or value is None else deliver(value, out, accumulate) for value, out in pairs]
