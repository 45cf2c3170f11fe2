"""Cross-entropy, with class indices or probabilities as the target."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton.language as tl
from torch import Tensor

from tilewise.kernels import checks
from tilewise.kernels.blocks.addressing import Hinted, Strided, collapse, compute_dtype, hinted, scalar, strided
from tilewise.kernels.blocks.rows import Matrix
from tilewise.kernels.cross_entropy.kernels import (
    Targets,
    cross_entropy_backward_kernel,
    cross_entropy_kernel,
    total_loss_kernel,
)
from tilewise.kernels.op import Op, Specs, Tensors
from tilewise.kernels.runtime import FLOATS, Workspace, launch
from tilewise.kernels.spec import Spec

_TARGETS = FLOATS | {torch.int64, torch.uint8}


class CrossEntropyGradients(NamedTuple):
    input: Tensor | None
    target: Tensor | None  # for probabilities


class Operands(NamedTuple):
    input: Tensor
    target: Tensor
    weight: Tensor | None


class Chunk(NamedTuple):
    """Which of the logits a launch gets, if it is not all of them."""

    first_class: int = 0
    classes: int | None = None  # in all
    order: Tensor | None = None  # for each row of the logits, the target's row
    earlier: Tensor | None = None  # forward: [4, rows], the running sums that the chunk before left
    later: Tensor | None = None  # forward: receives them, in every chunk but the last
    cleared: bool = False  # backward: the ignored rows of the gradient hold their zeros already


class CrossEntropy(Op):
    """The loss of logits [classes], [batch, classes] or [batch, classes, ...]. Ignored rows are not read."""

    ignore_index: int = -100
    reduction: str = "mean"
    label_smoothing: float = 0.0
    widens: bool = False  # 16-bit logits give a float32 loss, as under autocast

    replays = True
    input_dtypes = {"target": _TARGETS}  # noqa: RUF012
    strided = True
    Gradients = CrossEntropyGradients
    saves = 1  # three numbers a row, and the mean's divisor

    def reference(self, input: Tensor, target: Tensor, weight: Tensor | None = None) -> Tensor:
        if self.widens:
            input = input.to(compute_dtype(input.dtype))
            weight = None if weight is None else weight.to(input.dtype)
        options = {"ignore_index": self.ignore_index, "label_smoothing": self.label_smoothing}
        return F.cross_entropy(input, target, weight, reduction=self.reduction, **options)  # type: ignore[arg-type]

    def outputs(self, input: Tensor, target: Tensor, weight: Tensor | None) -> Specs:
        shape = self._check(input, target, weight)
        dtype = compute_dtype(input.dtype) if self.widens else input.dtype
        if target.is_floating_point():
            dtype = checks.sum_dtype(checks.sum_dtype(dtype, target), weight)
        elif not self.widens:
            checks.check_dtype(self.name, dtype, weight=weight)
        saved = Spec((3 * math.prod(shape) + 1,), compute_dtype(dtype))
        return Spec(shape if self.reduction == "none" else (), dtype), saved

    def forward(self, *tensors: Any, workspace: Workspace) -> None:
        *inputs, out, saved = tensors
        self.forward_chunk(Chunk(), Operands(*inputs), out, saved, workspace)

    def backward(self, dy: Tensor, *tensors: Any, accumulate: bool) -> None:
        *inputs, saved, dinput, dtarget, _dweight = tensors
        self.backward_chunk(Chunk(), Operands(*inputs), dy, saved, (dinput, dtarget), accumulate)

    def forward_chunk(
        self, chunk: Chunk, operands: Operands, out: Tensor, saved: Tensor | None, workspace: Workspace
    ) -> None:
        """The last chunk fills `out` and `saved`."""
        if not operands.input.numel():
            out.fill_(math.nan if self.reduction == "mean" or operands.target.numel() else 0.0)
            return
        compute, is_last = compute_dtype(out.dtype), chunk.later is None
        reduces = self.reduction != "none"
        matrix, targets, losses = self._describe(chunk, operands, None if reduces else out, [], compute)
        partials = workspace.take((matrix.row_tiles, 2), compute) if reduces and is_last else None
        per_row = map(_vectors, (None if saved is None else _statistics(saved), chunk.earlier, chunk.later))
        arguments = (matrix.operands[0], targets, losses, partials, *per_row)
        # Triton keeps an assertion only in a debug build, which would also test all integer arithmetic for overflow.
        matrix.launch(cross_entropy_kernel, *arguments, debug=True, sanitize_overflow=False)
        if partials is not None:
            divisor, mean = None if saved is None else saved[-1], self.reduction == "mean"
            launch(total_loss_kernel, (1,), partials, matrix.row_tiles, out, divisor, mean, BLOCK=2048, num_warps=8)

    def backward_chunk(
        self, chunk: Chunk, operands: Operands, dy: Tensor, saved: Tensor, grads: Tensors, accumulate: bool = False
    ) -> None:
        """`grads` are those of the logits, which may be the logits themselves, and of the probabilities."""
        if operands.input.numel():
            matrix, targets, dloss = self._describe(chunk, operands, dy, grads, saved.dtype)
            divisor = saved[-1] if self.reduction == "mean" else None
            logits, _probabilities, *written = matrix.operands
            arguments = (logits, targets, dloss, divisor, _vectors(_statistics(saved)), *written)
            matrix.launch(cross_entropy_backward_kernel, *arguments, ACCUMULATE=accumulate, CLEARED=chunk.cleared)

    def _check(self, x: Tensor, target: Tensor, weight: Tensor | None) -> tuple[int, ...]:
        """The shape of the losses before the reduction."""
        op = self.name
        if self.reduction not in ("none", "mean", "sum"):
            raise ValueError(
                f"{op}(): {self.reduction} is not a valid value for reduction; use 'none', 'mean' or 'sum'"
            )
        if not 0 <= self.label_smoothing <= 1:
            raise RuntimeError(f"{op}(): label_smoothing must be between 0.0 and 1.0, but got {self.label_smoothing}")
        if x.dim() == 0:
            raise IndexError(f"{op}(): input must have a dimension of classes, but it is a scalar")
        shape = tuple(x.shape[dim] for dim in _row_dims(x))
        checks.check_shape(op, (x.shape[min(x.dim() - 1, 1)],), weight=weight)
        if target.is_floating_point():
            if target.shape != x.shape:
                raise RuntimeError(
                    f"{op}(): target must be class indices of dtype torch.int64, or probabilities of input's shape "
                    f"{tuple(x.shape)}, but it is {target.dtype} of shape {tuple(target.shape)}"
                )
            if self.ignore_index >= 0:
                raise RuntimeError(f"{op}(): ignore_index is not supported for floating point target")
        elif x.dim() > 1 and target.shape[:1] != x.shape[:1]:
            raise ValueError(
                f"{op}(): Expected input batch_size ({x.shape[0]}) to match target batch_size, "
                f"but target has shape {tuple(target.shape)}"
            )
        elif x.dim() > 1 or target.shape != (1,):  # one set of logits may have its label in a vector
            checks.check_shape(op, shape, target=target)
        return shape

    def _describe(
        self, chunk: Chunk, operands: Operands, losses: Tensor | None, grads: Tensors, compute: torch.dtype
    ) -> tuple[Matrix, Targets, Strided | None]:
        """The matrix of x, the probabilities and `grads`; and as kernel arguments the targets and `losses`."""
        x, target, weight = operands
        soft = target.is_floating_point()
        # The kernels read each logit once, so they gain nothing from holding a whole long row.
        tensors = [x, target if soft else None, *grads]
        matrix = Matrix(tensors, _row_dims(x), compute, ragged=True, longest=4096, alone=True)
        shape = [x.shape[dim] for dim in _row_dims(x)]
        vectors = [None if soft else target.view(shape), None if losses is None else losses.expand(shape)]
        labels, per_row, sizes = None, None, tuple[Hinted, ...]()
        if any(vector is not None for vector in vectors):
            layout = collapse(vectors, range(len(shape)))
            (labels, per_row), sizes = map(strided, vectors, layout.strides), layout.inner_sizes
        targets = Targets(
            labels=labels,
            probabilities=matrix.operands[1],
            weight=strided(weight),
            sizes=sizes,
            order_ptr=chunk.order,
            first_class=chunk.first_class,
            classes=hinted(chunk.classes) if chunk.classes else matrix.view.N,
            ignore_index=self.ignore_index,
            smoothing=scalar(self.label_smoothing, compute),
            SPREADS=tl.constexpr(soft or self.label_smoothing > 0),
        )
        return matrix, targets, per_row


def _row_dims(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())] if x.dim() > 1 else []


def _statistics(saved: Tensor) -> Tensor:
    return saved[:-1].view(3, -1)


def _vectors(rows: Tensor | None) -> tuple[Strided | None, ...] | None:
    return None if rows is None else tuple(map(strided, rows))


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    out: Tensor | None = None,
    saved: Tensor | None = None,
    workspace: Workspace | None = None,
) -> Tensor:
    """The loss of logits [classes], [batch, classes] or [batch, classes, ...].

    `saved` receives what `cross_entropy_backward` needs. It is [3 * rows + 1] in float32 (float64 for a float64
    loss), where a row is one set of logits.
    """
    op = CrossEntropy(checks.integer("cross_entropy", "ignore_index", ignore_index), reduction, float(label_smoothing))
    return op.run(input, target, weight, out=out, saved=saved, workspace=workspace)


def cross_entropy_backward(
    grad_output: Tensor,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    saved: Tensor,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    out: Sequence[Tensor | None] | None = None,
    accumulate: bool = False,
) -> CrossEntropyGradients:
    """The gradients of `cross_entropy`, given its arguments again and the `saved` that it filled.

    `out` is (input, target), with None for a gradient that is not wanted. With `accumulate`, they are added to it.
    """
    checks.check_tensors("cross_entropy_backward", saved=saved)
    op = CrossEntropy(checks.integer("cross_entropy", "ignore_index", ignore_index), reduction, float(label_smoothing))
    return op.run_backward(grad_output, input, target, weight, saved=saved, out=out, accumulate=accumulate)
