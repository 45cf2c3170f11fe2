"""The backward pass of a linear layer whose input came out of an activation.

Its input-gradient product applies that activation's derivative in the epilogue. The same epilogue applies the
activation again, so that only the tensor before the activation has to be kept from the forward pass.
"""

from collections.abc import Sequence

from torch import Tensor

from tilewise.kernels.activation import Activation
from tilewise.kernels.blocks.epilogue import Epilogue
from tilewise.kernels.linear import op as linear
from tilewise.kernels.runtime import Workspace, replayed


def backward_results(dy: Tensor, hidden: Tensor, weight: Tensor, wanted: Sequence[bool]) -> tuple[Tensor | None, ...]:
    """Check the arguments, and give the tensors that `backward` writes."""
    return linear.backward_results(dy, hidden, weight, hidden.dtype, hidden.shape[-1], wanted)


@replayed
def backward(
    workspace: Workspace,
    dy: Tensor,
    hidden: Tensor,
    mask: Tensor | None,
    inner: Activation,
    weight: Tensor,
    saved: Tensor | None,
    outer: Activation | None,
    wanted: tuple[bool, ...],
    tf32: bool,
) -> tuple[Tensor | None, ...]:
    """For y = outer(inner(z) @ weight.T + bias + residual): dz, and the `wanted` ones of dw, db and dresidual.

    `hidden` is z if `inner` saves its input, and otherwise inner(z). `saved` is what `outer` saves.
    """
    dz, dw, db, dresidual = backward_results(dy, hidden, weight, wanted)
    assert dz is not None
    recomputed = workspace.take(hidden.shape, hidden.dtype) if inner.saves == "input" else None
    to_dz = Epilogue(dz, activation=inner, saved=hidden if mask is None else mask, backward=True, recomputed=recomputed)
    x = hidden if recomputed is None else recomputed
    linear.gradients(workspace, dy, x, weight, hidden.dtype, tf32, to_dz, dw, db, outer, saved, dresidual)
    return dz, dw, db, dresidual
