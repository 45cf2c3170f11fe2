"""`tilewise.testing.check` finds the mistakes that people make."""

import pytest
import torch
import triton
import triton.language as tl

import tilewise
from helpers import DEVICE, randn
from tilewise.kernels.runtime.settings import changed
from tilewise.testing import check, promises
from tilewise.testing.trial import Trial
from wave_op import Wave, wave_backward_kernel


@triton.jit
def double_kernel(x_ptr, out_ptr, n, MASKED: tl.constexpr):
    at = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(out_ptr + at, 2 * tl.load(x_ptr + at, at < n, other=0), at < n if MASKED else None)


class Double(tilewise.Op):
    masked: bool = True

    def reference(self, x):
        return 2 * x

    def forward(self, x, out):
        double_kernel[(triton.cdiv(x.numel(), 64),)](x, out, x.numel(), self.masked)


class WrongDerivative(Wave):
    def backward(self, dout, x, y, dx, dy):
        wave_backward_kernel[(1,)](dout, x, y, dx, dy, x.numel(), self.rate * 1.01)


class WantsEveryGradient(Wave):
    def backward(self, dout, x, y, dx, dy):
        super().backward(dout, x, y, dx, dy.zero_())


class ShortGrid(Double):
    def forward(self, x, out):
        double_kernel[(x.numel() // 64,)](x, out, x.numel(), True)


class IgnoresStrides(Double):
    strided = True

    def forward(self, x, out):
        double_kernel[(triton.cdiv(x.numel(), 64),)](x, out, x.numel(), True)


class SpoilsItsInput(Double):
    def forward(self, x, out):
        super().forward(x, out)
        x.zero_()


class RunsPyTorch(Double):
    def forward(self, x, out):
        torch.add(x, x, out=out)


class Caches(Double):
    def forward(self, x, out):
        super().forward(COPIES.setdefault((x.shape, x.requires_grad), x.clone()), out)


class Untraceable(Double):
    def shortcut(self, x):
        torch._dynamo.graph_break()


COPIES = {}


@pytest.mark.parametrize(
    ("op", "shapes", "message"),
    [
        (WrongDerivative(), [(5, 7)] * 2, "PyTorch's answer.*the gradient of x is"),
        (WantsEveryGradient(), [(5, 7)] * 2, "only the requested gradients.*for x alone"),
        (Double(masked=False), [(5, 7)], "PyTorch's answer.*store.* outside"),
        (Double(masked=False), [(4, 64)], r"any size.*\[4, 63\].*store.* outside"),
        (ShortGrid(), [(4, 64)], "any size.*the result is nan"),
        (IgnoresStrides(), [(5, 7)], "any strides.*sliced"),
        (SpoilsItsInput(), [(5, 7)], "x was written to"),
        (RunsPyTorch(), [(5, 7)], "no Triton kernel ran"),
        (Caches(), [(7,)], "when replayed.*other values"),
        (Untraceable(), [(7,)], "torch.compile"),
    ],
)
def test_it_names_the_broken_promise(op, shapes, message):
    with pytest.raises(AssertionError, match=message):
        check(op, *(randn(*shape) for shape in shapes))


def test_a_wrong_derivative_shows_in_16_bits_too():
    class Halved(Wave):
        def backward(self, dout, x, y, dx, dy):
            super().backward(dout * 0.9, x, y, dx, dy)

    with pytest.raises(AssertionError, match="the gradient of x"):
        check(Halved(), *(randn(5, 7, dtype=torch.bfloat16) for _ in range(2)))


def test_fences_catch_a_store_where_no_interpreter_does():
    with changed(checks_bounds=False), pytest.raises(AssertionError, match="stores outside its tensors"):
        promises._values(Trial(Double(masked=False), [randn(5)], {}, 4))


def test_more_units_admit_an_approximation():
    check(WrongDerivative(), randn(5, 7), randn(5, 7), units=2**22)
    with pytest.raises(AssertionError, match="is allowed"):
        check(WrongDerivative(), randn(5, 7), randn(5, 7), units=2**10)


def test_it_leaves_the_inputs_alone():
    x = randn(5, grad=True)
    before = x.detach().clone()
    check(Double(), x)
    assert x.grad is None and torch.equal(x, before)


def test_it_refuses_to_pass_the_reference():
    with pytest.raises(AssertionError, match="nothing to check"):
        check(Wave(), *[torch.ones(3, dtype=torch.float64, device=DEVICE)] * 2)
    with pytest.raises(TypeError, match=r"call it: Wave\(\)"):
        check(Wave, randn(3), randn(3))
