"""float32 on tensor cores is as accurate as float32, over the whole exponent range."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import DEVICE, LAYOUTS, assert_accurate, randn, reversed_dims
from tilewise import kernels
from tilewise.kernels.runtime import pinned, recording, target_of

PATHS = {
    "bf16x6": {"algorithm": "pointer", "precision": "bf16x6", "block_m": 64, "block_n": 64, "block_k": 32, "warps": 4}
}
if target_of(randn(0)).has_tma:
    PATHS["fp16x3"] = {"algorithm": "halves"}
needs_tma = pytest.mark.skipif("fp16x3" not in PATHS, reason="needs TMA")
M, N, K = 70, 50, 96


@pytest.fixture(params=PATHS)
def path(request):
    with pinned("matmul", **PATHS[request.param]):
        yield


@pytest.fixture
def tf32():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


def units_off(x, w, linear=kernels.linear):
    """The largest error of any entry, in rounding units of its own sum of absolute terms."""
    exact, terms = x.double() @ w.double().T, x.double().abs() @ w.double().abs().T
    return float(((linear(x, w) - exact).abs() / (terms * 2**-24 + 2**-149 * x.shape[1])).max())


def scales(low, high, count):
    return 2.0 ** torch.linspace(low, high, count, device=DEVICE).round()


@pytest.mark.parametrize(("a", "b"), [(0, 0), (-120, 100), (-140, 120), (120, -120), (55, 60), (-70, -65), (30, -149)])
def test_scaled_operands(path, a, b):
    assert units_off(randn(M, K) * 2.0**a, randn(N, K) * 2.0**b) < 4


@pytest.mark.parametrize("span", [8, 20, 60])
def test_rows_of_very_different_sizes(path, span):
    assert units_off(randn(M, K) * scales(-span, span, M)[:, None], randn(N, K) * scales(-span, span, N)[:, None]) < 4


@pytest.mark.parametrize("span", [8, 20, 120])
def test_small_values_that_meet_large_ones(path, span):
    assert units_off(randn(M, K) * scales(-span, span, K), randn(N, K) * scales(span, -span, K)) < 4


def test_a_huge_value_that_meets_a_zero(path):
    x, w = randn(M, K), randn(N, K)
    x[:, 0], w[:, 0] = 1e30, 0
    assert units_off(x, w) < 4


def test_the_largest_floats_stay_finite(path):
    x = torch.eye(K, device=DEVICE)[:M] * torch.finfo(torch.float32).max
    assert torch.equal(kernels.linear(x, torch.eye(K, device=DEVICE)), x)


@pytest.mark.parametrize("special", [math.inf, -math.inf, math.nan])
def test_inf_and_nan(path, special):
    x, w = randn(M, K), randn(N, K)
    x[3, 5], w[7, 5], w[9, 5], w[11, 40] = special, 0, math.inf, special
    torch.testing.assert_close(kernels.linear(x, w), (x[:, None] * w).sum(2), equal_nan=True, atol=1e-4, rtol=0)


@pytest.mark.parametrize("layout", [torch.clone, reversed_dims])
def test_small_entries_beside_large_ones(path, layout):
    x, order = torch.sigmoid(12 * randn(M, K)), torch.randperm(K, device=DEVICE)
    found = kernels.linear(layout(x), layout(torch.eye(K, device=DEVICE)[order]))
    torch.testing.assert_close(found, x[:, order], rtol=2**-22, atol=0)


@needs_tma
@given(random=st.randoms(use_true_random=True))
def test_every_entry_is_accurate_for_any_spread_and_sparsity(random):
    m, n, k = (random.choice([17, 64, 150]) for _ in range(3))

    def operand(rows):
        sizes = 2 ** (random.choice([0, 4, 12]) * randn(rows, k) + random.choice([0, 8]) * randn(rows, 1))
        values = randn(rows, k).sign() * sizes.clamp(max=2.0**55) * (randn(rows, k) > random.choice([-9, 0, 2]))
        return random.choice(LAYOUTS)(values.abs() if random.random() < 0.3 else values)

    x, w = operand(m), operand(n)
    with pinned("matmul", algorithm="halves", splits=random.choice([1, 2])):
        assert units_off(x, w) < 2 * units_off(x, w, torch.nn.functional.linear) + 12  # the split rounds three times


def repaired_tiles(x, w, splits=1):
    """How many tiles of 128 x 128 the guard rejects."""
    with pinned("matmul", algorithm="halves", splits=splits), recording() as launches:
        assert units_off(x, w) < 2 * units_off(x, w, torch.nn.functional.linear) + 4
    (product,) = (launch for launch in launches if launch.name == "halves_matmul_kernel")
    return int(product.arguments["rejected_ptr"][0].sum())


@needs_tma
@pytest.mark.parametrize("layout", [torch.clone, reversed_dims])
def test_the_guard_accepts_ordinary_data_and_repairs_only_what_it_must(small_card, layout):
    x, w = layout(torch.nn.functional.gelu(5 * randn(256, 64))), layout(randn(256, 64))
    x[::3], w[5], x[7], w[9] = 0, 0, x[7] * 1e-20, w[9] * 1e10
    assert repaired_tiles(x, w) == 0
    assert repaired_tiles(x, w * 0) == 0
    x[200, 0], w[3, 0] = 1e12, 0  # one entry holds only what the split has lost
    assert repaired_tiles(x, w) == 1


@needs_tma
def test_the_gradient_of_a_vocabulary_stays_on_the_fast_path():
    """Probabilities span more than float16 does, along the tokens and along the vocabulary."""
    dy = (3 * randn(128, 512) - 60 * torch.rand(512, device=DEVICE)).softmax(1)
    assert repaired_tiles(dy, randn(512, 128).T, splits=2) == 0
    assert repaired_tiles(dy.T, randn(128, 128).T) == 0


@needs_tma
@pytest.mark.parametrize("depth", [64, 256])
def test_positive_data_with_heavy_tails(depth):
    """Tensor cores cut off the small terms beside a large one, and here those errors would all have one sign."""
    x, w = ((2 * randn(128, depth)).exp() for _ in range(2))
    assert repaired_tiles(x, w) == repaired_tiles(-x, w) == 1
    assert repaired_tiles(torch.rand_like(x), torch.rand_like(w)) == 0
    for rows in x.split(32):
        with pinned("matmul", algorithm="halves"):
            assert_accurate(kernels.linear(rows, w), rows @ w.T, rows.double() @ w.double().T)


@pytest.mark.parametrize(("family", "precision"), [("matmul", "six"), ("matmul", "three"), ("implicit", "fp16x3")])
def test_a_pinned_precision_must_exist(family, precision):
    with pytest.raises(ValueError, match=r"does not exist.* There are: native, tf32, bf16x6"):
        pinned(family, precision=precision)


def test_large_products_use_tensor_cores_by_default():
    with recording() as launches:
        kernels.linear(randn(128, 128), randn(128, 128))
    expected = "bf16x6" if target_of(randn(0)).has_fast_tensor_cores else "native"
    assert launches[0].arguments["PRECISION"] == expected


@pytest.mark.parametrize("algorithm", ["pointer", pytest.param("halves", marks=needs_tma)])
def test_tf32_follows_the_flag_and_rounds(algorithm, tf32):
    x = torch.eye(64, device=DEVICE) * (1 + 2**-11 + 2**-13)  # truncation would give 1
    with pinned("matmul", algorithm=algorithm):
        assert torch.equal(kernels.linear(x, x.sign()), x.sign() * (1 + 2**-10))
        torch.set_float32_matmul_precision("highest")
        assert torch.equal(kernels.linear(x, x.sign()), x)


@needs_tma
def test_tf32_keeps_small_entries(tf32):
    x = torch.sigmoid(12 * randn(M, K))
    with pinned("matmul", algorithm="halves"):
        torch.testing.assert_close(kernels.linear(x, torch.eye(K, device=DEVICE)), x, rtol=2**-11, atol=0)
