"""Operators that a model writes out in arithmetic: activations, RMSNorm and rotary embedding."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node

from tilewise.autograd.ops import Rotary
from tilewise.kernels.activation import builtin
from tilewise.kernels.runtime import internals
from tilewise.nn import functional as F
from tilewise.nn.graph import nodes, steps
from tilewise.nn.graph.nodes import CASTS, example, insert, name, operands, same_shape

_ROTARY = steps.Call(function=Rotary())
_ACTIVATIONS = (builtin.gelu, builtin.gelu_tanh, builtin.silu, builtin.mish, builtin.squared_relu)
# Their formulas have no kink but at 0, so two that agree at many points agree everywhere, and so do their gradients.
_SMOOTH = {*"add sub mul div neg pow square exp erf tanh sigmoid softplus log1p".split()}


def _replace(inside: Sequence[Node], function: str, target: steps.Step, *args: Any, dtype: torch.dtype) -> bool:
    """The last of the nodes gives the result, and nothing else may read the others. `target` gives that `dtype`."""
    *others, last = inside = sorted(set(inside))
    is_closed = all(reader in inside for node in others for reader in node.users)
    are_ours = all(node.meta.get("is_ours") or name(node) == "getitem" for node in inside)
    if not (is_closed and are_ours and nodes.can_join(*inside)):
        return False
    new = insert(last, target, *args)
    new.meta = last.meta | {"function": function, "example_value": example(last).to(dtype)}
    if dtype != example(last).dtype:
        new = insert(last, "to", new, example(last).dtype, like=example(last))
    last.replace_all_uses_with(new)
    nodes.erase(inside)
    return True


def activation(node: Node) -> None:
    """A stretch of arithmetic on one tensor, such as a GELU by hand, is known by its values."""
    if name(node) not in ("mul", "div", "pow", "square") or example(node) is None:
        return
    inside, sources = [node], set(node.all_input_nodes)
    while sources and len(inside) < 16:
        if len(sources) == 1 and len(inside) > 1 and _is_activation(min(sources), inside):
            return
        latest = max(sources)
        is_relu = name(latest) == "relu" and not nodes.is_barrier(latest) and name(node) in ("pow", "square", "mul")
        if not (name(latest) in _SMOOTH or is_relu) or example(latest) is None:
            return
        inside.append(latest)
        sources = sources - {latest} | set(latest.all_input_nodes)


def _is_activation(x: Node, inside: list[Node]) -> bool:
    if example(x) is None or not example(x).is_floating_point():
        return False
    with internals.as_fresh_thread():
        far = torch.logspace(1, 30, 30, dtype=torch.float64, device="cpu")
        points = torch.cat([-far, torch.linspace(-9, 9, 181, dtype=torch.float64, device="cpu"), far])
        values = {x: points.clone()}
        for node in sorted(inside):
            values[node] = nodes.evaluate(node, values.__getitem__)
        same = [f for f in _ACTIVATIONS if torch.allclose(values[inside[0]], f.reference(points), 1e-8, 1e-8)]
    if not same:
        return False
    # Autocast squares in float32, and then so do we.
    dtype = example(inside[0] if same[0] is builtin.squared_relu else x).dtype
    return _replace(inside, same[0].name, steps.Activate(activation=same[0]), x, dtype=dtype)


def rms_norm(node: Node) -> None:
    """weight * (x * rsqrt(mean(x^2) + eps)), with any casts between floating-point types."""
    for weight, scaled in operands(node, "mul"):
        normalised, casts = _before_casts(scaled)
        for x, eps, inside in _normalisations(normalised):
            if example(weight) is None or not same_shape(example(weight).shape, example(x).shape[-1:]):
                continue
            ends = [node, *(reader for reader in node.users if len(node.users) == 1 and _is_cast(reader))]
            inside += [*casts, *ends]
            # The kernel reads 16 bits and a float32 weight as they are. Otherwise both get the wider dtype.
            given, wanted = example(x).dtype, example(ends[-1]).dtype
            dtype = given if given == wanted else torch.promote_types(given, example(weight).dtype)
            target = steps.Call(function=_rms_norm)
            if _replace(inside, "rms_norm", target, x, weight, eps, dtype, dtype=dtype):
                return


def _rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float, dtype: torch.dtype) -> torch.Tensor:
    weight = weight if weight.dtype == torch.float32 and dtype.itemsize == 2 else weight.to(dtype)
    return F.rms_norm(x.to(dtype), weight.shape, weight, eps).to(dtype)


def _normalisations(node: Any) -> Iterator[tuple[Node, float, list[Node]]]:
    """If the node is x over its root mean square: x before any widening, eps, and the nodes in between."""
    roots = [(x, root) for x, root in operands(node, "mul") if name(root) == "rsqrt" or _is_power(root, -0.5)]
    roots += [(x, root) for x, root in operands(node, "div")[:1] if name(root) == "sqrt" or _is_power(root, 0.5)]
    for x, root in roots:
        for mean, eps in operands(root.args[0], "add"):
            if name(mean) != "mean" or not isinstance(eps, float) or not _keeps_rows(mean):
                continue
            square = mean.args[0]
            is_product = any(a is b for a, b in operands(square, "mul"))
            if name(square) == "square" or _is_power(square, 2) or is_product:
                (first, casts), (second, more) = _before_casts(x, True), _before_casts(square.args[0], True)
                if first is second:
                    yield first, eps, [node, root, root.args[0], mean, square, *casts, *more]


def _keeps_rows(mean: Node) -> bool:
    given = nodes.arguments(mean, lambda input, dim=None, keepdim=False: None)
    last = (-1, example(mean).dim() - 1)
    return bool(given and given["keepdim"] and given["dim"] in (*last, *[(n,) for n in last], *[[n] for n in last]))


def _is_power(node: Any, exponent: float) -> bool:
    return name(node) == "pow" and node.args[1:] == (exponent,)


def _is_cast(node: Any) -> bool:
    before, after = (example(node.args[0]), example(node)) if name(node) in CASTS else (None, None)
    if before is None or after is None or before.device != after.device:
        return False
    return before.is_floating_point() and after.is_floating_point()


def _before_casts(node: Any, only_to_float32: bool = False) -> tuple[Any, list[Node]]:
    casts: list[Node] = []
    while _is_cast(node):
        if only_to_float32 and (example(node).dtype, example(node.args[0]).dtype.itemsize) != (torch.float32, 2):
            break
        node, casts = node.args[0], [*casts, node]
    return node, casts


def rotary(node: Node) -> None:
    """x * cos + cat(-second half, first half) * sin, where the tables do not learn."""
    for straight, turned in operands(node, "add"):
        for both, sin in operands(turned, "mul"):
            for x, cos in operands(straight, "mul"):
                inside = _quarter_turn(both, x)
                tables = [example(cos), example(sin)]
                are_fixed = all(table is not None and table.dim() and not table.requires_grad for table in tables)
                if inside and are_fixed and same_shape(example(x).shape, example(node).shape):
                    inside += [straight, turned, node]
                    if _replace(inside, "rotary embedding", _ROTARY, x, cos, sin, dtype=example(node).dtype):
                        return


def _quarter_turn(node: Any, x: Any) -> list[Node]:
    """The nodes that make cat(-second half, first half) of x, if that is what the node is."""
    given = nodes.arguments(node, lambda tensors, dim=0: None) if name(node) == "cat" else None
    if not given or given["dim"] not in (-1, example(node).dim() - 1) or not isinstance(given["tensors"], list | tuple):
        return []
    if len(given["tensors"]) != 2 or name(negated := given["tensors"][0]) != "neg" or example(x) is None:
        return []
    halves = [given["tensors"][1], negated.args[0]]
    sources: list[Any] = [_source_of_half(half, i, x) for i, half in enumerate(halves)]
    return [node, negated, *halves, *(source for source in sources if source is not x)] if all(sources) else []


def _source_of_half(half: Any, index: int, x: Node) -> Node | None:
    """x, or the `chunk` of it, from which the node takes that half of the last dimension."""
    source = half.args[0] if name(half) == "getitem" else None
    if source is not x and not (name(source) in ("chunk", "split") and source.args[0] is x):  # type: ignore[union-attr]
        return None
    part, whole = example(half), example(x)
    start = whole.storage_offset() + index * part.shape[-1] * whole.stride(-1) if part.dim() else None
    found = [*part.shape[:-1], 2 * part.shape[-1], *part.stride(), part.storage_offset()] if part.dim() else []
    is_view = part.untyped_storage() is whole.untyped_storage()
    return source if is_view and same_shape(found, [*whole.shape, *whole.stride(), start]) else None
