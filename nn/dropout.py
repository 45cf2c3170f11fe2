"""The dropout layer."""

import torch
from torch import Tensor

from tilewise.autograd.dropout import dropout
from tilewise.nn.module import Module


class Dropout(Module, torch.nn.Dropout):
    """`torch.nn.Dropout`, which keeps a seed for backward in place of a mask."""

    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p, self.training, self.inplace)
