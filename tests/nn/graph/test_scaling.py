"""A layer scale, stochastic depth and the sum after them."""

import copy

import pytest
import torch

import tilewise
from blocks import fusions
from helpers import DEVICE, channels_last, compare, names, only_kernels, randn
from tilewise.autograd.arithmetic import AddProduct


def drop(kind, p):
    if kind in ("row", "batch"):
        return pytest.importorskip("torchvision.ops").StochasticDepth(p, kind)
    return pytest.importorskip("timm.layers").DropPath(p, scale_by_keep=kind == "timm")


class Block(torch.nn.Module):
    def __init__(self, scale, drop):
        super().__init__()
        self.conv, self.drop = torch.nn.Conv2d(4, 4, 1), drop
        self.scale = torch.nn.Parameter(torch.randn(scale))

    def forward(self, x):
        y = self.drop(self.scale * self.conv(x))
        y += x
        return y.relu()


def steps(theirs, x):
    """Of the converted copy and of the original: several, so that a replay has to draw anew."""
    results = []
    for model in (tilewise.convert(copy.deepcopy(theirs)), theirs):
        torch.manual_seed(1)
        for _ in range(5):
            y = model(leaf := x.clone().requires_grad_())
            results.append((y, y.stride(), torch.autograd.grad(y.square().sum(), [leaf, *model.parameters()])))
    return results[:5], results[5:]


@pytest.mark.core
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_the_kernel(dtype):
    x, residual = (channels_last(randn(3, 8, 5, 4, dtype=dtype)) for _ in range(2))

    def theirs(x, factor, residual):
        return x * factor + residual

    launches = compare(AddProduct(), theirs, x, randn(3, 8, 1, 1, dtype=dtype), residual, terms=theirs)
    assert names(launches) == ["add_product", "sum_to"]


@pytest.mark.parametrize(
    ("scale", "kind", "p"),
    [
        ((4, 1, 1), "row", 0.4),
        ((4, 1, 1), "batch", 0.5),
        ((4, 1, 1), "row", 1.0),
        ((4, 1, 1), "row", 0.0),
        ((2,), "timm", 0.4),
        ((4, 3, 2), "timm unscaled", 0.4),
    ],
)
def test_a_block_drops_what_its_original_does(scale, kind, p, runs_kernels):
    theirs = Block(scale, drop(kind, p)).to(DEVICE, torch.float64)
    x = channels_last(randn(6, 4, 3, 2, dtype=torch.float64))
    torch.testing.assert_close(*steps(theirs, x))
    assert fusions(tilewise.convert(theirs), x)[0].endswith("product + sum")


def test_a_scale_may_enlarge_its_input(runs_kernels):
    theirs = Block((5, 1, 1, 1), drop("row", 0.4)).to(DEVICE, torch.float64)
    torch.testing.assert_close(*steps(theirs, randn(1, 4, 3, 2, dtype=torch.float64)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_under_autocast_the_sum_has_the_scales_dtype(dtype):
    model, x = tilewise.convert(Block((4, 1, 1), drop("row", 0.4)).to(DEVICE)), randn(2, 4, 3, 2, dtype=dtype)
    with torch.autocast(DEVICE, torch.bfloat16), only_kernels(["bernoulli_", "div_", "mul"]) as launches:
        assert model(x).dtype == torch.float32
    assert "add_product" in names(launches)


def test_compiled(runs_kernels):
    torch.compiler.reset()
    theirs, x = Block((4, 1, 1), drop("row", 1.0)).to(DEVICE), randn(2, 4, 3, 2)
    ours = torch.compile(tilewise.convert(copy.deepcopy(theirs)), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(ours(x), theirs(x))
