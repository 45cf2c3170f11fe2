"""A linear layer and its cross-entropy, made callable."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewise.autograd import autocast
from tilewise.autograd.op import Op
from tilewise.kernels.linear_cross_entropy import op as linear_cross_entropy
from tilewise.kernels.runtime import fallbacks


class LinearCrossEntropy(Op, linear_cross_entropy.LinearCrossEntropy):
    def autocast(self, dtype: torch.dtype, *inputs: Any) -> Tensor:
        """The product is lowered, and the loss is float32."""
        input, linear_weight, target, linear_bias, weight = inputs
        input, linear_weight, linear_bias = autocast.cast(dtype, input, linear_weight, linear_bias)
        return self.with_(widens=True).apply(input, linear_weight, target, linear_bias, weight)

    def snapshots(self, *kept: Tensor | None) -> Sequence[int]:
        """The weight and the bias, from which backward makes the logits again."""
        return 1, 3

    def shortcut(self, *inputs: Any) -> Tensor | None:
        """The kernels give the class weights no gradient. Forward makes the others, where it can."""
        input, linear_weight, target, _linear_bias, weight = inputs
        if self.ahead or not torch.is_grad_enabled():
            return None
        if weight is not None and weight.requires_grad:
            return fallbacks.reference(self, *inputs)
        wanted = tuple([i for i, x in enumerate(inputs) if x is not None and x.requires_grad])
        if wanted and self.can_run_ahead(input.dtype, target, weight):
            if not linear_weight.requires_grad or self.affords_sums(input, linear_weight):
                return self.with_(ahead=wanted).apply(*inputs)
        return None
