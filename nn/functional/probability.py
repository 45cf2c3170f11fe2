"""Softmax, cross-entropy and dropout, with the signatures of `torch.nn.functional`."""

import torch
from torch import Tensor

from tilewise.autograd.ops import CrossEntropy, Dropout, LogSoftmax, Softmax
from tilewise.kernels.dropout.op import as_probability, draw_seed
from tilewise.kernels.protocol import checks
from tilewise.kernels.runtime import FLOATS, internals, uses_kernels


def softmax(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None) -> Tensor:
    """exp(input) / sum(exp(input)) along `dim`, after a cast to `dtype` if one is given."""
    return _softmax(Softmax, input, dim, _stacklevel, dtype)


def log_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Tensor:
    """input - log(sum(exp(input))) along `dim`, after a cast to `dtype` if one is given."""
    return _softmax(LogSoftmax, input, dim, _stacklevel, dtype)


def _softmax(
    kind: type[Softmax | LogSoftmax], x: Tensor, dim: int | None, stacklevel: int, dtype: torch.dtype | None
) -> Tensor:
    if type(dim) is not int or dtype is not None:
        checks.check_tensors(kind.name, input=x)
        dim = internals.implicit_softmax_dim(kind.name, x.dim(), stacklevel + 1) if dim is None else dim
        dim = checks.integer(kind.name, "dim", dim)
    if dtype is not None and not (x.dtype in FLOATS and dtype in FLOATS and dtype.itemsize > x.dtype.itemsize):
        x = x.to(dtype)  # the kernel widens as it loads, but makes no other cast
    return kind.of(dim, dtype)(x)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> Tensor:
    """The loss of logits [classes], [batch, classes] or [batch, classes, ...], against indices or probabilities.

    Ignored rows are not read. A class index out of range stops the program, as in PyTorch.
    The logits are multiplied by `logit_scale`, and then become softcap * tanh(logits / softcap).
    Each row's loss gains z_loss * logsumexp(logits)^2.
    """
    if size_average is not None or reduce is not None:
        reduction = internals.legacy_reduction(size_average, reduce)
    op = CrossEntropy.given(ignore_index, reduction, label_smoothing, logit_scale, softcap, z_loss)
    return op(input, target, weight)


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zero each element with probability `p`, and scale the others by 1 / (1 - p).

    The seed is drawn on the device from PyTorch's generator. So `torch.manual_seed` and checkpointing repeat the
    mask, and each replay of a CUDA graph has a new one. It is not the mask that PyTorch's dropout would draw.
    """
    p = as_probability(p)
    if not isinstance(input, Tensor):
        checks.check_tensors("dropout", input=input)
    if not training or p == 0:
        return input
    if not uses_kernels(input):
        return torch.nn.functional.dropout(input, p, training, inplace)
    channels_last = input.dim() > 2 and input.stride(1) == 1 and input.shape[1] > 1
    return Dropout.of(channels_last, bool(inplace)).apply(input, draw_seed(input), p)
