"""Functions that make zeros and ones, and add or multiply by them. Eager PyTorch is charged for its fills."""

from collections.abc import Callable
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

import tilewise
from tilewise.benchmarks.declare import Case, Goal, Provider, Suite

# (rows, width). No shape is in both sets.
REPORTING = [(8192, 768), (8192, 4096), (100352, 384), (1025, 515)]
TUNING = [(6304, 3072)]
SMALL = [(64, 48)]
AUTOTUNED = (8192, 4096)


# Each takes torch or tilewise, whose names agree.
def add_zero(library: ModuleType, x: Tensor) -> Tensor:
    return library.add(x, library.zeros_like(x))


def times_one(library: ModuleType, x: Tensor) -> Tensor:
    return library.multiply(x, library.ones_like(x))


def add_one(library: ModuleType, x: Tensor) -> Tensor:
    return library.add(x, library.ones_like(x))


def chain(library: ModuleType, x: Tensor) -> Tensor:
    for _ in range(4):
        x = times_one(library, add_zero(library, x))
    return x


FUNCTIONS = {"x+0": add_zero, "x*1": times_one, "x+1": add_one, "chain of 8": chain}


def using(library: ModuleType) -> Callable[[Case], Callable[[Tensor], Tensor]]:
    return lambda case: partial(FUNCTIONS[case.function], library)


def is_chain(case: Case) -> bool:
    return case.function == "chain of 8"


def ours(case: Case) -> Callable[[Tensor], Tensor]:
    return tilewise.lazy_init(using(torch)(case)) if is_chain(case) else using(tilewise)(case)


suite = Suite(
    "lazy",
    description=(
        "Adding zeros and multiplying by ones, in bfloat16, counting the fills. Single operations use lazy "
        "constants, and the chain runs under lazy_init; tilewise-constants is the chain with lazy constants."
    ),
    inputs=lambda case: (case.randn(case.rows, case.width),),
    providers={
        "tilewise": Provider(build=ours),
        "tilewise-constants": Provider(build=using(tilewise), when=is_chain),
        "eager": Provider(build=using(torch)),
    },
    cases=[
        Case(
            f"{function} {rows}x{width}",
            role=role,  # type: ignore[arg-type]
            large=rows >= 4096,
            autotune=(rows, width) == AUTOTUNED and function != "x*1",
            function=function,
            rows=rows,
            width=width,
        )
        for role, shapes in (("report", REPORTING), ("tune", TUNING), ("small", SMALL))
        for rows, width in shapes
        for function in FUNCTIONS
    ],
    passes=("forward+backward", "forward"),
    bytes=lambda case: (2 * case.rows * case.width * case.dtype.itemsize, 0),  # the gradient is the incoming one
    goals=[
        Goal("1.8x eager for one operation", 1.8, against="eager", where=lambda case: not is_chain(case)),
        Goal("10x eager for a chain of eight", 10, against="eager", where=is_chain),
        Goal("no memory for the constants: half of eager's peak", 2, against="eager", of="peak", each=True),
    ],
)
