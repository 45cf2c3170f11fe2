"""`F.linear_cross_entropy` against PyTorch's linear layer and cross-entropy."""

import inspect
from functools import partial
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
    only_kernels,
    randn,
    saved_tensors,
)
from tilewise import disabled
from tilewise.kernels.linear_cross_entropy.launcher import choose_chunks, choose_height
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
    return loss_of(TF.linear(x, linear_weight, linear_bias), target, **options)


def loss_of(logits, target, weight=None, logit_scale=1, softcap=None, z_loss=0, **options):
    logits = logits * logit_scale if softcap is None else softcap * torch.tanh(logits * logit_scale / softcap)
    loss = TF.cross_entropy(logits, target, weight, **options)
    if not z_loss:
        return loss
    shares = (target != -100).to(logits.dtype) * (1 if weight is None else weight[target.clamp(min=0)])
    extra = z_loss * shares * logits.logsumexp(1).square()
    return loss + {"none": extra, "sum": extra.sum(), "mean": extra.sum() / shares.sum()}[options["reduction"]]


def ran_ahead(launches):
    assert "cross_entropy" in names(launches)
    return "cross_entropy_backward" not in names(launches)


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


@pytest.mark.parametrize("dtype", FLOATS)
def test_dtypes(dtype):
    with in_chunks_of(16):
        launches = check(randn(21, 12, dtype=dtype), randn(37, 12, dtype=dtype), labels(37, 21), randn(37, dtype=dtype))
    assert [names(launches).count(name) for name in ("order_rows", "move_rows", "cross_entropy")] == [2, 3, 3]


@pytest.mark.core(dtype=torch.bfloat16, reduction="mean")
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("dtype", FLOATS)
def test_with_many_rows_forward_makes_the_gradients(dtype, reduction):
    inputs = randn(50, 6, dtype=dtype), randn(37, 6, dtype=dtype), labels(37, 50), randn(37, dtype=dtype)
    with in_chunks_of(16):
        launches = check(*inputs, reduction=reduction, label_smoothing=0.1)
    assert ran_ahead(launches) == (dtype != torch.float16) and names(launches).count("cross_entropy") == 3


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_without_rows_the_gradients_are_zero_under_any_factor(reduction):
    x, weight, bias = inputs = [randn(*shape, grad=True) for shape in ((40, 4), (20, 4), (20,))]
    target = labels(20, 40, ignored=1)
    loss = F.linear_cross_entropy(x, weight, target, linear_bias=bias, reduction=reduction) / (target >= 0).sum()
    assert not any(grad.any() for grad in torch.autograd.grad(loss, inputs))


def test_rows_of_an_odd_width_are_padded_and_never_realigned():
    x, weight = randn(16, 2, dtype=torch.bfloat16), randn(4099, 2, dtype=torch.bfloat16)
    launches = check(x, weight, labels(4099, 16).index_fill(0, torch.tensor(3, device=DEVICE), 4098))
    (loss,) = (launch for launch in launches if launch.name == "cross_entropy_kernel")
    assert ran_ahead(launches) and loss.arguments["x"].ptr.shape == (16, 4112)


@pytest.mark.parametrize("learns", ["x", "weight", "bias", "x bias", ""])
def test_forward_makes_only_the_gradients_that_are_wanted(learns):
    shapes = {"x": (40, 4), "weight": (20, 4), "bias": (20,)}
    x, weight, bias = inputs = [randn(*shape, grad=name in learns) for name, shape in shapes.items()]
    leaves, target = [leaf for leaf in inputs if leaf.requires_grad], labels(20, 40)

    def step(function):
        loss = function(x, weight, target, linear_bias=bias)
        return loss, *(torch.autograd.grad(3 * loss, leaves) if leaves else ())

    with recording() as launches:
        torch.testing.assert_close(step(F.linear_cross_entropy), step(composed))
    products = sum(name.endswith("matmul") for name in names(launches))
    assert ran_ahead(launches) and products == 1 + x.requires_grad + weight.requires_grad
    with torch.no_grad(), recording() as launches:
        F.linear_cross_entropy(x, weight, target, linear_bias=bias)
    assert sum(name.endswith("matmul") for name in names(launches)) == 1


SHAPED = [{"logit_scale": -0.3}, {"softcap": 2.0}, {"z_loss": 0.1}, {"logit_scale": 3, "softcap": 5, "z_loss": 0.01}]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize("options", SHAPED, ids=str)
def test_a_scale_a_cap_and_a_z_loss(options, reduction, dtype):
    inputs = randn(24, 3, dtype=dtype), randn(23, 3, dtype=dtype), labels(23, 24)
    with in_chunks_of(16):
        assert ran_ahead(check(*inputs, reduction=reduction, **options)) == (reduction == "mean")


@pytest.mark.parametrize("options", SHAPED, ids=str)
def test_the_same_for_given_logits(options):
    target, options = torch.tensor([42, -100, 0], device=DEVICE), options | {"reduction": "mean"}
    weight = randn(43).abs()

    def loss(function):
        return lambda x: function(x, target, weight.to(x.dtype), label_smoothing=0.1, **options)

    with pinned("rows", block_m=1, block_n=32):
        compare(loss(F.cross_entropy), loss(loss_of), randn(3, 43) * 3)
    x = randn(3, 43)
    with disabled():
        torch.testing.assert_close(loss(F.cross_entropy)(x), loss(loss_of)(x))


def test_a_cap_must_be_positive_and_a_z_loss_needs_class_indices():
    x, weight = randn(4, 3), randn(5, 3)
    with pytest.raises(ValueError, match="softcap must be positive"):
        F.linear_cross_entropy(x, weight, labels(5, 4), softcap=0)
    with pytest.raises(RuntimeError, match="z_loss is not supported"):
        F.linear_cross_entropy(x, weight, randn(4, 5), z_loss=0.1)


@pytest.mark.parametrize("kind", ["mean", "none", "soft"])
def test_the_predicted_class_and_the_entropy(kind):
    x, weight, bias = randn(24, 3, grad=True), randn(37, 3, grad=True), randn(37)
    weight.data[30], bias[[9, 30]], bias[:8] = weight[9], 3, -INF  # a tie, and a piece that is all masked
    target = randn(24, 37).softmax(1) if kind == "soft" else labels(37, 24)
    target = target if kind == "soft" else target.where(target >= 8, -100)
    bias = bias.nan_to_num(neginf=-20) if kind == "soft" else bias
    options = {"linear_bias": bias, "reduction": "none" if kind == "none" else "mean", "logit_scale": 2}
    call = partial(F.linear_cross_entropy, x, weight, target, return_predictions=True, **options)
    with in_chunks_of(16), pinned("rows", block_m=2, block_n=8), only_kernels() as launches:
        loss, predicted, entropy = call()
        grads = torch.autograd.grad(loss, (x, weight), torch.ones_like(loss))
    logits, expected = 2 * TF.linear(x, weight, bias), composed(x, weight, target, **options)
    counts = target != -100 if target.dim() == 1 else torch.tensor(True, device=DEVICE)
    assert ran_ahead(launches) == (kind == "mean") and not entropy.requires_grad and 9 in predicted
    assert torch.equal(predicted, logits.argmax(1).where(counts, -1))
    torch.testing.assert_close(entropy, torch.distributions.Categorical(logits=logits).entropy() * counts)
    torch.testing.assert_close((loss, *grads), (expected, *torch.autograd.grad(expected.sum(), (x, weight))))
    with disabled():
        torch.testing.assert_close(call(), (loss, predicted, entropy))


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
@pytest.mark.parametrize("width", [16, 72])
def test_each_product_skips_rows(width, ignored, dtype, pins, small_card):
    x, weight, bias = randn(136, width, dtype=dtype), randn(130, width, dtype=dtype) / 8, randn(130, dtype=dtype)
    with in_chunks_of(128), pinned("matmul", **pins):
        assert ran_ahead(check(x, weight, labels(130, 136, ignored), bias, reduction="sum")) == (width == 16)


@pytest.mark.parametrize("rows", [9, 40])
def test_an_outside_product_takes_every_row(rows, runs_kernels):
    inputs, bias = (randn(rows, 5, grad=True), randn(20, 5, grad=True), labels(20, rows)), randn(20, grad=True)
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
@pytest.mark.parametrize("rows", [0, 3, 32])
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


@pytest.mark.parametrize(("width", "copies"), [(4, 2), (12, 1)], ids=["with gradients", "without"])
def test_it_never_holds_all_the_logits(width, copies):
    x, weight = randn(64, width, grad=True), randn(128, width, grad=True)
    with in_chunks_of(32), Operators() as operators, saved_tensors() as saved:
        F.linear_cross_entropy(x, weight, labels(128, 64)).backward()
    assert max(operators.allocated) == 64 * 32 * 4
    assert sum(t.numel() for t in saved) == copies * (x.numel() + weight.numel()) + 64 + (3 * 64 + 1)


@given(st.integers(1, 2**20), st.integers(1, 2**19), st.sampled_from([2, 4, 8]))
def test_the_chunks_cover_the_classes_within_their_budget(rows, classes, itemsize):
    chunks = choose_chunks(rows, classes, itemsize)
    assert (chunks[0].start, chunks[-1].stop) == (0, classes)
    assert all(a.stop == b.start and b.start % 16 == 0 for a, b in pairwise(chunks))
    assert all(0 < chunk.stop - chunk.start <= chunks[0].stop for chunk in chunks)
    assert chunks[0].stop <= 1024 or rows * chunks[0].stop * itemsize <= 2**27
    height = choose_height(rows, classes, itemsize)
    assert 0 < height <= rows and (height <= 128 or height * classes * itemsize <= 2**28)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [9, 64])
def test_autocast_with_a_scaled_loss_and_a_second_backward(rows, dtype, runs_kernels):
    x, weight, target = randn(rows, 8, grad=True), randn(40, 8, grad=True), labels(40, rows)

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


@pytest.mark.parametrize("rows", [4, 24])
def test_second_derivatives(rows, runs_kernels):
    x, weight = (randn(size, 3, dtype=torch.float64, grad=True) for size in (rows, 5))
    target = labels(5, rows)

    def penalised(function):
        (dx,) = torch.autograd.grad(function(x, weight, target), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), (x, weight))

    torch.testing.assert_close(penalised(F.linear_cross_entropy), penalised(composed))


@pytest.mark.parametrize("rows", ["static", "dynamic", "selected"])
def test_compiled(rows):
    def loss(function, x, weight, target):
        chosen = (target >= 0).nonzero()[:, 0] if rows == "selected" else slice(None)
        return function(x[chosen], weight, target[chosen], softcap=3.0)

    torch.compiler.reset()
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True, dynamic=rows == "dynamic")
    for size in (40, 48, 9):
        inputs = randn(size, 4, grad=True), randn(9, 4, grad=True), labels(9, size)
        with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True), recording() as launches:
            found = gradients(partial(compiled, F.linear_cross_entropy), *inputs)
        torch.testing.assert_close(found, gradients(partial(loss, composed), *inputs))
        assert ran_ahead(launches) == (size >= 32 and rows != "selected")


def test_the_way_depends_on_the_sizes_and_not_on_earlier_calls(runs_kernels):
    weight = randn(9, 4, grad=True)
    for rows in (*range(18, 48, 2), 20):
        with saved_tensors() as saved:
            F.linear_cross_entropy(randn(rows, 4), weight, labels(9, rows))
        assert len(saved) == 4 + (rows >= 32)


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
def test_the_signature_extends_pytorchs():
    def described(function):
        return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]

    theirs = described(TF.linear_cross_entropy)
    assert described(F.linear_cross_entropy)[: len(theirs)] == theirs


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
