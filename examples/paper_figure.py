"""A two-panel figure of your own kernel: figure.pdf, .svg and .png, with its numbers in figure.csv and .tex."""

import torch
import triton
import triton.language as tl

from tilewise.benchmarks import Case, Suite, run


@triton.jit
def distance_kernel(x_ptr, y_ptr, out_ptr, n):
    at = tl.program_id(0) * 2048 + tl.arange(0, 2048)
    difference = tl.load(x_ptr + at, at < n).to(tl.float32) - tl.load(y_ptr + at, at < n)
    tl.store(out_ptr + at, difference * difference, at < n)


def distance(x, y):
    out = torch.empty_like(x)
    distance_kernel[(triton.cdiv(len(x), 2048),)](x, y, out, len(x))
    return out


rivals = {"mine": distance, "eager": lambda x, y: (x - y).square()}
suite = Suite("distance", inputs=lambda c: (c.randn(c.n), c.randn(c.n)), providers=rivals, cases=[Case(n=4096)])
results = run(suite, sweeps=["n=4096:67108864:x4"])
results.plot(y=["time" if results.environment.gpu else "moved", "peak"]).save("figure")
