"""Skipping the zero rows of a gradient, which padded and masked batches are full of.

    scan      the epilogue's backward, which also flags the rows to keep
    compact   lists those rows, and copies them together for the kernels that cannot gather
    products  dx and dw, over the listed rows alone
    fill      the other rows of dx

The host never learns how many rows are left, so nothing waits for the device and a CUDA graph stays valid.
The result is the dense one up to the order of summation, with inf and NaN in the same places.
"""

import math
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from tilewise.kernels.blocks.addressing import cdiv, compute_dtype, hinted, opaque, power_of_two, round_up, strided
from tilewise.kernels.blocks.copy import EpilogueBackward, padded_like
from tilewise.kernels.blocks.epilogue import Epilogue, as_rows
from tilewise.kernels.blocks.reduce import add_up
from tilewise.kernels.linear.operands import bounded
from tilewise.kernels.linear.schedule import Kept
from tilewise.kernels.linear.zero_rows.kernels import compact_kernel, fill_kernel, scan_kernel
from tilewise.kernels.runtime import Workspace, launch, pinnable, pins, target_of

pinnable("zero_rows", scan=bool, most=int)


class KeptRows(NamedTuple):
    """On the device: which rows of a gradient its products must use."""

    total: Tensor  # [1]
    indices: Tensor  # [rows]
    live: Tensor  # [rows], flags
    # [features], flags for the weight's columns that are not finite. Without it, dropped rows are left unwritten.
    poisoned: Tensor | None
    dz: Tensor | None  # copies of the kept rows, filled only if some rows were dropped
    x: Tensor | None

    def argument(self, along_k: bool = False) -> Kept:
        return Kept(self.total, self.indices, tl.constexpr(along_k))


def worth_scanning(dz: Tensor, x: Tensor | None, features: int) -> bool:
    """Whether the products are long enough to repay two more launches. Rows must be contiguous."""
    M, N = dz.shape
    if not all(rows is None or (rows.stride(1) == 1 and rows.stride(0) >= rows.shape[1] > 1) for rows in (dz, x)):
        return False
    multiplies = M * N * features * (1 if dz.element_size() == 2 else 4)
    wide = N * features >= (128 if dz.element_size() == 2 else 32) * (N + features)  # or memory is the limit
    large = M >= 512 and wide and multiplies >= 2**31
    return 0 < M < 2**30 and features > 0 and pins("zero_rows").get("scan", large)


def most_rows(M: int, N: int, K: int, copying: bool) -> int:
    """The most live rows for which dropping the others pays."""
    if not copying:
        return M - cdiv(M, 32)
    # In the time that an H100 copies one 16-bit element, it does about 400 multiplies. The cap bounds the scratch.
    return math.floor(M * min(0.75, N * K / (N * K + 200 * (N + K))))


def find(
    job: EpilogueBackward, dz: Tensor, x: Tensor | None, weight: Tensor | None, copying: bool, workspace: Workspace
) -> KeptRows:
    """Run `job`, which leaves the gradient in the matrix `dz`, and list the rows to keep.

    `x` is given if dw is wanted, and `weight` if dx is. `copying` asks for copies of the kept rows.
    """
    M, N = dz.shape[0], job.dy.shape[-1]
    features = (x if weight is None else weight).shape[1]  # type: ignore[union-attr]
    sm_count = target_of(dz).sm_count
    # A program for each SM, but no thinner: each writes a row of float32 sums for the bias.
    block_m = power_of_two(M // sm_count, 16, 64)
    # 64 bytes a thread; or 8 elements, where ragged rows make each take an address of its own.
    elements = 16384 // max(job.dy.element_size(), 2 if N % 4 == features % 4 == 0 else 8)
    block_n, blocks = elements // block_m, cdiv(M, block_m)
    most = pins("zero_rows").get("most", most_rows(M, N, features, copying))

    def copy_of(source: Tensor | None) -> Tensor | None:
        if source is None or not copying:
            return None
        like = source[:1].expand(round_up(most + 1, 128), -1)
        return padded_like(like, source.dtype, workspace)[:, : source.shape[1]]

    kept = KeptRows(
        workspace.take((1,), torch.int32),
        workspace.take((M,), torch.int32),
        workspace.take((M,), torch.int8),
        None if weight is None else workspace.take((features,), torch.int8),
        copy_of(dz),
        copy_of(x),
    )
    tile = {"BLOCK_M": block_m, "BLOCK_N": block_n, "num_warps": 8, "registers": 128}
    with workspace.frame():
        counts = workspace.take((blocks,), torch.int32)
        sums = None if job.dbias is None else workspace.take((blocks, N), compute_dtype(job.dy.dtype))
        row_sizes, operands = as_rows([job.dy, job.saved, job.dz, job.dresidual])
        flags = (None if x is None else bounded(x), kept.live, counts, kept.poisoned, features)
        sizes = (row_sizes, opaque(M), hinted(N), hinted(N if job.dz is None else job.dz.shape[-1]))
        launch(scan_kernel, (blocks,), *operands, sums, *flags, *sizes, **job.functions(), **tile)
        if sums is not None and job.dbias is not None:
            add_up(sums, job.dbias[None], job.accumulate)

        pairs = ((dz, kept.dz), (x, kept.x))
        copies = tuple((bounded(a), strided(b, b.stride())) for a, b in pairs if a is not None and b is not None)
        runs = min(blocks, 2 * sm_count)
        grid = (runs, min(cdiv(4 * sm_count, runs), cdiv(max(N, features), block_n)))
        checked = (None if weight is None else bounded(weight), kept.poisoned)
        lists = (kept.live, counts, kept.total, kept.indices)
        launch(compact_kernel, grid, *lists, copies, *checked, M, blocks, most, **tile)
    return kept


def fill_dropped(kept: KeptRows, epilogue: Epilogue) -> None:
    M, N = kept.live.shape[0], epilogue.out.shape[-1]
    block_m, block_n = 32, 128
    programs = min(cdiv(M, block_m) * cdiv(N, block_n), 8 * target_of(kept.live).sm_count)
    flags = (kept.total, kept.live, kept.poisoned)
    launch(fill_kernel, (programs,), *flags, M, hinted(N), **epilogue.arguments(), BLOCK_M=block_m, BLOCK_N=block_n)
