"""Making a language model's head put off its product, so that the loss can take it over."""

from collections.abc import Callable
from functools import partial, partialmethod
from typing import Any

import torch
from torch import Tensor

from tilewise.kernels.runtime.launch import replace_in
from tilewise.nn import functional as F
from tilewise.nn.fusion import Affine, can_bypass
from tilewise.nn.replay import has_global_hooks


class Logits:
    """What the head then returns. If the model does more than hand it to the loss, it stands for the real tensor."""

    def __init__(self, weight: Tensor, bias: Tensor | None, hidden: Tensor) -> None:
        self.weight, self.bias, self.hidden = weight, bias, hidden
        self.tensor: Tensor | None = None
        self.device_type = "cuda" if hidden.is_cuda else "cpu"
        self.has_grad = torch.is_grad_enabled()
        self.autocast = torch.get_autocast_dtype(self.device_type), torch.is_autocast_enabled(self.device_type)

    def computed(self) -> Tensor:
        """In the modes of the head's call, also if a metric under `no_grad` is the first to ask."""
        if self.tensor is None:
            with torch.set_grad_enabled(self.has_grad), torch.autocast(self.device_type, *self.autocast):
                self.tensor = F.linear(self.hidden, self.weight, self.bias)
        return self.tensor

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = replace_in((args, kwargs or {}), Logits, Logits.computed)
        return function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.computed(), name)

    def _operator(self, name: str, *operands: object) -> Any:
        return getattr(self.computed(), name)(*operands)


# Python looks for operators on the class, and so past `__getattr__`.
_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
_OTHERS = ("neg", "abs", "lt", "le", "gt", "ge", "eq", "ne", "len", "iter", "getitem", "setitem")
for _name in (*_BINARY, *(f"r{name}" for name in _BINARY), *_OTHERS):
    setattr(Logits, f"__{_name}__", partialmethod(Logits._operator, f"__{_name}__"))


def defer(model: Any) -> None:
    """Until `restore`, the head returns `Logits`; unless anything could tell, or its weight is only there in a call."""
    head = model.get_output_embeddings()
    if isinstance(head, Affine) and head.activation is None and can_bypass(head) and not has_global_hooks():
        head.forward = partial(Logits, *head.operands())  # type: ignore[method-assign, assignment]


def restore(model: Any) -> None:
    head = model.get_output_embeddings()
    if isinstance(head, torch.nn.Module) and getattr(vars(head).get("forward"), "func", None) is Logits:
        del head.forward


def settled(output: Any) -> Any:
    """The model's output, with None for logits that nothing has needed."""
    if isinstance(output, dict) and any(isinstance(value, Logits) for value in output.values()):
        return type(output)(**{name: settled(value) for name, value in output.items()})
    if type(output) is tuple:
        return tuple(map(settled, output))
    return output.tensor if isinstance(output, Logits) else output
