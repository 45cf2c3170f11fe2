"""Products and convolutions from outside: the user's own, and PyTorch's. Our epilogue follows them."""

import threading
from collections.abc import Callable

import torch

from tilewise.kernels.runtime.replay import entering
from tilewise.kernels.runtime.settings import invalidate, pinnable

# By family, every name that `algorithm=` takes: the function from outside, or None for one of our own.
ALGORITHMS: dict[str, dict[str, Callable[..., object] | None]] = {
    "matmul": dict.fromkeys(["pointer", "few_rows", "persistent", "halves"]),
    "convolution": dict.fromkeys(["implicit", "matrix", "direct", "im2col", "pytorch"]),
}
ALGORITHMS["matmul"]["pytorch"] = lambda a, b, out: torch.mm(a, b, out=out)
_BUILTIN = {family: frozenset(names) for family, names in ALGORITHMS.items()}
_replays: dict[tuple[str, int], bool] = {("pytorch", id(ALGORITHMS["matmul"]["pytorch"])): True}  # by name and function

pinnable("matmul", algorithm=ALGORITHMS["matmul"])
pinnable("convolution", algorithm=ALGORITHMS["convolution"])


class _Running(threading.local):
    names: tuple[str, ...] = ()


_running = _Running()


def register_algorithm(family: str, name: str, function: Callable[..., object], *, replays: bool = False) -> None:
    """Put your own product or convolution under the layers: `with pinned(family, algorithm=name):`.

    For "matmul", `function(a, b, out)` writes a @ b. `a` and `b` have any strides, and `out` is contiguous.

    For "convolution", `function(x, weight, out, stride, padding, dilation, groups)` writes PyTorch's convolution, with
    all three tensors contiguous. The gradients and the transposed convolution reach it as plain convolutions too. It
    may return NotImplemented, and the implicit GEMM then takes that one.

    Bias, residual and activation follow in a pass of ours. The function runs at every call, unless it `replays`, as an
    Op may. Registering a name again replaces its function.
    """
    if family not in ALGORITHMS:
        raise ValueError(f"register_algorithm(): family must be one of {', '.join(ALGORITHMS)}, but got {family!r}")
    if not isinstance(name, str) or not name or not callable(function):
        raise TypeError(
            f"register_algorithm() takes a family, a name and a function, but got {name!r} and {function!r}"
        )
    if name in _BUILTIN[family]:
        raise ValueError(f"register_algorithm(): {name!r} is a built-in algorithm; choose another name")
    ALGORITHMS[family][name] = function
    _replays[name, id(function)] = replays
    invalidate()


def call(name: str, function: Callable[..., object], out: torch.Tensor, *arguments: object) -> bool:
    """Whether the function has taken the job."""
    entering(function, f"the algorithm {name!r}", _replays.get((name, id(function)), False))
    if name in _running.names:
        raise RecursionError(
            f"the algorithm {name!r} calls a Tilewise operator, which comes back to it. Put that call inside "
            'pinned(..., algorithm=...) with a built-in name, such as "pointer" or "implicit"'
        )
    _running.names += (name,)
    try:
        returned = function(*arguments)
    finally:
        _running.names = _running.names[:-1]
    if isinstance(returned, torch.Tensor) and returned is not out:
        raise TypeError(f"the algorithm {name!r} returned a new tensor, which nothing would use: write into out")
    return returned is not NotImplemented
