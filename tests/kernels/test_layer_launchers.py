"""Level 1 of the norms, pooling, softmax, cross-entropy and dropout: buffers, accumulation and the reference path."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as TF
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import forward_ad

from helpers import DEVICE, Operators, randn, sliced
from tilewise import kernels
from tilewise.kernels.blocks.rows import choose_tile
from tilewise.kernels.runtime import pinned, recording


class Operator(NamedTuple):
    """Each function takes the differentiable operands first; `backward` takes dy and y before those."""

    operands: list
    reference: Callable
    forward: Callable
    backward: Callable
    saved: torch.Tensor | None = None


def make(name):
    x, r, scratch = randn(3, 4, 6, 5), randn(3, 4, 6, 5), {"workspace": kernels.Workspace()}
    forward, backward, reference = getattr(kernels, name, None), getattr(kernels, f"{name}_backward"), getattr(TF, name)
    fused = {"activation": "gelu"}
    if name == "batch_norm":
        return Operator(
            [x, randn(4), randn(4), r],
            lambda x, w, b, r: TF.gelu(reference(x, None, None, w, b, True) + r),
            lambda x, w, b, r, **o: forward(x, None, None, w, b, True, residual=r, **fused, **scratch, **o),
            lambda dy, _, x, w, b, r, **o: backward(dy, x, w, b, True, residual=r, **fused, **scratch, **o),
            randn(2, 4),
        )
    if name in ("layer_norm", "rms_norm"):
        count = 2 if name == "layer_norm" else 1
        return Operator(
            [x, randn(6, 5), randn(6, 5) if count == 2 else None, r],
            lambda x, *p: TF.gelu(reference(x, (6, 5), *p[:count]) + p[2]),
            lambda x, *p, **o: forward(x, (6, 5), *p[:count], residual=p[2], **fused, **o),
            lambda dy, _, x, *p, **o: backward(dy, x, (6, 5), *p[:count], residual=p[2], **fused, **scratch, **o),
            randn(2, 12),
        )
    if name == "cross_entropy":
        return Operator(
            [x[..., 0, 0], r[..., 0, 0].softmax(1)],
            reference,
            lambda *a, **o: forward(*a, **scratch, **o),
            lambda dy, _, *a, **o: backward(dy, *a, **o),
            randn(10),
        )
    if "softmax" in name:
        return Operator(
            [x],
            lambda x: reference(x, 1),
            lambda x, **o: forward(x, 1, **o),
            lambda dy, y, _, **o: backward(dy, y, 1, **o),
        )
    if name == "dropout":
        seed = torch.tensor([5], device=DEVICE)
        mask = forward(torch.ones_like(x), 0.5, seed)
        assert mask.unique().tolist() == [0, 2]
        return Operator(
            [x], mask.mul, lambda x, **o: forward(x, 0.5, seed, **o), lambda dy, *_, **o: backward(dy, 0.5, seed, **o)
        )
    window = ((3, 3),) if "adaptive" in name else (3, 2, 1)
    return Operator(
        [x],
        lambda x: reference(x, *window),
        lambda x, **o: forward(x, *window, **o),
        lambda dy, _, x, **o: backward(dy, x, *window, **o),
        x.new_empty(3, 4, 3, 3, dtype=torch.uint8) if "max" in name else None,
    )


NAMES = ["batch_norm", "layer_norm", "rms_norm", "softmax", "log_softmax", "cross_entropy", "dropout"]
NAMES += ["max_pool2d", "avg_pool2d", "adaptive_avg_pool2d"]


@pytest.mark.parametrize("path", ["kernels", "reference"])
@pytest.mark.parametrize("name", NAMES)
def test_buffers_are_filled_and_gradients_accumulate(name, path):
    # While forward-mode AD is on, every call takes the reference path.
    with forward_ad.dual_level() if path == "reference" else nullcontext(), pinned("rows", block_m=16, block_n=16):
        op = make(name)
        leaves = [t if t is None else t.clone().requires_grad_() for t in op.operands]
        expected = op.reference(*leaves)
        dy = torch.randn_like(expected)
        expected.backward(dy)
        saved = {} if op.saved is None else {"saved": op.saved}
        y, grads = (
            sliced(torch.empty_like(expected)),
            [t if t is None else sliced(torch.ones_like(t)) for t in op.operands],
        )
        out, versions = grads if len(grads) > 1 else grads[0], (y._version, grads[0]._version)

        for _ in range(3):  # as written, recorded, and replayed
            assert op.forward(*op.operands, out=y, **saved) is y
            returned = op.backward(dy, y, *op.operands, out=out, accumulate=True, **saved)
        with recording() as launches, Operators() as operators:
            op.forward(*op.operands, out=y, **saved)
            op.backward(dy, y, *op.operands, out=out, accumulate=True, **saved)
        fresh = op.backward(dy, y, *op.operands, **saved)

    assert bool(launches) == (path == "kernels")
    assert path == "reference" or not (operators.allocated or operators.computing)
    assert y._version > versions[0] and grads[0]._version > versions[1]
    assert (returned.input if len(grads) > 1 else returned) is grads[0]
    torch.testing.assert_close(y, expected)
    for leaf, total, once in zip(leaves, grads, fresh if len(grads) > 1 else [fresh], strict=True):
        torch.testing.assert_close(once, leaf if leaf is None else leaf.grad)
        torch.testing.assert_close(total, leaf if leaf is None else 1 + 4 * leaf.grad, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("name", NAMES)
def test_bad_buffers_are_refused_before_any_launch(name):
    op = make(name)
    x, y = op.operands[0], op.reference(*op.operands)
    saved = {} if op.saved is None else {"saved": op.saved}
    inside_x = x.as_strided(y.shape, y.stride(), 0) if y.shape != x.shape else x.as_strided(x.shape, (1, 3, 12, 72))
    with recording() as launches:
        for out, message in [(y[None], "shape"), (y.double(), "dtype"), (inside_x, "overlaps")]:
            with pytest.raises(RuntimeError, match=message):
                op.forward(*op.operands, out=out)
        with pytest.raises(RuntimeError, match="shape"):
            op.backward(
                y[None].clone(),
                y,
                *op.operands,
                **saved,
                out=[x + 0, *[None] * (len(op.operands) - 1)] if len(op.operands) > 1 else x + 0,
            )
        with pytest.raises(ValueError, match="accumulate"):
            op.backward(y.clone(), y, *op.operands, **saved, accumulate=True)
        if saved:
            with pytest.raises(RuntimeError, match="saved"):
                op.forward(*op.operands, saved=op.saved[1:])
    assert not launches


def test_in_place_where_it_is_allowed(runs_kernels):
    x, r = randn(3, 40), randn(3, 40)
    expected = TF.layer_norm(x, (40,)).add(r).softmax(1)
    with pinned("rows", block_m=1, block_n=16):
        kernels.softmax(kernels.layer_norm(x, (40,), residual=r, out=r), 1, out=r)
    torch.testing.assert_close(r, expected)


@given(
    st.integers(1, 2**33),
    st.integers(1, 2**33),
    st.booleans(),
    st.lists(st.sampled_from([2, 4, 8]), min_size=1, max_size=7),
    st.sampled_from([1, 32]),
)
def test_tiles_fit_registers_and_shared_memory(M, N, across, itemsizes, least):
    tile = choose_tile(M, N, across, itemsizes, least=least)
    elements = tile.block_m * tile.block_n
    assert elements * max(*itemsizes, 4) <= 64 * 32 * tile.warps
    assert elements * sum(itemsizes) * (tile.stages - 1) <= 65536
    assert (tile.block_m if across else tile.block_n) >= least
