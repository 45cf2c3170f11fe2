"""The logits of a linear layer, a chunk of classes or of rows at a time, for the rows that count.

A row counts unless its label is `ignore_index`. Those rows are first copied to the front. Only the device knows how
many they are, so the host never waits for it.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewise.kernels.blocks.addressing import cdiv, hinted, power_of_two, round_up, strided
from tilewise.kernels.blocks.copy import EpilogueBackward, padded_like
from tilewise.kernels.blocks.epilogue import Epilogue
from tilewise.kernels.linear.launcher import multiply_all
from tilewise.kernels.linear.product import Product
from tilewise.kernels.linear.schedule import KeptRows
from tilewise.kernels.linear_cross_entropy.kernels import move_rows_kernel, order_rows_kernel
from tilewise.kernels.protocol.op import Tensors
from tilewise.kernels.runtime import Workspace, launch, pinnable, pins, tf32_allowed

pinnable("linear_cross_entropy", classes=int)

# Unmeasured.
_CHUNK_BYTES = 2**27  # of logits in a chunk of classes
_LEAST_CLASSES = 1024  # in a chunk. With fewer, adding to the input's gradient would take longer than its product
ROW_CHUNK_BYTES = 2**28  # of logits in a chunk of rows: more, since each such chunk reads all the weight


def choose_chunks(rows: int, classes: int, itemsize: int) -> list[slice]:
    """Runs of classes, the longest first."""
    most = max(_CHUNK_BYTES // itemsize // rows // 256 * 256, _LEAST_CLASSES)
    width = round_up(cdiv(classes, cdiv(classes, most)), 256)
    return runs_of(pins("linear_cross_entropy").get("classes", width), classes)


def runs_of(width: int, classes: int) -> list[slice]:
    """A width such as 50257 would make its chunk move an element at a time, so the last few classes go alone."""
    aligned = classes // 16 * 16 if classes > _LEAST_CLASSES else classes
    edges = sorted({*range(0, aligned, width), aligned, classes})
    return [slice(first, end) for first, end in pairwise(edges)]


def choose_height(rows: int, classes: int, itemsize: int) -> int:
    """The rows of a chunk that has all the classes. A pin gives it as many logits as a chunk of classes would have."""
    if width := pins("linear_cross_entropy").get("classes"):
        return cdiv(rows * min(width, classes), classes)
    most = max(ROW_CHUNK_BYTES // itemsize // classes // 128 * 128, 128)
    return min(round_up(cdiv(rows, cdiv(rows, most)), 128), rows)


class Order(NamedTuple):
    """On the device: the rows, with those that count in front."""

    rows: Any  # None for a tensor whose rows are classes, which `move_rows` leaves in place
    totals: Tensor  # how many count: of all rows, and then in each chunk
    indices: Tensor

    @staticmethod
    def of(labels: Tensor, ignore_index: int, height: int, workspace: Workspace) -> "Order | None":
        if labels.is_floating_point():  # probabilities, with which all rows count
            return None
        M = labels.shape[0]
        shapes = (M,), (1 + cdiv(M, height), 4), (M,)
        order = Order(*(workspace.take(shape, torch.int32) for shape in shapes))
        launch(order_rows_kernel, (1,), strided(labels), ignore_index, *order, M, height, BLOCK=4096, num_warps=8)
        return order


def move_rows(source: Tensor, out: Tensor, order: Order | None, back: bool, factor: Tensors = (None, None)) -> None:
    """Into the order, or `back` out of it. `factor` is a number and its divisor."""
    M, N = source.shape
    block_n = power_of_two(N, 16, 256)
    tile = {"BLOCK_M": 2048 // block_n, "BLOCK_N": block_n}
    arguments = (strided(source), strided(out), *(order or (None, None))[:2], *factor, M, hinted(N), back)
    launch(move_rows_kernel, (cdiv(M, tile["BLOCK_M"]), min(cdiv(N, block_n), 64)), *arguments, **tile)


class Head(NamedTuple):
    """The products of x [rows, in] and weight [classes, in]. With `kept`, they skip the rows that are ignored."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    kept: KeptRows | None
    workspace: Workspace

    @staticmethod
    def of(x: Tensor, weight: Tensor, bias: Tensor | None, order: Order | None, workspace: Workspace) -> "Head":
        if order is None:
            return Head(x, weight, bias, None, workspace)
        ordered = padded_like(x, x.dtype, workspace)[:, : x.shape[1]]
        move_rows(x, ordered, order, back=False)
        return Head(ordered, weight, bias, KeptRows(order.totals[0], order.indices, are_first=True), workspace)

    def part(self, rows: slice, total: Any) -> "Head":
        """For a chunk of the rows, of which `total` count."""
        kept = self.kept and KeptRows(total, self.kept.indices[: rows.stop - rows.start], are_first=True)
        return self._replace(x=self.x[rows], kept=kept)

    def logits(self, classes: slice, out: Tensor) -> None:
        """Ignored rows keep what they held, unless `writes_ignored_rows`."""
        bias = None if self.bias is None else self.bias[classes]
        self._multiply("forward", self.x, self.weight[classes].T, Epilogue(out, bias))

    def writes_ignored_rows(self, out: Tensor) -> bool:
        return Product(self.x, self.weight.T, Epilogue(out), kept=self.kept).outside_algorithm is not None

    def gradients(self, classes: slice, dlogits: Tensor, grads: Tensors, accumulate: bool = False) -> None:
        """dx has the rows in their new order, and sums over the classes. `accumulate` is for the weight and the bias.

        `dlogits` may end in columns of zeros.
        """
        (dx, dw, dbias), weight = grads, self.weight[classes]
        if dx is not None:
            self._multiply("input gradient", dlogits, weight, Epilogue.into(dx, classes.start > 0))
        if dw is not None:
            self._multiply("weight gradient", dlogits.T, self.x, Epilogue.into(dw[classes], accumulate))
        if dbias is not None:
            EpilogueBackward(dlogits[:, : len(weight)], dbias=dbias[classes], accumulate=accumulate).run(self.workspace)

    def _multiply(self, role: str, a: Tensor, b: Tensor, epilogue: Epilogue) -> None:
        multiply_all([Product(a, b, epilogue, role, self.kept)], tf32_allowed("matmul"), self.workspace)
