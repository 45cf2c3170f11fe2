"""The constructor of a layer that takes `activation=`.

Tools such as LoRA and quantisation assume that a `torch.nn.Linear` computes a product and no more. So a layer with an
activation must not be one, and `Linear(..., activation="relu")` returns an `Activated` that holds a plain `Linear`.
"""

import inspect
from typing import Any, ClassVar

import torch
from torch.nn.modules.lazy import LazyModuleMixin

from tilewise.kernels.activation import ActivationLike, as_activation
from tilewise.nn.module import Module, has_stock_forward


class Plain(Module):
    """A layer that computes what its torch.nn namesake does, and takes that one's arguments and `activation=`.

    Given an activation, the constructor returns a layer of another class.
    """

    activation: ActivationLike = None
    _keywords: ClassVar[dict[str, object]] = {"activation": None}  # those that it adds, and their defaults
    __signature__: ClassVar[inspect.Signature | None] = None  # None for a subclass with a constructor of its own

    def __init_subclass__(cls, **kwargs: object) -> None:
        """Show the namesake's arguments in the signature, which `help` and `torch.nn.utils.skip_init` read."""
        super().__init_subclass__(**kwargs)
        cls.__signature__ = None
        if _is_ours(cls.__init__):
            constructors = (vars(base)["__init__"] for base in cls.__mro__ if "__init__" in vars(base))
            namesake = inspect.signature(next(init for init in constructors if not _is_ours(init)))
            named = [p for p in namesake.parameters.values() if p.name != "self" and p.kind != p.VAR_KEYWORD]
            added = [inspect.Parameter(k, inspect.Parameter.KEYWORD_ONLY, default=v) for k, v in cls._keywords.items()]
            cls.__signature__ = inspect.Signature(named + [p for p in added if p.name not in namesake.parameters])

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        layer = super().__new__(cls)
        if "activation" not in kwargs or not _is_ours(cls.__init__) or not has_stock_forward(layer):
            return layer
        activation = as_activation(kwargs.pop("activation"))
        return layer if activation == cls.activation else cls(*args, **kwargs)._with_activation(activation)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        added = {name: kwargs.pop(name) for name in self._keywords if name in kwargs}
        super().__init__(*args, **kwargs)
        for name, value in added.items():
            setattr(self, name, value)

    def _with_activation(self, activation: ActivationLike) -> Module:
        """What the constructor returns in this layer's place."""
        raise NotImplementedError

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "activation":
            super().__setattr__(name, value)
        elif as_activation(value) != self.activation:
            raise TypeError(
                f"this {type(self).__name__} cannot take an activation, since other tools would take it for "
                "PyTorch's plain layer and lose that. Use nn.Activated(layer, activation), or for a GLU nn.GatedUnit"
            )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # In version 0.1.0 the layer held its activation. A user's subclass still does, as its methods may rely on it.
        if _is_ours(type(self)) and self.activation != type(self).activation:
            _move_inside(self)


def _is_ours(definition: object) -> bool:
    return getattr(definition, "__module__", "").startswith("tilewise.nn.")


def _move_inside(old: Plain) -> None:
    """Turn an unpickled layer that holds an activation into what its constructor returns. Others refer to `old`."""
    activation, layer = vars(old).pop("activation"), object.__new__(type(old))
    vars(layer).update(vars(old))
    if isinstance(layer, LazyModuleMixin):  # its hooks are methods of the old object
        layer._forward_pre_hooks[layer._initialize_hook.id] = layer._infer_parameters
        layer._load_state_dict_pre_hooks[layer._load_hook.id].hook = layer._lazy_load_hook  # type: ignore[attr-defined]
    new = layer._with_activation(activation).train(old.training)
    for name in vars(torch.nn.Module()):
        if "forward_hooks" in name or "backward" in name:  # these saw the activation's result
            vars(new)[name], vars(layer)[name] = vars(layer)[name], vars(new)[name]
    held = {*vars(layer), *layer._parameters, *layer._buffers, *layer._modules}
    stock = {"weight", "bias", "running_mean", "running_var", "num_batches_tracked", "parametrizations"}
    vars(new)["_added"] = frozenset(held - stock - {*dir(new)})
    object.__setattr__(old, "__class__", type(new))
    object.__setattr__(old, "__dict__", vars(new))
