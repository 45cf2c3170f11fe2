"""Softmax, log-softmax and cross-entropy against PyTorch."""

import pytest
import torch
import torch.nn.functional as TF
from hypothesis import given
from hypothesis import strategies as st

from helpers import (
    DEVICE,
    FLOATS,
    LAYOUTS,
    assert_accurate,
    compare,
    names,
    needs_gpu,
    needs_interpreter,
    randn,
    run_python,
    saved_tensors,
    sliced,
)
from tilewise import kernels
from tilewise.kernels.runtime import pinned, recording
from tilewise.nn import functional as F

BOTH = ["softmax", "log_softmax"]
INF = float("inf")


def check_softmax(name, x, dim=-1, **options):
    ours, theirs = (getattr(functional, name) for functional in (F, TF))
    return compare(lambda x: ours(x, dim), lambda x: theirs(x, dim), x, **options)


def labels(classes, *shape):
    return torch.randint(classes, shape, device=DEVICE)


def check_loss(x, target, weight=None, **options):
    def loss(functional):
        return lambda x, t: functional.cross_entropy(x, t, None if weight is None else weight.to(x.dtype), **options)

    return compare(loss(F), loss(TF), x, target)


@pytest.mark.core(name="softmax", dtype=torch.bfloat16)
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", BOTH)
def test_softmax_dtypes(name, dtype):
    assert names(check_softmax(name, randn(70, 37, dtype=dtype) * 3)) == ["softmax", "softmax_backward"]


@pytest.mark.core(name="softmax", shape=(2, 20000))
@pytest.mark.parametrize("name", BOTH)
@pytest.mark.parametrize(
    ("shape", "dim"),
    [((5, 1), 1), ((2, 16384), 1), ((2, 20000), 1), ((3, 16391), 1), ((1100, 20), 0), ((0, 3), 1), ((3, 0), 1)],
)
def test_softmax_widths(name, shape, dim):
    launches = check_softmax(name, randn(*shape) * 3, dim)
    assert [bool(launch.arguments["view"].RAGGED) for launch in launches] == [shape[1] == 16391] * len(launches)


@pytest.mark.parametrize("layout", LAYOUTS[1:])
@pytest.mark.parametrize("dim", [0, 1, 2])
def test_softmax_strides(dim, layout):
    check_softmax("softmax", layout(randn(4, 5, 6)), dim, grad_output=layout(randn(4, 5, 6)))
    check_softmax("log_softmax", layout(randn(4, 5, 6)), dim, grad_output=randn(1).expand(4, 5, 6))


@pytest.mark.parametrize("block_n", [16, 64])
@pytest.mark.parametrize("name", BOTH)
def test_softmax_of_extreme_values(name, block_n):
    x = randn(6, 43)
    x[0, :35], x[1], x[2, 20], x[3, 5] = -INF, -INF, INF, torch.nan
    x[0] -= 1000
    x[4] *= 1e4
    with pinned("rows", block_m=1, block_n=block_n):
        check_softmax(name, x)


@pytest.mark.parametrize(
    ("source", "dtype"),
    [
        (torch.bfloat16, torch.float32),
        (torch.float32, torch.float16),
        (torch.int64, torch.float64),
        (torch.float32, torch.float64),
    ],
)
def test_softmax_casts_first(source, dtype):
    x = (randn(4, 9) * 5).to(source)
    with recording() as launches:
        torch.testing.assert_close(F.softmax(x, 1, dtype=dtype), TF.softmax(x, 1, dtype=dtype))
    assert launches


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("soft", [False, True])
def test_cross_entropy_options(soft, weighted, smoothing, reduction):
    x = randn(3, 43) * 3
    target = randn(3, 43).softmax(1) if soft else torch.tensor([42, -100, 0], device=DEVICE)
    weight = randn(43).abs() if weighted else None
    with pinned("rows", block_m=1, block_n=32):
        launches = check_loss(x, target, weight, reduction=reduction, label_smoothing=smoothing)
    assert launches[0].arguments["view"].RAGGED


@pytest.mark.core(dtype=torch.bfloat16)
@pytest.mark.parametrize("dtype", FLOATS)
def test_cross_entropy_dtypes(dtype):
    launches = check_loss(randn(70, 37, dtype=dtype), labels(37, 70), label_smoothing=0.1, ignore_index=3)
    assert names(launches) == ["cross_entropy", "total_loss", "cross_entropy_backward"]


@pytest.mark.parametrize(("classes", "smoothing"), [(257, 0.0), (1000, 0.1), (2500, 0.0)])
def test_cross_entropy_with_a_program_a_row(classes, smoothing):
    target = torch.tensor([0, -100, classes - 1], device=DEVICE)
    ours, theirs = (lambda x, f=f: f.cross_entropy(x, target, label_smoothing=smoothing) for f in (F, TF))
    assert compare(ours, theirs, randn(3, classes, dtype=torch.bfloat16))[0].grid == (3, 1, 1)


def test_cross_entropy_at_width_50257():
    check_loss(randn(2, 50257, dtype=torch.bfloat16), labels(50257, 2))


def test_cross_entropy_near_its_target(runs_kernels):
    """The gradient is a small difference of probabilities near exp(-11), where a GPU's own exp is ten units off."""
    torch.manual_seed(6)
    x = 0.1 * torch.randn(1, 50257)
    target = (x + 0.01 * torch.randn_like(x)).softmax(1)

    def gradient(functional, x):
        return torch.autograd.grad(functional.cross_entropy(x.requires_grad_(), target.to(x)), x)[0].cpu()

    assert_accurate(gradient(F, x.to(DEVICE)), gradient(TF, x), gradient(TF, x.double()))


@given(st.lists(st.integers(2, 7), min_size=1, max_size=4), st.sampled_from(LAYOUTS), st.sampled_from(["none", "mean"]))
def test_cross_entropy_of_any_shape_and_strides(shape, layout, reduction):
    torch.manual_seed(0)
    classes = shape[min(len(shape) - 1, 1)]
    rows = [shape[0], *shape[2:]] if len(shape) > 1 else []
    target = labels(classes, *[2 * n for n in rows])[(slice(None, None, 2),) * len(rows)]
    check_loss(layout(randn(*shape)), target, sliced(randn(classes).abs()), reduction=reduction)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_cross_entropy_of_extreme_values(smoothing):
    x = randn(5, 40)
    x[0, :20], x[1, 30], x[2, 3], x[3] = -INF, -INF, torch.nan, x[3] + 1e5
    with pinned("rows", block_m=2, block_n=16):
        check_loss(x, torch.full((5,), 30, device=DEVICE), reduction="none", label_smoothing=smoothing)


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_no_row_counts(reduction):
    check_loss(randn(3, 5), torch.full((3,), -100, device=DEVICE), reduction=reduction)
    empty = randn(0, 5), labels(5, 0)
    expected = TF.cross_entropy(*empty, reduction=reduction)
    torch.testing.assert_close(F.cross_entropy(*empty, reduction=reduction), expected, equal_nan=True)


@needs_interpreter
def test_ignored_rows_are_not_read_and_the_rest_once():
    x, target = randn(8, 2048), labels(2048, 8)
    x[2:], target[2:] = torch.nan, -100
    with recording() as launches, saved_tensors() as saved:
        loss = F.cross_entropy(x.requires_grad_(), target)
        loss.backward()
    torch.testing.assert_close(loss, TF.cross_entropy(x[:2], target[:2]))
    assert not x.grad[2:].any()
    assert sum(launch.work.bytes_loaded for launch in launches) == pytest.approx(2 * x[:2].nbytes, rel=0.02)
    assert [t.data_ptr() for t in saved if t.numel() > 100] == [x.data_ptr()]


@needs_interpreter
@pytest.mark.parametrize("bad", [5, -1, 2**32 + 1, -(2**40)])
def test_an_index_out_of_range_is_an_error(bad, runs_kernels):
    x, target = randn(3, 5, grad=True), torch.tensor([1, -100, 2])
    for _ in range(3):  # then it is replayed
        F.cross_entropy(x, target)
    target[1] = bad
    for call in (F.cross_entropy, kernels.cross_entropy, torch.nn.functional.cross_entropy):
        with pytest.raises(IndexError, match="out of bounds"):
            call(x, target)


@needs_gpu
def test_an_index_out_of_range_is_a_device_assertion():
    program = """
import torch
from tilewise.nn import functional as F
try:
    F.cross_entropy(torch.randn(3, 5, device="cuda"), torch.tensor([1, 5, 2], device="cuda")).item()
except RuntimeError as error:
    print("device-side assert" in str(error), flush=True)
import os
os._exit(0)
"""
    assert "True" in run_python("-c", program)


def test_second_derivatives(runs_kernels):
    x, soft = randn(4, 5, dtype=torch.float64, grad=True), randn(4, 5).double().softmax(1).requires_grad_()
    hard = labels(5, 4)

    def penalised(functional):
        y = functional.softmax(x, 0) + functional.log_softmax(x, 1)
        loss = functional.cross_entropy(y, hard, label_smoothing=0.1) * functional.cross_entropy(y, soft)
        grads = torch.autograd.grad(loss, (x, soft), create_graph=True)
        return torch.autograd.grad(sum(g.square().sum() for g in grads), (x, soft))

    torch.testing.assert_close(penalised(F), penalised(TF))


@pytest.mark.parametrize(
    "call",
    [
        lambda f, x, target: f.softmax(x, 2),
        lambda f, x, target: f.cross_entropy(x, target[:3]),
        lambda f, x, target: f.cross_entropy(x, target.float()),
        lambda f, x, target: f.cross_entropy(x, target.int()),
        lambda f, x, target: f.cross_entropy(x, target[:, None]),
        lambda f, x, target: f.cross_entropy(x, target, x.new_ones(4)),
        lambda f, x, target: f.cross_entropy(x, target, x.new_ones(3).double()),
        lambda f, x, target: f.cross_entropy(x, target, x.new_ones(3, requires_grad=True)),
        lambda f, x, target: f.cross_entropy(x, target, reduction="max"),
        lambda f, x, target: f.cross_entropy(x, target, label_smoothing=1.5),
        lambda f, x, target: f.cross_entropy(x, x, ignore_index=1),
    ],
)
def test_bad_arguments_raise_what_pytorch_raises(call):
    x, target = randn(4, 3), labels(3, 4)
    with pytest.raises((RuntimeError, ValueError, IndexError)) as theirs:
        call(TF, x.cpu(), target.cpu())  # on CUDA, a wrong dtype is a NotImplementedError
    with recording() as launches, pytest.raises(theirs.type):
        call(F, x, target)
    assert not launches
