"""Checking by numbers that another class computes what a layer's own does.

Both run on copies of the layer, with random weights and without hooks, in train and in eval mode. Their results,
their gradients, and what they leave in their inputs and attributes must agree.
"""

import copy
import random
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import product

import numpy
import torch
from torch import Tensor
from torch.autograd import forward_ad

from tilewise.kernels.runtime import internals
from tilewise.nn.convert.blocks import required_inputs
from tilewise.nn.registration import BOOKKEEPING, find

Outcome = dict[str, object]

_SCALES = (1.0, 1e-3, 10.0, 1e5)  # a small input shows an epsilon, and a large one a clamp
_TOLERANCE = 1e-5  # of the largest value. GELU's two forms differ by ten times that
_LARGE = 64  # longer dimensions are shortened


def refusal(layer: torch.nn.Module, ours: type[torch.nn.Module]) -> str | None:
    """Why `ours` cannot take the place of the layer's class, or None if it can."""
    if any("forward" in vars(module) for module in layer.modules()):
        return "a forward in it was replaced on the instance, and a probe must not run that"
    device = next((x.device for x in layer.parameters() if not x.is_meta), torch.device("cpu"))
    try:
        try:
            return _difference(layer, ours, _shortened(layer), torch.float64, torch.device("cpu"))
        except Exception:  # it may depend on its sizes, its dtype or its device
            return _difference(layer, ours, {}, torch.float32, device)
    except Exception as error:
        first_line = str(error).partition("\n")[0]
        return f"a probe could not run it ({type(error).__name__}: {first_line})"


def settings(layer: torch.nn.Module) -> tuple[object, ...]:
    """Layers for which this is equal need only one probe."""
    described: list[object] = []
    for module in layer.modules():
        described.append(type(module))
        for name, value in _state(module).items():
            described.append((name, (value.shape, value.dtype) if isinstance(value, Tensor) else _identity(value)))
    return tuple(described)


def _identity(value: object) -> object:
    return repr(value) if isinstance(value, int | float | str | tuple) else id(value)


def _state(module: torch.nn.Module) -> dict[str, object]:
    attributes = {name: value for name, value in vars(module).items() if name not in BOOKKEEPING}
    return {**module._parameters, **module._buffers, **attributes}


def _shortened(layer: torch.nn.Module) -> dict[int, int]:
    sizes = {size for x in (*layer.parameters(), *layer.buffers()) for size in x.shape if size > _LARGE}
    return {size: _LARGE + 8 * i for i, size in enumerate(sorted(sizes))}


def _difference(
    layer: torch.nn.Module, ours: type, sizes: dict[int, int], dtype: torch.dtype, device: torch.device
) -> str | None:
    with in_isolation(device), torch.device(device), forward_ad.dual_level():  # no kernel runs at a dual level
        like = torch.empty(0, dtype=dtype, device=device)
        theirs, mine = _copy(layer, sizes, like), _copy(layer, sizes, like)
        object.__setattr__(mine, "__class__", ours)
        inputs = _inputs(_copy(layer, sizes, like), ours, like)
        for training, scale in product((True, False), _SCALES):
            scaled = [x * scale if isinstance(x, Tensor) and x.is_floating_point() else x for x in inputs]
            for module in (*theirs.modules(), *mine.modules()):
                vars(module)["training"] = training
            expected, found = _outcome(theirs, scaled), _outcome(mine, scaled)
            if name := next((name for name in expected if not _agree(found.get(name), expected[name])), None):
                return f"it computes something other than its look-alike does: a probe found another {name}"
    return None


@contextmanager
def in_isolation(device: torch.device) -> Iterator[None]:
    """No random stream moves, and the caller's modes do not count."""
    state, numpy_state = random.getstate(), numpy.random.get_state()
    with (
        internals.unwatched_by_modes(),
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        warnings.catch_warnings(action="ignore"),
    ):
        try:
            yield
        finally:
            random.setstate(state)
            numpy.random.set_state(numpy_state)


def _seed(device: torch.device) -> None:
    random.seed(0)
    (torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator).manual_seed(0)


def _copy(layer: torch.nn.Module, sizes: dict[int, int], like: Tensor) -> torch.nn.Module:
    _seed(like.device)
    replaced: dict[int, object] = {}
    for module in layer.modules():
        for name, value in vars(module).items():
            if name in BOOKKEEPING and "hooks" in name:
                replaced[id(value)] = type(value)()
        for value in _state(module).values():
            if isinstance(value, Tensor) and value.is_floating_point():
                x = like.new_empty([sizes.get(size, size) for size in value.shape])
                is_parameter = isinstance(value, torch.nn.Parameter)
                replaced[id(value)] = torch.nn.Parameter(x.normal_(0, 0.5)) if is_parameter else x.uniform_(0.5, 1.5)
            elif isinstance(value, Tensor):
                x = torch.zeros(value.shape, dtype=value.dtype)
                replaced[id(value)] = x if value.is_meta or internals.is_fake(value) else x.copy_(value.detach())
    twin = copy.deepcopy(layer, replaced)
    for module in twin.modules():
        for name, value in _state(module).items():
            if type(value) is int:
                vars(module)[name] = sizes.get(value, value)
            elif type(value) in (tuple, torch.Size):
                vars(module)[name] = tuple(sizes.get(x, x) if type(x) is int else x for x in value)  # type: ignore[attr-defined]
        if module is not twin:
            module._compiled_call_impl = module.forward  # a call then skips even the global hooks
    return twin


def _inputs(layer: torch.nn.Module, ours: type, like: Tensor) -> Sequence[object]:
    """Random inputs that the layer takes, of shapes guessed from its parameters."""
    if hasattr(ours, "example_inputs"):
        inputs = [x.to(like.device) if isinstance(x, Tensor) else x for x in ours.example_inputs(layer)]
        return [x.to(like) if isinstance(x, Tensor) and x.is_floating_point() else x for x in inputs]
    widths = dict.fromkeys([size for x in layer.parameters() for size in x.shape[:2]] or [32])
    shapes = [shape for n in widths for shape in ((4, 6, n), (4, n, 8, 8), (4, n, 8), (4, n), (2, n, 4, 4, 4))]
    for first, other in [*zip(shapes, shapes, strict=True), *product(shapes[::5], repeat=2)]:
        others = [like.new_empty(other).normal_() for _ in required_inputs(type(layer).forward)[1:]]
        inputs = [like.new_empty(first).normal_(), *others]
        with suppress(Exception):
            _outcome(layer, inputs)
            return inputs
    raise ValueError("it takes none of the inputs tried; give its look-alike an example_inputs(layer)")


def _outcome(layer: torch.nn.Module, inputs: Sequence[object]) -> Outcome:
    leaves = {
        i: x.detach().requires_grad_(x.is_floating_point()) for i, x in enumerate(inputs) if isinstance(x, Tensor)
    }
    given = [leaves[i].clone() if i in leaves else x for i, x in enumerate(inputs)]
    for leaf in leaves.values():
        _seed(leaf.device)
    results = list(find([type(layer).forward(layer, *given)], Tensor))
    outcome: Outcome = {"result": results, "input afterwards": [given[i] for i in leaves]}
    wanted = [x for x in (*leaves.values(), *layer.parameters()) if x.requires_grad]
    losses = [(y * torch.arange(y.numel()).view(y.shape).sin()).sum() for y in results if y.requires_grad]
    outcome["gradient"] = torch.autograd.grad(losses, wanted, allow_unused=True) if losses else ()
    for path, module in layer.named_modules():
        outcome |= {f"{path}.{name}".lstrip("."): value for name, value in _state(module).items()}
    return outcome


def _agree(found: object, expected: object) -> bool:
    if isinstance(expected, list | tuple):
        return isinstance(found, list | tuple) and len(found) == len(expected) and all(map(_agree, found, expected))
    if not isinstance(expected, Tensor):
        return found == expected if isinstance(expected, int | float | str | None) else type(found) is type(expected)
    if not isinstance(found, Tensor) or (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    finite = expected.detach().double().nan_to_num(0, 0, 0)
    bound = _TOLERANCE * finite.abs().max().item() if finite.numel() else 0.0
    return torch.allclose(found.double(), expected.double(), rtol=0, atol=bound + 1e-10, equal_nan=True)
