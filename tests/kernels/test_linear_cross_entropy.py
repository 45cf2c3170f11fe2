"""`F.linear_cross_entropy` against PyTorch's linear layer and cross-entropy."""

import inspect
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as TF
from hypothesis import given
from hypothesis import strategies as st

from helpers import (
    DEVICE,
    FLOATS,
    LAYOUTS,
    Operators,
    assert_accurate,
    compare,
    names,
    needs_gpu,
    needs_interpreter,
    randn,
    saved_tensors,
)
from tilewise.kernels.linear_cross_entropy.launcher import choose_chunks
from tilewise.kernels.runtime import pinned, recording
from tilewise.nn import functional as F

INF = float("inf")
needs_theirs = pytest.mark.skipif(not hasattr(TF, "linear_cross_entropy"), reason="needs torch 2.14")


def in_chunks_of(classes):
    return pinned("linear_cross_entropy", classes=classes)


def labels(classes, rows, ignored=0.4):
    target = torch.randint(classes, (rows,), device=DEVICE)
    return target.masked_fill(torch.rand(rows, device=DEVICE) < ignored, -100)


def composed(x, linear_weight, target, linear_bias=None, **options):
    return TF.cross_entropy(TF.linear(x, linear_weight, linear_bias), target, **options)


def check(x, linear_weight, target, bias=None, weight=None, **options):
    def loss(function):
        def call(x, linear_weight, target, bias):
            class_weight = None if weight is None else weight.to(x.dtype)
            return function(x, linear_weight, target, linear_bias=bias, weight=class_weight, **options)

        return call

    return compare(loss(F.linear_cross_entropy), loss(composed), x, linear_weight, target, bias)


def gradients(function, x, linear_weight, target, **options):
    loss = function(x, linear_weight, target, **options)
    return loss, *torch.autograd.grad(loss, (x, linear_weight))


@pytest.mark.core(dtype=torch.bfloat16)
@pytest.mark.parametrize("dtype", FLOATS)
def test_dtypes(dtype):
    with in_chunks_of(16):
        launches = check(randn(21, 12, dtype=dtype), randn(37, 12, dtype=dtype), labels(37, 21), randn(37, dtype=dtype))
    assert [names(launches).count(name) for name in ("order_rows", "move_rows", "cross_entropy")] == [2, 3, 3]


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize(("weighted", "smoothing"), [(False, 0.0), (True, 0.2)])
@pytest.mark.parametrize("soft", [False, True])
def test_options(soft, weighted, smoothing, reduction):
    target = randn(6, 23).softmax(1) if soft else torch.tensor([-100, 22, 15, -100, 16, 0], device=DEVICE)
    weight = randn(23).abs() if weighted else None
    with in_chunks_of(16), pinned("rows", block_m=2, block_n=8):
        check(randn(6, 5), randn(23, 5), target, None, weight, reduction=reduction, label_smoothing=smoothing)


@pytest.mark.parametrize(
    ("dtype", "pins"),
    [
        (torch.bfloat16, {"algorithm": "persistent"}),
        (torch.bfloat16, {"algorithm": "persistent", "splits": 2}),
        (torch.float32, {"algorithm": "halves"}),
        (torch.float32, {"algorithm": "pointer", "splits": 2}),
    ],
    ids=str,
)
@pytest.mark.parametrize("ignored", [0.0, 0.6, 1.0])
def test_each_product_skips_rows(ignored, dtype, pins, small_card):
    x, weight, bias = randn(136, 72, dtype=dtype), randn(130, 72, dtype=dtype) / 8, randn(130, dtype=dtype)
    with in_chunks_of(128), pinned("matmul", **pins):
        check(x, weight, labels(130, 136, ignored), bias, reduction="sum")


def test_an_outside_product_takes_every_row(runs_kernels):
    inputs, bias = (randn(9, 5, grad=True), randn(20, 5, grad=True), labels(20, 9)), randn(20, grad=True)
    found, expected = [], []
    for function, results in ((F.linear_cross_entropy, found), (composed, expected)):
        with in_chunks_of(8), pinned("matmul", algorithm="pytorch"):
            results += torch.autograd.grad(function(*inputs, linear_bias=bias), (*inputs[:2], bias))
    torch.testing.assert_close(found, expected)


@given(st.integers(1, 9), st.integers(0, 9), st.integers(1, 20), st.sampled_from(LAYOUTS), st.integers(7, 20))
def test_any_shape_and_strides(rows, features, classes, layout, chunk):
    torch.manual_seed(0)
    x, weight, bias = (layout(randn(*shape)) for shape in ((rows, features), (classes, features), (classes,)))
    inputs = x.requires_grad_(), weight.requires_grad_(), labels(classes, 2 * rows)[::2]
    with in_chunks_of(chunk), recording() as launches:
        found = gradients(F.linear_cross_entropy, *inputs, linear_bias=bias, reduction="sum")
    torch.testing.assert_close(found, gradients(composed, *inputs, linear_bias=bias, reduction="sum"))
    assert "order_rows" in names(launches)


def test_more_rows_than_one_step_of_the_ordering(runs_kernels):
    inputs = randn(4200, 2), randn(3, 2), labels(3, 4200, ignored=0.9)
    found = F.linear_cross_entropy(*inputs, reduction="none")
    torch.testing.assert_close(found, composed(*inputs, reduction="none"))


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_chunks_of_masked_and_of_far_larger_logits(smoothing):
    bias = randn(32)
    bias[:8], bias[16:24], bias[24:] = -INF, -INF, bias[24:] + 200
    target = torch.tensor([3, 9, 17, 30], device=DEVICE)
    with in_chunks_of(8):
        check(randn(4, 5), randn(32, 5), target, bias, reduction="none", label_smoothing=smoothing)


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("rows", [0, 3])
def test_no_row_counts(rows, reduction):
    inputs = randn(rows, 4, grad=True), randn(5, 4, grad=True), labels(5, rows, ignored=1.0)
    loss = F.linear_cross_entropy(*inputs, reduction=reduction)
    torch.testing.assert_close(loss, composed(*inputs, reduction=reduction), equal_nan=True)
    assert not any(grad.any() for grad in torch.autograd.grad(loss.sum(), inputs[:2]))


@needs_interpreter
def test_ignored_rows_are_neither_read_nor_multiplied():
    x, weight, target = randn(256, 16), randn(64, 16, grad=True), labels(64, 256, ignored=0.0)
    counts = torch.arange(256) % 4 == 0

    def multiplies(x, target):
        with recording() as launches, in_chunks_of(32):
            found = gradients(F.linear_cross_entropy, x.requires_grad_(), weight, target)
        return found, sum(launch.work.multiplies for launch in launches)

    (loss, dx, dw), few = multiplies(x.where(counts[:, None], torch.nan), target.where(counts, -100))
    expected = gradients(composed, x[counts].requires_grad_(), weight, target[counts])
    torch.testing.assert_close((loss, dx[counts], dw), expected)
    assert not dx[~counts].any() and few <= 0.3 * multiplies(x, target)[1]


def test_it_never_holds_all_the_logits():
    x, weight = randn(64, 4, grad=True), randn(128, 4, grad=True)
    with in_chunks_of(32), Operators() as operators, saved_tensors() as saved:
        F.linear_cross_entropy(x, weight, labels(128, 64)).backward()
    assert max(operators.allocated) == 64 * 32 * 4
    assert sum(t.numel() for t in saved) == x.numel() + weight.numel() + 64 + (3 * 64 + 1)


@given(st.integers(1, 2**20), st.integers(1, 2**19), st.sampled_from([2, 4, 8]))
def test_the_chunks_cover_the_classes_within_their_budget(rows, classes, itemsize):
    chunks = choose_chunks(rows, classes, itemsize)
    assert (chunks[0].start, chunks[-1].stop) == (0, classes)
    assert all(a.stop == b.start and b.start % 16 == 0 for a, b in pairwise(chunks))
    assert all(0 < chunk.stop - chunk.start <= chunks[0].stop for chunk in chunks)
    assert chunks[0].stop <= 1024 or rows * chunks[0].stop * itemsize <= 2**27


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_with_a_scaled_loss_and_a_second_backward(dtype, runs_kernels):
    x, weight, target = randn(9, 8, grad=True), randn(40, 8, grad=True), labels(40, 9)

    def step(function, x, weight):
        with torch.autocast(DEVICE, dtype), in_chunks_of(16):
            loss = function(x, weight, target)
        first = torch.autograd.grad(loss * 1024, (x, weight), retain_graph=True)
        torch.testing.assert_close(torch.autograd.grad(loss * 1024, (x, weight)), first, rtol=0, atol=0)
        return loss, *first

    def in_float32(x, weight, target):  # as CUDA's autocast, which the CPU's is not
        return TF.cross_entropy(TF.linear(x, weight).to(x.dtype), target)

    found, expected = step(F.linear_cross_entropy, x, weight), step(in_float32, x, weight)
    for ours, theirs, exact in zip(found, expected, step(composed, x.double(), weight.double()), strict=True):
        assert ours.dtype == torch.float32
        assert_accurate(ours.to(dtype), theirs.to(dtype), exact)


def test_second_derivatives(runs_kernels):
    x, weight, target = randn(4, 3, dtype=torch.float64, grad=True), randn(5, 3).double().requires_grad_(), labels(5, 4)

    def penalised(function):
        (dx,) = torch.autograd.grad(function(x, weight, target), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), (x, weight))

    torch.testing.assert_close(penalised(F.linear_cross_entropy), penalised(composed))


def test_one_row_and_a_weight_of_higher_rank(runs_kernels):
    x, weight, bias, target = randn(4, 5), randn(7, 3, 5), randn(7, 3), labels(7, 12).view(4, 3)
    expected = TF.cross_entropy(torch.einsum("ni,cdi->ncd", x, weight) + bias, target, reduction="none")
    found = F.linear_cross_entropy(x, weight, target, linear_bias=bias, reduction="none")
    torch.testing.assert_close(found, expected)
    one = x[0], weight[:, 0], target.max()
    torch.testing.assert_close(F.linear_cross_entropy(*one), composed(*one))


@needs_interpreter
@pytest.mark.parametrize("bad", [20, -1, 2**32 + 1])
def test_an_index_out_of_range_is_an_error(bad):
    x, weight, target = randn(3, 5, grad=True), randn(20, 5), torch.tensor([1, -100, 19])
    with in_chunks_of(16):
        for _ in range(3):  # then it is replayed
            F.linear_cross_entropy(x, weight, target)
        target[1] = bad
        with pytest.raises(IndexError, match="out of bounds"):
            F.linear_cross_entropy(x, weight, target)


@needs_gpu
def test_a_cuda_graph_follows_new_labels():
    x, weight, target = randn(64, 16, grad=True), randn(100, 16, grad=True), labels(100, 64)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with in_chunks_of(32):
        with torch.cuda.stream(stream):
            gradients(F.linear_cross_entropy, x, weight, target)
        with torch.cuda.graph(graph, stream=stream):
            found = gradients(F.linear_cross_entropy, x, weight, target)
    target.copy_(labels(100, 64, ignored=0.8))
    graph.replay()
    torch.testing.assert_close(found, gradients(composed, x, weight, target))


@needs_theirs
def test_the_signature_is_pytorchs():
    def described(function):
        return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]

    assert described(F.linear_cross_entropy) == described(TF.linear_cross_entropy)


@needs_theirs
@pytest.mark.parametrize(
    "call",
    [
        lambda f, x, w, target: f(x[None], w, target),
        lambda f, x, w, target: f(x, w[0], target),
        lambda f, x, w, target: f(x[0], w[:, None], target[0]),
        lambda f, x, w, target: f(x, w[:, :2], target),
        lambda f, x, w, target: f(x, w.double(), target),
        lambda f, x, w, target: f(x, w, target[:3]),
        lambda f, x, w, target: f(x, w, target.float()),
        lambda f, x, w, target: f(x, w, target.int()),
        lambda f, x, w, target: f(x, w, target, linear_bias=x.new_ones(1)),
        lambda f, x, w, target: f(x, w, target, weight=x.new_ones(4)),
        lambda f, x, w, target: f(x, w, target, weight=x.new_ones(5, requires_grad=True)),
        lambda f, x, w, target: f(x, w, target, reduction="max"),
        lambda f, x, w, target: f(x, w, target, label_smoothing=1.5),
        lambda f, x, w, target: f(x, w, x.new_ones(4, 5), ignore_index=-100),
    ],
)
def test_bad_arguments_raise_what_pytorch_raises(call):
    inputs = randn(4, 3), randn(5, 3), labels(5, 4)
    with pytest.raises((RuntimeError, ValueError, IndexError)) as theirs:
        call(TF.linear_cross_entropy, *[x.cpu() for x in inputs])
    with recording() as launches, pytest.raises(theirs.type):
        call(F.linear_cross_entropy, *inputs)
    assert not launches
