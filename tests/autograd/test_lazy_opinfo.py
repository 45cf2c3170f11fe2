"""PyTorch's operators on their own samples, with a Zero and a One in each tensor position in turn.

A seeded choice of them runs by default, and all with `-m slow`.
"""

import copy
import itertools
import random
import warnings

import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

import tilewise
from helpers import DEVICE
from opinfo import op_db
from tilewise.kernels.runtime.deferred import constant_of

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="an index of 0 or 1 that is out of range would lose the GPU")

ALWAYS = {"nn.functional.batch_norm", "native_batch_norm", "nn.functional.instance_norm", "as_strided_scatter"}
ALWAYS |= {"addmm", "addmv", "baddbmm", "matmul", "nn.functional.conv2d", "nn.functional.conv_transpose1d", "sum"}
# Running statistics, a view of a complex One as floats, and an operator from outside ATen.
MAY_WRITE = ("batch_norm", "batch_norm_legit", "batch_norm_with_update", "istft", "linear_cross_entropy")
UNINITIALISED = ("empty", "new_empty", "resize")


@pytest.fixture(scope="module")
def operators():
    return [op for op in op_db() if op.supported_dtypes(DEVICE) and not op.name.startswith(UNINITIALISED)]


def is_dense(x):
    return isinstance(x, torch.Tensor) and x.layout is torch.strided and not x.is_nested


def observe(function, sample, position, factory):
    """What a caller sees, with a constant in one position: (the constant, whether it is still one, every value)."""
    leaves, structure = tree_flatten(((sample.input, *sample.args), sample.kwargs))
    leaves = [x.clone() if isinstance(x, torch.Tensor) else x for x in leaves]
    constant = leaves[position] = factory(leaves[position])
    args, kwargs = tree_unflatten(leaves, structure)
    torch.manual_seed(0)
    results = [x for x in tree_leaves(function(*args, **kwargs)) if isinstance(x, torch.Tensor | int | float)]
    remains = constant_of(constant) is not None
    seen = tree_map_only(torch.Tensor, lambda x: copy.deepcopy(x.detach().resolve_conj()), [*results, constant])
    constant.fill_(3)  # a result that shares its memory shows it
    return constant, remains, [seen, results]


def check(op, function, sample, position, name):
    try:
        dense, _, expected = observe(function, sample, position, getattr(torch, name))
    except Exception as error:
        with pytest.raises(type(error)):
            observe(function, sample, position, getattr(tilewise, name))
        return
    if (op.name, position) == ("tensor_split", 1) and dense.dim():  # it reads indices without the dispatcher
        with pytest.raises(RuntimeError, match=r"tilewise\.materialize"):
            observe(function, sample, position, getattr(tilewise, name))
        return
    _, remains, found = observe(function, sample, position, getattr(tilewise, name))
    if op.name.endswith("rms_norm") and sample.kwargs.get("eps") == -0.5:  # Zero times NaN is Zero
        found, expected = tree_map_only(torch.Tensor, torch.nan_to_num, (found, expected))
    torch.testing.assert_close(found, expected, equal_nan=True)
    shared = any(is_dense(x) and x.untyped_storage() is dense.untyped_storage() for x in expected[1])
    assert remains or shared or dense._version > 1 or op.name.endswith(MAY_WRITE), "reading the constant ended it"


def sweep(op, most):
    supported = op.supported_dtypes(DEVICE)
    dtype = torch.float32 if torch.float32 in supported else min(supported, key=str)
    samples = list(op.sample_inputs(DEVICE, dtype))
    for sample in random.Random(0).sample(samples, min(most, len(samples))):
        leaves = tree_leaves(((sample.input, *sample.args), sample.kwargs))
        positions = [i for i, x in enumerate(leaves) if is_dense(x)]
        functions = [function for function in (op.op, op.inplace_variant) if function]
        for function, position, name in itertools.product(functions, positions, ("zeros_like", "ones_like")):
            try:
                with warnings.catch_warnings(action="ignore"):
                    check(op, function, sample, position, name)
            except BaseException as error:
                error.add_note(f"{op.full_name}, {name} at position {position} of {sample}")
                raise


def test_a_sample_of_the_operators(operators):
    for op in [op for op in operators if op.name in ALWAYS] + random.Random(0).sample(operators, 100):
        sweep(op, most=4)
    assert not torch.backends.flags_frozen()


@pytest.mark.slow
@pytest.mark.parametrize("part", range(10))
def test_every_operator(operators, part):
    for op in operators[part::10]:
        sweep(op, most=20)
