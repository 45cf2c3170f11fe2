"""Cross-entropy, with class indices or probabilities as the target."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
import triton.language as tl
from torch import Tensor

from tilewise.kernels.blocks.addressing import Hinted, Strided, collapse, compute_dtype, hinted, scalar, strided
from tilewise.kernels.blocks.rows import Matrix
from tilewise.kernels.cross_entropy.kernels import (
    Results,
    Targets,
    cross_entropy_backward_kernel,
    cross_entropy_kernel,
    total_loss_kernel,
)
from tilewise.kernels.protocol import checks
from tilewise.kernels.protocol.op import Op, Specs, Tensors
from tilewise.kernels.protocol.spec import Spec
from tilewise.kernels.runtime import FLOATS, Workspace, launch

_TARGETS = FLOATS | {torch.int64, torch.uint8}
_LONGEST_ROW = 4096  # elements in a tile. Each logit is read once, so a longer tile would save nothing. Unmeasured


class CrossEntropyGradients(NamedTuple):
    input: Tensor | None
    target: Tensor | None  # for probabilities


class Operands(NamedTuple):
    input: Tensor
    target: Tensor
    weight: Tensor | None


class Chunk(NamedTuple):
    """Which of the logits a launch gets. The default is all of them; `linear_cross_entropy` gives it parts."""

    first_class: int = 0
    classes: int | None = None  # how many there are, in all chunks
    order: Tensor | None = None  # for each row of the logits, the target's row
    cleared: bool = False  # backward: the ignored rows of the gradient hold their zeros already
    rows: slice = slice(None)  # among those of `saved`
    partials: Tensor | None = None  # forward: room for [rows, 2] sums, which the caller will `add_up`
    dx: Tensor | None = None  # forward: receives the gradient of the losses' sum, and may be the logits


class Loss(Op):
    """Cross-entropy's settings and launches, for logits that are given or are made chunk by chunk."""

    ignore_index: int = -100
    reduction: str = "mean"
    label_smoothing: float = 0.0
    widens: bool = False  # 16-bit logits give a float32 loss, as under autocast
    logit_scale: float = 1.0
    softcap: float | None = None
    z_loss: float = 0.0
    predicts: bool = False  # each row's likeliest class and its entropy are results too, and have no gradient

    replays = True
    strided = True

    @classmethod
    def given(
        cls, ignore_index: int, reduction: str, smoothing: float, scale: float, softcap: float | None, z_loss: float
    ) -> Self:
        """The Op for a caller's arguments, which may be NumPy's or PyTorch's numbers."""
        ignore_index = checks.integer(cls.name, "ignore_index", ignore_index)
        softcap = None if softcap is None else float(softcap)
        return cls.of(ignore_index, reduction, float(smoothing), False, float(scale), softcap, float(z_loss))

    def loss_of(self, logits: Tensor, target: Tensor, weight: Tensor | None) -> Any:
        """The loss in PyTorch, for a subclass's `reference`."""
        self._check_settings(target)
        if self.widens:
            logits = logits.to(compute_dtype(logits.dtype))
            weight = None if weight is None else weight.to(logits.dtype)
        if self.logit_scale != 1:
            logits = logits * self.logit_scale
        if self.softcap is not None:
            logits = torch.tanh(logits / self.softcap) * self.softcap
        options: dict[str, Any] = {"ignore_index": self.ignore_index, "reduction": self.reduction}
        loss = F.cross_entropy(logits, target, weight, label_smoothing=self.label_smoothing, **options)
        dim = min(logits.dim() - 1, 1)
        if self.z_loss:
            squares = logits.logsumexp(dim, keepdim=True).square().expand_as(logits)
            loss = loss - self.z_loss * F.nll_loss(squares, target, weight, **options)
        if not self.predicts:
            return loss
        predicted, entropy = logits.argmax(dim), torch.special.entr(logits.detach().softmax(dim)).sum(dim)
        if not target.is_floating_point():
            is_ignored = target.reshape(predicted.shape) == self.ignore_index
            predicted, entropy = predicted.masked_fill(is_ignored, -1), entropy.masked_fill(is_ignored, 0)
        return loss, predicted, entropy.to(loss.dtype)

    def specs_of(self, logits: Tensor | Spec, target: Tensor, weight: Tensor | None) -> Specs:
        """For a subclass's `outputs`: the results, and `saved`: three numbers a row, and the mean's divisor."""
        self._check_settings(target)
        shape = self._check(logits, target, weight)
        dtype = compute_dtype(logits.dtype) if self.widens else logits.dtype
        if target.is_floating_point():
            dtype = checks.sum_dtype(checks.sum_dtype(dtype, target), weight)
        elif not self.widens:
            checks.check_dtype(self.name, dtype, weight=weight)
        predictions = [Spec(shape, torch.int64), Spec(shape, dtype)] if self.predicts else []
        saved = Spec((3 * math.prod(shape) + 1,), compute_dtype(dtype))
        return Spec(shape if self.reduction == "none" else (), dtype), *predictions, saved

    def forward_chunk(
        self, chunk: Chunk, operands: Operands, results: Sequence[Tensor], saved: Tensor | None, workspace: Workspace
    ) -> int:
        """Launch forward for a chunk of whole rows. Returns how many partial sums that makes."""
        out = results[0]
        predicted, entropies = results[1:] if self.predicts else (None, None)
        if not operands.input.numel():
            out.fill_(math.nan if self.reduction == "mean" or operands.target.numel() else 0.0)
            for prediction in results[1:]:
                prediction.zero_()
            return 0
        compute, reduces = compute_dtype(out.dtype), self.reduction != "none"
        vectors = [None if reduces else out, predicted, entropies]
        matrix, targets, written = self._describe(chunk, operands, vectors, [chunk.dx], compute)
        adds_up = reduces and chunk.partials is None
        partials = workspace.take((matrix.row_tiles, 2), compute) if adds_up else chunk.partials
        logits, _probabilities, dx = matrix.operands
        arguments = (logits, targets, Results._make([*written, dx]), partials, _statistics(saved, chunk))
        # Triton keeps an assertion only in a debug build, which would also test all integer arithmetic for overflow.
        matrix.launch(cross_entropy_kernel, *arguments, debug=True, sanitize_overflow=False)
        if adds_up:
            self.add_up(partials, out, saved)
        return matrix.row_tiles

    def add_up(self, partials: Any, out: Tensor, saved: Tensor | None) -> None:
        """Reduce the programs' partial sums to the loss."""
        divisor, mean = None if saved is None else saved[0], self.reduction == "mean"
        launch(total_loss_kernel, (1,), partials, partials.shape[0], out, divisor, mean, BLOCK=2048, num_warps=8)

    def backward_chunk(
        self, chunk: Chunk, operands: Operands, dy: Tensor, saved: Tensor, grads: Tensors, accumulate: bool = False
    ) -> None:
        """`grads` are those of the logits, which may be the logits themselves, and of the probabilities."""
        if operands.input.numel():
            matrix, targets, (dloss,) = self._describe(chunk, operands, [dy], grads, saved.dtype)
            logits, _probabilities, *written = matrix.operands
            arguments = (logits, targets, dloss, self.divisor(saved), _statistics(saved, chunk), *written)
            matrix.launch(cross_entropy_backward_kernel, *arguments, ACCUMULATE=accumulate, CLEARED=chunk.cleared)

    def can_run_ahead(self, dtype: torch.dtype, target: Tensor, weight: Tensor | None) -> bool:
        """Whether the logits' gradient may be made in forward. Unscaled, it would underflow in float16."""
        is_plain = not target.is_floating_point() and weight is None
        return is_plain and self.reduction != "none" and dtype != torch.float16

    def divisor(self, saved: Tensor) -> Tensor | None:
        return saved[0] if self.reduction == "mean" else None

    def _check_settings(self, target: Tensor) -> None:
        if self.softcap is not None and not 0 < self.softcap < math.inf:
            raise ValueError(f"{self.name}(): softcap must be positive and finite, or None, but got {self.softcap}")
        if self.z_loss and target.is_floating_point():
            raise RuntimeError(f"{self.name}(): z_loss is not supported for floating point target")

    def _check(self, x: Tensor | Spec, target: Tensor, weight: Tensor | None) -> tuple[int, ...]:
        """The shape of the losses before the reduction."""
        op, rank = self.name, len(x.shape)
        if self.reduction not in ("none", "mean", "sum"):
            raise ValueError(
                f"{op}(): {self.reduction} is not a valid value for reduction; use 'none', 'mean' or 'sum'"
            )
        if not 0 <= self.label_smoothing <= 1:
            raise RuntimeError(f"{op}(): label_smoothing must be between 0.0 and 1.0, but got {self.label_smoothing}")
        if rank == 0:
            raise IndexError(f"{op}(): input must have a dimension of classes, but it is a scalar")
        shape = tuple(x.shape[dim] for dim in _row_dims(x))
        checks.check_shape(op, (x.shape[min(rank - 1, 1)],), weight=weight)
        if target.is_floating_point():
            if target.shape != x.shape:
                raise RuntimeError(
                    f"{op}(): target must be class indices of dtype torch.int64, or probabilities of input's shape "
                    f"{tuple(x.shape)}, but it is {target.dtype} of shape {tuple(target.shape)}"
                )
            if self.ignore_index >= 0:
                raise RuntimeError(f"{op}(): ignore_index is not supported for floating point target")
        elif rank > 1 and target.shape[:1] != x.shape[:1]:
            raise ValueError(
                f"{op}(): Expected input batch_size ({x.shape[0]}) to match target batch_size, "
                f"but target has shape {tuple(target.shape)}"
            )
        elif rank > 1 or target.shape != (1,):  # one set of logits may have its label in a vector
            checks.check_shape(op, shape, target=target)
        return shape

    def _describe(
        self, chunk: Chunk, operands: Operands, vectors: Tensors, grads: Tensors, compute: torch.dtype
    ) -> tuple[Matrix, Targets, list[Strided | None]]:
        """As kernel arguments: the matrix of x, probabilities and `grads`; the targets; and the per-row `vectors`."""
        x, target, weight = operands
        soft = target.is_floating_point()
        tensors = [x, target if soft else None, *grads]
        matrix = Matrix(tensors, _row_dims(x), compute, ragged=True, longest=_LONGEST_ROW, alone=True)
        shape = [x.shape[dim] for dim in _row_dims(x)] if chunk.order is None else target.shape
        vectors = [None if soft else target.view(shape), *(v if v is None else v.expand(shape) for v in vectors)]
        per_row: list[Strided | None] = [None] * len(vectors)
        sizes: tuple[Hinted, ...] = ()
        if any(vector is not None for vector in vectors):
            layout = collapse(vectors, range(len(shape)))
            per_row, sizes = list(map(strided, vectors, layout.strides)), layout.inner_sizes
        scale = self.logit_scale / (self.softcap or 1)
        targets = Targets(
            labels=per_row[0],
            probabilities=matrix.operands[1],
            weight=strided(weight),
            sizes=sizes,
            order_ptr=chunk.order,
            first_class=chunk.first_class,
            classes=hinted(chunk.classes) if chunk.classes else matrix.view.N,
            ignore_index=self.ignore_index,
            smoothing=scalar(self.label_smoothing, compute),
            z_loss=scalar(self.z_loss, compute) if self.z_loss else None,
            scale=scalar(scale, compute) if scale != 1 or self.softcap else None,
            cap=scalar(self.softcap, compute) if self.softcap else None,
            SPREADS=tl.constexpr(soft or self.label_smoothing > 0),
            PADDED=tl.constexpr(matrix.N > (chunk.classes or matrix.N)),
        )
        return matrix, targets, per_row[1:]


class CrossEntropy(Loss):
    """The loss of logits [classes], [batch, classes] or [batch, classes, ...]. Ignored rows are not read."""

    input_dtypes = {"target": _TARGETS}  # noqa: RUF012
    Gradients = CrossEntropyGradients
    saves = 1

    def reference(self, input: Tensor, target: Tensor, weight: Tensor | None = None) -> Any:
        return self.loss_of(input, target, weight)

    def outputs(self, input: Tensor, target: Tensor, weight: Tensor | None) -> Specs:
        return self.specs_of(input, target, weight)

    def forward(self, *tensors: Any, workspace: Workspace) -> None:
        x, target, weight, *results, saved = tensors
        self.forward_chunk(Chunk(), Operands(x, target, weight), results, saved, workspace)

    def backward(self, dy: Tensor, *tensors: Any, accumulate: bool) -> None:
        *_dentropy, x, target, weight, saved, dx, dtarget, _dweight = tensors
        self.backward_chunk(Chunk(), Operands(x, target, weight), dy, saved, (dx, dtarget), accumulate)


def _row_dims(x: Tensor | Spec) -> list[int]:
    return [0, *range(2, len(x.shape))] if len(x.shape) > 1 else []


def _statistics(saved: Tensor | None, chunk: Chunk) -> tuple[Strided | None, ...] | None:
    """`saved` holds the mean's divisor, and then three numbers for each row.

    In that order, no view's alignment depends on the number of rows. Triton would compile a kernel for each alignment.
    """
    return None if saved is None else tuple(map(strided, saved[1:].view(-1, 3).T[:, chunk.rows]))


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    out: Tensor | None = None,
    saved: Tensor | None = None,
    workspace: Workspace | None = None,
) -> Tensor:
    """The loss of logits [classes], [batch, classes] or [batch, classes, ...].

    `saved` receives what `cross_entropy_backward` needs. It is [3 * rows + 1] in float32 (float64 for a float64
    loss), where a row is one set of logits.
    """
    op = CrossEntropy.given(ignore_index, reduction, label_smoothing, logit_scale, softcap, z_loss)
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
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    out: Sequence[Tensor | None] | None = None,
    accumulate: bool = False,
) -> CrossEntropyGradients:
    """The gradients of `cross_entropy`, given its arguments again and the `saved` that it filled.

    `out` is (input, target), with None for a gradient that is not wanted. With `accumulate`, they are added to it.
    """
    checks.check_tensors("cross_entropy_backward", saved=saved)
    op = CrossEntropy.given(ignore_index, reduction, label_smoothing, logit_scale, softcap, z_loss)
    return op.run_backward(grad_output, input, target, weight, saved=saved, out=out, accumulate=accumulate)
