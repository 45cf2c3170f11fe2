"""What the tests share. `compare` makes most cases one line."""

import os
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch

from launch_cache import LaunchCache
from tilewise.kernels.runtime import INTERPRETING, recording
from tilewise.kernels.runtime.internals import Observer
from tilewise.testing.memory import misaligned

DEVICE = "cpu" if INTERPRETING else "cuda"
FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
needs_gpu = pytest.mark.skipif(INTERPRETING, reason="needs a GPU")
needs_interpreter = pytest.mark.skipif(not INTERPRETING, reason="needs the interpreter")
needs_jit_trace = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no torch.jit.trace")

# What PyTorch may do inside our operators, besides views: allocate, fill, cast and copy.
_ALLOWED = {"_to_copy", "clone", "copy_", "fill_", "zero_", "set_", "_unsafe_view", "_local_scalar_dense"}
_ALLOWED |= {"promote_types", "result_type", "can_cast", "record_stream"}
_ALLOCATORS = ("empty", "zeros", "ones", "full", "new_")

watched = []  # the names of the launches in the running test's `only_kernels` blocks


def randn(*shape, dtype=torch.float32, grad=False):
    return torch.randn(shape, device=DEVICE).to(dtype).requires_grad_(grad)


def sliced(x):
    """The same values, with gaps in every dimension."""
    if x.dim() == 0:
        return x
    return x.new_full([2 * n + 1 for n in x.shape], torch.nan)[(slice(1, None, 2),) * x.dim()].copy_(x)


def reversed_dims(x):
    """The same values, with the first dimension contiguous."""
    order = list(range(x.dim()))[::-1]
    return x.permute(order).contiguous().permute(order)


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


LAYOUTS = [torch.clone, misaligned, sliced, reversed_dims]


class Operators(Observer):
    """Lists the PyTorch operators that run, and the bytes of each tensor that they allocate."""

    def __init__(self):
        super().__init__()
        self.computing, self.allocated = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if func.is_view or getattr(result, "is_meta", False):
            return result
        if not (name in _ALLOWED or name.startswith(_ALLOCATORS)):
            self.computing.append(name)
        if isinstance(result, torch.Tensor) and not name.endswith("_") and result.numel():
            self.allocated.append(result.nbytes)
        return result


@contextmanager
def only_kernels(allow=()):
    """Fails if PyTorch computes anything in the block but the operators in `allow`. Gives the launches."""
    with recording() as launches, Operators() as operators:
        yield launches
    watched.extend(names(launches))
    assert not set(operators.computing) - set(allow), "PyTorch did the work"


def assert_accurate(ours, theirs, exact, scale=None, what="result", their_error=0.0):
    """Our promise: PyTorch's shape, dtype, NaN and inf, and at most twice its error plus 4 rounding units.

    The units are those of `scale`: by default the largest result, and for a reduction the largest sum of
    absolute terms. `their_error` stands in for PyTorch's error in float64, where PyTorch is the oracle.
    """
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), what
    unit = torch.finfo(ours.dtype).eps / 2
    smallest = torch.finfo(ours.dtype).tiny * unit * 2
    ours, theirs, exact = (x.detach().double() for x in (ours, theirs, exact))
    finite = theirs.isfinite()
    torch.testing.assert_close(ours[~finite], theirs[~finite], equal_nan=True, msg=f"{what}: NaN or inf differ")
    assert ours[finite].isfinite().all(), f"{what}: NaN or inf where PyTorch has none"
    finite &= exact.isfinite()
    if finite.any():
        scale = max(float(exact[finite].abs().max()), 0.0 if scale is None else float(scale))
        error, measured = (float((x - exact)[finite].abs().max()) for x in (ours, theirs))
        their_error = max(their_error, measured)
        assert error <= 2 * their_error + 4 * unit * scale + smallest, f"{what}: {error} against {their_error}"


def same_bits(a, b):
    """Whether two tensors are alike in shape, strides, dtype and every bit."""
    if (a.shape, a.stride(), a.dtype) != (b.shape, b.stride(), b.dtype):
        return False
    integers = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[a.element_size()]
    return torch.equal(a.detach().view(integers), b.detach().view(integers))


def compare(ours, theirs, *inputs, terms=None, grad_output=None, allow=()):
    """Check `ours(*inputs)` and its gradients against `theirs`, that our kernels did the work, and their replay.

    For reductions, `terms` is the operator without its activation: on absolute values it gives the sums of
    absolute terms. Returns the launches.
    """

    def run(function, change=lambda x: x):
        nonlocal grad_output
        floats = [isinstance(x, torch.Tensor) and x.is_floating_point() for x in inputs]
        args = [
            change(x.detach()).requires_grad_() if is_float else x for x, is_float in zip(inputs, floats, strict=True)
        ]
        y = function(*args)
        if grad_output is None:
            grad_output = torch.randn_like(y)
        leaves = [x for x, is_float in zip(args, floats, strict=True) if is_float]
        return y, *torch.autograd.grad(y, leaves, change(grad_output), materialize_grads=True)

    expected = run(theirs)
    exact = run(theirs, torch.Tensor.double)
    scales, their_errors = [None] * len(exact), [0.0] * len(exact)
    if expected[0].dtype == torch.float64 and terms is None:  # as many rounding units as it is off in float32
        pairs = zip(run(theirs, torch.Tensor.float), run(theirs, lambda x: x.float().double()), strict=True)
        their_errors = [
            float((a - b).detach().nan_to_num(0, 0, 0).abs().max()) / 2**29 if a.numel() else 0 for a, b in pairs
        ]
    if terms is not None:
        sums = run(terms, lambda x: x.double().abs().nan_to_num(0, 0))
        scales = [x.detach().max() if x.numel() else None for x in sums]
        # An activation's derivative hands the result's error on to the gradients. PyTorch's own error covers
        # that, but not in float64, where it is the oracle, nor for a residual's gradient, which is no sum.
        for i, x in enumerate(sums[1:], 1):
            is_residual = x.shape == grad_output.shape and torch.equal(x, grad_output.double().abs())
            if x.numel() and grad_output.numel() and (is_residual or grad_output.dtype == torch.float64):
                scales[i] = scales[i] * scales[0].clamp(min=1)
    tensors = [x for x in (*inputs, grad_output) if isinstance(x, torch.Tensor)]
    before = [x.clone() for x in tensors]
    cache = LaunchCache()
    with cache.active(reuse=False), only_kernels(allow) as launches:
        found = run(ours)
    assert launches or not expected[0].numel(), "no kernel ran"
    assert found[0]._base is None, "the result is a view"
    for i, results in enumerate(zip(found, expected, exact, scales, strict=True)):
        assert_accurate(*results, what=f"gradient {i - 1}" if i else "result", their_error=their_errors[i])
    for call in ("recorded", "replayed"):  # a watched call runs as written, but training runs these
        with cache.active(reuse=True):
            again = run(ours)
        assert all(map(same_bits, again, found)), f"the {call} call differs from the first"
    torch.testing.assert_close(tensors, before, rtol=0, atol=0, equal_nan=True, msg="an input was written to")
    return launches


def finish(y, residual, activation):
    """activation(y + residual), in PyTorch."""
    y = y if residual is None else y + residual
    return y if activation is None else activation.reference(y)


def linear_reference(x, weight, bias, residual, activation):
    return finish(torch.nn.functional.linear(x, weight, bias), residual, activation)


def names(launches):
    return [launch.name.removesuffix("_kernel") for launch in launches]


@contextmanager
def saved_tensors():
    """Gives the tensors that autograd saves in the block."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        yield saved


def run_python(*args, interpret=INTERPRETING, cwd=None):
    """Run a fresh Python and return what it printed. The interpreter and the compiler cannot share a process."""
    env = {**os.environ, "TRITON_INTERPRET": str(int(interpret))}
    done = subprocess.run([sys.executable, "-P", *map(str, args)], env=env, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
