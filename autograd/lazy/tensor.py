"""The lazy tensor of eager code: Zero or One, with a shape, strides, a dtype and a device, but no memory.

A tensor and its views share one `Cell`. The first operation that needs their values fills it, and each of them
then moves onto that memory at its own next use. From there on it is a dense tensor in all but its Python type,
so writes, aliasing and changes of shape are PyTorch's own.
"""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from tilewise.autograd.lazy import rules
from tilewise.autograd.lazy.rules import Constant
from tilewise.kernels.arithmetic import op as arithmetic
from tilewise.kernels.blocks.broadcast import result_order
from tilewise.kernels.runtime.deferred import Deferred, constant_of

F = TypeVar("F", bound=Callable[..., Any])

aten = torch.ops.aten
_as_dense = torch._C._DisableTorchDispatch  # inside, PyTorch takes a lazy tensor for an ordinary one
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_NO_MEMORY = (
    "this tensor came from a lazy tilewise.zeros or tilewise.ones by a route that PyTorch does not report, "
    "and has no memory. Pass tilewise.materialize(tensor) instead"
)

_IN_PLACE = {
    aten.add_.Tensor: "add",
    aten.add_.Scalar: "add",
    aten.mul_.Tensor: "multiply",
    aten.mul_.Scalar: "multiply",
}
_ARITHMETIC = {**rules.OPERATORS, **_IN_PLACE, aten.add.out: "add", aten.mul.out: "multiply"}
# These read no element of their argument.
_SHAPE_ONLY = {
    *(getattr(aten, f"{name}_like") for name in ("empty", "zeros", "ones", "full", "rand", "randn")),
    *(getattr(aten, f"new_{name}") for name in ("empty", "empty_strided", "zeros", "ones", "full")),
    aten.is_same_size,
}


class Cell:
    """The memory that a lazy tensor and its views will share."""

    def __init__(self, value: int, count: int, dtype: torch.dtype) -> None:
        self.value, self.count, self.dtype = value, count, dtype
        self.storage: Any = None

    def fill(self, device: torch.device) -> Any:
        if self.storage is None:
            self.storage = torch.full((self.count,), self.value, dtype=self.dtype, device=device).untyped_storage()
        return self.storage


def _never_compiled(function: F) -> F:
    """`torch.compiler.disable`, without the import of Dynamo, which takes seconds."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def _on_memory(name: str) -> Callable[..., Any]:
    """A method that reaches for memory without telling `__torch_dispatch__`."""

    def method(self: "LazyTensor", *args: Any, **kwargs: Any) -> Any:
        self.instantiate()
        return getattr(Tensor, name)(self, *args, **kwargs)

    return method


def _on_plain(name: str) -> Callable[..., Any]:
    """A method that refuses a subclass, or would show it."""
    return lambda self, *args, **kwargs: getattr(self._plain(), name)(*args, **kwargs)


class LazyTensor(Deferred):
    _cell: Cell | None = None  # None once this tensor has moved onto the memory

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @property
    def constant(self) -> int | None:
        cell = self._cell
        return cell.value if cell is not None and cell.storage is None else None

    @_never_compiled
    def instantiate(self) -> None:
        if self._cell is not None:
            # A transform would wrap new tensors, and hide their storage.
            with torch._C._DisableFuncTorch(), torch.inference_mode(self.is_inference()):
                storage = self._cell.fill(self.device)
                with _as_dense():
                    dense = self.new_empty(0).set_(storage, self.storage_offset(), self.shape, self.stride())
                    # No value changes, and setting `data` tells neither autograd nor the version counter.
                    Tensor.data.__set__(self, dense)  # type: ignore[attr-defined]
            del self._cell

    @classmethod
    @_never_compiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        lazies = [x for x in tree_leaves((args, kwargs)) if isinstance(x, LazyTensor)]
        alone = all(kind is LazyTensor for kind in types)
        if alone and any(x.constant is not None for x in lazies):
            result = _without_memory(func, args, kwargs)
            if result is not NotImplemented:
                return result
        for x in lazies:
            x.instantiate()
        if not alone:  # another subclass has its turn
            args, kwargs = tree_map_only(LazyTensor, _alias, (args, kwargs))
            return func(*args, **kwargs)
        with _as_dense():
            result = func(*args, **kwargs)
        # nn.Parameter insists that detach keeps the type.
        return _wrap(result, None) if func is aten.detach.default and not _storing_gradient() else result

    data_ptr = _on_memory("data_ptr")
    const_data_ptr = _on_memory("const_data_ptr")
    untyped_storage = _on_memory("untyped_storage")
    apply_ = _on_memory("apply_")
    __dlpack__ = _on_memory("__dlpack__")
    # torch.tensor([...]) calls these with dispatch to Python switched off.
    __bool__, __int__, __index__ = _on_memory("__bool__"), _on_memory("__int__"), _on_memory("__index__")
    __float__, __complex__ = _on_memory("__float__"), _on_memory("__complex__")
    numpy = _on_plain("numpy")
    tolist = _on_plain("tolist")

    def as_subclass(self, cls: Any) -> Any:
        return materialize(self).as_subclass(cls)

    @property
    def data(self) -> Tensor:
        return Tensor.data.__get__(self)  # type: ignore[attr-defined]

    @data.setter
    def data(self, value: Tensor) -> None:
        Tensor.data.__set__(self, materialize(value))  # type: ignore[attr-defined]
        vars(self).pop("_cell", None)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self._plain())

    def __format__(self, format_spec: str) -> str:
        return format(self._plain(), format_spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[Any, Any]) -> Any:
        if not self.is_leaf:
            return super().__deepcopy__(memo)  # PyTorch's refusal
        plain = self._plain()
        plain.grad = self.grad
        return copy.deepcopy(plain, memo)

    def __coerce_same_metadata_as_tangent__(self, metadata: Any, kind: type | None = None) -> Tensor | None:
        """A compiled backward pass calls this when its incoming gradient is not of the type it expected."""
        return materialize(self) if kind in (None, Tensor) else None

    @_never_compiled
    def _plain(self) -> Tensor:
        """An ordinary leaf over the same memory, with the same attributes."""
        self.instantiate()
        plain = _alias(self).detach()
        attributes = dict(vars(self))
        if attributes.pop("_is_param", False):
            plain = torch.nn.Parameter(plain, self.requires_grad)
        vars(plain).update(attributes)
        return plain.requires_grad_(self.requires_grad)


def make(value: int, like: Tensor, device: torch.device) -> Tensor:
    """A new lazy constant on `device`, with the shape, strides and dtype of `like`, which is dense."""
    tensor = Tensor._make_wrapper_subclass(LazyTensor, like.shape, like.stride(), dtype=like.dtype, device=device)
    tensor._cell = Cell(value, like.numel(), like.dtype)
    # Code that goes straight to the memory gets an error in the place of a null pointer.
    if hasattr(torch._C, "_set_storage_data_ptr_access_error_msg"):
        torch._C._set_storage_data_ptr_access_error_msg(torch._C._storage_address(tensor), _NO_MEMORY)  # type: ignore[attr-defined]
    return tensor


def materialize(tensor: Tensor) -> Tensor:
    """An ordinary tensor in the place of a lazy one, which from now on shares its memory. Others pass through."""
    if not isinstance(tensor, LazyTensor):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"materialize(): expected a Tensor, but got {type(tensor).__name__}")
        return tensor
    tensor.instantiate()
    return aten.alias(tensor)


def stand_in(tensor: Tensor) -> Tensor:
    """For reading a lazy constant without instantiating it: one element, repeated by strides of 0."""
    return torch.full((), constant_of(tensor), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)  # type: ignore[arg-type]


def _alias(tensor: Tensor) -> Tensor:
    with _as_dense(), torch._C._AutoDispatchBelowADInplaceOrView():
        return aten.alias.default(tensor)


def _wrap(view: Tensor, cell: Cell | None) -> Tensor:
    with _as_dense():
        tensor = Tensor._make_subclass(LazyTensor, view)
    if cell is not None:
        tensor._cell = cell
    return tensor


def _storing_gradient() -> bool:
    """Whether autograd is setting a leaf's `.grad`, which optimisers and DDP should find dense."""
    node = torch._C._current_autograd_node()
    return node is not None and node.name() == "torch::autograd::AccumulateGrad"


def _without_memory(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The result of an operator that needs no element of its lazy arguments, or NotImplemented."""
    if func in _ARITHMETIC:
        out = args[0] if func in _IN_PLACE else kwargs.get("out")
        return _arithmetic(_ARITHMETIC[func], args[0], args[1], args[2] if args[2:] else kwargs.get("alpha", 1), out)
    if func.has_kernel_for_dispatch_key(_COMPOSITE):  # these arrive whole in inference mode
        return func._op_dk(_COMPOSITE, *args, **kwargs)
    if func.overloadpacket in _SHAPE_ONLY:
        with _as_dense():
            return func(*args, **kwargs)
    if func is aten.copy_.default and constant_of(args[1]) is not None:
        return args[0].copy_(stand_in(args[1]))
    x = args[0] if args else None
    value = constant_of(x)
    if not isinstance(x, LazyTensor) or value is None or _storing_gradient():
        return NotImplemented
    if rules.is_view(func):
        with _as_dense():
            result = func(*args, **kwargs)
        if all(rules.survives_view(Constant(value), x, view) for view in tree_leaves(result)):
            return tree_map_only(Tensor, lambda view: _wrap(view, x._cell), result)
    elif func in rules.COPIES and not kwargs.get("pin_memory") and kwargs.get("layout") in (None, torch.strided):
        options = {key: kwargs.get(key) for key in ("dtype", "memory_format")}
        return make(value, meta_like(x, **options), resolve(kwargs.get("device") or x.device))
    elif func in rules.SUMS and value == 0:
        # The same sum over at most one element a dimension checks the arguments and gives the dtype.
        with _as_dense():
            small = func(torch.zeros([1] * x.dim(), dtype=x.dtype, device="cpu"), *args[1:], **kwargs)
        dims = {dim % max(x.dim(), 1) for dim in (args[1:] and args[1]) or range(x.dim())}
        keep = small.dim() == x.dim()
        shape = [1 if dim in dims else size for dim, size in enumerate(x.shape) if keep or dim not in dims]
        return make(0, torch.empty(shape, dtype=small.dtype, device="meta"), x.device)
    return NotImplemented


def meta_like(x: Tensor, dtype: torch.dtype | None = None, memory_format: torch.memory_format | None = None) -> Tensor:
    """`torch.empty_like` on the meta device, by PyTorch's C++. Its Python version imports the compiler."""
    with _as_dense():
        key = torch._C.DispatchKey.CompositeExplicitAutograd
        return aten.empty_like.default._op_dk(key, x, dtype=dtype, device="meta", memory_format=memory_format)


def resolve(device: Any) -> torch.device:
    """The device, with its index, that a factory would put a tensor on. It raises if there is none such."""
    return torch.empty(0, device=device).device


def _arithmetic(op: str, a: Any, b: Any, alpha: Any, out: Tensor | None) -> Any:
    """Apply the rules. For a call that PyTorch may refuse, NotImplemented leaves the last word to it."""
    values = [
        Constant(c) if (c := constant_of(x)) is not None else None if isinstance(x, Tensor) else x for x in (a, b)
    ]
    if not any(isinstance(value, Constant) for value in values):
        return NotImplemented
    if any(isinstance(x, Tensor) and (x.layout is not torch.strided or x.is_nested) for x in (a, b, out)):
        return NotImplemented
    tensors, shape, dtype = arithmetic.describe(op, a, b, alpha)
    devices = {x.device for x in tensors if x.dim() or not x.is_cpu} or {tensors[0].device}
    device = devices.pop()
    if devices or (out is not None and not _fits(out, shape, dtype, device)):
        return NotImplemented

    outcome = rules.RULES[op](values[0], values[1], alpha)
    if out is None:
        order = result_order(shape, tensors)
        if isinstance(outcome, Constant):
            return make(outcome.value, torch.empty_permuted(shape, order, dtype=dtype, device="meta"), device)
        out = torch.empty_permuted(shape, order, dtype=dtype, device=device)
    if isinstance(outcome, Constant):
        return out if constant_of(out) == outcome.value else out.fill_(outcome.value)
    if isinstance(outcome, rules.Same):
        source = (a, b)[outcome.operand]
        return out if source is out else out.copy_(source if out.dtype == dtype else source.to(dtype))
    terms = [materialize(x) if value is None else value for x, value in zip((a, b), values, strict=True)]
    rules.compute(op, terms[0], terms[1], alpha, dtype, materialize(out))
    return out


def _fits(out: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> bool:
    overlaps = any(stride == 0 and size > 1 for size, stride in zip(out.shape, out.stride(), strict=True))
    return out.shape == shape and out.device == device and arithmetic.can_cast(dtype, out.dtype) and not overlaps
