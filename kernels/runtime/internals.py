"""The private parts of PyTorch that Tilewise relies on, under names of its own."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeGuard, TypeVar

import torch
from torch import Tensor
from torch._C._dynamo import guards
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.nn._reduction import legacy_get_string as legacy_reduction
from torch.nn.functional import _get_softmax_dim as implicit_softmax_dim  # type: ignore[attr-defined]
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode_stack

__all__ = ["implicit_softmax_dim", "legacy_reduction"]

F = TypeVar("F", bound=Callable[..., object])

any_autocast = torch._C._is_any_autocast_enabled
any_requires_grad = torch._C._any_requires_grad  # type: ignore[attr-defined]
below_autograd = torch._C._AutoDispatchBelowAutograd
cast_operator = torch.ops.aten._to_copy.default
count_dispatch_modes = torch._C._len_torch_dispatch_stack
disable_dynamo = torch._disable_dynamo
efficient_attention = torch.ops.aten._scaled_dot_product_efficient_attention
empty_on_current_gpu = guards._empty_strided_cuda  # type: ignore[attr-defined]
log_api_usage = torch._C._log_api_usage_once
is_profiling = torch._C._autograd._profiler_enabled
profiler_range = torch._C._profiler._RecordFunctionFast
unwatched: Callable[[], AbstractContextManager[None]] = torch._C._DisableTorchDispatch
unwatched_by_modes = _disable_current_modes
without_autocast = torch._C._DisableAutocast
without_torch_function = torch._C.DisableTorchFunction


class Observer(TorchDispatchMode):
    """A dispatch mode that sees inside Ops. Any other mode sees each Op as one `tilewise::` operator."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import torch._dynamo, which takes seconds

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Dynamo captures a converted model as it would without this mode


def is_watched() -> bool:
    """Whether a dispatch mode, such as a tracer or a FLOP counter, expects to see every operator."""
    return count_dispatch_modes() > 0 and not all(isinstance(m, Observer) for m in _get_current_dispatch_mode_stack())


def has_function_mode() -> bool:
    """Whether a `TorchFunctionMode` does more than set the default device."""
    modes = _get_current_function_mode_stack() if torch._C._len_torch_function_stack() else ()
    return not all(isinstance(mode, DeviceContext) for mode in modes)


def is_fake(x: object) -> TypeGuard[Tensor]:
    """Whether x is a tracer's stand-in, which has no memory."""
    return isinstance(x, FakeTensor | FunctionalTensor)


def hint_of(number: Any) -> Any:
    """A symbolic number's value in the traced example, which does not tie the graph to it."""
    return number.node.hint if isinstance(number, torch.SymInt | torch.SymFloat) else number


def is_known(condition: Any) -> bool:
    """A comparison of sizes, which counts as false if a traced one depends on a tensor's values."""
    if type(condition) is bool and not torch.compiler.is_dynamo_compiling():
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # which imports sympy

    return guard_or_false(condition)


def fake_mode() -> FakeTensorMode:
    """A fake-tensor mode in which `item()` gives a symbol, and does not raise."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv  # which imports sympy

    return FakeTensorMode(shape_env=ShapeEnv())


def fake_like(x: Tensor, device: torch.device | str) -> Tensor:
    """A tensor of x's shape and dtype, with plain sizes. It is fake under `fake_mode`."""
    return torch.empty([hint_of(size) for size in x.shape], dtype=x.dtype, device=device)


@contextmanager
def as_fresh_thread() -> Iterator[None]:
    """No mode watches the block, and no dispatch key is switched off as it is inside an operator."""
    nothing = torch._C.DispatchKeySet(torch._C.DispatchKey.Undefined)
    autocast = nothing.add(torch._C.DispatchKey.AutocastCPU).add(torch._C.DispatchKey.AutocastCUDA)
    defaults = nothing.add(torch._C.DispatchKey.BackendSelect).add(torch._C.DispatchKey.ADInplaceOrView)
    with _disable_current_modes(), torch._C._ForceDispatchKeyGuard(defaults, autocast):  # type: ignore[attr-defined]
        yield


def is_transforming() -> bool:
    """Whether `torch.func`, forward-mode differentiation or `torch.jit.trace` is at work."""
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        return True
    return not torch.compiler.is_compiling() and torch._C._is_tracing()


def memory_holds_values(x: Tensor) -> bool:
    return not (x.is_neg() or x._is_zerotensor()) and torch._C._has_storage(x)


def overlaps_itself(x: Tensor) -> bool:
    return not x.is_contiguous() and torch._debug_has_internal_overlap(x) == 1


def base_of(x: Tensor) -> Tensor | None:
    """The tensor that x is a view of."""
    return x._base


def is_read_only_view(x: Tensor) -> bool:
    """Whether autograd forbids writing to x, as it does for the results of `split`."""
    autograd = torch._C._autograd
    return x._base is not None and autograd._get_creation_meta(x) != autograd.CreationMeta.DEFAULT  # type: ignore[attr-defined]


def autocasts_on_cuda(operator: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{operator}", "AutocastCUDA")


def tensor_guard(tensors: Sequence[Tensor], layouts: Sequence[Sequence[Sequence[int | None]]]) -> Callable[..., bool]:
    """One C call that tells whether other tensors are like these, and distinct. In a layout, None is any number.

    It compares their types, dtypes, devices, shapes, strides and `requires_grad`, and their dispatch keys under
    this thread's state: so it also notices autocast, inference mode, dispatch modes, tracers and `torch.func`.
    """
    sizes, strides = [list(shape) for shape, _ in layouts], [list(steps) for _, steps in layouts]
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check  # type: ignore[attr-defined, arg-type]


def gpu_state() -> tuple[Callable[[], int], Callable[[int], int]]:
    """Functions for the current device, and for a device's current stream. CPU builds lack them."""
    return torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Tensor | tuple[Tensor | None, ...]]:
    """`function.apply` without PyTorch's Python wrappers of it and of `backward`, whose features we do not use."""
    function._backward_cls.apply = function.backward  # type: ignore[attr-defined]
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def assume_constant_result(function: F) -> F:
    """As `torch.compiler.assume_constant_result`, without importing Dynamo, which takes seconds."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def unregister(library: torch.library.Library) -> None:
    library._destroy()
