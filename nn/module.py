"""The base class of Tilewise's layers and containers."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NoReturn, Self

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.nn.parameter import is_lazy

from tilewise.kernels import Workspace
from tilewise.nn.registration import BOOKKEEPING, Registers, find

_CLOSED = -2  # the key of a closed layer's hooks. PyTorch's own count up from 0.


class Module(Registers):
    """A `torch.nn.Module` that registers the layers in its lists, tuples and dicts, and that can be closed."""

    # `forward`, if it was one of Tilewise's when the class was made.
    _stock_forward: ClassVar[Callable[..., object] | None] = None
    # The ids of parameters that a checkpoint holds too, as the very same objects.
    _lent: frozenset[int] = frozenset()

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        # Not `__module__`, which a decorator such as torch.no_grad() copies to its wrapper.
        owner = getattr(cls.forward, "__globals__", {}).get("__name__", "")
        is_stock = owner.startswith("tilewise.nn.") and cls.__call__ is torch.nn.Module.__call__
        cls._stock_forward = cls.forward if is_stock else None

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("keep_vars") and not torch.compiler.is_compiling():
            self._lend(self.parameters())
        return super().state_dict(*args, **kwargs)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, metadata: dict, *rest: object) -> None:
        if metadata.get("assign_to_params_buffers"):
            self._lend(state.values())
        super()._load_from_state_dict(state, prefix, metadata, *rest)

    def _lend(self, tensors: Iterable[Tensor]) -> None:
        vars(self)["_lent"] = self._lent | {id(tensor) for tensor in tensors if isinstance(tensor, Parameter)}

    def __getstate__(self) -> dict[str, object]:
        state = super().__getstate__()
        state.pop("_lent", None)
        return state

    def close(self) -> None:
        """Let go of every parameter, buffer, gradient and workspace, here and in all children.

        The parameters are pointed at empty storage, so their memory returns even while an optimiser holds them.
        Checkpoints keep their values. Any use of a closed layer raises: a call, a backward pass, saving or copying.
        """
        modules = [module for module in self.modules() if _CLOSED not in module._forward_pre_hooks]
        lent = {key for module in modules if isinstance(module, Module) for key in module._lent}
        for module in modules:
            _release(module, lent)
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


def _release(module: torch.nn.Module, lent: set[int]) -> None:
    for name, buffer in module._buffers.items():
        if buffer is not None and not is_lazy(buffer):
            module._buffers[name] = _empty(buffer)  # a buffer is often the caller's own tensor
    for name, parameter in module._parameters.items():
        if parameter is None or is_lazy(parameter):
            continue
        parameter.grad = None
        if id(parameter) in lent:
            module._parameters[name] = Parameter(_empty(parameter), requires_grad=False)
            continue
        with torch.inference_mode(parameter.is_inference()):
            parameter.data = _empty(parameter)
        # A pending backward pass either reads the parameter, and sees the version, or only sends it a gradient.
        torch.autograd.graph.increment_version(parameter)
        if parameter.requires_grad:
            parameter.register_hook(_refuse_gradient)
    for workspace in find([value for key, value in vars(module).items() if key not in BOOKKEEPING], Workspace):
        workspace.clear()
    vars(module).pop("_replaced", None)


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
