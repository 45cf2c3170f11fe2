"""Counts from a launch's arguments, against what the interpreter sees it do; and PyTorch's, against CUDA's passes."""

from contextlib import ExitStack

import pytest
import torch
import triton
import triton.language as tl
from torch.nn import functional as TF

from helpers import needs_interpreter, randn
from tilewise.kernels.costs import Tally, Tiling, as_on_h100, launches, tiling_of
from tilewise.kernels.runtime import H100, pinned, recording, replayed, use_target
from tilewise.nn import functional as F

HALF, SINGLE = torch.bfloat16, torch.float32
LINEAR = [(136, 40), (72, 40), (72,)]
GATHERED = {"zero_rows": {"scan": True}, "matmul": {"algorithm": "persistent", "splits": 1, "resident": 1}}
IMAGE = (2, 16, 6, 6)


def batch_norm(x, weight, bias, residual):
    return F.batch_norm(x, None, None, weight, bias, True, residual=residual, activation="relu")


def head(x, weight):
    return F.linear_cross_entropy(x, weight, torch.where(torch.arange(len(x)) % 2 == 0, 3, -100))


# The function, its inputs' shapes and dtype, its pins, and the share of its gradient's rows that are not zero.
CASES = {
    "persistent": (F.linear, LINEAR, HALF, {"matmul": {"algorithm": "persistent"}}, 1),
    "split": (F.linear, [(8, 256), (24, 256)], HALF, {"matmul": {"algorithm": "pointer", "splits": 2}}, 1),
    "fp16x3": (F.linear, LINEAR, SINGLE, {"matmul": {"algorithm": "halves"}}, 1),
    "bf16x6": (F.linear, LINEAR, SINGLE, {"matmul": {"algorithm": "pointer", "precision": "bf16x6"}}, 1),
    "scanned": (F.linear, LINEAR, HALF, {"zero_rows": {"scan": True}}, 1),
    "zero rows": (F.linear, [(512, 64), (64, 64)], HALF, {"zero_rows": {"scan": True, "most": 256}}, 0.25),
    "cut on the device": (F.linear, [(256, 96), (2048, 96), (2048,)], HALF, GATHERED, 0.5),
    "ignored labels": (head, [(256, 32), (64, 32)], HALF, {}, 0.5),
    "convolution": (lambda x, w: F.conv2d(x, w, padding=1), [IMAGE, (24, 16, 3, 3)], HALF, {}, 1),
    "in slices": (
        lambda x, w: F.conv2d(x, w, padding=1),
        [IMAGE, (24, 16, 3, 3)],
        HALF,
        {"implicit": {"splits": 2}},
        1,
    ),
    "strided": (lambda x, w: F.conv2d(x, w, None, 2, 1), [IMAGE, (48, 16, 3, 3)], HALF, {}, 1),
    "transposed": (lambda x, w: F.conv_transpose2d(x, w, None, 2, 1), [IMAGE, (16, 8, 4, 4)], HALF, {}, 1),
    "depthwise": (lambda x, w: F.conv2d(x, w, groups=16), [IMAGE, (16, 1, 3, 3)], HALF, {}, 1),
    "batch norm": (batch_norm, [(32, 2, 32, 32), (2,), (2,), (32, 2, 32, 32)], SINGLE, {}, 1),
    "layer norm": (lambda x, w: F.layer_norm(x, (64,), w), [(32, 64), (64,)], HALF, {}, 1),
}


@needs_interpreter
@pytest.mark.parametrize("name", CASES)
def test_a_launch_is_charged_for_what_it_does(name):
    function, shapes, dtype, pins, nonzero = CASES[name]
    inputs = [randn(*shape, dtype=dtype).requires_grad_() for shape in shapes]
    with ExitStack() as blocks, use_target(H100._replace(sm_count=8)), recording() as calls:
        for family, fields in pins.items():
            blocks.enter_context(pinned(family, **fields))
        y = function(*inputs)
        dy = torch.randn_like(y)
        if y.dim():
            dy[round(nonzero * len(dy)) :] = 0
        y.backward(dy)
    kept = 1.0
    for call in calls:
        kept = launches.rows_left(call, nonzero) or kept
        cost = launches.launch_cost(call, kept)
        assert cost.multiplies == call.work.multiplies, call.name
        # The interpreter counts every load of a tile, and we count the first.
        moved = call.work.bytes_loaded + call.work.bytes_stored
        assert call.work.bytes_stored - 2048 <= cost.bytes <= 1.1 * moved + 2048, call.name
    assert calls and kept == nonzero


def test_a_job_in_two_launches_moves_its_tensors_once():
    x = torch.empty(4097, 1001, dtype=HALF, device="meta")
    with as_on_h100(), Tally() as tally:
        F.silu(x)
    assert (tally.total.launches, tally.total.bytes) == (2, 2 * x.nbytes)


def test_busy_sms_follow_the_waves():
    assert [Tiling(items, 1).busy(H100) for items in (33, 132, 198)] == [0.25, 1, 0.75]
    with as_on_h100(), pinned("matmul", block_m=128, block_n=128, splits=1), recording() as calls, Tally() as tally:
        F.linear(meta(1024, 512), meta(1024, 512))
    assert tiling_of(calls[0]) == (64, 1024 * 1024 * 512) and tally.busy_sms == pytest.approx(64 / 132)


def meta(*shape):
    return torch.empty(shape, dtype=HALF, device="meta", requires_grad=True)


def step(function, *inputs):
    with as_on_h100():
        dy = torch.empty_like(function(*inputs))
        with Tally() as tally:
            torch.autograd.grad(function(*inputs), inputs, dy)
    return tally


X, W = 2 * 8 * 32 * 16 * 16, 2 * 32 * 32 * 3 * 3  # bytes


@pytest.mark.parametrize(
    ("layout", "count", "moved"),
    [(torch.channels_last, 5, 9 * X + 3 * W), (torch.contiguous_format, 14, 21 * X + 9 * W)],
)
def test_a_convolution_is_cudnns(layout, count, moved):
    x, w = (t.detach().to(memory_format=layout).requires_grad_() for t in (meta(8, 32, 16, 16), meta(32, 32, 3, 3)))
    total = step(lambda *tensors: TF.conv2d(*tensors, padding=1), x, w, meta(32)).total
    assert (total.launches, total.bytes, total.multiplies) == (count, moved + 2 * 32, 3 * (X // 2) * 32 * 9)
    with as_on_h100():
        assert TF.conv2d(x, w).is_contiguous(memory_format=layout)


@pytest.mark.parametrize(
    ("function", "shapes", "count"),
    [
        (lambda x: TF.dropout(x, 0.1), [(8, 64)], 2),
        (lambda x, w: TF.rms_norm(x, (64,), w), [(8, 64), (64,)], 3),
        (lambda x, w: TF.batch_norm(x, None, None, w, training=True), [IMAGE, (16,)], 4),
        (lambda x, w: TF.group_norm(x, 4, w), [IMAGE, (16,)], 8),
        (lambda x: TF.max_pool2d(x, 2), [IMAGE], 3),
        (lambda x: TF.scaled_dot_product_attention(x, x.detach(), x.detach(), is_causal=True), [(2, 4, 32, 16)], 4),
    ],
)
def test_operators_take_as_many_launches_as_on_cuda(function, shapes, count):
    assert step(function, *(meta(*shape) for shape in shapes)).total.launches == count


def test_the_peak_follows_frees_and_ignores_what_is_never_used():
    x = meta(1024).detach()
    with as_on_h100(), Tally() as tally:
        only_a_shape = x.new_empty(2**30)
        F.relu(F.relu(x.sin().view(2, -1))).cos()
    assert (tally.total.launches, tally.total.bytes, tally.peak_bytes) == (4, 8 * x.nbytes, 2 * x.nbytes)
    assert only_a_shape.is_meta


def test_scratch_is_one_block_as_in_a_replay():
    @replayed
    def launcher(workspace, x):
        with workspace.frame():
            first = workspace.take((2, 1024), HALF).zero_()
        return workspace.take((1024,), HALF).copy_(x) + first[0]

    x = meta(1024).detach()
    with as_on_h100(), Tally() as tally:
        launcher(None, launcher(None, x))
    assert tally.peak_bytes == 4 * x.nbytes


@triton.jit
def matmul_kernel(a, b, c, M, N, K, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr):
    pass


def test_a_users_product_is_counted_by_its_arguments():
    a, b, c = meta(100, 64), meta(64, 32), meta(100, 32)
    with as_on_h100(), Tally() as tally:
        matmul_kernel[(2,)](a, b, c, 100, 32, 64, BLOCK_M=64, BLOCK_N=32, BLOCK_K=16)
    assert (tally.total.bytes, tally.total.multiplies) == (a.nbytes + b.nbytes + c.nbytes, 128 * 32 * 64)
