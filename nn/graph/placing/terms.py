"""Whether a model's calls compute a reference: both run on the example tensors, and their formulas are compared.

They are watched at PyTorch's dispatcher, below autograd, where `linear` or attention is still one operator. There a
layer, a function and a method look alike, and every argument has its name and its default.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from tilewise.autograd.op import Op
from tilewise.kernels.protocol.reference import as_tuple
from tilewise.kernels.runtime import internals
from tilewise.kernels.runtime.introspection import Observer, OperatorCall, map_tensors, tensors_in
from tilewise.nn.graph import nodes
from tilewise.nn.graph.nodes import example
from tilewise.nn.graph.placing.outline import Place

_CASTS = ("to", "type_as", "_to_copy")
_CHANGE_NO_VALUE = ("enable_gqa", "cudnn_enable")  # attention without the first raises where it would matter


@dataclass(eq=False)
class Term:
    """A tensor, as the call that made it. Tensors among the arguments are terms too."""

    name: str
    arguments: Mapping[str, Any]


def difference(op: Op, place: Place, inside: Sequence[Node]) -> str | None:
    """The first thing in which the calls `inside` the place differ from the reference, in words."""
    inputs = [example(x) for x in place.inputs]
    names = op.signature.inputs
    spare = [example(node.args[0]) for node in inside if nodes.writes_first(node) and nodes.writes_unseen(node)]

    def model(*given: Any) -> list[Tensor]:
        values = dict(zip(place.inputs, given, strict=True))
        for node in inside:
            values[node] = nodes.evaluate(node, lambda x: values.get(x, x.meta["example_value"]))
            if example(node) is not None and values[node].dtype != example(node).dtype:
                raise TypeError(f"`{node.name}` gives {example(node).dtype}")
        return [values[node] for node in place.results]

    # The graph does not say whether autocast was on at these calls, but the dtypes of their results do.
    errors = []
    for autocast in (None, torch.bfloat16, torch.float16):
        try:
            theirs = _terms(model, inputs, names, autocast, spare)
        except Exception as error:
            errors.append(f"the model's calls cannot be replaced: {error}")
            continue
        try:
            return _differ("the result", theirs, _terms(op.reference, inputs, names, autocast))
        except Exception as error:
            return f"the reference does not take these tensors: {error}".partition("\n")[0]
    return errors[0].partition("\n")[0]


def _terms(
    function: Callable[..., Any], inputs: Sequence[Any], names: Sequence[str], autocast: Any, spare: Sequence[Any] = ()
) -> list[Term]:
    """Of the function's results. It may overwrite the inputs that are `spare`."""
    first = next(x for x in inputs if x is not None)
    device = "cpu" if first.is_meta else first.device.type
    with (
        first.fake_mode,
        torch.enable_grad(),
        torch.autocast(device, autocast, autocast is not None, cache_enabled=False),
    ):
        aliases = [x if x is None else x.detach() for x in inputs]  # one tensor may be two of the inputs
        with internals.below_autograd(), _Recorder(aliases, names, inputs) as recorder:
            recorder.given -= {x.untyped_storage() for x in spare}
            results = function(*aliases)
    results = list(results) if isinstance(results, list) else as_tuple(results)
    if any(y.untyped_storage() in recorder.given for y in results):
        raise ValueError("the result is a view of an input")
    return [recorder.term(y) for y in results]


class _Recorder(Observer):
    def __init__(self, aliases: Sequence[Any], names: Sequence[str], inputs: Sequence[Any]) -> None:
        super().__init__()
        first_names = {id(x): name for x, name in reversed(list(zip(inputs, names, strict=True)))}
        self.terms = {x: Term(first_names[id(y)], {}) for x, y in zip(aliases, inputs, strict=True) if x is not None}
        self.given = {x.untyped_storage() for x in self.terms}

    def term(self, x: Tensor) -> Any:
        return self.terms.get(x) or Term(f"another tensor ({id(x):#x})", {})

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        call = OperatorCall(func, args, kwargs or {})
        if call.operator.namespace == "prim":  # it asks for a device
            return call.run()
        for x in call.written if call.arguments.get("training", True) else ():
            sharers = sum(x.untyped_storage() is other.untyped_storage() for other in self.terms)
            if x.untyped_storage() in self.given or sharers != 1:
                raise ValueError(f"`{call.name}` writes to a tensor that may be read elsewhere")
        result = call.run()
        made = {y: self._term_of(call, y, i) for i, y in enumerate(tensors_in(result))}
        self.terms.update(made)
        return result

    def _term_of(self, call: OperatorCall, y: Tensor, index: int) -> Term:
        """With one spelling for what has several."""
        name, given = call.name.removesuffix("_"), call.defaults | call.arguments
        x: Any = call.args[0] if call.args else None
        is_idle_dropout = name == "dropout" and (given["p"] == 0 or not given["train"])
        if name == "contiguous" or is_idle_dropout or (name in _CASTS and (x.dtype, x.device) == (y.dtype, y.device)):
            return self.term(x)
        if name in _CASTS:
            name, given = "to", {"self": x, "device": y.device}
        elif name in ("view", "reshape"):
            name, given = "reshape", {"self": x, "shape": list(y.shape)}
        elif name == "scaled_dot_product_attention" and given["scale"] is not None:
            is_default = math.isclose(given["scale"], int(x.shape[-1]) ** -0.5, rel_tol=1e-12)
            given["scale"] = None if is_default else given["scale"]
        elif name == "relu6":
            name, given = "hardtanh", {"self": x, "min_val": 0, "max_val": 6}
        rank = max(1, x.dim() if isinstance(x, Tensor) and name != "unsqueeze" else y.dim())
        for key in given.keys() & {"dim", "dim0", "dim1", "dims"}:
            value = given[key]
            given[key] = [dim % rank for dim in value] if isinstance(value, list) else value and value % rank
        if name == "transpose":
            given["dim0"], given["dim1"] = sorted([given["dim0"], given["dim1"]])
        given |= {"dtype": y.dtype, "grad mode": torch.is_grad_enabled(), "result": index}
        arguments = {key: value for key, value in given.items() if key not in _CHANGE_NO_VALUE}
        return Term(name, map_tensors(self.term, arguments))


def _differ(what: str, theirs: Any, ours: Any) -> str | None:
    """`theirs` is the model's value, and `ours` the reference's."""
    if isinstance(theirs, list | tuple) and isinstance(ours, list | tuple) and len(theirs) == len(ours):
        return next(filter(None, (_differ(what, *pair) for pair in zip(theirs, ours, strict=True))), None)
    if isinstance(theirs, Term) and isinstance(ours, Term) and theirs.name == ours.name:
        return _differ_in_arguments(theirs, ours)
    if not isinstance(theirs, Term) and not isinstance(ours, Term) and theirs == ours:
        return None
    return f"{what} is {_shown(theirs)} in the model, and {_shown(ours)} in the reference"


@lru_cache(1024)  # a value that is read twice is compared once
def _differ_in_arguments(theirs: Term, ours: Term) -> str | None:
    orders = [theirs.arguments]
    if ours.name == "mul" or (ours.name == "add" and theirs.arguments["alpha"] == 1):
        orders.append({**theirs.arguments, "self": theirs.arguments["other"], "other": theirs.arguments["self"]})
    found = []
    for given in orders:
        keys = dict.fromkeys([*ours.arguments, *given])
        labels = {key: "an operand" if key in ("self", "other") else key for key in keys}
        differences = [
            _differ(f"{labels[key]} of `{ours.name}`", given.get(key), ours.arguments.get(key)) for key in keys
        ]
        found.append(list(filter(None, differences)))
    fewest = min(found, key=len)
    return fewest[0] if fewest else None


def _shown(value: object) -> str:
    if not isinstance(value, Term):
        return repr(value)
    if value.name == "to":
        return f"a cast to {value.arguments['dtype']}"
    return f"the result of `{value.name}`" if value.arguments else f"the input {value.name}"
