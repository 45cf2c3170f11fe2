"""A user's model as a suite: a case for the whole step, and one for each distinct layer, on the inputs that it gets.

Everything works on copies: on the GPU to be timed, on the meta device to be counted, and on the CPU to be checked.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, ModuleList, Parameter

from tilewise.autograd.op import Op
from tilewise.benchmarks.compiling import compiler_on
from tilewise.benchmarks.declare import Case, Provider, Suite
from tilewise.benchmarks.report.gains import WITHOUT_OPS
from tilewise.kernels.costs import as_on_h100
from tilewise.kernels.runtime import disabled, tf32_allowed
from tilewise.kernels.runtime.introspection import OperatorCall, OperatorMode, map_tensors, tensors_in
from tilewise.nn.graph.conversion import convert, is_ours, revert
from tilewise.nn.graph.counting import roots_of
from tilewise.nn.graph.hollow import Values, hollow_copy

WHOLE = "whole model"
_TF32_ERROR = 5e-3  # accepted where PyTorch is allowed TF32, since it does not always use it


class Arguments(NamedTuple):
    inputs: Sequence[object]
    named: Mapping[str, object]


@dataclass
class _LayerCall:
    """A layer's first call, which stands for all calls of its kind and shapes."""

    layer: str
    arguments: Arguments
    count: int = 0


class _RealCopies(Values):
    """Makes `hollow_copy` copy tensors to a real device. All copies of the model share each one."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.copies: dict[Tensor, Tensor] = {}

    def hollowed(self, x: Tensor) -> Tensor:
        if x not in self.copies:
            kind = Parameter if isinstance(x, Parameter) else Tensor.requires_grad_
            self.copies[x] = kind(x.detach().to(self.device, copy=True), x.requires_grad)
        return self.copies[x]

    def run(self, call: OperatorCall) -> object:
        self.refuse_originals(call)
        return call.run()


class _WithKnownValues(OperatorMode):
    """Lets `values` run each operator, and so answer a model's questions about its masks."""

    def __init__(self, values: Values) -> None:
        super().__init__()
        self.values = values

    def handle(self, call: OperatorCall) -> object:
        return self.values.run(call)


class _NonLeaf(torch.autograd.Function):
    """The same memory, as a tensor that a layer may change in place. A leaf may not be."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:  # type: ignore[override]
        return grad


class Twins:
    """A copy of a model for each provider, and the suite that compares them. `autocast` is a dtype, on a GPU only.

    With `ops`, one copy is converted with them and one without, and only the whole step is a case.
    """

    def __init__(
        self, model: Module, arguments: Arguments, device: torch.device, autocast: torch.dtype | None, ops: Sequence[Op]
    ) -> None:
        self.device, self.is_counted, self.autocast = device, device.type == "meta", autocast
        self.values = Values() if self.is_counted else _RealCopies(device)
        self.generator: torch.Generator | None = None  # to seed before every step

        def copy() -> Module:
            twin, self.arguments = hollow_copy(model, arguments, self.values)
            return _for_training(twin)

        self.models = {"tilewise": convert(copy(), ops=ops)}
        if ops:
            self.models[WITHOUT_OPS] = convert(copy(), ops=())
        self.models["eager"] = self.eager = revert(copy())
        if device.type == "cuda":
            self.models["compile"] = compiled = revert(copy())
            compiled.forward = torch.compile(compiled.forward, dynamic=False)
        self.calls: dict[str, _LayerCall] = {}  # by the name of their case
        for call in self._record_layer_calls():
            self.calls[self._name(call)] = call
        self.suite = Suite(
            type(self.eager).__name__,
            description="A training step before and after `convert`: whole, and each distinct layer alone.",
            inputs=self._inputs,
            providers={name: self._provider(name) for name in self.models},
            cases=[self._case(name, call) for name, call in self.calls.items()],
            passes=("forward+backward",),
            context=lambda case: _WithKnownValues(self.values) if self.is_counted else nullcontext(),
        )

    def _provider(self, name: str) -> Provider:
        """Our own layers cannot be reverted, so for the baselines their kernels are turned off."""
        is_disabled = name in ("eager", "compile") and any(map(is_ours, self.eager.modules()))

        @contextmanager
        def context() -> Iterator[None]:
            with disabled() if is_disabled else nullcontext(), compiler_on() if name == "compile" else nullcontext():
                yield

        build = partial(self._step, self.models[name])
        return Provider(build=build, context=context, when=lambda case: name != "compile" or not case.layer)

    def make_deterministic(self) -> None:
        """Turn dropout off, since its masks are not eager's, and give any other noise to both twins alike.

        Norms keep their mode, and cuDNN's RNNs have no backward pass in another.
        """
        for layer in ModuleList(self.models.values()).modules():
            if isinstance(layer, torch.nn.RNNBase):
                layer.dropout = 0.0
            elif "track_running_stats" not in vars(layer):
                vars(layer)["training"] = False
        is_cuda = self.device.type == "cuda"
        self.generator = torch.cuda.default_generators[self.device.index] if is_cuda else torch.default_generator

    def _record_layer_calls(self) -> list[_LayerCall]:
        """Runs forward once, to see the inputs of the model and of each layer in which `convert` changes something."""
        found: dict[str, _LayerCall] = {}

        def note(name: str, layer: Module, inputs: Sequence[object], named: Mapping[str, object]) -> None:
            arguments = Arguments(inputs, named)
            if (kind := _signature(layer, arguments)) not in found:
                clone = cache(lambda x: x.detach().clone().requires_grad_(x.requires_grad))
                found[kind] = _LayerCall(name, map_tensors(clone, arguments))
            found[kind].count += 1

        with ExitStack() as stack:
            for name, layer in self.eager.named_modules():
                is_changed = any(map(is_ours, self.models["tilewise"].get_submodule(name).modules()))
                if not name or (is_changed and WITHOUT_OPS not in self.models):
                    stack.enter_context(layer.register_forward_pre_hook(partial(note, name), with_kwargs=True))
            with as_on_h100() if self.is_counted else self._precision(), _WithKnownValues(self.values), disabled():
                inputs, named = map_tensors(cache(_NonLeaf.apply), self.arguments)
                if not roots_of(self.eager(*inputs, **named)):
                    raise ValueError("its result depends on nothing that requires a gradient")
        return list(found.values())

    def _name(self, call: _LayerCall) -> str:
        if not call.layer:
            return WHOLE
        name = f"{call.layer}: {type(self.eager.get_submodule(call.layer)).__name__}"
        earlier = sum(other.layer == call.layer for other in self.calls.values())
        return f"{name}, use {earlier + 1}" if earlier else name

    def _case(self, name: str, call: _LayerCall) -> Case:
        layer, tensors = self.eager.get_submodule(call.layer), tensors_in(call.arguments)
        shape = tuple(tensors[0].shape) if tensors else ()
        learns = any(x.requires_grad for x in (*tensors, *layer.parameters()))
        dtypes = (x.dtype for x in self.eager.parameters() if x.is_floating_point())
        return Case(
            name,
            dtype=self.autocast or next(dtypes, torch.get_default_dtype()),
            large=not call.layer,  # so that the headline is the whole model's
            tolerance=_TF32_ERROR if self.device.type == "cuda" and _may_use_tf32(layer) else 0.0,
            passes=() if learns else ("forward",),
            layer=call.layer,
            kind=type(layer).__name__,
            calls=call.count,
            rows=shape[0] if shape else 1,
            input="x".join(map(str, shape)),
        )

    def _tensors(self, case: Case) -> list[Tensor]:
        """The inputs that each timed call gets a copy of. A meta copy of a mask would lose its known values."""
        tensors = dict.fromkeys(tensors_in(self.calls[case.name].arguments))
        return [x for x in tensors if x.requires_grad or not self.is_counted]

    def _inputs(self, case: Case) -> tuple[object, ...]:
        """Parameters, then inputs. Real buffers go with the parameters, so that the check makes them float64 too."""
        layer = self.eager.get_submodule(case.layer)
        buffers = {} if self.is_counted else dict(layer.named_buffers())
        return dict(layer.named_parameters()) | buffers, *self._tensors(case)

    def _step(self, model: Module, case: Case) -> Callable[..., list[Tensor]]:
        layer, arguments = model.get_submodule(case.layer), self.calls[case.name].arguments
        tensors = self._tensors(case)

        def step(parameters: dict[str, Tensor], *copies: Tensor) -> list[Tensor]:
            given = {x: _NonLeaf.apply(y) if y.requires_grad else y for x, y in zip(tensors, copies, strict=True)}
            inputs, named = map_tensors(lambda x: given.get(x, x), arguments)
            if self.generator is not None:
                self.generator.manual_seed(0)
            with self._precision():
                return roots_of(torch.func.functional_call(layer, parameters, tuple(inputs), dict(named)))

        return step

    def _precision(self) -> AbstractContextManager[object]:
        """The caller's autocast, without its cache of cast weights, which a CUDA graph cannot capture."""
        return torch.autocast("cuda", self.autocast, cache_enabled=False) if self.autocast else nullcontext()


def _for_training(model: Module) -> Module:
    """In training mode, and without transformers' cache, which would grow with each call."""
    for layer in model.modules():
        if hasattr(config := getattr(layer, "config", None), "use_cache"):
            config.use_cache = False  # type: ignore[union-attr]
    return model if model.training else model.train()  # train() would undo the user's eval() of some layers


def _may_use_tf32(layer: Module) -> bool:
    has_convolution = any(x.dim() > 2 for x in layer.parameters())
    return tf32_allowed("matmul") or (has_convolution and tf32_allowed("conv"))


def _signature(layer: Module, arguments: Arguments) -> str:
    """Text that is equal for calls which do the same work."""

    def describe(x: Tensor) -> Any:
        return x.shape, x.stride(), x.dtype, x.requires_grad

    modes = [part.training for part in layer.modules()]
    return repr((layer, modes, map_tensors(describe, (list(layer.parameters()), arguments))))
