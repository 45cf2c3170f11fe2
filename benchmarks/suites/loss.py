"""A language model's head and its cross-entropy, with some of the labels ignored."""

import importlib
from collections.abc import Callable

import torch
from torch import Tensor

from tilewise.benchmarks.declare import Case, Goal, Provider, Suite
from tilewise.nn import functional as F


def inputs(case: Case) -> tuple[Tensor, ...]:
    weight = torch.nn.Parameter(case.randn(case.classes, case.width, scale=case.width**-0.5))
    target = torch.randint(case.classes, (case.rows,))
    is_ignored = torch.arange(case.rows) * 37 % 100 < 100 * case.ignored
    return case.randn(case.rows, case.width), weight, target.masked_fill(is_ignored, -100)


def eager(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return torch.nn.functional.cross_entropy(torch.nn.functional.linear(x, weight), target)


def with_logits(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(x, weight), target)


def chunked(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    """PyTorch's own, which holds all the logits unless it is given options."""
    options = torch.nn.LinearCrossEntropyOptions()
    return torch.nn.functional.linear_cross_entropy(x, weight, target, options=options)


def has_chunked(case: Case) -> bool:
    """On meta tensors it is one custom operator, which hides its work from counting."""
    return hasattr(torch.nn, "LinearCrossEntropyOptions") and torch.cuda.is_available()


def liger(case: Case) -> Callable[..., Tensor]:
    function = importlib.import_module("liger_kernel.transformers.functional").liger_fused_linear_cross_entropy
    return lambda x, weight, target: function(x, weight, target).to(x.dtype)


def flops(case: Case) -> tuple[float, float]:
    product = 2 * case.rows * (1 - case.ignored) * case.width * case.classes
    return product, 2 * product


def traffic(case: Case) -> tuple[int, int]:
    """The logits need not leave the chip."""
    operands = (case.rows + case.classes) * case.width * case.dtype.itemsize
    return operands, 2 * operands


def _case(model: str, rows: int, width: int, classes: int, ignored: float = 0.0, **settings: object) -> Case:
    name = f"{model} {rows}x{width}x{classes}, {ignored:.0%} ignored"
    return Case(name, rows=rows, width=width, classes=classes, ignored=ignored).with_(None, **settings)


suite = Suite(
    "loss",
    description="A head and its cross-entropy without the logits, in bfloat16. Cases are rows x width x classes.",
    inputs=inputs,
    providers={
        "tilewise": F.linear_cross_entropy,
        "eager": eager,
        "tilewise-logits": with_logits,
        "pytorch-chunked": Provider(chunked, when=has_chunked),
        "liger": Provider(build=liger, needs="liger_kernel"),
    },
    cases=[
        _case("GPT-2", 8192, 768, 50257, autotune=True),
        _case("SmolLM2", 8192, 576, 49152),
        _case("SmolLM2", 8192, 576, 49152, 0.6, autotune=True),
        _case("BERT", 4096, 768, 30522, 0.85),
        _case("Llama 3", 4096, 4096, 128256, autotune=True),
        _case("odd", 1025, 515, 10007, 0.3, large=False),
        _case("Llama 2", 8192, 4096, 32000, role="tune"),
        _case("odd", 37, 24, 1100, 0.3, role="small"),
    ],
    passes=("forward", "forward+backward"),
    flops=flops,
    bytes=traffic,
    nonzero_rows=lambda case: 1 - case.ignored,
    goals=[
        Goal("at most half of eager's peak", 2.0, against="eager", of="peak", each=True),
        Goal("as fast as the best baseline", 1.0),
    ],
)
