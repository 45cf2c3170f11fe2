"""The linear layer in bfloat16, on the shapes of real models."""

import torch
from torch import Tensor

from tilewise.benchmarks.declare import Case, Goal, Role, Suite, flag_gems
from tilewise.nn import functional as F

# (rows, out, in). No shape is in both sets.
REPORTING = {
    "BERT": [(4096, 768, 768), (4096, 3072, 768), (4096, 768, 3072)],
    "GPT-2": [(8192, 2304, 768), (8192, 50257, 768)],
    "ViT": [(6304, 3072, 768), (32, 1000, 768)],
    "ConvNeXt": [(100352, 384, 96), (6272, 1536, 384)],
    "SmolLM2": [(8192, 576, 576), (8192, 1536, 576)],
    "Llama": [(8192, 4096, 4096), (1, 4096, 4096)],
    "odd": [(1025, 1001, 515), (100, 10, 64)],
}
TUNING = {
    "BERT": [(4096, 30522, 768)],
    "GPT-2": [(8192, 3072, 768), (8192, 768, 3072)],
    "ViT": [(6304, 2304, 768)],
    "ConvNeXt": [(100352, 96, 384), (25088, 768, 192)],
    "SmolLM2": [(8192, 192, 576)],
    "Llama": [(8192, 11008, 4096), (16, 11008, 4096)],
    "odd": [(777, 1234, 333), (64, 128, 64)],
}
SMALL = {"aligned": [(128, 128, 64)], "odd": [(67, 45, 33)], "few rows": [(4, 64, 256)]}
AUTOTUNED = [(4096, 3072, 768), (100352, 384, 96), (8192, 4096, 4096)]


def cases(dtype: torch.dtype) -> list[Case]:
    sets: dict[Role, dict[str, list[tuple[int, int, int]]]] = {"report": REPORTING, "tune": TUNING, "small": SMALL}
    return [
        Case(
            f"{model} {rows}x{out}x{features}",
            dtype=dtype,
            role=role,
            large=rows >= 4096,
            autotune=(rows, out, features) in AUTOTUNED,
            rows=rows,
            out=out,
            features=features,
        )
        for role, models in sets.items()
        for model, shapes in models.items()
        for rows, out, features in shapes
    ]


def inputs(case: Case) -> tuple[Tensor, ...]:
    weight = case.randn(case.out, case.features, scale=case.features**-0.5)
    return case.randn(case.rows, case.features), weight, case.randn(case.out)


def flops(case: Case) -> tuple[int, int]:
    product = 2 * case.rows * case.out * case.features
    return product, 2 * product


def traffic(case: Case) -> tuple[int, int]:
    operands, result = (case.rows + case.out) * case.features, case.rows * case.out
    return (operands + result) * case.dtype.itemsize, (2 * operands + result) * case.dtype.itemsize


suite = Suite(
    "linear",
    description="A linear layer with bias, in bfloat16. Cases are rows x out x in.",
    inputs=inputs,
    providers={
        "tilewise": F.linear,
        "eager": torch.nn.functional.linear,
        "flag-gems": flag_gems(torch.nn.functional.linear),
    },
    cases=cases(torch.bfloat16),
    passes=("forward", "forward+backward"),
    flops=flops,
    bytes=traffic,
    goals=[Goal("level with the best baseline", 1.0), Goal("no case under 0.85x the best baseline", 0.85, each=True)],
)
