"""cross_entropy(linear(x)), without ever holding all the logits.

Backward computes each chunk of them again. That is one product more than finding the gradients during forward, but it
serves any reduction, and scales them before they are rounded, as float16 needs. Chunks of classes, and not of rows,
leave only the input's gradient to be summed in float32, which in a language model is far smaller than the weight's.
"""

from typing import Any

import torch
from torch import Tensor

from tilewise.kernels import checks
from tilewise.kernels.blocks.addressing import compute_dtype
from tilewise.kernels.blocks.copy import EpilogueBackward
from tilewise.kernels.cross_entropy.op import Chunk, CrossEntropy, Operands
from tilewise.kernels.linear.op import result_shape
from tilewise.kernels.linear_cross_entropy.launcher import Head
from tilewise.kernels.op import Op, Specs
from tilewise.kernels.runtime import Workspace


class LinearCrossEntropy(Op):
    """For input [rows, in], linear_weight [classes, in], and a target [rows] or [rows, classes]."""

    ignore_index: int = -100
    reduction: str = "mean"
    label_smoothing: float = 0.0
    widens: bool = False

    replays = True
    input_dtypes = CrossEntropy.input_dtypes
    strided = True
    saves = 1  # as cross-entropy

    @property
    def loss(self) -> CrossEntropy:
        return CrossEntropy(self.ignore_index, self.reduction, self.label_smoothing, self.widens)

    def reference(
        self,
        input: Tensor,
        linear_weight: Tensor,
        target: Tensor,
        linear_bias: Tensor | None = None,
        weight: Tensor | None = None,
    ) -> Tensor:
        return self.loss.reference(torch.nn.functional.linear(input, linear_weight, linear_bias), target, weight)

    def outputs(
        self, input: Tensor, linear_weight: Tensor, target: Tensor, linear_bias: Tensor | None, weight: Tensor | None
    ) -> Specs:
        shape = result_shape(input, linear_weight)
        checks.check_shape(self.name, (shape[0], input.shape[-1]), input=input)
        checks.check_shape(self.name, shape[1:], linear_bias=linear_bias)
        checks.check_dtype(self.name, input.dtype, linear_weight=linear_weight, linear_bias=linear_bias)
        return self.loss.outputs(torch.empty(shape, dtype=input.dtype, device="meta"), target, weight)

    def forward(self, *tensors: Any, workspace: Workspace) -> None:
        x, linear_weight, target, bias, weight, out, saved = tensors
        M, N = len(x), len(linear_weight)
        if not M * N:
            self.loss.forward(x.new_empty(M, N), target, weight, out, saved, workspace=workspace)
            return
        head = self._head(x, linear_weight, target, workspace)
        sums = workspace.take((2, 4, M), compute_dtype(out.dtype))  # a chunk reads one half, and writes the other
        for i, classes in enumerate(head.chunks):
            earlier = sums[(i - 1) % 2] if classes.start else None
            later = sums[i % 2] if classes.stop < N else None
            operands = Operands(head.logits(classes, bias), _columns(target, classes), weight)
            chunk = Chunk(classes.start, N, head.order, earlier, later)
            self.loss.forward_chunk(chunk, operands, out, saved, workspace)

    def backward(self, dy: Tensor, *tensors: Any, workspace: Workspace) -> None:
        x, linear_weight, target, bias, weight, saved, dx, dw, dtarget, dbias, _dweight = tensors
        M, N = len(x), len(linear_weight)
        if not M * N:
            for grad in (dx, dw, dbias):
                if grad is not None:
                    grad.zero_()
            return
        head = self._head(x, linear_weight, target, workspace)
        dx_sums = None if dx is None else workspace.take(x.shape, compute_dtype(x.dtype))
        for classes in head.chunks:
            logits = dlogits = head.logits(classes, bias)
            chunk = Chunk(classes.start, N, head.order, cleared=classes.start > 0 and not head.writes_ignored_rows)
            grads = dlogits, None if dtarget is None else dtarget[:, classes]
            self.loss.backward_chunk(chunk, Operands(logits, _columns(target, classes), weight), dy, saved, grads)
            if dx_sums is not None:
                head.add_input_gradient(classes, dlogits, dx_sums)
            if dw is not None:
                head.weight_gradient(dlogits, dw[classes])
            if dbias is not None:
                EpilogueBackward(dlogits, dbias=dbias[classes]).run(workspace)
        if dx_sums is not None:
            head.finish_input_gradient(dx_sums, dx)

    def _head(self, x: Tensor, linear_weight: Tensor, target: Tensor, workspace: Workspace) -> Head:
        return Head(x, linear_weight, None if target.is_floating_point() else target, self.ignore_index, workspace)


def _columns(target: Tensor, classes: slice) -> Tensor:
    return target[:, classes] if target.is_floating_point() else target
