"""Lazy zeros and ones in eager code: what stays free."""

import math

import pytest
import torch

import tilewise
from helpers import DEVICE, needs_interpreter, randn
from lazy_helpers import BOTH, Work, free, ones, zeros
from programs import Dense
from tilewise import is_one, is_zero, materialize
from tilewise.kernels.runtime import recording


@pytest.mark.parametrize("name", ["zeros", "ones"])
def test_factories_take_pytorchs_arguments(name):
    image = randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    calls = [
        (name, (2, 3), {"device": DEVICE}),
        (name, ([2, 0],), {"dtype": torch.int8}),
        (name, (), {"size": (), "requires_grad": True}),
        (name, (3,), {"dtype": torch.complex64}),
        (f"{name}_like", (image,), {}),
        (f"{name}_like", (image[:, :, ::2],), {"dtype": torch.bool}),
        (f"{name}_like", (image,), {"memory_format": torch.contiguous_format, "requires_grad": True, "device": "cpu"}),
    ]
    for function, args, options in calls:
        with free():
            lazy = getattr(tilewise, function)(*args, **options)
        dense = getattr(torch, function)(*args, **options)
        assert (is_zero(lazy), is_one(lazy), lazy.requires_grad) == (
            name == "zeros",
            name == "ones",
            dense.requires_grad,
        )
        torch.testing.assert_close(materialize(lazy), dense, check_stride=True)
    assert not is_zero(torch.zeros(1)) and not is_one(1) and materialize(image) is image


def test_size_is_no_object():
    huge = zeros(2**24, 2**24)
    assert is_one(huge.T[5] * 3 + ones(2**24, 1))


def test_bad_arguments():
    with pytest.raises(RuntimeError, match="negative"):
        zeros(-1)
    with pytest.raises(RuntimeError, match="floating point"):
        ones(2, dtype=torch.int32, requires_grad=True)
    with pytest.raises(TypeError):
        tilewise.zeros_like([1, 2])
    with pytest.raises(TypeError):
        tilewise.ones_like(randn(2), shape=3)
    with pytest.raises(TypeError, match="expected a Tensor"):
        materialize(0)


@BOTH
def test_what_stays_lazy_broadcasts_and_promotes(n):
    x, z, o = randn(3, 1, dtype=torch.float16), zeros(4, dtype=torch.float64), ones(2, 1, 1, dtype=torch.int32)
    cases = [("multiply", z, x, 0), ("multiply", x, z, 0), ("multiply", z, 2.5, 0), ("multiply", o, z, 0)]
    cases += [("add", z, z, 0), ("add", z, o, 1), ("add", o, z, 1), ("multiply", o, o, 1), ("add", o, 0.0, 1)]
    for op, a, b, value in cases:
        with free():
            y = getattr(n, op)(a, b)
        assert is_one(y) if value else is_zero(y)
        dense = [materialize(t.clone()) if isinstance(t, torch.Tensor) else t for t in (a, b)]
        torch.testing.assert_close(materialize(y), getattr(torch, op)(*dense), check_stride=True)
    assert is_zero(z) and is_one(o)


@BOTH
def test_an_identity_is_one_copy_and_no_alias(n):
    x, z, o = randn(3, 4), zeros(4), ones(3, 4)
    for op, a, b in ((n.add, x, z), (n.add, z, x), (n.multiply, x, o), (n.multiply, o, x)):
        with Work() as work, recording() as launches:
            y = op(a, b)
        assert (work.allocated, launches) == ([x.nbytes], []) and work.writes in (["copy_"], ["clone"])
        assert type(y) is torch.Tensor and torch.equal(y, x) and not torch.equal(y.add_(1), x)
    assert is_zero(z) and is_one(o)


def test_identities_in_place_launch_nothing():
    x, z, o = randn(3, 4), zeros(3, 4), ones(4)
    with free():
        x += z
        x *= o
        z *= x
        z += z
        o *= o
    assert is_zero(z) and is_one(o)


@needs_interpreter
@BOTH
def test_adding_one_reads_only_the_other_operand(n):
    x, o = randn(3, 4), ones(3, 4)
    with Work() as work, recording() as launches:
        y = n.add(o, x)
    assert [launch.work.bytes_loaded for launch in launches] == work.allocated == [x.nbytes]
    assert is_one(o) and torch.equal(y, x + 1)


@BOTH
@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.float16, torch.complex64])
def test_every_mix_of_operands(n, dtype):
    x = randn(2, 3).gt(0).to(dtype)

    def results(n):
        terms = [x, x.flip(0).T.contiguous().T, 300, 0.5, True]
        terms += [n.zeros(3, dtype=dtype, device=DEVICE), n.ones(2, 1, dtype=dtype, device=DEVICE)]
        terms += [n.zeros((), dtype=torch.float64, device=DEVICE), n.ones_like(x, dtype=torch.float32)]
        pairs = [pair for lazy in terms[5:] for other in terms for pair in ((lazy, other), (other, lazy))]
        return [y for a, b in pairs for y in (n.add(a, b), n.add(a, b, alpha=3), n.multiply(a, b))]

    torch.testing.assert_close(list(map(materialize, results(n))), results(Dense), check_stride=True)


@BOTH
def test_zero_is_structural_and_the_number_zero_is_not(n):
    x = torch.tensor([math.inf, math.nan, 1], device=DEVICE)
    assert n.multiply(x, zeros(3)).tolist() == n.multiply(zeros(3), math.inf).tolist() == [0, 0, 0]
    assert x.clone().mul_(zeros(3)).tolist() == [0, 0, 0]
    assert n.multiply(x, n.multiply(ones(3), 0)).isnan().tolist() == [True, True, False]


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x + zeros(5),
        lambda x: x[0].add_(zeros(3, 4)),
        lambda x: x.int().mul_(ones(4)),
        lambda x: x[0].expand(3, 4).add_(zeros(4)),
        lambda x: x.requires_grad_().add_(zeros(4)),
        lambda x: x * tilewise.ones(4, device="meta"),
        lambda x: torch.add(x.int(), zeros(4, dtype=torch.int32), alpha=0.5),
        lambda x: zeros(4).view(5),
        lambda x: x @ zeros(3, 4),
        lambda x: x @ zeros(4, 3, dtype=torch.float64),
        lambda x: torch.addmm(x, x, zeros(4, 3)),
        lambda x: torch.conv1d(zeros(1, 2, 9), x[None]),
        lambda x: torch.conv1d(zeros(1, 3, 2), x[None]),
        lambda x: torch.conv1d(zeros(1, 3, 9), x[None], x[0]),
    ],
)
def test_what_pytorch_refuses_is_refused(call):
    with pytest.raises(RuntimeError):
        call(randn(3, 4))


nnf = torch.nn.functional
# A function, its operands' shapes, and whether the last is added to the product.
PRODUCTS = {
    "linear": (nnf.linear, [(3, 4), (5, 4)], False),
    "linear of a batch": (nnf.linear, [(2, 3, 4), (5, 4), (5,)], True),
    "linear of a vector": (nnf.linear, [(4,), (5, 4), (5,)], True),
    "matmul": (torch.matmul, [(2, 1, 3, 4), (5, 4, 2)], False),
    "matrix and vector": (torch.matmul, [(3, 4), (4,)], False),
    "dot": (torch.matmul, [(4,), (4,)], False),
    "einsum": (lambda a, b: torch.einsum("bij,bkj->bik", a, b), [(2, 3, 4), (2, 5, 4)], False),
    "baddbmm": (lambda a, b, c: torch.baddbmm(c, a, b, alpha=2), [(2, 3, 4), (2, 4, 5), (3, 1)], True),
    "conv1d": (nnf.conv1d, [(2, 3, 7), (4, 3, 2)], False),
    "conv2d": (
        lambda *args: nnf.conv2d(*args, stride=2, padding=1, groups=2),
        [(2, 4, 7, 6), (6, 2, 3, 3), (6,)],
        True,
    ),
    "conv_transpose3d": (
        lambda *args: nnf.conv_transpose3d(*args, stride=2),
        [(1, 2, 3, 3, 3), (2, 4, 2, 2, 2)],
        False,
    ),
}


@pytest.mark.parametrize("position", [0, 1])
@pytest.mark.parametrize(("function", "shapes", "biased"), PRODUCTS.values(), ids=PRODUCTS)
def test_a_product_with_a_zero_is_not_computed(function, shapes, biased, position):
    dense = [randn(*shape, grad=True) for shape in shapes]
    dense[position] = torch.zeros_like(dense[position], requires_grad=True)
    lazy = [tilewise.zeros_like(x, requires_grad=True) if i == position else x for i, x in enumerate(dense)]
    with Work() as work:
        y = function(*lazy)
    assert not work.computing and is_zero(lazy[position]) and is_zero(y) != biased
    expected = function(*dense)
    dy = torch.randn_like(expected)
    torch.testing.assert_close(torch.autograd.grad(y, lazy, dy), torch.autograd.grad(expected, dense, dy))
    torch.testing.assert_close(materialize(y), expected, check_stride=True)


@pytest.mark.parametrize(
    ("function", "shapes"), [(nnf.linear, [(3, 4), (5, 4)]), (nnf.conv2d, [(2, 3, 5, 5), (4, 3, 3, 3)])]
)
def test_the_weight_gradient_at_a_zero_input_is_not_computed(function, shapes):
    weight = randn(*shapes[1], grad=True)
    y = function(zeros(shapes[0]), weight)
    dy = torch.randn_like(y)
    with Work() as work:
        y.backward(dy)
    assert not work.computing and type(weight.grad) is torch.Tensor and not weight.grad.any()


def test_a_product_with_a_zero_follows_autocast_and_channels_last():
    x, weight = randn(2, 4, 5, 5).to(memory_format=torch.channels_last), randn(8, 4, 3, 3)
    with torch.autocast(DEVICE, torch.bfloat16):
        y, expected = nnf.conv2d(tilewise.zeros_like(x), weight), nnf.conv2d(torch.zeros_like(x), weight)
    assert is_zero(y)
    torch.testing.assert_close(materialize(y), expected, check_stride=True)
