"""The norm, pooling, dropout and loss layers as stand-ins for their torch.nn namesakes."""

import copy
import inspect

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

import tilewise
from helpers import DEVICE, compare, names, only_kernels, randn
from tilewise import nn
from tilewise.kernels.runtime import recording
from tilewise.nn import functional as F

LAYERS = [
    ("BatchNorm1d", (4,), (5, 4)),
    ("BatchNorm1d", (4, 1e-3, None), (5, 4, 3)),
    ("BatchNorm2d", (4, 1e-5, 0.3, False), (2, 4, 3, 3)),
    ("BatchNorm3d", (4, 1e-5, 0.1, True, False), (2, 4, 2, 3, 3)),
    ("LayerNorm", ((3, 5),), (2, 3, 5)),
    ("RMSNorm", (5,), (2, 3, 5)),
    ("MaxPool2d", (3, 2, 1, 1, False, True), (2, 3, 6, 6)),
    ("AvgPool2d", (3, 2, 1, True, False), (2, 3, 6, 6)),
    ("AdaptiveAvgPool2d", ((None, 2),), (2, 3, 6, 6)),
    ("Softmax", (0,), (4, 5)),
    ("LogSoftmax", (1,), (4, 5)),
    ("CrossEntropyLoss", (torch.arange(5.0), None, -100, None, "sum", 0.1), (4, 5)),
]


@pytest.mark.parametrize("swapped", [False, True])
@pytest.mark.parametrize(("name", "arguments", "shape"), LAYERS)
def test_a_layer_follows_its_namesake_through_training_and_evaluation(name, arguments, shape, swapped):
    theirs = getattr(torch.nn, name)(*arguments).to(DEVICE)
    if swapped:  # as convert does it, without our __init__
        ours = copy.deepcopy(theirs)
        ours.__class__ = getattr(nn, name)
    else:
        ours = getattr(nn, name)(*arguments).to(DEVICE)
    assert isinstance(ours, type(theirs)) and isinstance(ours, nn.Module)
    assert repr(ours) == repr(theirs)
    for training in (True, True, False):
        inputs = [randn(*shape) + 2 for _ in range(2 if "Loss" in name else 1)]
        with only_kernels(["add", "reciprocal", "mul"]) as launches:  # for momentum=None
            y = ours.train(training)(*inputs)
        assert launches
        torch.testing.assert_close(y, theirs.train(training)(*inputs))
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("name", ["BatchNorm1d", "LayerNorm", "RMSNorm"])
def test_norms_fuse_in_one_launch(name):
    x, r = randn(6, 4), randn(6, 4)
    expected = (getattr(torch.nn, name)(4, device=DEVICE)(x) + r).relu()
    layer = getattr(nn, name)(4, device=DEVICE, activation="relu")
    with recording() as launches:
        torch.testing.assert_close(layer(x, residual=r), expected)
        nn.Sequential(getattr(nn, name)(4, device=DEVICE), nn.GELU())(x)
    assert names(launches) == ["normalize"] * 2


def test_dropout_is_off_in_evaluation():
    x, layer = randn(100), nn.Dropout(0.5)
    assert 20 < layer(x).count_nonzero() < 80
    assert layer.eval()(x) is x


def test_a_refused_batch_is_not_counted():
    layer = nn.BatchNorm1d(4, device=DEVICE)
    with pytest.raises(ValueError, match="more than 1 value"):
        layer(randn(1, 4))
    assert layer.num_batches_tracked == 0


@pytest.mark.parametrize(
    ("name", "arguments", "shape"), [*LAYERS[:6], ("Linear", (2, 3), ()), ("Conv2d", (2, 3, 1), ())]
)
def test_skip_init_finds_the_namesakes_arguments(name, arguments, shape):
    ours, theirs = (list(inspect.signature(getattr(package, name)).parameters) for package in (nn, torch.nn))
    assert ours[: len(theirs) + 1] == [*theirs, "activation"]
    assert type(torch.nn.utils.skip_init(getattr(nn, name), *arguments)) is getattr(nn, name)
    assert type(torch.nn.utils.skip_init(getattr(nn, name), *arguments, activation="relu")) is nn.Activated


def test_the_rest_of_torch_nn_is_pytorchs_own():
    from tilewise.nn import Embedding, init

    assert (Embedding, init, nn.Parameter) == (torch.nn.Embedding, torch.nn.init, torch.nn.Parameter)
    assert {name for name in dir(torch.nn) if not name.startswith("_")} <= set(dir(nn))
    assert {"Embedding", "Parameter", "Residual"} <= set(nn.__all__) <= set(dir(nn))
    assert nn.functional is F and nn.Linear is not torch.nn.Linear
    with pytest.raises(AttributeError, match="Linaer"):
        nn.Linaer()


@given(
    name=st.sampled_from(["Conv2d", "ConvTranspose2d"]),
    kernel=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    stride=st.integers(1, 3),
    padding=st.sampled_from([0, 1, (0, 2), "same", "valid"]),
    dilation=st.integers(1, 2),
    batch=st.sampled_from([(), (3,)]),
)
def test_a_convolution_knows_its_results_shape(name, kernel, stride, padding, dilation, batch):
    assume(not isinstance(padding, str) or (name == "Conv2d" and stride == 1))
    extra = {} if name == "Conv2d" else {"output_padding": stride - 1}
    layer = getattr(nn, name)(4, 6, kernel, stride, padding, dilation=dilation, groups=2, device="meta", **extra)
    x = torch.empty(*batch, 4, 7, 8, device="meta")
    assert layer.result_shape(x) == layer(x).shape


@pytest.mark.parametrize(
    "call",
    [
        lambda f, x, n: f.softmax(x, n),
        lambda f, x, n: f.layer_norm(x, (n,)),
        lambda f, x, n: f.avg_pool2d(x, 2, divisor_override=n),
        lambda f, x, n: f.cross_entropy(x[0], torch.tensor([1, 2], device=DEVICE), ignore_index=n),
    ],
)
def test_an_integer_may_be_numpys_but_not_a_float(call):
    x = randn(2, 2, 2)
    torch.testing.assert_close(call(F, x, np.int64(2)), call(torch.nn.functional, x, 2))
    with pytest.raises(TypeError, match="must be an int, but got float"):
        call(F, x, 2.0)


@pytest.mark.parametrize("shape", [(3, 4), (2, 1, 2, 3, 4)])
def test_the_global_mean_takes_any_rank(shape):
    compare(nn.AdaptiveAvgPool2d(1), torch.nn.AdaptiveAvgPool2d(1), randn(*shape))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_follows_cudas_rules(dtype):
    x, weight = randn(2, 4, 4, 4, dtype=dtype, grad=True), randn(4, grad=True)
    target = torch.randint(4, (2, 4, 4), device=DEVICE)
    rms_in_float32 = torch._C._dispatch_has_kernel_for_dispatch_key("aten::rms_norm", "AutocastCUDA")
    calls = [
        (torch.float32, lambda f, x: f.layer_norm(x, (4,), weight)),
        (torch.float32 if rms_in_float32 else dtype, lambda f, x: f.rms_norm(x, (4,), weight, 1e-5)),
        (torch.float32, lambda f, x: f.softmax(x, 1)),
        (torch.float32, lambda f, x: f.log_softmax(x, 1)),
        (torch.float32, lambda f, x: f.cross_entropy(x, target, weight.detach().abs())),
        (dtype, lambda f, x: f.batch_norm(x, None, None, weight, None, True)),
        (dtype, lambda f, x: f.max_pool2d(x, 2)),
    ]
    for expected_dtype, call in calls:
        with torch.autocast(DEVICE, dtype), only_kernels(["abs"]):
            y = call(F, x)
        expected = call(torch.nn.functional, x.float()).to(expected_dtype)
        torch.testing.assert_close(y, expected)
        dy = torch.randn_like(y)
        torch.testing.assert_close(*(torch.autograd.grad(result, x, dy) for result in (y, expected)))


@pytest.mark.parametrize(("name", "arguments", "shape"), LAYERS[2::2])
def test_meta_tensors_and_transforms_run_the_reference(name, arguments, shape):
    layer, x = getattr(nn, name)(*arguments).to(DEVICE).eval(), randn(*shape)
    expected = layer(x)
    with recording() as launches:
        torch.testing.assert_close(torch.func.vmap(layer)(x[None])[0], expected)
        assert layer.to("meta")(x.to("meta")).shape == expected.shape
    assert not launches


def block(x, weight, target, mean, variance):
    """Every operator but dropout, whose seed a compiled graph may draw in its own way.

    It overwrites a residual and the logits, which PyTorch's backward would not read and ours does.
    """
    y = F.batch_norm(x, mean, variance, weight, None, True, activation="relu", residual=x)
    y = F.max_pool2d(y, 3, 2, 1) + F.avg_pool2d(F.batch_norm(x, weight.detach(), weight.detach().exp()), 2)
    shift = weight * 1
    y = F.layer_norm(F.adaptive_avg_pool2d(y, 1).flatten(1), (4,), weight, activation="gelu", residual=shift)
    logits = F.log_softmax(F.rms_norm(y, (4,)), 0) * 1
    loss = F.cross_entropy(logits, target, label_smoothing=0.1)
    shift.neg_()
    if torch.compiler.is_compiling():  # eager autograd refuses this one
        logits.neg_()
    return loss


def test_compile_with_changing_batch_sizes_updates_running_statistics():
    torch.compiler.reset()
    compiled, weight = torch.compile(block, fullgraph=True, backend="aot_eager"), randn(4, grad=True)
    running = [[torch.zeros(4, device=DEVICE), torch.ones(4, device=DEVICE)] for _ in range(2)]
    for batch in (3, 7):
        x = randn(batch, 4, 6, 6).contiguous(memory_format=torch.channels_last).requires_grad_()
        if batch == 3:
            torch._dynamo.mark_dynamic(x, 0)
        target, results, launched = torch.randint(4, (batch,), device=DEVICE), [], []
        torch._dynamo.maybe_mark_dynamic(target, 0)
        for function, statistics in zip((compiled, block), running, strict=True):
            with recording() as launches, torch.compiler.set_stance("default" if batch == 3 else "fail_on_recompile"):
                loss = function(x, weight, target, *statistics)
                results.append((loss, *torch.autograd.grad(loss, (x, weight)), *statistics))
            launched.append(sorted(names(launches)))
        torch.testing.assert_close(*results)
        assert launched[0] == launched[1]


def test_a_zero_gradient_launches_nothing():
    x = randn(3, 4, 6, 6, grad=True)
    for y in (F.batch_norm(x, None, None, training=True), F.max_pool2d(x, 2), F.softmax(x, 1), F.dropout(x)):
        with recording() as launches:
            assert tilewise.is_zero(torch.autograd.grad(y, x, tilewise.zeros_like(y))[0])
        assert not launches
