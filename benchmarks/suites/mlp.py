"""A transformer's feed-forward block: linear, activation, linear, with a hidden layer four times as wide."""

import torch
from torch import Tensor

from tilewise.benchmarks.declare import Case, Goal, Suite, flag_gems
from tilewise.nn import functional as F

# (rows, width). No shape is in both sets.
REPORTING = {
    "ConvNeXt": [(100352, 96), (6272, 384)],
    "BERT": [(4096, 768)],
    "GPT-2": [(8192, 768), (8192, 1600)],
    "wide": [(8192, 4096)],
    "odd": [(1025, 515), (64, 128)],
}
TUNING = {"ConvNeXt": [(25088, 192)], "ViT": [(6304, 768), (6304, 1024)], "odd": [(777, 333)]}
SMALL = {"aligned": [(128, 32)], "odd": [(67, 19)]}
AUTOTUNED = [(100352, 96), (4096, 768), (8192, 4096)]


def inputs(case: Case) -> tuple[Tensor | str, ...]:
    width, hidden = case.width, 4 * case.width
    first = case.randn(hidden, width, scale=width**-0.5), case.randn(hidden)
    second = case.randn(width, hidden, scale=hidden**-0.5), case.randn(width)
    return case.randn(case.rows, width), *map(torch.nn.Parameter, (*first, *second)), case.activation


def fused(x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor, activation: str) -> Tensor:
    return F.mlp(x, [(w1, b1, activation), (w2, b2, None)])


def eager(x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor, activation: str) -> Tensor:
    functional = torch.nn.functional
    return functional.linear(getattr(functional, activation)(functional.linear(x, w1, b1)), w2, b2)


def flops(case: Case) -> tuple[int, int]:
    products = 16 * case.rows * case.width**2
    return products, 2 * products


suite = Suite(
    "mlp",
    description="Linear, GELU or SiLU, linear, in bfloat16. Cases are rows x width; the hidden layer is 4 x width.",
    inputs=inputs,
    providers={"tilewise": fused, "eager": eager, "flag-gems": flag_gems(eager)},
    cases=[
        Case(
            f"{model} {rows}x{width} {activation}",
            role=role,  # type: ignore[arg-type]
            large=rows >= 4096,
            autotune=(rows, width) in AUTOTUNED and activation == "gelu",
            rows=rows,
            width=width,
            activation=activation,
        )
        for role, models in (("report", REPORTING), ("tune", TUNING), ("small", SMALL))
        for model, shapes in models.items()
        for rows, width in shapes
        for activation in ("gelu", "silu")
    ],
    passes=("forward", "forward+backward"),
    flops=flops,
    goals=[
        Goal("1.25x eager up to width 768", 1.25, against="eager", where=lambda case: case.width <= 768),
        Goal("1.05x the best baseline", 1.05),
        Goal("at most 0.6x eager's saved activations", 1 / 0.6, against="eager", of="saved", each=True),
    ],
)
