"""The layers as one Op, whose input therefore has one gradient."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from tilewise.kernels.blocks.epilogue import Epilogue
from tilewise.kernels.linear.launcher import multiply_all
from tilewise.kernels.linear.op import Linear, result_shape
from tilewise.kernels.linear.operands import as_matrix
from tilewise.kernels.linear.product import Product
from tilewise.kernels.linear.shared.launcher import Part, shared_gradients
from tilewise.kernels.protocol import checks
from tilewise.kernels.protocol.op import Op, Specs
from tilewise.kernels.protocol.spec import Spec
from tilewise.kernels.runtime import Workspace, tf32_allowed


class Projections(Op):
    """input @ weight.T + bias for each of two or more layers. `parameters` are their weights and biases in turn."""

    replays = True
    strided = True

    def reference(self, input: Tensor, *parameters: Tensor) -> tuple[Tensor, ...]:
        return tuple(Linear().reference(input, weight, bias) for weight, bias in pairs(parameters))

    def outputs(self, input: Tensor, *parameters: Tensor) -> Specs:
        return [layer_result(Spec(input.shape, input.dtype), weight, bias) for weight, bias in pairs(parameters)]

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


def pairs(tensors: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    return zip(tensors[::2], tensors[1::2], strict=True)


def layer_result(x: Spec, weight: Tensor, bias: Tensor | None) -> Spec:
    """Check one layer of several, and describe its result."""
    checks.check_dtype("linear", x.dtype, weight=weight, bias=bias)
    y = Spec(result_shape(x, weight), x.dtype)
    checks.check_shape("linear", y.shape[-1:], bias=bias)
    return y
