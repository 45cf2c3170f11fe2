"""The base class of Tilewise's layers and containers."""

from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from tilewise.kernels.runtime import Workspace
from tilewise.nn.registration import COLLECTIONS, MEMBERS, Watch, find, needs_watching, within

# PyTorch's own dicts: _modules and the like, and one that DataParallel gives its replicas.
_BOOKKEEPING = frozenset({*vars(torch.nn.Module()), "_former_parameters"})
_CLOSED = -2  # the key of a closed layer's forward pre-hook


def _registering_first(name: str) -> Any:
    """PyTorch's method of this name, after a look at the module's lists."""

    @wraps(getattr(torch.nn.Module, name))
    def method(self: "Module", *args: Any, **kwargs: Any) -> Any:
        if self._watch is not None and not torch.compiler.is_compiling():
            self._watch.register(self)
        return getattr(super(Module, self), name)(*args, **kwargs)

    return method


def _registering_afterwards(init: Callable[..., None]) -> Callable[..., None]:
    @wraps(init)
    def __init__(self: "Module", *args: Any, **kwargs: Any) -> None:
        if torch.compiler.is_compiling() or "_being_built" in vars(self):  # only the outermost __init__ finishes
            return init(self, *args, **kwargs)
        vars(self)["_being_built"] = True
        try:
            init(self, *args, **kwargs)
        finally:
            vars(self).pop("_being_built", None)
        if self._watch is not None:
            self._watch.register(self)

    return __init__


class Module(torch.nn.Module):
    """A `torch.nn.Module` that registers the layers in its lists, tuples and dicts, and that can be closed."""

    # A class-level default, for layers that were converted and never ran our __init__.
    _watch: Watch | None = None
    # Set by `convert`. Such a layer treats its lists as its original did.
    _tilewise_converted = False
    # What makes a list worth registering.
    _collects: ClassVar[tuple[type, ...]] = MEMBERS
    # `forward`, if it was one of Tilewise's when the class was made.
    _stock_forward: ClassVar[Any] = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # Not `__module__`, which a decorator such as torch.no_grad() copies to its wrapper.
        owner = getattr(cls.forward, "__globals__", {}).get("__name__", "")
        is_stock = owner.startswith("tilewise.nn.") and cls.__call__ is torch.nn.Module.__call__
        cls._stock_forward = cls.forward if is_stock else None
        if "__init__" in vars(cls):
            cls.__init__ = _registering_afterwards(cls.__init__)  # type: ignore[method-assign]

    def __setattr__(self, name: str, value: Any) -> None:
        if torch.compiler.is_compiling() or name in _BOOKKEEPING or self._tilewise_converted:
            return super().__setattr__(name, value)
        watches = isinstance(value, COLLECTIONS) and needs_watching(value)
        if self._watch is not None and not watches:
            self._watch.remove(self, name)
        if not watches or any(name in vars(self).get(kind, ()) for kind in ("_parameters", "_buffers")):
            return super().__setattr__(name, value)
        watch = vars(self)["_watch"] = self._watch or Watch()
        object.__setattr__(self, name, value)
        watch.add(self, name)

    def __delattr__(self, name: str) -> None:
        if self._watch is not None:
            self._watch.remove(self, name)
        super().__delattr__(name)

    def __getstate__(self) -> dict[str, Any]:
        """A shallow copy gets a watch of its own, or registering its lists would end the look at the original's."""
        state = super().__getstate__()
        state.pop("_being_built", None)
        return state if self._watch is None else {**state, "_watch": self._watch.copy()}

    def _replicate_for_data_parallel(self) -> Any:
        replica = super()._replicate_for_data_parallel()
        vars(replica).pop("_watch", None)  # its real lists hold the original's layers, which are not its to register
        return replica

    def _has_already(self, members: set[Any], children: Iterable[Any]) -> bool:
        """Whether registering a list of these would only add duplicate keys."""
        return members <= {*self._parameters.values(), *within(children)}

    # Everything else that walks a model, such as parameters(), apply(), to() and train(), goes through these.
    named_children = _registering_first("named_children")
    named_modules = _registering_first("named_modules")
    state_dict = _registering_first("state_dict")
    _load_from_state_dict = _registering_first("_load_from_state_dict")
    get_submodule = _registering_first("get_submodule")
    __repr__ = _registering_first("__repr__")

    def close(self) -> None:
        """Let go of every parameter, buffer, gradient and workspace, here and in all children.

        The tensors are pointed at empty storage, so their memory returns even while an optimiser holds them.
        An earlier `state_dict()` keeps its values. Calling a closed layer, or a backward pass through one, raises.
        """
        for module in list(self.modules()):
            if _CLOSED in module._forward_pre_hooks:
                continue
            for tensor in (*module._parameters.values(), *module._buffers.values()):
                if tensor is not None and not is_lazy(tensor):
                    _release(tensor)
            for workspace in find([value for key, value in vars(module).items() if key not in _BOOKKEEPING], Workspace):
                workspace.clear()
            module._forward_pre_hooks[_CLOSED] = _refuse_call
            module._forward_pre_hooks.move_to_end(_CLOSED, last=False)  # type: ignore[attr-defined]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def has_stock_forward(layer: Any) -> bool:
    """Whether the class's `forward` is one of Tilewise's, so that a container knows what it computes."""
    return isinstance(layer, Module) and type(layer).forward is type(layer)._stock_forward


def _release(tensor: Tensor) -> None:
    tensor.grad = None
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.data = tensor.new_empty(0 if tensor.layout == torch.strided else [0] * tensor.dim())
    # A pending backward pass either reads the tensor, and sees the version, or only sends it a gradient.
    torch.autograd.graph.increment_version(tensor)
    if tensor.requires_grad:
        tensor.register_hook(_refuse_gradient)


def _refuse_call(module: torch.nn.Module, _: Any) -> None:
    raise RuntimeError(
        f"this {type(module).__name__} is closed: close() or a with block released its memory, "
        "perhaps through another model that shares it"
    )


@torch.utils.hooks.unserializable_hook
def _refuse_gradient(_: Tensor) -> None:
    raise RuntimeError("a backward pass reached a parameter of a closed model; call backward() before close()")
