"""The logits of a linear layer, a chunk of classes at a time, for the rows that count.

Those rows are first copied to the front. Only the device knows how many they are, so the host never waits for it.
"""

from itertools import pairwise

import torch
from torch import Tensor

from tilewise.kernels.blocks.addressing import cdiv, hinted, power_of_two, round_up, strided
from tilewise.kernels.blocks.copy import padded_like
from tilewise.kernels.blocks.epilogue import Epilogue
from tilewise.kernels.linear.launcher import multiply_all
from tilewise.kernels.linear.product import Product
from tilewise.kernels.linear.zero_rows.launcher import KeptRows
from tilewise.kernels.linear_cross_entropy.kernels import move_rows_kernel, order_rows_kernel
from tilewise.kernels.runtime import Workspace, launch, pinnable, pins, tf32_allowed

pinnable("linear_cross_entropy", classes=int)

_CHUNK_BYTES = 2**27
_LEAST_CLASSES = 1024  # with fewer, adding to the input's gradient would take longer than its product


def choose_chunks(rows: int, classes: int, itemsize: int) -> list[slice]:
    """Runs of classes, the longest first."""
    most = max(_CHUNK_BYTES // itemsize // rows // 256 * 256, _LEAST_CLASSES)
    # A width such as 50257 would make its chunk move an element at a time, so the last few classes go alone.
    aligned = classes // 16 * 16 if classes > _LEAST_CLASSES else classes
    width = pins("linear_cross_entropy").get("classes", round_up(cdiv(aligned, cdiv(aligned, most)), 256))
    edges = sorted({*range(0, aligned, width), aligned, classes})
    return [slice(first, end) for first, end in pairwise(edges)]


class Head:
    """The products of x [rows, in] and weight [classes, in]. With `labels`, they skip the rows that are ignored."""

    def __init__(
        self, x: Tensor, weight: Tensor, labels: Tensor | None, ignore_index: int, workspace: Workspace
    ) -> None:
        M = len(x)
        self.x, self.weight, self.workspace = x, weight, workspace
        self.chunks = choose_chunks(M, len(weight), x.element_size())
        self.scratch = workspace.take((M, round_up(self.chunks[0].stop, 16)), x.dtype)
        self.order: Tensor | None = None
        self.kept: KeptRows | None = None
        if labels is not None:
            self.order, total, indices = (workspace.take((size,), torch.int32) for size in (M, 2, M))
            arguments = (strided(labels), ignore_index, self.order, total, indices, M)
            launch(order_rows_kernel, (1,), *arguments, BLOCK=4096, num_warps=8)
            self.x = padded_like(x, x.dtype, workspace)[:, : x.shape[1]]
            self.kept = KeptRows(total, indices, are_first=True)
            self._move_rows(x, self.x, back=False)

    def logits(self, classes: slice, bias: Tensor | None) -> Tensor:
        """They last until the next call. Ignored rows keep what they held, unless `writes_ignored_rows`."""
        out = self.scratch[:, : classes.stop - classes.start]
        self._multiply(
            "forward", self.x, self.weight[classes].T, Epilogue(out, None if bias is None else bias[classes])
        )
        return out

    @property
    def writes_ignored_rows(self) -> bool:
        return Product(self.x, self.weight.T, Epilogue(self.scratch), self.kept).outside_algorithm is not None

    def add_input_gradient(self, classes: slice, dlogits: Tensor, sums: Tensor) -> None:
        """`sums` has the rows in their new order. The first chunk starts it."""
        self._multiply("input gradient", dlogits, self.weight[classes], Epilogue.into(sums, classes.start > 0))

    def finish_input_gradient(self, sums: Tensor, dx: Tensor) -> None:
        if self.order is None:
            dx.copy_(sums)
        else:
            self._move_rows(sums, dx, back=True)

    def weight_gradient(self, dlogits: Tensor, dw: Tensor) -> None:
        self._multiply("weight gradient", dlogits.T, self.x, Epilogue(dw))

    def _multiply(self, role: str, a: Tensor, b: Tensor, epilogue: Epilogue) -> None:
        product = Product(a, b, epilogue, self.kept, along_k=role == "weight gradient", role=role)
        multiply_all([product], tf32_allowed("matmul"), self.workspace)

    def _move_rows(self, source: Tensor, out: Tensor, back: bool) -> None:
        assert self.kept is not None
        M, N = source.shape
        block_n = power_of_two(N, 16, 256)
        tile = {"BLOCK_M": 2048 // block_n, "BLOCK_N": block_n}
        arguments = (strided(source), strided(out), self.order, self.kept.total, M, hinted(N), back)
        launch(move_rows_kernel, (cdiv(M, tile["BLOCK_M"]), min(cdiv(N, block_n), 64)), *arguments, **tile)
