"""A linear layer with its bias and GELU, as one plain Triton kernel. docs/plain-linear.md walks through it.

python examples/plain_linear.py            check it
tilewise inspect examples/plain_linear.py  read its machine code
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

ROWS = tl.constexpr(128)  # of the tile of the result that one program computes
COLS = tl.constexpr(128)
TERMS = tl.constexpr(64)  # that it adds to each of its sums in one step


@triton.jit
def plain_linear_kernel(
    x_ptr: tl.tensor,  # [M, K], contiguous like the others
    weight_ptr: tl.tensor,  # [N, K]
    bias_ptr: tl.tensor,  # [N]
    out_ptr: tl.tensor,  # [M, N]
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    cols = tl.program_id(1).to(tl.int64) * COLS + tl.arange(0, COLS)[None, :]

    sums = tl.zeros((ROWS, COLS), tl.float32)
    for step in range(tl.cdiv(K, TERMS)):
        terms = step * TERMS + tl.arange(0, TERMS)
        across, down = terms[None, :], terms[:, None]
        x = tl.load(x_ptr + rows * K + across, mask=(rows < M) & (across < K), other=0.0)  # [ROWS, TERMS]
        weight = tl.load(weight_ptr + cols * K + down, mask=(cols < N) & (down < K), other=0.0)  # [TERMS, COLS]
        sums = tl.dot(x, weight, sums)

    z = sums + tl.load(bias_ptr + cols, mask=cols < N, other=0.0).to(tl.float32)
    y = 0.5 * z * (1 + tl.erf(z * 0.5**0.5))  # GELU
    tl.store(out_ptr + rows * N + cols, y, mask=(rows < M) & (cols < N))


class PlainLinear(tilewise.Op):
    replays = True
    dtypes = (torch.bfloat16, torch.float16)
    cases = ({"batch": 140, "width": 72, "out": 136}, {"batch": 8192, "width": 768, "out": 3072})

    def input_shapes(self, batch: int, width: int, out: int) -> list[tuple[int, ...]]:
        return [(batch, width), (out, width), (out,)]

    def reference(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.gelu(F.linear(x, weight, bias))

    def serves(self, x: Tensor, weight: Tensor, bias: Tensor) -> bool:
        is_layer = x.dim() == weight.dim() == 2 and x.shape[1] == weight.shape[1] and bias.shape == weight.shape[:1]
        return is_layer and x.dtype == weight.dtype == bias.dtype

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor, out: Tensor) -> None:
        (M, K), N = x.shape, weight.shape[0]
        grid = triton.cdiv(M, ROWS.value), triton.cdiv(N, COLS.value)
        plain_linear_kernel[grid](x, weight, bias, out, M, N, K, num_warps=8, num_stages=3)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layer = PlainLinear()
    shapes = layer.input_shapes(**layer.cases[0])
    tilewise.testing.check(layer, *(torch.randn(shape, device=device, dtype=torch.bfloat16) for shape in shapes))
    print("PlainLinear keeps the promises.")


if __name__ == "__main__":
    main()
