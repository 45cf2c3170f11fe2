"""Skipping the zero rows of a gradient, which padded and masked batches are full of.

    scan      flags the rows to keep. If the epilogue's backward has to write the gradient first, it does both
    compact   lists those rows, and gives the others their part of dx
    products  dx and dw, over the listed rows alone

The host never learns how many rows are left, so nothing waits for the device and a CUDA graph stays valid.
The result is the dense one up to the order of summation, with inf and NaN in the same places.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from tilewise.kernels.blocks.addressing import cdiv, hinted, opaque, power_of_two
from tilewise.kernels.blocks.copy import EpilogueBackward
from tilewise.kernels.blocks.epilogue import Epilogue, as_rows
from tilewise.kernels.linear.operands import bounded, is_aligned
from tilewise.kernels.linear.schedule import Kept
from tilewise.kernels.linear.zero_rows.kernels import compact_kernel, copy_and_scan_kernel, scan_kernel
from tilewise.kernels.runtime import Workspace, launch, pinnable, pins, target_of

pinnable("zero_rows", scan=bool, most=int)


class Flags(NamedTuple):
    """On the device: what a scan has found."""

    live: Tensor  # [rows]
    counts: Tensor  # of the live rows in each block
    total: Tensor  # see `Kept.count_ptr`

    @staticmethod
    def empty(dz: Tensor, allocate: Callable[..., Tensor]) -> "Flags":
        live = allocate((dz.shape[0],), dtype=torch.int8)
        counts = allocate((cdiv(dz.shape[0], _block_m(dz)),), dtype=torch.int32)
        return Flags(live, counts, allocate((2,), dtype=torch.int32))


class KeptRows(NamedTuple):
    """On the device: which rows of a gradient its products must use."""

    total: Tensor
    indices: Tensor
    are_first: bool = False  # they lie at the front of the operands, which are zero from there on

    def argument(self, along_k: bool = False) -> Kept:
        return Kept(self.total, self.indices, opaque(self.indices.shape[0]), tl.constexpr(along_k))


def worth_scanning(dz: Tensor, x: Tensor | None, features: int) -> bool:
    """Whether the products are long enough to repay the scan."""
    M, N = dz.shape
    matrices = [dz] if x is None else [dz, x]
    if not all(rows.stride(1) == 1 and rows.stride(0) >= rows.shape[1] > 1 for rows in matrices):
        return False
    if dz.element_size() == 2 and target_of(dz).has_tma:
        # With half its rows zero, a layer must save the time of three launches, and of a pass over those rows.
        large = M * N * features >= 2_400_000_000 + 133 * M * (N + 2 * features)
    else:
        multiplies = M * N * features * (1 if dz.element_size() == 2 else 4)
        wide = N * features >= (128 if dz.element_size() == 2 else 32) * (N + features)  # or memory is the limit
        large = wide and multiplies >= 2**31
    # Aligned rows are not repacked, and would be gathered an element at a time if they end within 16 bytes.
    is_ragged = any(is_aligned(rows) and rows.shape[1] * rows.element_size() % 16 for rows in matrices)
    return 0 < M < 2**30 and features > 0 and pins("zero_rows").get("scan", M >= 512 and large and not is_ragged)


def most_rows(M: int, leaves_tma: bool) -> int:
    """The most live rows for which dropping the others pays. Gathering is taken to be a fifth slower than TMA."""
    return pins("zero_rows").get("most", M - cdiv(M, 5 if leaves_tma else 32))


def scan(job: EpilogueBackward, dz: Tensor, flags: Flags, workspace: Workspace) -> None:
    """Run `job`, which leaves the gradient in the matrix `dz`, and fill `flags`."""
    M, N, grid = dz.shape[0], job.dy.shape[-1], (flags.counts.shape[0],)
    if job.dbias is not None or not job.writes:
        job.run(workspace)
        launch(scan_kernel, grid, bounded(dz), *flags, **_tile(dz, is_ragged=False))
        return
    row_sizes, operands = as_rows([job.dy, job.saved, job.dz, job.dresidual])
    sizes = (row_sizes, opaque(M), hinted(N), hinted(N if job.dz is None else job.dz.shape[-1]))
    tile = _tile(dz, is_ragged=N % 4 != 0, itemsize=job.dy.element_size())
    launch(copy_and_scan_kernel, grid, *operands, *flags, *sizes, **job.functions(), **tile)


def compact(
    flags: Flags,
    most: int,
    x: Tensor | None,
    weight: Tensor | None,
    to_dx: Epilogue | None,
    workspace: Workspace,
    unscanned: Tensor | None = None,
) -> KeptRows:
    """`x` is given if dw is wanted, and `weight` with `to_dx`. `unscanned` is the gradient, if `flags` are a guess."""
    like = weight if x is None else x
    assert like is not None
    M, features = flags.live.shape[0], like.shape[1] if to_dx is None else to_dx.out.shape[-1]
    kept = KeptRows(flags.total, workspace.take((M,), torch.int32))
    matrices = [None if matrix is None else bounded(matrix) for matrix in (unscanned, x, weight)]
    epilogue = dict.fromkeys(("epilogue", "FORWARD", "DERIVATIVE")) if to_dx is None else to_dx.arguments()
    block_m, sm_count = _block_m(flags.live), target_of(like).sm_count
    block_n, runs = 4096 // block_m, min(flags.counts.shape[0], 2 * sm_count)
    grid = (runs, min(cdiv(4 * sm_count, runs), cdiv(features, block_n)))
    tile = {"BLOCK_M": block_m, "BLOCK_N": block_n, "num_warps": 8, "registers": 128}
    launch(compact_kernel, grid, *flags, kept.indices, *matrices, M, most, hinted(features), **epilogue, **tile)
    return kept


def _block_m(rows: Tensor) -> int:
    """About two programs an SM."""
    return power_of_two(rows.shape[0] // (2 * target_of(rows).sm_count), 16, 64)


def _tile(dz: Tensor, is_ragged: bool, itemsize: int = 0) -> dict[str, int]:
    """64 bytes a thread; or 8 elements, where ragged rows make each take an address of its own."""
    elements = 2048 if is_ragged else 16384 // max(itemsize, dz.element_size())
    return {"BLOCK_M": _block_m(dz), "BLOCK_N": elements // _block_m(dz), "num_warps": 8, "registers": 128}
