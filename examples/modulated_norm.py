"""A diffusion transformer's modulated norm (Peebles and Xie, 2023), norm(x) * (1 + scale) + shift, as an Op.

python examples/modulated_norm.py          check it
tilewise bench examples/modulated_norm.py  measure and plot it; `inspect` takes the file too

Each image has its own scale and shift, so their gradients are sums over that image's tokens. Many programs share an
image. Each sums its own tokens in registers, and then adds its share by atomics. That spares a pass over partial sums,
but a GPU does not fix the order of the additions, so the last bits of those two gradients vary from run to run.
"""

import os

import torch

if __name__ == "__main__" and not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

import tilewise
from tilewise import Spec
from tilewise.kernels.blocks.addressing import Strided, pointers, strided

BAND = 16  # the tokens that one program of the backward kernel sums


@triton.jit
def load_row(x: Strided, image: tl.tensor, token: tl.tensor, cols: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(pointers(x, (image, token, cols)), cols < WIDTH, other=0).to(tl.float32)


@triton.jit
def normalise(row: tl.tensor, cols: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """The row with mean 0 and variance 1, and the factor that has brought it there."""
    centred = tl.where(cols < WIDTH, row - tl.sum(row) / WIDTH, 0)
    factor = tl.rsqrt(tl.sum(centred * centred) / WIDTH + eps)
    return centred * factor, factor


@triton.jit
def modulated_norm_kernel(
    x: Strided,
    scale: Strided,
    shift: Strided,
    out: Strided,
    eps: float,
    WIDTH: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    token, image, cols = tl.program_id(0), tl.program_id(1), tl.arange(0, COLS)
    normal, _ = normalise(load_row(x, image, token, cols, WIDTH), cols, eps, WIDTH)
    y = normal * (1 + load_row(scale, image, 0, cols, WIDTH)) + load_row(shift, image, 0, cols, WIDTH)
    tl.store(pointers(out, (image, token, cols)), y, cols < WIDTH)


@triton.jit
def modulated_norm_backward_kernel(
    dy: Strided,
    x: Strided,
    scale: Strided,
    dx: Strided,
    dscale_ptr: tl.tensor,  # [batch, width] in float32, which start as zeros
    dshift_ptr: tl.tensor,
    tokens: tl.tensor,
    eps: float,
    BAND: tl.constexpr,
    WIDTH: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """A row is in registers anyway, so its mean and variance are found again, and forward saves nothing."""
    first, image, cols = tl.program_id(0) * BAND, tl.program_id(1), tl.arange(0, COLS)
    gain = 1 + load_row(scale, image, 0, cols, WIDTH)
    dscale = tl.zeros((COLS,), tl.float32)
    dshift = tl.zeros((COLS,), tl.float32)
    for token in tl.range(first, tl.minimum(first + BAND, tokens), num_stages=3):  # loads two rows ahead
        normal, factor = normalise(load_row(x, image, token, cols, WIDTH), cols, eps, WIDTH)
        dy_row = load_row(dy, image, token, cols, WIDTH)
        dscale += dy_row * normal
        dshift += dy_row
        if dx is not None:
            dnormal = dy_row * gain
            dcentred = dnormal - normal * (tl.sum(dnormal * normal) / WIDTH)
            tl.store(pointers(dx, (image, token, cols)), (dcentred - tl.sum(dnormal) / WIDTH) * factor, cols < WIDTH)

    at = image.to(tl.int64) * WIDTH + cols
    tl.atomic_add(dscale_ptr + at, dscale, cols < WIDTH, sem="relaxed")
    tl.atomic_add(dshift_ptr + at, dshift, cols < WIDTH, sem="relaxed")


def by_rows(x: Tensor) -> Strided | None:
    """An input, copied only if its rows are scattered, as they are after a patch embedding's transpose."""
    return strided(x if x.stride(2) == 1 else x.contiguous())


def row_tile(width: int) -> dict[str, int]:
    """A thread holds about 16 entries of the row."""
    cols = triton.next_power_of_2(width)
    return {"WIDTH": width, "COLS": cols, "num_warps": max(cols // 512, 1)}


class ModulatedNorm(tilewise.Op):
    """For x [batch, tokens, width], and scale and shift [batch, 1, width]."""

    eps: float = 1e-6

    replays = True
    strided = True  # models cut scale and shift from one projection
    dtypes = (torch.bfloat16, torch.float16, torch.float32)
    cases = (
        {"batch": 3, "tokens": 20, "width": 72},
        {"batch": 32, "tokens": 256, "width": 1152},  # DiT-XL/2
        {"batch": 2, "tokens": 4096, "width": 3072},
    )

    def input_shapes(self, batch: int, tokens: int, width: int) -> list[tuple[int, ...]]:
        return [(batch, tokens, width), (batch, 1, width), (batch, 1, width)]

    def reference(self, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], eps=self.eps) * (1 + scale) + shift

    def serves(self, x: Tensor, scale: Tensor, shift: Tensor) -> bool:
        if x.dim() != 3:
            return False
        batch, _, width = x.shape
        return scale.shape == shift.shape == (batch, 1, width) and width <= 8192 and batch < 2**16

    def outputs(self, x: Tensor, scale: Tensor, shift: Tensor) -> Spec:
        return Spec(x.shape, torch.promote_types(x.dtype, torch.promote_types(scale.dtype, shift.dtype)))

    def forward(self, x: Tensor, scale: Tensor, shift: Tensor, out: Tensor) -> None:
        batch, tokens, width = x.shape
        tensors = by_rows(x), by_rows(scale), by_rows(shift), strided(out)
        modulated_norm_kernel[tokens, batch](*tensors, self.eps, **row_tile(width))

    def gradients(self, *inputs: Tensor) -> list[Spec]:
        return [Spec(x.shape, x.dtype) for x in inputs]  # contiguous, whatever the inputs' strides

    def backward(
        self, dy: Tensor, x: Tensor, scale: Tensor, shift: Tensor, dx: Tensor | None, *dmodulations: Tensor | None
    ) -> None:
        batch, tokens, width = x.shape
        sums = x.new_zeros((2, batch, 1, width), dtype=torch.float32)  # 16 bits would round at every addition
        tensors = by_rows(dy), by_rows(x), by_rows(scale), strided(dx), *sums
        grid = triton.cdiv(tokens, BAND), batch
        modulated_norm_backward_kernel[grid](*tensors, tokens, self.eps, BAND, **row_tile(width))
        for grad, total in zip(dmodulations, sums, strict=True):
            if grad is not None:
                grad.copy_(total)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    norm = ModulatedNorm()
    inputs = [torch.randn(shape, device=device) for shape in norm.input_shapes(**norm.cases[0])]
    tilewise.testing.check(norm, *inputs, skip=["the same bits"])
    print("ModulatedNorm keeps the promises, but for the same bits.")


if __name__ == "__main__":
    main()
