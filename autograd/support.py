"""What the Functions share: autocast, the choice of path, and the fused activation's bookkeeping."""

from typing import Any

import torch
from torch import Tensor

from tilewise.kernels import reference
from tilewise.kernels.activation import Activation
from tilewise.kernels.runtime import uses_kernels


def needs_graph(*tensors: Tensor | None) -> bool:
    """Whether autograd must see the call. If not, skipping the Function saves several microseconds."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def distinct(*arguments: Any) -> tuple[Any, ...]:
    """A Function's arguments, with an alias for a tensor that comes again.

    Dynamo refuses to trace a Function that gets one tensor twice, and torch 2.11 drops one of its gradients.
    """
    if not torch.compiler.is_compiling():
        return arguments
    return tuple(
        x.view_as(x) if isinstance(x, Tensor) and any(x is earlier for earlier in arguments[:i]) else x
        for i, x in enumerate(arguments)
    )


def save(ctx: Any, *tensors: Tensor | None) -> None:
    """`ctx.save_for_backward`, safe from a later in-place write in the same compiled graph.

    Dynamo does not check the versions of what a Function saves, so backward would read the new values. The
    copies keep the old ones, and the compiler drops them where nothing writes.
    """
    if torch.compiler.is_compiling():
        tensors = tuple(x if x is None else x.clone() for x in tensors)
    ctx.save_for_backward(*tensors)


def is_plain_backward(*grads: Tensor | None) -> bool:
    """Whether backward may launch kernels directly.

    Under `create_graph`, or for gradients that the kernels do not serve, it composes differentiable calls.
    """
    return torch.compiler.is_compiling() or (not torch.is_grad_enabled() and uses_kernels(*grads))


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype that autocast gives products on x's device, or None while it is off."""
    if not torch._C._is_any_autocast_enabled() or x.is_meta or not torch.is_autocast_enabled(x.device.type):
        return None
    return torch.get_autocast_dtype(x.device.type)


def lowered(dtype: torch.dtype, *tensors: Tensor | None) -> list[Any]:
    """The tensors as autocast casts a product's operands."""
    return [x if x is None or x.dtype == torch.float64 else _through_cache(x).to(dtype) for x in tensors]


def _through_cache(x: Tensor) -> Tensor:
    """Autocast casts a weight once a region, so that a recurrent layer does not save a copy at each step.

    It has no call for that, but on CUDA it casts einsum's operands, and this einsum is only a view.
    """
    cached = x.is_cuda and x.requires_grad and not torch.compiler.is_compiling() and x.is_leaf
    return torch.einsum("...", x) if cached else x


def autocast_result(activation: Activation, dtype: torch.dtype, like: Tensor) -> torch.dtype:
    """What `activation` returns for `dtype` while autocast is on: on CUDA, softplus and squares give float32."""
    if torch.compiler.is_compiling():
        return activation.reference(like.new_empty(0, dtype=dtype)).dtype
    key = (activation.definition.reference, dtype, like.device.type)
    if key not in _autocast_results:
        with torch._C._DisableTorchDispatch():
            _autocast_results[key] = activation.reference(like.new_empty(0, dtype=dtype)).dtype
    return _autocast_results[key]


_autocast_results: dict[tuple[Any, ...], torch.dtype] = {}


def fused_outputs(ctx: Any, y: Tensor, saved: Tensor | None, activation: Activation | None) -> tuple[Any, Any]:
    """For a forward with a fused activation: (what to save for backward, the Function's second output).

    A saved pre-activation is also a hidden output. That keeps it in the graph, so that second derivatives can
    flow through it, and backward receives its gradient as `dz`.
    """
    ctx.activation = activation
    if activation is not None and activation.saves == "output":
        return y, None
    hidden = saved is not None and saved.is_floating_point() and not torch.compiler.is_compiling()
    return saved, saved if hidden else None


def preactivation_gradient(dy: Any, dz: Tensor | None, saved: Any, activation: Activation | None) -> Tensor:
    """The differentiable gradient before a fused activation. Either gradient may be None, but not both.

    Tensors are [*rows, columns], as for the epilogue.
    """
    if dy is not None and activation is not None:
        if saved.dtype == torch.int32:
            saved = reference.unpack_mask(saved, dy.shape[-1])
        dy = reference.activation_gradient(dy, saved if saved.is_floating_point() else saved.bool(), activation)
    return dy if dz is None else dz if dy is None else dy + dz


def check_in_place(op: str, x: Tensor) -> None:
    """Autograd refuses these writes too, but only once the Function has made them."""
    if not needs_graph(x):
        return
    if x.is_leaf or (x._base is not None and x._base.is_leaf and x._base.requires_grad):
        kind = "a leaf Variable" if x.is_leaf else "a view of a leaf Variable"
        raise RuntimeError(f"{op}(): {kind} that requires grad is being used in an in-place operation")
    autograd: Any = torch._C._autograd
    if x._base is not None and autograd._get_creation_meta(x) != autograd.CreationMeta.DEFAULT:
        raise RuntimeError(
            f"{op}(): input is a view that autograd does not allow to be modified inplace, such as one of the "
            "results of split() or chunk(); use inplace=False"
        )
