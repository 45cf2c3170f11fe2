"""Convolution against PyTorch, on every algorithm."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewise
from helpers import DEVICE, FLOATS, LAYOUTS, compare, only_kernels, randn
from tilewise.kernels import reference
from tilewise.nn import functional as F

ALGORITHMS = ["implicit", "matrix", "direct", "im2col"]


@pytest.fixture(autouse=True)
def _full_precision():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def function_name(weight, transposed):
    return f"conv{'_transpose' * transposed}{weight.dim() - 2}d"


def check(x, w, b=None, r=None, activation=None, algorithm=None, transposed=False, grad_output=None, **geometry):
    name = function_name(w, transposed)

    def pytorch(activation):
        def function(x, w, b, r):
            # Some of PyTorch's CPU backends mishandle odd layouts, and its 16-bit ones round partial sums.
            wide = [
                t if t is None else t.contiguous().to(torch.promote_types(t.dtype, torch.float32)) for t in (x, w, b)
            ]
            return reference.finish(getattr(torch.nn.functional, name)(*wide, **geometry).to(x.dtype), r, activation)

        return function

    def ours(x, w, b, r):
        return getattr(F, name)(x, w, b, **geometry, activation=activation, residual=r, algorithm=algorithm)

    theirs = pytorch(tilewise.registered_activations().get(activation))
    return compare(ours, theirs, x, w, b, r, terms=pytorch(None), grad_output=grad_output)


def layer(batch, channels, out, sizes, kernel, groups=1, dtype=torch.float32, transposed=False, layout=torch.clone):
    w = randn(*((channels, out // groups) if transposed else (out, channels // groups)), *kernel)
    w = (w / (w.numel() / out) ** 0.5).to(dtype)
    return layout(randn(batch, channels, *sizes, dtype=dtype)), layout(w), randn(out, dtype=dtype)


@pytest.mark.parametrize("algorithm", ["implicit", "direct", "im2col"])
def test_a_stride_that_leaves_a_remainder(algorithm):
    x, w = torch.ones(1, 1, 4, 4, device=DEVICE, requires_grad=True), torch.ones(1, 1, 3, 3, device=DEVICE)
    with only_kernels() as launches:
        y = F.conv2d(x, w, stride=2, padding=1, algorithm=algorithm)
        (dx,) = torch.autograd.grad(y, x, torch.ones_like(y))
    assert launches
    assert y[0, 0].tolist() == [[4, 6], [6, 9]]
    assert dx[0, 0].tolist() == [[a * b for b in (1, 2, 1, 1)] for a in (1, 2, 1, 1)]


@pytest.mark.parametrize("algorithm", [*ALGORITHMS, None])
@settings(max_examples=14)
@given(random=st.randoms(use_true_random=True))
def test_any_geometry_layout_and_dtype(algorithm, random):
    rank, transposed, dtype = random.choice([1, 2, 2, 3]), random.random() < 0.4, random.choice(FLOATS)

    def each(*choices):
        return [random.choice(choices) for _ in range(rank)]

    def tensor(x):
        return random.choice([*LAYOUTS, *[channels_last] * 3 * (x.dim() > 2)])(x)

    kernel, stride = each(*[1, 2, 3, 4][: 5 - rank]), each(*[1, 1, 2, 3][: 6 - rank])
    dilation, padding = each(1, 1, 2, 3), each(0, 0, 1, 2, 4)
    groups = 1 if algorithm in ("matrix", "im2col") else random.choice([1, 2, 3])
    if algorithm == "matrix":
        stride, dilation, padding = [k + random.choice([0, 0, 1]) for k in kernel], each(1), each(0)
    widths = [1, 2] if algorithm == "direct" else [1, 3, 8, 20]
    channels, out = (groups * random.choice(widths) for _ in range(2))
    geometry = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    margins = [d * (k - 1) - 2 * p for k, d, p in zip(kernel, dilation, padding, strict=True)]
    least = [max(-(m // s) if transposed else m, 0) + 1 for m, s in zip(margins, stride, strict=True)]
    sizes = [n + random.randrange([20, 6, 3][rank - 1]) for n in least]
    if transposed:
        geometry["output_padding"] = [random.randrange(max(s, d)) for s, d in zip(stride, dilation, strict=True)]
    x, w, b = layer(random.choice([1, 2]), channels, out, sizes, kernel, groups, dtype, transposed, tensor)
    if random.random() < 0.15:
        x = x[0]
    shape = getattr(torch.nn.functional, function_name(w, transposed))(x.to("meta"), w.to("meta"), **geometry).shape
    r, dy = (tensor(randn(*shape, dtype=dtype)) for _ in range(2))
    extras = random.choice([None, b]), random.choice([None, r]), random.choice([None, "relu", "silu", "tanh"])
    check(x, w, *extras, algorithm, transposed, dy, **geometry)
