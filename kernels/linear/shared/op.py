"""The layers as one Op, whose input therefore has one gradient."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from tilewise.kernels.blocks.epilogue import Epilogue
from tilewise.kernels.linear.launcher import multiply_all
from tilewise.kernels.linear.op import Linear, result_shape
from tilewise.kernels.linear.operands import as_matrix
from tilewise.kernels.linear.product import Product
from tilewise.kernels.linear.shared.launcher import Part, shared_gradients
from tilewise.kernels.protocol import checks, reference
from tilewise.kernels.protocol.op import Op, Specs, Tensors
from tilewise.kernels.protocol.spec import Spec
from tilewise.kernels.runtime import Workspace, tf32_allowed


class Projections(Op):
    """input @ weight.T + bias for each of two or more layers. `parameters` are their weights and biases in turn."""

    replays = True
    strided = True

    def reference(self, input: Tensor, *parameters: Tensor) -> tuple[Tensor, ...]:
        return tuple(Linear().reference(input, weight, bias) for weight, bias in pairs(parameters))

    def one_by_one(self, input: Tensor, *parameters: Tensor) -> tuple[Tensor, ...]:
        return self.reference(input, *parameters)

    def outputs(self, input: Tensor, *parameters: Tensor) -> Specs:
        specs = []
        for weight, bias in pairs(parameters):
            checks.check_dtype("linear", input.dtype, weight=weight, bias=bias)
            specs.append(Spec(result_shape(input, weight), input.dtype))
            checks.check_shape("linear", weight.shape[:1], bias=bias)
        return specs

    def forward(self, input: Tensor, *rest: Tensor, workspace: Workspace) -> None:
        count, x = len(rest) // 3, as_matrix(input, workspace)
        layers = zip(pairs(rest[:-count]), rest[-count:], strict=True)
        products = [Product(x, weight.T, Epilogue(out, bias)) for (weight, bias), out in layers]
        multiply_all(products, tf32_allowed("matmul"), workspace)

    def gradients(self, input: Tensor, *parameters: Tensor) -> Specs:
        return Spec(input.shape, input.dtype), *(None if x is None else Spec.like(x) for x in parameters)

    def feeds(self, input: int) -> int | None:
        return None if input == 0 else (input - 1) // 2

    def backward(self, *tensors: Tensor, workspace: Workspace, skip: Tensor | None) -> None:
        count = len(tensors) // 5  # for each layer: dy, two parameters and their gradients
        x, *parameters = tensors[count : 3 * count + 1]
        dx, *dparameters = tensors[3 * count + 1 :]
        parts = list(map(Part, tensors[:count], parameters[::2], dparameters[::2], dparameters[1::2]))
        shared_gradients(parts, None, x, dx, skip, workspace)

    def reference_backward(self, douts: Sequence[Tensor], kept: Tensors, specs: Specs) -> Tensors:
        return reference.vjp(self.one_by_one, kept, douts, [spec is not None for spec in specs])


def pairs(parameters: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    return zip(parameters[::2], parameters[1::2], strict=True)
