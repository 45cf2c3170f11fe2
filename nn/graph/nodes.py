"""Reading and editing a graph: what a node computes, what it may change, and putting one call in the place of several.

What a node's `meta` holds:

    example_value   a fake tensor like its result, with shape, dtype and strides. None in a container's graph
    is_ours         whether the rules may change it: it is in a converted module, and kernels take its tensors
    ops, module     the user's Ops that may replace it, and the id of the module in whose call it is
    parts           for `explain`: the user's layers and functions that it stands for. `label` makes these
                    from `owner` (a module's id), `layer` (that one's class), `call` and `function`
"""

import inspect
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import UnionType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from tilewise.autograd.arithmetic import add
from tilewise.kernels.runtime import internals
from tilewise.nn.graph import steps

_HOMES = {"torch", "_operator", "builtins", "math", "torch._C._nn", "torch._C._special", "torch._C._linalg"}
_HOMES |= {"torch.nn.functional", "torch.functional", "torch._tensor", "torch._C._fft", "torch._ops.aten"}
_SYNONYMS = {"truediv": "div", "true_divide": "div", "divide": "div", "multiply": "mul", "subtract": "sub"}
_SYNONYMS |= {"negative": "neg", "concat": "cat", "log_sigmoid": "logsigmoid", "special_erf": "erf", "numpy_T": "t"}
_SYNONYMS |= {"itruediv": "div_", "setitem": "setitem_"}
_SYNONYMS |= {f"i{name}": f"{name}_" for name in "add sub mul pow mod floordiv and or xor matmul lshift rshift".split()}
_SYNONYMS |= {"and_": "and", "or_": "or", "not_": "not", "is_": "is"}
# Their results share no memory with their inputs.
_FRESH = {*"add sub mul div matmul linear addmm cat stack clone empty new_empty zeros".split()}
_FRESH |= {*"scaled_dot_product_attention conv1d conv2d conv3d batch_norm layer_norm group_norm rms_norm".split()}
CASTS = ("to", "float", "type_as", "type", "half", "bfloat16")
_UPDATE_STATISTICS = ("batch_norm", "instance_norm")


class Part(NamedTuple):
    """Some of the user's code that a node stands for, as `explain` names it."""

    owner: Any  # the module in whose call it is: its id, and in a `Call` its name
    kind: str  # a layer's class, or a function


class Call(NamedTuple):
    """For `explain`: a node that computes."""

    parts: Sequence[Part]
    is_ours: bool
    joint: str  # between its parts


def example(node: object) -> Any:
    """The example of a node's result if that is a tensor, and otherwise None."""
    found = node.meta.get("example_value") if isinstance(node, Node) else None
    return found if isinstance(found, Tensor) else None


def name(node: object) -> str:
    """The name of the PyTorch function, method or operator that it calls, or "". An in-place one ends in "_"."""
    if not isinstance(node, Node) or node.op not in ("call_function", "call_method"):
        return ""
    target: Any = node.target
    if target is add:
        return "add"
    if target is getattr:
        return "t" if node.args[1] == "T" else "getattr"
    if node.op == "call_function" and (getattr(target, "__module__", None) or "torch") not in _HOMES:
        return ""
    found = getattr(target, "__name__", target).partition(".")[0]
    return _SYNONYMS.get(found, found.strip("_") if found.endswith("__") and not found.startswith("__i") else found)


def step(node: object, kind: type | UnionType = steps.Step) -> Any:
    """The node's step if that is of this kind, and otherwise None."""
    return node.target if isinstance(node, Node) and isinstance(node.target, kind) else None


def arguments(node: Node, like: Callable[..., object]) -> dict[str, Any] | None:
    """The node's arguments by name, as the signature of `like` binds them, with defaults. None if they do not fit."""
    try:
        bound = inspect.signature(like).bind(*node.args, **node.kwargs)
    except TypeError:
        return None
    bound.apply_defaults()
    return bound.arguments


def operands(node: object, function: str) -> list[tuple[Any, Any]]:
    """[(a, b), (b, a)] if the node is `function(a, b)`, such as "add" or "mul", and otherwise []."""
    if not isinstance(node, Node) or name(node) != function or node.kwargs or len(node.args) != 2:
        return []
    return [(node.args[0], node.args[1]), (node.args[1], node.args[0])]


def evaluate(node: Node, value_of: Callable[[Node], Any]) -> Any:
    """Make the node's call, on these values of the nodes that it reads."""
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), value_of)
    function = node.target if callable(node.target) else getattr(Tensor, node.target)
    return function(*args, **kwargs)


def same_shape(a: Sequence[Any], b: Sequence[Any]) -> bool:
    """Whether they are equal at every call. Symbolic sizes are compared as text, since `==` would add a guard."""
    return list(map(str, a)) == list(map(str, b))


def has_one_reader(node: object) -> bool:
    return isinstance(node, Node) and len(node.users) == 1


def is_fresh(node: object) -> bool:
    """Whether its result is new memory, which only its readers can reach."""
    if found := step(node):
        return not (found.inplace or isinstance(found, steps.Inline))
    if name(node).endswith("_"):
        return is_private(node.args[0])  # type: ignore[attr-defined]
    return name(node) in _FRESH


def is_private(node: object) -> bool:
    """Whether nothing could notice if its reader wrote to it."""
    return has_one_reader(node) and is_fresh(node)


def writes_unseen(node: Node) -> bool:
    """Whether a call that overwrites its first input might as well give a new tensor. Under `no_grad` it might not."""
    return is_private(node.args[0]) and can_join(node.args[0], node)  # type: ignore[arg-type]


def is_opaque(node: Node) -> bool:
    """Whether it may do anything: it runs other code, or changes a mode such as autocast."""
    if step(node) or node.op in ("placeholder", "get_attr", "output"):
        return bool(step(node, steps.OwnLayer))
    return not name(node) or "example_value" not in node.meta


def writes_first(node: Node) -> bool:
    """Whether it overwrites its first input."""
    if found := step(node):
        return found.inplace
    return name(node).endswith("_") or bool(_options(node).get("inplace"))


def _options(node: Node) -> Mapping[str, Any]:
    return (inspect.isfunction(node.target) and arguments(node, node.target)) or node.kwargs


def is_barrier(node: Node) -> bool:
    """Whether no call may move past it: it is opaque, or writes to memory that others may read."""
    given = {} if step(node) else _options(node)
    if name(node) in _UPDATE_STATISTICS or given.get("out") is not None or given.get("max_norm") is not None:
        return True
    return is_opaque(node) or (writes_first(node) and not (node.args and is_private(node.args[0])))


def between(first: Node, last: Node) -> Iterator[Node]:
    node = first
    while node is not last and (node := node.next) is not last:
        yield node


def can_join(*nodes: Node) -> bool:
    """Whether they could run as one call, in the place of the last. A BatchNorm writes its running statistics."""
    others = [node for node in between(min(nodes), max(nodes)) if node not in nodes]
    norms: list[Any] = [node for node in (*nodes, *others) if others and step(node, steps.BatchNorm)]
    statistics = [x for node in norms for x in node.args[1][:2] if x is not None]
    return not any(map(is_barrier, others)) and all(map(has_one_reader, statistics))


def replace(nodes: Sequence[Node], target: Callable[..., Any] | str, /, *args: Any, **kwargs: Any) -> Node:
    """Put `target(*args, **kwargs)` in the place of the nodes, the last of which gave the result.

    Those that other nodes still read stay. Ask `can_join` first, since their work moves to the last one's place.
    """
    last = nodes[-1]
    new = insert(last, target, *args, **kwargs)
    new.meta = last.meta | {"parts": tuple(part for node in nodes for part in node.meta.get("parts", ()))}
    last.replace_all_uses_with(new)
    erase(nodes)
    return new


def insert(before: Node, target: Callable[..., Any] | str, /, *args: Any, like: object = None, **kwargs: Any) -> Node:
    """A call of a function, or of a method by its name. `like` is an example of its result."""
    with before.graph.inserting_before(before):
        new = before.graph.create_node(
            "call_method" if isinstance(target, str) else "call_function", target, args, kwargs
        )
    new.meta |= {"example_value": like, "parts": ()}
    return new


def pick(results: Node, index: int, like: object = None) -> Node:
    """Insert `results[index]`, for a call that gives several."""
    return insert(results.next, operator.getitem, results, index, like=like)


def bypass(node: Node, result: Any) -> None:
    """Remove a node, whose readers get another's result."""
    node.replace_all_uses_with(result)
    erase([node])


def erase(nodes: Sequence[Node]) -> None:
    """Remove those of the nodes that nothing reads any more."""
    for node in sorted(set(nodes), reverse=True):
        if not node.users:
            node.graph.erase_node(node)
            node.meta = node.meta | {"is_ours": False, "ops": ()}


def label(graph: torch.fx.Graph) -> None:
    """Name what each node computes: by its layer's class if that computes nothing else, or else by its function."""
    owned = [node for node in graph.nodes if "owner" in node.meta and computes(node)]
    counts = Counter((node.meta["owner"], node.meta.get("call")) for node in owned)
    for node in owned:
        owner, kind = node.meta["owner"], node.meta.get("layer")
        if kind is None or counts[owner, node.meta.get("call")] > 1:
            kind = {"add": "sum", "mul": "product"}.get(function := node.meta["function"].strip("_"), function)
        node.meta["parts"] = (Part(owner, kind),)


def calls(graph: torch.fx.Graph, names: Mapping[int, str]) -> Iterator[Call]:
    """`names` are the modules' by their ids."""
    for node in graph.nodes:
        if parts := [Part(names.get(owner, ""), kind) for owner, kind in node.meta.get("parts", ())]:
            is_ours = node.target is add or (bool(step(node)) and not step(node, steps.Inline))
            yield Call(parts, is_ours, " | " if step(node, steps.Projections) else " + ")


def computes(node: Node) -> bool:
    """Whether it launches anything on floating-point data, as a view does not."""
    if step(node) or node.target is add:
        return node.meta["function"] != "inline"
    x, inputs = example(node), [example(x) for x in node.all_input_nodes]
    if node.op == "placeholder" or name(node) in ("getitem", "empty", *CASTS) or x is None or not x.is_floating_point():
        return False
    return node.meta["function"].endswith("_") or (internals.base_of(x) is None and not any(x is y for y in inputs))
