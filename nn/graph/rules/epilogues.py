"""A layer's kernel takes over the work that follows it, while its tile is still in registers."""

import operator
from dataclasses import replace as changed
from typing import Any

from torch.fx import Node

from tilewise.autograd.arithmetic import AddProduct
from tilewise.nn.graph import steps
from tilewise.nn.graph.nodes import can_join, example, has_one_reader, insert, operands, replace, same_shape, step

_ADD_PRODUCT = steps.Call(function=AddProduct())


def _can_absorb(layer: Any, node: Node, kind: type = steps.Layer) -> bool:
    """Whether `layer` is a step of this kind whose only reader is the node, and the two could run as one call."""
    return bool(step(layer, kind)) and has_one_reader(layer) and can_join(layer, node)


def _has_no_epilogue(layer: Node) -> bool:
    return step(layer).then is None and "residual" not in layer.kwargs


def bias(node: Node) -> None:
    """linear(x) + b."""
    for dense, other in operands(node, "add"):
        if _can_absorb(dense, node, steps.Dense) and dense.args[2] is None and (b := example(other)) is not None:
            y, weight = example(dense), example(dense.args[1])
            if same_shape(b.shape, y.shape[-1:]) and b.dtype == y.dtype == weight.dtype:
                replace([dense, node], steps.Dense(), *dense.args[:2], other).meta["parts"] = dense.meta["parts"]
                return


def activation(node: Node) -> None:
    """activation(layer(x)). Of several linear layers in a row, the last cannot apply one that learns."""
    then, layer = step(node, steps.Activate), node.args[0] if node.args else None
    if not then or then.inplace or not isinstance(layer, Node) or not _can_absorb(layer, node) or step(layer).then:
        return
    if not (dense := step(layer, steps.Dense)) or not (dense.dropout or (dense.hidden and node.kwargs)):
        replace([layer, node], changed(step(layer), then=then), *layer.args, **layer.kwargs, **node.kwargs)


def residual(node: Node) -> None:
    """layer(x) + other. If both are layers, the later one adds."""
    pairs = [pair for pair in operands(node, "add") if isinstance(pair[0], Node) and isinstance(pair[1], Node)]
    for layer, other in sorted(pairs, reverse=True):
        if layer is not other and _can_absorb(layer, node) and _has_no_epilogue(layer) and _is_like(other, layer):
            replace([layer, node], step(layer), *layer.args, residual=other)
            return


def _is_like(other: Node, node: Node) -> bool:
    """Whether it is a tensor of the node's shape. In a container's graph, the step finds that out."""
    x, y = example(other), example(node)
    return y is None or (
        x is not None and x.is_floating_point() and same_shape([*x.shape, x.device], [*y.shape, y.device])
    )


def dropout(node: Node) -> None:
    """dropout(linear(x)), with the mask that `Dropout` would draw."""
    dense: Any = node.args[0] if step(node, steps.Dropout) and not step(node).inplace else None
    if _can_absorb(dense, node, steps.Dense) and _has_no_epilogue(dense) and not step(dense).dropout:
        replace([dense, node], changed(step(dense), dropout=step(node).p), *dense.args)


def moments(node: Node) -> None:
    """batch_norm(conv(x)) in training: the convolution sums its result and the squares."""
    if step(node, steps.BatchNorm) and _can_absorb(conv := node.args[0], node, steps.Convolution):
        (x, weight, offsets, window), state = conv.args, node.args[1]  # type: ignore[union-attr]
        is_training, is_transposed = state[4], len(window) > 4  # type: ignore[index, arg-type]
        if is_training and not is_transposed and _has_no_epilogue(conv):  # type: ignore[arg-type]
            replace([conv, node], changed(step(node), first=step(conv)), x, state, weight, offsets, window)  # type: ignore[list-item]


def gate(node: Node) -> None:
    """activation(gate) * up."""
    for first, up in operands(node, "mul"):
        if _can_absorb(first, node, steps.Activate) and first is not up and _is_like(up, first):
            if not step(first).inplace and not first.kwargs:
                replace([first, node], steps.Gated(activation=step(first).activation), first.args[0], up)
                return


def next_linear(node: Node) -> None:
    """linear(activation(linear(x))), also with a gate. Backward then makes the activation's result again."""
    if step(node) != steps.Dense():
        return
    before: Any = node.args[0]
    if _can_absorb(before, node, steps.Dense) and (dense := step(before)).then and not before.kwargs:
        longer = changed(dense, hidden=(*dense.hidden, dense.then.activation), then=None)
        replace([before, node], longer, *before.args, *node.args[1:])
    elif _can_absorb(before, node, steps.Gated) and (function := step(before).activation).saves == "input":
        first, up = before.args
        are_plain = all(step(x) == steps.Dense() and has_one_reader(x) and not x.kwargs for x in (first, up))
        if are_plain and first is not up and first.args[0] is up.args[0] and can_join(first, up, before, node):
            gated = steps.Dense(hidden=(function,), gated=True)
            replace([first, up, before, node], gated, *up.args, *first.args[1:], *node.args[1:])


def _scaled(node: object) -> tuple[Node, Node] | None:
    """x and the factor, if the node multiplies a tensor by one that varies along fewer dimensions."""
    for x, factor in operands(node, "mul"):
        if example(x) is not None and (small := example(factor)) is not None and small.is_floating_point():
            is_fewer = sum(str(n) != "1" for n in small.shape) < sum(str(n) != "1" for n in example(x).shape)
            if is_fewer and small.device == example(x).device and _is_like(x, node):  # type: ignore[arg-type]
                return x, factor
    return None


def two_scales(node: Node) -> None:
    """x * layer_scale * noise, as before stochastic depth: the two small factors are multiplied first."""
    if (outer := _scaled(node)) and (inner := _scaled(outer[0])) and has_one_reader(outer[0]):
        both = example(inner[1]) * example(outer[1])
        if both.dtype == example(node).dtype and can_join(outer[0], node):
            factor = insert(node, operator.mul, inner[1], outer[1], like=both)
            replace([outer[0], node], operator.mul, inner[0], factor)


def scaled_sum(node: Node) -> None:
    """x * factor + residual."""
    for product, other in operands(node, "add"):
        if (found := _scaled(product)) and has_one_reader(product) and product is not other:
            if _is_like(other, product) and can_join(product, node):
                replace([product, node], _ADD_PRODUCT, *found, other)
                return
