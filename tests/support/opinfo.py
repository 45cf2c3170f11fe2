"""PyTorch's own samples and error inputs for an operator, run against ours."""

import random

import pytest
import torch

from helpers import DEVICE, compare


def find(name, variant=""):
    from torch.testing._internal.common_methods_invocations import op_db  # slow, so not at collection

    return next(op for op in op_db if (op.name, op.variant_test_name) == (name, variant))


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
    """Each of PyTorch's error inputs raises its type of exception. Returns how many there are."""
    op = find(name, variant)
    errors = list(op.error_inputs(DEVICE)) if op.error_inputs_func else []
    for error in errors:
        sample = error.sample_input
        with pytest.raises(error.error_type):
            ours(sample.input, *sample.args, **sample.kwargs)
    return len(errors)
