"""The sum that undoes a broadcast."""

from collections.abc import Sequence

from torch import Tensor

from tilewise.kernels.protocol import checks
from tilewise.kernels.protocol.op import Op, Specs, Tensors
from tilewise.kernels.protocol.spec import Spec
from tilewise.kernels.runtime import Workspace
from tilewise.kernels.sum_to.launcher import sum_into, term_order


class SumTo(Op):
    shape: tuple[int, ...]

    replays = True
    strided = True
    may_overwrite = ("addend",)
    passes = ("addend",)

    def reference(self, input: Tensor, addend: Tensor | None = None) -> Tensor:
        return input.sum_to_size(self.shape) if addend is None else addend + input.sum_to_size(self.shape)

    def outputs(self, input: Tensor, addend: Tensor | None) -> Spec:
        """The sum's dimensions lie in the order of the terms'."""
        dropped = input.dim() - len(self.shape)
        pairs = zip(reversed(self.shape), reversed(input.shape), strict=False)
        if dropped < 0 or any(size not in (1, whole) for size, whole in pairs):
            raise RuntimeError(f"sum_to(): shape {self.shape} does not broadcast to the input's, {tuple(input.shape)}")
        return Spec(self.shape, input.dtype, tuple(dim - dropped for dim in term_order(input, None) if dim >= dropped))

    def forward(self, input: Tensor, addend: Tensor | None, out: Tensor, *, workspace: Workspace) -> None:
        if addend is not None and addend is not out:
            out.copy_(addend)
        sum_into(out, input, workspace, accumulate=addend is not None)

    def keep(self, wanted: Sequence[bool], *tensors: Tensor | None) -> Tensors:
        return ()

    def reference_backward(self, douts: Sequence[Tensor], kept: Tensors, specs: Specs) -> Tensors:
        return [spec and douts[0].expand(spec.shape) for spec in specs]


def sum_to(
    input: Tensor,
    shape: Sequence[int],
    *,
    out: Tensor | None = None,
    accumulate: bool = False,
    workspace: Workspace | None = None,
) -> Tensor:
    """`input` summed over the dimensions along which `shape` broadcasts to it, as `Tensor.sum_to_size`.

    With `accumulate`, the sum is added to `out`.
    """
    checks.check_accumulate("sum_to", accumulate, out)
    return SumTo(tuple(shape)).run(input, out if accumulate else None, out=out, workspace=workspace)
