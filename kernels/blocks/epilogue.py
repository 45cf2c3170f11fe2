"""What happens to a tile of sums before it is stored. One epilogue serves linear and every convolution.

forward:   out = activation(dropout(sums + bias) + residual) * factor, saving what the activation's backward needs
backward:  out = (sums + residual) * factor * activation'(saved), which spares the layer below a pass
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewise.kernels.activation import Activation
from tilewise.kernels.activation.device import Act, apply, backpropagate, bind, mask_of
from tilewise.kernels.blocks.addressing import Hinted, Place, Strided, cdiv, collapse, pointers, strided, unravel, widen
from tilewise.kernels.blocks.bits import MASK_BITS, bit_of, pack
from tilewise.kernels.blocks.dropping import Dropping, DroppingArgument, drop_tile
from tilewise.kernels.blocks.moments import Moments, Parts, store_moments
from tilewise.kernels.protocol.spec import Spec


class Epilogue(NamedTuple):
    """The host's description. Tensors are [*rows, columns] with any strides; the row dimensions count as one."""

    out: Tensor
    bias: Tensor | None = None  # [columns]
    residual: Tensor | None = None  # broadcasts to `out`, and may be `out` itself, which accumulates
    activation: Activation | None = None
    # As `saved_for` describes it. The forward direction writes it, and the backward direction reads it.
    saved: Tensor | None = None
    backward: bool = False
    recomputed: Tensor | None = None  # backward only: receives activation(saved)
    parameters: Sequence[Tensor] = ()  # forward only: the activation's tensors, which broadcast to `out`
    moments: Moments | None = None  # forward only: asks for the mean and variance of `out`'s columns
    dropping: Dropping | None = None  # forward only
    factor: Tensor | None = None  # what a gate's activation multiplies. `recomputed` includes it
    dfactor: Tensor | None = None  # backward only: receives its gradient

    @staticmethod
    def into(out: Tensor, accumulate: bool, skip: Tensor | None = None) -> "Epilogue":
        """Only store the sums, or add them to `out`, or else to `skip`."""
        return Epilogue(out, residual=out if accumulate else skip)

    def seen_as(self, view: Callable[[Tensor], Tensor]) -> "Epilogue":
        """With `view` of each tensor that has `out`'s rows."""
        return self._replace(
            out=view(self.out),
            residual=None if self.residual is None else view(self.residual.expand(self.out.shape)),
            saved=None if self.saved is None else view(self.saved),
            parameters=[view(x.expand(self.out.shape)) for x in self.parameters],
        )

    def arguments(self, row_tiles: int = 0) -> dict[str, Any]:
        """The kernel arguments `epilogue`, `FORWARD` and `DERIVATIVE`.

        A kernel that tells `finish` which of its `row_tiles` it has, and finishes each once, gives the moments.
        """
        out = self.out
        residual = None if self.residual is None else self.residual.expand(out.shape)
        tensors = [out, residual, self.saved, self.recomputed, self.factor, self.dfactor]
        tensors += [x.expand(out.shape) for x in self.parameters]
        row_sizes, (to, added, saved, recomputed, factor, dfactor, *parameters) = as_rows(tensors)
        bound = bind(self.activation, out.dtype, parameters)
        bias = None if self.bias is None else strided(self.bias.expand(out.shape[-1]))
        assert to is not None
        act, backward = bound.pop("act"), tl.constexpr(self.backward)
        parts = None if self.moments is None else self.moments.offer(out, row_tiles)
        dropping = None if self.dropping is None else self.dropping.argument(out)
        operands = to, added, saved, recomputed, factor, dfactor, bias, parts, dropping
        return {"epilogue": EpilogueArguments(*operands, row_sizes, act, backward), **bound}


class EpilogueArguments(NamedTuple):
    out: Strided
    residual: Strided | None
    saved: Strided | None
    recomputed: Strided | None
    factor: Strided | None
    dfactor: Strided | None
    bias: Strided | None
    parts: Parts | None
    dropping: DroppingArgument | None
    row_sizes: tuple[Hinted, ...]
    act: Act
    BACKWARD: tl.constexpr


def as_rows(tensors: list[Tensor | None]) -> tuple[tuple[Hinted, ...], list[Strided | None]]:
    """Tensors [*rows, columns] as kernel arguments, with the sizes that `unravel` needs for a row's index."""
    rank = next(tensor for tensor in tensors if tensor is not None).dim()
    layout = collapse(tensors, range(rank - 1))
    return layout.inner_sizes, [
        None if tensor is None or strides is None else strided(tensor, (*strides, tensor.stride(-1)))
        for tensor, strides in zip(tensors, layout.strides, strict=True)
    ]


def saved_for(out: Spec, activation: Activation | None, column_dim: int = -1, packed: bool = True) -> Spec | None:
    """What the epilogue must write for the backward pass of `activation`; None if `out` itself is enough.

    A mask has its columns last. It is int32 words, which needs tiles that start at multiples of 32 columns. For
    other kernels, `packed=False` gives one byte an element, in the order of `out`'s memory.
    """
    if activation is None or activation.saves == "output":
        return None
    if activation.saves == "input":
        return out
    dims = list(range(len(out.shape)))
    moved = [*(dim for dim in dims if dim != dims[column_dim]), dims[column_dim]]
    *rows, columns = (out.shape[dim] for dim in moved)
    if packed:
        return Spec((*rows, cdiv(columns, MASK_BITS)), torch.int32)
    return Spec((*rows, columns), torch.int8, tuple(moved.index(dim) for dim in out.order or dims))


@triton.jit
def finish(
    acc: tl.tensor,
    rows: tl.tensor,
    row_mask: tl.tensor,
    first_col: tl.tensor,
    end_col: tl.tensor,
    epilogue: EpilogueArguments,
    FORWARD: tl.constexpr,
    DERIVATIVE: tl.constexpr,
    PIECES: tl.constexpr = 1,
    row_tile: tl.tensor = None,
    saved: tl.tensor = None,
) -> None:
    """Finish and store `acc`, whose rows are the flat indices `rows` and whose columns start at `first_col`.

    Columns from `end_col` on are dropped. Working in several PIECES needs fewer registers, and less shared
    memory for the change of layout before the store. A kernel that works in one piece may load `saved` earlier.
    `row_tile` is the tile's number along the rows, under which its moments are stored.
    """
    if PIECES > 1 or (epilogue.dfactor is not None and acc.shape[1] > 32):  # a gate's five tensors would spill
        half: tl.constexpr = acc.shape[1] // 2
        left, right = left_and_right(acc)
        finish(left, rows, row_mask, first_col, end_col, epilogue, FORWARD, DERIVATIVE, PIECES // 2, row_tile)
        finish(right, rows, row_mask, first_col + half, end_col, epilogue, FORWARD, DERIVATIVE, PIECES // 2, row_tile)
    else:
        if epilogue.out.ptr.dtype.element_ty == tl.float64:  # also where only the residual is float64
            acc = acc.to(tl.float64)
        cols = first_col + tl.arange(0, acc.shape[1])
        row_coords = unravel(rows[:, None], epilogue.row_sizes)
        coords = row_coords + (cols[None, :],)
        mask = row_mask[:, None] & (cols < end_col)[None, :]

        if epilogue.bias is not None:
            acc += tl.load(pointers(epilogue.bias, (cols,)), mask=cols < end_col, other=0.0).to(acc.dtype)[None, :]
        if epilogue.dropping is not None:
            acc = drop_tile(acc, rows, first_col, epilogue.dropping)
        if epilogue.residual is not None:
            acc += tl.load(pointers(epilogue.residual, coords), mask=mask, other=0.0).to(acc.dtype)

        if epilogue.BACKWARD:
            if saved is None:
                saved = load_saved(epilogue.saved, row_coords, cols, mask)
            if epilogue.recomputed is not None:
                activated = apply(FORWARD, widen(saved), epilogue.act)
                if epilogue.factor is not None:
                    factor = tl.load(pointers(epilogue.factor, coords), mask=mask, other=0.0).to(acc.dtype)
                    tl.store(pointers(epilogue.dfactor, coords), acc * activated, mask=mask)
                    acc, activated = acc * factor, activated * factor
                tl.store(pointers(epilogue.recomputed, coords), activated, mask=mask)
            acc = backpropagate(acc, saved, epilogue.act, DERIVATIVE)
        elif FORWARD is not None:
            if epilogue.saved is not None:
                kind: tl.constexpr = epilogue.saved.ptr.dtype.element_ty
                if kind == tl.int32:  # a mask, at one bit an element
                    words = first_col // 32 + tl.arange(0, acc.shape[1] // 32)
                    ptrs = pointers(epilogue.saved, row_coords + (words[None, :],))
                    in_row = row_mask[:, None] & (words * 32 < end_col)[None, :]
                    tl.store(ptrs, pack(mask_of(acc, epilogue.act, DERIVATIVE)), mask=in_row)
                elif kind == tl.int8:  # a mask, at one byte
                    flags = mask_of(acc, epilogue.act, DERIVATIVE)
                    tl.store(pointers(epilogue.saved, coords), flags.to(tl.int8), mask=mask)
                else:
                    values = apply(FORWARD, acc, epilogue.act) if epilogue.act.FROM_OUTPUT else acc
                    tl.store(pointers(epilogue.saved, coords), values, mask=mask)
            acc = apply(FORWARD, acc, epilogue.act, Place(coords, mask))
            if epilogue.factor is not None:
                acc *= tl.load(pointers(epilogue.factor, coords), mask=mask, other=0.0).to(acc.dtype)
        tl.store(pointers(epilogue.out, coords), acc, mask=mask)
        if row_tile is not None and epilogue.parts is not None:
            stored = widen(acc.to(epilogue.out.ptr.dtype.element_ty))
            store_moments(stored, row_mask, cols, cols < end_col, epilogue.parts, row_tile)


@triton.jit
def left_and_right(tile: tl.tensor) -> tl.tuple:
    """The two halves of its columns."""
    return tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def load_saved(saved: Strided, row_coords: tl.tuple, cols: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """A tile of what the forward epilogue saved, as `backpropagate` takes it."""
    kind: tl.constexpr = saved.ptr.dtype.element_ty
    if kind == tl.int32:
        words = tl.load(pointers(saved, row_coords + (cols[None, :] // 32,)), mask=mask, other=0)
        return bit_of(words, cols[None, :])
    elif kind == tl.int8:
        return tl.load(pointers(saved, row_coords + (cols[None, :],)), mask=mask, other=0) != 0
    else:
        return tl.load(pointers(saved, row_coords + (cols[None, :],)), mask=mask, other=0.0)
