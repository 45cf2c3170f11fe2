"""A linear layer's backward pass, with a share of the gradient's rows zero, as padding and masking leave them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewise.benchmarks.declare import Case, Goal, Provider, Role, Suite
from tilewise.benchmarks.suites.linear import inputs
from tilewise.kernels.runtime import pinned
from tilewise.nn import functional as F

# (rows, out, in). No shape is in both sets.
SHAPES: dict[Role, list[tuple[int, int, int]]] = {
    "report": [(4096, 3072, 768), (4096, 30522, 768), (8192, 1536, 576), (8192, 4096, 4096)],
    "tune": [(4096, 768, 768), (8192, 768, 3072), (8192, 11008, 4096)],
    "small": [(512, 64, 64)],
}
AUTOTUNED = [(4096, 3072, 768), (4096, 30522, 768), (8192, 4096, 4096)]
# For each percentage of zero rows: the speed-up to reach over all shapes, and where both widths are 4096 or more.
TARGETS = {50: (1.35, 1.6), 75: (1.8, 2.8), 90: (2.4, 5.0)}


def zero_count(case: Case) -> int:
    return case.rows * case.percent_zero // 100


def with_zero_rows(case: Case, grad: Tensor) -> Tensor:
    return grad.index_fill(0, torch.randperm(case.rows, device=grad.device)[: zero_count(case)], 0)


def traffic(case: Case) -> tuple[int, int]:
    """Backward reads dy, the weight and the needed rows of x, and writes dx and dw."""
    x, weight, y = case.rows * case.features, case.out * case.features, case.rows * case.out
    needed = (case.rows - zero_count(case)) * case.features
    return (x + weight + y) * case.dtype.itemsize, (y + needed + x + 2 * weight) * case.dtype.itemsize


def gathering(case: Case) -> Callable[..., Tensor]:
    """PyTorch, with the rows gathered by hand. It is told how many there are, which spares it a wait for the host."""
    count = case.rows - zero_count(case)

    class Gathering(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
            ctx.save_for_backward(x, weight)
            return torch.nn.functional.linear(x, weight, bias)

        @staticmethod
        def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, ...]:
            x, weight = ctx.saved_tensors
            rows = torch.nonzero_static(dy.any(1), size=count)[:, 0]
            dy = dy[rows]
            return torch.zeros_like(x).index_copy_(0, rows, dy @ weight), dy.T @ x[rows], dy.sum(0)

    return Gathering.apply


def goals(percent: int) -> list[Goal]:
    def at(case: Case) -> bool:
        return case.percent_zero == percent

    anywhere, wide = TARGETS[percent]
    return [
        Goal(f"{anywhere}x the best baseline at {percent}% zero rows", anywhere, where=at),
        Goal(f"{wide}x on wide layers", wide, where=lambda case: at(case) and min(case.out, case.features) >= 4096),
    ]


suite = Suite(
    "zero-rows",
    description="A linear layer's backward pass in bfloat16, with scattered zero rows. Cases are rows x out x in. "
    "The small cases are made to scan, which products of their size would not.",
    inputs=inputs,
    providers={
        "tilewise": F.linear,
        "tilewise-dense": Provider(F.linear, context=lambda: pinned("zero_rows", scan=False)),
        "eager": torch.nn.functional.linear,
        "gathered": Provider(build=gathering, when=lambda case: case.percent_zero > 0),
    },
    cases=[
        Case(
            f"{rows}x{out}x{features} {percent}%",
            role=role,
            autotune=(rows, out, features) in AUTOTUNED and percent == 50,
            rows=rows,
            out=out,
            features=features,
            percent_zero=percent,
        )
        for role, shapes in SHAPES.items()
        for rows, out, features in shapes
        for percent in (0, *TARGETS)
    ],
    passes=("backward",),
    bytes=traffic,
    metric="time",
    sweep="percent_zero",
    grad_output=with_zero_rows,
    nonzero_rows=lambda case: 1 - case.percent_zero / 100,
    context=lambda case: pinned("zero_rows", **({"scan": True} if case.role == "small" else {})),
    goals=[
        *(goal for percent in TARGETS for goal in goals(percent)),
        Goal(
            "with no zero rows, at most 3% or 5 us slower than without the scan",
            1 / 1.03,
            against="tilewise-dense",
            where=lambda case: case.percent_zero == 0,
            each=True,
            slack_us=5,
        ),
    ],
)
