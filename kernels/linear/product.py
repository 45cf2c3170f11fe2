"""A matrix product with its epilogue, and the tile that it gets."""

import math
from typing import NamedTuple

from torch import Tensor

from tilewise.kernels.blocks.epilogue import Epilogue
from tilewise.kernels.linear.operands import is_aligned, is_transposed
from tilewise.kernels.linear.schedule import Kept, KeptRows
from tilewise.kernels.linear.tiles import FAMILY, Problem, Tile, choose, sums_rows, worth_parts
from tilewise.kernels.runtime import algorithms, pins, target_of, tf32_allowed
from tilewise.kernels.runtime.tuning import PYTORCH, lookup, may_answer


class Product(NamedTuple):
    """epilogue(a @ b), for matrices of one dtype and any strides.

    The epilogue's `out` gives M and N. An operand may be larger than they and K call for, if the rest is zeros.
    """

    a: Tensor
    b: Tensor
    epilogue: Epilogue
    role: str = "forward"  # one of `algorithms.ROLES`
    kept: KeptRows | None = None  # use only these rows of `a`; or if `along_k`, these terms of the reduction
    row_sums: Epilogue | None = None  # finishes the sums of a's rows, as [1, M], if `can_sum_rows`

    @property
    def sizes(self) -> tuple[int, int, int]:
        *rows, N = self.epilogue.out.shape
        return math.prod(rows), N, min(self.a.shape[1], self.b.shape[0])

    @property
    def along_k(self) -> bool:
        """Whether the batch's rows are the terms of the reduction."""
        return self.role == "weight gradient"

    @property
    def kept_argument(self) -> Kept | None:
        return self.kept and self.kept.argument(self.along_k)

    @property
    def gathers(self) -> bool:
        return self.kept is not None and not self.kept.are_first

    @property
    def stores_plainly(self) -> bool:
        """Whether the epilogue at most adds a bias, and stores a contiguous result of the operands' dtype."""
        epilogue, out = self.epilogue, self.epilogue.out
        is_bare = epilogue.residual is epilogue.activation is epilogue.dropping is None
        return is_bare and out.is_contiguous() and out.dtype == self.a.dtype

    @property
    def outside_algorithm(self) -> str | None:
        """The name of the user's or PyTorch's algorithm, if that is to run in the place of our kernels."""
        if (name := pins("matmul").get("algorithm")) is not None:
            function = algorithms.ALGORITHMS["matmul"][name]
            if function is None:
                return None
            if self.role in algorithms.terms_of(name, function).roles:
                return name
        # Where Triton uses no tensor cores, it spills a 16-bit tile.
        is_slow = self.a.element_size() == 2 and not target_of(self.a).has_tensor_cores
        if not is_slow and self.kept is None and may_answer(self.a):  # PyTorch would read the rows that are skipped
            is_slow = lookup(FAMILY, self.problem(tf32_allowed("matmul")), self.a) == PYTORCH
        return "pytorch" if is_slow else None

    @property
    def has_long_epilogue(self) -> bool:
        """Whether it is worth overlapping with the next tile, and can be.

        Beside two tiles, the registers have no room for a mask, a gate's gradient, dropout or a ragged row's addresses.
        """
        epilogue, out = self.epilogue, self.epilogue.out
        if epilogue.activation is None or epilogue.activation.saves == "mask" or out.dtype != self.a.dtype:
            return False
        is_small = epilogue.dfactor is epilogue.dropping is epilogue.moments is None and not epilogue.parameters
        return is_small and out.shape[-1] % 8 == 0 and out.stride(-1) == 1

    @property
    def has_wide_epilogue(self) -> bool:
        """Whether it would spill beside the largest tiles, even without an activation or dropout."""
        out, residual = self.epilogue.out, self.epilogue.residual
        if residual is not None and (residual.element_size() > 2 or self.row_sums is not None):
            return True
        return self.epilogue.moments is not None or out.stride(-1) != 1

    def problem(self, tf32: bool) -> Problem:
        out, residual, saved = self.epilogue.out, self.epilogue.residual, self.epilogue.saved
        return Problem(
            *self.sizes,
            self.a.dtype,
            tf32,
            aligned=is_aligned(self.a) and is_aligned(self.b),
            ragged=(residual is not None or saved is not None) and (out.shape[-1] % 4 != 0 or out.stride(-1) != 1),
            form=form_of(self.epilogue, "".join("t" if is_transposed(x) else "n" for x in (self.a, self.b))),
        )

    def choose_tile(self, tf32: bool) -> Tile:
        """The winner that `tilewise tune` has measured, or else the choice of tiles.py."""
        problem = self.problem(tf32)
        winner = lookup(FAMILY, problem, self.a)
        if isinstance(winner, Tile):
            return winner
        problem = problem._replace(  # these are no part of a table's key
            sparse=self.kept is not None and not self.along_k,
            long_epilogue=self.has_long_epilogue,
            wide_epilogue=self.has_wide_epilogue,
            row_sums=self.row_sums is not None,
        )
        fields = pins("matmul")
        if algorithms.ALGORITHMS["matmul"].get(fields.get("algorithm", "")):  # an outside one, which has declined
            fields = {name: value for name, value in fields.items() if name != "algorithm"}
        return choose(problem, target_of(self.a), fields)

    def can_sum_rows(self, tf32: bool) -> bool:
        """Whether the kernel can give the sums of a's rows for less than a pass over `a` costs."""
        if 0 in self.sizes or self.outside_algorithm:
            return False
        summing = self._replace(row_sums=self.epilogue)  # any epilogue gives the same tile
        return sums_rows(summing.choose_tile(tf32), self.choose_tile(tf32), self.problem(tf32), target_of(self.a))


def form_of(epilogue: Epilogue | None, *words: str) -> str:
    """For a table of winners: `words`, and the parts of the epilogue that cost registers or traffic."""
    if epilogue is not None:
        parts = {"residual": epilogue.residual is not None, "saved": epilogue.saved is not None}
        parts |= {"dropout": epilogue.dropping is not None, "gate": epilogue.factor is not None}
        words += (epilogue.activation.name,) if epilogue.activation else ()
        words += tuple(name for name, present in (parts | {"backward": epilogue.backward}).items() if present)
    return "+".join(words)


def aligned_parts(product: Product) -> list[Product]:
    """A long product of a width such as 50257, as products that store 16 bytes at a time. Otherwise nothing.

    Every eighth row starts equally far from a boundary, so without its first few columns it is aligned.
    Two thin products then write the first and last columns of all rows.
    """
    a, b, epilogue, (M, N, K) = product.a, product.b, product.epilogue, product.sizes
    if N % 8 == 0 or a.element_size() != 2 or product.row_sums is not None or not worth_parts(M, N, K):
        return []
    is_plain = product.stores_plainly and epilogue.moments is product.kept is None and epilogue.out.data_ptr() % 16 == 0
    if not (is_plain and is_aligned(a) and is_aligned(b) and is_transposed(b) and not is_transposed(a)):
        return []
    out, bias = epilogue.out.view(M, N), None if epilogue.bias is None else epilogue.bias.expand(N)

    def part(rows: slice, cols: slice) -> Product:
        to_part = Epilogue(out[rows, cols], None if bias is None else bias[cols])
        return Product(a[rows], b[:, cols], to_part, product.role)

    period, width = 8 // math.gcd(N, 8), N // 8 * 8 - 8
    skews = [-row * N % 8 for row in range(period)]
    aligned = [part(slice(row, M, period), slice(skew, skew + width)) for row, skew in enumerate(skews)]
    return [*aligned, part(slice(M), slice(8)), part(slice(M), slice(width, N))]
