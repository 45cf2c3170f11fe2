"""The first pass: it gives each computation one spelling, so that a rule is written once.

PyTorch's functions for which we have kernels become steps. `addmm`, `x @ w.T` and `F.linear` are all a `Dense`.
"""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from tilewise.autograd.op import registered
from tilewise.kernels.activation import Activation, builtin
from tilewise.kernels.runtime import internals
from tilewise.nn import functional as F
from tilewise.nn.functional.activation import gelu_form
from tilewise.nn.graph import nodes, steps
from tilewise.nn.graph.nodes import CASTS, arguments, example, name, replace, same_shape, step

ACTIVATIONS = {*"relu relu6 leaky_relu elu celu selu silu mish sigmoid logsigmoid tanh tanhshrink gelu".split()}
ACTIVATIONS |= {*"hardtanh hardsigmoid hardswish hardshrink softshrink softplus softsign".split()}
CONVOLUTIONS = {f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)}
NORMS = {"layer_norm", "rms_norm", "group_norm"}
# Each of these runs as our function of the same name in `functional`, and fuses with no neighbour.
ALONE = {*"max_pool2d avg_pool2d adaptive_avg_pool2d glu fold unfold cross_entropy softmax log_softmax".split()}


def tidy(graph: Graph) -> None:
    """Remove what computes nothing, but would count as one more reader of a tensor."""
    sizes: dict[str, Node] = {}
    for node in graph.nodes:
        value = node.meta.get("example_value")
        if isinstance(value, torch.SymInt) and (first := sizes.setdefault(str(value), node)) is not node:
            node.replace_all_uses_with(first)
        elif name(node) in CASTS and example(node) is not None and value is example(node.args[0]):
            nodes.bypass(node, node.args[0])
        elif _has_settings(node):
            node.args, node.kwargs = map_arg((node.args, node.kwargs), _as_constant)
    for node in reversed(graph.nodes):
        is_size = isinstance(node.meta.get("example_value"), int | torch.SymInt | torch.Size)
        if ((is_size and name(node)) or node.target is internals.log_api_usage) and not node.users:
            graph.erase_node(node)


def _has_settings(node: Node) -> bool:
    """Whether a kernel would take its floats, such as a norm's eps, as constants."""
    is_eps = name(node) == "add" and any(name(x) == "mean" for x in node.all_input_nodes)
    return is_eps or name(node).removesuffix("_") in {*ACTIVATIONS, *NORMS, *ALONE, "batch_norm", "dropout"}


def _as_constant(node: Node) -> Any:
    """`torch.compile(dynamic=True)` makes every float an input of the graph. Asking for its value adds a guard."""
    value = node.meta.get("example_value")
    return float(value) if isinstance(value, torch.SymFloat) and internals.hint_of(value) is not None else node


def linear(node: Node) -> None:
    if name(node) == "linear" and (given := arguments(node, F.linear)):
        replace([node], steps.Dense(), given["input"], given["weight"], given["bias"])
    elif name(node) in ("matmul", "mm", "addmm") and not node.kwargs:
        *bias, x, columns = node.args
        is_matrix = example(columns).dim() == 2 and all(example(b).dim() == 1 for b in bias)
        if is_matrix and _is_parameter(columns):
            replace([node], steps.Dense(), x, _transposed(columns, node), *bias or [None])


def _is_parameter(node: Any) -> bool:
    """Any other product, such as attention's, stays PyTorch's."""
    while name(node) in ("t", "transpose", *CASTS):
        node = node.args[0]
    return isinstance(example(node), torch.nn.Parameter)


def _transposed(matrix: Any, reader: Node) -> Node:
    return nodes.insert(reader, "t", matrix, like=example(matrix).t())


def linear_of_rows(node: Node) -> None:
    """`linear(x.view(-1, n)).view(*x.shape[:-1], m)` is `linear(x)`."""
    dense: Any = node.args[0] if name(node) in ("view", "reshape") else None
    is_plain = step(dense) == steps.Dense() and nodes.has_one_reader(dense)
    if is_plain and name(rows := dense.args[0]) in ("view", "reshape"):
        x, y = example(rows.args[0]), example(node)
        is_same = same_shape([*x.shape, x.dtype], [*y.shape[:-1], example(rows).shape[-1], example(rows).dtype])
        if is_same and y.dtype == example(dense).dtype and nodes.can_join(dense, node):
            replace([rows, dense, node], steps.Dense(), rows.args[0], *dense.args[1:])


def convolution(node: Node) -> None:
    if name(node) in CONVOLUTIONS and (given := arguments(node, getattr(F, name(node)))):
        window = [given[key] for key in ("stride", "padding", "dilation", "groups")]
        window += [True, given["output_padding"]] if "output_padding" in given else []
        window = [tuple(sizes) if isinstance(sizes, list) else sizes for sizes in window]
        conv = steps.Convolution(rank=int(name(node)[-2]))
        replace([node], conv, given["input"], given["weight"], given["bias"], tuple(window))


def norm(node: Node) -> None:
    if name(node) in NORMS and (given := arguments(node, function := getattr(F, name(node)))):
        replace([node], steps.Norm(function=function), *list(given.values())[:-2])


def batch_norm(node: Node) -> None:
    """The layer has just counted the batch, which our kernel does on the way."""
    if node.target is torch.nn.functional.batch_norm and (given := arguments(node, F.batch_norm)):
        x, *state = list(given.values())[:8]
        count: Any = node.prev
        counts = name(count) == "add_" and count.args[1:] == (1,) and not (count.users or count.kwargs)
        counts = counts and example(count).dim() == 0 and example(count).dtype == torch.int64
        counts = counts and count.args[0] not in node.all_input_nodes
        replace([count, node] if counts else [node], steps.BatchNorm(), x, (*state, count.args[0] if counts else None))


def activation(node: Node) -> None:
    function = name(node).removesuffix("_")
    if function == "prelu" and (given := arguments(node, F.prelu)):
        slope = Activation.named("leaky_relu", {"negative_slope": None})
        replace([node], steps.PReLU(activation=slope), given["input"], learned=(given["weight"],))
    elif function in ACTIVATIONS and (given := arguments(node, getattr(F, function))):
        x, inplace = given.pop("input"), given.pop("inplace", False) or name(node) != function
        if not any(isinstance(value, Node) for value in given.values()):
            replace([node], steps.Activate(activation=_activation(function, given), inplace=inplace), x)


def _activation(function: str, parameters: dict[str, Any]) -> Activation:
    if function == "hardtanh" and tuple(parameters.values()) == (0, 6):
        return builtin.relu6
    return gelu_form(**parameters) if function == "gelu" else getattr(builtin, function).with_(**parameters)


def dropout(node: Node) -> None:
    if node.target is torch.nn.functional.dropout and (given := arguments(node, F.dropout)):
        if not given["training"] or given["p"] == 0:
            nodes.bypass(node, given["input"])
        elif not isinstance(given["p"], Node):
            replace([node], steps.Dropout(p=given["p"], inplace=given["inplace"]), given["input"])


def alone(node: Node) -> None:
    """Ours take the arguments of `torch.nn.functional`'s. Any spelling of `softmax(x, dim)` agrees with those."""
    if name(node) in ALONE:
        is_softmax = name(node).endswith("softmax") and len(node.args) <= 2
        is_functional = node.target is getattr(torch.nn.functional, name(node))
        if (is_softmax or is_functional) and (given := arguments(node, function := getattr(F, name(node)))):
            replace([node], steps.Call(function=function), given.pop("input"), **given)


def own_operator(node: Node) -> None:
    """A `tilewise::` operator, as Dynamo traces an Op, becomes the Op's call again, which costs the host far less."""
    is_ours = getattr(node.target, "namespace", "") == "tilewise"
    cls = next((cls for cls in registered().values() if is_ours and cls.operators.forward is node.target), None)
    if cls is None or any(example(x) is None for x in node.all_input_nodes):  # a setting is symbolic
        return
    op, inputs, numbers = cls.operators.decode_forward(node.args)
    results = list(node.users)
    if op.overwrites or any(result.target is not operator.getitem for result in results):
        return
    target: Callable[..., Any] = steps.Call(function=op if cls.operators.applies_autocast else op.apply)
    if cls.name == "activate" and not op.activation.learns:
        target, inputs = steps.Activate(activation=op.activation), inputs[:1]
    elif cls.name == "linear" and op.activation is None and inputs[3] is None:
        target, inputs = steps.Dense(), inputs[:3]
    call = replace([node], target, *inputs, *numbers.values())
    for result in results if len(call.meta["example_value"]) == 1 else ():
        call.meta["example_value"] = example(result)
        nodes.bypass(result, call)


def out_of_place(node: Node) -> None:
    """Nobody can tell whether a new tensor that has one reader is overwritten."""
    is_write = name(node) in ("add_", "mul_") or (step(node) and step(node).inplace)
    if not is_write or not nodes.writes_unseen(node):
        return
    if found := step(node):
        node.target = dataclasses.replace(found, inplace=False)
    elif len(node.args) == 2 and (other := example(node.args[1])) is not None:
        if torch.promote_types(other.dtype, example(node).dtype) == example(node).dtype:
            replace([node], getattr(torch, name(node)[:-1]), *node.args, **node.kwargs)


def cast_before_product(node: Node) -> None:
    """Under autocast, a product rounds a widened input back to what it was."""
    cast: Any = node.args[0] if step(node, steps.Dense) and example(node) is not None else None
    if name(cast) in CASTS and (narrow := example(cast.args[0])) is not None and nodes.can_join(cast, node):
        is_widened = example(cast).dtype == torch.float32 and example(cast).device == narrow.device
        if is_widened and narrow.dtype == example(node).dtype:
            node.replace_input_with(cast, cast.args[0])
            nodes.erase([cast])


FUNCTIONS = (linear, linear_of_rows, convolution, norm, batch_norm, activation, dropout, alone)
