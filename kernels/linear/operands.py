"""Bringing operands into the form that a kernel reads fastest."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewise.kernels.blocks.addressing import cdiv, hinted, power_of_two, round_up, strided, unhinted
from tilewise.kernels.linear.halves.split_kernels import Halves, measure_kernel, split_kernel
from tilewise.kernels.linear.pointer.kernels import Matrix
from tilewise.kernels.linear.schedule import Kept
from tilewise.kernels.runtime import Workspace, launch, target_of


def is_transposed(x: Tensor) -> bool:
    """Whether the columns, and not the rows, are contiguous."""
    return x.stride(0) == 1 and x.stride(1) != 1


def as_stored(x: Tensor) -> Tensor:
    return x.T if is_transposed(x) else x


def is_aligned(x: Tensor) -> bool:
    """Whether every stored row starts on a 16-byte boundary, as TMA and 16-byte loads need."""
    x = as_stored(x)
    pitch = x.stride(0) * x.element_size()
    return x.stride(1) == 1 and x.stride(0) >= x.shape[1] and pitch % 16 == 0 and x.data_ptr() % 16 == 0


def identity(x: Tensor) -> tuple[Any, ...]:
    """Equal for a matrix and its transpose, which share a repacking or a split."""
    x = as_stored(x)
    return x.untyped_storage()._cdata, x.storage_offset(), x.shape, x.stride()


def matrix(x: Tensor) -> Matrix:
    """`x` for the pointer kernels. Only a contiguous dimension's size is worth a kernel variant."""
    operand = strided(x, x.stride())
    assert operand is not None
    pairs = zip(x.shape, x.stride(), strict=True)
    sizes = tuple(hinted(size) if stride == 1 and size else unhinted(size) for size, stride in pairs)
    return Matrix(*operand, sizes)


def split_all(matrices: Sequence[tuple[Tensor, Kept | None]], with_low: bool, workspace: Workspace) -> list[Halves]:
    """Split float32 matrices, or their kept rows, into float16 planes. Two launches serve them all."""
    rows, cols = 16, 128
    most = max(cdiv(x.shape[0], rows) * cdiv(x.shape[1], cols) for x, _ in matrices)
    slots = 8 * target_of(matrices[0][0]).processors
    programs = min(most, slots)

    def prepare(x: Tensor, kept: Kept | None) -> Halves:
        height, width = x.shape

        def plane() -> Any:
            padded = workspace.take((height, round_up(width, 16)), torch.float16)
            return strided(padded, padded.stride())

        return Halves(
            matrix(x),
            kept,
            plane(),
            plane() if with_low else None,
            workspace.take((programs,), torch.int32),
            workspace.take((1,), torch.int32),
            workspace.take((height,), torch.int8),
            workspace.take((width,), torch.int8),
        )

    operands = tuple(prepare(x, kept) for x, kept in matrices)
    launch(measure_kernel, (programs,), operands, len(operands), ROWS=rows, COLS=cols)
    launch(split_kernel, (programs,), operands, len(operands), ROWS=rows, COLS=cols, PROGRAMS=power_of_two(slots))
    return list(operands)
