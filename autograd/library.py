"""Showing launchers to `torch.compile`.

A custom operator costs about 10 us a call, so eager code calls launchers directly, and only a trace goes
through `torch.library`.
"""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from tilewise.kernels.activation import Activation
from tilewise.kernels.activation.definition import named

F = TypeVar("F", bound=Callable[..., tuple[Tensor | None, ...]])

# An operator's list of results cannot hold None, so an empty tensor of this unlikely rank stands for it.
_ABSENT = (0,) * 9


def opaque(name: str, fake: Callable[..., tuple[Tensor | None, ...]]) -> Callable[[F], F]:
    """Make a function one operator, `tilewise::name`, in compiled graphs.

    The function has annotated positional parameters, of the types that `torch.library` knows or `Activation`.
    It changes none of them, and returns a tuple of fresh tensors and Nones. `fake` takes the same arguments,
    checks them, and allocates the same results; its sizes may be symbolic.
    """

    def decorate(function: F) -> F:
        parameters = list(inspect.signature(function).parameters.values())
        is_activation = [p.annotation in (Activation, Activation | None) for p in parameters]

        def as_operator(body: Callable[..., tuple[Tensor | None, ...]]) -> Any:
            def operator(*flat: Any) -> list[Tensor]:
                rest = iter(flat)
                arguments = [_restore(next(rest), next(rest)) if is_one else next(rest) for is_one in is_activation]
                like = next(value for value in flat if isinstance(value, Tensor))
                return [like.new_empty(_ABSENT) if result is None else result for result in body(*arguments)]

            return operator

        flattened = []
        for parameter, is_one in zip(parameters, is_activation, strict=True):
            if is_one:
                flattened.append(parameter.replace(annotation=str))
                flattened.append(parameter.replace(name=f"{parameter.name}_values", annotation=list[float]))
            else:
                flattened.append(parameter)
        real = as_operator(function)
        real.__signature__ = inspect.Signature(flattened, return_annotation=list[Tensor])
        torch.library.custom_op(f"tilewise::{name}", real, mutates_args=()).register_fake(as_operator(fake))
        overload = getattr(torch.ops.tilewise, name).default

        def call(*arguments: Any) -> tuple[Tensor | None, ...]:
            if not torch.compiler.is_compiling():
                return function(*arguments)
            flat: list[Any] = []
            for value, is_one in zip(arguments, is_activation, strict=True):
                if not is_one:
                    flat.append(value)
                else:
                    flat += ("", []) if value is None else (f"{value.saves}:{value.name}", list(value.values))
            return tuple(None if _is_absent(result) else result for result in overload(*flat))

        return call  # type: ignore[return-value]

    return decorate


def _is_absent(result: Tensor) -> bool:
    return result.dim() == len(_ABSENT) and tuple(result.shape) == _ABSENT


def _restore(label: str, values: list[float]) -> Activation | None:
    """The label also holds what the activation saves, which shapes the results and so must key Inductor's cache."""
    if not label:
        return None
    activation = named(label.partition(":")[2])
    return activation.with_(**dict(zip(activation.parameters, values, strict=True))) if values else activation
