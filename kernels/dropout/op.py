"""Dropout, which keeps only its seed."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from tilewise.kernels.blocks.addressing import scalar
from tilewise.kernels.blocks.broadcast import unpermuted
from tilewise.kernels.blocks.dropping import ROUNDS, scale_of, threshold_of
from tilewise.kernels.blocks.elementwise import launch_elementwise
from tilewise.kernels.dropout.kernels import dropout_kernel
from tilewise.kernels.protocol import checks
from tilewise.kernels.protocol.op import OnlyInput, Op, Specs, Tensors
from tilewise.kernels.protocol.spec import Spec
from tilewise.kernels.runtime import Variable

_WORD = 2**32 - 1  # Philox works on 32-bit words, which the reference holds in int64


class Dropout(Op):
    """Zero each element with probability `p`, and scale the others by 1 / (1 - p). `seed` is one int64."""

    # Numbering the elements in the order of memory keeps channels-last tensors on 16-byte accesses.
    channels_last: bool = False
    inplace: bool = False

    replays = True
    input_dtypes = {"seed": (torch.int64,)}  # noqa: RUF012
    strided = True
    may_overwrite = ("input", "grad_output")
    Gradients = OnlyInput

    @property
    def overwrites(self) -> tuple[str | None, ...]:
        return ("input",) if self.inplace else ()

    def reference(self, input: Tensor, seed: Tensor, *, p: float) -> Tensor:
        order = self._order(input)
        numbers = _philox(seed, input.numel()).view([input.shape[dim] for dim in order])
        kept = unpermuted(numbers, order) >> 1 >= threshold_of(p)
        return input * kept * scale_of(p)

    def outputs(self, input: Tensor, seed: Tensor) -> Spec:
        check_seed(seed)
        return Spec.like(input)

    def forward(self, input: Tensor, seed: Tensor, out: Tensor, *, p: Variable) -> None:
        """Both directions multiply by the same mask."""
        self.backward(input, seed, out, None, p=p, accumulate=False)

    def keep(self, wanted: Sequence[bool], input: Tensor, seed: Tensor, out: Tensor) -> Tensors:
        return (seed,)

    def backward(self, dy: Tensor, seed: Tensor, dx: Tensor, dseed: None, *, p: Variable, accumulate: bool) -> None:
        numbers = {"threshold": p.map(threshold_of), "scale": p.map(scale_of).map(partial(scalar, dtype=dy.dtype))}
        launch_elementwise(dropout_kernel, (dy, dx), self._order(dy), seed_ptr=seed, **numbers, ACCUMULATE=accumulate)

    def reference_backward(self, douts: Sequence[Tensor], kept: Sequence[Tensor], specs: Specs, *, p: float) -> Tensors:
        return self.reference(douts[0], kept[0], p=p), None

    def _order(self, x: Tensor) -> list[int]:
        return [0, *range(2, x.dim()), 1] if self.channels_last else list(range(x.dim()))


def dropout(input: Tensor, p: float, seed: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Zero each element with probability `p`, and scale the others by 1 / (1 - p). `out` may be `input`.

    `seed` is one int64 on the input's device. The mask depends on it and on the shape, and not on the strides.
    """
    return Dropout().run(input, seed, p=as_probability(p), out=out)


def dropout_backward(
    grad_output: Tensor, p: float, seed: Tensor, *, out: Tensor | None = None, accumulate: bool = False
) -> Tensor:
    """The gradient of `dropout`'s input, given the same seed. With `accumulate`, it is added to `out`."""
    return Dropout().run_backward(grad_output, grad_output, seed, p=as_probability(p), out=out, accumulate=accumulate)


def as_probability(p: float) -> float:
    if not 0.0 <= p <= 1.0:
        raise ValueError(f"dropout probability has to be between 0 and 1, but got {p}")
    return float(p)


def draw_seed(like: Tensor) -> Tensor:
    return torch.randint(2**63 - 1, (1,), device=like.device)


def check_seed(seed: Tensor) -> None:
    checks.check_dtype("dropout", torch.int64, seed=seed)
    if seed.numel() != 1:
        raise RuntimeError(f"dropout(): seed must have one element, but its shape is {tuple(seed.shape)}")


def _philox(seed: Tensor, count: int) -> Tensor:
    """The kernel's random numbers, in PyTorch (Salmon and others, "Parallel random numbers: as easy as 1, 2, 3")."""
    counter = torch.arange((count + 3) // 4, device=seed.device)
    a, b, c, d = counter & _WORD, counter >> 32, counter * 0, counter * 0
    low, high = seed.view(()) & _WORD, seed.view(()) >> 32 & _WORD
    for _ in range(ROUNDS.value):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = (second >> 32 & _WORD) ^ b ^ low, second & _WORD, (first >> 32 & _WORD) ^ d ^ high, first & _WORD
        low, high = (low + 0x9E3779B9) & _WORD, (high + 0xBB67AE85) & _WORD
    return torch.stack([a, c, b, d], 1).flatten()[:count]
