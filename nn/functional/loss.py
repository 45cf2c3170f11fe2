"""A linear layer and its cross-entropy, with the signature that torch 2.14 gives them."""

from typing import Any

from torch import Tensor

from tilewise.autograd.loss import LinearCrossEntropy
from tilewise.autograd.ops import CrossEntropy
from tilewise.kernels.protocol import checks
from tilewise.nn.functional.linear import linear


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: object = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    return_predictions: bool = False,
) -> Any:
    """cross_entropy(linear(input, linear_weight, linear_bias), target), for input [in] or [rows, in].

    It holds up to 256 MB of the logits at a time, and neither reads nor multiplies ignored rows. Only a
    `linear_weight` [classes, ..., in] of higher rank holds them all. `options` tunes PyTorch's chunks, and is unused.

    With `return_predictions` it returns the loss, each row's likeliest class, and each row's entropy, which has no
    gradient. An ignored row gets -1 and 0.
    """
    name = "linear_cross_entropy"
    checks.check_tensors(
        name, ["linear_bias"], input=input, linear_weight=linear_weight, target=target, linear_bias=linear_bias
    )
    if input.dim() not in (1, 2) or linear_weight.dim() < 2 or (input.dim() == 1 and linear_weight.dim() > 2):
        raise RuntimeError(
            f"{name}(): input must be [in] with linear_weight [classes, in], or [rows, in] with [classes, ..., in], "
            f"but their shapes are {tuple(input.shape)} and {tuple(linear_weight.shape)}"
        )
    checks.check_shape(name, linear_weight.shape[:-1], linear_bias=linear_bias)
    if ignore_index is not None and target.is_floating_point():
        raise RuntimeError(f"{name}(): ignore_index cannot be specified when target contains probabilities")
    ignore_index = -100 if ignore_index is None else ignore_index

    is_matrix = input.dim() == linear_weight.dim() == 2
    kind = LinearCrossEntropy if is_matrix else CrossEntropy
    op = kind.given(ignore_index, reduction, label_smoothing, logit_scale, softcap, z_loss)
    op = op.with_(predicts=True) if return_predictions else op
    if is_matrix:
        results = op(input, linear_weight, target, linear_bias, weight)
    else:
        bias = None if linear_bias is None else linear_bias.flatten()
        logits = linear(input, linear_weight.flatten(0, -2), bias).unflatten(-1, linear_weight.shape[:-1])
        results = op(logits, target, weight)
    return (*results[:2], results[2].detach()) if return_predictions else results
