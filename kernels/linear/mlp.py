"""Linear layers with activations between them, as one Op that saves only what it cannot compute again.

A layer's input-gradient product applies the derivative of the activation below it in its epilogue. The same epilogue
applies that activation again, so that only the tensor before the activation has to be kept from the forward pass.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tilewise.kernels.activation import Activation
from tilewise.kernels.blocks.copy import EpilogueBackward
from tilewise.kernels.blocks.dropping import Dropping
from tilewise.kernels.blocks.epilogue import Epilogue, saved_for
from tilewise.kernels.dropout.op import Dropout, check_seed
from tilewise.kernels.linear.backward import gradients
from tilewise.kernels.linear.op import Linear, multiply, result_shape
from tilewise.kernels.linear.shared.launcher import Part, shared_gradients, side_by_side
from tilewise.kernels.linear.shared.op import layer_result
from tilewise.kernels.protocol import checks
from tilewise.kernels.protocol.op import Op, Specs, Tensors
from tilewise.kernels.protocol.spec import Spec
from tilewise.kernels.runtime import Workspace


class Layer(NamedTuple):
    weight: Tensor
    bias: Tensor
    activation: Activation | None


class Steps(NamedTuple):
    """The functions that compute the layers one by one: PyTorch's for the reference, or Tilewise's own Ops."""

    linear: Callable[[Tensor, Layer, Tensor | None], Tensor]
    gated: Callable[[Tensor, Tensor, Activation], Tensor]
    dropout: Callable[[Tensor, Tensor, float], Tensor]
    add: Callable[[Tensor, Tensor], Tensor]


class Mlp(Op):
    """`parameters` are each layer's weight and bias. The last layer adds `residual`, of the result's shape.

    With a `seed`, dropout comes before that sum. If `gated`, one more layer comes first among the parameters: it reads
    the input too, and its result, `up`, multiplies the first activation's.
    """

    activations: tuple[Activation | None, ...]  # only the last may be None
    gated: bool = False
    dropout: float = 0.0

    replays = True
    input_dtypes = Dropout.input_dtypes
    strided = True

    @property
    def saves(self) -> int:
        """What the last activation saves; `up`; then for each hidden layer, its result and what its activation saves.

        The result is None if the activation saves its input, and the other is None if it saves its result.
        """
        return 2 * len(self.activations)

    @property
    def passes(self) -> tuple[str, ...]:
        return ("residual",) if self.activations[-1] is None else ()

    @property
    def parameter_count(self) -> int:
        return 2 * (len(self.activations) + self.gated)

    def layers(self, parameters: Sequence[Tensor]) -> tuple[Layer | None, list[Layer]]:
        """The layer that gives `up`, and the others. Given the parameters' gradients, it sorts them the same way."""
        activations = (None,) * self.gated + self.activations
        layers = [Layer(parameters[2 * i], parameters[2 * i + 1], f) for i, f in enumerate(activations)]
        return layers.pop(0) if self.gated else None, layers

    def reference(self, input: Tensor, residual: Tensor | None, seed: Tensor | None, *parameters: Tensor) -> Tensor:
        return self.layer_by_layer(_IN_PYTORCH, input, residual, seed, parameters)

    def layer_by_layer(
        self, steps: Steps, x: Tensor, residual: Tensor | None, seed: Tensor | None, parameters: Sequence[Tensor]
    ) -> Tensor:
        up, (*hidden, last) = self.layers(parameters)
        if up is not None:
            first = hidden.pop(0)
            gate = steps.linear(x, first._replace(activation=None), None)
            x = steps.gated(gate, steps.linear(x, up, None), first.activation)  # type: ignore[arg-type]
        for layer in hidden:
            x = steps.linear(x, layer, None)
        if seed is None:
            return steps.linear(x, last, residual)
        y = steps.dropout(steps.linear(x, last, None), seed, self.dropout)
        return y if residual is None else steps.add(y, residual)

    def outputs(self, input: Tensor, residual: Tensor | None, seed: Tensor | None, *parameters: Tensor) -> Specs:
        up, layers = self.layers(parameters)
        y = x = Spec(input.shape, input.dtype)
        hidden: list[Spec | None] = []
        for layer in layers:
            y, activation = layer_result(y, layer.weight, layer.bias), layer.activation
            hidden += [None if activation and activation.saves == "input" else y, saved_for(y, activation)]
        checks.check_shape("mlp", y.shape, residual=residual)
        if seed is not None:
            check_seed(seed)
            if y.shape[-1] % 4 or self.activations[-1] is not None:
                raise ValueError("mlp(): dropout needs a last layer without activation, whose width is a multiple of 4")
        if up and (len(layers) < 2 or hidden[0] is not None or layer_result(x, up.weight, up.bias) != hidden[1]):
            raise ValueError("mlp(): a gate needs a hidden layer as wide as `up`, whose activation saves its input")
        y = y._replace(dtype=checks.sum_dtype(input.dtype, residual))
        return y, saved_for(y, self.activations[-1]), up and hidden[1], *hidden[:-2]

    def forward(
        self, input: Tensor, residual: Tensor | None, seed: Tensor | None, *rest: Tensor, workspace: Workspace
    ) -> None:
        up, (*layers, last) = self.layers(rest)
        out, saved, factor, *hidden = rest[self.parameter_count :]
        if up is not None:
            factor = input.new_empty(result_shape(input, up.weight)) if factor is None else factor
            multiply(input, up.weight, Epilogue(factor, up.bias), workspace)
        for i, (weight, bias, activation) in enumerate(layers):
            y, its_saved = hidden[2 * i], hidden[2 * i + 1]
            y = input.new_empty(result_shape(input, weight)) if y is None else y
            epilogue = Epilogue(y, bias, None, activation, its_saved, factor=None if i else factor)
            multiply(input, weight, epilogue, workspace)
            input = y
        epilogue = Epilogue(out, last.bias, residual, last.activation, saved, dropping=self._dropping(seed))
        multiply(input, last.weight, epilogue, workspace)

    def gradients(self, input: Tensor, residual: Tensor | None, seed: Tensor | None, *parameters: Tensor) -> Specs:
        plain = [None if x is None else Spec(x.shape, x.dtype) for x in (input, residual)]
        return *plain, None, *(None if x is None else Spec.like(x) for x in parameters)

    def keep(
        self, wanted: Sequence[bool], input: Tensor, residual: Tensor | None, seed: Tensor | None, *rest: Tensor
    ) -> Tensors:
        count, outer = self.parameter_count, self.activations[-1]
        out, saved, *hidden = rest[count:]
        saved = out if outer is not None and outer.saves == "output" else saved
        return input, None if outer is None else residual, seed, *rest[:count], saved, *hidden

    def backward(
        self,
        dy: Tensor,
        input: Tensor,
        residual: Tensor | None,
        seed: Tensor | None,
        *rest: Tensor,
        workspace: Workspace,
        skip: Tensor | None,
    ) -> None:
        saved, factor, *hidden = rest[self.parameter_count : self.parameter_count + self.saves]
        dx, dresidual, _, *dparameters = rest[self.parameter_count + self.saves :]
        (up, layers), (dup, dlayers) = self.layers(rest), self.layers(dparameters)
        dropping = self._dropping(seed)
        job = EpilogueBackward(dy, layers[-1].activation, saved, None, dresidual, dlayers[-1].bias, dropping=dropping)
        both = dfactor = None  # the gradients of a gate and of `up`, side by side, and the second of them
        flags = None  # of the zero rows, which one scan finds for all layers
        # From the last layer to the second. Each gives dz, the gradient before the activation below it.
        for i in range(len(layers) - 1, 0, -1):
            y, its_saved = hidden[2 * i - 2], hidden[2 * i - 1]
            if i == 1 and up is not None:
                both, (dz, dfactor) = side_by_side([its_saved, factor], workspace)
            else:
                dz = torch.empty_like(its_saved if y is None else y)
            with workspace.frame():
                x = workspace.take(dz.shape, dz.dtype) if y is None else y
                to_dz = Epilogue(
                    dz,
                    activation=layers[i - 1].activation,
                    saved=y if its_saved is None else its_saved,
                    backward=True,
                    recomputed=x if y is None else None,
                    factor=None if dfactor is None else factor,
                    dfactor=dfactor,
                )
                flags = gradients(job, x, layers[i].weight, to_dz, dlayers[i].weight, workspace, flags)
            job = EpilogueBackward(dz, dbias=dlayers[i - 1].bias)
        # The first layer, alone or beside the one that gives `up`.
        if up is None or dup is None or dfactor is None:
            to_dx = None if dx is None else Epilogue(dx, residual=skip)
            gradients(job, input, layers[0].weight, to_dx, dlayers[0].weight, workspace, flags)
        else:
            gate = Part(job.dy, layers[0].weight, dlayers[0].weight, dlayers[0].bias)
            shared_gradients([gate, Part(dfactor, up.weight, dup.weight, dup.bias)], both, input, dx, skip, workspace)

    def _dropping(self, seed: Tensor | None) -> Dropping | None:
        return None if seed is None else Dropping(seed, self.dropout)


_IN_PYTORCH = Steps(
    lambda x, layer, residual: Linear(activation=layer.activation).reference(x, layer.weight, layer.bias, residual),
    lambda gate, up, activation: activation.reference(gate) * up,
    lambda x, seed, p: Dropout().reference(x, seed, p=p),
    torch.add,
)
