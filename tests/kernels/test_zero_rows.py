"""Skipping the zero rows of a gradient gives the dense answer, for less work."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import DEVICE, assert_accurate, compare, linear_reference, names, needs_interpreter, randn
from tilewise import activations, kernels
from tilewise.kernels.runtime import H100, compiling_for, pinned, recording, target_of, use_target
from tilewise.nn import functional as F

KERNELS = [("pointer", torch.bfloat16), ("pointer", torch.float32)]
if target_of(randn(0)).has_tma:
    KERNELS += [("persistent", torch.bfloat16), ("halves", torch.float32)]


def with_zero_rows(dy, share):
    dy[torch.randperm(len(dy))[: round(share * len(dy))]] = 0
    return dy


def check(x, w, b, dy, activation, algorithm, splits=1):
    def reference(activation):
        return lambda x, w, b: linear_reference(x, w, b, None, activation)

    def ours(x, w, b):
        return F.linear(x, w, b, activation=activation)

    with pinned("zero_rows", scan=True, most=len(x) - 10), pinned("matmul", algorithm=algorithm, splits=splits):
        launches = compare(ours, reference(activation), x, w, b, terms=reference(None), grad_output=dy)
    assert "compact" in names(launches)
    return launches


@pytest.mark.core(algorithm="pointer", dtype=torch.bfloat16, share=0.3)
@pytest.mark.core(algorithm="persistent", share=0.6)
@pytest.mark.parametrize(("share", "splits"), [(0, 1), (0.3, 1), (0.6, 2), (1, 1)])
@pytest.mark.parametrize(("algorithm", "dtype"), KERNELS)
def test_every_kernel(algorithm, dtype, share, splits, small_card):
    x, w, b = randn(200, 40, dtype=dtype), randn(72, 40, dtype=dtype), randn(72, dtype=dtype)
    dy = with_zero_rows(randn(200, 72, dtype=dtype), share)
    launched = names(check(x, w, b, dy, activations.relu, algorithm, splits))
    assert ("copy_and_scan" if algorithm != "pointer" else "scan") in launched


@pytest.mark.skipif(len(KERNELS) == 2, reason="needs TMA")
@pytest.mark.core(share=0.8)
@pytest.mark.parametrize(("share", "slices"), [(0, None), (0.1, 1), (0.6, 2), (0.8, 4)])
def test_the_reduction_is_cut_to_fill_the_card_with_the_rows_that_are_left(share, slices, runs_kernels):
    x, w, b = (randn(*shape, dtype=torch.bfloat16) for shape in ((400, 88), (1027, 88), (1027,)))
    dy = with_zero_rows(randn(400, 1027, dtype=x.dtype), share)
    with use_target(H100._replace(sm_count=4)), pinned("matmul", block_m=128, block_n=96, resident=1):
        launches = check(x, w, b, dy, None, "persistent")
    assert names(launches)[-6:] == ["scan", "compact", "realign", *["persistent_matmul"] * 2, "add_slices"]
    assert slices is None or launches[-1].arguments["slices_ptr"] == slices


@pytest.mark.skipif(len(KERNELS) == 2, reason="needs TMA")
@pytest.mark.parametrize(("height", "width"), [(256, 192), (128, 288)])
def test_the_largest_tiles_are_halved_for_the_rows_that_are_left(height, width, runs_kernels):
    x, w, b = (randn(*shape, dtype=torch.bfloat16) for shape in ((400, 200), (1032, 200), (1032,)))
    dy = with_zero_rows(randn(400, 1032, dtype=x.dtype), 0.6)
    with use_target(H100._replace(sm_count=8)), pinned("matmul", block_m=height, block_n=width):
        launches = check(x, w, b, dy, None, "persistent")
    assert launches[-1].arguments["slices_ptr"] == 2


@settings(max_examples=8)
@given(st.sampled_from(KERNELS), st.randoms(use_true_random=True))
def test_any_gradients_of_any_layer_accumulate(kernel, random):
    algorithm, dtype = kernel
    M, N, K = random.choice([20, 140]), random.choice([24, 259, 1024]), random.choice([8, 100, 263])
    x, w = randn(M, K, dtype=dtype), randn(N, K, dtype=dtype)
    dy = with_zero_rows(randn(M, N, dtype=dtype), random.choice([0, 0.1, 0.5, 0.95, 1]))
    before = [randn(*shape, dtype=dtype) if random.random() < 0.8 else None for shape in ((M, K), (N, K), (N,))]
    grads = [None if grad is None else grad.clone() for grad in before]
    tile = {"algorithm": algorithm, "splits": random.choice([1, 1, 3])}
    if algorithm == "persistent":
        tile |= {"block_n": random.choice([96, 128, 192])}
    with use_target(target_of(x)._replace(sm_count=3)), pinned("zero_rows", scan=True), pinned("matmul", **tile):
        kernels.linear_backward(dy, x, w, out=grads, accumulate=True)
    exact = dy.double() @ w.double(), dy.double().T @ x.double(), dy.double().sum(0)
    for grad, start, added, theirs in zip(grads, before, exact, (dy @ w, dy.T @ x, dy.sum(0)), strict=True):
        if grad is not None:
            assert_accurate(grad, start + theirs, start.double() + added)


@settings(max_examples=16)
@given(st.sampled_from(KERNELS), st.sampled_from([math.inf, math.nan]), st.randoms(use_true_random=False))
def test_inf_and_nan_land_where_dense_puts_them(kernel, special, random):
    algorithm, dtype = kernel
    x, w = randn(36, 11, dtype=dtype), randn(13, 11, dtype=dtype)
    dy = with_zero_rows(randn(36, 13, dtype=dtype), 0.7)
    for tensor in random.sample([x, w, dy], random.randint(1, 2)):
        tensor[random.randrange(len(tensor)), random.randrange(11)] = special
    check(x, w, None, dy, None, algorithm)


def test_the_gradient_may_be_the_weight(runs_kernels):
    x, w = randn(259, 259, dtype=torch.bfloat16), with_zero_rows(randn(259, 259, dtype=torch.bfloat16), 0.5)
    workspace, dx = kernels.Workspace(), torch.empty_like(x)
    workspace.reserve(2**20, x.device).fill_(255)
    with pinned("zero_rows", scan=True), pinned("matmul", repack=True):
        kernels.linear_backward(w, x, w, out=(dx, None, None), workspace=workspace)
    assert_accurate(dx, w @ w, w.double() @ w.double())


@pytest.mark.parametrize("width", [1100, 1101])
def test_a_row_with_one_nonzero_in_any_column_is_kept(width, runs_kernels):
    columns = [*range(4), *range(56, 72), *range(width - 24, width)]
    dy = torch.zeros(3 * len(columns), width, dtype=torch.bfloat16, device=DEVICE)
    dy[range(0, len(dy), 3), columns] = 1e-30
    x, w = randn(len(dy), 8, dtype=dy.dtype), randn(width, 8, dtype=dy.dtype)
    dx = torch.empty_like(x)
    with pinned("zero_rows", scan=True), recording() as launches:
        kernels.linear_backward(dy, x, w, out=(dx, None, None))
    torch.testing.assert_close(dx, dy @ w, atol=0, rtol=1e-2)
    assert launches[0].arguments["count_ptr"].tolist() == [len(columns), 0]


def test_accumulating_and_replaying_as_the_zero_rows_move(runs_kernels):
    x, w = randn(40, 8), randn(12, 8)
    grads, expected = ([torch.zeros_like(t) for t in (x, w, w[:, 0])] for _ in range(2))
    workspace = kernels.Workspace()
    with pinned("zero_rows", scan=True):
        for share in (0.5, 0, 0.9, 0.2):
            dy = with_zero_rows(randn(40, 12), share)
            kernels.linear_backward(dy, x, w, out=grads, accumulate=True, workspace=workspace)
            expected = [a + b for a, b in zip(expected, (dy @ w, dy.T @ x, dy.sum(0)), strict=True)]
    torch.testing.assert_close(grads, expected)


@pytest.mark.parametrize(
    ("sizes", "dtype", "scans"),
    [
        ((64, 32, 32), torch.float32, False),
        ((4096, 768, 768), torch.float32, True),
        ((4096, 768, 768), torch.bfloat16, False),
        ((4096, 3072, 768), torch.bfloat16, True),
        ((100352, 384, 96), torch.bfloat16, False),
    ],
)
def test_only_layers_that_can_gain_are_scanned(sizes, dtype, scans):
    M, N, K = sizes
    with compiling_for(H100) as launches:
        kernels.linear_backward(*(torch.empty(shape, dtype=dtype, device="meta") for shape in ((M, N), (M, K), (N, K))))
    assert ("scan" in names(launches)) == scans


@needs_interpreter
@pytest.mark.parametrize(("share", "most"), [(0.5, 0.58), (0.9, 0.2)])
def test_the_work_saved(share, most):
    x, w, dy = (randn(rows, 256, dtype=torch.bfloat16) for rows in (2048, 256, 2048))
    with pinned("matmul", algorithm="persistent", splits=1), pinned("zero_rows", scan=True), recording() as launches:
        grads = kernels.linear_backward(with_zero_rows(dy, share), x, w)
    assert 0 < sum(launch.work.multiplies for launch in launches) <= most * 2 * 2048 * 256 * 256
    torch.testing.assert_close(grads.input.float(), dy.float() @ w.float(), rtol=1e-2, atol=1e-2)
    torch.testing.assert_close(grads.weight.float(), dy.float().T @ x.float(), rtol=1e-2, atol=1e-2)
