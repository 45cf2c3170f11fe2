"""The interpreter's repairs and checks, and the direct launch."""

from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

from helpers import DEVICE, needs_interpreter, randn, run_python
from research_ops import cast_kernel, column_sums_kernel, product_kernel
from tilewise.kernels.runtime import launch, replayed


@triton.jit
def arithmetic_kernel(a_ptr, b_ptr, out_ptr):
    offs = tl.arange(0, 256)
    a, b = tl.load(a_ptr + offs), tl.load(b_ptr + offs).to(tl.bfloat16)
    tl.store(out_ptr + offs, tl.where(a < b, -(a * b), a + b))


@triton.jit
def shifted_copy_kernel(x_ptr, out_ptr, load_at: int, store_at):
    offs = tl.arange(0, 4)
    tl.store(out_ptr + store_at + offs, tl.load(x_ptr + load_at + offs, mask=offs < 3))


def test_bfloat16_arithmetic_is_pytorchs():
    a, b = randn(256, dtype=torch.bfloat16), randn(256)
    a[0], b[0], b[1] = 1e-39, -1e-40, torch.nan
    out = torch.empty_like(a)
    launch(arithmetic_kernel, (1,), a, b, out)
    b = b.bfloat16()
    torch.testing.assert_close(out, torch.where(a < b, -(a * b), a + b), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("precision", "least", "most"),
    [(None, 2**-12, 2**-9), ("bf16x3", 2**-20, 2**-15), *((name, 0, 2**-20) for name in ("ieee", "tf32x3", "bf16x6"))],
)
def test_a_float32_dot_has_its_precision_s_error(precision, least, most):
    a, b, out = randn(16, 32), randn(32, 32), randn(16, 32)
    launch(product_kernel, (1,), a, b, out, None, 16, 32, 32, precision)
    exact = a.double() @ b.double()
    assert least < (out - exact).norm() / exact.norm() < most


def test_tf32_truncates():
    a, out = randn(32, 32), randn(32, 32)
    launch(product_kernel, (1,), a, torch.eye(32, device=a.device), out, None, 32, 32, 32, "tf32")
    assert torch.equal(out.view(torch.int32), a.view(torch.int32) >> 13 << 13)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_float8_casts_round_to_nearest_even_and_saturate(dtype):
    every, wide = torch.arange(256, device=DEVICE).byte().view(dtype), randn(256)
    launch(cast_kernel, (1,), every, wide, 256, 1.0)
    torch.testing.assert_close(wide, every.float(), rtol=0, atol=0, equal_nan=True)
    for x in ((wide + wide.roll(1)) / 2, wide * 1.1):
        launch(cast_kernel, (1,), x, every, 256, 1.0)
        expected = x.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)
        torch.testing.assert_close(every.float(), expected.float(), rtol=0, atol=0, equal_nan=True)


@triton.jit
def scalars_kernel(x_ptr, out_ptr):
    x = tl.load(x_ptr + tl.arange(0, 4))
    tl.store(out_ptr, tl.load(x_ptr - 1, tl.program_id(0) > 0, other=0))
    tl.store(out_ptr + 1, tl.sum(x))
    tl.store(out_ptr + 2, tl.sum(tl.fma(x, x, x)))


def test_a_masked_scalar_load_and_bfloat16_sums():
    x, out = torch.tensor([1.0, 2, -3, 4], device=DEVICE).bfloat16(), randn(3)
    launch(scalars_kernel, (1,), x, out)
    assert out.tolist() == [0, 4, 34]
    total = x.new_zeros(2)
    launch(column_sums_kernel, (2,), x, total, 2, False)
    assert total.tolist() == [-2, 6]


@needs_interpreter
def test_the_tests_run_with_bounds_checks():
    x, out = randn(12)[4:8], randn(12)[4:8]
    launch(shifted_copy_kernel, (1,), x, out, 0, 0)
    assert out.isnan().tolist() == [False, False, False, True]
    for verb, shifts in (("load", (2, 0)), ("store", (0, -1))):
        with pytest.raises(triton.errors.TritonError, match=f"a {verb} reaches outside"):
            launch(shifted_copy_kernel, (1,), x, out, *shifts)
    with pytest.raises(triton.errors.TritonError, match="an atomic reaches outside"):
        launch(column_sums_kernel, (1,), randn(5), out, 5, False)
    with pytest.raises(RuntimeError, match="exceeds the limits"):
        launch(shifted_copy_kernel, (1, 65536), x, out, 0, 0)
    with pytest.raises(RuntimeError, match="load_at is 2147483648"):
        launch(shifted_copy_kernel, (1,), x, out, 2**31, 0)


def test_a_replayed_launcher_repeats_a_plain_triton_launch():
    @replayed
    def launcher(workspace, a, b):
        out = torch.empty_like(a)
        arithmetic_kernel[(1,)](a, b, out)
        return out

    for _ in range(4):
        a = randn(256, dtype=torch.bfloat16)
        assert torch.equal(launcher(None, a, a.clone()), a + a)
    assert launcher.find((a, a.clone()))


def test_direct_and_replayed_launches_pass_what_triton_would():
    assert run_python(Path(__file__).parents[1] / "support" / "stand_in_launch.py", interpret=False) == "same\n"


TOO_LATE = """
import os, pytest, torch, triton

late = lambda: pytest.raises(RuntimeError, match="TRITON_INTERPRET was set too late")
os.environ["TRITON_INTERPRET"] = "1"
with late():  # after Triton
    import tilewise

del os.environ["TRITON_INTERPRET"]
from tilewise.benchmarks.run import supervisor
from tilewise.nn import functional as F

supervisor.Child = lambda *_: print("the child gets", os.environ["TRITON_INTERPRET"]) or 1 / 0
with pytest.raises(ZeroDivisionError):
    supervisor.supervise(print, interpreting=True)
F.relu(torch.ones(4))  # a benchmark's process leaves this one as it was

os.environ["TRITON_INTERPRET"] = "1"
with late():  # after Tilewise
    F.relu(torch.ones(4))
"""


def test_the_interpreter_switched_on_too_late_says_so():
    assert "the child gets 1" in run_python("-c", TOO_LATE, interpret=False)
