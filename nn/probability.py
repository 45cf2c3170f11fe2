"""Softmax, log-softmax and the cross-entropy loss."""

import torch
from torch import Tensor

from tilewise.autograd.probability import cross_entropy, log_softmax, softmax
from tilewise.nn.module import Module


class Softmax(Module, torch.nn.Softmax):
    def forward(self, input: Tensor) -> Tensor:
        return softmax(input, self.dim, _stacklevel=5)


class LogSoftmax(Module, torch.nn.LogSoftmax):
    def forward(self, input: Tensor) -> Tensor:
        return log_softmax(input, self.dim, _stacklevel=5)


class CrossEntropyLoss(Module, torch.nn.CrossEntropyLoss):
    """`torch.nn.CrossEntropyLoss`. Ignored rows are not read, and a class index out of range makes the loss NaN."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )
