"""The base class of Tilewise's layers and containers."""

import gc
from collections.abc import Callable
from typing import ClassVar, NoReturn, Self

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.nn.parameter import is_lazy

from tilewise.kernels import Workspace
from tilewise.nn.registration import BOOKKEEPING, Registers, find

_CLOSED = -2  # the key of the hooks that make a closed layer raise. PyTorch's own keys count up from 0.


def home_of(function: object) -> str:
    """The Python module that holds its code. `__module__` may lie: torch.no_grad() copies it to its wrapper."""
    return getattr(function, "__globals__", {}).get("__name__", "")


class Module(Registers):
    """A `torch.nn.Module` that registers the layers in its lists, tuples and dicts, and that can be closed."""

    # `forward`, if it was one of Tilewise's when the class was made. A later patch of it then differs from this.
    _stock_forward: ClassVar[Callable[..., object] | None] = None

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        is_stock = home_of(cls.forward).startswith("tilewise.nn.") and cls.__call__ is torch.nn.Module.__call__
        cls._stock_forward = cls.forward if is_stock else None

    def close(self) -> None:
        """Let go of every parameter, buffer, gradient and workspace, here and in all children.

        The parameters are pointed at empty storage, so their memory returns even while an optimiser holds them.
        Those that a checkpoint or another model holds too are left to it. Any use of a closed layer raises.
        """
        modules = [module for module in self.modules() if _CLOSED not in module._forward_pre_hooks]
        for module in modules:
            vars(module).pop("_replaced", None)  # a dict that was replaced by a container would count as a holder
        shared = _held_elsewhere(modules)
        for module in modules:
            _release(module, shared)
            for hooks in (module._forward_pre_hooks, module._state_dict_pre_hooks, module._load_state_dict_pre_hooks):
                hooks[_CLOSED] = _refuse_call
                hooks.move_to_end(_CLOSED, last=False)  # type: ignore[attr-defined]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def has_stock_forward(layer: object) -> bool:
    """Whether the class's `forward` is one of Tilewise's, so that a container knows what it computes."""
    return isinstance(layer, Module) and type(layer).forward is type(layer)._stock_forward


def _held_elsewhere(modules: list[torch.nn.Module]) -> set[int]:
    """The ids of the modules' parameters that are a value of some other dict.

    That is how checkpoints and modules hold them, while an optimiser has them in lists and as keys. Nothing tells a
    module that its parameter was assigned to another, so this asks the garbage collector.
    """
    own = {id(module._parameters) for module in modules}
    parameters = {id(parameter) for module in modules for parameter in module._parameters.values()}
    others = [holder for holder in gc.get_objects() if issubclass(type(holder), dict) and id(holder) not in own]
    return {key for holder in others for key in parameters.intersection(map(id, dict.values(holder)))}


def _release(module: torch.nn.Module, shared: set[int]) -> None:
    """Empty the module's own tensors and workspaces. It only lets go of the parameters whose ids are in `shared`."""
    for name, buffer in module._buffers.items():
        if buffer is not None and not is_lazy(buffer):
            module._buffers[name] = _empty(buffer)  # a buffer is often the caller's own tensor
    for name, parameter in module._parameters.items():
        if parameter is None or is_lazy(parameter):
            continue
        if id(parameter) in shared:
            module._parameters[name] = Parameter(_empty(parameter), requires_grad=False)
            continue
        parameter.grad = None
        with torch.inference_mode(parameter.is_inference()):
            parameter.data = _empty(parameter)
        # A pending backward pass either reads the parameter, and sees the version, or only sends it a gradient.
        torch.autograd.graph.increment_version(parameter)
        if parameter.requires_grad:
            parameter.register_hook(_refuse_gradient)
    for workspace in find([value for key, value in vars(module).items() if key not in BOOKKEEPING], Workspace):
        workspace.clear()


def _empty(like: Tensor) -> Tensor:
    return like.new_empty(0 if like.layout == torch.strided else [0] * like.dim())


class _Refusal:
    """The hook of a closed layer. It cannot be pickled or copied, and so neither can the layer."""

    def __call__(self, *_: object) -> NoReturn:
        raise RuntimeError(
            "this model is closed: close() or a with block released its memory, perhaps through another model that "
            "shares a layer with it. Call it, and take its state_dict(), before that"
        )

    __reduce_ex__ = __call__


_refuse_call = _Refusal()


@torch.utils.hooks.unserializable_hook
def _refuse_gradient(_: Tensor) -> None:
    raise RuntimeError("a backward pass reached a parameter of a closed model; call backward() before close()")
