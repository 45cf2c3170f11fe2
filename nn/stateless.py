"""The layers that have no parameters, other than the activations. Each is its namesake, with our function inside."""

import torch
from torch import Tensor

from tilewise.nn import functional as F
from tilewise.nn.module import Module


class Dropout(Module, torch.nn.Dropout):
    """`torch.nn.Dropout`, which keeps a seed for backward in place of a mask."""

    def forward(self, input: Tensor) -> Tensor:
        return F.dropout(input, self.p, self.training, self.inplace)


class MaxPool2d(Module, torch.nn.MaxPool2d):
    def forward(self, input: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        window = (self.kernel_size, self.stride, self.padding, self.dilation)
        return F.max_pool2d(input, *window, self.ceil_mode, self.return_indices)


class AvgPool2d(Module, torch.nn.AvgPool2d):
    def forward(self, input: Tensor) -> Tensor:
        window = (self.kernel_size, self.stride, self.padding)
        return F.avg_pool2d(input, *window, self.ceil_mode, self.count_include_pad, self.divisor_override)


class AdaptiveAvgPool2d(Module, torch.nn.AdaptiveAvgPool2d):
    def forward(self, input: Tensor) -> Tensor:
        return F.adaptive_avg_pool2d(input, self.output_size)  # type: ignore[arg-type]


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


class Identity(Module, torch.nn.Identity):
    pass


class Flatten(Module, torch.nn.Flatten):
    pass


class Unflatten(Module, torch.nn.Unflatten):
    pass
