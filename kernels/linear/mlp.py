"""Linear layers with activations between them, as one Op that keeps one tensor for each hidden layer.

A layer's input-gradient product applies the derivative of the activation below it in its epilogue. The same epilogue
applies that activation again, so that only the tensor before the activation has to be kept from the forward pass.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tilewise.kernels import checks, reference
from tilewise.kernels.activation import Activation
from tilewise.kernels.blocks.copy import EpilogueBackward
from tilewise.kernels.blocks.epilogue import Epilogue, saved_for
from tilewise.kernels.linear.backward import gradients
from tilewise.kernels.linear.op import Linear, multiply, result_shape
from tilewise.kernels.op import Op, Specs, Tensors
from tilewise.kernels.runtime import Workspace
from tilewise.kernels.spec import Spec


class Layer(NamedTuple):
    weight: Tensor
    bias: Tensor
    activation: Activation | None


class Mlp(Op):
    """`parameters` are each layer's weight and bias. The last layer adds `residual`, of the result's shape.

    Every layer saves two tensors, either of which may be absent: its result, and what its activation saves.
    """

    activations: tuple[Activation | None, ...]  # only the last may be None

    strided = True

    @property
    def saves(self) -> int:
        return 2 * len(self.activations) - 1

    @property
    def passes(self) -> tuple[str, ...]:
        return ("residual",) if self.activations[-1] is None else ()

    def layers(self, parameters: Sequence[Tensor]) -> list[Layer]:
        return [Layer(parameters[2 * i], parameters[2 * i + 1], f) for i, f in enumerate(self.activations)]

    def reference(self, input: Tensor, residual: Tensor | None, *parameters: Tensor) -> Tensor:
        return self._chain(_by_pytorch, input, residual, parameters)

    def layer_by_layer(self, input: Tensor, residual: Tensor | None, *parameters: Tensor) -> Tensor:
        return self._chain(self.one_layer, input, residual, parameters)

    def one_layer(self, x: Tensor, layer: Layer, residual: Tensor | None) -> Tensor:
        return _by_pytorch(x, layer, residual)

    def _chain(
        self, run: Callable[..., Tensor], x: Tensor, residual: Tensor | None, parameters: Sequence[Tensor]
    ) -> Tensor:
        *hidden, last = self.layers(parameters)
        for layer in hidden:
            x = run(x, layer, None)
        return run(x, last, residual)

    def outputs(self, input: Tensor, residual: Tensor | None, *parameters: Tensor) -> Specs:
        """The result and what its activation saves; then two for each hidden layer."""
        y, hidden = Spec(input.shape, input.dtype), list[Spec | None]()
        for weight, bias, activation in self.layers(parameters):
            checks.check_dtype("linear", input.dtype, weight=weight, bias=bias)
            y = Spec(result_shape(y, weight), input.dtype)
            checks.check_shape("linear", y.shape[-1:], bias=bias)
            hidden += [None if activation and activation.saves == "input" else y, saved_for(y, activation)]
        checks.check_shape("mlp", y.shape, residual=residual)
        y = y._replace(dtype=checks.sum_dtype(input.dtype, residual))
        return y, saved_for(y, self.activations[-1]), *hidden[:-2]

    def forward(self, input: Tensor, residual: Tensor | None, *rest: Tensor, workspace: Workspace) -> None:
        *layers, last = self.layers(rest)
        out, saved, *hidden = rest[2 * len(self.activations) :]
        for (weight, bias, activation), y, kept in zip(layers, hidden[::2], hidden[1::2], strict=True):
            y = input.new_empty(result_shape(input, weight)) if y is None else y
            multiply(input, weight, Epilogue(y, bias, None, activation, kept), workspace)
            input = y
        multiply(input, last.weight, Epilogue(out, last.bias, residual, last.activation, saved), workspace)

    def gradients(self, input: Tensor, residual: Tensor | None, *parameters: Tensor) -> Specs:
        plain = [None if x is None else Spec(x.shape, x.dtype) for x in (input, residual)]
        return *plain, *(None if x is None else Spec.like(x) for x in parameters)

    def keep(self, wanted: Sequence[bool], input: Tensor, residual: Tensor | None, *rest: Tensor) -> Tensors:
        count, outer = 2 * len(self.activations), self.activations[-1]
        out, saved, *hidden = rest[count:]
        saved = out if outer is not None and outer.saves == "output" else saved
        return input, None if outer is None else residual, *rest[:count], saved, *hidden

    def backward(
        self,
        dy: Tensor,
        input: Tensor,
        residual: Tensor | None,
        *rest: Tensor,
        workspace: Workspace,
        skip: Tensor | None,
    ) -> None:
        count, layers = 2 * len(self.activations), self.layers(rest)
        saved, *hidden = rest[count : 2 * count - 1]
        dx, dresidual, *dparameters = rest[2 * count - 1 :]
        job = EpilogueBackward(dy, self.activations[-1], saved, dresidual=dresidual, dbias=dparameters[-1])
        for i in range(len(layers) - 1, 0, -1):
            y, kept = hidden[2 * i - 2], hidden[2 * i - 1]
            dz = torch.empty_like(kept if y is None else y)
            with workspace.frame():
                x = workspace.take(dz.shape, dz.dtype) if y is None else y
                to_dz = Epilogue(
                    dz,
                    activation=layers[i - 1].activation,
                    saved=y if kept is None else kept,
                    backward=True,
                    recomputed=x if y is None else None,
                )
                gradients(job, x, layers[i].weight, to_dz, dparameters[2 * i], workspace)
            job = EpilogueBackward(dz, dbias=dparameters[2 * i - 1])
        to_dx = None if dx is None else Epilogue(dx, residual=skip)
        gradients(job, input, layers[0].weight, to_dx, dparameters[0], workspace)

    def reference_backward(self, douts: Sequence[Tensor], kept: Tensors, specs: Specs) -> Tensors:
        """The hidden tensors are in no graph, so they are made again."""
        inputs = kept[: len(specs)]
        return reference.vjp(self.layer_by_layer, inputs, douts, [spec is not None for spec in specs])


def _by_pytorch(x: Tensor, layer: Layer, residual: Tensor | None) -> Tensor:
    return Linear(activation=layer.activation).reference(x, layer.weight, layer.bias, residual)
