"""PyTorch's own samples and error inputs for the norms, pooling, softmax, cross-entropy and dropout."""

from functools import partial

import pytest
import torch

from helpers import compare, only_kernels
from opinfo import check_errors, check_samples, samples
from tilewise.nn import functional as F


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["avg_pool2d", "adaptive_avg_pool2d"])
def test_average_pooling(name, dtype):
    check_samples(f"nn.functional.{name}", getattr(F, name), dtype, reduction=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_row_norms(name, dtype):
    for (x, shape, *parameters), kwargs in samples(f"nn.functional.{name}", dtype):
        # In a row of two, dx all but cancels. Its terms are dy * weight / deviation.
        deviation = x.double().std(tuple(range(-len(shape), 0)), correction=0, keepdim=True) if x.numel() else 1
        rstd = (deviation**2 + 1e-5) ** -0.5 if name == "layer_norm" and shape[-1] == 2 else 1

        def terms(input, _, weight=None, bias=None, rstd=rstd):
            y = input.detach().sign() + (input - input.detach()) * rstd
            return y * (1 if weight is None else weight) + (0 if bias is None else bias)

        ours, theirs = (partial(getattr(f, name), **kwargs) for f in (F, torch.nn.functional))
        compare(ours, theirs, x, shape, *parameters, terms=terms)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cross_entropy(dtype):
    for args, kwargs in samples("nn.functional.cross_entropy", dtype, most=None if dtype == torch.float32 else 8):

        def loss(functional, x, target, weight=None, **options):
            return functional.cross_entropy(x, target, None if weight is None else weight.to(x.dtype), **options)

        compare(partial(loss, F, **kwargs), partial(loss, torch.nn.functional, **kwargs), *args)


@pytest.mark.parametrize("variant", ["", "with_dtype"])
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax(name, variant):
    check_samples(name, getattr(F, name), variant=variant)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_batch_norm(dtype):
    for (x, *running), kwargs in samples("nn.functional.batch_norm", dtype):
        parameters = [*running[2:], *(kwargs.pop(name, None) for name in ("weight", "bias"))][:2]

        def call(functional, running=running[:2], kwargs=kwargs):
            def function(input, weight, bias):
                copies = [s if s is None else s.to(input.dtype, copy=True) for s in running]
                return functional.batch_norm(input, *copies, weight, bias, **kwargs)

            return function

        compare(call(F), call(torch.nn.functional), x, *parameters)


def test_max_pool2d():
    ours, theirs = F.max_pool2d, torch.nn.functional.max_pool2d
    for (x,), kwargs in samples("nn.functional.max_pool2d", most=20):
        torch.testing.assert_close(ours(x, **kwargs), theirs(x, **kwargs), rtol=0, atol=0)
        kwargs["return_indices"] = False
        compare(partial(ours, **kwargs), partial(theirs, **kwargs), x)


def test_dropout():
    for (x,), kwargs in samples("nn.functional.dropout"):
        with only_kernels(["randint"]):
            y = F.dropout(x, **kwargs)
        p = kwargs.get("p", 0.5) if kwargs.get("training", True) else 0
        torch.testing.assert_close(y * (1 - p), x * (y != 0))
        expected = x.numel() * (1 - p)
        assert abs(y.count_nonzero() - expected) <= 4 * (expected * p) ** 0.5  # exact where p is 0 or 1


@pytest.mark.parametrize(
    "name", ["avg_pool2d", "adaptive_avg_pool2d", "max_pool2d", "batch_norm", "layer_norm", "rms_norm", "dropout"]
)
def test_errors(name):
    check_errors(f"nn.functional.{name}", getattr(F, name))


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax_errors(name):
    check_errors(name, getattr(F, name))
