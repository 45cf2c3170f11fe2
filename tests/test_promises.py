"""`tilewise.testing.check` over every built-in Op."""

from functools import partial

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import tilewise
from helpers import DEVICE, randn
from tilewise import activations
from tilewise.kernels.protocol.reference import as_tuple

OPS = {name: op for name, op in tilewise.registered_ops().items() if op.__module__.startswith("tilewise.")}
LEARNING, _ = activations.leaky_relu.with_(negative_slope=torch.ones(1)).split(0)
CONV = {"stride": (2, 1), "before": (1, 0), "after": (1, 0), "dilation": (1, 1), "groups": 1, "transposed": False}
WINDOW = {"size": (3, 2), "stride": (2, 2), "padding": (1, 0)}
FOLD = {"kernel_size": (3, 2), "dilation": (1, 1), "padding": (1, 0), "stride": (2, 1)}
IMAGE = (3, 6, 7, 5)


def labels(count, classes):
    return lambda: torch.randint(classes, (count,), device=DEVICE)


def variances(count):
    return lambda: torch.rand(count, device=DEVICE) + 0.5


# The Op's name, its settings, its inputs as shapes or functions, and its numbers.
CASES = [
    ("add", {"scaled": True}, [(5, 7), (7,)], {"alpha": 3}),
    ("add", {}, [(5, 7), None], {"number": 1.5}),
    ("multiply", {}, [(5, 7), (5, 1)], {}),
    ("add_product", {}, [(3, 5, 7), (3, 1, 7), (3, 5, 7)], {}),
    ("sum_to", {"shape": (1,)}, [(5, 7), None], {}),
    ("activate", {"activation": activations.gelu}, [(5, 7)], {}),
    ("activate", {"activation": activations.relu, "inplace": True}, [(5, 7)], {}),
    ("activate", {"activation": LEARNING}, [(5, 7), None, (7,)], {}),
    ("gated", {"activation": activations.silu}, [(5, 7), (5, 7)], {}),
    ("glu", {"activation": activations.sigmoid, "dim": 0}, [(6, 7)], {}),
    ("linear", {"activation": activations.gelu}, [(5, 7), (9, 7), (9,), (5, 9)], {}),
    ("linear", {"activation": LEARNING}, [(5, 7), (9, 7), None, None, (9,)], {}),
    ("mlp", {"activations": (activations.gelu, None)}, [(5, 7), None, None, (9, 7), (9,), (4, 9), None], {}),
    (
        "mlp",
        {"activations": (activations.silu, None), "gated": True, "dropout": 0.3},
        [(5, 7), (5, 4), labels(1, 2**62), (9, 7), None, (9, 7), (9,), (4, 9), (4,)],
        {},
    ),
    ("projections", {}, [(40, 7), (3, 7), (3,), (4, 7), None], {}),
    ("conv", {**CONV, "activation": activations.relu}, [IMAGE, (4, 6, 2, 2), (4,), None], {}),
    ("conv_weight_gradient", {**CONV, "shape": (2, 2, 2, 2)}, [(3, 2, 4, 4), (3, 2, 7, 5)], {}),
    (
        "batch_norm",
        {"training": True, "updates": True, "counts": True, "eps": 1e-5, "activation": activations.relu},
        [IMAGE, (6,), (6,), IMAGE, (6,), variances(6), None, lambda: torch.tensor(3, device=DEVICE)],
        {"momentum": 0.3},
    ),
    (
        "conv_batch_norm",
        {**CONV, "training": True, "updates": True, "eps": 1e-5, "activation": activations.relu},
        [IMAGE, (4,), (4,), (3, 4, 4, 4), (4,), variances(4), None, None, (4, 6, 2, 2), None],
        {"momentum": 0.3},
    ),
    ("layer_norm", {"shape": (7,), "eps": 1e-5, "activation": LEARNING}, [(5, 7), (7,), (7,), (5, 7), ()], {}),
    ("rms_norm", {"shape": (7,), "eps": 1e-5}, [(5, 7), (7,)], {}),
    ("group_norm", {"groups": 2, "eps": 1e-5, "activation": activations.silu}, [IMAGE, (6,), (6,), IMAGE], {}),
    ("softmax", {"dim": 0}, [(5, 7)], {}),
    ("log_softmax", {"dim": 1}, [(5, 7)], {}),
    ("cross_entropy", {"label_smoothing": 0.1}, [(5, 7), labels(5, 7)], {}),
    ("linear_cross_entropy", {"ignore_index": 1}, [(5, 7), (4, 7), labels(5, 4), (4,)], {}),
    ("dropout", {}, [(5, 7), labels(1, 2**62)], {"p": 0.3}),
    ("rotary", {}, [(3, 5, 8), (5, 8), (5, 8)], {}),
    ("max_pool2d", WINDOW, [IMAGE], {}),
    ("avg_pool2d", WINDOW, [IMAGE], {}),
    ("adaptive_avg_pool2d", {"size": (3, 2)}, [IMAGE], {}),
    ("unfold", FOLD, [IMAGE], {}),
    ("fold", {**FOLD, "output_size": (7, 5)}, [(3, 12, 16), None], {}),
]


def test_every_op_has_a_case():
    assert {name for name, *_ in CASES} == set(OPS)


@pytest.mark.parametrize(("name", "settings", "inputs", "numbers"), CASES, ids=[name for name, *_ in CASES])
def test_the_op_keeps_the_promises(name, settings, inputs, numbers, runs_kernels):
    tensors = [None if x is None else x() if callable(x) else randn(*x) for x in inputs]
    tilewise.testing.check(OPS[name](**settings), *tensors, **numbers)


FIRST_ORDER = [case for case in CASES if case[0] != "conv_weight_gradient"]  # it serves second derivatives


first_order = pytest.mark.parametrize("case", FIRST_ORDER, ids=[name for name, *_ in FIRST_ORDER])


def differentiable_call(name, settings, inputs, numbers):
    """The results, and the leaves that they depend on."""
    op, tensors = OPS[name](**settings), [None if x is None else x() if callable(x) else randn(*x) for x in inputs]
    tensors, numbers = op.signature.split(op.signature.bind(op, tuple(tensors), dict(numbers)))
    pairs = zip(tensors, op.gradients(*tensors), strict=True)
    leaves = {i: x.requires_grad_() for i, (x, spec) in enumerate(pairs) if spec and x is not None}
    results = op(*[x.clone() if i in leaves else x for i, x in enumerate(tensors)], **numbers)
    return as_tuple(results), list(leaves.values())


@first_order
def test_its_flops_are_the_references(case, runs_kernels):
    def flops():
        with FlopCounterMode(display=False) as counter:
            sum(y.sum() for y in differentiable_call(*case)[0]).backward()
        return counter.get_total_flops()

    ours = flops()
    with tilewise.disabled():
        assert ours == flops()


@first_order
def test_batched_gradients_are_those_of_each_alone(case, runs_kernels, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    (y, *_), leaves = differentiable_call(*case)
    dys = randn(2, *y.shape, dtype=y.dtype)
    grad = partial(torch.autograd.grad, y, leaves, retain_graph=True, allow_unused=True)
    batched = [None if grads is None else grads[1] for grads in grad(dys, is_grads_batched=True)]
    torch.testing.assert_close(batched, list(grad(dys[1])), rtol=1e-4, atol=1e-4)
