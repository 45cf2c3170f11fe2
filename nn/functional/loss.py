"""A linear layer and its cross-entropy, with the signature that torch 2.14 gives them."""

from torch import Tensor

from tilewise.autograd.loss import LinearCrossEntropy
from tilewise.kernels import checks
from tilewise.nn.functional.linear import linear
from tilewise.nn.functional.probability import cross_entropy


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
) -> Tensor:
    """cross_entropy(linear(input, linear_weight, linear_bias), target), for input [in] or [rows, in].

    It holds about 128 MB of the logits at a time, and neither reads nor multiplies ignored rows. Only a
    `linear_weight` [classes, ..., in] of higher rank holds them all. `options` tunes PyTorch's chunks, and is unused.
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
    ignore_index = -100 if ignore_index is None else checks.integer(name, "ignore_index", ignore_index)

    if input.dim() == 1 or linear_weight.dim() > 2:
        bias = None if linear_bias is None else linear_bias.flatten()
        logits = linear(input, linear_weight.flatten(0, -2), bias).unflatten(-1, linear_weight.shape[:-1])
        return cross_entropy(
            logits, target, weight, ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing
        )
    op = LinearCrossEntropy.of(ignore_index, reduction, float(label_smoothing))
    return op(input, linear_weight, target, linear_bias, weight)
