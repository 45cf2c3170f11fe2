"""Benchmark a kernel of your own. Either command runs it, with or without a GPU:

tilewise bench examples/custom_benchmark.py
python examples/custom_benchmark.py
"""

import os

import torch

if __name__ == "__main__" and not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported

import triton
import triton.language as tl

from tilewise.benchmarks import Case, Goal, Suite, run


@triton.jit
def squared_distance_kernel(x_ptr, y_ptr, out_ptr, n, BLOCK: tl.constexpr):
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + offs, mask=offs < n, other=0.0).to(tl.float32)
    y = tl.load(y_ptr + offs, mask=offs < n, other=0.0).to(tl.float32)
    tl.store(out_ptr + offs, (x - y) * (x - y), mask=offs < n)


def squared_distance(x, y):
    out = torch.empty_like(x)
    squared_distance_kernel[(triton.cdiv(x.numel(), 2048),)](x, y, out, x.numel(), BLOCK=2048)
    return out


suite = Suite(
    "squared-distance",
    inputs=lambda case: (case.randn(case.n), case.randn(case.n)),
    providers={"mine": squared_distance, "eager": lambda x, y: (x - y).square()},
    cases=[Case(n=2**22), Case(n=2**26, autotune=True), Case(n=5000, role="small")],
    bytes=lambda case: 3 * case.n * case.dtype.itemsize,
    goals=[Goal("1.5x eager", 1.5, against="eager")],
)

if __name__ == "__main__":
    run(suite)
