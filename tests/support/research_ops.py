"""Right Ops as a researcher writes them: a product, a grouped product, a sum by atomics and a float8 quantiser."""

import torch
import triton
import triton.language as tl

import tilewise


@triton.jit
def product_kernel(a_ptr, b_ptr, out_ptr, ends_ptr, M, N, K, PRECISION: tl.constexpr):
    """One program for each group of rows, and 32 columns at most."""
    group = tl.program_id(0)
    first, end = 0, M
    if ends_ptr is not None:
        first, end = tl.load(ends_ptr + group - 1, group > 0, other=0), tl.load(ends_ptr + group)
    cols, ks = tl.arange(0, 32), tl.arange(0, 32)
    b = tl.load(b_ptr + (group * K + ks[:, None]) * N + cols, (ks[:, None] < K) & (cols < N), other=0.0)
    for start in range(first, end, 16):
        rows = start + tl.arange(0, 16)[:, None]
        a = tl.load(a_ptr + rows * K + ks, (rows < end) & (ks < K), other=0.0)
        tl.store(out_ptr + rows * N + cols, tl.dot(a, b, input_precision=PRECISION), (rows < end) & (cols < N))


class Matmul(tilewise.Op):
    precision: str | None = None

    dtypes = (torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2)

    def reference(self, a, b):
        return a.float() @ b.float() if a.itemsize == 1 else a @ b

    def forward(self, a, b, out):
        product_kernel[(1,)](a, b, out, None, *out.shape, len(b), self.precision)


class Grouped(tilewise.Op):
    """`groups` holds each group's end, or its size if it `counts`."""

    counts: bool = False

    dtypes = (torch.float32, torch.int64)

    def outputs(self, x, weights, groups):
        return tilewise.Spec((x.shape[0], weights.shape[2]), x.dtype)

    def reference(self, x, weights, groups):
        ends = (groups.cumsum(0) if self.counts else groups).tolist()
        return torch.cat([x[start:end] @ w for start, end, w in zip([0, *ends], ends, weights, strict=False)])

    def forward(self, x, weights, groups, out):
        ends = groups.cumsum(0) if self.counts else groups
        product_kernel[(len(weights),)](x, weights, out, ends, *out.shape, x.shape[1], "ieee")

    def backward(self, dout, x, weights, groups, dx, dweights, _):
        ends = groups.cumsum(0) if self.counts else groups
        if dx is not None:
            product_kernel[(len(weights),)](dout, weights.mT.contiguous(), dx, ends, *dx.shape, dout.shape[1], "ieee")
        if dweights is not None:
            for i, (start, end) in enumerate(zip([0, *ends.tolist()], ends.tolist(), strict=False)):
                dweights[i] = x[start:end].T @ dout[start:end]


@triton.jit
def column_sums_kernel(x_ptr, out_ptr, cols, ZEROES: tl.constexpr):
    row, col = tl.program_id(0), tl.arange(0, 32)
    if ZEROES and row == 0:
        tl.store(out_ptr + col, 0.0, col < cols)
    tl.atomic_add(out_ptr + col, tl.load(x_ptr + row * cols + col, col < cols), col < cols)


class ColumnSums(tilewise.Op):
    def reference(self, x):
        return x.sum(0)

    def forward(self, x, out):
        column_sums_kernel[(len(x),)](x, out.zero_(), x.shape[1], False)


@triton.jit
def cast_kernel(x_ptr, out_ptr, n, factor):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(out_ptr + at, tl.load(x_ptr + at, at < n).to(tl.float32) * factor, at < n)


class Quantise(tilewise.Op):
    def reference(self, x):
        return (x * 200).clamp(-448, 448).to(torch.float8_e4m3fn)

    def forward(self, x, out):
        cast_kernel[(triton.cdiv(x.numel(), 256),)](x, out, x.numel(), 200.0)
