"""Products and convolutions from outside, pins, and products that need not run."""

import pytest
import torch
import torch.nn.functional as TF
import triton
import triton.language as tl
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import tilewise
from helpers import DEVICE, Operators, names, randn
from tilewise import nn
from tilewise.kernels import finish
from tilewise.kernels.runtime import TARGETS, pinned, recording, use_target
from tilewise.kernels.runtime.algorithms import ROLES
from tilewise.nn import functional as F


def with_gradients(function, *inputs):
    y = function(*inputs)
    return y, *torch.autograd.grad(y, inputs, torch.ones_like(y).cumsum(-1).sin())


def test_a_user_s_product_runs_forward_and_backward():
    shapes = []

    def mine(a, b, out):
        shapes.append((*a.shape, b.shape[1]))
        torch.mm(2 * a, b, out=out)

    tilewise.register_algorithm("matmul", "mine", mine)
    inputs = x, w, b, r = [randn(*shape, grad=True) for shape in [(5, 7), (9, 7), (9,), (5, 9)]]
    z = 2 * x @ w.T + b + r
    expected = TF.gelu(z), *torch.autograd.grad(TF.gelu(z), inputs, torch.ones_like(z).cumsum(-1).sin())
    with pinned("matmul", algorithm="mine"):
        for _ in range(4):
            found = with_gradients(lambda x, w, b, r: F.linear(x, w, b, activation="gelu", residual=r), *inputs)
            assert_close(found, expected)
        assert sorted(shapes[:3]) == [(5, 7, 9), (5, 9, 7), (9, 5, 7)]
        tilewise.register_algorithm("matmul", "mine", lambda a, b, out: out.zero_())
        assert not F.linear(x, w).any()


def test_a_product_knows_its_role_and_may_leave_some_to_our_kernels():
    seen = []

    def mine(a, b, out, *, role):
        seen.append((role, *out.shape))
        return NotImplemented if role == "input gradient" else torch.mm(a, b, out=out)

    def loss(x, w):
        return F.linear_cross_entropy(x, w, torch.tensor([0, -100, 8, 3, -100], device=DEVICE))

    inputs = randn(5, 7, grad=True), randn(9, 7, grad=True)
    every = {("forward", 5, 9), ("input gradient", 5, 7), ("weight gradient", 9, 7)}
    for function in (F.linear, loss):
        expected = with_gradients(lambda *x, f=function: f(*x).reshape(-1), *inputs)
        for roles, ours in [(ROLES, 1), (["weight gradient"], 2 + (function is loss))]:
            seen.clear()
            tilewise.register_algorithm("matmul", "mine", mine, roles=roles)
            with pinned("matmul", algorithm="mine"), recording() as launches:
                assert_close(with_gradients(lambda *x, f=function: f(*x).reshape(-1), *inputs), expected)
            assert set(seen) == {product for product in every if product[0] in roles}
            assert sum("matmul" in name for name in names(launches)) == ours


def test_a_convolution_s_products_are_not_a_linear_layer_s():
    seen = set()
    tilewise.register_algorithm("matmul", "mine", lambda a, b, out, *, role: seen.add(role) or NotImplemented)
    with pinned("matmul", algorithm="mine"):
        inputs = randn(2, 4, 6, grad=True), randn(5, 4, 3, grad=True)
        with_gradients(lambda x, w: F.conv1d(x, w, algorithm="im2col"), *inputs)
    assert seen == {"convolution"}


@triton.jit
def small_product_kernel(a_ptr, b_ptr, M, N, K, epilogue, FORWARD: tl.constexpr, DERIVATIVE: tl.constexpr):
    rows, cols = tl.arange(0, 32)[:, None], tl.arange(0, 32)[None, :]
    a = tl.load(a_ptr + rows * K + cols, (rows < M) & (cols < K), other=0)
    b = tl.load(b_ptr + rows * N + cols, (rows < K) & (cols < N), other=0)
    sums = tl.dot(a, b, input_precision="ieee")
    finish(sums, tl.arange(0, 32), tl.arange(0, 32) < M, 0, N, epilogue, FORWARD, DERIVATIVE)


def test_a_user_s_kernel_runs_our_epilogue_forward_and_backward():
    def mine(a, b, *, epilogue):
        small_product_kernel[(1,)](a.contiguous(), b.contiguous(), len(a), b.shape[1], len(b), **epilogue.arguments())

    tilewise.register_algorithm("matmul", "mine", mine, replays=True)
    layers = nn.Linear(7, 9, bias=False), nn.GELU(), nn.Linear(9, 7, bias=False)
    model, x = nn.Residual(nn.Sequential(*layers)).to(DEVICE), randn(2, 5, 7, grad=True)
    with tilewise.disabled():
        expected = with_gradients(lambda *_: model(x), x, *model.parameters())
    with pinned("matmul", algorithm="mine"):
        with recording() as launches:
            with_gradients(lambda *_: model(x), x, *model.parameters())
        assert names(launches) == ["small_product"] * 6
        for _ in range(3):
            assert_close(with_gradients(lambda *_: model(x), x, *model.parameters()), expected)


def test_an_algorithm_gets_only_the_keywords_that_it_must_have():
    tilewise.register_algorithm("matmul", "mine", lambda a, b, out, *, epilogue=2: torch.mm(epilogue * a, b, out=out))
    x = randn(4, 4)
    with pinned("matmul", algorithm="mine"):
        assert_close(F.linear(x, x), 2 * x @ x.T)
    with pytest.raises(TypeError, match="asks for bias=, but can only get: role, epilogue, workspace"):
        tilewise.register_algorithm("matmul", "mine", lambda a, b, out, *, bias: None)
    for family, role in [("matmul", "backward"), ("convolution", "forward")]:
        with pytest.raises(ValueError, match="roles"):
            tilewise.register_algorithm(family, "mine", print, roles=[role])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_pytorch_s_product_under_an_mlp(dtype):
    model, x = nn.Sequential(nn.Linear(7, 9), nn.GELU(), nn.Linear(9, 4)).to(DEVICE, dtype), randn(2, 5, 7, dtype=dtype)
    expected = with_gradients(lambda *_: model(x), *model.parameters())
    with pinned("matmul", algorithm="pytorch"), recording() as launches, Operators() as operators:
        found = with_gradients(lambda *_: model(x), *model.parameters())
    assert (operators.computing.count("addmm"), operators.computing.count("mm")) == (1, 4)  # a plain bias is fused
    assert not any("matmul" in name for name in names(launches))
    assert_close(found, expected, **({"rtol": 0.03, "atol": 0.03} if dtype == torch.bfloat16 else {}))


def test_below_sm_80_pytorch_runs_a_16_bit_product():
    x = randn(16, 16, dtype=torch.float16)
    with use_target(TARGETS["sm_75"]), Operators() as operators:
        y = F.linear(x, x, activation="relu")
        F.conv1d(x[None], x[..., None].expand(16, 16, 3))
    assert operators.computing == ["mm", "convolution"]
    assert_close(y, (x @ x.T).relu())


def _mine(x, weight, out, stride, padding, dilation, groups):
    assert x.is_contiguous() and weight.is_contiguous() and out.is_contiguous()
    out.copy_(torch.convolution(x, weight, None, stride, padding, dilation, False, [0] * len(stride), groups))


@given(st.data())
def test_any_convolution_by_an_algorithm_from_outside(data):
    tilewise.register_algorithm("convolution", "mine", _mine)
    rank, groups = data.draw(st.integers(1, 2)), data.draw(st.integers(1, 2))
    transposed, algorithm = data.draw(st.booleans()), data.draw(st.sampled_from(["mine", "pytorch"]))

    def each(low, high):
        return tuple(data.draw(st.integers(low, high)) for _ in range(rank))

    options = {"stride": each(1, 3), "padding": each(0, 2), "dilation": each(1, 2), "groups": groups}
    if transposed:
        options["output_padding"] = tuple(data.draw(st.integers(0, stride - 1)) for stride in options["stride"])
    channels = (2 * groups, 3) if transposed else (3 * groups, 2)
    shapes = (2, 2 * groups, *each(5, 5)), (*channels, *each(1, 3)), (3 * groups,)
    inputs = [randn(*shape, dtype=torch.float64, grad=True) for shape in shapes]
    name = f"conv{'_transpose' * transposed}{rank}d"
    expected = with_gradients(lambda *x: getattr(TF, name)(*x, **options).relu(), *inputs)
    with pinned("convolution", algorithm=algorithm):
        with recording() as launches:
            with_gradients(lambda *x: getattr(F, name)(*x, **options, activation="relu"), *inputs)
        assert not any("conv" in name or "matmul" in name for name in names(launches))
        for _ in range(3):
            assert_close(
                with_gradients(lambda *x: getattr(F, name)(*x, **options, activation="relu"), *inputs), expected
            )


def test_a_convolution_that_is_declined_runs_on_ours():
    tilewise.register_algorithm("convolution", "declines", lambda *_: NotImplemented)
    inputs = randn(2, 4, 6, dtype=torch.float64, grad=True), randn(5, 4, 3, dtype=torch.float64, grad=True)
    with recording() as launches:
        found = with_gradients(lambda x, w: F.conv1d(x, w, algorithm="declines"), *inputs)
    assert launches
    assert_close(found, with_gradients(TF.conv1d, *inputs))


def test_an_algorithm_must_write_into_out():
    tilewise.register_algorithm("matmul", "returns", lambda a, b, out: a @ b)
    with pinned("matmul", algorithm="returns"), pytest.raises(TypeError, match="write into out"):
        F.linear(randn(2, 3), randn(4, 3))
    with pytest.raises(ValueError, match="built-in"):
        tilewise.register_algorithm("matmul", "pointer", torch.mm)


@pytest.mark.parametrize(
    ("family", "fields", "message"),
    [
        ("matmull", {"algorithm": "pointer"}, "Did you mean 'matmul'"),
        ("sliding", {"warp": 4}, "the field 'warp' does not exist"),
        ("matmul", {"algorithm": "pointr"}, "Did you mean 'pointer'"),
        ("convolution", {"algorithm": "drect"}, "Did you mean 'direct'"),
    ],
)
def test_a_pin_that_would_do_nothing_is_refused(family, fields, message):
    with pytest.raises(ValueError, match=message):
        pinned(family, **fields)


def test_a_pinned_convolution_algorithm_runs():
    x, w = randn(2, 16, 6, 6), randn(16, 16, 3, 3)
    with recording() as named:
        F.conv2d(x, w, algorithm="direct")
    with recording() as usual:
        F.conv2d(x, w)
    with pinned("convolution", algorithm="direct"), recording() as launches:
        F.conv2d(x, w)
    assert names(launches) == names(named) != names(usual)


@pytest.mark.parametrize(
    ("name", "shape", "weight"),
    [("linear", (5, 7), (6, 7)), ("conv2d", (2, 4, 5, 5), (6, 4, 3, 3)), ("conv_transpose1d", (2, 4, 5), (4, 6, 2))],
)
def test_the_product_of_a_zero_launches_no_product(name, shape, weight):
    zero, w, b = tilewise.zeros(*shape, device=DEVICE), randn(*weight, grad=True), randn(6, grad=True)
    assert tilewise.is_zero(getattr(F, name)(zero, w))
    with recording() as launches:
        found = with_gradients(lambda w, b: getattr(F, name)(zero, w, b, activation="tanh"), w, b)
    assert set(names(launches)) <= {"activate", "activate_backward", "sum_to", "add"}
    assert tilewise.is_zero(zero) and tilewise.is_zero(found[1])
    plain = torch.zeros(shape, device=DEVICE)
    assert_close(
        tuple(map(tilewise.materialize, found)),
        with_gradients(lambda w, b: getattr(TF, name)(plain, w, b).tanh(), w, b),
    )
