"""What a small fused call costs the host, through each of the three levels."""

from collections.abc import Callable
from functools import cache, partial
from types import ModuleType

import torch
from torch import Tensor
from torch.nn import Parameter

from tilewise import kernels, nn
from tilewise.benchmarks.declare import Case, Goal, Pass, Provider, Suite
from tilewise.benchmarks.suites import linear
from tilewise.nn import functional as F


def function(case: Case) -> Callable[..., Tensor]:
    activation = case.activation
    return lambda x, weight, bias: F.linear(x, weight, bias, activation=activation)


def eager_function(case: Case) -> Callable[..., Tensor]:
    activation = getattr(torch.nn.functional, case.activation)
    return lambda x, weight, bias: activation(torch.nn.functional.linear(x, weight, bias))


def module(case: Case, library: ModuleType) -> Callable[..., Tensor]:
    """A module for each copy of the weights: `torch.func.functional_call` would cost more than what is measured."""

    @cache
    def make(weight: Parameter, bias: Parameter) -> torch.nn.Module:
        layer = library.Linear(case.features, case.out, device="meta")
        layer.weight, layer.bias = weight, bias
        if library is nn:
            return nn.Activated(layer, case.activation)
        return torch.nn.Sequential(layer, {"relu": torch.nn.ReLU, "gelu": torch.nn.GELU}[case.activation]())

    return lambda x, weight, bias: make(weight, bias)(x)


def inputs(case: Case) -> tuple[Tensor, ...]:
    x, weight, bias = linear.inputs(case)
    return x, Parameter(weight), Parameter(bias)


def launchers(case: Case) -> Callable[..., object]:
    """Level 1 as it is meant to be used: with buffers and a workspace, so that nothing is allocated."""
    activation, workspace = case.activation, kernels.Workspace()
    y, saved = (torch.empty(case.rows, case.out, dtype=case.dtype) for _ in range(2))
    grads = [torch.empty_like(x) for x in linear.inputs(case)]

    def call(x: Tensor, weight: Tensor, bias: Tensor, grad_output: Tensor | None = None) -> object:
        if grad_output is None:
            return kernels.linear(x, weight, bias, activation=activation, out=y, workspace=workspace)
        kernels.linear(x, weight, bias, activation=activation, out=y, saved=saved, workspace=workspace)
        return y, kernels.linear_backward(
            grad_output, x, weight, activation=activation, saved=saved, out=grads, workspace=workspace
        )

    return call


_LEVELS = [
    ("a module", "tilewise-module", "eager-module"),
    ("a function", "tilewise", "eager"),
    ("a launcher", "tilewise-kernels", "eager"),
]
_LIMITS: list[tuple[str, float, Pass]] = [
    ("no more than eager's host time without gradients", 1.0, "forward"),
    ("at most 1.25 times eager's host time with gradients", 1 / 1.25, "forward+backward"),
]

suite = Suite(
    "latency",
    description="The host's time for a small linear layer with bias and activation: as a function (tilewise), as a "
    "module, and through the launchers with out= and a Workspace. The forward pass runs without gradients.",
    inputs=inputs,
    providers={
        "tilewise": Provider(build=function),
        "tilewise-module": Provider(build=partial(module, library=nn)),
        "tilewise-kernels": Provider(build=launchers, by_hand=True),
        "eager": Provider(build=eager_function),
        "eager-module": Provider(build=partial(module, library=torch.nn)),
    },
    cases=[
        Case("1x256x256 gelu", autotune=True, rows=1, out=256, features=256, activation="gelu"),
        Case("32x256x256 relu", autotune=True, rows=32, out=256, features=256, activation="relu"),
        Case("128x512x128 gelu", autotune=True, rows=128, out=512, features=128, activation="gelu"),
        Case("37x100x50 relu", dtype=torch.float32, rows=37, out=100, features=50, activation="relu"),
        Case("8x128x512 relu", role="tune", rows=8, out=128, features=512, activation="relu"),
        Case("65x63x127 gelu", role="tune", rows=65, out=63, features=127, activation="gelu"),
        Case("8x32x64 gelu", role="small", rows=8, out=32, features=64, activation="gelu"),
    ],
    passes=("forward", "forward+backward"),
    flops=linear.flops,
    bytes=linear.traffic,
    metric="host",
    goals=[
        Goal(f"{level}: {text}", at_least, against=theirs, of="host", pass_=pass_, provider=ours)
        for level, ours, theirs in _LEVELS
        for text, at_least, pass_ in _LIMITS
    ],
)
