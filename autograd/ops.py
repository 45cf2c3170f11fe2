"""The other built-in Ops, made callable, each with its rule for autocast."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewise.autograd import autocast
from tilewise.autograd.arithmetic import Uncast
from tilewise.autograd.op import Op
from tilewise.autograd.products import Conv
from tilewise.kernels.batch_norm import after_conv
from tilewise.kernels.batch_norm import op as batch_norm
from tilewise.kernels.blocks.addressing import compute_dtype
from tilewise.kernels.cross_entropy import op as cross_entropy
from tilewise.kernels.dropout import op as dropout
from tilewise.kernels.fold import op as fold
from tilewise.kernels.group_norm import op as group_norm
from tilewise.kernels.layer_norm import op as layer_norm
from tilewise.kernels.pool import op as pool
from tilewise.kernels.protocol import checks
from tilewise.kernels.protocol.op import Specs, Tensors
from tilewise.kernels.rotary import op as rotary
from tilewise.kernels.runtime import fallbacks, internals
from tilewise.kernels.softmax import op as softmax

# The norms that CUDA's autocast runs in float32. Whether rms_norm is one depends on PyTorch's version.
_IN_FLOAT32 = tuple(name for name in ("layer_norm", "rms_norm", "group_norm") if internals.autocasts_on_cuda(name))


class _Norm(Op):
    def autocast(self: Any, dtype: torch.dtype, *inputs: Any, **numbers: Any) -> Any:
        """The kernels cast as they load and store."""
        x, residual = inputs[0], inputs[3]
        result = checks.sum_dtype(compute_dtype(x.dtype) if self.name in _IN_FLOAT32 else x.dtype, residual)
        result = autocast.activation_dtype(self.activation, result, x)
        results = self.with_(dtype=result).apply(*inputs, *numbers.values())
        if residual is None or checks.sum_dtype(result, residual) == result:
            return results
        return results.to(result) if isinstance(results, Tensor) else (results[0].to(result), *results[1:])

    def snapshots(self: Any, *kept: Tensor | None) -> Sequence[int]:
        """The weight, bias and residual, if backward makes the activation's input again for lack of a mask."""
        return (1, 2, 3) if self.activation is not None and kept[5] is None else ()


class BatchNorm(_Norm, batch_norm.BatchNorm):
    pass


class ConvBatchNorm(_Norm, after_conv.ConvBatchNorm):
    @property
    def conv(self) -> Conv:
        return Conv.of(*self.geometry, self.algorithm)

    def convolved(self, input: Tensor, filters: Tensor, offsets: Tensor | None) -> Tensor:
        return self.conv(input, filters, offsets, None)

    def snapshots(self, *kept: Tensor | None) -> Sequence[int]:
        return [3 + i for i in super().snapshots(*kept[3:])]

    def autocast(self, dtype: torch.dtype, input: Tensor, *others: Any, **numbers: Any) -> Any:
        *norm_inputs, filters, offsets = others
        input, filters, offsets = autocast.cast(dtype, input, filters, offsets)
        return _Norm.autocast(self, dtype, input, *norm_inputs, filters, offsets, **numbers)


class LayerNorm(_Norm, layer_norm.LayerNorm):
    pass


class RMSNorm(_Norm, layer_norm.RMSNorm):
    pass


class GroupNorm(_Norm, group_norm.GroupNorm):
    def snapshots(self, *kept: Tensor | None) -> Sequence[int]:
        """The kernels read forward's copy of the weight and the bias, so `create_graph` must too."""
        return 1, 2, 3


class _Softmax(Op):
    def autocast(self: Any, dtype: torch.dtype, input: Tensor) -> Tensor:
        return self.with_(dtype=self.dtype or compute_dtype(input.dtype)).apply(input)


class Softmax(_Softmax, softmax.Softmax):
    pass


class LogSoftmax(_Softmax, softmax.LogSoftmax):
    pass


class CrossEntropy(Op, cross_entropy.CrossEntropy):
    def autocast(self, dtype: torch.dtype, *inputs: Any) -> Tensor:
        return self.with_(widens=True).apply(*inputs)

    def shortcut(self, input: Tensor, target: Tensor, weight: Tensor | None) -> Tensor | None:
        """The kernels give the class weights no gradient."""
        learns = weight is not None and weight.requires_grad and torch.is_grad_enabled()
        return fallbacks.reference(self, input, target, weight) if learns else None


class Dropout(Uncast, dropout.Dropout):
    def reference_backward(self, douts: Sequence[Tensor], kept: Sequence[Tensor], specs: Specs, *, p: float) -> Tensors:
        """The kernel makes the mask faster than the reference does."""
        (dy,), (seed,) = douts, kept
        ones = torch.ones((), dtype=dy.dtype, device=seed.device).expand(dy.shape)
        return dy * self.with_(inplace=False).apply(ones, seed, p), None


class Rotary(Uncast, rotary.Rotary):
    def shortcut(self, input: Tensor, cos: Tensor, sin: Tensor) -> Tensor | None:
        """The kernel gives the tables no gradient."""
        learns = (cos.requires_grad or sin.requires_grad) and torch.is_grad_enabled()
        return fallbacks.reference(self, input, cos, sin) if learns else None


class MaxPool2d(Uncast, pool.MaxPool2d):
    pass


class AvgPool2d(Uncast, pool.AvgPool2d):
    pass


class AdaptiveAvgPool2d(Uncast, pool.AdaptiveAvgPool2d):
    pass


class Unfold(Uncast, fold.Unfold):
    pass


class Fold(Uncast, fold.Fold):
    pass
