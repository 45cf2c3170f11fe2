"""The shared checks can fail, and leave nothing behind for later tests."""

import pytest
import torch
import triton
import triton.language as tl

import opinfo
from helpers import compare, needs_interpreter, randn
from launch_cache import LaunchCache
from tilewise.kernels.runtime import launch, recording
from tilewise.nn import functional as F


def test_compare_fails_if_pytorch_did_the_work():
    with pytest.raises(AssertionError, match="PyTorch did the work"):
        compare(torch.relu, torch.relu, randn(8))


@pytest.mark.parametrize(("call", "slopes"), [("recorded", [0.0, 1e-30, 0.0]), ("replayed", [0.0, 0.0, 1e-30])])
def test_compare_holds_later_calls_to_the_same_bits(call, slopes):
    remaining = iter(slopes)
    with pytest.raises(AssertionError, match=f"the {call} call differs"):
        compare(lambda x: F.leaky_relu(x, next(remaining)), torch.relu, randn(64))


@triton.jit
def add_then_double_kernel(a_ptr, b_ptr, number):
    tl.store(a_ptr, tl.load(a_ptr) + number)
    tl.store(b_ptr, tl.load(b_ptr) * 2)


@needs_interpreter
def test_the_launch_cache_spares_only_a_launch_that_is_the_same():
    def call(value=1.0, number=2.0, second=1):
        x = torch.full((2,), value)
        with recording() as launches:
            launch(add_then_double_kernel, (1,), x[0], x[second], number)
        return x.tolist(), "ran" if launches[0].work.bytes_stored else "spared"

    with LaunchCache().active(reuse=True):
        assert call() == ([3, 2], "ran")
        assert call() == ([3, 2], "spared")
        assert call(value=2.0) == ([4, 4], "ran")
        assert call(number=3.0) == ([4, 2], "ran")
        assert call(second=0) == ([6, 1], "ran")


def test_check_errors_fails_for_an_operator_that_takes_anything():
    assert opinfo.find("nn.functional.relu").error_inputs_func is None
    with pytest.raises(pytest.fail.Exception, match="DID NOT RAISE"):
        opinfo.check_errors("nn.functional.relu", lambda x: x)


def test_pytorchs_samples_leave_its_flags_free():
    opinfo.op_db()
    assert not torch.backends.flags_frozen()
