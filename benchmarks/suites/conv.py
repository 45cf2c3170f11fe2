"""Dense and transposed convolution with bias and ReLU, on the shapes of real models."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from tilewise.benchmarks.declare import Case, Goal, Suite, flag_gems
from tilewise.kernels.runtime import allowing_tf32
from tilewise.nn import functional as F


class Layer(NamedTuple):
    batch: int
    channels: int
    out: int
    size: int
    kernel: int
    stride: int = 1
    padding: int | None = None  # by default (kernel - 1) // 2, or none for patches
    rank: int = 2
    transposed: bool = False
    groups: int = 1
    activation: str = "relu"


# No layer is in both sets.
REPORTING = {
    "ResNet": [
        Layer(32, 3, 64, 224, 7, 2),
        Layer(32, 64, 64, 56, 3),
        Layer(32, 64, 128, 56, 3, 2),
        Layer(32, 256, 256, 14, 3),
        Layer(32, 512, 512, 7, 3),
        Layer(32, 64, 256, 56, 1),
    ],
    "MobileNetV2": [Layer(32, 24, 144, 56, 1)],
    "ConvNeXt": [Layer(32, 3, 96, 224, 4, 4)],
    "U-Net": [Layer(8, 64, 64, 256, 3), Layer(8, 128, 64, 128, 2, 2, transposed=True)],
    "DCGAN": [
        Layer(128, 128, 256, 16, 4, 2),
        Layer(128, 512, 256, 4, 4, 2, transposed=True),
        Layer(128, 64, 3, 32, 4, 2, transposed=True),
    ],
    "Whisper": [Layer(16, 80, 512, 3000, 3, rank=1)],
    "volume": [Layer(2, 32, 32, 64, 3, rank=3)],
    "odd": [Layer(3, 37, 51, 29, 3)],
}
TUNING = {
    "ResNet": [Layer(32, 128, 128, 28, 3), Layer(32, 1024, 256, 14, 1), Layer(32, 256, 512, 56, 1, 2)],
    "MobileNetV2": [Layer(32, 16, 96, 112, 1), Layer(32, 144, 24, 56, 1)],
    "U-Net": [Layer(8, 3, 64, 256, 3), Layer(8, 64, 2, 256, 1)],
    "DCGAN": [Layer(128, 3, 64, 64, 4, 2), Layer(128, 128, 64, 16, 4, 2, transposed=True)],
    "odd": [Layer(5, 45, 70, 17, 5, 2)],
}
SMALL = {"small": [Layer(2, 8, 24, 9, 3, 2), Layer(2, 8, 3, 4, 4, 2, transposed=True)]}
AUTOTUNED = [REPORTING["ResNet"][1], REPORTING["ResNet"][3], REPORTING["U-Net"][1]]


def cases(
    sets: Sequence[Mapping[str, Sequence[Layer]]], autotuned: Sequence[Layer], dtypes: Sequence[torch.dtype]
) -> list[Case]:
    """Each layer of the reporting, tuning and small sets, in each dtype and layout. 1d has only one layout."""
    return [
        Case(
            f"{model} {describe(layer)} {'channels-last' if channels_last else 'contiguous'}",
            dtype=dtype,
            role=role,  # type: ignore[arg-type]
            large=model != "odd",
            autotune=layer in autotuned and channels_last and dtype == torch.bfloat16,
            tolerance=2e-3 if dtype == torch.float32 else 0.0,  # where PyTorch is allowed TF32 and does not use it
            channels_last=channels_last,
            **layer._replace(padding=padding_of(layer))._asdict(),
        )
        for role, models in zip(("report", "tune", "small"), sets, strict=True)
        for model, layers in models.items()
        for layer in layers
        for dtype in (dtypes[:1] if role == "small" else dtypes)
        for channels_last in ((True, False) if layer.rank > 1 else (False,))
    ]


def describe(layer: Layer) -> str:
    channels = f"{layer.channels}" if layer.groups > 1 else f"{layer.channels}>{layer.out}"
    stride = f" s{layer.stride}" if layer.stride > 1 else ""
    return f"{'transposed ' * layer.transposed}{channels} @{layer.size} k{layer.kernel}{stride}"


def padding_of(layer: Layer) -> int:
    if layer.padding is not None:
        return layer.padding
    return 0 if layer.kernel == layer.stride else (layer.kernel - 1) // 2


def shapes(case: Case) -> tuple[tuple[int, ...], ...]:
    """The shapes of the input, the weight and the result."""
    if case.transposed:
        filters = (case.channels, case.out // case.groups)
        size = (case.size - 1) * case.stride - 2 * case.padding + case.kernel
    else:
        filters = (case.out, case.channels // case.groups)
        size = (case.size + 2 * case.padding - case.kernel) // case.stride + 1
    leading = (case.batch, case.channels), filters, (case.batch, case.out)
    return tuple(first + (n,) * case.rank for first, n in zip(leading, (case.size, case.kernel, size), strict=True))


def needs_input_gradient(case: Case) -> bool:
    """A first layer reads images, which need none."""
    return case.channels > 3


def inputs(case: Case) -> tuple[object, ...]:
    x_shape, weight_shape, _ = shapes(case)
    x = case.randn(*x_shape, grad=False)
    weight = case.randn(*weight_shape, scale=(math.prod(weight_shape) / case.out) ** -0.5, grad=False)
    if case.channels_last:
        memory_format = torch.channels_last if case.rank == 2 else torch.channels_last_3d
        x, weight = x.to(memory_format=memory_format), weight.to(memory_format=memory_format)
    name = f"conv{'_transpose' * case.transposed}{case.rank}d"
    tensors = x.requires_grad_(needs_input_gradient(case)), weight.requires_grad_(), case.randn(case.out)
    return *tensors, name, case.stride, case.padding, case.groups, case.activation


def ours(x: Tensor, w: Tensor, b: Tensor, name: str, stride: int, padding: int, groups: int, activation: str) -> Tensor:
    return getattr(F, name)(x, w, b, stride, padding, groups=groups, activation=activation)


def eager(
    x: Tensor, w: Tensor, b: Tensor, name: str, stride: int, padding: int, groups: int, activation: str
) -> Tensor:
    functional = torch.nn.functional
    return getattr(functional, activation)(getattr(functional, name)(x, w, b, stride, padding, groups=groups))


def flops(case: Case) -> tuple[int, int]:
    x, weight, y = shapes(case)
    product = 2 * case.batch * math.prod((x if case.transposed else y)[2:]) * math.prod(weight)
    return product, (1 + needs_input_gradient(case)) * product


def traffic(case: Case) -> tuple[int, int]:
    x, weight, y = (math.prod(shape) * case.dtype.itemsize for shape in shapes(case))
    return x + weight + y, (1 + needs_input_gradient(case)) * (x + weight) + y


@contextmanager
def best_cudnn(case: Case) -> Iterator[None]:
    """cuDNN times its algorithms, and float32 is PyTorch's default, TF32."""
    with allowing_tf32(conv=True), torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=True):
        yield


suite = Suite(
    "conv",
    description="Convolution with bias and ReLU, in bfloat16 and TF32. Cases are in>out @size, kernel and stride.",
    inputs=inputs,
    providers={"tilewise": ours, "eager": eager, "flag-gems": flag_gems(eager)},
    cases=cases((REPORTING, TUNING, SMALL), AUTOTUNED, (torch.bfloat16, torch.float32)),
    passes=("forward", "forward+backward"),
    flops=flops,
    bytes=traffic,
    context=best_cudnn,
    goals=[
        Goal("1.3x eager", 1.3, against="eager"),
        Goal("level with the best baseline", 1.0),
        Goal("no case under 0.8x the best baseline", 0.8, each=True),
    ],
)
