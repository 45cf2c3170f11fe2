"""The flash attention of docs/attention.md."""

from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import tilewise
from helpers import DEVICE, Operators, names, randn, saved_tensors
from tilewise.benchmarks import suites
from tilewise.kernels.runtime import H100, recording
from tilewise.kernels.runtime.settings import changed

QUICK = ["only the requested gradients", "any strides", "any size", "torch.compile(fullgraph=True)"]


@pytest.fixture(scope="module")
def example():
    return suites.import_file(str(Path(__file__).parents[2] / "examples" / "attention.py"))


def test_it_keeps_the_promises(example):
    example.main()


@pytest.mark.parametrize(
    ("causal", "queries", "keys", "width", "dtype"),
    [
        (True, 140, 70, 72, torch.float16),
        (True, 20, 90, 16, torch.float32),
        (False, 1, 77, 64, torch.bfloat16),
    ],
)
def test_queries_and_keys_of_other_lengths(example, causal, queries, keys, width, dtype):
    q, k, v = (randn(1, heads, n, width, dtype=dtype) for heads, n in [(2, queries), (1, keys), (1, keys)])
    tilewise.testing.check(example.Flash(causal=causal), q, k, v, skip=QUICK)


def test_a_wrong_gradient_is_named(example, monkeypatch):
    """PyTorch's fused attention has no second derivative, which the check takes to judge a gradient's error."""
    right = example.Flash.backward
    monkeypatch.setattr(example.Flash, "backward", lambda op, dout, *rest: right(op, 2 * dout, *rest))
    with pytest.raises(AssertionError, match=r"the gradient of q is .* where float64 gives"):
        tilewise.testing.check(example.Flash(), *(randn(1, 1, 5, 16) for _ in range(3)))


def test_a_model_s_views_are_neither_copied_nor_saved_twice(example):
    flash, qkv = example.Flash(causal=True), randn(2, 9, 3 * 32, grad=True)
    q, k, v = (x.view(2, 9, 2, 16).transpose(1, 2) for x in qkv.split(32, -1))
    dy = randn(2, 9, 32)
    with recording() as launches, Operators() as operators, saved_tensors() as saved:
        y = flash(q, k, v).transpose(1, 2).view(2, 9, 32)
        grads = torch.autograd.grad(y, (q, k, v), dy)
    assert names(launches) == ["flash", "flash_delta", "flash_dq", "flash_dkdv"]
    assert sorted(operators.allocated) == [y.nbytes // 16] * 2 + [y.nbytes] * 4  # lse and delta; out and the gradients
    assert [x.data_ptr() for x in saved[:4]] == [x.data_ptr() for x in (q, k, v, y)]
    expected = flash.reference(q, k, v).transpose(1, 2).reshape(y.shape)
    assert_close((y, *grads), (expected, *torch.autograd.grad(expected, (q, k, v), dy)))


def test_a_tuned_winner_reaches_a_kernel_whose_tensors_are_in_tuples(example):
    def last(family, problem, winner):
        return family.alternatives(problem, H100)[-1]

    q = randn(1, 1, 9, 16, dtype=torch.bfloat16)
    with recording() as launches:
        example.Flash()(q, q, q)
        with changed(on_lookup=last):
            example.Flash()(q, q, q)
    assert [launch.arguments["QUERIES"] for launch in launches] == [128, 64]


def test_autocast_lowers_inputs_of_two_dtypes(example):
    q, v = randn(1, 2, 9, 16), randn(1, 2, 9, 16, dtype=torch.bfloat16)
    with torch.autocast(DEVICE, torch.bfloat16), recording() as launches:
        y = example.Flash()(q, q, v)
    assert names(launches) == ["flash"] and torch.equal(y, example.Flash()(q.bfloat16(), q.bfloat16(), v))
    with pytest.raises(RuntimeError, match="one dtype"):
        example.Flash()(q, q, v)


@pytest.mark.parametrize("shapes", [[(2, 5, 8)] * 3, [(1, 1, 5, 136)] * 3, [(2, 1, 5, 8), (1, 1, 5, 8), (1, 1, 5, 8)]])
def test_other_shapes_run_the_reference(example, shapes):
    flash, inputs = example.Flash(), [randn(*shape) for shape in shapes]
    assert not flash.serves(*inputs) and torch.equal(flash(*inputs), flash.reference(*inputs))
