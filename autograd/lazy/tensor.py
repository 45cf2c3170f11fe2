"""The lazy tensor of eager code: Zero or One, with a shape, strides, a dtype and a device, but no memory.

A tensor and its views share one `Cell`. An operator that reads their elements gets a plain tensor over the cell's
memory, and they stay constants. Once anything may write there, each moves onto that memory at its own next use. From
then on it is a dense tensor in all but its Python type, so writes, aliasing and changes of shape are PyTorch's own.
"""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.reduction import ForkingPickler
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.multiprocessing.reductions import reduce_tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from tilewise.autograd.lazy import addresses, rules
from tilewise.autograd.lazy.cell import Cell
from tilewise.autograd.lazy.layouts import LAYOUTS, Layout, as_dense, like
from tilewise.autograd.lazy.operators import (
    COMPOSITE,
    SHAPE_ONLY,
    WRITING,
    Args,
    Kwargs,
    exposed_arguments,
    is_composite,
    is_view,
)
from tilewise.autograd.lazy.rules import ONE, ZERO, Constant
from tilewise.kernels.runtime.deferred import Deferred, constant_of

F = TypeVar("F", bound=Callable[..., object])

aten = torch.ops.aten
_set_data = Tensor.data.__set__  # type: ignore[attr-defined]  # tells neither autograd nor the version counter
_ADD, _MULTIPLY = aten.add.Tensor, aten.mul.Tensor


def _never_compiled(function: F) -> F:
    """`torch.compiler.disable`, without the import of Dynamo, which takes seconds."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


@contextmanager
def _unobserved() -> Iterator[None]:
    """A transform would wrap a constant's new memory, a fake mode would fake it, and a trace would replay its fill."""
    with torch._C._DisableFuncTorch(), unset_fake_temporarily(), ExitStack() as undo:
        if torch._C._is_tracing():
            set_trace = torch._C._set_tracing_state  # type: ignore[attr-defined]
            undo.callback(set_trace, torch._C._get_tracing_state())
            set_trace(None)
        yield


def _reading(name: str) -> Callable[..., Any]:
    """A method that reads memory without telling `__torch_dispatch__`, or would show the subclass."""
    return lambda self, *args, **kwargs: getattr(self._leaf(), name)(*args, **kwargs)


def _exposing(name: str) -> Callable[..., Any]:
    """A method that hands out the memory, which anyone may then write to."""
    return lambda self, *args, **kwargs: getattr(Tensor, name)(self._densify(), *args, **kwargs)


class LazyTensor(Deferred):
    _cell: Cell
    _is_dense = False  # whether it has moved onto the cell's memory

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @property
    def constant(self) -> int | None:
        return None if self._is_dense else self._cell.constant

    @_never_compiled
    def for_reading(self, any_strides: bool = False) -> Tensor:
        if self.constant is None:
            return self.for_writing()
        with self._cell.lock, as_dense():
            view = aten.alias.default(self)
        _set_data(view, self._repeated() if any_strides else self._over_cell(writing=False))
        return view

    def for_writing(self) -> Tensor:
        return aten.alias.default(self._densify())

    @classmethod
    @_never_compiled
    def __torch_dispatch__(cls, func: OpOverload, types: Args, args: Args = (), kwargs: Kwargs | None = None) -> Any:  # type: ignore[override]
        if not kwargs and (unchanged := _unchanged_operand(func, args)) is not None:
            return unchanged.clone()
        kwargs = kwargs or {}
        alone = set(types) == {LazyTensor}  # no other subclass takes part
        if alone and (result := _without_memory(func, args, kwargs)) is not NotImplemented:
            return result
        # The operator runs. What it may write to becomes dense, and the other constants are only read.
        exposed = [x._densify() for x in exposed_arguments(func, args, kwargs) if isinstance(x, LazyTensor)]
        if not (alone and exposed):
            args, kwargs = tree_map_only(LazyTensor, LazyTensor._plain, (args, kwargs))
            return func(*args, **kwargs)
        # The operator may change the shape of what it writes to, so it must get the tensor itself.
        args, kwargs = tree_map_only(LazyTensor, lambda x: x if x._is_dense else x._plain(), (args, kwargs))
        with as_dense():
            result = func(*args, **kwargs)
        if func is aten.detach.default and not _storing_gradient():  # nn.Parameter insists that it keeps the type
            return _view(result, args[0])
        return result

    data_ptr = _exposing("data_ptr")
    const_data_ptr = _exposing("const_data_ptr")
    untyped_storage = _exposing("untyped_storage")
    apply_ = _exposing("apply_")
    __dlpack__ = _exposing("__dlpack__")
    tolist = _reading("tolist")
    __format__ = _reading("__format__")
    __reduce_ex__ = _reading("__reduce_ex__")
    # torch.tensor([...]) calls these with dispatch to Python switched off.
    __bool__, __int__, __index__ = _reading("__bool__"), _reading("__int__"), _reading("__index__")
    __float__, __complex__ = _reading("__float__"), _reading("__complex__")

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return repr(self._leaf())

    def numpy(self, *, force: bool = False) -> Any:
        return self._densify()._leaf().numpy(force=force)

    def as_subclass(self, cls: Any) -> Any:
        return self.for_writing().as_subclass(cls)

    @property
    def data(self) -> Tensor:
        return Tensor.data.__get__(self)  # type: ignore[attr-defined]

    @data.setter
    def data(self, value: Tensor) -> None:
        _set_data(self, materialize(value))
        self._is_dense, self._cell = True, Cell(0, 0, self.dtype, self.device)  # the old cell is left to the views

    def __copy__(self) -> Tensor:
        return copy.copy(self._densify()._leaf())

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        if not self.is_leaf:
            return super().__deepcopy__(memo)  # PyTorch's refusal
        leaf = self._leaf()
        leaf.grad = self.grad
        return copy.deepcopy(leaf, memo)

    def __coerce_same_metadata_as_tangent__(self, metadata: object, kind: type | None = None) -> Tensor | None:
        """A compiled backward pass calls this when its incoming gradient is not of the type it expected.

        That pass may return the gradient as it got it, so a constant's stand-in has memory of its own.
        """
        if kind not in (None, Tensor):
            return None
        return materialize(self if self.constant is None else self.clone())

    def _densify(self) -> "LazyTensor":
        """Move onto the cell's memory, which may be written to from now on. So no view stays a constant either."""
        with self._cell.lock:
            if not self._is_dense:
                _set_data(self, self._over_cell(writing=True))
                self._is_dense = True
            self._cell.wait()
        return self

    def _guard_anew(self) -> None:
        """For `addresses`. A storage's guard cannot be lifted, so this takes another storage without memory."""
        cell, layout = self._cell, (self.shape, self.stride(), self.storage_offset())
        options: dict[str, Any] = {"dtype": self.dtype, "storage_size": cell.count * cell.dtype.itemsize}
        with cell.lock, torch.inference_mode(self.is_inference()):
            if not self._is_dense:
                twin = Tensor._make_wrapper_subclass(LazyTensor, *layout, device=self.device, **options)
                addresses.guard(twin)
                _set_data(self, twin)

    @_never_compiled
    def _over_cell(self, writing: bool) -> Tensor:
        """An ordinary tensor with this one's layout over the cell's memory, which is filled first."""
        with _unobserved(), torch.inference_mode(self.is_inference()):
            memory = self._cell.memory(writing)
            with as_dense():
                return self.new_empty(0).set_(memory, self.storage_offset(), self.shape, self.stride())  # type: ignore[call-overload]

    def _repeated(self) -> Tensor:
        """The constant as one element, expanded with strides of 0."""
        with torch.inference_mode(self.is_inference()):
            return torch.full((), self._cell.value, dtype=self.dtype, device=self.device).expand(self.shape)

    def _plain(self) -> Tensor:
        """An ordinary tensor over the same memory, for reading. Autograd does not know of it."""
        if self.constant is not None:
            return self._over_cell(writing=False)
        self._densify()
        with as_dense(), torch._C._AutoDispatchBelowADInplaceOrView():
            return aten.alias.default(self)

    @_never_compiled
    def _leaf(self) -> Tensor:
        """`_plain`, with this tensor's attributes and `requires_grad`: what printing, copying and pickling see."""
        leaf = self._plain().detach()
        attributes = {name: value for name, value in vars(self).items() if name not in ("_cell", "_is_dense")}
        if attributes.pop("_is_param", False):
            leaf = torch.nn.Parameter(leaf, self.requires_grad)
        vars(leaf).update(attributes)
        return leaf.requires_grad_(self.requires_grad)


# Another process may write to what it is sent.
ForkingPickler.register(LazyTensor, lambda x: reduce_tensor(x._densify()._leaf()))


def make(value: int, layout: Layout) -> Tensor:
    """A new lazy constant. Its layout has no gaps."""
    shape, strides, dtype, device = layout
    tensor = Tensor._make_wrapper_subclass(LazyTensor, shape, strides, dtype=dtype, device=device)
    tensor._cell = Cell(value, math.prod(shape), dtype, device)
    addresses.guard(tensor)
    addresses.follow(tensor)
    return tensor


def materialize(tensor: Tensor) -> Tensor:
    """An ordinary tensor in the place of a lazy one, which from now on shares its memory. Others pass through."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"materialize(): expected a Tensor, but got {type(tensor).__name__}")
    return tensor.for_writing() if isinstance(tensor, LazyTensor) else tensor


def _view(view: Tensor, base: LazyTensor) -> Tensor:
    """A view of `base` as a lazy tensor that shares its cell."""
    with as_dense():
        tensor = Tensor._make_subclass(LazyTensor, view)
    tensor._cell, tensor._is_dense = base._cell, base._is_dense
    addresses.follow(tensor)
    return tensor


def _storing_gradient() -> bool:
    """Whether autograd is setting a leaf's `.grad`, which optimisers and DDP should find dense."""
    node = torch._C._current_autograd_node()
    return node is not None and node.name() == "torch::autograd::AccumulateGrad"


def _unchanged_operand(func: OpOverload, args: Args) -> Tensor | None:
    """The x of `x + Zero` or `x * One`, if both are laid out alike. The general rule takes three times as long."""
    if func is not _ADD and func is not _MULTIPLY:
        return None
    x, lazy = args if type(args[1]) is LazyTensor else args[::-1]
    if type(lazy) is not LazyTensor or type(x) is not Tensor or x.layout is not torch.strided or x.is_nested:
        return None
    alike = x.shape == lazy.shape and x.stride() == lazy.stride() and x.dtype is lazy.dtype and x.device == lazy.device
    return x if alike and lazy.constant == (0 if func is _ADD else 1) else None


def _without_memory(func: OpOverload, args: Args, kwargs: Kwargs) -> object:
    """The result of an operator that needs no element of its lazy arguments, or NotImplemented."""
    if func in rules.RULES:
        return _by_rule(func, args, kwargs, None)
    if func in WRITING:
        options = dict(kwargs)
        return _by_rule(WRITING[func], args, options, options.pop("out", args[0]))
    if func is aten.convolution_backward.default:
        return _convolution_backward(*args)
    if is_composite(func):
        return func._op_dk(COMPOSITE, *args, **kwargs)
    if func in SHAPE_ONLY:
        with as_dense():
            return func(*args, **kwargs)
    if func is aten.copy_.default and constant_of(args[1]) is not None:
        return args[0].copy_(args[1]._repeated())
    if is_view(func) and isinstance(x := args[0], LazyTensor) and not _storing_gradient():
        with x._cell.lock, as_dense():  # or another thread could move x meanwhile
            if x.constant is not None:
                result = func(*args, **kwargs)
                if all(rules.survives_view(Constant(x._cell.value), x, view) for view in tree_leaves(result)):
                    return tree_map_only(Tensor, lambda view: _view(view, x), result)
    return NotImplemented


def _by_rule(func: OpOverload, args: Args, kwargs: Kwargs, out: Tensor | None) -> object:
    """The result that `rules` gives, written to `out` if there is one, or NotImplemented."""
    values = [x if (value := constant_of(x)) is None else ONE if value else ZERO for x in args]
    if not any(isinstance(x, Constant) for x in values):
        return NotImplemented
    if any(isinstance(x, Tensor) and (x.layout is not torch.strided or x.is_nested) for x in (*args, out)):
        return NotImplemented
    outcome = rules.RULES[func](*values, **kwargs)
    layout = None if outcome is None else LAYOUTS[func.overloadpacket](*args, **kwargs)
    if outcome is None or layout is None or (out is not None and not layout.fits(out)):
        return NotImplemented
    if isinstance(outcome, Constant):
        if out is None:
            return NotImplemented if func is aten.clone.default and _storing_gradient() else make(outcome.value, layout)
        return out if constant_of(out) == outcome.value else out.fill_(outcome.value)
    if out is None:
        return outcome.function(layout.empty(), *map(_ordinary, outcome.arguments))
    if outcome.function is not rules.copy or outcome.arguments[0] is not out:
        if out.dtype != layout.dtype:
            return NotImplemented
        outcome.function(materialize(out), *map(_ordinary, outcome.arguments))
    return out


def _convolution_backward(dy: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> object:
    """The gradient of either factor is a product of dy with the other."""
    *geometry, wanted = rest
    zero = [wanted[i] and 0 in (constant_of(dy), constant_of(other)) for i, other in enumerate((weight, x))]
    if not any(zero):
        return NotImplemented
    left = [wanted[0] and not zero[0], wanted[1] and not zero[1], wanted[2]]
    dx, dweight, dbias = aten.convolution_backward(dy, x, weight, *geometry, left) if any(left) else [None] * 3
    return make(0, like(x)) if zero[0] else dx, make(0, like(weight)) if zero[1] else dweight, dbias


def _ordinary(x: object) -> object:
    return x._plain() if isinstance(x, LazyTensor) else x
