"""Linear layers, alone and in a row."""

from collections.abc import Sequence

from torch import Tensor

from tilewise.autograd.linear_groups import Mlp
from tilewise.autograd.products import Linear
from tilewise.kernels.activation import ActivationLike, as_activation, split_activation

_PLAIN = Linear()


def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: ActivationLike = None,
    residual: Tensor | None = None,
) -> Tensor:
    """activation(input @ weight.T + bias + residual), for input [..., in] and weight [out, in].

    `residual` broadcasts to the result [..., out].
    """
    if activation is None:
        return _PLAIN(input, weight, bias, residual)
    setting, parameters = split_activation(activation, dim=-1)
    return Linear.of(activation=setting)(input, weight, bias, residual, *parameters)


def mlp(
    input: Tensor, layers: Sequence[tuple[Tensor, Tensor | None, ActivationLike]], *, residual: Tensor | None = None
) -> Tensor:
    """`linear` for each (weight, bias, activation) in turn. The last one adds `residual` before its activation.

    With GELU, separate layers keep each hidden tensor twice, before the activation and after it. This keeps
    the first, and recomputes the second inside a product of the backward pass.
    """
    if not layers or any(not isinstance(layer, tuple | list) or len(layer) != 3 for layer in layers):
        raise TypeError("mlp(): layers must be a non-empty sequence of (weight, bias, activation)")
    activations = tuple([as_activation(layer[2]) for layer in layers])
    fuses = (
        len(layers) > 1
        and all(f is not None for f in activations[:-1])
        and not any(f and f.learns for f in activations)
    )
    if fuses and all(isinstance(layer[0], Tensor) for layer in layers):
        return Mlp.of(activations)(input, residual, None, *[x for layer in layers for x in layer[:2]])
    for i, (weight, bias, activation) in enumerate(layers):
        input = linear(input, weight, bias, activation=activation, residual=residual if i == len(layers) - 1 else None)
    return input
