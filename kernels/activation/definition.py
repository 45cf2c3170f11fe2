"""`Activation`, and the registry behind it."""

import difflib
import numbers
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor
from triton.runtime import KernelInterface

from tilewise.kernels.runtime.settings import invalidate

Saves = Literal["input", "output", "mask"]


class Definition(NamedTuple):
    """The arguments of `Activation`, which its docstring explains."""

    forward: Any
    derivative: Any
    reference: Callable[..., Tensor]
    defaults: dict[str, float]
    saves: Saves
    slopes: Callable[..., tuple[float, float]]
    cuts_gradient: bool
    output_derivative: Callable[..., Tensor] | None
    rounds_parameters: bool
    check: Callable[..., None] | None


_definitions: dict[str, Definition] = {}
_defaults: dict[str, "Activation"] = {}
_builtin: set[str] = set()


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
    """

    # Defaults, because Dynamo in torch 2.11 hashes the blank object that `with_` starts from.
    _name = ""
    _values: tuple[tuple[str, float], ...] = ()  # those that `with_` has set

    # Level 2 puts its differentiable function here, since imports run only downward.
    differentiable: ClassVar[Callable[..., Tensor]]

    def __init__(
        self,
        name: str,
        forward: Any,
        derivative: Any,
        reference: Callable[..., Tensor],
        *,
        parameters: Mapping[str, float] | None = None,
        saves: Saves = "input",
        slopes: Callable[..., tuple[float, float]] | None = None,
        cuts_gradient: bool | None = None,
        output_derivative: Callable[..., Tensor] | None = None,
        rounds_parameters: bool = False,
        check: Callable[..., None] | None = None,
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
        return self.definition.saves

    @property
    def parameters(self) -> dict[str, float]:
        chosen = dict(self._values)
        return {key: chosen.get(key, default) for key, default in self.definition.defaults.items()}

    @property
    def values(self) -> tuple[float, ...]:
        return tuple(self.parameters.values())

    def with_(self, **parameters: float) -> "Activation":
        """The same activation with other parameter values. It shares the compiled kernels."""
        values = self.parameters
        for key, value in parameters.items():
            if key not in values:
                raise TypeError(f"{self._name} has no parameter {key!r}; it has: {', '.join(values) or 'none'}")
            if not isinstance(value, (float, int, Tensor, numbers.Real)):
                raise TypeError(f"{self._name}: {key} must be a number, but got {type(value).__name__}")
            values[key] = float(value)
        if self.definition.check is not None:
            self.definition.check(*values.values())
        other = object.__new__(Activation)
        other._name = self._name
        other._values = tuple(values.items())
        return other

    def reference(self, x: Tensor) -> Tensor:
        """The activation, computed by PyTorch."""
        return self.definition.reference(x, *self.values)

    def __call__(self, x: Tensor, inplace: bool = False) -> Tensor:
        return Activation.differentiable(x, self, inplace)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Activation) or self._name != other._name:
            return False
        return self._values == other._values or self.values == other.values

    def __hash__(self) -> int:
        return hash(self._name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self._name, dict(self._values))

    def __repr__(self) -> str:
        return f"Activation({', '.join([repr(self._name), *(f'{k}={v}' for k, v in self.parameters.items())])})"


ActivationLike = Activation | str | None


def as_activation(activation: ActivationLike) -> Activation | None:
    """What an `activation=` argument means."""
    if activation is None or isinstance(activation, Activation):
        return activation
    if not isinstance(activation, str):
        raise TypeError(
            f"activation must be a name such as 'relu' or a tilewise.Activation, but got {type(activation).__name__}"
        )
    return named(activation)


def named(name: str) -> Activation:
    if name not in _defaults:
        close = difflib.get_close_matches(name.lower(), _defaults, n=1)
        hint = f"did you mean {close[0]!r}?" if close else "import the module that defines it first."
        raise ValueError(f"unknown activation {name!r}: {hint} Registered: {', '.join(_defaults)}")
    return _defaults[name]


def registered() -> dict[str, Activation]:
    """Every activation by name, the built-in ones first."""
    return dict(_defaults)


def seal_builtin() -> None:
    _builtin.update(_definitions)


def _restore(name: str, parameters: dict[str, float]) -> Activation:
    return named(name).with_(**parameters) if parameters else named(name)


def _check_definition(name: str, definition: Definition) -> None:
    if not isinstance(name, str) or not name:
        raise TypeError(f"an activation's name must be a non-empty string, but got {name!r}")
    if name in _builtin:
        raise ValueError(f"{name!r} is a built-in activation; choose another name")
    if definition.saves not in ("input", "output", "mask"):
        raise ValueError(f"{name}: saves must be 'input', 'output' or 'mask', but got {definition.saves!r}")
    if not callable(definition.reference):
        raise TypeError(f"{name}: reference must be a function, but got {type(definition.reference).__name__}")
    for role, function in (("forward", definition.forward), ("derivative", definition.derivative)):
        if not isinstance(function, KernelInterface):
            raise TypeError(f"{name}: {role} must be a @triton.jit function, but got {type(function).__name__}")
        if len(set(function.arg_names) - {"FAST"}) != 1 + len(definition.defaults):
            raise TypeError(
                f"{name}: {role} takes {function.arg_names}, but must take a tile "
                f"and then the parameters {list(definition.defaults)}"
            )
    if definition.saves == "mask" and definition.cuts_gradient and definition.slopes(*definition.defaults.values())[0]:
        raise ValueError(f"{name}: with cuts_gradient, the first of the two slopes must be 0")
    if definition.saves == "mask" and _builtin:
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
