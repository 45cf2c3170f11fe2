"""`Activation`, and the registry behind it.

An `Activation` is only a name and the values of its parameters. Its code is a `Definition`, which is looked up by that
name at each use. So an Op can hold one as a setting, and a pickle or a compiled graph can store it.
"""

import difflib
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor
from triton import JITFunction, KernelInterface

from tilewise.kernels.runtime.guard import is_builtin
from tilewise.kernels.runtime.settings import invalidate

Saves = Literal["input", "output", "mask"]
# A parameter's value. In an Op's settings, None stands for a tensor that comes among the Op's inputs.
Value = float | Tensor | None


class Definition(NamedTuple):
    """The arguments of `Activation`, which its docstring explains."""

    forward: JITFunction
    derivative: JITFunction
    reference: Callable[..., Tensor]
    defaults: dict[str, float]
    saves: Saves
    slopes: Callable[..., tuple[float, float]]
    cuts_gradient: bool
    output_derivative: Callable[..., Tensor] | None
    rounds_parameters: bool
    check: Callable[..., None] | None
    parameter_derivatives: Mapping[str, JITFunction]
    tensor_reference: Callable[..., Tensor]
    replays: bool


_definitions: dict[str, Definition] = {}
_defaults: dict[str, "Activation"] = {}  # with their parameters' default values
_builtin: set[str] = set()  # names that cannot be defined again


class Activation:
    """An elementwise function that runs alone, in place, gated, or fused into another kernel.

    Creating one registers its name. Defining the name again replaces the code behind every use of it, so a
    notebook cell can be rerun. Copies and pickles hold only the name and the parameters.

    Args:
        name: what `activation=` accepts in place of the object.
        forward: a `@triton.jit` function of a tile and then the parameters. The tile is float32, or float64.
        derivative: the same for dy/dx. It gets the output in place of the input if `saves="output"`.
        reference: the same as `forward`, in PyTorch. It serves CPU tensors and second derivatives.
        parameters: names and default values of scalars that are passed at run time. See `with_`.
        saves: what backward keeps. "mask" is one bit an element, for a derivative that takes two values.
        slopes: for "mask", a function of the parameters that gives those two values. The default is (0, 1).
        cuts_gradient: where the derivative is 0, the gradient is 0 even if the incoming one is inf or NaN.
            The default is true for a mask without `slopes`, as for ReLU in PyTorch.
        output_derivative: for "output", `derivative` in PyTorch. Only second derivatives need it.
        rounds_parameters: round the parameters to a 16-bit tensor's dtype, as PyTorch does for some thresholds.
        check: a function of the parameters that raises for bad values.
        parameter_derivatives: by parameter, a function like `derivative` for dy/dparameter. With one, that parameter
            may be a tensor that learns.
        tensor_reference: `reference` for parameters that are tensors, if that takes only numbers.
        replays: `slopes` reads only its arguments, so that a replay may skip it. Otherwise it runs at every call.
    """

    # Defaults, because Dynamo in torch 2.11 hashes the blank object that `with_` starts from.
    _name = ""
    _values: tuple[tuple[str, Value], ...] = ()  # those that `with_` has set
    learns = False  # whether any parameter is a tensor

    def __init__(
        self,
        name: str,
        forward: JITFunction,
        derivative: JITFunction,
        reference: Callable[..., Tensor],
        *,
        parameters: Mapping[str, float] | None = None,
        saves: Saves = "input",
        slopes: Callable[..., tuple[float, float]] | None = None,
        cuts_gradient: bool | None = None,
        output_derivative: Callable[..., Tensor] | None = None,
        rounds_parameters: bool = False,
        check: Callable[..., None] | None = None,
        parameter_derivatives: Mapping[str, JITFunction] | None = None,
        tensor_reference: Callable[..., Tensor] | None = None,
        replays: bool = False,
    ) -> None:
        definition = Definition(
            forward,
            derivative,
            reference,
            {key: float(value) for key, value in (parameters or {}).items()},
            saves,
            slopes or (lambda *_: (0.0, 1.0)),
            saves == "mask" and slopes is None if cuts_gradient is None else cuts_gradient,
            output_derivative,
            rounds_parameters,
            check,
            dict(parameter_derivatives or {}),
            tensor_reference or reference,
            replays or slopes is None or is_builtin(slopes),
        )
        _check_definition(name, definition)
        self._name = name
        _definitions[name] = definition
        _defaults[name] = self
        invalidate()

    @property
    def name(self) -> str:
        return self._name

    @property
    def definition(self) -> Definition:
        return _definitions[self._name]

    @property
    def saves(self) -> Saves:
        return "input" if self.learns else self.definition.saves

    @property
    def is_prelu(self) -> bool:
        return self.learns and self._name == "leaky_relu"

    @property
    def parameters(self) -> dict[str, Any]:
        chosen = dict(self._values)
        return {key: chosen.get(key, default) for key, default in self.definition.defaults.items()}

    @property
    def values(self) -> tuple[Any, ...]:
        return tuple(self.parameters.values())

    def with_(self, **parameters: float | Tensor) -> Self:
        """The same activation with other parameter values. It shares the compiled kernels.

        A value may be a tensor of one element, or of one for each channel. It is read at each call, and learns.
        """
        values = self.parameters
        for key, value in parameters.items():
            if key not in values:
                raise TypeError(f"{self._name} has no parameter {key!r}; it has: {', '.join(values) or 'none'}")
            values[key] = self._accepted(key, value)
        other = self.named(self._name, values)
        if self.definition.check is not None and not other.learns:
            self.definition.check(*values.values())
        return other

    @classmethod
    def named(cls, name: str, values: Mapping[str, Value]) -> Self:
        """A registered activation with these values, which unlike those of `with_` are not checked."""
        other = object.__new__(cls)
        other._name, other._values = name, tuple(values.items())
        other.learns = any(value is None or isinstance(value, Tensor) for value in values.values())
        return other

    def split(self, trailing: int) -> tuple["Activation", list[Tensor]]:
        """As an Op takes it: a setting, with None for each parameter that is a tensor, and those tensors as inputs.

        They are shaped to broadcast along the channels, which have `trailing` dimensions after them.
        """
        if not self.learns:
            return self, []
        shape = (-1, *[1] * trailing)
        tensors = [x.reshape(shape if x.numel() > 1 else ()) for x in self.values if isinstance(x, Tensor)]
        scalars = {key: None if isinstance(x, Tensor) else x for key, x in self.parameters.items()}
        return Activation.named(self._name, scalars), tensors

    def split_off(self, tensors: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """The inputs that `split` took, which come first among `tensors`, and the rest."""
        count = self.values.count(None)
        return tensors[:count], tensors[count:]

    def reference(self, x: Tensor, *tensors: Tensor) -> Tensor:
        """The activation, computed by PyTorch. Channels are dimension 1. `tensors` are those that `split` took."""
        if not self.learns:
            return self.definition.reference(x, *self.values)
        if not tensors:
            setting, inputs = self.split(max(x.dim() - 2, 0))
            return setting.reference(x, *inputs)
        # Autocast lowers PyTorch's prelu, as it does a product.
        if self.is_prelu and x.dtype != torch.float64 and not x.is_meta and torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        rest = iter(tensors)
        values = [next(rest) if value is None else value for value in self.values]
        return self.definition.tensor_reference(x, *values).to(x.dtype)

    def _accepted(self, key: str, value: object) -> float | Tensor:
        if isinstance(value, float | int | numbers.Real):
            return float(value)
        if not isinstance(value, Tensor):
            raise TypeError(f"{self._name}: {key} must be a number or a tensor, but got {type(value).__name__}")
        can_learn = key in self.definition.parameter_derivatives
        # A buffer or a frozen parameter may change or live on the device, so it stays a tensor where it can.
        is_state = isinstance(value, torch.nn.Parameter) or (
            value.is_floating_point() and (value.dim() > 0 or not value.is_cpu)
        )
        if value.numel() == 1 and not value.requires_grad and not (can_learn and is_state):
            return float(value)
        if not can_learn:
            raise TypeError(
                f"{self._name}: {key} can be a tensor only if the activation's definition has its derivative: "
                f"parameter_derivatives={{{key!r}: ...}}"
            )
        if value.dim() > 1 or not value.numel():
            raise RuntimeError(
                f"{self._name}: {key} must have one element, or one for each channel, but its shape is "
                f"{tuple(value.shape)}"
            )
        return value

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Activation) or self._name != other._name:
            return False
        if self.learns or other.learns:  # tensors count by identity
            pairs = zip(self.values, other.values, strict=True)
            return all(a is b or (type(a) is type(b) is float and a == b) for a, b in pairs)
        return self._values == other._values or self.values == other.values

    def __hash__(self) -> int:
        return hash(self._name)

    def __reduce__(self) -> tuple[object, ...]:
        return restore, (self._name, dict(self._values), type(self))

    def __repr__(self) -> str:
        shown = {k: f"tensor{list(x.shape)}" if isinstance(x, Tensor) else x for k, x in self.parameters.items()}
        return f"Activation({', '.join([repr(self._name), *(f'{k}={v}' for k, v in shown.items())])})"


ActivationLike = Activation | str | None


def required(activation: ActivationLike) -> Activation:
    """The activation that an argument is or names."""
    if isinstance(activation, Activation):
        return activation
    if not isinstance(activation, str):
        kind = None if activation is None else type(activation).__name__
        raise TypeError(f"activation must be a name such as 'relu' or a tilewise.Activation, but got {kind}")
    if activation not in _defaults:
        close = difflib.get_close_matches(activation.lower(), _defaults, n=1)
        hint = f"did you mean {close[0]!r}?" if close else "import the module that defines it first."
        raise ValueError(f"unknown activation {activation!r}: {hint} Registered: {', '.join(_defaults)}")
    return _defaults[activation]


def as_activation(activation: ActivationLike) -> Activation | None:
    """The same for an optional `activation=` argument."""
    return activation if activation is None or isinstance(activation, Activation) else required(activation)


def split_activation(activation: ActivationLike, dim: int, x: Any = None) -> tuple[Activation | None, list[Tensor]]:
    """`Activation.split` for an `activation=` argument, with the channels along `dim`. A `dim` of 0 or more needs x."""
    found = as_activation(activation)
    if found is None or not found.learns:
        return found, []
    return found.split(-1 - dim if dim < 0 else max(x.dim() - 1 - dim, 0))


def registered() -> dict[str, Activation]:
    """Every activation by name, the built-in ones first."""
    return dict(_defaults)


def seal_builtin() -> None:
    """Every name that is defined so far is a built-in one."""
    _builtin.update(_definitions)


def restore(name: str, parameters: dict[str, Value], cls: type[Activation]) -> Activation:
    """What a pickle calls."""
    return cls.named(required(name).name, parameters)


def _check_definition(name: str, definition: Definition) -> None:
    if not isinstance(name, str) or not name:
        raise TypeError(f"an activation's name must be a non-empty string, but got {name!r}")
    if name in _builtin:
        raise ValueError(f"{name!r} is a built-in activation; choose another name")
    if definition.saves not in ("input", "output", "mask"):
        raise ValueError(f"{name}: saves must be 'input', 'output' or 'mask', but got {definition.saves!r}")
    if not callable(definition.reference):
        raise TypeError(f"{name}: reference must be a function, but got {type(definition.reference).__name__}")
    if unknown := definition.parameter_derivatives.keys() - definition.defaults.keys():
        raise ValueError(f"{name}: parameter_derivatives names {sorted(unknown)}, which are not among the parameters")
    if definition.parameter_derivatives and definition.saves == "output":
        raise ValueError(f"{name}: parameter_derivatives need the input, so they do not go with saves='output'")
    by_parameter = {f"the derivative for {key}": function for key, function in definition.parameter_derivatives.items()}
    for role, function in {"forward": definition.forward, "derivative": definition.derivative, **by_parameter}.items():
        if not isinstance(function, KernelInterface):
            raise TypeError(f"{name}: {role} must be a @triton.jit function, but got {type(function).__name__}")
        if len(set(function.arg_names) - {"FAST"}) != 1 + len(definition.defaults):
            raise TypeError(
                f"{name}: {role} takes {function.arg_names}, but must take a tile "
                f"and then the parameters {list(definition.defaults)}"
            )
    if definition.saves == "mask" and definition.cuts_gradient and definition.slopes(*definition.defaults.values())[0]:
        raise ValueError(f"{name}: with cuts_gradient, the first of the two slopes must be 0")
    if definition.saves == "mask" and _builtin:  # a user's: the built-in ones are tested, and import should not compute
        _check_slopes(name, definition)


def _check_slopes(name: str, definition: Definition) -> None:
    """One bit cannot hold a third value, and the gradient would be silently wrong."""
    values = definition.defaults.values()
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.linspace(-9.01, 9.02, 200, dtype=torch.float64, device="cpu", requires_grad=True)
        (found,) = torch.autograd.grad(definition.reference(x, *values).sum(), x)
    slopes = definition.slopes(*values)
    strays = found[(found[:, None] - found.new_tensor(slopes)).abs().amin(1) > 1e-6]
    if len(strays):
        raise ValueError(
            f"{name}: saves='mask' needs a derivative that is always one of {slopes}, but the reference's is "
            f"also {strays[0]:.6g}. Give its two values with slopes=, or use saves='input'"
        )
