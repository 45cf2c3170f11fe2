"""The loss of transformers' language models, without its float32 copy of the logits.

Such a model calls `self.loss_function`: a property, which gives the attribute `_loss_function` if there is one.
"""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewise.autograd.loss import LinearCrossEntropy
from tilewise.autograd.ops import CrossEntropy
from tilewise.nn.convert import head, probe
from tilewise.nn.convert.head import Logits
from tilewise.nn.module import home_of

Loss = Callable[..., Tensor]


def causal_lm_loss(
    logits: Tensor | Logits,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **kwargs: object,
) -> Tensor:
    """Each position predicts the next label, so the last one is ignored."""
    if shift_labels is None:
        shift_labels = torch.nn.functional.pad(labels, (0, 1), value=ignore_index)[..., 1:]
    return masked_lm_loss(logits, shift_labels, vocab_size, num_items_in_batch, ignore_index)


def masked_lm_loss(
    logits: Tensor | Logits,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    **kwargs: object,
) -> Tensor:
    """The mean in float32; or the sum over `num_items_in_batch`, which counts the labels of several batches."""
    reduction = "mean" if num_items_in_batch is None else "sum"
    if isinstance(logits, Logits) and logits.tensor is None and len(logits.weight) == vocab_size:
        hidden = logits.hidden.reshape(-1, logits.hidden.shape[-1])
        fused = LinearCrossEntropy.of(ignore_index, reduction, widens=True)
        loss = fused(hidden, logits.weight, labels.reshape(-1).to(hidden.device), logits.bias, None).float()
    else:
        rows = (logits.float() if logits.dtype == torch.float64 else logits).reshape(-1, vocab_size)
        loss = CrossEntropy.of(ignore_index, reduction, widens=True)(rows, labels.reshape(-1).to(rows.device), None)
    if isinstance(num_items_in_batch, Tensor):
        num_items_in_batch = num_items_in_batch.to(loss.device)
    return loss if num_items_in_batch is None else loss / num_items_in_batch


_REPLACEMENTS: dict[str, Loss] = {
    "transformers.loss.loss_utils.ForCausalLMLoss": causal_lm_loss,
    "transformers.loss.loss_utils.ForMaskedLMLoss": masked_lm_loss,
}


def convert_losses(model: torch.nn.Module) -> None:
    for layer in model.modules():
        theirs = _stock_loss(layer)
        ours = _REPLACEMENTS.get(_origin(theirs))
        if theirs is not None and ours is not None and _are_alike(theirs, ours):
            vars(layer)["_loss_function"] = ours


def spare_logits(model: torch.nn.Module) -> None:
    """From now on, a training call with labels computes the loss without the logits."""
    layers = list(filter(_leads_to_our_loss, model.modules()))
    if not layers:
        warnings.warn("convert(): logits=False has no effect, since no language model's loss is ours", stacklevel=3)
    for layer in layers:
        if _before_forward not in layer._forward_pre_hooks.values():
            layer.register_forward_pre_hook(_before_forward, with_kwargs=True)
            layer.register_forward_hook(_after_forward, prepend=True, always_call=True)


def revert_losses(model: torch.nn.Module) -> None:
    for layer in model.modules():
        if has_our_loss(layer):
            del vars(layer)["_loss_function"]
        if _remove_hook(_before_forward, layer._forward_pre_hooks, layer._forward_pre_hooks_with_kwargs):
            _remove_hook(_after_forward, layer._forward_hooks, layer._forward_hooks_always_called)
            head.restore(layer)


def has_our_loss(layer: torch.nn.Module) -> bool:
    return vars(layer).get("_loss_function") in _REPLACEMENTS.values()


def _leads_to_our_loss(layer: torch.nn.Module) -> bool:
    """Also true of a wrapper that passes attributes on, as PEFT's do. They call `forward` past the model's hooks."""
    return getattr(layer, "_loss_function", None) in _REPLACEMENTS.values()


def _before_forward(layer: torch.nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
    head.restore(layer)  # an interrupt skips `_after_forward`
    if layer.training and kwargs.get("labels") is not None and _leads_to_our_loss(layer):
        head.defer(layer)


def _after_forward(layer: torch.nn.Module, args: tuple[object, ...], output: object) -> object:
    head.restore(layer)
    return head.settled(output)


def _remove_hook(hook: object, hooks: dict[int, Any], flags: dict[int, bool]) -> bool:
    """A handle would not do, since `revert` may get a copy of the model."""
    keys = [key for key, value in hooks.items() if value is hook]
    for key in keys:
        del hooks[key], flags[key]
    return bool(keys)


def _stock_loss(layer: Any) -> Loss | None:
    """The loss that transformers chooses for the layer, if its `forward` asks for one and nobody has set another."""
    getter = getattr(getattr(type(layer), "loss_function", None), "fget", None)
    if _origin(getter) != "transformers.modeling_utils.loss_function" or hasattr(layer, "_loss_function"):
        return None
    forwards = [inspect.unwrap(vars(cls)["forward"]) for cls in type(layer).__mro__ if "forward" in vars(cls)]
    asks = any(inspect.isfunction(forward) and "loss_function" in forward.__code__.co_names for forward in forwards)
    return layer.loss_function if asks else None


def _origin(function: object) -> str:
    """Where the code is from. A decorator copies `__module__` and `__name__` to its wrapper, but not these."""
    return f"{home_of(function)}.{function.__code__.co_name}" if inspect.isfunction(function) else ""


def _are_alike(theirs: Loss, ours: Loss) -> bool:
    their_names, our_names = (list(inspect.signature(loss).parameters) for loss in (theirs, ours))
    return their_names == our_names and probe.refusal(_TheirCalls(theirs, ours), _OurCalls) is None


class _TheirCalls(torch.nn.Module):
    """For the probe, which compares layers: a loss with each of its options, and with some that it should ignore."""

    def __init__(self, theirs: Loss, ours: Loss) -> None:
        super().__init__()
        self.theirs, self.ours = theirs, ours

    def forward(self, logits: Tensor, labels: Tensor) -> list[Tensor]:
        return self.losses(self.theirs, logits, labels)

    @staticmethod
    def losses(loss: Loss, logits: Tensor, labels: Tensor) -> list[Tensor]:
        vocab_size = logits.shape[-1]
        return [
            loss(logits, labels, vocab_size),
            loss(logits.bfloat16(), labels, vocab_size).detach(),
            loss(logits, labels, vocab_size, num_items_in_batch=torch.tensor(11)),
            loss(logits, labels.clamp(min=0), vocab_size, ignore_index=2, num_items_in_batch=3),
            loss(logits, labels, vocab_size, shift_labels=labels.flip(0)),
            loss(logits, labels, vocab_size, label_smoothing=0.5, reduction="sum", weight=torch.rand(vocab_size)),
        ]


class _OurCalls(_TheirCalls):
    def forward(self, logits: Tensor, labels: Tensor) -> list[Tensor]:
        return self.losses(self.ours, logits, labels)

    @staticmethod
    def example_inputs(layer: torch.nn.Module) -> list[Tensor]:
        return [torch.randn(2, 4, 7), torch.tensor([[1, 6, -100, 2], [0, 2, 5, 3]])]
