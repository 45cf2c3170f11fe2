"""Pooling against PyTorch."""

import pytest
import torch
import torch.nn.functional as TF
from hypothesis import given
from hypothesis import strategies as st

from helpers import FLOATS, LAYOUTS, compare, names, needs_interpreter, randn, saved_tensors
from tilewise.nn import functional as F


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


def check(name, x, *args, grad_output=None, **kwargs):
    ours, theirs = (lambda x, f=f: getattr(f, name)(x, *args, **kwargs) for f in (F, TF))
    return names(compare(ours, theirs, x, terms=theirs, grad_output=grad_output))


POOLS = [
    ("max_pool2d", (3, 2, 1)),
    ("avg_pool2d", (3, 2, 1)),
    ("adaptive_avg_pool2d", ((3, 4),)),
    ("adaptive_avg_pool2d", (1,)),
]
layouts = st.sampled_from([*LAYOUTS, channels_last])


@st.composite
def windows(draw, most_dilation):
    """(height, width), and then kernel_size, stride, padding and dilation."""
    axes = []
    for _ in range(2):
        size, dilation = draw(st.integers(1, 3)), draw(st.integers(1, most_dilation))
        length = (size - 1) * dilation + draw(st.integers(1, 6))
        axes.append((length, size, draw(st.integers(1, 4)), draw(st.integers(0, size // 2)), dilation))
    return list(zip(*axes, strict=True))


@pytest.mark.core(dtype=torch.bfloat16)
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("name", "args"), POOLS)
def test_dtypes(name, args, dtype):
    assert len(check(name, randn(2, 3, 7, 6, dtype=dtype), *args)) == 2


@pytest.mark.parametrize(("layout", "shape"), [(torch.clone, (2, 9, 9, 9)), (channels_last, (2, 65, 4, 3))])
@pytest.mark.parametrize(("name", "args"), POOLS)
def test_several_tiles_and_the_layout_is_kept(name, args, layout, shape):
    x = layout(randn(*shape))
    check(name, x, *args)
    y = getattr(F, name)(x.requires_grad_(), *args)
    assert y.stride() == getattr(TF, name)(x, *args).stride()
    assert torch.autograd.grad(y, x, randn(1).expand(y.shape))[0].stride() == x.stride()


@given(windows(2), st.booleans(), layouts)
def test_any_max_pool(window, ceil_mode, layout):
    x = layout(randn(2, 2, *window[0]).round())  # with ties
    check("max_pool2d", x, *window[1:], ceil_mode=ceil_mode)


@given(windows(1), st.booleans(), st.booleans(), st.sampled_from([None, 3]), layouts)
def test_any_average_pool(window, ceil_mode, count_include_pad, divisor, layout):
    check("avg_pool2d", layout(randn(2, 2, *window[0])), *window[1:4], ceil_mode, count_include_pad, divisor)


@pytest.mark.parametrize(
    ("size", "output"), [((7, 5), (3, 2)), ((3, 4), (7, 5)), ((6, 4), (3, None)), ((1, 1), 2), ((95, 95), 1)]
)
def test_adaptive_windows(size, output):
    check("adaptive_avg_pool2d", randn(1, *size), output)


@given(st.tuples(*[st.integers(1, 9)] * 4))
def test_any_adaptive_windows(sizes):
    check("adaptive_avg_pool2d", randn(1, *sizes[:2]), sizes[2:])


@pytest.mark.core(dtype=torch.bfloat16)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("layout", [torch.clone, channels_last])
@pytest.mark.parametrize("name", ["max_pool2d", "avg_pool2d"])
def test_whole_tiles_of_channels_and_aligned_rows(name, layout, dtype):
    check(name, layout(randn(3, 16, 5, 8, dtype=dtype)), 3, 2, 1)


@pytest.mark.parametrize("window", [(2, 1, 1, 2), (16,)])
def test_indices_with_nan_and_inf(window, runs_kernels):
    x = randn(2, 16, 17)
    x[0], x[1, 2, 3], x[1, 2, 5] = -torch.inf, torch.nan, torch.nan
    ours, theirs = (f.max_pool2d(x.requires_grad_(), *window, return_indices=True) for f in (F, TF))
    torch.testing.assert_close(ours, theirs, equal_nan=True)
    dy = torch.randn_like(ours[0])
    torch.testing.assert_close(*(torch.autograd.grad(y, x, dy) for y, _ in (ours, theirs)))


@pytest.mark.parametrize(("name", "args"), POOLS)
def test_empty_batch_and_what_is_saved(name, args):
    check(name, randn(0, 3, 7, 6), *args)
    with saved_tensors() as saved:
        y = getattr(F, name)(randn(2, 3, 7, 6, grad=True), *args)
    assert sum(t.nbytes for t in saved) == (y.numel() if name == "max_pool2d" else 0)


@pytest.mark.parametrize(("name", "args"), POOLS)
def test_second_derivatives(name, args, runs_kernels):
    x = randn(2, 3, 7, 6, dtype=torch.float64, grad=True)

    def penalised(functional):
        (grad,) = torch.autograd.grad(getattr(functional, name)(x, *args).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), x)

    torch.testing.assert_close(penalised(F), penalised(TF))


@needs_interpreter
def test_offsets_beyond_32_bits(runs_kernels):
    x = torch.empty(2**31 + 64, dtype=torch.bfloat16).as_strided((3, 1, 4, 4), (2**30, 16, 4, 1))
    assert torch.equal(F.max_pool2d(x.copy_(randn(3, 1, 4, 4)), 2), TF.max_pool2d(x, 2))
