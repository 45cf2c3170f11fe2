"""Running layers in order, with neighbours joined into one kernel where nobody could tell the difference.

The plan is made anew at each call, from a few attribute reads a layer. So it cannot go stale when a hook is
added or a child replaced, and the layers themselves are never changed.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.lazy import LazyModuleMixin

from tilewise.autograd.arithmetic import add
from tilewise.autograd.fork import Skip, can_skip
from tilewise.autograd.linear_groups import Mlp, Projections
from tilewise.kernels.activation import Activation, ActivationLike, as_activation
from tilewise.kernels.dropout.op import as_probability, draw_seed
from tilewise.kernels.runtime import uses_kernels
from tilewise.nn import functional as F
from tilewise.nn.activation import ActivationLayer
from tilewise.nn.module import Module, has_stock_forward
from tilewise.nn.replay import Replayable, as_in_forward, can_replay, has_global_hooks, is_inside, replayed
from tilewise.nn.shapes import Identity


class FusesActivation(Module):
    """A layer whose kernel can add a residual and apply an activation before it stores.

    A subclass writes `fused`, and `result_shape` if it changes the shape. `Sequential` then hands it the sum
    and the activation that follow it.
    """

    activation: ActivationLike = None

    @property
    def channel_dim(self) -> int:
        """Of the result: `fused` applies an activation's parameter that has one element a channel along it."""
        return -1

    def forward(self, input: Tensor, *, residual: Tensor | None = None) -> Tensor:
        """activation(layer(input) + residual)."""
        return self.fused(input, self.activation, residual)

    def fused(self, input: Tensor, activation: ActivationLike, residual: Tensor | None) -> Tensor:
        """`forward`, with `activation` in the place of the layer's own. It leaves `input` as it is."""
        raise NotImplementedError(f"{type(self).__name__} must define fused(input, activation, residual)")

    def result_shape(self, input: Tensor) -> Sequence[int]:
        return input.shape

    def after(self, layer: object) -> Any:
        """If one Op can run `layer` and then this one: what has `fused` and `result_shape` for the two."""
        return None

    def __setattr__(self, name: str, value: Any) -> None:
        # Unchecked, a layer assigned here would become a child that the class's default hides, and never run.
        super().__setattr__(name, as_activation(value) if name == "activation" else value)

    def extra_repr(self) -> str:
        return super().extra_repr() + ("" if self.activation is None else f", activation={self.activation!r}")


class Affine(FusesActivation):
    """A layer that computes input @ weight.T + bias. Several in a row run as one `F.mlp`."""

    def operands(self) -> tuple[Tensor, Tensor | None]:
        """The weight [out, in] and the bias."""
        return self.weight, self.bias  # type: ignore[return-value]

    def fused(self, input: Tensor, activation: ActivationLike, residual: Tensor | None) -> Tensor:
        weight, bias = self.operands()
        return F.linear(input, weight, bias, activation=activation, residual=residual)

    def result_shape(self, input: Tensor) -> Sequence[int]:
        return (*input.shape[:-1], self.operands()[0].shape[0])


class Fork:
    """In a chain: keep the current tensor, or `shortcut` of it, for the matching `Join`."""

    def __init__(self, shortcut: Any = None) -> None:
        self.shortcut = shortcut

    def keep(self, x: Tensor, skip: Skip | None) -> Tensor | Skip:
        if self.shortcut is None:
            return skip or x
        return self.shortcut(x) if skip is None else skip.past(self.shortcut, x)


class Join:
    """In a chain: add what the matching `Fork` kept."""

    def add(self, x: Tensor, kept: Tensor) -> Tensor:
        return add(x, kept)

    def fits(self, layer: FusesActivation, x: Tensor, kept: Tensor) -> bool:
        """Whether the layer's epilogue can add. It cannot enlarge its result, as a global context block's sum does."""
        return has_shape(x) and has_shape(kept) and kept.shape == tuple(layer.result_shape(x))

    def lay_out(self, y: Tensor, kept: Tensor) -> Tensor:
        """An epilogue's sum, in the layout that `add` would give it."""
        return y


FORK, JOIN = Fork(), Join()


class Chain(Replayable):
    """A module whose `forward` is nothing but its layers in a row."""

    def data_flow(self) -> Iterable[object]:
        """The layers in order, with a `Fork` and a `Join` around those that a skip connection passes by."""
        raise NotImplementedError(f"{type(self).__name__} must define data_flow()")

    def forward(self, input: Any) -> Any:
        return replayed(self, (input,), _run_chain, self, input)


def _run_chain(chain: Chain, input: Any) -> Any:
    return run(chain.data_flow(), input)


class OwnWork:
    """In a chain: what its module computes besides calling its children. It fuses as a `FusesActivation` does."""

    activation: ActivationLike = None
    activates = True  # its kernel can apply one

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module

    @property
    def name(self) -> str:
        return type(self.module).__name__

    def __call__(self, x: Tensor) -> Tensor:
        return self.fused(x, None, None)

    def fused(self, input: Tensor, activation: ActivationLike, residual: Tensor | None) -> Tensor:
        raise NotImplementedError

    def result_shape(self, input: Tensor) -> Sequence[int]:
        return input.shape

    def after(self, layer: object) -> Any:
        return None


class Stretch:
    """In a chain: a step that may come apart into several."""

    def data_flow(self) -> Sequence[object] | None:
        raise NotImplementedError


class Gating:
    """In a chain: activation(gate(x)) * up(x)."""

    def as_step(self) -> "Step | None":
        """The gate's, with `up` in it, if the three are layers that can fuse."""
        raise NotImplementedError


class Step:
    """A layer, with the neighbours whose work its kernel takes over."""

    def __init__(self, layer: Any, fuses: bool) -> None:
        self.layer, self.fuses = layer, fuses
        self.activation: Activation | None = layer.activation if fuses else None
        self.follower: ActivationLayer | None = None
        self.up: Affine | None = None  # a layer that reads the same input, and whose result multiplies this one's
        self.dropout: torch.nn.Dropout | None = None  # before the sum
        self.join: Join | None = None
        self.leads_on = False  # it and the next step are layers of one `mlp`, or a `pair`
        self.pair: Any = None  # runs the step before and this one

    @property
    def learns(self) -> bool:
        return self.activation is not None and self.activation.learns

    @property
    def is_bare(self) -> bool:
        return self.activation is None and self.dropout is None and self.join is None

    @property
    def can_activate(self) -> bool:
        return self.activation is self.dropout is None and (not isinstance(self.layer, OwnWork) or self.layer.activates)

    @property
    def can_lead_on(self) -> bool:
        if self.activation is None or self.join is not None or self.learns or not is_affine(self.layer):
            return False
        return self.up is None or self.activation.saves == "input"


def has_shape(x: object) -> bool:
    return isinstance(x, Tensor) and not x.is_nested


def is_affine(layer: object) -> bool:
    return getattr(type(layer), "fused", None) is Affine.fused


def is_watched(layer: torch.nn.Module) -> bool:
    """Whether anything but the class's `forward` would run, or notice, if the layer were called."""
    if is_inside():
        return False
    # Lazy first: the compiler removes such a layer's hook as it calls it, and fails if it has read the hooks before.
    own = layer.__dict__  # a module's attributes are slow to read, and this runs for every layer at every call
    return isinstance(layer, LazyModuleMixin) or bool(
        own["_forward_hooks"]
        or own["_forward_pre_hooks"]
        or own["_backward_hooks"]
        or own["_backward_pre_hooks"]
        or "forward" in own
        or ("_compiled_call_impl" in own and own["_compiled_call_impl"] is not None)
    )


def can_bypass(layer: Any) -> bool:
    """Whether the layer's work may be done without calling it. A parametrisation is a child, and prevents that."""
    if not has_stock_forward(layer) or as_in_forward(layer, is_watched(layer)):
        return False
    return isinstance(layer, Chain) or not layer._modules


def is_plain_affine(layer: Any) -> bool:
    """Whether `project` may do its work."""
    return is_affine(layer) and can_bypass(layer) and layer.activation is None


def plan(layers: Iterable[object]) -> list[Step]:
    """All the steps, as things stand."""
    ahead, steps = list(layers)[::-1], []
    while ahead:
        steps += _next_steps(ahead)
    return steps


def _next_steps(ahead: list[Any], keeps_whole: bool = False) -> list[Step]:
    """Take layers off the stack, up to one that does not fuse: its hook or its own code may change those after it.

    If it `keeps_whole`, a chain that fuses with neither of its neighbours is one step, and so can be replayed.
    """
    # torch.jit.trace checks that a run without gradients records the same, and there `mlp` takes another path.
    if has_global_hooks() or torch.jit.is_tracing():
        return [Step(ahead.pop(), False)]
    steps: list[Step] = []
    while ahead and (not steps or steps[-1].fuses):
        layer = ahead.pop()
        last = steps[-1] if steps else None
        if isinstance(layer, Join) and last is not None and last.activation is None and last.join is None:
            last.join = layer
        elif type(layer) in (Identity, torch.nn.Identity) and not as_in_forward(layer, is_watched(layer)):
            continue
        elif isinstance(layer, Stretch) and (parts := layer.data_flow()) is not None:
            ahead.extend(parts[::-1])
        elif isinstance(layer, Gating):
            steps.append(layer.as_step() or Step(layer, False))
        elif not can_bypass(layer):
            steps.append(_paired(last, layer) if isinstance(layer, OwnWork) else Step(layer, False))
        elif isinstance(layer, FusesActivation):
            if last is not None and is_affine(layer):
                last.leads_on = last.can_lead_on
            steps.append(_paired(last, layer))
        elif isinstance(layer, ActivationLayer) and last is not None and last.can_activate:
            last.activation, last.follower = layer.activation, layer
        elif isinstance(layer, Chain):
            if keeps_whole and all(map(_starts_anew, ahead[-1:])) and (last is None or _starts_anew(layer)):
                steps.append(Step(layer.forward, False))
            else:
                ahead.extend(list(layer.data_flow())[::-1])
        elif not isinstance(layer, torch.nn.Dropout):
            steps.append(Step(layer, False))
        elif layer.p == 0 or not layer.training:
            continue
        elif last is not None and last.is_bare and is_affine(last.layer):
            last.dropout = layer
        else:
            steps.append(Step(layer, False))
    return steps


def _starts_anew(layer: object) -> bool:
    """Whether the step before the layer can neither take over any of its work nor lead on to it."""
    while isinstance(layer, Chain) and can_bypass(layer):
        layer = next(iter(layer.data_flow()), None)
    if isinstance(layer, FusesActivation):
        return not is_affine(layer) and type(layer).after is FusesActivation.after
    return not isinstance(layer, Join | OwnWork | ActivationLayer | torch.nn.Dropout | torch.nn.Identity | None)


def _paired(last: Step | None, layer: FusesActivation | OwnWork) -> Step:
    """The layer's step, which takes over the one before if it can, as BatchNorm does a convolution."""
    step = Step(layer, True)
    if last is not None and last.is_bare:
        step.pair = layer.after(last.layer)
        last.leads_on = step.pair is not None
    return step


def run(layers: Iterable[object], x: Any, kept: Sequence[Tensor] = ()) -> Any:
    """Pass x through the layers. Their last joins may add what earlier forks have `kept`."""
    return _run(layers, x, list(kept))


def run_open(layers: Iterable[object], x: Any) -> tuple[Any, list[Tensor]]:
    """The result, and what is kept by the forks that have no join among these layers."""
    kept: list[Tensor | Skip] = []
    return _run(layers, x, kept), [y.tensor() if isinstance(y, Skip) else y for y in kept]


def _run(layers: Iterable[object], x: Any, kept: list[Tensor | Skip]) -> Any:
    waiting: list[Step] = []  # the first layers of an `mlp`
    skip: Skip | None = None  # of a fork, until the step after it has run
    ahead = list(layers)[::-1]
    while ahead:
        for step in _next_steps(ahead, keeps_whole=can_replay(x)):
            if step.leads_on:
                waiting.append(step)
            elif isinstance(step.layer, Fork):
                skip = Skip(x) if can_skip(x) else None
                kept.append(step.layer.keep(x, skip))
            else:
                x = _run_step(step, waiting, x, kept) if skip is None else _run_branch(step, waiting, skip, kept)
                waiting, skip = [], None
    return x


def _run_branch(step: Step, waiting: list[Step], skip: Skip, kept: list[Tensor | Skip]) -> Any:
    """The first step after a fork. The fork's two gradients add up in its backward, or in that of the shortcut."""
    if kept[-1] is skip and step.join is None:
        return skip.past(_run_step, step, waiting, skip.x, kept)
    return _run_step(step, waiting, skip.tensor() if step.fuses else skip.x, kept)


def _run_step(step: Step, waiting: list[Step], x: Any, kept: list[Tensor | Skip]) -> Any:
    if step.fuses:
        return _run_fused(step, waiting, x, None if step.join is None else _take(kept))
    return step.layer.add(x, _take(kept)) if isinstance(step.layer, Join) else step.layer(x)


def _take(kept: list[Tensor | Skip]) -> Tensor:
    last = kept.pop()
    return last.tensor() if isinstance(last, Skip) else last


def _run_fused(step: Step, waiting: list[Step], x: Tensor, residual: Tensor | None) -> Tensor:
    layer, join, follower = step.pair or step.layer, step.join, step.follower
    if step.up is not None:
        return F.gated(*project(x, [layer, step.up]), step.activation)  # type: ignore[arg-type, call-arg]
    adds = join is None or residual is None or join.fits(layer, x, residual)
    if adds and (follower is None or not step.learns or follower.fuses_along(layer.channel_dim, x.dim())):
        y = _call(step, waiting, x, step.activation, residual)
        return y if join is None or residual is None else join.lay_out(y, residual)
    y = _call(step, waiting, x, None, None)
    y = y if join is None or residual is None else join.add(y, residual)
    return F.activate(y, step.activation) if follower is None else follower.forward(y)


def _call(step: Step, waiting: list[Step], x: Tensor, activation: ActivationLike, residual: Tensor | None) -> Tensor:
    layer, dropout = step.layer, step.dropout
    if step.pair is not None:
        return step.pair.fused(x, activation, residual)
    if dropout is None:
        return _mlp(waiting, layer, x, activation, residual) if waiting else layer.fused(x, activation, residual)
    if isinstance(x, Tensor) and uses_kernels(x, residual, *layer.operands()):
        return _mlp(waiting, layer, x, None, residual, as_probability(dropout.p))
    y = dropout.forward(_mlp(waiting, layer, x, None, None) if waiting else layer.fused(x, None, None))
    return y if residual is None or step.join is None else step.join.add(y, residual)


def _mlp(
    waiting: list[Step], last: Affine, x: Tensor, activation: ActivationLike, residual: Tensor | None, p: float = 0.0
) -> Tensor:
    outer = as_activation(activation)
    if outer is not None and outer.learns:
        *before, step = waiting
        return last.fused(_run_fused(step, before, x, None), outer, residual)
    up = waiting[0].up if waiting else None
    layers = [*([] if up is None else [up]), *[step.layer for step in waiting], last]
    op = Mlp.of((*[step.activation for step in waiting], outer), up is not None, p)
    return op(x, residual, draw_seed(x) if p else None, *[tensor for layer in layers for tensor in layer.operands()])


def project(x: Tensor, layers: Iterable[Affine]) -> tuple[Tensor, ...]:
    """Each layer's result for x, by one Op."""
    return _PROJECTIONS(x, *[tensor for layer in layers for tensor in layer.operands()])


_PROJECTIONS = Projections()
