"""The layers between the products: norms with their activation and residual, pooling, softmax and cross-entropy."""

import importlib
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import tilewise
from tilewise.benchmarks.declare import Case, Goal, Provider, Suite, flag_gems
from tilewise.nn import functional as F

_ROW_NORMS = ("layer_norm", "rms_norm")
_NORMS = ("batch_norm", "group_norm", *_ROW_NORMS)


def _operator(case: Case, functional: ModuleType, **extras: object) -> Callable[..., Tensor]:
    """The case's function from our `functional` or PyTorch's, with all but its tensors bound."""
    function = getattr(functional, case.op)
    if case.op == "group_norm":
        return lambda x, *parameters, **more: function(x, *case.arguments, *parameters, **extras, **more)
    if case.op == "batch_norm":
        return lambda x, weight, bias, *running, **more: function(x, *running, weight, bias, True, **extras, **more)
    if case.op in _NORMS:
        return lambda x, *parameters, **more: function(x, x.shape[-1:], *parameters, eps=1e-5, **extras, **more)
    return lambda *tensors: function(*tensors, *case.arguments)


def ours(case: Case) -> Callable[..., Tensor]:
    if case.op not in _NORMS:
        return _operator(case, F)
    norm = _operator(case, F, activation=case.activation)
    return lambda residual, *operands: norm(*operands, residual=residual)


def eager(case: Case) -> Callable[..., Tensor]:
    plain = _operator(case, torch.nn.functional)
    if case.op not in _NORMS:
        return plain
    activation = tilewise.registered_activations().get(case.activation)

    def norm(residual: Tensor | None, *operands: Tensor) -> Tensor:
        y = plain(*operands) if residual is None else plain(*operands) + residual
        return y if activation is None else activation.reference(y)

    return norm


def liger(case: Case) -> Callable[..., Tensor]:
    """Its cross-entropy is left out: that overwrites the logits, which every provider shares."""
    functional = importlib.import_module("liger_kernel.transformers.functional")
    if case.op == "layer_norm":
        return lambda _, *operands: functional.liger_layer_norm(*operands, 1e-5)
    return lambda _, *operands: functional.liger_rms_norm(*operands, 1e-5, in_place=False)


def inputs(case: Case) -> list[Tensor | None]:
    def activations() -> Tensor:
        if case.channels_last:
            batch, channels, *positions = case.shape
            return case.randn(batch, *positions, channels, grad=False).movedim(-1, 1).requires_grad_()
        return case.randn(*case.shape)

    if case.op == "cross_entropy":
        return [activations(), torch.randint(case.shape[1], case.shape[:1])]
    if case.op not in _NORMS:
        return [activations()]
    # 16-bit convolutional networks train under autocast, which leaves BatchNorm's parameters in float32.
    source = case.with_(dtype=torch.float32) if case.op == "batch_norm" else case
    width = case.shape[-1 if case.op in _ROW_NORMS else 1]
    parameters = [torch.nn.Parameter(source.randn(width)) for _ in range(1 if case.op == "rms_norm" else 2)]
    running = [torch.ones(width) for _ in range(2 if case.op == "batch_norm" else 0)]
    return [activations() if case.residual else None, activations(), *parameters, *running]


def traffic(case: Case) -> tuple[float, float]:
    """Each whole tensor once, in each direction."""
    size = math.prod(case.shape) * case.dtype.itemsize
    if case.op in _NORMS:
        return (2 + case.residual) * size, (3 + (case.residual and case.activation is not None)) * size
    if "pool" in case.op:
        shrunk = math.prod(case.shape[2:]) if case.op == "adaptive_avg_pool2d" else case.arguments[1] ** 2
        return size + size / shrunk, size + size / shrunk
    return (size, 2 * size) if case.op == "cross_entropy" else (2 * size, 3 * size)


def _is_fused(case: Case) -> bool:
    return case.activation is not None or case.residual


def _case(
    op: str,
    shape: tuple[int, ...],
    *arguments: int,
    activation: str | None = None,
    residual: bool = False,
    channels_last: bool = False,
    **settings: Any,
) -> Case:
    words = [op, "x".join(map(str, shape)), "channels-last" * channels_last, "residual" * residual, activation]
    settings |= {"activation": activation, "residual": residual, "channels_last": channels_last}
    return Case(" ".join(filter(None, words)), op=op, shape=shape, arguments=arguments, **settings)


suite = Suite(
    "norm",
    description="Norms in training with a fused residual and activation, pooling, softmax and cross-entropy.",
    inputs=inputs,
    providers={
        "tilewise": Provider(build=ours),
        "eager": Provider(build=eager),
        "liger": Provider(build=liger, needs="liger_kernel", when=lambda c: c.op in _ROW_NORMS and not _is_fused(c)),
        "flag-gems": flag_gems(Provider(build=eager)),
    },
    cases=[
        _case("batch_norm", (32, 64, 112, 112), activation="relu"),
        _case("batch_norm", (32, 256, 56, 56), activation="relu", residual=True),
        _case("batch_norm", (32, 512, 28, 28), activation="relu", residual=True),
        _case("batch_norm", (32, 256, 56, 56), activation="relu", residual=True, channels_last=True, autotune=True),
        _case("batch_norm", (32, 96, 112, 112), activation="relu6", channels_last=True),
        _case("batch_norm", (32, 512, 7, 7), activation="relu", channels_last=True, large=False),
        _case("group_norm", (16, 320, 64, 64), 32, activation="silu"),
        _case("group_norm", (16, 640, 32, 32), 32, activation="silu", channels_last=True),
        _case("layer_norm", (8192, 768), autotune=True),
        _case("layer_norm", (8192, 768), activation="gelu"),
        _case("layer_norm", (100352, 96)),
        _case("rms_norm", (8192, 4096)),
        _case("rms_norm", (8192, 4096), residual=True),
        _case("max_pool2d", (32, 64, 112, 112), 3, 2, 1),
        _case("max_pool2d", (32, 64, 112, 112), 3, 2, 1, channels_last=True),
        _case("avg_pool2d", (32, 128, 56, 56), 2, 2, channels_last=True),
        _case("adaptive_avg_pool2d", (32, 2048, 7, 7), 1, channels_last=True, large=False),
        _case("softmax", (98304, 1024), -1),
        _case("cross_entropy", (8192, 50257), autotune=True),
        _case("cross_entropy", (4096, 30522), dtype=torch.float32),
        _case("batch_norm", (32, 128, 56, 56), activation="relu", role="tune"),
        _case("batch_norm", (32, 144, 56, 56), activation="relu6", channels_last=True, role="tune"),
        _case("layer_norm", (6304, 768), role="tune"),
        _case("rms_norm", (8191, 576), role="tune"),
        _case("cross_entropy", (8192, 49152), role="tune"),
        _case("batch_norm", (4, 32, 6, 6), activation="relu", residual=True, channels_last=True, role="small"),
        _case("layer_norm", (37, 101), activation="gelu", dtype=torch.float32, role="small"),
        _case("group_norm", (2, 16, 6, 6), 4, activation="silu", role="small"),
        _case("max_pool2d", (2, 8, 8, 8), 3, 2, 1, role="small"),
        _case("softmax", (16, 128), -1, role="small"),
        _case("cross_entropy", (16, 101), role="small"),
    ],
    passes=("forward", "forward+backward"),
    bytes=traffic,
    goals=[
        Goal("2x eager where fused", 2, against="eager", where=_is_fused),
        Goal("1.2x the faster of eager and compile", 1.2),
    ],
)
