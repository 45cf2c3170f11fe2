"""A user's Op, written in ordinary Triton."""

import torch
import triton
import triton.language as tl

import tilewise


@triton.autotune([triton.Config({"BLOCK": 64}), triton.Config({"BLOCK": 128}, num_warps=8)], key=["n"])
@triton.heuristics({"EVEN": lambda args: args["n"] % args["BLOCK"] == 0})
@triton.jit
def wave_kernel(x_ptr, y_ptr, out_ptr, n, rate, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = (at < n) | EVEN
    x = tl.load(x_ptr + at, mask).to(tl.float32)
    tl.store(out_ptr + at, tl.load(y_ptr + at, mask) * tl.sin(rate * x), mask)


@triton.jit
def wave_backward_kernel(dout_ptr, x_ptr, y_ptr, dx_ptr, dy_ptr, n, rate, BLOCK: tl.constexpr = 64):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    dout = tl.load(dout_ptr + at, at < n).to(tl.float32)
    angle = rate * tl.load(x_ptr + at, at < n).to(tl.float32)
    if dx_ptr is not None:
        tl.store(dx_ptr + at, dout * tl.load(y_ptr + at, at < n) * rate * tl.cos(angle), at < n)
    if dy_ptr is not None:
        tl.store(dy_ptr + at, dout * tl.sin(angle), at < n)


class Wave(tilewise.Op):
    rate: float = 1.0

    replays = True
    dtypes = (torch.float32, torch.bfloat16, torch.float16)
    cases = ([(5, 7), (5, 7)], [(4096, 1024), (4096, 1024)])

    def reference(self, x, y):
        return y * torch.sin(self.rate * x)

    def forward(self, x, y, out):
        wave_kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, y, out, x.numel(), self.rate)

    def backward(self, dout, x, y, dx, dy):
        wave_backward_kernel[(triton.cdiv(x.numel(), 64),)](dout, x, y, dx, dy, x.numel(), self.rate)


@triton.jit
def scale_kernel(x_ptr, out_ptr, n, factor):
    at = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(out_ptr + at, tl.load(x_ptr + at, at < n) * factor, at < n)


def scale(x, out, factor):
    scale_kernel[(triton.cdiv(x.numel(), 64),)](x, out, x.numel(), factor)


def op_with(**members):
    """A class of Op that doubles its input, but for these members. None leaves one out."""
    members = {"reference": lambda self, x: 2 * x, "forward": lambda self, x, out: scale(x, out, 2.0)} | members
    return type("Mine", (tilewise.Op,), {k: v for k, v in members.items() if v is not None} | {"__module__": __name__})
