"""Our operators, given lazy constants as operands and as gradients."""

import pytest
import torch

import tilewise
from helpers import DEVICE, names, randn
from lazy_helpers import BOTH, Work, free, zeros
from tilewise import is_one, is_zero, materialize
from tilewise.kernels.runtime import recording
from tilewise.nn import functional as F


def with_shapes(function, *shapes):
    return function, shapes


FUNCTIONS = {
    "add": with_shapes(tilewise.add, (3, 4), (4,)),
    "multiply": with_shapes(tilewise.multiply, (3, 4), (4,)),
    "linear": with_shapes(lambda x, w, b: F.linear(x, w, b, activation="gelu", residual=x), (3, 4), (4, 4), (4,)),
    "relu": with_shapes(F.relu, (3, 4)),
    "gated": with_shapes(F.gated, (3, 4), (3, 4)),
    "glu": with_shapes(F.glu, (3, 4)),
    "mlp": with_shapes(lambda x, w, v: F.mlp(x, [(w, None, "gelu"), (v, None, None)]), (3, 4), (5, 4), (2, 5)),
    "conv": with_shapes(lambda x, w, b: F.conv1d(x, w, b, activation="silu"), (1, 2, 5), (3, 2, 2), (3,)),
    "layer_norm": with_shapes(lambda x, w, b: F.layer_norm(x, (4,), w, b), (3, 4), (4,), (4,)),
    "max_pool": with_shapes(lambda x: F.max_pool2d(x, 2), (1, 2, 4, 4)),
    "softmax": with_shapes(lambda x: F.softmax(x, -1), (3, 4)),
    "cross_entropy": with_shapes(lambda x: F.cross_entropy(x, torch.arange(3, device=DEVICE)), (3, 4)),
    "dropout": with_shapes(F.dropout, (3, 4)),
}
EACH_FUNCTION = pytest.mark.parametrize(("function", "shapes"), FUNCTIONS.values(), ids=FUNCTIONS)


class Detach(torch.autograd.Function):
    """Passes back no gradient."""

    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, dy: None)


@EACH_FUNCTION
def test_functions_take_zero_one_and_absent_gradients(function, shapes):
    leaves = [randn(*shape, grad=True) for shape in shapes]
    y = function(*leaves)

    def gradients(y, dy):
        return torch.autograd.grad(y, leaves, dy, retain_graph=True, allow_unused=True)

    z, o, cut = tilewise.zeros_like(y), tilewise.ones_like(y), Detach.apply(y)
    with free():
        assert all(map(is_zero, gradients(y, z)))
        assert all(grad is None for grad in gradients(cut, o))
    torch.testing.assert_close(gradients(y, o), gradients(y, torch.ones_like(y)))
    with recording() as launches:
        y.backward(z)
    assert is_zero(z) and is_one(o) and not launches
    assert all(type(x.grad) is torch.Tensor and torch.equal(x.grad, torch.zeros_like(x)) for x in leaves)


@EACH_FUNCTION
def test_lazy_operands_run_on_the_kernels(function, shapes):
    def run(library):
        torch.manual_seed(0)
        leaves = [library.ones(shape, device=DEVICE, requires_grad=True) for shape in shapes]
        with recording() as launches:
            y = function(*leaves)
        return [materialize(x) for x in (y, *torch.autograd.grad(y, leaves, torch.randn_like(y)))], names(launches)

    (found, ran), (expected, dense_ran) = run(tilewise), run(torch)
    torch.testing.assert_close(found, expected)
    assert ran == ([] if function is tilewise.multiply else dense_ran)


def test_a_zero_residual_gets_no_memory():
    x, weight, z = randn(3, 4), randn(5, 4), zeros(3, 5)
    assert torch.equal(F.linear(x, weight, residual=z), F.linear(x, weight)) and is_zero(z)


@BOTH
def test_a_branch_times_zero_launches_nothing_in_backward(n):
    x, weight, gate = randn(3, 4, grad=True), randn(4, 4, grad=True), zeros(2, 3, 4, dtype=torch.float64)
    loss = n.multiply(F.linear(F.linear(x, weight, activation="gelu"), weight), gate).sum()
    with Work() as work, recording() as launches:
        loss.backward()
    assert not launches and not work.computing and is_zero(gate)
    assert not weight.grad.any() and not x.grad.any()


def test_a_zero_gradient_can_be_differentiated():
    """The usual way to a Jacobian-vector product."""
    x, weight, tangent = randn(3, 4, grad=True), randn(5, 4), randn(3, 4)
    dy = zeros(3, 5, requires_grad=True)
    (dx,) = torch.autograd.grad(F.linear(x, weight), x, dy, create_graph=True)
    torch.testing.assert_close(torch.autograd.grad(dx, dy, tangent)[0], tangent @ weight.T)
