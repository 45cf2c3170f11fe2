"""Pooling layers, for [batch, channels, height, width] in either layout."""

from typing import Any

import torch
from torch import Tensor

from tilewise.autograd.pooling import adaptive_avg_pool2d, avg_pool2d, max_pool2d
from tilewise.nn.module import Module


class MaxPool2d(Module, torch.nn.MaxPool2d):
    def forward(self, input: Tensor) -> Any:
        window = (self.kernel_size, self.stride, self.padding, self.dilation)
        return max_pool2d(input, *window, self.ceil_mode, self.return_indices)


class AvgPool2d(Module, torch.nn.AvgPool2d):
    def forward(self, input: Tensor) -> Tensor:
        window = (self.kernel_size, self.stride, self.padding)
        return avg_pool2d(input, *window, self.ceil_mode, self.count_include_pad, self.divisor_override)


class AdaptiveAvgPool2d(Module, torch.nn.AdaptiveAvgPool2d):
    def forward(self, input: Tensor) -> Tensor:
        return adaptive_avg_pool2d(input, self.output_size)  # type: ignore[arg-type]
