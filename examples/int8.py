"""An 8-bit product with scales, under the linear layers of an existing model.

python examples/int8.py            check it, and run a model on it
tilewise inspect examples/int8.py  read its machine code

Each row of the input, and each output's weights, are divided by a scale of their own and rounded to int8. Tensor cores
sum the products exactly in int32, and the two scales bring a tile of sums back. Tilewise's epilogue then takes the tile
while it is still in registers, so bias, dropout, residual, activation and gate stay fused. Only forward is rounded:
the gradients are those of the plain product, which is the straight-through estimate.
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
from tilewise.kernels import Epilogue, Workspace, finish
from tilewise.kernels.runtime import pinned

STEP = tl.constexpr(128)  # terms that the product adds at a time. Rows are padded with zeros to a multiple of it
LEAST_SCALE = tl.constexpr(1e-30)  # a row of zeros must not be divided by 0
MOST_TERMS = 2**31 // 127**2  # more could overflow int32


@triton.jit
def quantise_kernel(
    x_ptr: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    out_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    M: tl.tensor,
    K: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """A program reads its rows twice: for their largest entries, and then, from the cache, to round them."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    largest = tl.zeros((ROWS, COLS), tl.float32)
    for first in range(0, K, COLS):
        cols = first + tl.arange(0, COLS)[None, :]
        x = tl.load(x_ptr + rows * row_stride + cols.to(tl.int64) * col_stride, (rows < M) & (cols < K), other=0)
        largest = tl.maximum(largest, tl.abs(x.to(tl.float32)), propagate_nan=tl.PropagateNan.ALL)
    scales = tl.maximum(tl.max(largest, 1, keep_dims=True) * (1 / 127), LEAST_SCALE)
    scales += tl.sum(largest * 0, 1, keep_dims=True)  # NaN if the row has an inf or a NaN, which int8 cannot hold
    tl.store(scales_ptr + rows, scales, rows < M)

    padded = tl.cdiv(K, STEP) * STEP
    for first in range(0, padded, COLS):
        cols = first + tl.arange(0, COLS)[None, :]
        x = tl.load(x_ptr + rows * row_stride + cols.to(tl.int64) * col_stride, (rows < M) & (cols < K), other=0)
        # Near 1.5 * 2^23, float32 holds only whole numbers. So the sum rounds, and its lowest byte is the int8.
        shifted = tl.div_rn(x.to(tl.float32), scales) + 1.5 * 2**23
        whole = shifted.to(tl.int32, bitcast=True).to(tl.int8)
        tl.store(out_ptr + rows * padded + cols, whole, (rows < M) & (cols < padded))


@triton.autotune(
    [
        triton.Config({"ROWS": 128, "COLS": 256}, num_warps=8, num_stages=4),
        triton.Config({"ROWS": 128, "COLS": 128}, num_warps=4, num_stages=3),
        triton.Config({"ROWS": 64, "COLS": 128}, num_warps=4, num_stages=3),
    ],
    key=["N", "steps"],
)
@triton.jit
def int8_matmul_kernel(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    a_scales_ptr: tl.tensor,
    b_scales_ptr: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    steps: tl.tensor,
    epilogue: tl.tuple,
    FORWARD: tl.constexpr,
    DERIVATIVE: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """For a [M, steps * STEP] and b [N, steps * STEP]: 8-bit tensor cores need both with their terms side by side."""
    tile, row_tiles, col_tiles = tl.program_id(0), tl.cdiv(M, ROWS), tl.cdiv(N, COLS)
    row_tile, col_tile = tl.swizzle2d(tile // col_tiles, tile % col_tiles, row_tiles, col_tiles, 8)  # to share L2
    rows, first_col = row_tile * ROWS + tl.arange(0, ROWS), col_tile * COLS
    # Past the edge, read the last row again. That needs no mask, and `finish` drops those sums.
    a_rows, b_rows = tl.minimum(rows, M - 1), tl.minimum(first_col + tl.arange(0, COLS), N - 1)
    a_ptrs = a_ptr + a_rows[:, None].to(tl.int64) * steps * STEP + tl.arange(0, STEP)[None, :]
    b_ptrs = b_ptr + b_rows[None, :].to(tl.int64) * steps * STEP + tl.arange(0, STEP)[:, None]

    sums = tl.zeros((ROWS, COLS), tl.int32)
    for step in range(steps):
        sums = tl.dot(tl.load(a_ptrs + step * STEP), tl.load(b_ptrs + step * STEP), sums, out_dtype=tl.int32)

    acc = sums.to(tl.float32) * tl.load(a_scales_ptr + a_rows)[:, None] * tl.load(b_scales_ptr + b_rows)[None, :]
    finish(acc, rows, rows < M, first_col, N, epilogue, FORWARD, DERIVATIVE, PIECES=COLS // 32)


def quantise(x: Tensor, workspace: Workspace) -> tuple[Tensor, Tensor]:
    """The rows of x as int8, and their scales."""
    M, K = x.shape
    out = workspace.take((M, triton.cdiv(K, STEP.value) * STEP.value), torch.int8)
    scales = workspace.take((M,), torch.float32)
    rows, cols = (4, 256) if x.stride(1) == 1 else (32, 64)  # the tile is long where memory is contiguous
    quantise_kernel[(triton.cdiv(M, rows),)](x, *x.stride(), out, scales, M, K, rows, cols)
    return out, scales


def int8_product(a: Tensor, b: Tensor, *, epilogue: Epilogue, workspace: Workspace) -> object:
    (M, K), N = a.shape, b.shape[1]
    if K > MOST_TERMS or a.dtype == torch.float64:
        return NotImplemented  # Tilewise's own kernel takes this one
    a, a_scales = quantise(a, workspace)
    b, b_scales = quantise(b.T, workspace)
    int8_matmul_kernel[lambda meta: (triton.cdiv(M, meta["ROWS"]) * triton.cdiv(N, meta["COLS"]),)](
        a, b, a_scales, b_scales, M, N, triton.cdiv(K, STEP.value), **epilogue.arguments()
    )
    return None


tilewise.register_algorithm("matmul", "int8", int8_product, roles=["forward"], replays=True)


def rounded(x: Tensor) -> Tensor:
    """In PyTorch: what int8 keeps of the rows of x, in float32 or wider, with the gradient of x itself."""
    values = x.detach().float()
    scales = (values.abs().amax(-1, keepdim=True) * (1 / 127)).clamp(min=LEAST_SCALE.value)
    return (values / scales).round() * scales + (x - x.detach())


class Int8Linear(tilewise.Op):
    """One layer on that product, as an Op, which `testing.check`, `inspect` and `tune` take. A model needs none."""

    replays = True
    strided = True
    dtypes = (torch.bfloat16, torch.float16, torch.float32)
    cases = (
        {"batch": 70, "width": 150, "out": 40},
        {"batch": 8192, "width": 768, "out": 3072},
        {"batch": 8192, "width": 4096, "out": 4096},
    )

    def input_shapes(self, batch: int, width: int, out: int) -> list[tuple[int, ...]]:
        return [(batch, width), (out, width), (out,), (batch, out)]

    def reference(self, x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
        return F.gelu(rounded(x) @ rounded(weight).T + bias + residual).to(x.dtype)

    def serves(self, x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor) -> bool:
        if x.dim() != 2 or weight.dim() != 2 or not 0 < x.shape[1] <= MOST_TERMS:
            return False
        return bias.shape == weight.shape[:1] and residual.shape == (x.shape[0], weight.shape[0])

    def forward(
        self, x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor, out: Tensor, *, workspace: Workspace
    ) -> None:
        epilogue = Epilogue(out, bias, residual, tilewise.activations.gelu)
        int8_product(x, weight.T, epilogue=epilogue, workspace=workspace)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layer = Int8Linear()
    tilewise.testing.check(layer, *(torch.randn(s, device=device) for s in layer.input_shapes(**layer.cases[0])))
    print("Int8Linear keeps the promises.")

    model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.GELU(), torch.nn.Linear(256, 64)).to(device)
    x = torch.randn(32, 64, device=device)
    exact = model(x)
    tilewise.convert(model)
    with pinned("matmul", algorithm="int8"):
        y = model(x)
    print(f"In int8, the model's result is off by {(y - exact).norm() / exact.norm():.1%}.")


if __name__ == "__main__":
    main()
