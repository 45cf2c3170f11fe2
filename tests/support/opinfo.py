"""PyTorch's own samples and error inputs for an operator, run against ours."""

import random
import sys
import unittest
from functools import cache
from types import ModuleType
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_map_only

from helpers import DEVICE, compare
from tilewise.kernels.runtime import recording


@cache
def op_db():
    """PyTorch's operators with their samples. Importing them is slow, so do not call this at collection.

    The import brings PyTorch's own test harness. That wants expecttest, only for a base class, and would freeze
    the flags of `torch.backends` for every later test.
    """
    expecttest = ModuleType("expecttest")
    expecttest.TestCase = unittest.TestCase
    sys.modules.setdefault("expecttest", expecttest)
    with mock.patch("torch.backends.disable_global_flags"), torch.random.fork_rng(devices=[]):
        from torch.testing._internal.common_methods_invocations import op_db
    return op_db


def find(name, variant=""):
    return next(op for op in op_db() if (op.name, op.variant_test_name) == (name, variant))


def samples(name, dtype=torch.float32, variant="", most=None):
    """(args, kwargs) for each sample of `name`, such as "nn.functional.linear"; with `most`, a seeded choice."""
    found = [((s.input, *s.args), s.kwargs) for s in find(name, variant).sample_inputs(DEVICE, dtype)]
    assert found
    return random.Random(0).sample(found, most) if most and most < len(found) else found


def check_samples(name, ours, dtype=torch.float32, variant="", most=None, reduction=False, **options):
    """`compare` on the samples. A `reduction` is its own `terms`. Float tensors passed by position get gradients."""
    op = find(name, variant)
    for args, kwargs in samples(name, dtype, variant, most):

        def theirs(*args, kwargs=kwargs):
            return op.op(*args, **kwargs)

        terms = theirs if reduction else None
        compare(lambda *args, kwargs=kwargs: ours(*args, **kwargs), theirs, *args, terms=terms, **options)


def check_errors(name, ours, variant=""):
    """Calls that PyTorch refuses raise its type of exception, before any launch.

    Most operators list no error inputs, so there are also good samples with one argument spoiled.
    """
    op = find(name, variant)
    listed = op.error_inputs(DEVICE) if op.error_inputs_func else []
    errors = [((e.sample_input.input, *e.sample_input.args), e.sample_input.kwargs, e.error_type) for e in listed]
    for sample in samples(name, variant=variant, most=4):
        for args, kwargs in _spoiled_calls(*sample):
            cpu_args, cpu_kwargs = tree_map_only(torch.Tensor, torch.Tensor.cpu, (args, kwargs))
            try:
                op.op(*cpu_args, **cpu_kwargs)  # cuDNN refuses some good calls too
            except AttributeError:  # PyTorch's Python code took a list for a tensor
                errors.append((args, kwargs, TypeError))
            except (TypeError, ValueError, IndexError, RuntimeError) as error:
                errors.append((args, kwargs, type(error)))
    assert errors
    for args, kwargs, error_type in errors:
        with recording() as launches, pytest.raises(error_type):
            ours(*args, **kwargs)
        assert not launches


def _spoiled_calls(args, kwargs):
    for i, value in enumerate(args):
        for bad in _spoiled(value):
            yield (*args[:i], bad, *args[i + 1 :]), kwargs
    for key, value in kwargs.items():
        for bad in _spoiled(value):
            yield args, {**kwargs, key: bad}


def _spoiled(value):
    """Values to put in the place of a good argument."""
    if isinstance(value, torch.Tensor):
        return [[1.0], value.new_ones([size + 1 for size in value.shape]), value.new_ones(2, 2, *value.shape)]
    return [] if isinstance(value, bool) else [object()]
