"""A change of dtype, as an Op, so that a block's replay can hold the casts that autocast makes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tilewise.kernels.op import Op, Tensors
from tilewise.kernels.spec import Spec


class Cast(Op):
    dtype: torch.dtype

    strided = True

    @property
    def passes(self) -> tuple[str, ...]:
        return ("input",)

    def reference(self, input: Tensor) -> Tensor:
        return input.to(self.dtype)

    def outputs(self, input: Tensor) -> Spec:
        return Spec.like(input, self.dtype)

    def forward(self, input: Tensor, out: Tensor) -> None:
        out.copy_(input)

    def keep(self, wanted: Sequence[bool], input: Tensor, out: Tensor) -> Tensors:
        return ()
