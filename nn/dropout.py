"""The dropout layer."""

import torch
from torch import Tensor

from tilewise.nn import functional as F
from tilewise.nn.module import Module


class Dropout(Module, torch.nn.Dropout):
    """`torch.nn.Dropout`, which keeps a seed for backward in place of a mask."""

    def forward(self, input: Tensor) -> Tensor:
        return F.dropout(input, self.p, self.training, self.inplace)
