"""Add, multiply and sum_to on ordinary tensors."""

import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import opinfo
import tilewise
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
from tilewise import kernels
from tilewise.autograd.arithmetic import sum_to
from tilewise.kernels.arithmetic import op
from tilewise.kernels.arithmetic.op import DTYPES
from tilewise.kernels.blocks.broadcast import result_order
from tilewise.kernels.runtime import H100, compiling_for, pinned, recording
from tilewise.kernels.sum_to.tiles import choose_tile

OPS = pytest.mark.parametrize(("ours", "theirs"), [(tilewise.add, torch.add), (tilewise.multiply, torch.mul)])


def values(*shape, dtype):
    if dtype.is_floating_point:
        return (4 * randn(*shape)).to(dtype)
    return torch.randint(0, 2 if dtype == torch.bool else 120, shape, device=DEVICE).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("name", "ours"), [("add", tilewise.add), ("mul", tilewise.multiply)])
def test_pytorch_samples(name, ours, dtype):
    opinfo.check_samples(name, ours, dtype, reduction=True)


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.bool])
@pytest.mark.parametrize(("name", "ours"), [("add", kernels.add), ("mul", kernels.multiply)])
def test_pytorch_samples_of_integers(name, ours, dtype):
    for args, kwargs in opinfo.samples(name, dtype):
        with only_kernels():
            found = ours(*args, **kwargs)
        torch.testing.assert_close(found, getattr(torch, name)(*args, **kwargs), rtol=0, atol=0)


def test_pytorch_error_inputs():
    opinfo.check_errors("add", tilewise.add)
    opinfo.check_errors("mul", tilewise.multiply)


@OPS
def test_every_pair_of_dtypes_promotes(ours, theirs):
    for first, second in itertools.combinations_with_replacement(DTYPES, 2):
        a, b = values(3, 7, dtype=first), values(7, dtype=second)
        with only_kernels():
            found = ours(a, b)
        torch.testing.assert_close(found, theirs(a, b), rtol=0, atol=0)


@OPS
@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.int64, torch.bfloat16, torch.float64])
def test_numbers_and_scalar_tensors_promote_less(ours, theirs, dtype):
    x = values(9, dtype=dtype)
    scalars = [values(dtype=torch.float64).round(), values(dtype=torch.int64)]
    for other in (True, 3, -300, 2**40, 0.25, np.float32(1.5), np.int64(2), *scalars):
        for args in ((x, other), (other, x)):
            with only_kernels():
                found = ours(*args)
            torch.testing.assert_close(found, theirs(*args))


def test_numbers_keep_all_their_bits(runs_kernels):
    x = torch.ones(3, dtype=torch.float64, device=DEVICE)
    assert torch.equal(kernels.add(x, 0.1, alpha=1 / 3), torch.add(x, 0.1, alpha=1 / 3))
    assert kernels.add(x.long(), 2**62 + 1).tolist() == [2**62 + 2] * 3
    assert kernels.multiply(x.half() / 1024, 1e6).isfinite().all()


def test_equal_numbers_of_different_kinds_are_not_replayed_as_one(runs_kernels):
    flags, x = values(4, dtype=torch.bool), torch.ones(4, device=DEVICE)
    for _ in range(3):
        assert [kernels.add(flags, n).dtype for n in (True, 1, 1.0)] == [torch.bool, torch.int64, torch.float32]
        assert [bool(kernels.multiply(x, n).signbit().all()) for n in (0.0, -0.0)] == [False, True]


def test_a_changing_number_is_replayed(monkeypatch, runs_kernels):
    x = randn(5)
    for step in range(5):
        if step == 2:
            monkeypatch.setattr(op, "launch_elementwise", None)
        torch.testing.assert_close(kernels.add(step / 3, x, alpha=step + 2), step / 3 + (step + 2) * x)


def test_a_replay_follows_the_default_dtype(runs_kernels):
    counts = torch.arange(3, device=DEVICE)
    for dtype in (torch.float32,) * 3 + (torch.float64,):
        torch.set_default_dtype(dtype)
        try:
            torch.testing.assert_close(kernels.multiply(counts, 0.1), counts * 0.1)
        finally:
            torch.set_default_dtype(torch.float32)


def test_ordinary_zeros_follow_ieee(runs_kernels):
    x = torch.tensor([math.inf, math.nan, 1], device=DEVICE)
    expected = torch.tensor([math.nan, math.nan, 0], device=DEVICE)
    for y in (tilewise.multiply(x, 0), tilewise.multiply(torch.zeros_like(x), x), tilewise.add(0, x, alpha=0)):
        torch.testing.assert_close(y, expected, equal_nan=True)


@pytest.mark.core(dtype=torch.bfloat16, layout=torch.clone)
@OPS
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(ours, theirs, dtype, layout):
    a, b = layout(randn(5, 6, 24, dtype=dtype)), layout(randn(6, 1, dtype=dtype))
    compare(ours, theirs, a, b, terms=theirs, grad_output=layout(randn(5, 6, 24, dtype=dtype)))
    assert ours(a, b).stride() == theirs(a, b).stride()


@OPS
def test_gradients_of_mixed_operands(ours, theirs):
    compare(ours, theirs, randn(4, 9, dtype=torch.bfloat16), randn(9), terms=theirs)
    compare(ours, theirs, randn(4, 1), values(4, 9, dtype=torch.int32), terms=theirs)
    compare(ours, theirs, 2.5, randn(4, 9))
    compare(ours, theirs, randn(4, 9), randn(9), terms=theirs, grad_output=randn().expand(4, 9))
    compare(lambda x: ours(x, x), lambda x: theirs(x, x), randn(7), allow=["add", "add_"])


@st.composite
def broadcasts(draw):
    """Two tensors that broadcast, each with its dimensions in any order."""
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 5, 16]), max_size=4))

    def operand():
        sizes = [draw(st.sampled_from([size, size, 1])) for size in shape[draw(st.integers(0, min(1, len(shape)))) :]]
        return torch.empty_permuted(sizes, draw(st.permutations(range(len(sizes)))), device=DEVICE).normal_()

    return operand(), operand()


@OPS
@given(broadcasts())
def test_any_broadcast(ours, theirs, pair):
    compare(ours, theirs, *pair, terms=theirs)


@given(st.lists(broadcasts(), min_size=4, max_size=4))
def test_results_are_laid_out_as_pytorchs(pairs):
    for a, b in pairs:
        expected = a + b
        found = torch.empty_permuted(expected.shape, result_order(expected.shape, [a, b]))
        assert all(n == 1 or s == t for n, s, t in zip(found.shape, found.stride(), expected.stride(), strict=True))


@pytest.mark.core(whole=(700, 40), dtype=torch.float32)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("whole", "shape", "launches"),
    [
        ((700, 40), (40,), 2),
        ((3, 21000), (3, 1), 2),
        ((2, 400, 40), (2, 1, 40), 2),
        ((9, 4, 7, 7), (4, 1, 1), 1),
        ((3, 5, 2, 6), (3, 1, 2, 1), 1),
        ((23000,), (), 2),
        ((0, 5), (5,), 1),
        ((4, 0), (0,), 0),
    ],
)
def test_sum_to(whole, shape, launches, dtype, small_card):
    def theirs(x):
        return x.sum_to_size(shape)

    ran = compare(lambda x: sum_to(x, shape), theirs, randn(*whole, dtype=dtype), terms=theirs)
    assert names(ran) == ["sum_to"] * launches


@pytest.mark.parametrize("chunks", [1, 3])
def test_sum_to_accumulates_into_any_layout(chunks):
    x, out = randn(6, 50, 4, 5), randn(5, 4, 1, 6).permute(3, 2, 1, 0)
    expected = out + x.sum(1, keepdim=True)
    with pinned("sum_to", chunks=chunks, summed=8), only_kernels():
        assert kernels.sum_to(x, out.shape, out=out, accumulate=True) is out
    torch.testing.assert_close(out, expected)
    assert out._version == 1


@pytest.mark.parametrize(("summed", "kept"), [(2**15, 768), (768, 2**15), (2**25, 1), (2**23, 3), (2, 2**24)])
@pytest.mark.parametrize("innermost", [False, True])
def test_large_sums_fill_the_card(summed, kept, innermost):
    tile = choose_tile(summed, kept, innermost, 4096, H100)
    assert tile.chunks * math.ceil(kept / tile.kept) >= 4 * H100.sm_count
    assert tile.summed < 2 * summed


@needs_interpreter
@pytest.mark.parametrize("other", [(64, 32), (32,), (64, 1)])
def test_the_gradients_of_a_product_take_one_pass(other):
    a, b, dy = randn(64, 32, grad=True), randn(*other, grad=True), randn(64, 32)
    y = tilewise.multiply(a, b)
    with only_kernels() as launches, Operators() as operators:
        torch.autograd.grad(y, (a, b), dy)
    (work,) = (launch.work for launch in launches)
    assert (work.bytes_loaded, work.bytes_stored) == (dy.nbytes + a.nbytes + b.nbytes, a.nbytes + b.nbytes)
    assert sorted(operators.allocated) == sorted([a.nbytes, b.nbytes])


def test_only_what_a_gradient_needs_is_saved():
    a, b = randn(4, grad=True), randn(4)
    with saved_tensors() as saved:
        tilewise.add(a, b), tilewise.multiply(a, 2), tilewise.multiply(a, b)
    assert len(saved) == 1 and saved[0] is b


@OPS
def test_second_derivatives(ours, theirs, runs_kernels):
    def penalty(op):
        def run(a, b):
            grads = torch.autograd.grad(op(a, b).sin().sum(), (a, b), create_graph=True)
            return torch.autograd.grad(sum(grad.square().sum() for grad in grads), (a, b))

        return run(*inputs)

    inputs = randn(3, 1, dtype=torch.float64, grad=True), randn(4, dtype=torch.float64, grad=True)
    torch.testing.assert_close(penalty(ours), penalty(theirs))


@pytest.mark.parametrize("op", ["add", "multiply"])
@pytest.mark.parametrize("shapes", [((300, 40), (40,)), ((5, 1), (1, 7)), ((6, 7), (6, 7))])
def test_backward_launchers_accumulate_and_allocate_nothing(op, shapes):
    options = {"alpha": -2} if op == "add" else {}
    a, b = (randn(*shape, grad=True) for shape in shapes)
    y = getattr(torch, op)(a, b, **options)
    dy, workspace = torch.randn_like(y), kernels.Workspace()
    expected = torch.autograd.grad(y, (a, b), dy)
    launcher = getattr(kernels, f"{op}_backward")
    out = tuple(launcher(dy, a, b, workspace=workspace, **options))
    with only_kernels(), Operators() as operators:
        launcher(dy, a, b, out=out, accumulate=True, workspace=workspace, **options)
    assert not operators.allocated
    for found, single in zip(out, expected, strict=True):
        assert_accurate(found, 2 * single, 2 * single.double(), scale=2 * dy.abs().sum() / found.numel())
    assert launcher(dy, a, b, out=(None, out[1]), **options).input is None
    assert launcher(a.detach(), a, 3).other is None


@pytest.mark.parametrize("add", [kernels.add, tilewise.add])
def test_out(add):
    a, b = randn(4, 5), randn(5)
    expected = a + b
    for out in (torch.empty_like(a), a.new_empty(5, 4).T, a.new_empty(0), a.bfloat16(), a.double(), a):
        version = out._version
        with only_kernels(allow=["resize_"]):
            assert add(a, b, out=out) is out
        assert torch.equal(out, expected.to(out.dtype)) and out._version > version


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: tilewise.add(x, x[:, :3]), RuntimeError, r"\(4, 4\) and \(4, 3\) do not broadcast"),
        (lambda x: tilewise.add(x, "1"), TypeError, "other must be a Tensor or a number"),
        (lambda x: tilewise.add(x, x, alpha=None), TypeError, "alpha must be a number"),
        (lambda x: tilewise.add(x, x, alpha=True), RuntimeError, "Boolean alpha"),
        (lambda x: tilewise.add(x.int(), 1, alpha=0.5), RuntimeError, "must not be a floating point"),
        (lambda x: tilewise.add(x.char(), 1, alpha=300), RuntimeError, "overflow"),
        (lambda x: tilewise.add(x, x.to("meta")), RuntimeError, "same device"),
        (lambda x: tilewise.add(x, x, out=x.int()), RuntimeError, "can't be cast"),
        (lambda x: tilewise.add(x[0], 1, out=x[1:]), RuntimeError, "out has shape"),
        (lambda x: tilewise.add(x, x[0], out=x), RuntimeError, "overlaps other"),
        (lambda x: tilewise.multiply(x.T, 2, out=x), RuntimeError, "overlaps input"),
        (lambda x: tilewise.multiply(x.clone().requires_grad_(), 2, out=x), RuntimeError, "differentiation"),
        (lambda x: kernels.multiply_backward(x[0], x, x), RuntimeError, "grad_output has shape"),
        (lambda x: kernels.multiply_backward(x + 1, x, x, out=(x, None)), RuntimeError, "overlaps input"),
        (
            lambda x: kernels.add_backward(x + 1, x, 2, out=(None, x)),
            ValueError,
            "out.other is given, but must be None",
        ),
        (lambda x: kernels.sum_to(x, (3,)), RuntimeError, "does not broadcast"),
        (lambda x: kernels.sum_to(x, (4,), accumulate=True), ValueError, "needs out="),
    ],
)
def test_bad_input(call, error, message):
    x = randn(4, 4)
    before = x.clone()
    with pytest.raises(error, match=message):
        call(x)
    assert torch.equal(x, before)


def test_complex_tensors_take_the_reference():
    a, b = randn(3, 4, dtype=torch.complex64, grad=True), randn(4, grad=True)
    y = tilewise.multiply(a, b)
    dy = torch.randn_like(y)
    torch.testing.assert_close(y, a * b)
    torch.testing.assert_close(tuple(kernels.multiply_backward(dy, a, b)), torch.autograd.grad(y, (a, b), dy))


def test_a_cpu_scalar_goes_with_any_device():
    with compiling_for(H100) as launches:
        y = tilewise.multiply(torch.empty(8, device="meta"), torch.tensor(2.0))
        z = tilewise.add(torch.tensor(2.0, dtype=torch.float64), torch.empty(8, device="meta", dtype=torch.int32))
    assert names(launches) == ["multiply", "add"] and launches[0].arguments["b"] is None
    assert (y.dtype, z.dtype) == (torch.float32, torch.float64)


@needs_gpu
def test_a_cpu_scalar_gets_its_gradient():
    x, scale = randn(50), torch.tensor(2.0, requires_grad=True)
    tilewise.multiply(x, scale).sum().backward()
    torch.testing.assert_close(scale.grad, x.sum().cpu())


def test_offsets_beyond_32_bits(runs_kernels):
    rows = torch.empty(2**31 + 8, dtype=torch.bfloat16, device=DEVICE).as_strided((3, 8), (2**30, 1))
    rows.copy_(values(3, 8, dtype=torch.int8) // 8)
    assert torch.equal(kernels.add(rows, 1), rows + 1)
    assert torch.equal(kernels.sum_to(rows, (8,)), rows.sum(0))


def test_compiles_with_changing_batch_sizes():
    def run(add, multiply, x, gate):
        return multiply(add(multiply(x, gate), gate, alpha=2), 0.5)

    compiled = torch.compile(run, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows in (3, 5):
        inputs = randn(rows, 8), randn(8)
        leaves = [x.requires_grad_() for x in inputs]
        with recording() as launches:
            y = compiled(tilewise.add, tilewise.multiply, *leaves)
            grads = torch.autograd.grad(y.sum(), leaves)
        expected = run(torch.add, torch.mul, *leaves)
        torch.testing.assert_close((y, *grads), (expected, *torch.autograd.grad(expected.sum(), leaves)))
        assert set(names(launches)) == {"add", "multiply", "sum_to"}
