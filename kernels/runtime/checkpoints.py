"""Making a checkpoint's recomputation take the same path as its forward.

Non-reentrant checkpointing drops what forward saves, runs the function again in backward, and pairs the saved tensors
by their order. A fused call saves other tensors than its parts or its reference would. So whatever chooses between
those must choose alike both times, although a hook or a `disabled()` block may have come or gone in between.

A checkpoint is known by the saved-tensor hooks that it has pushed. Outside one, each function here costs one C call.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar

import torch

from tilewise.kernels.runtime.settings import before_change, changed, settings

T = TypeVar("T")
Decide = Callable[[Hashable, Any], Any]  # as `as_in_forward`, for one checkpoint
Notes = dict[Hashable, list[Any]]  # forward's decisions, by key

_autograd: Any = torch._C._autograd
_top_hooks = _autograd._top_saved_tensors_default_hooks
_FORWARD_HOOK = "_checkpoint_hook.__init__.<locals>.pack_hook"


def as_in_forward(key: Hashable, decision: T) -> T:
    """`decision`, except in a recomputation, which gets forward's decisions for the same key, in their order.

    A key, such as a layer, keeps one caller's decisions apart from those that a hook makes in only one of the two runs.
    Both are held until the graph is freed. A key that forward did not use gets `decision`.
    """
    decide = notice()
    return decision if decide is None else decide(key, decision)


def notice() -> Decide | None:
    """Have the checkpoints round this call recompute under the `disabled()` and the pins that they started with."""
    if torch.compiler.is_dynamo_compiling() or (hooks := _top_hooks(False)) is None:
        return None
    pack = hooks[0]
    if (decide := getattr(pack, "_tilewise_decide", None)) is not None:
        return decide
    # An outer checkpoint recomputes the inner ones too, so it needs their decisions. Only the top hooks can be read.
    _autograd._pop_saved_tensors_default_hooks()
    try:
        outer = notice()
    finally:
        _autograd._push_saved_tensors_default_hooks(*hooks)
    if getattr(pack, "__qualname__", None) != _FORWARD_HOOK:  # a user's, such as `save_on_cpu`
        return outer
    frame = pack.__closure__[pack.__code__.co_freevars.index("frame")].cell_contents
    notes: Notes = defaultdict(list)
    switches = {"disabled": settings.disabled, "pins": settings.pins}
    frame.recompute_fn = partial(_recompute, frame.recompute_fn, notes, switches)
    pack._tilewise_decide = partial(_note, notes, outer)
    return pack._tilewise_decide


before_change.append(notice)  # a block that the checkpointed function opens is not one that it started with


def _note(notes: Notes, outer: Decide | None, key: Hashable, decision: T) -> T:
    decision = decision if outer is None else outer(key, decision)
    notes[key].append(decision)
    return decision


def _recompute(recompute: Callable[..., None], notes: Notes, switches: dict[str, Any], *inputs: object) -> None:
    left = {key: decisions[::-1] for key, decisions in notes.items()}

    def recall(key: Hashable, decision: T) -> T:
        decisions = left.get(key, [decision])
        return decisions.pop() if len(decisions) > 1 else decisions[0]  # the last one stays

    _top_hooks(False)[0]._tilewise_decide = recall  # each recomputation has hooks of its own
    differing = {name: value for name, value in switches.items() if getattr(settings, name) != value}
    with changed(**differing) if differing else nullcontext():
        recompute(*inputs)
