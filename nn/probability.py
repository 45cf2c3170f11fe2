"""Softmax, log-softmax and the cross-entropy loss."""

import torch
from torch import Tensor

from tilewise.nn import functional as F
from tilewise.nn.module import Module


class Softmax(Module, torch.nn.Softmax):
    def forward(self, input: Tensor) -> Tensor:
        return F.softmax(input, self.dim, _stacklevel=5)


class LogSoftmax(Module, torch.nn.LogSoftmax):
    def forward(self, input: Tensor) -> Tensor:
        return F.log_softmax(input, self.dim, _stacklevel=5)


class CrossEntropyLoss(Module, torch.nn.CrossEntropyLoss):
    """`torch.nn.CrossEntropyLoss`. Ignored rows are not read."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )
