"""Lazy constants in CUDA graphs and on several streams."""

import pytest
import torch

import tilewise
from helpers import needs_gpu, randn
from lazy_helpers import ones, zeros
from tilewise import is_zero

pytestmark = needs_gpu


def captured(function):
    """A graph of `function`, and its result."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


@pytest.mark.parametrize("function", [torch.add, torch.mul, tilewise.add, lambda x, z: x * z.T.clone()])
def test_a_graph_sees_a_later_write_to_a_constant_from_outside(function):
    x, z, values = randn(4, 4), zeros(4, 4), randn(4, 4)
    function(x, values)  # a kernel is loaded before the capture
    graph, y = captured(lambda: function(x, z))
    assert not is_zero(z) and not is_zero(y)
    for expected in (torch.zeros_like(x), values):
        z.copy_(expected)
        graph.replay()
        assert torch.equal(y, function(x, expected))


def test_a_constant_from_outside_is_filled_at_once_and_not_by_a_replay():
    read, written = ones(1 << 22), ones(1 << 22)
    graph, y = captured(lambda: written.add_(read.neg().abs()))
    assert read.eq(1).all() and written.eq(1).all()
    graph.replay()
    graph.replay()
    assert y.eq(3).all()


def test_a_graphs_own_constants_stay_lazy_or_are_filled_by_each_replay():
    x = randn(8)

    def function():
        z = zeros(8)
        return x * z, x + z, ones(8).sub_(x)

    graph, (product, total, difference) = captured(function)
    graph.replay()
    graph.replay()
    assert is_zero(product)
    with pytest.raises(RuntimeError, match="made in a CUDA graph"):
        product.add_(1)
    with pytest.raises(RuntimeError, match="made in a CUDA graph"):
        captured(lambda: (x + 1, product.add_(1)))
    assert product.tolist() == [0] * 8 and torch.equal(total, x) and torch.equal(difference, 1 - x)


def test_streams_that_each_write_a_row():
    z, slow, fast = zeros(2, 1024), torch.cuda.Stream(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(slow):
        torch.cuda._sleep(10**8)
        z[0] = 1
    with torch.cuda.stream(fast):
        z[1] = 2
    torch.cuda.synchronize()
    assert z.amin(1).tolist() == [1, 2]
