"""A recomputation is given the decisions and the switches of its forward."""

import gc
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from helpers import randn
from tilewise.kernels.runtime import disabled, pinned, pins, uses_kernels
from tilewise.kernels.runtime.checkpoints import as_in_forward


def checkpointed(function, x):
    return checkpoint(function, x, use_reentrant=False)


class Steps:
    """Each takes a sine or an exponential, as the next wish says. The two save different tensors."""

    def __init__(self, *wishes):
        self.wishes = iter(wishes)

    def __call__(self, x):
        return x.sin() if as_in_forward(self, next(self.wishes, None)) else x.exp()


def assert_gradient(y, expected, x):
    torch.testing.assert_close(*[torch.autograd.grad(z.sum(), x, retain_graph=True) for z in (y, expected)])


def test_outside_a_checkpoint_a_decision_stands():
    with torch.autograd.graph.save_on_cpu():
        assert [as_in_forward("key", n) for n in (1, 2)] == [1, 2]
    assert as_in_forward("key", 3) == 3


@pytest.mark.parametrize("stops_early", [True, False])
def test_every_recomputation_gets_the_decisions_in_order(stops_early):
    x, step = randn(5).requires_grad_(), Steps(True, False, True, False, True)
    with set_checkpoint_early_stop(stops_early):
        y = checkpointed(lambda x: step(step(step(x))), x)
        y = checkpointed(lambda x: step(step(x)), y)
    for _ in range(2):
        assert_gradient(y, x.sin().exp().sin().exp().sin(), x)


def test_nested_checkpoints_and_other_hooks():
    x, step = randn(5).requires_grad_(), Steps(True, False, True, True, False)

    def inner(x):
        with torch.autograd.graph.save_on_cpu():
            x = step(x)
        return step(checkpointed(step, x))

    y = checkpointed(lambda x: step(step(checkpointed(inner, x))), x)
    for _ in range(2):
        assert_gradient(y, x.sin().exp().sin().sin().exp(), x)


def test_a_gradient_taken_inside_forward():
    def function(x, step):
        (slope,) = torch.autograd.grad(step(x).sum(), x, create_graph=True)
        return step(slope)

    x, step = randn(5).requires_grad_(), Steps(True)
    assert_gradient(checkpointed(lambda x: function(x, torch.sin) * step(x), x), x.cos().sin() * x.sin(), x)
    step = Steps(True, True, True)
    assert_gradient(checkpointed(lambda x: function(x, step), x), x.cos().sin(), x)


def test_keys_keep_decisions_apart():
    x, step, extra = randn(5).requires_grad_(), Steps(True, False), ["forward's", "backward's"]

    def function(x):
        name = extra.pop(0)
        assert as_in_forward(name, name) == name
        return step(step(x))

    assert_gradient(checkpointed(function, x), x.sin().exp(), x)


def test_the_notes_go_with_the_graph():
    x, keys = randn(5).requires_grad_(), [Steps(True)]
    gone = weakref.ref(keys[0])
    gc.disable()
    try:
        y = checkpointed(lambda x: keys[0](x), x)
        y.sum().backward()
        keys.clear()
        del y
        assert gone() is None
    finally:
        gc.enable()


def test_a_recomputation_has_the_switches_that_forward_started_with():
    x, seen = randn(5).requires_grad_(), []

    def function(x):
        with pinned("pointwise", block=64):
            seen.append((uses_kernels(x), pins("pointwise"), pins("matmul")))
        seen.append((uses_kernels(x), pins("pointwise"), pins("matmul")))
        return x.sin()

    with disabled():
        y = checkpointed(function, x)
    with pinned("matmul", warps=4):
        y.sum().backward()
    assert seen[2:] == seen[:2] == [(False, {"block": 64}, {}), (False, {}, {})] and uses_kernels(x)
