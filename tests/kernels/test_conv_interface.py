"""Convolution's promises at the three levels: buffers, formats, errors, autograd, layers and compiling."""

import copy
import inspect

import pytest
import torch

import opinfo
from helpers import DEVICE, Operators, compare, only_kernels, randn, saved_tensors
from tilewise import kernels, nn
from tilewise.kernels.runtime import recording
from tilewise.nn import functional as F

FORMS = [f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)]
TF = torch.nn.functional


@pytest.fixture(autouse=True)
def _full_precision():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def channels_last(x):
    return x.to(memory_format=torch.channels_last)


@pytest.mark.parametrize("name", [*FORMS, "unfold"])
def test_pytorchs_samples_and_errors(name):
    opinfo.check_samples(f"nn.functional.{name}", getattr(F, name), most=3, reduction=True)
    opinfo.check_errors(f"nn.functional.{name}", getattr(F, name))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("window", [(3, 1, 1, 2), ((2, 3), (2, 1), (0, 2), (3, 1)), (2, 2, 3, 4)])
def test_fold_and_unfold(window, dtype):
    x = randn(2, 3, 9, 8, dtype=dtype)
    columns = torch.randn_like(TF.unfold(x, *window))
    for ours, theirs, given in (
        (lambda x: F.unfold(x, *window), lambda x: TF.unfold(x, *window), channels_last(x)),
        (lambda c: F.fold(c, (9, 8), *window), lambda c: TF.fold(c, (9, 8), *window), columns),
        (nn.Fold((9, 8), *window), torch.nn.Fold((9, 8), *window), columns[0]),
    ):
        compare(ours, theirs, given, terms=theirs)
    out = torch.empty_like(columns)
    assert kernels.unfold(x, *window, out=out) is out
    assert torch.equal(out, nn.Unfold(*window)(x))
    expected = x.double() + TF.fold(columns.double(), (9, 8), *window)
    torch.testing.assert_close(kernels.fold(columns, (9, 8), *window, out=x, accumulate=True), expected.to(dtype))


@pytest.mark.parametrize(
    ("transposed", "groups", "algorithm"),
    [(False, 1, None), (False, 1, "im2col"), (False, 4, None), (False, 2, "direct"), (True, 1, None), (True, 4, None)],
)
def test_level_1_with_buffers_allocates_nothing_and_accumulates(transposed, groups, algorithm):
    name = "conv_transpose" if transposed else "conv"
    x, w, b = leaves = randn(2, 4, 4, 5, grad=True), randn(4, 4 // groups, 3, 3, grad=True), randn(4, grad=True)
    geometry = {"stride": 2, "padding": 1, "groups": groups}
    expected = TF.silu(getattr(TF, f"{name}2d")(x, w, b, **geometry))
    dy, y, saved = (torch.randn_like(expected) for _ in range(3))
    grads = tuple(map(torch.ones_like, leaves))
    options = {**geometry, "activation": "silu", "saved": saved, "algorithm": algorithm}
    options["workspace"] = kernels.Workspace()

    def step():
        assert getattr(kernels, name)(x, w, b, out=y, **options) is y
        getattr(kernels, f"{name}_backward")(dy, x, w, out=grads, accumulate=True, **options)

    step(), step(), step()  # as written, recorded, replayed
    with Operators() as operators:
        step()
    assert operators.allocated == operators.computing == []
    assert y._version >= 4 and grads[1]._version >= 4
    torch.testing.assert_close(y, expected)
    for found, exact in zip(grads, torch.autograd.grad(expected, leaves, dy), strict=True):
        torch.testing.assert_close(found, 1 + 4 * exact, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("device", [DEVICE, "meta"])
@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize("layouts", [(False, False), (True, False), (False, True)])
def test_the_result_is_channels_last_if_an_operand_is(layouts, groups, device):
    operands = randn(1, 4, 3, 3), randn(4, 4 // groups, 2, 2)
    x, w = (channels_last(t) if is_last else t for t, is_last in zip(operands, layouts, strict=True))
    x, w = x.to(device).requires_grad_(), w.to(device).requires_grad_()
    y = F.conv2d(x, w, groups=groups, residual=torch.ones(1, 4, 2, 2, device=device), activation="relu")
    assert y.stride() == ((16, 1, 8, 4) if any(layouts) else (16, 4, 2, 1))
    assert y._base is None
    if device != "meta":
        assert torch.autograd.grad(y.sum(), w)[0].stride() == w.stride()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"groups": 2}, RuntimeError, "to have 8 channels, but it has 4"),
        ({"groups": 4}, RuntimeError, "multiple of 4"),
        ({"dilation": 3}, RuntimeError, "kernel is larger"),
        ({"stride": 0}, RuntimeError, "stride must be at least 1, but got 0"),
        ({"stride": 1.0}, TypeError, "stride must be an int"),
        ({"stride": (1, 1, 1)}, RuntimeError, "one integer or 2"),
        ({"padding": (1, -1)}, RuntimeError, "padding must be at least 0, but got -1"),
        ({"padding": "same", "stride": 2}, RuntimeError, "needs a stride of 1"),
        ({"padding": "full"}, RuntimeError, "'same' or 'valid'"),
        ({"bias": randn(5)}, RuntimeError, r"bias has shape \(5,\)"),
        ({"bias": randn(6, dtype=torch.float64)}, RuntimeError, "bias has dtype"),
        ({"bias": torch.empty(6, device="meta")}, RuntimeError, "same device"),
        ({"bias": 1.0}, TypeError, "bias must be a Tensor"),
        ({"residual": randn(6)}, RuntimeError, "does not broadcast"),
        ({"algorithm": "winograd"}, ValueError, "one of implicit"),
        ({"algorithm": "matrix"}, ValueError, "windows that do not overlap"),
        ({"out": randn(1, 6, 3, 4)}, RuntimeError, "out has shape"),
    ],
)
def test_bad_input_is_refused_before_any_launch(change, error, message):
    x, w = randn(1, 4, 5, 5), randn(6, 4, 3, 3)
    for function in [kernels.conv] + [F.conv2d] * ("out" not in change):
        with recording() as launches, pytest.raises(error, match=message):
            function(x, w, **change)
        assert not launches


def test_more_bad_input():
    x = randn(1, 4, 5, 5)
    with pytest.raises(RuntimeError, match="out overlaps input"):
        kernels.conv(x, randn(4, 4, 3, 3), padding=1, out=x)
    with pytest.raises(RuntimeError, match="grad_output has shape"):
        kernels.conv_backward(x, x, randn(4, 4, 3, 3))
    with pytest.raises(ValueError, match="needs groups=1"):
        F.conv2d(x, randn(4, 1, 3, 3), groups=4, algorithm="im2col")
    with pytest.raises(RuntimeError, match="output_padding"):
        F.conv_transpose2d(x, randn(4, 1, 3, 3), stride=2, output_padding=2)
    with pytest.raises(RuntimeError, match=r"channels \* 4, 16"):
        F.fold(randn(1, 8, 15), 5, 2)
    with pytest.raises(RuntimeError, match="larger than the image"):
        F.unfold(x, 7)


@pytest.mark.parametrize(("batch", "channels"), [(0, 2), (2, 0)])
def test_empty_input(batch, channels):
    x, w, b = leaves = randn(batch, channels, 5, 5, grad=True), randn(3, channels, 3, 3, grad=True), randn(3, grad=True)
    y = F.conv2d(x, w, b, activation="relu")
    assert y.shape == TF.conv2d(x, w, b).shape
    for create_graph in (False, True):
        grads = torch.autograd.grad(y.sum(), leaves, retain_graph=True, create_graph=create_graph)
        torch.testing.assert_close(grads, tuple(map(torch.zeros_like, leaves)))


def test_only_what_is_needed_is_saved():
    x, w = randn(1, 4, 4, 4), randn(64, 4, 3, 3, grad=True)
    with saved_tensors() as saved:
        y = F.conv2d(x, w, activation="relu")
    assert [t.nbytes for t in saved] == [x.nbytes, y.numel() // 8]
    with recording() as launches:
        y.relu_().sum().backward()
    assert "implicit_gemm_kernel" not in [launch.name for launch in launches]


@pytest.mark.parametrize(
    ("name", "activation", "geometry"),
    [
        ("conv2d", "silu", {"stride": 2, "padding": 1}),
        ("conv2d", "leaky_relu", {"padding": "same", "groups": 2}),
        ("conv_transpose2d", "tanh", {"stride": 2, "padding": 1, "output_padding": 1}),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_a_gradient_penalty(name, activation, geometry):
    shapes = (2, 2, 4, 5), (2, 2 // geometry.get("groups", 1), 3, 2), (2,)
    leaves = [randn(*shape, dtype=torch.float64, grad=True) for shape in shapes]

    def penalty(y):
        grads = torch.autograd.grad(y.square().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), leaves)

    expected = penalty(getattr(TF, activation)(getattr(TF, name)(*leaves, **geometry)))
    with Operators() as operators:
        found = penalty(getattr(F, name)(*leaves, **geometry, activation=activation))
    assert not [op for op in operators.computing if "conv" in op or "mm" in op]
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Conv1d", {"padding": "same", "padding_mode": "circular"}),
        ("Conv2d", {"padding": (1, 2), "padding_mode": "reflect", "bias": False}),
        ("Conv3d", {"padding": 1, "padding_mode": "replicate", "stride": 2}),
        ("ConvTranspose1d", {"stride": 3, "output_padding": 2}),
        ("ConvTranspose2d", {"stride": 2, "padding": 1, "groups": 2}),
        ("ConvTranspose3d", {"dilation": 2}),
    ],
)
def test_layers_lazy_layers_and_converted_layers_follow_their_namesakes(name, options, runs_kernels):
    x = randn(1, 2, *[3] * int(name[-2]))
    theirs = getattr(torch.nn, name)(2, 4, 2, **options, device=DEVICE)
    ours = getattr(nn, name)(2, 4, 2, **options, device=DEVICE, activation="relu")
    lazy = getattr(nn, f"Lazy{name}")(4, 2, **options, device=DEVICE, activation="relu")
    for kind in (name, f"Lazy{name}"):
        arguments = [list(inspect.signature(getattr(package, kind)).parameters) for package in (nn, torch.nn)]
        assert arguments[0] == [*arguments[1], "activation", "algorithm"]
    converted = copy.deepcopy(theirs)
    converted.__class__ = type(ours.layer)
    ours.load_state_dict(theirs.state_dict())
    expected = theirs(x)
    r = torch.randn_like(expected)
    assert ours.layer.result_shape(x) == expected.shape
    torch.testing.assert_close(ours(x, residual=r), (expected + r).relu())
    torch.testing.assert_close(converted(x), expected)
    assert lazy(x, residual=r).min() == 0
    assert type(lazy.layer) is type(ours.layer) and repr(lazy) == repr(ours)
    assert isinstance(ours.layer, type(theirs)) and repr(converted) == repr(theirs)


def test_a_transposed_layer_takes_an_output_size(runs_kernels):
    ours, x = nn.ConvTranspose2d(2, 3, 3, 2, 1, device=DEVICE), randn(1, 2, 3, 3)
    torch.testing.assert_close(ours(x, (6, 5)), torch.nn.ConvTranspose2d.forward(ours, x, (6, 5)))


def test_autocast():
    x, w, r = randn(1, 3, 5, 5, grad=True), randn(4, 3, 3, 3, grad=True), randn(1, 4, 3, 3)
    with torch.autocast(DEVICE, torch.bfloat16):
        expected = TF.conv2d(x, w)
        with only_kernels():
            y, summed = F.conv2d(x, w), F.conv2d(x, w, residual=r, activation="relu")
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(summed, (expected + r).relu(), atol=0.05, rtol=0.02)
    found, exact = (torch.autograd.grad(z.sum(), (x, w)) for z in (summed, (expected + r).relu()))
    torch.testing.assert_close(found, exact, atol=0.05, rtol=0.02)


def test_compiles_whole_with_changing_batch_sizes():
    first = nn.Conv2d(2, 20, 3, 2, 1, activation="relu", device=DEVICE).to(memory_format=torch.channels_last)
    second = nn.ConvTranspose2d(20, 2, 2, 2, activation="gelu", device=DEVICE)

    def model(x):
        return F.fold(F.unfold(second(first(x), residual=x), 2), 4, 2)

    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for batch in (2, 3, 5):
        leaves = [randn(batch, 2, 4, 4, grad=True), *first.parameters(), *second.parameters()]
        with torch.compiler.set_stance("fail_on_recompile" if batch == 5 else "default"):
            found, expected = compiled(leaves[0]), model(leaves[0])
        assert torch.equal(found, expected)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), leaves) for y in (found, expected)), rtol=0, atol=0)


def test_a_compiled_layer_whose_input_is_its_residual():
    x, w = leaves = randn(1, 2, 4, grad=True), randn(2, 2, 3, grad=True)
    compiled = torch.compile(lambda x: F.conv1d(x, w, padding=1, residual=x), fullgraph=True, backend="aot_eager")
    found, expected = (torch.autograd.grad(y.sum(), leaves) for y in (compiled(x), TF.conv1d(x, w, padding=1) + x))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("groups", [1, 2])
def test_a_broadcast_float64_residual(groups):
    x, w, r = randn(2, 2, 4), randn(2, 2 // groups, 3), randn(2, 1, dtype=torch.float64, grad=True)
    with only_kernels():
        y = F.conv1d(x, w, groups=groups, residual=r, activation="tanh")
        (dr,) = torch.autograd.grad(y, r, torch.ones_like(y))
    expected = (F.conv1d(x, w, groups=groups) + r).tanh()
    torch.testing.assert_close((y, dr), (expected, *torch.autograd.grad(expected.sum(), r)), rtol=1e-12, atol=1e-12)


def test_vmap_takes_the_reference():
    xs, w = randn(3, 2, 5), randn(4, 2, 2)
    found = torch.vmap(lambda x: F.conv1d(x, w, padding="same", activation="relu"))(xs)
    torch.testing.assert_close(found, F.conv1d(xs, w, padding="same", activation="relu"))


@pytest.mark.parametrize("geometry", [{"stride": 2, "output_padding": 1}, {"dilation": 2, "output_padding": 1}])
def test_batched_gradients_of_a_transposed_convolution_take_the_reference(geometry):
    leaves = randn(1, 2, 3, grad=True), randn(2, 2, 3, grad=True), randn(2, grad=True)
    ys = [package.conv_transpose1d(*leaves, padding=1, **geometry) for package in (F, TF)]
    dys = randn(2, *ys[0].shape)
    torch.testing.assert_close(*(torch.autograd.grad(y, leaves, dys, is_grads_batched=True) for y in ys))


def test_autocast_does_not_lower_the_gradients_of_a_float32_call(runs_kernels):
    leaves = randn(1, 2, 5, grad=True), randn(2, 2, 3, grad=True), randn(2, grad=True)
    ys, dy = [package.conv1d(*leaves) for package in (F, TF)], randn(1, 2, 3)
    with torch.autocast(DEVICE, torch.bfloat16):
        torch.testing.assert_close(*(torch.autograd.grad(y, leaves, dy, create_graph=True) for y in ys))


@pytest.mark.parametrize("on_the_instance", [False, True])
def test_a_replaced_conv_forward_is_called(on_the_instance):
    class Causal(nn.Conv1d):
        def _conv_forward(self, input, weight, bias):
            return super()._conv_forward(TF.pad(input, (2, 0)), 2 * weight, bias)

    def causal(x, weight, bias):
        return TF.conv1d(TF.pad(x, (2, 0)), 2 * weight, bias)

    layer, x = Causal(2, 2, 3, device=DEVICE), randn(1, 2, 2)
    if on_the_instance:
        layer = nn.Conv1d(2, 2, 3, device=DEVICE)
        layer._conv_forward = causal
    expected = causal(x, layer.weight, layer.bias)
    with Operators() as operators:
        torch.testing.assert_close(layer(x, residual=x), expected + x)
    assert any("conv" in op for op in operators.computing) == on_the_instance
    for model, exact in ((nn.Sequential(layer), expected), (nn.Residual(layer), expected + x)):
        torch.testing.assert_close(nn.Sequential(model, nn.ReLU())(x), exact.relu())
