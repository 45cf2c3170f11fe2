"""Softmax and log-softmax along any dimension: the Op, and then level 1's functions, which call it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tilewise.kernels.blocks.addressing import compute_dtype
from tilewise.kernels.blocks.rows import Matrix
from tilewise.kernels.protocol import checks
from tilewise.kernels.protocol.op import Op, Specs, Tensors
from tilewise.kernels.protocol.spec import Spec
from tilewise.kernels.softmax.kernels import softmax_backward_kernel, softmax_kernel
from tilewise.kernels.softmax.long_rows import long_softmax_backward_kernel, long_softmax_kernel

# Elements in the longest row that is held whole: backward's two tiles then take 64 registers a thread. Unmeasured.
_LONGEST_ROW = 16384


class Softmax(Op):
    """exp(input) / sum(exp(input)) along `dim`."""

    dim: int
    dtype: torch.dtype | None = None  # the result's, if it is wider than the input's

    replays = True  # the launches depend only on the settings and the tensors' layouts, so they can be recorded
    strided = True  # the kernels take any strides
    may_overwrite = ("input", "grad_output")  # `out=` may be one of these
    log = False

    def reference(self, input: Tensor) -> Tensor:
        return input.log_softmax(self.dim, dtype=self.dtype) if self.log else input.softmax(self.dim, dtype=self.dtype)

    def outputs(self, input: Tensor) -> Spec:
        rank = max(input.dim(), 1)
        if not -rank <= self.dim < rank:
            raise IndexError(
                f"{self.name}(): Dimension out of range (expected to be in range of [{-rank}, {rank - 1}], but got "
                f"{self.dim})"
            )
        return Spec(input.shape, self.dtype or input.dtype)

    def forward(self, input: Tensor, out: Tensor) -> None:
        matrix = self._matrix([input, out], out.dtype)
        kernel = softmax_kernel if matrix.view.WHOLE else long_softmax_kernel
        matrix.launch(kernel, *matrix.operands, LOG=self.log)

    def gradients(self, input: Tensor) -> Specs:
        return [Spec(input.shape, input.dtype)]

    def keep(self, wanted: Sequence[bool], input: Tensor, out: Tensor) -> Tensors:
        """Backward needs only the result."""
        return [out]

    def backward(self, dy: Tensor, y: Tensor, dx: Tensor, *, accumulate: bool) -> None:
        matrix = self._matrix([y, dy, dx], y.dtype)
        kernel = softmax_backward_kernel if matrix.view.WHOLE else long_softmax_backward_kernel
        matrix.launch(kernel, *matrix.operands, LOG=self.log, ACCUMULATE=accumulate)

    def reference_backward(self, douts: Sequence[Tensor], kept: Sequence[Tensor], specs: Specs) -> Tensors:
        """`backward` in PyTorch, for second derivatives."""
        (dy,), (y,) = douts, kept
        dy, y = dy.to(compute_dtype(y.dtype)), y.to(compute_dtype(y.dtype))
        if self.log:
            return [dy - y.exp() * dy.sum(self.dim, keepdim=True)]
        return [y * (dy - (dy * y).sum(self.dim, keepdim=True))]

    def _matrix(self, tensors: list[Tensor], dtype: torch.dtype) -> Matrix:
        """The tensors as matrices whose rows run along `dim`, and a tile for them."""
        rank = tensors[0].dim()
        row_dims = [dim for dim in range(rank) if dim != self.dim % rank]
        return Matrix(tensors, row_dims, compute_dtype(dtype), ragged=True, longest=_LONGEST_ROW)


class LogSoftmax(Softmax):
    """input - log(sum(exp(input))) along `dim`."""

    log = True


def softmax(input: Tensor, dim: int, *, out: Tensor | None = None) -> Tensor:
    """exp(input) / sum(exp(input)) along `dim`. `out` may be `input`."""
    return Softmax(checks.integer("softmax", "dim", dim)).run(input, out=out)


def log_softmax(input: Tensor, dim: int, *, out: Tensor | None = None) -> Tensor:
    """input - log(sum(exp(input))) along `dim`. `out` may be `input`."""
    return LogSoftmax(checks.integer("log_softmax", "dim", dim)).run(input, out=out)


def softmax_backward(
    grad_output: Tensor, output: Tensor, dim: int, *, out: Tensor | None = None, accumulate: bool = False
) -> Tensor:
    """The gradient of `softmax`'s input, from its output. `out` may be `grad_output`, or with `accumulate` a sum."""
    op = Softmax(checks.integer("softmax_backward", "dim", dim))
    return op.run_backward(grad_output, output, result=output, out=out, accumulate=accumulate)


def log_softmax_backward(
    grad_output: Tensor, output: Tensor, dim: int, *, out: Tensor | None = None, accumulate: bool = False
) -> Tensor:
    """As `softmax_backward`, for `log_softmax`."""
    op = LogSoftmax(checks.integer("log_softmax_backward", "dim", dim))
    return op.run_backward(grad_output, output, result=output, out=out, accumulate=accumulate)
