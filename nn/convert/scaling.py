"""A layer scale and stochastic depth, which share a kernel with the sum after them, as in ConvNeXt's block."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewise.autograd.arithmetic import AddProduct, add, multiply
from tilewise.kernels.activation import ActivationLike
from tilewise.kernels.blocks.broadcast import broadcast_shape
from tilewise.nn.fusion import Chain, OwnWork, run

_ADD_PRODUCT = AddProduct()


class Scaling(OwnWork):
    """In a chain: the product with a `scale` for each channel, then the work of a module that `drops` examples."""

    activates = False

    def __init__(
        self, module: torch.nn.Module, scale: Tensor | None = None, drops: "DropsExamples | None" = None
    ) -> None:
        super().__init__(module)
        self.scale, self.drops = scale, drops

    @property
    def name(self) -> str:
        return "scale" if self.drops is None else super().name

    def after(self, layer: object) -> "Scaling | None":
        if self.scale is None and isinstance(layer, Scaling) and layer.drops is None:
            return Scaling(self.module, layer.scale, self.drops)
        return None

    def result_shape(self, input: Tensor) -> Sequence[int]:
        return input.shape if self.scale is None else broadcast_shape("multiply", [input, self.scale])

    def result_dtype(self, input: Tensor) -> torch.dtype:
        return input.dtype if self.scale is None else torch.promote_types(input.dtype, self.scale.dtype)

    def fused(self, input: Tensor, activation: ActivationLike, residual: Tensor | None) -> Tensor:
        factor: Any = self.scale
        if not isinstance(input, Tensor):
            return input * factor
        shape = self.result_shape(input)
        if self.drops is not None:
            noise = self.drops.noise(shape, self.result_dtype(input), input.device)
            factor = noise if factor is None else multiply(factor, noise)
        if residual is not None and shape == input.shape:
            return _ADD_PRODUCT(input, factor, residual)
        return multiply(input, factor) if residual is None else add(multiply(input, factor), residual)


def is_layer_scale(value: object) -> bool:
    """Whether it varies along one dimension at most, and so has no say in a product's layout."""
    return isinstance(value, Tensor) and value.is_floating_point() and value.numel() in value.shape


class DropsExamples(Chain):
    """Stochastic depth. It draws what the original would."""

    def chance(self) -> float:
        raise NotImplementedError

    def noise(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """What multiplies an input of that shape."""
        raise NotImplementedError

    def data_flow(self) -> Iterable[object]:
        return (Scaling(self, drops=self),) if self.training and self.chance() != 0 else ()

    def _draw(self, examples: int, rank: int, dtype: torch.dtype, device: torch.device, rescales: bool) -> Tensor:
        survival = 1 - self.chance()
        noise = torch.empty((examples, *[1] * (rank - 1)), dtype=dtype, device=device).bernoulli_(survival)
        return noise.div_(survival) if rescales and survival > 0 else noise


class StochasticDepth(DropsExamples):
    """torchvision's."""

    p: float
    mode: str

    def chance(self) -> float:
        return self.p

    def noise(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        return self._draw(1 if self.mode == "batch" else shape[0], len(shape), dtype, device, rescales=True)


class DropPath(DropsExamples):
    """timm's."""

    drop_prob: float
    scale_by_keep: bool

    def chance(self) -> float:
        return self.drop_prob

    def noise(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        return self._draw(shape[0], len(shape), dtype, device, self.scale_by_keep)

    def forward(self, x: Tensor) -> Tensor:
        return run(self.data_flow(), x)
