"""cross_entropy(linear(x)), without ever holding all the logits.

Forward goes by chunks of rows. The gradients take one of two paths:

**Ahead**, for a sum or a mean. A chunk has all that its gradients need but for one factor, so forward makes them too,
in float32, and backward only scales them. That takes three products, but holds the weight's gradient in float32.

**Recomputed**, otherwise. Backward computes the logits again, which makes four products. It goes by chunks of classes,
which leave only the input's gradient to be summed in float32, and it scales the logits' gradient before that is
rounded, as float16 needs.
"""

from typing import Any

import torch
from torch import Tensor

from tilewise.kernels.blocks.addressing import cdiv, compute_dtype, round_up
from tilewise.kernels.cross_entropy.op import Chunk, CrossEntropy, Loss, Operands
from tilewise.kernels.linear.op import result_shape
from tilewise.kernels.linear_cross_entropy import launcher
from tilewise.kernels.linear_cross_entropy.launcher import Head, Order, move_rows
from tilewise.kernels.protocol import checks
from tilewise.kernels.protocol.op import Specs
from tilewise.kernels.protocol.spec import Spec
from tilewise.kernels.runtime import Workspace, internals


class LinearCrossEntropy(Loss):
    """For input [rows, in], linear_weight [classes, in], and a target [rows] or [rows, classes]."""

    ahead: tuple[int, ...] = ()  # the positions of the inputs whose gradients forward is to make
    whole: bool = False  # forward takes all rows as one chunk, which moves the fewest bytes

    input_dtypes = CrossEntropy.input_dtypes
    saves = 4  # cross-entropy's, and the gradients that are made ahead: of the input, linear_weight and linear_bias

    def reference(
        self,
        input: Tensor,
        linear_weight: Tensor,
        target: Tensor,
        linear_bias: Tensor | None = None,
        weight: Tensor | None = None,
    ) -> Any:
        return self.loss_of(torch.nn.functional.linear(input, linear_weight, linear_bias), target, weight)

    def outputs(
        self, input: Tensor, linear_weight: Tensor, target: Tensor, linear_bias: Tensor | None, weight: Tensor | None
    ) -> Specs:
        shape = result_shape(input, linear_weight)
        checks.check_shape(self.name, (shape[0], input.shape[-1]), input=input)
        checks.check_shape(self.name, shape[1:], linear_bias=linear_bias)
        checks.check_dtype(self.name, input.dtype, linear_weight=linear_weight, linear_bias=linear_bias)
        specs = self.specs_of(Spec(shape, input.dtype), target, weight)
        # Asked in any case, so that a recording for changing sizes serves only those that give the same answer.
        ahead = self.ahead if self.affords_sums(input, linear_weight) or 1 not in self.ahead else ()
        learners = {0: input.shape, 1: linear_weight.shape, 3: shape[1:]}
        return *specs, *(Spec(size, compute_dtype(input.dtype)) if i in ahead else None for i, size in learners.items())

    def affords_sums(self, x: Tensor, linear_weight: Tensor) -> bool:
        """Whether the weight's gradient in float32 is small, and at most a quarter of the 16-bit logits."""
        is_small = 4 * linear_weight.numel() <= launcher.ROW_CHUNK_BYTES
        return self.whole or (is_small and internals.is_known(x.shape[0] >= 8 * x.shape[1]))

    def forward(self, *tensors: Any, workspace: Workspace) -> None:
        x, linear_weight, target, bias, weight, *results, saved, dx, dw, dbias = tensors
        M, N = x.shape[0], linear_weight.shape[0]
        if not M * N:
            self.forward_chunk(Chunk(), Operands(x.new_empty(M, N), target, weight), results, saved, workspace)
            return
        height = M if self.whole else launcher.choose_height(M, N, x.element_size())
        order = Order.of(target, self.ignore_index, height, workspace)
        head = Head.of(x, linear_weight, bias, order, workspace)
        scratch = workspace.take((height, round_up(N, 16)), x.dtype)
        partials, count = workspace.take((M, 2), compute_dtype(results[0].dtype)), 0
        for i in range(cdiv(M, height)):
            rows = slice(i * height, min(i * height + height, M))
            part, logits = head.part(rows, order and order.totals[1 + i]), scratch[: rows.stop - rows.start]
            for classes in launcher.runs_of(N, N):
                part.logits(classes, logits[:, classes])
            dlogits = None if dx is dw is dbias is None else logits
            chunk = Chunk(0, N, order and order.rows[rows], rows=rows, partials=partials[count:], dx=dlogits)
            operands, written = Operands(logits, target, weight), results
            if order is None:  # the kernel finds a row's target and results only through an order
                operands = Operands(logits[:, :N], target[rows], weight)
                written = [y[rows] if y.dim() else y for y in results]
            count += self.forward_chunk(chunk, operands, written, saved, workspace)
            part.gradients(slice(0, N), logits, (None if dx is None else dx[rows], dw, dbias), accumulate=i > 0)
        if self.reduction != "none":
            self.add_up(partials[:count], results[0], saved)

    def backward(self, dy: Tensor, *tensors: Any, workspace: Workspace) -> None:
        x, linear_weight, target, bias, weight, saved, *made, dx, dw, dtarget, dbias, _ = tensors[self.predicts :]
        M, N = x.shape[0], linear_weight.shape[0]
        if not M * N:
            for grad in (dx, dw, dbias):
                if grad is not None:
                    grad.zero_()
            return
        order = Order.of(target, self.ignore_index, M, workspace)
        wanted = [(sums, grad) for sums, grad in zip(made, (dx, dw, dbias), strict=True) if grad is not None]
        if order and wanted and all(sums is not None for sums, _ in wanted):  # they were made ahead
            for sums, grad in wanted:
                source, out = (sums[None], grad[None]) if grad is dbias else (sums, grad)
                its_order = order if grad is dx else order._replace(rows=None)
                move_rows(source, out, its_order, back=True, factor=(dy, self.divisor(saved)))
            return

        head = Head.of(x, linear_weight, bias, order, workspace)
        dx_sums = None if dx is None else workspace.take(x.shape, compute_dtype(x.dtype))
        chunks = launcher.choose_chunks(M, N, x.element_size())
        scratch = workspace.take((M, round_up(chunks[0].stop, 16)), x.dtype)
        for classes in chunks:
            logits = scratch[:, : classes.stop - classes.start]
            head.logits(classes, logits)
            cleared = classes.start > 0 and not head.writes_ignored_rows(logits)
            chunk = Chunk(classes.start, N, order and order.rows, cleared=cleared)
            grads = logits, None if dtarget is None else dtarget[:, classes]
            its_target = target[:, classes] if order is None else target
            self.backward_chunk(chunk, Operands(logits, its_target, weight), dy, saved, grads)
            head.gradients(classes, logits, (dx_sums, dw, dbias))
        if dx_sums is not None:
            move_rows(dx_sums, dx, order, back=True)
