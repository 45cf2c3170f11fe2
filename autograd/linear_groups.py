"""Several linear layers as one Op: in a row, or side by side."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewise.autograd import autocast
from tilewise.autograd.activation import gated
from tilewise.autograd.arithmetic import add
from tilewise.autograd.op import Op
from tilewise.autograd.ops import Dropout
from tilewise.autograd.products import Linear
from tilewise.autograd.tape import taped
from tilewise.kernels.linear import mlp
from tilewise.kernels.linear.shared import op as shared
from tilewise.kernels.protocol import reference
from tilewise.kernels.protocol.op import Specs, Tensors
from tilewise.kernels.runtime.deferred import constant_of


class _Group(Op):
    """`one_by_one` computes it as separate Ops. That serves unusual inputs, and second derivatives."""

    def reference_backward(self: Any, douts: Sequence[Tensor], kept: Tensors, specs: Specs) -> Tensors:
        """An MLP's hidden tensors are in no graph, so they are made again."""
        return reference.vjp(self.one_by_one, kept[: len(specs)], douts, [spec is not None for spec in specs])


class Mlp(_Group, mlp.Mlp):
    def one_by_one(self, input: Tensor, residual: Tensor | None, seed: Tensor | None, *parameters: Tensor) -> Tensor:
        return self.layer_by_layer(_ON_KERNELS, input, residual, seed, parameters)

    def snapshots(self, input: Tensor, *_: Tensor | None) -> Sequence[int]:
        """As a Linear's, and the biases, from which a second derivative makes the hidden tensors again."""
        return *([] if input.dim() == 2 else [0]), *range(3, 3 + self.parameter_count)

    @taped
    def autocast(
        self, dtype: torch.dtype, input: Tensor, residual: Tensor | None, seed: Tensor | None, *parameters: Any
    ) -> Tensor:
        input, *lowered = autocast.cast(dtype, input, *parameters)
        if any(autocast.activation_dtype(f, input.dtype, input) != input.dtype for f in self.activations):
            return self.one_by_one(input, residual, seed, *lowered)
        return self.apply(input, residual, seed, *lowered)

    def shortcut(self, input: Tensor, residual: Tensor | None, seed: Tensor | None, *parameters: Any) -> Tensor | None:
        usual = _are_usual(input, parameters) and (seed is None or len(parameters[-2]) % 4 == 0)
        usual = usual and (residual is None or residual.shape == (*input.shape[:-1], len(parameters[-2])))
        return None if usual else self.one_by_one(input, residual, seed, *parameters)


_ON_KERNELS = mlp.Steps(
    lambda x, layer, residual: Linear.of(activation=layer.activation)(x, layer.weight, layer.bias, residual),
    gated,
    lambda x, seed, p: Dropout.of(False, False).apply(x, seed, p),
    add,
)


class Projections(_Group, shared.Projections):
    def one_by_one(self, input: Tensor, *parameters: Tensor) -> tuple[Tensor, ...]:
        return tuple([Linear.of()(input, weight, bias, None) for weight, bias in shared.pairs(parameters)])

    def snapshots(self, input: Tensor, *parameters: Tensor | None) -> Sequence[int]:
        return *([] if input.dim() == 2 else [0]), *range(1, len(parameters), 2)

    @taped
    def autocast(self, dtype: torch.dtype, *inputs: Any) -> tuple[Tensor, ...]:
        return self.apply(*autocast.cast(dtype, *inputs))

    def shortcut(self, input: Tensor, *parameters: Any) -> Any:
        return None if _are_usual(input, parameters) else self.one_by_one(input, *parameters)


def _are_usual(input: Tensor, parameters: Sequence[Tensor]) -> bool:
    """Whether layers gain from being one Op. Without a weight gradient to compute, separate ones keep less."""
    layers = list(shared.pairs(parameters))
    fit = all(w.dim() == 2 and (b is None or b.shape == w.shape[:1]) for w, b in layers)
    train = all(weight.requires_grad for weight, _ in layers) or not torch.is_grad_enabled()
    return fit and train and not any(constant_of(x) == 0 for x in (input, *parameters))
