"""`weight.data` is one tensor during forward and another during backward, as in BinaryConnect."""

import pytest
import torch
import torch.nn.functional as TF
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import tilewise
from helpers import DEVICE, randn
from tilewise.autograd.linear_groups import Projections
from tilewise.autograd.tape import Programs
from tilewise.nn import functional as F

TARGET = torch.tensor([0, 3, 1], device=DEVICE)
LAYER = [(4, 4), (4,)]
# Ours, PyTorch's, and the shapes of the tensors whose data is replaced.
CASES = {
    "linear": (F.linear, TF.linear, [(3, 4), *LAYER]),
    "batched linear": (F.linear, TF.linear, [(2, 3, 4), *LAYER]),
    "linear and gelu": (
        lambda *t: F.linear(*t, activation="gelu"),
        lambda *t: TF.gelu(TF.linear(*t)),
        [(3, 4), *LAYER],
    ),
    "mlp": (
        lambda x, w, b, v, c: F.mlp(x, [(w, b, "silu"), (v, c, None)]),
        lambda x, w, b, v, c: TF.linear(TF.silu(TF.linear(x, w, b)), v, c),
        [(1, 3, 4), *LAYER, *LAYER],
    ),
    "projections": (
        lambda *t: torch.mul(*Projections()(*t)),
        lambda x, w, b, v, c: TF.linear(x, w, b) * TF.linear(x, v, c),
        [(1, 3, 4), *LAYER, *LAYER],
    ),
    "loss": (
        lambda x, w, b: F.linear_cross_entropy(x[0], w, TARGET, linear_bias=b),
        lambda x, w, b: TF.cross_entropy(TF.linear(x[0], w, b), TARGET),
        [(1, 3, 4), *LAYER],
    ),
    "conv1d": (F.conv1d, TF.conv1d, [(1, 2, 5), (3, 2, 2), (3,)]),
    "conv2d": (F.conv2d, TF.conv2d, [(1, 2, 3, 3), (3, 2, 1, 1), (3,)]),
    "layer_norm": (
        lambda x, w: F.layer_norm(x + 0, (4,), w),
        lambda x, w: TF.layer_norm(x + 0, (4,), w),
        [(3, 4), (4,)],
    ),
    "rms_norm": (lambda x, w: F.rms_norm(x + 0, (4,), w), lambda x, w: TF.rms_norm(x + 0, (4,), w), [(3, 4), (4,)]),
    "batch_norm": (
        lambda x, w, b: F.batch_norm(x + 0, None, None, w, b, True),
        lambda x, w, b: TF.batch_norm(x + 0, None, None, w, b, True),
        [(5, 4), (4,), (4,)],
    ),
    "mul": (tilewise.multiply, torch.mul, [(3, 4), (4,)]),
    "prelu": (F.prelu, TF.prelu, [(3, 4), (4,)]),
    # These differentiate forward as it ran. PyTorch gives the same for the parameters, and mixes both weights for x.
    "batch_norm and relu": (
        lambda x, w, b: F.batch_norm(x + 0, None, None, w, b, True, activation="relu"),
        lambda x, w, b: TF.batch_norm(x + 0, None, None, w + 0, b, True).relu(),
        [(5, 4), (4,), (4,)],
    ),
    "layer_norm and silu": (
        lambda x, w, b: F.layer_norm(x + 0, (4,), w, b, activation="silu"),
        lambda x, w, b: TF.silu(TF.layer_norm(x + 0, (4,), w + 0, b)),
        [(3, 4), (4,), (4,)],
    ),
    "group_norm": (
        lambda x, w: F.group_norm(x + 0, 2, w),
        lambda x, w: TF.group_norm(x + 0, 2, w + 0),
        [(1, 4, 3), (4,)],
    ),
}


def gradients(function, tensors, create_graph=False):
    earlier = [x.data for x in tensors]
    for x in tensors:
        x.data = x.data.sign() / 2 + x.data
    y = function(*tensors)
    for x, data in zip(tensors, earlier, strict=True):
        x.data = data
    return torch.autograd.grad(y, tensors, y.detach().cos(), create_graph=create_graph)


@pytest.mark.parametrize("name", CASES)
def test_backward_reads_what_pytorchs_does(name, runs_kernels):
    ours, theirs, shapes = CASES[name]
    tensors, programs = [randn(*shape, dtype=torch.float64, grad=True) for shape in shapes], Programs()
    expected = gradients(theirs, tensors)
    assert_close(gradients(ours, tensors, create_graph=True), expected)
    for _ in range(4):  # as written, watched, and as a tape's node
        assert_close(gradients(lambda *t: programs.run(t, ours, *t), tensors), expected)


@pytest.mark.parametrize("name", ["batched linear", "mlp"])
def test_second_derivatives_and_checkpointing(name, runs_kernels):
    def second(function):
        dx, *_ = gradients(function, tensors, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), tensors[1])

    def recomputed(function):
        return gradients(lambda *t: checkpoint(function, *t, use_reentrant=False), tensors)

    ours, theirs, shapes = CASES[name]
    tensors = [randn(*shape, dtype=torch.float64, grad=True) for shape in shapes]
    assert_close((second(ours), recomputed(ours)), (second(theirs), recomputed(theirs)))


def test_a_write_to_the_weight_is_still_noticed(runs_kernels):
    weight = randn(4, 4, grad=True)
    y = F.linear(randn(3, 4, grad=True), weight)
    with torch.no_grad():
        weight.neg_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
