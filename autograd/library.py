"""Each Op as two operators of `torch.library`: `tilewise::name` and `tilewise::name_backward`.

They cost about three times the host time of a replay, so a call comes here only while `torch.compile`, a tracer or a
dispatch mode is watching.
"""

import itertools
import json
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.utils import flop_counter

from tilewise.autograd import autocast
from tilewise.autograd.settings import escaped, settings_of, unescaped
from tilewise.kernels.protocol import reference
from tilewise.kernels.protocol.attributes import in_place_of
from tilewise.kernels.protocol.backward import Backward
from tilewise.kernels.protocol.declarations import Declarations
from tilewise.kernels.protocol.launchers import allocate
from tilewise.kernels.protocol.op import Op, Specs, Tensors
from tilewise.kernels.protocol.spec import Spec
from tilewise.kernels.runtime import internals
from tilewise.kernels.runtime.dispatch import has_kernels
from tilewise.kernels.runtime.guard import is_builtin
from tilewise.kernels.runtime.memo import memoised

# An operator's list of results cannot hold None, so an empty tensor of this unlikely rank stands for it.
_ABSENT = (0,) * 9
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
_library = torch.library.Library("tilewise", "FRAGMENT")
_defined: Counter[str] = Counter()


class Operators:
    """The forward operator takes the inputs, the numbers, the settings, `code` and `for_backward`."""

    def __init__(self, cls: Any, differentiate: Callable[..., Any], applies_autocast: bool) -> None:
        self.applies_autocast = applies_autocast
        self.cls, self.differentiate, self.settings = cls, differentiate, settings_of(cls)
        # Compiled graphs are cached on disk by what they call, and must not outlive an edit of the Op.
        self.code = zlib.crc32(repr([_code_of(base) for base in cls.__mro__]).encode())
        # A notebook's cell, or a factory, defines a name again. Instances of the earlier class still need their own.
        _defined[cls.name] += 1
        name = cls.name if _defined[cls.name] == 1 else f"{cls.name}__{_defined[cls.name]}"
        signature, library = cls.signature, _library
        inputs = [f"Tensor? {input}" for input in signature.inputs]
        inputs += [f"Tensor?[] {signature.rest}"] if signature.rest else []
        shared = [*(f"Scalar {number}" for number in signature.numbers), *(s.declaration() for s in self.settings)]
        backward = ["Tensor?[] tensors", "SymInt[] gradient_sizes", "str gradient_plan"]

        library.define(f"{name}({', '.join([*inputs, *shared])}, int code, bool for_backward) -> Tensor[]", tags=_TAGS)
        library.define(f"{name}_backward({', '.join([*backward, *shared])}, int code) -> Tensor[]", tags=_TAGS)
        library.impl(name, self._autograd, "Autograd")
        for key in ("AutocastCUDA", "AutocastCPU") if applies_autocast else ():
            library.impl(name, self._autocast, key)
        for operator, run, fake, flops in (
            (name, self._forward, self._fake_forward, self._forward_flops),
            (f"{name}_backward", self._backward, self._fake_backward, self._backward_flops),
        ):
            library.impl(operator, internals.disable_dynamo(partial(run)), "CompositeExplicitAutograd")
            torch.library.register_fake(f"tilewise::{operator}", fake, lib=library)
            flop_counter.flop_registry[getattr(torch.ops.tilewise, operator)] = flops
        self.forward = getattr(torch.ops.tilewise, name).default
        self.backward = getattr(torch.ops.tilewise, f"{name}_backward").default

    def call(self, op: Op, inputs: Tensors, numbers: Sequence[object]) -> list[Tensor]:
        """The results, all of them new tensors."""
        return self.forward(*self.arguments(op, inputs, numbers))

    def arguments(self, op: Op, inputs: Tensors, numbers: Sequence[object]) -> tuple[object, ...]:
        count = len(op.signature.inputs)
        rest = [list(inputs[count:])] if op.signature.rest else []
        return *inputs[:count], *rest, *numbers, *self._encode(op), False

    def call_backward(self, plan: Backward, tensors: Tensors, numbers: Sequence[object]) -> Tensors:
        sizes = [size for spec in plan.inputs if spec is not None for size in spec.shape]
        layouts = [spec and (len(spec.shape), str(spec.dtype), spec.order) for spec in plan.inputs]
        description = json.dumps([[i for i, _ in plan.results], layouts, [spec is not None for spec in plan.specs]])
        grads = iter(self.backward(list(tensors), sizes, escaped(description), *numbers, *self._encode(plan.op)))
        return [None if spec is None else next(grads) for spec in plan.specs]

    def _encode(self, op: Declarations) -> list[object]:
        flat = []
        for setting in self.settings:
            flat += setting.encode(getattr(op, setting.name))
        return [*flat, self.code]

    def _decode(self, flat: Sequence[Any]) -> tuple[Any, dict[str, Any]]:
        names = self.cls.signature.numbers
        encoded = [tuple(x) if type(x) is list else x for x in flat[len(names) :]]
        return _op_of(self.cls, *encoded), dict(zip(names, flat, strict=False))

    def decode_forward(self, flat: Sequence[Any]) -> tuple[Any, Tensors, dict[str, Any]]:
        count, has_rest = len(self.cls.signature.inputs), bool(self.cls.signature.rest)
        op, numbers = self._decode(flat[count + has_rest :])
        return op, (*flat[:count], *(flat[count] if has_rest else ())), numbers

    def _decode_backward(
        self, tensors: Any, sizes: Any, description: str, *flat: Any
    ) -> tuple[Backward, dict[str, Any]]:
        op, numbers = self._decode(flat)
        douts = [(dout.shape, dout.dtype) for dout in tensors[: len(_described(description)[0])]]
        return _plan_of(op, description, tuple(sizes), *douts), numbers

    def _autocast(self, *flat: Any) -> list[Tensor]:
        op, inputs, numbers = self.decode_forward(flat)
        if (dtype := autocast.dtype_for(inputs)) is None or op.overwrites or flat[-1]:
            with internals.without_autocast():
                return self.forward(*flat)
        return list(reference.as_tuple(op.autocast(dtype, *inputs, **numbers)))

    def _autograd(self, *flat: Any) -> list[Tensor]:
        if not (torch.is_grad_enabled() and internals.any_requires_grad(*flat)):
            with internals.below_autograd():
                return self.forward(*flat)
        op, inputs, numbers = self.decode_forward(flat)
        if not op.serves(*inputs):
            return list(reference.as_tuple(op.reference(*inputs, **numbers)))

        outputs: list[Any] = []

        def run(_: None, arguments: object) -> tuple[Tensors, Tensors, Backward]:
            with internals.below_autograd():
                listed = self.forward(*flat[:-1], True)
            outputs.extend(None if x.dim() == len(_ABSENT) and x.shape == _ABSENT else x for x in listed)
            plan, kept = Backward.plan(op, inputs, outputs, [x is not None and x.requires_grad for x in inputs])
            if not any(internals.is_fake(x) for x in inputs):
                return outputs, kept, plan
            # The copies let the graph write to these tensors later on. The compiler drops them where nothing does.
            return (
                outputs,
                [None if x is None else x.clone() for x in kept],
                plan._replace(is_traced=True, snapshots=()),
            )

        results = reference.as_tuple(self.differentiate(run, (*inputs, *numbers.values()), *inputs))
        count = len(results) - op.differentiates_saved
        return [*results[:count], *outputs[count : count + len(op.updated)]]

    def _forward(self, *flat: Any) -> list[Tensor]:
        op, inputs, numbers = self.decode_forward(flat)
        if not flat[-1] and not op.serves(*inputs):  # an exported program has moved to the CPU
            values, outputs = reference.as_tuple(op.reference(*inputs, **numbers)), allocate(op, inputs, numbers, False)
            reference.deliver(values, outputs[: len(values)])
        elif has_kernels(next(x for x in inputs if x is not None)):
            outputs = op.launchers.functional(None, inputs[0], flat[-1], *inputs[1:], *numbers.values())
        else:
            raise RuntimeError(
                f"tilewise::{op.name}: this graph was compiled for a GPU. Compile it again for this device"
            )
        return _listed(op, outputs, flat[-1])

    def _fake_forward(self, *flat: Any) -> list[Tensor]:
        op, inputs, numbers = self.decode_forward(flat)
        return _listed(op, allocate(op, inputs, numbers, flat[-1]), flat[-1])

    def _backward(self, tensors: Tensors, *flat: Any) -> list[Tensor]:
        plan, numbers = self._decode_backward(tensors, *flat)
        op: Any = plan.op
        grads = op.launchers.backward(None, *tensors, None, plan, *numbers.values())
        return [grad for grad in grads if grad is not None]

    def _fake_backward(self, tensors: Sequence[Tensor], *flat: Any) -> list[Tensor]:
        plan, _ = self._decode_backward(tensors, *flat)
        return [spec.empty(tensors[0].device) for spec in plan.specs if spec is not None]

    def _forward_flops(self, *flat: Any, out_val: object = None) -> int:
        op, inputs, numbers = self.decode_forward(flat)
        specs = [x if x is None else Spec(x.shape, x.dtype) for x in inputs]
        return _flops(op, specs, [False] * len(specs), inputs, numbers)

    def _backward_flops(self, tensors: Tensors, *flat: Any, out_val: object = None) -> int:
        plan, numbers = self._decode_backward(tensors, *flat)
        count = partial(_flops, plan.op, plan.inputs, tensors=tensors[len(plan.results) :], numbers=numbers)
        return count(plan.wanted) - count([False] * len(plan.inputs))


# Decoding anew would cost a compiled graph's call more than its launches do.


@memoised
def _op_of(cls: Any, *encoded: Any) -> Op:
    op, rest = object.__new__(cls), iter(encoded)  # its __post_init__ has had its say
    vars(op).update({setting.name: setting.decode(rest) for setting in cls.operators.settings})
    return op


@memoised
def _described(description: str) -> Any:
    return json.loads(unescaped(description))


@memoised
def _plan_of(op: Op, description: str, sizes: Sequence[int], *douts: Any) -> Backward:
    (positions, layouts, wanted), rest = _described(description), iter(sizes)
    results = tuple((i, Spec(*dout)) for i, dout in zip(positions, douts, strict=True))
    inputs = tuple(layout and _spec(rest, *layout) for layout in layouts)
    return Backward(op, len(results), results, inputs, tuple(wanted), (False,) * len(wanted), None)


def count_flops(op: Op, inputs: Tensors, wanted: Sequence[bool], numbers: dict[str, Any]) -> int:
    """Of the reference: forward, and backward for the `wanted` gradients."""
    with internals.as_fresh_thread(), torch.inference_mode(False), torch.enable_grad():
        leaves = [
            x if x is None else in_place_of(x, x.detach().clone()).requires_grad_(flag)
            for x, flag in zip(inputs, wanted, strict=True)
        ]
        with flop_counter.FlopCounterMode(display=False) as counter:
            results = reference.as_tuple(op.reference(*leaves, **numbers))
            if results := tuple(y for y in results if y.requires_grad):
                torch.autograd.backward(results, [torch.empty_like(y) for y in results])
    return counter.get_total_flops()


def _flops(op: Any, specs: Specs, wanted: Sequence[bool], tensors: Tensors, numbers: dict[str, Any]) -> int:
    """A reference that reads values gets those of the `tensors` that fit the `specs`. Backward may lack some."""
    try:
        return op.flops(specs, wanted)
    except Exception:
        if not is_builtin(op.flops):
            raise
    left = [x for x in tensors if x is not None]
    if not left or any(internals.is_fake(x) or x.is_meta for x in left):
        return 0  # as for any operator that the counter does not know
    device, inputs = left[0].device, list[Tensor | None]()
    for spec in specs:
        fits = [i for i, x in enumerate(left) if spec and (x.shape, x.dtype) == (tuple(spec.shape), spec.dtype)]
        inputs.append(left.pop(fits[0]) if fits else spec and spec.empty(device).zero_())
    return count_flops(op, inputs, wanted, numbers)


def _listed(op: Op, outputs: Tensors, for_backward: bool) -> list[Tensor]:
    like = next(x for x in outputs if x is not None)
    count = len(outputs) if for_backward else len(outputs) - op.saves
    return [like.new_empty(_ABSENT) if x is None else x for x in outputs[:count]]


def _spec(sizes: Any, rank: int, dtype: str, order: list[int] | None) -> Spec:
    shape = tuple(itertools.islice(sizes, rank))
    return Spec(shape, getattr(torch, dtype.removeprefix("torch.")), None if order is None else tuple(order))


def _code_of(value: object) -> object:
    """What a class's methods do, in a form that is the same in every process."""
    value = getattr(value, "fget", value)
    value = getattr(value, "__code__", value)
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, [_code_of(constant) for constant in value.co_consts]
    if isinstance(value, type) and issubclass(value, Declarations):
        return [
            _code_of(member)
            for name, member in vars(value).items()
            if not name.startswith("__") and not isinstance(member, type)
        ]
    return value if isinstance(value, int | float | str) else None
