"""What a rewritten graph calls. A step holds its settings, and gets the tensors from its node's arguments.

A container's graph knows no shapes, so a step looks at them when it runs, and takes apart what its kernel cannot fuse.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tilewise.autograd import linear_groups
from tilewise.autograd.arithmetic import add
from tilewise.autograd.fork import Skip, can_skip
from tilewise.kernels.activation import Activation
from tilewise.kernels.dropout.op import draw_seed
from tilewise.kernels.runtime import uses_kernels
from tilewise.nn import functional as F
from tilewise.nn.functional import norm
from tilewise.nn.functional.conv import conv_op

_PROJECTIONS = linear_groups.Projections()


@dataclass(frozen=True)
class Step:
    forks: bool = False  # it also returns its first input, for that tensor's later readers: see autograd/fork.py
    inplace: bool = False  # it writes its result over its first input

    @property
    def __name__(self) -> str:
        return type(self).__qualname__.lower()

    def __call__(self, x: Any, *operands: Any, **named: Any) -> Any:
        if not self.forks:
            return self.run(x, *operands, **named)
        if not can_skip(x):
            return self.run(x, *operands, **named), x
        skip = Skip(x)
        return skip.past(lambda: self.run(x, *operands, **named)), skip.tensor()

    def run(self, *args: Any, **named: Any) -> Any:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Call(Step):
    """A function of Tilewise's that takes over no neighbour, such as pooling."""

    function: Callable[..., Any]

    def run(self, *args: Any, **named: Any) -> Any:
        return self.function(*args, **named)


@dataclass(frozen=True, kw_only=True)
class Inline(Call):
    """A function that calls only PyTorch, and changes none of its inputs."""


@dataclass(frozen=True, kw_only=True)
class Activate(Step):
    """Where a parameter of the activation is None, its value is a tensor among `learned`, with channels along `dim`."""

    activation: Activation | None = None
    dim: int = 1

    def run(self, x: Tensor, learned: Sequence[Tensor] = ()) -> Tensor:
        return F.activate(x, self.with_tensors(learned), self.inplace, dim=self.dim)

    def with_tensors(self, learned: Sequence[Tensor]) -> Activation | None:
        if not learned or self.activation is None:
            return self.activation
        tensors = iter(learned)
        values = {name: next(tensors) if value is None else value for name, value in self.activation.parameters.items()}
        return Activation.named(self.activation.name, values)


@dataclass(frozen=True, kw_only=True)
class PReLU(Activate):
    """Unlike other activations that learn, it is lowered by autocast."""

    def run(self, x: Tensor, learned: Sequence[Tensor] = ()) -> Tensor:
        return F.prelu(x, *learned)


@dataclass(frozen=True, kw_only=True)
class Gated(Step):
    activation: Activation

    def run(self, gate: Tensor, up: Tensor) -> Tensor:
        return F.gated(gate, up, self.activation)


@dataclass(frozen=True, kw_only=True)
class Dropout(Step):
    p: float

    def run(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.p, True, self.inplace)


@dataclass(frozen=True, kw_only=True)
class Layer(Step):
    """A step whose kernel can add a residual, and `then` apply an activation, before it stores."""

    then: Activate | None = None

    def run(self, x: Tensor, *operands: Any, residual: Tensor | None = None, learned: Sequence[Tensor] = ()) -> Tensor:
        then = self.then
        if residual is not None and tuple(residual.shape) != tuple(self.result_shape(x, *operands)):
            y = add(self.fused(x, *operands, activation=None, residual=None), residual)
        elif then is not None and learned and not self.can_learn(then, learned, x, operands):
            y = self.fused(x, *operands, activation=None, residual=residual)
        else:
            return self.fused(x, *operands, activation=then.with_tensors(learned) if then else None, residual=residual)
        return y if then is None else then.run(y, learned)

    def can_learn(self, then: Activate, learned: Sequence[Tensor], x: Tensor, operands: Sequence[Any]) -> bool:
        """Whether the activation's channels are the layer's."""
        is_along = (then.dim - self.channel_dim(*operands)) % max(x.dim(), 1) == 0
        return is_along or all(parameter.numel() == 1 for parameter in learned)

    def fused(self, x: Tensor, *operands: Any, activation: Activation | None, residual: Tensor | None) -> Tensor:
        raise NotImplementedError

    def result_shape(self, x: Tensor, *operands: Any) -> Sequence[int]:
        return x.shape

    def channel_dim(self, *operands: Any) -> int:
        return -1


@dataclass(frozen=True, kw_only=True)
class Dense(Layer):
    """Linear layers in a row, with the `hidden` activations between them. The operands are their weights and biases.

    If `gated`, one more layer comes first, whose result multiplies the first activation's. Dropout precedes the sum.
    """

    hidden: tuple[Activation | None, ...] = ()
    gated: bool = False
    dropout: float = 0.0

    def fused(self, x: Tensor, *parameters: Any, activation: Activation | None, residual: Tensor | None) -> Tensor:
        if not self.hidden and not self.dropout:
            return F.linear(x, *parameters, activation=activation, residual=residual)
        if self.dropout and not uses_kernels(x, residual, *parameters):  # PyTorch then draws the mask
            y = Dense(hidden=self.hidden, gated=self.gated).run(x, *parameters)
            return F.dropout(y, self.dropout) if residual is None else add(F.dropout(y, self.dropout), residual)
        op = linear_groups.Mlp.of((*self.hidden, activation), self.gated, self.dropout)
        return op(x, residual, draw_seed(x) if self.dropout else None, *parameters)

    def result_shape(self, x: Tensor, *parameters: Any) -> Sequence[int]:
        return *x.shape[:-1], *parameters[-2].shape[:-1]


@dataclass(frozen=True)
class Projections(Step):
    """Linear layers side by side, which share their backward pass."""

    def run(self, x: Tensor, *parameters: Tensor | None) -> tuple[Tensor, ...]:
        return _PROJECTIONS(x, *parameters)


@dataclass(frozen=True, kw_only=True)
class Convolution(Layer):
    """The operands are the weight, the bias, and the window as `conv_op` takes it."""

    rank: int

    def op(self, weight: Tensor, window: Sequence[Any], activation: Activation | None = None) -> Any:
        return conv_op(self.rank, weight.shape[2:] if isinstance(window[1], str) else (), activation, None, *window)

    def fused(self, x: Tensor, *operands: Any, activation: Activation | None, residual: Tensor | None) -> Tensor:
        weight, bias, window = operands
        setting, learned = (None, []) if activation is None else activation.split(self.rank)
        return self.op(weight, window, setting)(x, weight, bias, residual, *learned)

    def result_shape(self, x: Tensor, *operands: Any) -> Sequence[int]:
        weight, _, window = operands
        return self.op(weight, window).product_spec(x, weight, None).shape

    def channel_dim(self, *operands: Any) -> int:
        return -1 - self.rank


@dataclass(frozen=True, kw_only=True)
class Norm(Layer):
    """The operands are `function`'s."""

    function: Callable[..., Tensor]

    def fused(self, x: Tensor, *operands: Any, activation: Activation | None, residual: Tensor | None) -> Tensor:
        return self.function(x, *operands, activation=activation, residual=residual)

    def channel_dim(self, *operands: Any) -> int:
        return 1 if self.function is F.group_norm else -1


@dataclass(frozen=True, kw_only=True)
class BatchNorm(Layer):
    """The operands are a `BatchNormState`'s fields, and then those of a convolution that comes `first`."""

    first: Convolution | None = None
    check_rank: Callable[[Any, Tensor], None] | None = None  # a layer's method, which does not use its layer

    def fused(self, x: Tensor, *operands: Any, activation: Activation | None, residual: Tensor | None) -> Tensor:
        state, conv = norm.BatchNormState(*operands[0]).for_input(x), None
        if self.check_rank is not None:
            self.check_rank(None, x)
        if self.first is not None:
            _, weight, bias, window = operands
            conv = norm.Convolution(self.first.op(weight, window), weight, bias)
        return norm.normalize_batch(x, state, activation, residual, conv)

    def result_shape(self, x: Tensor, *operands: Any) -> Sequence[int]:
        return x.shape if self.first is None else self.first.result_shape(x, *operands[1:])

    def channel_dim(self, *operands: Any) -> int:
        return 1


@dataclass(frozen=True, kw_only=True)
class OwnLayer(Layer):
    """A user's `FusesActivation`, which is the operand. Its Python runs at every call."""

    def fused(self, x: Tensor, *operands: Any, activation: Activation | None, residual: Tensor | None) -> Tensor:
        return operands[0].fused(x, activation, residual)

    def result_shape(self, x: Tensor, *operands: Any) -> Sequence[int]:
        return operands[0].result_shape(x)

    def channel_dim(self, *operands: Any) -> int:
        return operands[0].channel_dim
