"""Stock layers and containers of them. Their code is PyTorch's or ours, so their graph needs no Dynamo.

Every call describes the layers anew: their classes, their settings and the names of their tensors. That takes about a
microsecond a layer, and is the key to a graph that is built once from the description alone. So a graph cannot go
stale, and equal blocks share one.
"""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer

from tilewise.autograd.arithmetic import add
from tilewise.autograd.fork import Skip
from tilewise.kernels.runtime import hooks, internals, uses_kernels
from tilewise.kernels.runtime.checkpoints import as_in_forward
from tilewise.nn.activation import Activate
from tilewise.nn.functional.norm import BatchNormState, normalize_batch
from tilewise.nn.fusing import FusesActivation
from tilewise.nn.graph import nodes, replay, rules, spelling, steps
from tilewise.nn.graph.tracing import ENTRY, Marks, mark
from tilewise.nn.module import Module, has_stock_forward, home_of

_NAMES = """
    Linear Conv1d Conv2d Conv3d ConvTranspose1d ConvTranspose2d ConvTranspose3d Fold Unfold
    BatchNorm1d BatchNorm2d BatchNorm3d GroupNorm LayerNorm RMSNorm MaxPool2d AvgPool2d AdaptiveAvgPool2d
    CELU ELU GELU GLU SELU SiLU Mish PReLU ReLU ReLU6 LeakyReLU Sigmoid LogSigmoid Tanh Tanhshrink
    Hardshrink Hardsigmoid Hardswish Hardtanh Softplus Softshrink Softsign
    Softmax LogSoftmax CrossEntropyLoss Dropout Identity Flatten Unflatten
"""
NAMESAKES = frozenset(getattr(torch.nn, name) for name in _NAMES.split())  # the layers of torch.nn that we have too
_FUNCTIONS = spelling.ACTIVATIONS | spelling.CONVOLUTIONS | spelling.NORMS | spelling.ALONE
_functions = operator.attrgetter(*_FUNCTIONS, "linear", "batch_norm", "dropout", "prelu")
_STOCK = ("tilewise.nn.", "torch.nn.modules.")
_SEQUENTIAL = torch.nn.Sequential.forward
_UNPATCHED = _functions(torch.nn.functional)


class Container(Module):
    """A module whose `forward` is nothing but its layers in a row."""

    _adds_input: ClassVar[bool] = False  # to the last layer's result

    def _in_order(self) -> Sequence[Any]:
        return tuple(self._modules.values())

    def forward(self, input: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return _traced(self, input)
        if not self._adds_input:
            return run(self._in_order(), input)
        if (stretch := _stretch([self], input, is_called=True)).length:
            return stretch.function(input, *stretch.tensors)
        skip = Skip(input) if isinstance(input, Tensor) else None
        return skip.past(run, self._in_order(), input, skip) if skip else add(run(self._in_order(), input), input)


def _traced(layer: Container, input: Any) -> Any:
    """Dynamo follows this, and whichever backend it serves gets the graph after our rules."""
    mark()
    x = input
    for child in layer._in_order():
        x = in_pytorch(child, x) if _is_bypassed(child) else child(x)
    return x + input if layer._adds_input else x


def _is_bypassed(layer: object) -> bool:
    """Whether Dynamo is to trace its namesake's code. A converted layer does that itself, and so keeps its name."""
    return (
        isinstance(layer, Module) and has_stock_forward(layer) and not is_watched(layer) and ENTRY not in layer.__dict__
    )


def in_pytorch(layer: Any, *args: Any, **kwargs: Any) -> Any:
    """The layer's `forward` for Dynamo. One of ours is spelled as its namesake is, which the rules know."""
    namesake = _namesake_of(type(layer))
    is_usual = namesake != "" and len(args) == 1 and not kwargs
    if is_usual and namesake.startswith("BatchNorm") and layer.momentum is None:
        layer._check_input_dim(*args)  # PyTorch's code would break the graph to read the count of batches
        return normalize_batch(args[0], BatchNormState.of(layer).for_input(args[0]), None, None)
    is_pinned = namesake.startswith("Conv") and (getattr(layer, "algorithm", None) or "_conv_forward" in layer.__dict__)
    if not is_usual or not isinstance(layer, Module) or is_pinned:
        return type(layer).forward(layer, *args, **kwargs)
    if namesake in ("Conv1d", "Conv2d", "Conv3d"):
        return getattr(torch.nn, namesake)._conv_forward(layer, args[0], layer.weight, layer.bias)
    return getattr(torch.nn, namesake).forward(layer, args[0])


@internals.assume_constant_result
def _namesake_of(cls: type) -> str:
    kind = _kind_of(cls)
    return kind.base.__name__ if kind and kind.base in NAMESAKES else ""


def run(layers: Sequence[Any], x: Any, skip: Skip | None = None) -> Any:
    """Pass x through the layers, and add what `skip` holds. Code of the user's may change the layers after it."""
    layers = as_in_forward(id(layers[-1]), layers) if layers else layers  # a hook adds a copy to a `Residual`'s
    while layers:
        stretch = _stretch(layers, x, adds=skip is not None)
        if skip is not None and stretch.length == len(layers):
            return stretch.function(x, *stretch.tensors, skip.tensor())
        x = stretch.function(x, *stretch.tensors) if stretch.length else layers[0](x)
        layers = layers[stretch.length or 1 :]
    return x if skip is None else add(x, skip.tensor())


def alone(layer: torch.nn.Module, inputs: Sequence[Any]) -> "Stretch":
    """A converted layer of torch.nn whose hooks are already running. The function takes the other inputs last."""
    return _stretch([layer], inputs[0], is_called=True, others=len(inputs) - 1)


class Stretch(NamedTuple):
    length: int = 0  # in layers
    function: Any = None
    tensors: Sequence[object] = ()


def _stretch(layers: Sequence[Any], x: object, is_called: bool = False, adds: bool = False, others: int = 0) -> Stretch:
    """As many of the first layers as are stock. A checkpoint's recomputation takes those that forward took."""
    found = Stretch()
    if isinstance(x, Tensor) and uses_kernels(x) and is_unwatched():
        descriptions, tensors, _ = describe(layers, is_called)
        try:
            function = descriptions and _compiled(descriptions, adds and len(descriptions) == len(layers), others)
        except TypeError:  # a setting is a list
            function = None
        found = Stretch(len(descriptions), function, tensors) if function else found
    return as_in_forward(id(layers[0]), found)


def is_sequential(layer: torch.nn.Module) -> bool:
    """Whether it is one of PyTorch's that runs its children in order."""
    return _runs_in_order(type(layer))


def _runs_in_order(cls: Any) -> bool:
    return cls.forward is _SEQUENTIAL and cls.__iter__ is torch.nn.Sequential.__iter__


def holds_users_code(layer: torch.nn.Module) -> bool:
    """Whether one of its children is converted, and not stock."""
    return any(ENTRY in vars(child) and _kind_of(type(child)) is None for child in layer.children())


def is_container(layer: torch.nn.Module) -> bool:
    return is_sequential(layer) or (isinstance(layer, Container) and has_stock_forward(layer))


def calls_of(container: Any, names: Mapping[int, str]) -> Iterator[nodes.Call]:
    """For `explain`: what a call of the container would run in its graphs."""
    if not isinstance(container, Container) and ENTRY not in vars(container):
        return
    layers = [container] if describe([container], is_called=True)[0] else list(_children(container))
    while layers:
        descriptions, _, visited = describe(layers, is_called=layers[0] is container)
        if _compiled(descriptions, False, 0):
            yield from nodes.calls(build(descriptions, layers=visited), names)
        del layers[: len(descriptions) or 1]


def _children(container: Any) -> Iterable[Any]:
    return container._in_order() if isinstance(container, Container) else container._modules.values()


def is_unwatched() -> bool:
    """Whether nobody expects calls of PyTorch's functions: a `TorchFunctionMode`, or a patch of one."""
    return not internals.has_function_mode() and _functions(torch.nn.functional) == _UNPATCHED


def is_watched(layer: torch.nn.Module) -> bool:
    """Whether anything but the class's `forward` would run, or notice, if the layer were called."""
    # Lazy first: the compiler removes such a layer's hook as it calls it, and fails if it has read the hooks before.
    if isinstance(layer, torch.nn.modules.lazy.LazyModuleMixin) or hooks.has_hooks(layer):
        return True
    return _is_wrapped(layer.__dict__) or hooks.has_global_hooks()


def _is_wrapped(own: dict[str, Any]) -> bool:
    """Whether a layer with these attributes has a `forward` of its own that is not its entry's."""
    return "forward" in own and not (ENTRY in own and getattr(own["forward"], "__self__", None) is own[ENTRY])


class _Kind(NamedTuple):
    """What all layers of a class have in common."""

    base: type  # a namesake, `Activate`, `Container` or `FusesActivation`
    names: tuple[str, ...]  # of its settings
    settings: Callable[[dict[str, Any]], object]


def _kind_of(cls: Any) -> _Kind | None:
    """None if a call may run code that is neither PyTorch's nor ours, other than a `fused` method."""
    return _kind_with(cls, cls.__call__, cls.forward, getattr(cls, "fused", None), getattr(cls, "_conv_forward", None))


@lru_cache(1024)
def _kind_with(cls: Any, call: object, forward: object, *helpers: object) -> _Kind | None:
    """The methods are arguments so that a patch of one is noticed."""
    if call is not torch.nn.Module.__call__ or not home_of(forward).startswith(_STOCK):
        return None
    base = next((base for base in cls.__mro__ if base in NAMESAKES or base is Activate), None)
    is_patched = not all(home_of(helper).startswith(_STOCK) for helper in helpers if helper)
    if issubclass(cls, Container) or _runs_in_order(cls):
        base = Container if forward in (_SEQUENTIAL, getattr(cls, "_stock_forward", None)) else None
    elif base is None or is_patched or _overrides_something(cls):
        base = FusesActivation if issubclass(cls, FusesActivation) else None
    names = ("_activation", "inplace", "dim") if base is Activate else getattr(base, "__constants__", ())
    names = ("training", *[name for name in names if name not in ("weight", "bias")])
    return base and _Kind(base, names, operator.itemgetter(*names, "training"))  # always a tuple


def _overrides_something(cls: type) -> bool:
    """Whether a user's subclass replaces anything that its stock `forward` might use."""
    stock = [base for base in cls.__mro__ if base.__module__.startswith(_STOCK)]
    used = {name for base in stock if base not in Module.__mro__ for name in vars(base) if not name.startswith("__")}
    used -= {"extra_repr", "reset_parameters", "_stock_forward"}
    used |= {"_call_impl", "__getattr__", "weight", "bias"}
    return any(used.intersection(vars(base)) for base in cls.__mro__ if base not in stock)


def describe(layers: Sequence[Any], is_called: bool = False) -> tuple[tuple[Any, ...], list[Any], list[Any]]:
    """Of the first layers that are stock: a description of each, their tensors, and they with all inside them."""
    descriptions: list[Any] = []
    tensors: list[Any] = []
    visited: list[Any] = []
    for layer in layers:
        counts = len(tensors), len(visited)
        if (description := _describe(layer, tensors, visited, is_called)) is None:
            del tensors[counts[0] :], visited[counts[1] :]
            break
        descriptions.append(description)
    return tuple(descriptions), tensors, visited


def _describe(layer: Any, tensors: list[Any], visited: list[Any], is_called: bool = False) -> Any:
    cls: Any = type(layer)
    if layer is torch.clone:
        return (layer,)
    if not isinstance(layer, torch.nn.Module) or (kind := _kind_of(cls)) is None:
        return None
    own = layer.__dict__
    if not is_called and (hooks.has_hooks(layer) or hooks.has_global_hooks() or _is_wrapped(own)):
        return None
    if (ENTRY not in own and not isinstance(layer, Module)) or "_conv_forward" in own or own.get("activation"):
        return None
    visited.append(layer)
    if kind.base is Container:
        inside = []
        for child in _children(layer):
            inside.append(_describe(child, tensors, visited))
            if inside[-1] is None:
                return None
        return Container, getattr(cls, "_adds_input", False), tuple(inside)
    if kind.base is FusesActivation or own.get("algorithm") is not None:
        tensors.append(layer)
        return None if own["_modules"] else (FusesActivation,)
    tensors += own["_parameters"].values()
    tensors += own["_buffers"].values()
    is_ours = isinstance(layer, Module)
    return kind.base, kind.settings(own), (*own["_parameters"], *own["_buffers"]), is_ours


@lru_cache(1024)
def _compiled(descriptions: tuple[Any, ...], adds: bool, others: int) -> Callable[..., Any] | None:
    """None if the layers cannot be put into a graph. Called one by one, they then say what is wrong."""
    try:
        return replay.runner(GraphModule({}, build(descriptions, adds, others)))
    except Exception:
        return None


def build(descriptions: Sequence[Any], adds: bool = False, others: int = 0, layers: Sequence[Any] = ()) -> Graph:
    """The rewritten graph. It takes x, the layers' tensors, and then the residual or the first layer's other inputs.

    Given the `layers` that were visited, its nodes know their owners' ids.
    """
    builder = _Builder(iter(layers), others)
    x = builder.input()
    for description in descriptions:
        x = builder.call(description, x)
    builder.graph.output(builder.add(x, builder.input()) if adds else x)
    rules.rewrite(builder.graph)
    return builder.graph


class _Builder:
    def __init__(self, layers: Iterator[Any], others: int) -> None:
        self.graph, self.layers, self.others = Graph(), layers, others
        self.last_input: Node | None = None

    def input(self) -> Node:
        with self.graph.inserting_after(self.last_input) if self.last_input else self.graph.inserting_before():
            self.last_input = self.graph.placeholder(f"x{len(self.graph.nodes)}")
        return self.last_input

    def add(self, x: Node, residual: Node, owner: object = None) -> Node:
        node = self.graph.call_function(add, (x, residual))
        Marks.claim(node, id(owner), None)
        return node

    def call(self, description: Any, x: Node) -> Node:
        base, *rest = description
        layer = None if base is torch.clone else next(self.layers, None)
        if base is Container:
            y, (adds_input, inside) = x, rest
            for child in inside:
                y = self.call(child, y)
            return self.add(y, x, layer) if adds_input else y
        count = len(self.graph.nodes)
        if base is torch.clone:
            y = self.graph.call_function(base, (x,))
        elif base is FusesActivation:
            y = self.graph.call_function(steps.OwnLayer(), (x, self.input()))
        else:
            y = self.layer(base, x, *rest)
        for node in list(self.graph.nodes)[count:]:
            if node.op != "placeholder" and not node.meta:
                Marks.claim(node, id(layer), type(layer).__name__)
        return y

    def layer(self, base: Any, x: Node, values: Sequence[Any], names: Sequence[str], is_ours: bool) -> Node:
        """PyTorch's own `forward` runs on an object that has nothing but what the description says."""
        tensors = {name: self.input() for name in names}
        layer = object.__new__(base)
        vars(layer).update(zip(_kind_of(base).names, values, strict=False))  # type: ignore[union-attr]
        if base is Activate:
            target = steps.Activate(activation=layer._activation, dim=layer.dim, inplace=layer.inplace)
            learned = tuple(tensors[name] for name, value in layer._activation.parameters.items() if value is None)
            return self.graph.call_function(target, (x,), {"learned": learned} if learned else {})
        if "running_mean" in tensors:  # its `forward` would ask the input for its rank
            vars(layer).update(tensors)
            norm = steps.BatchNorm(check_rank=base._check_input_dim)
            return self.graph.call_function(norm, (x, tuple(BatchNormState.of(layer))))
        if base is torch.nn.GroupNorm and not is_ours:
            x = self.graph.call_function(steps.Inline(function=_as_group_norm_reads), (x,))
        tracer = GraphAppendingTracer(self.graph)
        vars(layer).update({name: Proxy(node, tracer) for name, node in tensors.items()})
        if getattr(layer, "padding_mode", "zeros") != "zeros":
            layer._reversed_padding_repeated_twice = [n for n in reversed(layer.padding) for _ in range(2)]
        others = [Proxy(self.input(), tracer) for _ in range(self.others)]
        return layer.forward(Proxy(x, tracer), *others).node


def _as_group_norm_reads(x: Tensor) -> Tensor:
    """PyTorch's keeps the channels last only on the CPU."""
    return x if x.is_cpu else x.contiguous()
