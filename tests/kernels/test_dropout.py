"""Dropout: its statistics, its seed, and that backward finds the same mask."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tilewise
from helpers import DEVICE, FLOATS, LAYOUTS, only_kernels, randn, saved_tensors
from tilewise import kernels
from tilewise.nn import functional as F


@pytest.mark.parametrize("p", [0.1, 0.5, 0.9])
def test_elements_are_dropped_independently_at_the_rate(p, runs_kernels):
    dropped = (F.dropout(torch.ones(2**14, device=DEVICE), p) == 0).double()
    deviation = (p * (1 - p) / len(dropped)) ** 0.5
    assert abs(dropped.mean() - p) < 4 * deviation
    for lag in (1, 2, 3, 4, 1024):  # within one counter's four numbers, the next counter, and the next program
        assert torch.corrcoef(torch.stack([dropped[lag:], dropped[:-lag]]))[0, 1].abs() < 4 / len(dropped) ** 0.5


@pytest.mark.core(dtype=torch.bfloat16)
@pytest.mark.parametrize(
    ("dtype", "layout"),
    [*zip(FLOATS, LAYOUTS, strict=True), (torch.float32, lambda x: x.contiguous(memory_format=torch.channels_last))],
)
def test_backward_finds_the_mask_from_the_seed_alone(dtype, layout):
    x, dy = layout(randn(2, 3, 4, 5, dtype=dtype)).requires_grad_(), randn(2, 3, 4, 5, dtype=dtype)
    with only_kernels(["randint"]) as launches, saved_tensors() as saved:
        y = F.dropout(x, 0.75)
        (dx,) = torch.autograd.grad(y, x, dy)
    assert len(launches) == 2
    assert [(t.shape, t.device) for t in saved] == [((1,), x.device)]
    assert 0 < y.count_nonzero() < y.numel() / 2
    assert torch.equal(y, x * (y != 0) * 4)
    assert torch.equal(dx, dy * (y != 0) * 4)
    assert y.stride() == torch.empty_like(x).stride()


def test_the_mask_follows_pytorchs_generator(runs_kernels):
    x = randn(200, grad=True)
    torch.manual_seed(1)
    first, second = F.dropout(x), F.dropout(x)
    torch.manual_seed(1)
    again = checkpoint(F.dropout, x, use_reentrant=False)
    assert torch.equal(first, again)
    assert not torch.equal(first, second)
    assert torch.equal(torch.autograd.grad(again.sum(), x)[0], 2.0 * (first != 0))


def test_in_place_and_second_derivative(runs_kernels):
    x = randn(50, grad=True)
    hidden = x * 1
    assert F.dropout(hidden, inplace=True) is hidden
    assert 10 < hidden.count_nonzero() < 40
    (grad,) = torch.autograd.grad(hidden.square().sum(), x, create_graph=True)
    assert torch.equal(torch.autograd.grad(grad.sum(), x)[0], 8.0 * (hidden != 0))
    with pytest.raises(RuntimeError, match="leaf"):
        F.dropout(x, inplace=True)


def test_edge_cases(runs_kernels):
    x = randn(20)
    assert F.dropout(x, 0.0) is F.dropout(x, 0.5, training=False) is x
    assert not F.dropout(x, 1.0).any()
    assert F.dropout(x * torch.inf, 1.0).isnan().all()
    assert F.dropout(randn(0, 3)).shape == (0, 3)
    with pytest.raises(ValueError, match="between 0 and 1"):
        F.dropout(x, 1.5, training=False)


def test_the_launchers_mask_does_not_depend_on_strides(runs_kernels):
    x, seed = randn(4, 5, 6), torch.tensor([7], device=DEVICE)
    expected = kernels.dropout(x, 0.5, seed)
    assert 30 < expected.count_nonzero() < 90
    for layout in LAYOUTS[1:]:
        assert torch.equal(kernels.dropout_backward(layout(x), 0.5, seed), expected)


@pytest.mark.parametrize("layout", [torch.clone, lambda x: x.contiguous(memory_format=torch.channels_last)])
def test_the_reference_drops_what_the_kernel_does(layout):
    x, seed = layout(randn(2, 3, 9, 31)), torch.tensor([2**40 + 5], device=DEVICE)
    op = tilewise.registered_ops()["dropout"](channels_last=not x.is_contiguous())
    with only_kernels() as launches:
        y = op(x, seed, p=0.5)
    assert launches and torch.equal(y, op.reference(x, seed, p=0.5))
