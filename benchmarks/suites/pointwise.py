"""Operators that only memory limits: every registered activation, gated ones, add, multiply and autocast's cast."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import tilewise
from tilewise.benchmarks.declare import Case, Goal, Provider, Suite, flag_gems
from tilewise.kernels.cast.op import Cast
from tilewise.nn import functional as F

_BINARY: dict[str, Callable[..., Tensor]] = {"add": torch.add, "multiply": torch.mul}
_LIGER = {"gated silu": "swiglu.LigerSiLUMulFunction", "gated gelu_tanh": "geglu.LigerGELUMulFunction"}


def ours(case: Case) -> Callable[..., Tensor]:
    if case.op == "cast":
        return Cast(torch.bfloat16).run
    if case.op in _BINARY:
        return getattr(tilewise, case.op)
    return partial(F.gated if _is_gated(case) else F.activate, activation=_activation(case))


def eager(case: Case) -> Callable[..., Tensor]:
    if case.op == "cast":
        return Tensor.bfloat16
    if case.op in _BINARY:
        return _BINARY[case.op]
    reference = _activation(case).reference
    return (lambda gate, up: reference(gate) * up) if _is_gated(case) else reference


def liger(case: Case) -> Callable[..., Tensor]:
    module, name = _LIGER[case.op].split(".")
    return getattr(importlib.import_module(f"liger_kernel.ops.{module}"), name).apply


def inputs(case: Case) -> list[Tensor]:
    return [case.randn(case.rows, case.width) for _ in range(2 if case.op in _BINARY or _is_gated(case) else 1)]


def traffic(case: Case) -> tuple[float, float]:
    """Whole tensors read and written, and for backward the least that any method must."""
    if case.op == "cast":
        streams = 1 + 2 / case.dtype.itemsize, 0.0
    elif case.op in _BINARY or _is_gated(case):
        streams = 3, 0.0 if case.op == "add" else 5.0  # a sum hands its gradient on as it is
    else:
        streams = 2, 2 + (1 / (8 * case.dtype.itemsize) if _activation(case).saves == "mask" else 1)
    size = case.rows * case.width * case.dtype.itemsize
    return streams[0] * size, streams[1] * size


def _is_gated(case: Case) -> bool:
    return case.op.startswith("gated ")


def _activation(case: Case) -> tilewise.Activation:
    return tilewise.registered_activations()[case.op.removeprefix("gated ")]


def _case(op: str, rows: int, width: int, **settings: Any) -> Case:
    passes = ("forward",) if op in ("add", "cast") else ()
    return Case(f"{op} {rows}x{width}", op=op, rows=rows, width=width, **{"passes": passes, **settings})


_OPS = [*tilewise.registered_activations(), *_LIGER, *_BINARY]

suite = Suite(
    "pointwise",
    description="Activations, gated activations, add, multiply and a cast to bfloat16. Cases are rows x width.",
    inputs=inputs,
    providers={
        "tilewise": Provider(build=ours),
        "eager": Provider(build=eager),
        "liger": Provider(build=liger, needs="liger_kernel", when=lambda case: case.op in _LIGER),
        "flag-gems": flag_gems(Provider(build=eager)),
    },
    cases=[
        *(_case(op, 8192, 11008, autotune=op in ("relu", "gelu", "gated silu")) for op in _OPS),
        _case("gelu", 8192, 3072, dtype=torch.float32),
        _case("cast", 8192, 3072, dtype=torch.float32),
        _case("silu", 4097, 1001, large=False),
        _case("relu", 32, 768, large=False),
        *(_case(op, 100352, 384, role="tune") for op in ("relu", "gelu", "tanh", "gated silu", *_BINARY)),
        _case("gelu", 777, 333, role="tune", large=False),
        *(_case(op, 64, 128, role="small") for op in ("relu", "gelu", "tanh", "gated silu", *_BINARY)),
        _case("silu", 37, 101, role="small", dtype=torch.float32),
    ],
    passes=("forward", "backward"),
    bytes=traffic,
    goals=[
        Goal("forward at 90% of copy bandwidth", 0.9, against="copy", pass_="forward"),
        Goal("backward at 90% of copy bandwidth", 0.9, against="copy", pass_="backward"),
        Goal("ReLU backward 1.3x eager", 1.3, against="eager", where=lambda case: case.op == "relu"),
        Goal("ReLU saves 1/16 of eager's bytes", 16, against="eager", of="saved", where=lambda case: case.op == "relu"),
    ],
)
