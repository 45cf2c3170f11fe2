"""The Op: a class's declarations as a frozen dataclass, with level 1's two ways to run it."""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any, Self, dataclass_transform

import torch
from torch import Tensor

from tilewise.kernels.protocol import checks
from tilewise.kernels.protocol.declarations import Declarations, OnlyInput, Shapes
from tilewise.kernels.protocol.level_one import LevelOne
from tilewise.kernels.protocol.reference import Tensors
from tilewise.kernels.protocol.signature import Signature
from tilewise.kernels.protocol.spec import Specs
from tilewise.kernels.runtime import Replayed, Workspace, internals
from tilewise.kernels.runtime.guard import is_builtin
from tilewise.kernels.runtime.memo import memoised
from tilewise.kernels.runtime.policy import MOST_SETTINGS

__all__ = ["OnlyInput", "Op", "Shapes", "Specs", "Tensors"]  # what a family needs to write an Op

_RESERVED = frozenset(["apply", "autocast", "shortcut", "flops", "operators", "differentiate", "attach"])  # level 2's
_launchers: dict[tuple[object, ...], LevelOne] = {}


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
class Op(Declarations):
    """An operator, as a frozen dataclass whose fields are its settings. `tilewise.Op` adds autograd to this class."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # `replays` is a claim about methods, so it does not pass on to a subclass that has methods of its own.
        claimant = next(base for base in cls.__mro__ if "replays" in vars(base))
        if any(_has_users_methods(base) for base in cls.__mro__ if base not in claimant.__mro__):
            cls.replays = False
        if cls.defines("serves") and not hasattr(cls.serves, "narrows"):
            cls.serves = _narrowing(cls.serves)  # type: ignore[method-assign]
        _make_frozen_dataclass(cls)
        if "name" not in vars(cls):
            cls.name = re.sub(r"(?<=[A-Za-z0-9])(?=[A-Z][a-z])", "_", cls.__name__).lower()
        cls.signature = Signature(cls)

    def run(
        self,
        *inputs: Any,
        out: Tensor | Tensors | None = None,
        saved: Tensor | Tensors | None = None,
        workspace: Workspace | None = None,
        **named: Any,
    ) -> Any:
        """The results, without autograd or autocast. They go to `out` if given, and the `saves` to `saved`."""
        if torch.compiler.is_dynamo_compiling():  # level 1 is no operator, so it breaks the graph
            return _run_untraced(self, *inputs, out=out, saved=saved, workspace=workspace, **named)
        checks.check_workspace(workspace)
        return self.launchers.run(self.signature.bind(self, inputs, named), out, saved, workspace)

    def run_backward(
        self,
        grad_output: Tensor | Tensors,
        *inputs: Any,
        result: Tensor | Tensors | None = None,
        saved: Tensor | Tensors | None = None,
        out: Tensor | Tensors | None = None,
        accumulate: bool = False,
        workspace: Workspace | None = None,
        **named: Any,
    ) -> Any:
        """The inputs' gradients, given those of the results, and the `result` and `saved` if backward needs them.

        In `out`, None skips a gradient. With `accumulate`, the gradients are added to it.
        """
        if torch.compiler.is_dynamo_compiling():
            named |= {"result": result, "saved": saved, "out": out, "accumulate": accumulate, "workspace": workspace}
            return _run_backward_untraced(self, grad_output, *inputs, **named)
        checks.check_workspace(workspace)
        arguments = self.signature.bind(self, inputs, named)
        return self.launchers.run_backward(grad_output, arguments, result, saved, out, accumulate, workspace)

    def why_not_replayed(self) -> str | None:
        """Why the last calls of this Op, or of an equal one, ran its methods. None if they left recordings."""
        if not self.replays:
            return f"{type(self).__name__} does not say `replays = True`"
        launchers = [x for x in vars(self.launchers).values() if isinstance(x, Replayed) and x.seen]
        if not launchers:
            return "no call has reached its kernels"
        return "\n".join(dict.fromkeys(f"{x.name}: {x.refusal}" for x in launchers if x.refusal)) or None

    @classmethod
    @memoised
    def of(cls, *settings: Any, **named: Any) -> Self:
        """`cls(...)`, which costs a repeated call less, since the instance already knows its recordings."""
        return cls(*settings, **named)

    @memoised
    def with_(self, **settings: Any) -> Self:
        """The same Op with other settings."""
        return type(self)(**{name: getattr(self, name) for name in self.signature.settings} | settings)

    @functools.cached_property
    def launchers(self) -> LevelOne:
        return _launchers_of(self)

    def __hash__(self) -> int:
        return hash(tuple([vars(self).get(name) for name in self.signature.settings]))

    def __setattr__(self, name: str, value: object) -> None:
        raise dataclasses.FrozenInstanceError(
            f"an Op is frozen, so {name} cannot be set. Declare a setting in the class, as `{name}: float = 1.0`"
        )

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "launchers"}


def _launchers_of(op: Op) -> LevelOne:
    """Ops with equal settings share their recordings."""
    settings = tuple(vars(op).values())
    key = (type(op), settings, tuple(map(type, settings)))
    try:
        found = _launchers.get(key)
    except TypeError:
        if any(isinstance(value, list | dict | set) for value in settings):
            raise TypeError(f"{op!r} has a setting that can change, such as a list: give a tuple") from None
        return LevelOne(op)  # a tracer's symbolic size, with which nothing is launched
    if found is None:
        if any(isinstance(value, Tensor) for value in settings):
            raise TypeError(f"{type(op).__name__} got a tensor as a setting: make it an input of reference()")
        if len(_launchers) >= MOST_SETTINGS:
            _launchers.clear()
        found = _launchers[key] = LevelOne(op)
    return found


def _narrowing(rule: Callable[..., bool]) -> Callable[..., bool]:
    """A subclass's `serves` is asked only about inputs whose devices, layouts and dtypes have passed."""

    @functools.wraps(rule)
    def serves(op: Op, *inputs: Any) -> bool:
        return Op.serves(op, *inputs) and rule(op, *inputs)

    serves.narrows = True  # type: ignore[attr-defined]
    return serves


def _has_users_methods(cls: type) -> bool:
    generated = ("__", "differentiate")
    members = [member for name, member in vars(cls).items() if name == "__call__" or not name.startswith(generated)]
    return not is_builtin(cls) and any(callable(member) or hasattr(member, "__get__") for member in members)


def _make_frozen_dataclass(cls: Any) -> None:
    settings = dataclasses.fields(dataclasses.dataclass(frozen=True)(cls))
    for setting in settings:
        if setting.name in Declarations.__annotations__ or setting.name in _RESERVED.union(dir(Op)):
            raise TypeError(
                f"{cls.__name__}.{setting.name} is one of Op's declarations: drop its annotation, or rename it"
            )
    del cls.__setattr__, cls.__delattr__  # Op's own serve, and a user's `@dataclass` would refuse to replace these
    # Dynamo in torch 2.11 hashes an Op before it has its settings, and pairs positional arguments with all the fields.
    cls.__hash__ = Op.__hash__
    cls.__dataclass_fields__ = {setting.name: setting for setting in sorted(settings, key=lambda s: s.kw_only is True)}


_run_untraced = internals.disable_dynamo(Op.run)
_run_backward_untraced = internals.disable_dynamo(Op.run_backward)
