"""Telling a wrong result from a rounded one, against float64. How accurate a right one is, the report shows."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tilewise.benchmarks.declare import Pass
from tilewise.benchmarks.report.results import Row
from tilewise.benchmarks.run.workload import Contender, Inputs, Outputs, differentiable, flatten


class Error(NamedTuple):
    """A tensor's difference from the exact one, relative to the exact one's size, in two norms."""

    largest: float  # in the maximum norm, which shows a single wrong element
    overall: float  # in the Euclidean norm, which stays small if rounding moves a few elements across a kink


def errors(found: Outputs, exact: Outputs) -> list[Error]:
    """The error of each result and gradient. None stands for a gradient of zeros."""
    if len(found) != len(exact):
        raise ValueError(f"it gave {len(found)} results and gradients, but the reference gave {len(exact)}")
    sizes = [_norms(None if y is None else y.double().nan_to_num(0, 0, 0)) for y in exact]
    top = max(sizes, default=Error(0.0, 0.0))
    # A gradient that cancels exactly, such as that of a bias before a batch norm, is rounding noise throughout.
    scales = [size if size.largest > 1e-9 * top.largest else top for size in sizes]
    distances = [_norms(_difference(x, y)) for x, y in zip(found, exact, strict=True)]
    return [
        Error(distance.largest / (scale.largest or 1.0), distance.overall / (scale.overall or 1.0))
        for distance, scale in zip(distances, scales, strict=True)
    ]


def _difference(x: Tensor | None, y: Tensor | None) -> Tensor | None:
    if x is None or y is None:
        return y if x is None else x
    if x.shape != y.shape:
        raise ValueError(f"it gave the shape {tuple(x.shape)}, but the reference gave {tuple(y.shape)}")
    x, y = x.double(), y.double()
    return (x - y).masked_fill_((x == y) | (x.isnan() & y.isnan()), 0)


def _norms(x: Tensor | None) -> Error:
    if x is None or not x.numel():
        return Error(0.0, 0.0)
    norms = (float(torch.linalg.vector_norm(x.detach().double(), order)) for order in (math.inf, 2))
    return Error(*(math.inf if math.isnan(norm) else norm for norm in norms))


def _rounding(*dtypes: torch.dtype) -> float:
    """An error that keeps 60% of the narrowest format's bits. TF32 in the place of float32 exceeds it."""
    return max(((torch.finfo(dtype).eps / 2) ** 0.6 for dtype in dtypes if dtype.is_floating_point), default=0.0)


class Judge:
    """Holds the float64 results of one pass, and how far from them a right provider may be.

    Rounding can put a value on either side of a kink, such as ReLU's at 0, and the gradients then differ by whole
    terms. So where a result comes straight from a kink, `inputs` has no upstream gradient close to it. Kinks further
    inside are handled by judging the overall error too.
    """

    def __init__(self, eager: Contender, pass_: Pass, inputs: Inputs) -> None:
        suite, case = eager.suite, eager.case
        self.tolerance = case.tolerance
        oracle = Contender(suite, case, suite.oracle, eager.device) if suite.reference else eager
        tolerances = [suite.provider(name).tolerance for name in suite.providers]
        kinks = _Kinks(margin=max(_rounding(case.dtype), case.tolerance, *tolerances) / 2)
        with oracle.active(pass_):
            self.inputs, self.exact = _away_from_kinks(oracle, pass_, inputs, kinks)
        with eager.active(pass_):
            found = flatten(eager.prepare(pass_, self.inputs.copy())())
        floors = [_rounding(case.dtype, case.dtype if y is None else y.dtype) for y in found]
        self.limits = [_limit(error, floor) for error, floor in zip(errors(found, self.exact), floors, strict=True)]
        # In 16 bits eager crosses many inner kinks, so its error already covers them. In float32 it may cross none,
        # so the oracle runs again with every value near a kink moved across it.
        if case.dtype.itemsize > 2 and kinks.near:
            with oracle.active(pass_):
                with _Kinks(kinks.margin, crossing=True):
                    backward = oracle.prepare("backward", self.inputs.double())
                crossed = errors(flatten(backward()), self.exact)
            self.limits = [Error(*map(max, *pair)) for pair in zip(self.limits, crossed, strict=True)]

    def accepts(self, row: Row, found: Outputs, tolerance: float) -> bool:
        """Notes the error in `row`, and why it is wrong if it is."""
        try:
            distances = errors(found, self.exact)
        except ValueError as error:
            row.status, row.message = "wrong", str(error)
            return False
        worst = max((distance.largest for distance in distances), default=0.0)
        row.error = float(f"{worst:.4g}") if worst < 1e50 else None
        for i, (distance, limits) in enumerate(zip(distances, self.limits, strict=True)):
            for value, limit in zip(distance, limits, strict=True):
                if value > (limit := max(limit, self.tolerance, tolerance)):
                    problem = f"an error of {value:.2g}, over {limit:.2g}" if value < math.inf else "NaN or inf"
                    row.status, row.message = "wrong", f"tensor {i} of the results and gradients has {problem}"
                    return False
        if unchecked := sum(limit.overall >= 1 for limit in self.limits):
            row.message = f"{unchecked} of {len(self.limits)} tensors could not be checked: rounding swamps eager's too"
        return True


def _limit(eager: Error, floor: float) -> Error:
    """Four times eager's error. Where that is large the overall limit is less, or zeros (error 1) would pass."""
    largest, overall = (error if error < math.inf else 0.0 for error in eager)
    return Error(max(4 * largest, floor), max(min(4 * overall, 0.25 + 1.5 * overall), floor))


def _away_from_kinks(oracle: Contender, pass_: Pass, inputs: Inputs, kinks: "_Kinks") -> tuple[Inputs, Outputs]:
    """The inputs to check with, and their exact results and gradients. `kinks.near` is left with the inner kinks."""
    exact = inputs.double()
    if pass_ == "forward":
        return inputs, flatten(oracle.prepare(pass_, exact)())
    with kinks:
        result = oracle.function(*exact.arguments)
    grads = [
        dy.clone().masked_fill_(kinks.near.pop(y), 0) if y in kinks.near else dy
        for y, dy in zip(differentiable(result), inputs.grad_outputs, strict=True)
    ]
    gradients = torch.autograd.grad(
        differentiable(result), exact.leaves, [dy.double() for dy in grads], allow_unused=True
    )
    return inputs._replace(grad_outputs=tuple(grads)), flatten((result, gradients))


# Where each function's derivative jumps. The bounded ones take those places as arguments.
_KINKS = {
    **dict.fromkeys(("relu", "leaky_relu", "prelu", "elu", "selu", "abs"), (0,)),
    **dict.fromkeys(("hardswish", "hardsigmoid"), (-3, 3)),
    "relu6": (0, 6),
}
_BOUNDED = ("hardtanh", "threshold", "clamp", "clamp_min", "clamp_max", "clip")


class _Kinks(TorchFunctionMode):
    """Finds the computed values that lie within `margin` of a kink, relative to their tensor's largest."""

    def __init__(self, margin: float, crossing: bool = False) -> None:
        super().__init__()
        self.margin, self.crossing = margin, crossing  # with `crossing`, they are moved to its other side
        self.near: dict[object, Tensor] = {}  # masks, by the function's result

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").strip("_")
        bounds = [value for value in (*args, *kwargs.values()) if isinstance(value, int | float)]
        places = [bound for bound in bounds if type(bound) is not bool] if name in _BOUNDED else _KINKS.get(name, ())
        if not (places and args and isinstance(x := args[0], Tensor) and x.grad_fn and x.numel()):
            return func(*args, **kwargs)  # an input, which has no grad_fn, is the same for everyone
        values = x.detach()
        near, reach = torch.zeros_like(values, dtype=torch.bool), self.margin * values.abs().max()
        for place in places:
            close = (values - place).abs() < reach
            near |= close
            if self.crossing:
                values.data[close] = 2 * place - values[close]
        result = func(*args, **kwargs)
        if near.any():
            self.near[result] = near
        return result
