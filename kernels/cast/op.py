"""A change of dtype, as an Op, so that a block's replay can hold the casts that autocast makes."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewise.kernels.blocks.addressing import Strided, pointers
from tilewise.kernels.blocks.broadcast import result_order
from tilewise.kernels.blocks.elementwise import block_coords, launch_elementwise
from tilewise.kernels.protocol.op import Op, Tensors
from tilewise.kernels.protocol.spec import Spec


@triton.jit
def cast_kernel(x: Strided, y: Strided, walk: tl.tuple, BLOCK: tl.constexpr) -> None:
    """One of the two dtypes is no wider than float32, through which PyTorch rounds too."""
    coords, mask = block_coords(walk, BLOCK)
    tl.store(pointers(y, coords), tl.load(pointers(x, coords), mask=mask).to(tl.float32), mask=mask)


class Cast(Op):
    dtype: torch.dtype

    replays = True
    strided = True

    @property
    def passes(self) -> tuple[str, ...]:
        return ("input",)

    def reference(self, input: Tensor) -> Tensor:
        return input.to(self.dtype)

    def outputs(self, input: Tensor) -> Spec:
        return Spec.like(input, self.dtype)

    def forward(self, input: Tensor, out: Tensor) -> None:
        """A replayed launch needs no dispatcher, which `out.copy_` would."""
        launch_elementwise(cast_kernel, (input, out), result_order(out.shape, [out]))

    def keep(self, wanted: Sequence[bool], input: Tensor, out: Tensor) -> Tensors:
        return ()
