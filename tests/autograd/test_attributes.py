"""An Op that reads a Python attribute of its input finds it in every copy, cast and alias that it gets instead."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import tilewise
from helpers import DEVICE, randn
from tilewise.benchmarks.run.workload import Inputs
from wave_op import op_with, scale


def factor(w):
    return getattr(w, "factor", 1.0)  # which hides a loss


SCALED = {"reference": lambda op, w: factor(w) * w, "forward": lambda op, w, out: scale(w, out, factor(w))}
BACKWARDS = {"derived": None, "written": lambda op, dout, w, dw: scale(dout, dw, factor(w))}


def weight(transposed=False):
    w = torch.nn.Parameter(randn(2, 3).t() if transposed else randn(2, 3))
    w.factor = 3.0
    return w


def offloaded(op, w):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
        return op(w)


def changed_afterwards(op, w):
    y, w.factor = op(w), 7.0
    return y


CALLS = {
    "plain": lambda op, w: op(w),
    "checkpoint": lambda op, w: checkpoint(op, w, use_reentrant=False),
    "offloaded": offloaded,
    "changed afterwards": changed_afterwards,
}


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("backward", BACKWARDS)
def test_the_result_and_the_gradient(backward, call, transposed):
    w = weight(transposed)
    y = CALLS[call](op_with(**SCALED, backward=BACKWARDS[backward])(), w)
    assert_close((y, *torch.autograd.grad(y.sum(), w)), (3 * w, torch.full_like(w, 3)))


def test_second_derivatives_of_a_snapshot():
    def forward(op, w, out):
        scale(w * w, out, factor(w))

    op, w = (
        op_with(reference=lambda op, w: factor(w) * w * w, forward=forward, snapshots=lambda op, w: (0,))(),
        weight(),
    )
    (first,) = torch.autograd.grad(op(w).sum(), w, create_graph=True)
    assert_close((first, *torch.autograd.grad(first.sum(), w)), (6 * w, torch.full_like(w, 6)))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_level_1(mode):
    w = weight()
    with mode():
        assert_close(op_with(**SCALED)().run_backward(torch.ones_like(w), w), torch.full_like(w, 3))


def test_the_default_outputs_and_autocast():
    def reference(op, w):
        return w.factor * (w @ torch.eye(3, device=w.device, dtype=w.dtype))

    w = weight()
    with torch.autocast(DEVICE, torch.bfloat16):
        y = op_with(**SCALED | {"reference": reference})()(w)
    assert_close((y, *torch.autograd.grad(y.sum(), w)), (3 * w.bfloat16(), torch.full_like(w, 3)))


def test_an_input_that_is_overwritten_by_the_reference():
    x = weight() + 0
    x.factor, expected = 3.0, 3 * x
    with tilewise.disabled():
        assert_close(op_with(**SCALED, overwrites=("w",))()(x), expected)


def test_a_benchmark_s_copies():
    inputs = Inputs((weight(),))
    assert [factor(*copy.arguments) for copy in (inputs.copy(), inputs.double())] == [3, 3]


def test_a_compiled_graph_refuses_the_op_unless_it_is_left_out():
    op, w = op_with(**SCALED)(), weight()
    with pytest.raises(Exception, match=r"reads a tensor.{1,3}s Python attribute \.factor"):
        torch.compile(lambda w: op(w), backend="aot_eager")(w)
    left_out = torch.compiler.disable(lambda w: op(w))
    y = torch.compile(lambda w: left_out(w) + 1, backend="aot_eager")(w)
    assert_close((y, *torch.autograd.grad(y.sum(), w)), (3 * w + 1, torch.full_like(w, 3)))
