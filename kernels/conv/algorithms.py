"""Which algorithm runs an operation: a pure function of its shapes and strides, unless one is named or measured."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from tilewise.kernels.blocks.epilogue import Epilogue
from tilewise.kernels.conv import im2col, outside
from tilewise.kernels.conv.geometry import Geometry
from tilewise.kernels.conv.implicit import launcher as implicit
from tilewise.kernels.conv.operation import Operation
from tilewise.kernels.conv.sliding import launcher as sliding
from tilewise.kernels.conv.tapwise import launcher as tapwise
from tilewise.kernels.runtime import Target, fallbacks, pins, target_of
from tilewise.kernels.runtime.algorithms import ALGORITHMS
from tilewise.kernels.runtime.tuning import Family, lookup, may_answer

Algorithm = Literal["implicit", "matrix", "direct", "im2col", "pytorch"]

# None of these has been measured. They count the channels of one group.
_DIRECT_CHANNELS = 2  # on the narrower side. The narrowest tensor-core tile has 16 columns and loads 4 channels
_TUNED_DIRECT_CHANNELS = 8  # up to so many, the tuner also tries "direct"
_COL2IM_WIDTH, _COL2IM_DEPTH = 4, 20  # at most so many in the target, from at least so many in the source


def named(algorithm: str | None) -> str | None:
    """The layer's own algorithm, or else the pinned one."""
    return pins("convolution").get("algorithm") if algorithm is None else algorithm


def check(algorithm: str | None, weight_shape: Sequence[int], geometry: Geometry) -> None:
    """Raise if `algorithm` cannot serve this convolution and its gradients. `weight_shape` is PyTorch's."""
    if algorithm is None:
        return
    op, kernel = geometry.name, tuple(weight_shape[2:])
    if not isinstance(algorithm, str) or algorithm not in ALGORITHMS["convolution"]:
        known = ALGORITHMS["convolution"]
        raise ValueError(f"{op}(): algorithm must be None or one of {', '.join(known)}, but got {algorithm!r}")
    if algorithm in ("matrix", "im2col") and geometry.groups != 1:
        raise ValueError(
            f"{op}(): algorithm={algorithm!r} is one matrix product, so it needs groups=1, but got "
            f"groups={geometry.groups}; use 'implicit' or 'direct'"
        )
    if algorithm == "matrix" and not is_patchwise(kernel, geometry):
        raise ValueError(
            f"{op}(): algorithm='matrix' needs windows that do not overlap and no padding, but got kernel size "
            f"{kernel}, stride {geometry.stride}, dilation {geometry.dilation} and padding {geometry.before}; "
            "use 'im2col' or 'implicit'"
        )


def is_patchwise(kernel: Sequence[int], geometry: Geometry) -> bool:
    """Whether no pixel is read twice, so that the im2col matrix is no larger than the input."""
    rows = zip(kernel, *geometry.per_axis, strict=True)
    return all((k - 1) * d < s and before == 0 and after <= 0 for k, s, before, after, d in rows)


def choose(operation: Operation, source: Tensor) -> Algorithm:
    """The algorithm where none is named or measured."""
    geometry = operation.geometry
    if geometry.groups > 1 and min(operation.depth, operation.width) <= _DIRECT_CHANNELS:
        return "direct"
    if source.element_size() == 2 and not target_of(source).has_tensor_cores:
        return "pytorch"
    if geometry.groups > 1:
        return "implicit"
    if operation.is_pointwise:
        return "matrix" if implicit.as_planes(operation, source) is None else "implicit"
    if geometry.transposed:
        # To few channels, a product reads the source once, where the implicit GEMM reads it for every tap.
        return "im2col" if operation.width <= _COL2IM_WIDTH and operation.depth >= _COL2IM_DEPTH else "implicit"
    # Cutting patches costs the same pass as repacking does, and leaves a plain matrix.
    has_patches = operation.taps > 1 and is_patchwise(operation.kernel, geometry)
    return "matrix" if has_patches and not implicit.is_packed(source) else "implicit"


class Problem(NamedTuple):
    source: tuple[int, ...]
    weight: tuple[int, ...]
    groups: int
    dtype: torch.dtype
    tf32: bool
    form: str


class Choice(NamedTuple):
    algorithm: Algorithm


def alternatives(problem: Problem, target: Target) -> list[Choice]:
    """What the tuner tries beside PyTorch. "matrix" is "im2col" by another name."""
    out, *_, channels = problem.weight
    if channels == 1 and out == problem.groups:
        return []  # depthwise: the saved mask is packed for the direct kernels
    found = [Choice("implicit")]
    if problem.groups == 1:
        found.append(Choice("im2col"))
    if min(out // problem.groups, channels) <= _TUNED_DIRECT_CHANNELS:
        found.append(Choice("direct"))
    return found if len(found) > 1 else []


FAMILY = Family("convolution", alternatives, lambda problem: "source", races_pytorch=True)


def _best(operation: Operation, source: Tensor, epilogue: Epilogue | None) -> Algorithm:
    """The measured winner, or else the rules' choice. A weight gradient has no epilogue."""
    form, groups = operation.form(epilogue, source), operation.geometry.groups
    problem = Problem(tuple(source.shape), operation.weight_shape, groups, source.dtype, operation.tf32, form)
    winner = lookup(FAMILY, problem, source)
    return winner.algorithm if winner else choose(operation, source)


def for_backward(adjoint: Operation, algorithm: str | None, dy: Tensor, to_dx: Epilogue | None) -> str:
    """The algorithm that dy is prepared for. Tuning matters only where it takes dx from the direct kernels."""
    if name := named(algorithm):
        return name
    chosen = choose(adjoint, dy)
    may_be_tuned = chosen == "direct" and to_dx is not None and may_answer(dy)
    return "pytorch" if may_be_tuned and _best(adjoint, dy, to_dx) == "pytorch" else chosen


def convolve(operation: Operation, algorithm: str | None, source: Tensor, weight: Tensor, epilogue: Epilogue) -> None:
    with operation.workspace.frame():
        _launcher(operation, algorithm, source, epilogue).convolve(operation, source, weight, epilogue)


def weight_gradient(
    operation: Operation, algorithm: str | None, x: Tensor, dy: Tensor, dw: Tensor, accumulate: bool
) -> None:
    """For a transposed convolution, input and result change roles."""
    if operation.geometry.transposed:
        operation, x, dy = operation._replace(geometry=operation.geometry._replace(transposed=False)), dy, x
    with operation.workspace.frame():
        _launcher(operation, algorithm, x, None).weight_gradient(operation, x, dy, dw, accumulate)


def _launcher(operation: Operation, algorithm: str | None, source: Tensor, epilogue: Epilogue | None) -> Any:
    """The module or object whose `convolve` and `weight_gradient` run the named algorithm, or else the best."""
    name = named(algorithm) or _best(operation, source, epilogue)
    if name == "direct":
        return sliding if sliding.serves(operation, source.dtype) else tapwise
    if name == "pytorch":
        fallbacks.note(fallbacks.PyTorchAlgorithm())
        return outside.PyTorch()
    return {"implicit": implicit, "matrix": im2col, "im2col": im2col}.get(name) or outside.Registered(name)
