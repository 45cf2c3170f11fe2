"""Dynamic Tanh (Zhu et al., 2025), weight * tanh(alpha * x) + bias, as an operator and a layer of your own.

python examples/dyt.py          check it
tilewise bench examples/dyt.py  measure and plot it; `inspect` and `tune` take the file too
"""

import os

import torch

if __name__ == "__main__" and not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

import triton
import triton.language as tl

import tilewise
from tilewise import nn
from tilewise.kernels.activation.maths import tanh

BAND = 64  # the rows whose sums one program of the backward kernel holds


@triton.autotune([triton.Config({"BLOCK": block}) for block in (1024, 512, 2048)], key=["cols"])
@triton.jit
def dyt_kernel(x_ptr, alpha_ptr, weight_ptr, bias_ptr, out_ptr, cols, BLOCK: tl.constexpr):
    col = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, mask = tl.program_id(0).to(tl.int64) * cols + col, col < cols
    x = tl.load(x_ptr + at, mask).to(tl.float32)
    y = tanh(tl.load(alpha_ptr) * x, False) * tl.load(weight_ptr + col, mask) + tl.load(bias_ptr + col, mask)
    tl.store(out_ptr + at, y, mask)


@triton.jit
def dyt_backward_kernel(dy_ptr, x_ptr, alpha_ptr, weight_ptr, dx_ptr, sums_ptr, rows, cols, BAND: tl.constexpr):
    """`sums` [bands, 3, cols] gets each band's share of the gradients of alpha, the weight and the bias."""
    band, col = tl.program_id(0).to(tl.int64), tl.program_id(1) * 64 + tl.arange(0, 64)
    row = band * BAND + tl.arange(0, BAND)[:, None]
    at, mask = row * cols + col, (row < rows) & (col < cols)
    x = tl.load(x_ptr + at, mask, other=0).to(tl.float32)
    dy = tl.load(dy_ptr + at, mask, other=0).to(tl.float32)
    alpha = tl.load(alpha_ptr)
    t = tanh(alpha * x, False)
    dz = dy * tl.load(weight_ptr + col, col < cols, other=0) * (1 - t * t)
    if dx_ptr is not None:
        tl.store(dx_ptr + at, dz * alpha, mask)
    sums_ptr += band * 3 * cols + col
    tl.store(sums_ptr, tl.sum(dz * x, 0), col < cols)
    tl.store(sums_ptr + cols, tl.sum(dy * t, 0), col < cols)
    tl.store(sums_ptr + 2 * cols, tl.sum(dy, 0), col < cols)


class DynamicTanh(tilewise.Op):
    replays = True  # its methods read only shapes, so later calls may skip them
    dtypes = (torch.float32, torch.bfloat16, torch.float16)
    cases = tuple([(rows, cols), (1,), (cols,), (cols,)] for rows, cols in [(70, 96), (8192, 768), (16384, 4096)])

    def reference(self, x, alpha, weight, bias):
        return weight * torch.tanh(alpha * x) + bias

    def forward(self, x, alpha, weight, bias, out):
        rows, cols = x.numel() // len(weight), len(weight)
        dyt_kernel[lambda meta: (rows, triton.cdiv(cols, meta["BLOCK"]))](x, alpha, weight, bias, out, cols)

    def backward(self, dy, x, alpha, weight, bias, dx, *dparameters):
        rows, cols = x.numel() // len(weight), len(weight)
        sums = x.new_empty(triton.cdiv(rows, BAND), 3, cols, dtype=torch.float32)
        dyt_backward_kernel[len(sums), triton.cdiv(cols, 64)](dy, x, alpha, weight, dx, sums, rows, cols, BAND)
        for grad, total in zip(dparameters, sums.sum(0), strict=True):
            if grad is not None:
                grad.copy_(total.sum_to_size(grad.shape))


class DyT(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.alpha = nn.Parameter(torch.tensor([0.5]))
        self.weight, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))

    def forward(self, x):
        return DynamicTanh()(x, self.alpha, self.weight, self.bias)


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tilewise.testing.check(DynamicTanh(), *(torch.randn(shape, device=device) for shape in DynamicTanh.cases[0]))
    print("DynamicTanh keeps the promises.")
    print(tilewise.explain(nn.Sequential(nn.Linear(96, 96), DyT(96)), torch.empty(70, 96)))
