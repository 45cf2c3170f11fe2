"""`tilewise.testing.check` passes right kernels, and finds the mistakes that people make."""

import itertools

import pytest
import torch
import triton
import triton.language as tl

import tilewise
from helpers import DEVICE, needs_interpreter, randn
from research_ops import ColumnSums, Grouped, Matmul, Quantise, cast_kernel, column_sums_kernel
from tilewise.kernels.runtime import INTERPRETING, allowing_tf32, recording
from tilewise.kernels.runtime.settings import changed
from tilewise.testing import check, promises
from tilewise.testing.trial import Trial
from wave_op import Wave, op_with, scale, wave_backward_kernel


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


def test_a_promise_is_skipped_by_its_name():
    check(Untraceable(), randn(7), skip=["torch.compile(fullgraph=True)"])
    with pytest.raises(ValueError, match=r"no promise 'any sizes'.*'any size'"):
        check(Double(), randn(7), skip=["any sizes"])


UNCOMPILED = ["torch.compile(fullgraph=True)"]  # which takes most of the time


def test_it_passes_after_the_newer_tf32_flags_were_set():
    with allowing_tf32():
        torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision = "ieee", "tf32"
        check(Double(), randn(7))


def test_it_compiles_with_inductor():
    """The operator's forward and backward reach the generated code."""
    from torch._inductor.utils import run_and_get_code

    _, sources = run_and_get_code(check, Wave(rate=0.25), randn(5, 7), randn(5, 7))
    assert [f"{Wave.operators.forward}(" in sources[0], f"{Wave.operators.backward}(" in sources[1]] == [True, True]


def test_tritons_default_precision_fails_in_float32():
    a, b = randn(20, 24), randn(24, 9)
    with pytest.raises(
        AssertionError, match=r"(?s)PyTorch's answer.*is off by" + ".*product_kernel.*TF32" * INTERPRETING
    ):
        check(Matmul(), a, b)
    check(Matmul(), a, b, units=2**15, skip=UNCOMPILED)
    check(Matmul(), a.bfloat16(), b.bfloat16(), skip=UNCOMPILED)


@pytest.mark.parametrize("precision", ["ieee", "tf32x3", "bf16x6"])
def test_an_accurate_precision_passes(precision):
    check(Matmul(precision), randn(20, 24), randn(24, 9), skip=UNCOMPILED)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_float8_inputs(dtype):
    class Transposes(Matmul):
        def forward(self, a, b, out):
            super().forward(a, b.T.contiguous(), out)

    class Spoils(Matmul):
        def forward(self, a, b, out):
            super().forward(a, b, out)
            a.zero_()

    a, b = randn(20, 24, dtype=dtype), randn(24, 24, dtype=dtype)
    check(Matmul(), a, b, units=4 if INTERPRETING else 2**13)  # a card sums float8 products in fewer bits
    with pytest.raises(AssertionError, match="PyTorch's answer"):
        check(Transposes(), a, b)
    with pytest.raises(AssertionError, match="a was written to"):
        check(Spoils(), a, b)


def test_float8_results():
    class OffByAFewPercent(Quantise):
        def forward(self, x, out):
            cast_kernel[(1,)](x, out, x.numel(), 206.0)

    check(Quantise(), randn(9, 20), skip=UNCOMPILED)
    with pytest.raises(AssertionError, match="differs from the reference's in"):
        check(OffByAFewPercent(), randn(9, 20))


def test_a_reference_that_cannot_run_in_float64():
    op = op_with(reference=lambda self, x: x @ (2 * torch.eye(x.shape[1], device=x.device)))
    check(op(), randn(5, 7), skip=UNCOMPILED)


def grouped_inputs(*groups, rows=37):
    return randn(rows, 12), randn(len(groups), 12, 9), torch.tensor(groups, device=DEVICE)


@pytest.mark.parametrize(("op", "groups"), [(Grouped(), (5, 5, 25, 37)), (Grouped(counts=True), (5, 0, 32, 0))])
def test_a_grouped_product_s_offsets_are_cut_with_its_rows(op, groups):
    with recording() as launches:
        check(op, *grouped_inputs(*groups), skip=UNCOMPILED * op.counts)
    assert (36, 36) in {(launch.arguments["M"], int(launch.arguments["ends_ptr"][-1])) for launch in launches}


def test_given_sizes_replace_the_cut_ones():
    class WholeTiles(Double):
        def forward(self, x, out):
            double_kernel[(x.numel() // 64,)](x, out, x.numel(), False)

    check(WholeTiles(), randn(2, 64), other_sizes=[(randn(3, 128),)], skip=UNCOMPILED)
    with pytest.raises(AssertionError, match=r"any size.*\[3, 50\]"):
        check(WholeTiles(), randn(2, 64), other_sizes=[(randn(3, 128),), (randn(3, 50),)])
    with pytest.raises(TypeError, match="list of tuples"):
        check(WholeTiles(), randn(2, 64), other_sizes=[randn(3, 128)])


def test_a_sum_by_atomics_keeps_every_promise_but_the_same_bits():
    check(ColumnSums(), randn(40, 20), skip=["the same bits", *UNCOMPILED])
    if INTERPRETING:  # a GPU may happen to keep the order
        with pytest.raises(AssertionError, match=r'skip=\["the same bits"\]'):
            check(ColumnSums(), randn(40, 20))


@needs_interpreter
def test_a_program_may_not_count_on_running_first():
    class ZeroesInTheKernel(ColumnSums):
        def forward(self, x, out):
            column_sums_kernel[(len(x),)](x, out, x.shape[1], True)

    with pytest.raises(AssertionError, match="any order of programs"):
        check(ZeroesInTheKernel(), randn(5, 7), skip=["the same bits", "any size"])


@triton.jit
def racy_sums_kernel(x_ptr, out_ptr, cols):
    col = tl.arange(0, 32)
    total = tl.load(out_ptr + col, col < cols) + tl.load(x_ptr + tl.program_id(0) * cols + col, col < cols)
    tl.store(out_ptr + col, total, col < cols)


@needs_interpreter
def test_a_sum_over_programs_needs_atomics():
    class Racy(ColumnSums):
        def forward(self, x, out):
            racy_sums_kernel[(len(x),)](x, out.zero_(), x.shape[1])

    with pytest.raises(AssertionError, match=r"any order of programs.*the result is nan"):
        check(Racy(), randn(5, 7), skip=["the same bits"])


def test_a_backward_that_rounds_its_float32_gradient_fails():
    op = op_with(backward=lambda self, dout, x, dx: scale(dout.half().float(), dx, 2.0))
    with pytest.raises(AssertionError, match="the gradient of x"):
        check(op(), randn(5, 7))


@triton.jit
def in_turn_kernel(x_ptr, out_ptr, turn_ptr):
    at = tl.program_id(0)
    while tl.load(turn_ptr, volatile=True) != at:
        pass
    tl.store(out_ptr + at, 2 * tl.load(x_ptr + at))
    tl.store(turn_ptr, at + 1)


@needs_interpreter
def test_programs_that_wait_for_each_other_keep_their_order():
    op = op_with(forward=lambda self, x, out: in_turn_kernel[(len(x),)](x, out, x.new_zeros(1, dtype=torch.int32)))
    check(op(), randn(3), skip=UNCOMPILED)


CALLS = itertools.count()
READERS = {
    "attribute .scale": lambda x: getattr(x, "scale", 2.0),
    "something that changes.*factor=": lambda x: 2.0 + 1e-12 * next(CALLS),
    "values": lambda x: 2.0 + 0 * x.sum().item(),
    "tensor's values": lambda x: 2.0 + 0 * sum(x.tolist()),
}


@pytest.mark.parametrize("what", READERS)
def test_a_false_claim_to_replay_fails(what):
    def forward(self, x, out):
        scale(x, out, READERS[what](x))

    x = randn(7)
    x.scale = 2.0
    with pytest.raises(AssertionError, match=f'"replays = True": a method reads .*{what}'):
        check(op_with(forward=forward, replays=True)(), x)
    check(op_with(forward=forward)(), x, skip=UNCOMPILED)


def test_the_claim_covers_backward():
    def backward(self, dout, x, dx):
        scale(dout, dx, 2.0 + 0 * dout.tolist()[0])

    with pytest.raises(AssertionError, match="replays = True"):
        check(op_with(backward=backward, replays=True)(), randn(7))
