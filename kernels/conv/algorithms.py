"""Which algorithm runs an operation: a pure function of its shapes and strides, unless one is named or measured."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from tilewise.kernels.blocks.epilogue import Epilogue
from tilewise.kernels.conv import direct, outside
from tilewise.kernels.conv.geometry import Geometry
from tilewise.kernels.conv.im2col import launcher as im2col
from tilewise.kernels.conv.implicit import launcher as implicit
from tilewise.kernels.conv.implicit import tiles
from tilewise.kernels.conv.operation import Operation
from tilewise.kernels.runtime import Target, fallbacks, pins, target_of
from tilewise.kernels.runtime.algorithms import ALGORITHMS
from tilewise.kernels.runtime.tuning import Family, lookup, may_answer

Algorithm = Literal["implicit", "matrix", "direct", "im2col", "pytorch"]
_BUILTIN = {"implicit": implicit, "matrix": im2col, "direct": direct, "im2col": im2col, "pytorch": outside.PyTorch()}


def named(algorithm: str | None) -> str | None:
    """The layer's own algorithm, or else the pinned one."""
    return pins("convolution").get("algorithm") if algorithm is None else algorithm


def is_ours(algorithm: str) -> bool:
    return algorithm in _BUILTIN and algorithm != "pytorch"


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
    """`source` is what the operation gathers from: x, or dy for the input gradient."""
    geometry = operation.geometry
    # The narrowest tensor-core tile has 16 columns and loads 4 channels.
    if geometry.groups > 1 and min(operation.depth, operation.width) <= 2:
        return "direct"
    if source.element_size() == 2 and not target_of(source).has_tensor_cores:
        return "pytorch"
    if geometry.groups > 1:
        return "implicit"
    if operation.is_pointwise:
        return "matrix" if implicit.as_planes(operation, source) is None else "implicit"
    if geometry.transposed:
        # To few channels, a product reads the source once, where the implicit GEMM reads it for every tap.
        return "im2col" if operation.width <= 4 < operation.depth // 4 else "implicit"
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
    is_narrow = min(out // problem.groups, channels) <= 8
    found = [Choice("implicit")]
    if problem.groups == 1:
        found.append(Choice("im2col"))
    if is_narrow:
        found.append(Choice("direct"))
    return found if len(found) > 1 else []


FAMILY = Family("convolution", alternatives, lambda problem: "source", races_pytorch=True)


def _best(operation: Operation, source: Tensor, epilogue: Epilogue | None) -> Algorithm:
    """The measured winner, or else the rules' choice. A weight gradient has no epilogue."""
    form, tf32 = tiles.form(operation, epilogue, source), operation.tf32 and source.dtype == torch.float32
    problem = Problem(tuple(source.shape), operation.weight_shape, operation.geometry.groups, source.dtype, tf32, form)
    winner = lookup(FAMILY, problem, source)
    return winner.algorithm if winner else choose(operation, source)


def is_left_to_pytorch(operation: Operation, source: Tensor, epilogue: Epilogue | None) -> bool:
    """Whether the tuner has found PyTorch's convolution faster."""
    return epilogue is not None and may_answer(source) and _best(operation, source, epilogue) == "pytorch"


def _runner(algorithm: str) -> Any:
    """What has the algorithm's `convolve` and `weight_gradient`."""
    if algorithm == "pytorch":
        fallbacks.note(fallbacks.PyTorchAlgorithm())
    return _BUILTIN.get(algorithm) or outside.Registered(algorithm)


def convolve(operation: Operation, algorithm: str | None, source: Tensor, weight: Tensor, epilogue: Epilogue) -> None:
    with operation.workspace.frame():
        _runner(named(algorithm) or _best(operation, source, epilogue)).convolve(operation, source, weight, epilogue)


def weight_gradient(
    operation: Operation, algorithm: str | None, x: Tensor, dy: Tensor, dw: Tensor, accumulate: bool
) -> None:
    """For a transposed convolution, input and result change roles."""
    if operation.geometry.transposed:
        operation, x, dy = operation._replace(geometry=operation.geometry._replace(transposed=False)), dy, x
    with operation.workspace.frame():
        _runner(named(algorithm) or _best(operation, x, None)).weight_gradient(operation, x, dy, dw, accumulate)
