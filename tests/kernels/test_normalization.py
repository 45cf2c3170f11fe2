"""BatchNorm, LayerNorm and RMSNorm against PyTorch, on every path through their kernels."""

import pytest
import torch
import torch.nn.functional as TF
import triton
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewise
from helpers import (
    DEVICE,
    FLOATS,
    LAYOUTS,
    assert_accurate,
    channels_last,
    compare,
    finish,
    names,
    needs_interpreter,
    only_kernels,
    randn,
    saved_tensors,
    sliced,
)
from tilewise.kernels.blocks.addressing import hinted
from tilewise.kernels.blocks.rows import tile_count
from tilewise.kernels.runtime import launch, pinned, recording
from tilewise.nn import functional as F


def norm(functional, op, x, w, b, stats=(None, None), **extras):
    if op == "batch_norm":
        mean, variance = (s if s is None else s.to(x.dtype if w is None else w.dtype) for s in stats)
        return functional.batch_norm(x, mean, variance, w, b, mean is None, **extras)
    shape = x.shape[-1:] if w is None else w.shape
    if op == "layer_norm":
        return functional.layer_norm(x, shape, w, b, **extras)
    return functional.rms_norm(x, shape, w, 1e-5, **extras)


def check(op, x, w=None, b=None, r=None, activation=None, stats=(None, None), **options):
    def theirs(x, w, b, r):
        # PyTorch's own CPU kernels lose accuracy on some strided inputs, which would weaken the test.
        if op == "layer_norm" and x.is_cuda and w is not None and w.dtype != x.dtype:  # only the CPU's takes this
            y = norm(TF, op, x.to(w.dtype), w, b).to(x.dtype)
        else:
            y = norm(TF, op, x.contiguous(), w, b, stats)
        return finish(y, r, tilewise.registered_activations().get(activation))

    def terms(x, w, b, r):
        """For the sums in the parameters' gradients: the same affine map, of an xhat of ones."""
        y = 1 + 0 * x
        if w is not None:
            y = y * (w.view(-1, *[1] * (x.dim() - 2)) if op == "batch_norm" else w)
        if b is not None:
            y = y + (b.view(-1, *[1] * (x.dim() - 2)) if op == "batch_norm" else b)
        return y if r is None else y + r

    def ours(x, w, b, r):
        return norm(F, op, x, w, b, stats, activation=activation, residual=r)

    return names(compare(ours, theirs, x, w, None if op == "rms_norm" else b, r, terms=terms, **options))


def operands(op, *shape, dtype=torch.float32):
    width = shape[1] if op == "batch_norm" else shape[-1]
    return randn(*shape, dtype=dtype), randn(width, dtype=dtype), randn(width, dtype=dtype)


def statistics(channels):
    return randn(channels), randn(channels).abs() + 0.5


OPS = ["batch_norm", "layer_norm", "rms_norm"]
SPLIT = ["moments", "normalize_chunks", "row_gradients", "row_gradients"]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("op", OPS)
def test_dtypes(op, dtype):
    x, w, b = operands(op, 5, 6, 37, dtype=dtype)
    check(op, x, w, b)
    check(op, x, w, b, torch.randn_like(x), "silu")


@pytest.mark.core(path="split", activation="relu", layout=channels_last)
@pytest.mark.parametrize("layout", [torch.clone, channels_last])
@pytest.mark.parametrize(("activation", "residual"), [(None, False), ("relu6", False), ("relu", True), ("tanh", True)])
@pytest.mark.parametrize("path", ["whole", "loop", "split", "eval", "split eval"])
def test_batch_norm_paths(path, activation, residual, layout):
    x, w, b = operands("batch_norm", 3, 35, 7, {"whole": 1, "loop": 4}.get(path, 8))
    x = layout(x)
    stats = statistics(35) if "eval" in path else (None, None)
    with pinned("rows", block_m=32, block_n=256 if path == "eval" else 32):
        launched = check("batch_norm", x, w, b, torch.randn_like(x) if residual else None, activation, stats)
    one_each = ["normalize" if path == "whole" else "normalize_chunks", "row_gradients"]
    assert launched == {"split": SPLIT, "split eval": [*one_each, "add_chunks"]}.get(path, one_each)


@pytest.mark.parametrize("layout", [torch.clone, channels_last])
@pytest.mark.parametrize("shape", [(40, 3), (4, 70, 9), (2, 2, 20, 20), (2, 3, 4, 5, 6), (5, 1, 4, 4)])
def test_batch_norm_shapes_and_layouts(shape, layout, small_card):
    x, w, b = operands("batch_norm", *shape)
    x = layout(x)
    check("batch_norm", x, w, b, torch.randn_like(x), "leaky_relu")
    y = F.batch_norm(x[:2].requires_grad_(), None, None, training=True)
    assert y.stride() == TF.batch_norm(x[:2], None, None, training=True).stride()


@pytest.mark.parametrize("layout", [torch.clone, channels_last])
def test_batch_norm_in_the_tile_of_a_larger_batch(layout):
    x, w, b = operands("batch_norm", 2, 64, 3, 3, dtype=torch.bfloat16)
    x = layout(x)
    check("batch_norm", x, w, b, torch.randn_like(x), "relu")


@pytest.mark.core(op="layer_norm", shape=(21, 768))
@pytest.mark.parametrize("op", OPS[1:])
@pytest.mark.parametrize("shape", [(3, 1), (1025, 3), (21, 768), (2, 8192), (6, 8203)])
def test_widths(op, shape, small_card):
    x, w, b = operands(op, *shape, dtype=torch.bfloat16 if shape[1] == 768 else torch.float32)
    launched = check(op, x, w, b, torch.randn_like(x), "gelu") if shape[1] > 3 else check(op, x, w, b)
    first = ["normalize_chunks", "row_gradients"] if shape[1] > 8192 else ["normalize"]
    assert launched == [*first, "column_gradients", "add_chunks"]


@pytest.mark.parametrize("op", OPS)
def test_a_few_long_rows_are_split(op):
    x, w, b = operands(op, 1, 2, 22500)
    launched = check(op, sliced(x + 3), w, b, torch.randn_like(x), "leaky_relu")
    assert launched == (SPLIT if op == "batch_norm" else [*SPLIT[:-1], "add_chunks", "column_gradients", "add_chunks"])


@pytest.mark.parametrize("layout", LAYOUTS[1:])
@pytest.mark.parametrize("op", OPS)
def test_strides(op, layout):
    x, w, b = operands(op, 4, 3, 5, 6)
    if op != "batch_norm":
        w, b = randn(5, 6), randn(5, 6)
    check(op, *map(layout, (x, w, b, torch.randn_like(x))), "relu", grad_output=layout(torch.randn_like(x)))
    check(op, x, w, b, randn(3, 1, 1), "relu", grad_output=randn(1).expand(x.shape))


@given(st.sampled_from(OPS), st.lists(st.integers(4, 9), min_size=2, max_size=4), st.booleans(), st.booleans())
@settings(max_examples=15)
def test_any_shape_with_or_without_parameters(op, shape, has_weight, has_bias):
    torch.manual_seed(0)
    x, w, b = operands(op, *shape)
    with pinned("rows", block_m=32, block_n=8 if op != "batch_norm" else 64):
        check(op, x, w if has_weight else None, b if has_bias else None)


@pytest.mark.filterwarnings("error:.*no kernel or operator has written")
@pytest.mark.parametrize("op", OPS)
def test_empty(op):
    x, w, b = (t.requires_grad_() for t in operands(op, 0, 4, 4))
    for _ in range(3):  # as written, recorded and replayed
        y = norm(F, op, x, w, b)
        y.sum().backward()
    assert y.shape == x.grad.shape == x.shape
    assert w.grad.tolist() == [0] * 4


@pytest.mark.parametrize(
    ("op", "shape"),
    [("layer_norm", (8, 3)), ("layer_norm", (2, 9000)), ("batch_norm", (3, 4)), ("batch_norm", (6, 2, 4000))],
)
def test_variance_is_right_when_the_mean_is_large(op, shape):
    x = randn(*shape) + 1e4
    exact = norm(TF, op, x.double(), None, None)
    # Storing the mean in float32 shifts a group by up to half a unit of 1e4, and must be all that is lost.
    dims = [0, *range(2, x.dim())] if op == "batch_norm" else [-1]
    error = norm(F, op, x, None, None) - exact
    assert (error - error.mean(dims, keepdim=True)).abs().max() < 1e-5
    assert (error * x.double().std(dims, correction=0, keepdim=True)).abs().max() <= 2**-11 * 1.01


@pytest.mark.parametrize("op", OPS)
def test_nan_and_inf_stay_in_their_groups(op, runs_kernels):
    x, w, b = operands(op, 6, 6)
    x[1, 0], x[3, 3] = torch.nan, torch.inf
    ours, theirs = (norm(functional, op, x, w, b) for functional in (F, TF))
    assert_accurate(ours, theirs, norm(TF, op, x.double(), w.double(), b.double()))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("op", OPS[:2])
def test_16_bit_input_with_float32_parameters(op, dtype):
    x, w, b = operands(op, 6, 8, 16)
    check(op, x.to(dtype), w, b, None, "silu")


@pytest.mark.parametrize("width", [5, 4000])
@pytest.mark.parametrize("momentum", [0.3, torch.tensor(0.3)])
def test_running_statistics(momentum, width):
    x, ours = randn(6, 2, width) * 3 + 2, statistics(2)
    theirs, versions = [s.double() for s in ours], [s._version for s in ours]
    for _ in range(3):  # the third call is replayed
        F.batch_norm(x, *ours, training=True, momentum=momentum if type(momentum) is float else momentum.to(DEVICE))
        TF.batch_norm(x.double(), *theirs, training=True, momentum=0.3)
    torch.testing.assert_close(list(ours), [s.float() for s in theirs], rtol=1e-6, atol=0)
    assert all(s._version > version for s, version in zip(ours, versions, strict=True))


@pytest.mark.parametrize("op", OPS)
def test_only_requested_gradients_are_computed(op):
    x, w, b = operands(op, 6, 8, 16)
    dy = torch.randn_like(x)
    for i in range(2):
        args = [t.clone().requires_grad_(j == i) for j, t in enumerate((x, w, b))]
        with only_kernels() as launches:
            (found,) = torch.autograd.grad(norm(F, op, *args), args[i], dy)
        torch.testing.assert_close(found, torch.autograd.grad(norm(TF, op, *args), args[i], dy)[0])
        assert (launches[1].arguments["grads"].dx is None) == (i == 1)
        assert len(launches) == 2 or i == 1


def test_what_batch_norm_saves():
    x, w, b = operands("batch_norm", 4, 32, 8, 8)
    x.requires_grad_()

    def saved_bytes(**options):
        with saved_tensors() as saved:
            norm(F, "batch_norm", x, w, b, **options)
        return sum(t.nbytes for t in saved) - 3 * w.nbytes  # less the weight and the statistics

    assert saved_bytes(activation="gelu") == x.nbytes + b.nbytes
    assert saved_bytes(activation="relu", residual=torch.randn_like(x)) == x.nbytes + x.numel() // 8
    assert saved_bytes(stats=statistics(32)) == 0


@needs_interpreter
@pytest.mark.parametrize(
    ("op", "shape", "reads"), [("layer_norm", (64, 512), (2, 3)), ("batch_norm", (8, 2, 4096), (3, 4))]
)
def test_passes_over_memory(op, shape, reads):
    """Whole tensors read by forward and by backward, with a residual and ReLU. Forward writes one, backward two."""
    x, r = randn(*shape, grad=True), randn(*shape, grad=True)
    with recording() as forward:
        y = norm(F, op, x, None, None, activation="relu", residual=r)
    with recording() as backward:
        y.backward(torch.ones_like(y))
    for launches, read, written in zip((forward, backward), reads, (1, 2), strict=True):
        assert sum(one.work.bytes_loaded for one in launches) / x.nbytes == pytest.approx(read, abs=0.1)
        assert sum(one.work.bytes_stored for one in launches) / x.nbytes == pytest.approx(written, abs=0.1)


@pytest.mark.parametrize("layout", [torch.clone, channels_last])
@pytest.mark.parametrize(
    ("op", "training", "activation"),
    [*((op, True, "gelu") for op in OPS), ("batch_norm", True, "relu"), ("batch_norm", False, "relu")],
)
def test_second_derivatives(op, training, activation, layout, runs_kernels):
    x, w, b = operands(op, 3, 4, 5, dtype=torch.float64)
    inputs = [t.requires_grad_() for t in (layout(x), w, b, torch.randn_like(x))]
    stats = (None, None) if training else statistics(4)
    ours = norm(F, op, *inputs[:3], stats, activation=activation, residual=inputs[3])
    theirs = getattr(TF, activation)(norm(TF, op, *inputs[:3], stats) + inputs[3])

    def penalised(y):
        grads = torch.autograd.grad(y.sin().sum(), inputs, create_graph=True, materialize_grads=True)
        return torch.autograd.grad(sum(g.square().sum() for g in grads), inputs, materialize_grads=True)

    torch.testing.assert_close(penalised(ours), penalised(theirs))


@needs_interpreter
@pytest.mark.parametrize("op", OPS)
def test_offsets_beyond_32_bits(op, runs_kernels):
    x = torch.empty(2**31 + 64, dtype=torch.bfloat16).as_strided((3, 8), (2**30, 1)).copy_(randn(3, 8))
    expected = norm(F, op, x.contiguous(), None, None)
    assert torch.equal(norm(F, op, x, None, None), expected) and expected.any()


@triton.jit
def count_kernel(out_ptr, size):
    tl.store(out_ptr, tile_count(size, 4096))


@pytest.mark.parametrize(("size", "tiles"), [(1, 1), (4096, 1), (4097, 2), (2**31 - 1, 2**19), (2**31 + 1, 2**19 + 1)])
def test_the_count_of_tiles_does_not_wrap(size, tiles):
    out = torch.zeros((), dtype=torch.int64, device=DEVICE)
    launch(count_kernel, (1,), out, hinted(size))
    assert out == tiles


@pytest.mark.parametrize(("op", "activation"), [("batch_norm", "relu"), ("batch_norm", "silu"), ("layer_norm", "relu")])
def test_the_residual_may_be_overwritten_before_backward(op, activation, runs_kernels):
    x, r, dy = randn(3, 4, grad=True), randn(3, 4), randn(3, 4)
    expected = getattr(TF, activation)(norm(TF, op, x, None, None) + r)
    y = norm(F, op, x, None, None, activation=activation, residual=r)
    r.neg_()
    torch.testing.assert_close(*(torch.autograd.grad(result, x, dy) for result in (y, expected)))


def test_bad_arguments_write_nothing():
    x, (mean, variance) = randn(4, 3), statistics(3)
    before = mean.clone()
    cases = [
        (RuntimeError, "weight has shape", lambda: F.batch_norm(x, mean, variance, randn(4), None, True)),
        (RuntimeError, "weight has dtype", lambda: F.batch_norm(x, mean, variance, mean.double(), None, True)),
        (RuntimeError, "residual has shape", lambda: F.batch_norm(x, mean, variance, training=True, residual=mean[:2])),
        (RuntimeError, "overlaps", lambda: F.batch_norm(x, mean, mean, training=True)),
        (RuntimeError, "evaluation mode", lambda: F.batch_norm(x, None, None)),
        (ValueError, "more than 1 value", lambda: F.batch_norm(x[:1], mean, variance, training=True)),
        (ValueError, "neither", lambda: F.batch_norm(x, mean, None, training=True)),
        (ValueError, "eps", lambda: F.batch_norm(x, mean, variance, training=True, eps=0)),
        (RuntimeError, "normalized_shape", lambda: F.layer_norm(x, (4,))),
        (TypeError, "normalized_shape", lambda: F.layer_norm(x, 3)),
        (TypeError, "bias must be a Tensor", lambda: F.layer_norm(x, (3,), None, 1e-5)),
    ]
    for error, message, call in cases:
        with recording() as launches, pytest.raises(error, match=message):
            call()
        assert not launches
    assert torch.equal(mean, before)
