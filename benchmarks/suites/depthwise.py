"""Depthwise convolution with bias and activation, in bfloat16, on the shapes of real models."""

from dataclasses import replace

import torch

from tilewise.benchmarks.declare import Goal
from tilewise.benchmarks.suites import conv


def layer(batch: int, channels: int, size: int, kernel: int, activation: str, stride: int = 1) -> conv.Layer:
    return conv.Layer(batch, channels, channels, size, kernel, stride, groups=channels, activation=activation)


# No layer is in both sets.
REPORTING = {
    "MobileNetV2": [
        layer(32, 96, 112, 3, "relu6", stride=2),
        layer(32, 144, 56, 3, "relu6"),
        layer(32, 960, 7, 3, "relu6"),
    ],
    "ConvNeXt": [layer(32, 96, 56, 7, "gelu"), layer(32, 384, 14, 7, "gelu")],
    "Mamba": [layer(8, 1536, 2048, 4, "silu")._replace(rank=1, padding=3)],
    "odd": [layer(3, 50, 37, 5, "relu6")],
}
TUNING = {
    "MobileNetV2": [layer(32, 32, 112, 3, "relu6"), layer(32, 384, 14, 3, "relu6")],
    "ConvNeXt": [layer(32, 192, 28, 7, "gelu"), layer(32, 768, 7, 7, "gelu")],
    "odd": [layer(5, 70, 19, 3, "silu")],
}
SMALL = {"small": [layer(2, 8, 6, 3, "relu6")]}
AUTOTUNED = [*REPORTING["MobileNetV2"][:2], REPORTING["ConvNeXt"][0]]

suite = replace(
    conv.suite,
    name="depthwise",
    description="Depthwise convolution with bias and activation, in bfloat16. Cases are channels @size and kernel.",
    cases=conv.cases((REPORTING, TUNING, SMALL), AUTOTUNED, (torch.bfloat16,)),
    metric="bytes",
    goals=[Goal("2x the best baseline", 2.0)],
)
