"""Products and convolutions from outside: the user's own, and PyTorch's."""

import inspect
from collections.abc import Callable, Collection
from typing import NamedTuple

import torch

from tilewise.kernels.runtime.launch import local
from tilewise.kernels.runtime.patching import assigned
from tilewise.kernels.runtime.replay import entering
from tilewise.kernels.runtime.settings import invalidate, pinnable

# What a matrix product is for: one of a linear layer's three, or any of a convolution that runs as a product.
ROLES = ("forward", "input gradient", "weight gradient", "convolution")
_KEYWORDS = {"matmul": ("role", "epilogue", "workspace"), "convolution": ()}


class Terms(NamedTuple):
    """What a function was registered with."""

    replays: bool = False
    roles: tuple[str, ...] = ROLES
    keywords: tuple[str, ...] = ()  # the keyword-only parameters that it asks for


# By family, every name that `algorithm=` takes: the function from outside, or None for one of our own.
ALGORITHMS: dict[str, dict[str, Callable[..., object] | None]] = {
    "matmul": dict.fromkeys(["pointer", "few_rows", "persistent", "halves"]),
    "convolution": dict.fromkeys(["implicit", "matrix", "direct", "im2col", "pytorch"]),
}
ALGORITHMS["matmul"]["pytorch"] = lambda a, b, out: torch.mm(a, b, out=out)
_BUILTIN = {family: frozenset(names) for family, names in ALGORITHMS.items()}
_terms = {("pytorch", id(ALGORITHMS["matmul"]["pytorch"])): Terms(replays=True)}  # by name and function

pinnable("matmul", algorithm=ALGORITHMS["matmul"])
pinnable("convolution", algorithm=ALGORITHMS["convolution"])


def register_algorithm(
    family: str, name: str, function: Callable[..., object], *, replays: bool = False, roles: Collection[str] = ROLES
) -> None:
    """Put your own product or convolution under the layers: `with pinned(family, algorithm=name):`.

    For "matmul", `function(a, b, out)` writes a @ b. `a` and `b` have any strides, and `out` is contiguous. It gets
    the products of these `roles`. By keyword-only parameters without defaults, it may ask for each product's `role`,
    for a `workspace`, and in the place of `out` for the `epilogue`, which its kernel then hands to `kernels.finish`.

    For "convolution", `function(x, weight, out, stride, padding, dilation, groups)` writes PyTorch's convolution, with
    all three tensors contiguous. The gradients and the transposed convolution reach it as plain convolutions too.

    After a function that writes `out`, bias, residual and activation follow in a pass of ours. If it returns
    NotImplemented, our kernel takes that call. It runs at every call, unless it `replays`, as an Op may. Registering a
    name again replaces its function.
    """
    if family not in ALGORITHMS:
        raise ValueError(f"register_algorithm(): family must be one of {', '.join(ALGORITHMS)}, but got {family!r}")
    if not isinstance(name, str) or not name or not callable(function):
        raise TypeError(
            f"register_algorithm() takes a family, a name and a function, but got {name!r} and {function!r}"
        )
    if name in _BUILTIN[family]:
        raise ValueError(f"register_algorithm(): {name!r} is a built-in algorithm; choose another name")
    roles = (roles,) if isinstance(roles, str) else tuple(roles)
    if not set(roles) <= set(ROLES) or (family != "matmul" and roles != ROLES):
        raise ValueError(f'register_algorithm(): only "matmul" has roles, which are {ROLES}, but got {roles}')
    _terms[name, id(function)] = Terms(replays, roles, _keywords_of(function, _KEYWORDS[family]))
    ALGORITHMS[family][name] = function
    invalidate()


def _keywords_of(function: Callable[..., object], known: tuple[str, ...]) -> tuple[str, ...]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # it is written in C
        return ()
    keywords = tuple(p.name for p in parameters if p.kind is p.KEYWORD_ONLY and p.default is p.empty)
    if unknown := set(keywords) - set(known):
        raise TypeError(
            f"register_algorithm(): the function asks for {min(unknown)}=, but can only get: "
            f"{', '.join(known) or 'no keywords'}"
        )
    return keywords


def terms_of(name: str, function: Callable[..., object]) -> Terms:
    return _terms.get((name, id(function)), Terms())


def call(name: str, function: Callable[..., object], out: torch.Tensor, *arguments: object, **offered: object) -> bool:
    """Whether the function has taken the job. It gets those of the `offered` keywords that it asks for."""
    terms = terms_of(name, function)
    entering(function, f"the algorithm {name!r}", terms.replays)
    if name in local.algorithms:
        raise RecursionError(
            f"the algorithm {name!r} calls a Tilewise operator, which comes back to it. Put that call inside "
            'pinned(..., algorithm=...) with a built-in name, such as "pointer" or "implicit"'
        )
    with assigned(local, "algorithms", (*local.algorithms, name)):
        returned = function(*arguments, **{keyword: offered[keyword] for keyword in terms.keywords})
    if isinstance(returned, torch.Tensor) and returned is not out:
        raise TypeError(f"the algorithm {name!r} returned a new tensor, which nothing would use: write into out")
    return returned is not NotImplemented
