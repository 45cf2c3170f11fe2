"""float32 on tensor cores is as accurate as float32, over the whole exponent range."""

import math

import pytest
import torch

from helpers import DEVICE, names, needs_interpreter, randn
from tilewise import kernels
from tilewise.kernels.runtime import pinned, recording, target_of

PATHS = {"six": {"algorithm": "pointer", "precision": "six", "block_m": 64, "block_n": 64, "block_k": 32, "warps": 4}}
if target_of(randn(0)).has_tma:
    PATHS["three"] = {"algorithm": "halves"}
needs_three = pytest.mark.skipif("three" not in PATHS, reason="needs TMA")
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


@needs_three
@needs_interpreter
def test_the_guard_accepts_ordinary_data_and_repairs_only_what_it_must(small_card):
    def repaired(x, w):
        with pinned("matmul", algorithm="halves", splits=1), recording() as launches:
            assert units_off(x, w) < 2 * units_off(x, w, torch.nn.functional.linear) + 4
        assert names(launches) == ["measure", "split", "halves_matmul", "repair"]
        return launches[-1].work.multiplies / launches[-2].work.multiplies

    x, w = torch.nn.functional.gelu(5 * randn(256, 64)), randn(256, 64)
    x[::3], w[5], x[7] = 0, 0, x[7] * 1e-3
    assert repaired(x, w) == 0
    assert repaired(x, w * 0) == 0
    x[200] *= 1e-20
    assert repaired(x, w) == 1  # half of the tiles, at six products for three


def test_large_products_use_tensor_cores_by_default():
    with recording() as launches:
        kernels.linear(randn(128, 128), randn(128, 128))
    expected = "six" if target_of(randn(0)).has_fast_tensor_cores else "native"
    assert launches[0].arguments["PRECISION"] == expected


@pytest.mark.parametrize("algorithm", ["pointer", pytest.param("halves", marks=needs_three)])
def test_tf32_follows_the_flag_and_rounds(algorithm, tf32):
    x = torch.eye(64, device=DEVICE) * (1 + 2**-11 + 2**-13)  # truncation would give 1
    with pinned("matmul", algorithm=algorithm):
        assert torch.equal(kernels.linear(x, x.sign()), x.sign() * (1 + 2**-10))
        torch.set_float32_matmul_precision("highest")
        assert torch.equal(kernels.linear(x, x.sign()), x)
