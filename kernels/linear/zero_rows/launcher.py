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
from torch import Tensor

from tilewise.kernels.blocks.addressing import cdiv, hinted, power_of_two
from tilewise.kernels.blocks.copy import EpilogueBackward
from tilewise.kernels.blocks.epilogue import Epilogue
from tilewise.kernels.linear.operands import bounded, is_aligned
from tilewise.kernels.linear.schedule import KeptRows
from tilewise.kernels.linear.zero_rows.kernels import compact_kernel, copy_and_scan_kernel, scan_kernel
from tilewise.kernels.runtime import Workspace, launch, pinnable, pins, target_of

pinnable("zero_rows", scan=bool, most=int)

# What a layer needs to gain if half its rows are zero. Unmeasured.
LEAST_ROWS = 512
LAUNCH_MULTIPLIES = 2_400_000_000  # with TMA: dense multiplies that pay for three more launches,
ELEMENT_MULTIPLIES = 133  # and for each element of the passes over the zero rows
LEAST_MULTIPLIES = {2: 2**31, 4: 2**29, 8: 2**29}  # without TMA, by the element's bytes: multiplies in all,
LEAST_REUSE = {2: 128, 4: 32, 8: 32}  # and for each element of dz and x, or else memory is the limit


class Flags(NamedTuple):
    """On the device: what a scan has found."""

    live: Tensor  # [rows]: whether each holds anything but zeros
    counts: Tensor  # of the live rows in each block
    total: Tensor  # see `Kept.count_ptr`

    @staticmethod
    def empty(dz: Tensor, allocate: Callable[..., Tensor]) -> "Flags":
        live = allocate((dz.shape[0],), dtype=torch.int8)
        counts = allocate((cdiv(dz.shape[0], _block_m(dz)),), dtype=torch.int32)
        return Flags(live, counts, allocate((2,), dtype=torch.int32))


def worth_scanning(dz: Tensor, x: Tensor | None, features: int) -> bool:
    """Whether the products are long enough to repay the scan."""
    M, N = dz.shape
    matrices = [dz] if x is None else [dz, x]
    if not all(rows.stride(1) == 1 and rows.stride(0) >= rows.shape[1] > 1 for rows in matrices):
        return False
    multiplies, size = M * N * features, dz.element_size()
    if size == 2 and target_of(dz).has_tma:
        large = multiplies >= LAUNCH_MULTIPLIES + ELEMENT_MULTIPLIES * M * (N + 2 * features)
    else:
        large = N * features >= LEAST_REUSE[size] * (N + features) and multiplies >= LEAST_MULTIPLIES[size]
    # Aligned rows are not repacked, and would be gathered an element at a time if they end within 16 bytes.
    is_ragged = any(is_aligned(rows) and rows.shape[1] * rows.element_size() % 16 for rows in matrices)
    pays = M >= LEAST_ROWS and large and not is_ragged
    return 0 < M < 2**30 and features > 0 and pins("zero_rows").get("scan", pays)


def scan(job: EpilogueBackward, dz: Tensor, flags: Flags, workspace: Workspace) -> None:
    """Run `job`, which leaves the gradient in the matrix `dz`, and fill `flags`."""
    grid = (flags.counts.shape[0],)
    if job.dbias is not None or not job.writes:
        job.run(workspace)
        launch(scan_kernel, grid, bounded(dz), *flags, **_tile(dz, dz.element_size(), is_ragged=False))
    else:
        tile = _tile(dz, max(dz.element_size(), job.dy.element_size()), is_ragged=job.dy.shape[-1] % 4 != 0)
        arguments = job.arguments()
        launch(copy_and_scan_kernel, grid, arguments.pop("epilogue"), *flags, **arguments, **tile)


def compact(
    flags: Flags,
    unscanned: Tensor | None,
    x: Tensor | None,
    weight: Tensor | None,
    to_dx: Epilogue | None,
    uses_tma: bool,
    workspace: Workspace,
) -> KeptRows:
    """`x` is given if dw is wanted, and `weight` with `to_dx`. `unscanned` is dz, if `flags` are the layer's above."""
    like = weight if x is None else x
    assert like is not None
    M, features = flags.live.shape[0], like.shape[1] if to_dx is None else to_dx.out.shape[-1]
    # The most rows for which dropping the others pays. Gathering is taken to be a fifth slower than TMA.
    most = pins("zero_rows").get("most", M - cdiv(M, 5 if uses_tma else 32))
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


def _tile(dz: Tensor, itemsize: int, is_ragged: bool) -> dict[str, int]:
    """64 bytes a thread; or 8 elements, where ragged rows make each take an address of its own."""
    elements = 2048 if is_ragged else 16384 // itemsize
    return {"BLOCK_M": _block_m(dz), "BLOCK_N": elements // _block_m(dz), "num_warps": 8, "registers": 128}
