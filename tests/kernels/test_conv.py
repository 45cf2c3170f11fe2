"""Convolution against PyTorch, on every algorithm."""

import itertools
from functools import partial

import pytest
import torch
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewise
from helpers import (
    DEVICE,
    FLOATS,
    LAYOUTS,
    channels_last,
    compare,
    finish,
    names,
    needs_interpreter,
    only_kernels,
    randn,
)
from tilewise.kernels.conv.implicit import tiles
from tilewise.kernels.runtime import H100, pinned, target_of
from tilewise.nn import functional as F

ALGORITHMS = ["implicit", "matrix", "direct", "im2col"]


@pytest.fixture(autouse=True)
def _full_precision():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def function_name(weight, transposed):
    return f"conv{'_transpose' * transposed}{weight.dim() - 2}d"


def check(x, w, b=None, r=None, activation=None, algorithm=None, transposed=False, grad_output=None, **geometry):
    name = function_name(w, transposed)

    def pytorch(activation):
        def function(x, w, b, r):
            # Some of PyTorch's CPU backends mishandle odd layouts, and its 16-bit ones round partial sums.
            # Some of cuDNN's algorithms spread a NaN over a whole tile.
            dtype = torch.promote_types(x.dtype, torch.float32)
            wide = [t if t is None else t.contiguous().to("cpu", dtype) for t in (x, w, b)]
            return finish(getattr(torch.nn.functional, name)(*wide, **geometry).to(x), r, activation)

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


@pytest.mark.parametrize("layout", [torch.clone, channels_last])
@settings(max_examples=14)
@given(random=st.randoms(use_true_random=True))
def test_sliding_over_any_geometry(layout, random):
    rank, transposed, dtype = random.choice([1, 2, 2]), random.random() < 0.25, random.choice(FLOATS)
    depth = 1 if dtype == torch.float64 else random.choice([1, 2])
    shapes = [(1, 1), (2, 1), (3, 1), (3, 1), (3, 1), (2, 2), (4, 1)] if rank == 2 else [(2, 3), (4, 1), (3, 2)]
    kernel, dilation = zip(*(random.choice(shapes) for _ in range(rank)), strict=True)
    reaches = [(k - 1) * d for k, d in zip(kernel, dilation, strict=True)]
    stride, padding = [random.choice([1, 2]) for _ in kernel], [random.randint(0, reach) for reach in reaches]
    sizes = [reach + random.randint(1, most) for reach, most in zip(reaches, (3, 18)[-rank:], strict=True)]
    groups = random.choice([3, 5, 36] if layout is channels_last and rank == 2 else [3, 5])
    x, w, b = layer(2, groups * depth, groups * depth, sizes, kernel, groups, dtype, transposed, layout)
    geometry = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    shape = getattr(torch.nn.functional, function_name(w, transposed))(x.to("meta"), w.to("meta"), **geometry).shape
    r, dy = (layout(randn(*shape, dtype=dtype)) for _ in range(2))
    extras = b, random.choice([None, None, None, r]), random.choice([None, "relu", "leaky_relu", "silu", "tanh"])
    with pinned("sliding", chunk_steps=random.choice([3, 100])):
        launched = names(check(x, w, *extras, None, transposed, dy, **geometry))
    assert "sliding" in launched and "tapwise" not in launched


@pytest.mark.core(channels=6)
@pytest.mark.core(channels=32)
@pytest.mark.parametrize(("layout", "channels"), [(torch.clone, 6), (channels_last, 32), (channels_last, 36)])
def test_depthwise_takes_one_pass_in_each_direction(layout, channels):
    operands = layer(3, channels, channels, (4, 24), (3, 3), channels, torch.bfloat16, layout=layout)
    dy = torch.randn_like(operands[0])
    launched = names(check(*operands, activation="relu6", grad_output=dy, padding=1, groups=channels))
    assert [name for name in launched if name != "reduce_partials"] == ["sliding", "sliding"]


@pytest.mark.core(layout=channels_last)
@pytest.mark.parametrize("layout", [torch.clone, channels_last])
def test_groups_of_two_channels_slide(layout):
    operands = layer(2, 36, 36, (4, 8), (3, 3), 18, torch.bfloat16, layout=layout)
    assert names(check(*operands, activation="relu", padding=1, groups=18)).count("sliding") == 3


@pytest.mark.parametrize(
    ("layout", "sizes", "kernel", "options"),
    [
        (torch.clone, (7, 9), (7, 7), {"padding": 3}),
        (channels_last, (7, 9), (7, 7), {"padding": 3}),
        (channels_last, (8, 7), (5, 5), {"padding": 2, "stride": 2}),
        (torch.clone, (150,), (31,), {"padding": "same"}),
        (channels_last, (40,), (4,), {"padding": 3}),
    ],
)
def test_large_depthwise_filters(layout, sizes, kernel, options):
    with pinned("sliding", chunk_steps=4):
        operands = layer(2, 4, 4, sizes, kernel, 4, layout=layout)
        launched = names(check(*operands, activation="gelu", groups=4, **options))
    assert "sliding" in launched and "tapwise" not in launched


@pytest.mark.core(dtype=torch.bfloat16, splits=2)
@pytest.mark.core(dtype=torch.float32, splits=1)
@pytest.mark.parametrize("splits", [1, 2])
@pytest.mark.parametrize(
    ("dtype", "precision"), [(torch.bfloat16, "native"), (torch.float32, "bf16x6"), (torch.float64, "native")]
)
def test_implicit_with_several_tiles_in_each_dimension(dtype, precision, splits):
    with pinned("implicit", block_m=64, block_n=32, block_k=64, splits=splits, precision=precision):
        operands = layer(3, 40, 40, (11, 8), (3, 2), dtype=dtype, layout=channels_last)
        launched = names(check(*operands, activation="relu", stride=(2, 1), padding=1))
    assert launched.count("implicit_gemm") == 2 and "implicit_weight_gradient" in launched


def test_implicit_splits_only_where_the_busiest_sm_gains():
    half_full, idle = (tiles.Problem(rows, 256, 2304, 1, torch.bfloat16, False) for rows in (6272, 784))
    assert tiles.choose(half_full, H100).splits == 1 < tiles.choose(idle, H100).splits
    assert tiles.Tile(128, 128, 64, 8, 3, "native", 2, 128) in tiles.menu(half_full, H100)  # as a table may say


def boxes_of(launches):
    """Of the forward operation, the input gradient and the weight gradient."""
    return [launch.arguments["BOX"] for launch in launches if launch.name.startswith("implicit")]


# The batch, the input's sizes, the kernel, the options, and the box of each operation.
BOXED = {
    "2d": (7, (4, 8), (3, 3), {"padding": 1}, [(2, 4, 8), (2, 4, 8), (1, 4, 4)]),
    "tall": (4, (8, 2), (3, 2), {"padding": (2, 1), "dilation": 2}, [(4, 8, 2), (4, 8, 2), (1, 8, 2)]),
    "1d": (1, (128,), (4,), {"padding": "same"}, [(1, 64), (1, 64), (1, 16)]),
    "3d": (1, (4, 4, 4), (2, 1, 3), {"padding": "same"}, [(1, 4, 4, 4), (1, 4, 4, 4), (1, 2, 2, 4)]),
    "strided": (4, (7, 8), (3, 3), {"padding": 1, "stride": 2}, [None, (4, 4, 4), (1, 4, 4)]),
    "subsampled": (4, (8, 7), (1, 1), {"stride": 2}, [(4, 4, 4), (4, 4, 4), (1, 4, 4)]),
    "groups": (7, (4, 2), (3, 3), {"padding": 1, "groups": 2}, [None, None, (2, 4, 2)]),
    "odd": (2, (5, 3), (3, 3), {"padding": 1}, [None, None, None]),
}


@pytest.mark.core(case="2d", layout=channels_last)
@pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
@pytest.mark.parametrize(
    ("case", "layout"), [*((case, channels_last) for case in BOXED), ("2d", torch.clone), ("strided", torch.clone)]
)
def test_implicit_takes_pixels_in_boxes(case, layout):
    batch, sizes, kernel, options, boxes = BOXED[case]
    x, w, b = layer(batch, 16, 16, sizes, kernel, options.get("groups", 1), torch.bfloat16, layout=layout)
    with pinned("implicit", boxes=True, block_m=64, block_k=16, splits=1 + (layout is torch.clone)):
        found = boxes_of(check(x, w, b, algorithm="implicit", **options))
    assert found == boxes or (not target_of(x).has_tma and found == [None, None, boxes[2]])


@pytest.mark.parametrize(("kernel", "word"), [((2, 28), tl.int32), ((3, 28), tl.int64), ((3, 60), None)])
def test_implicit_finds_the_padding_for_any_filter(kernel, word):
    operands = layer(1, 4, 4, (2, 5), kernel, dtype=torch.float16, layout=channels_last)
    forward = next(
        call for call in check(*operands, padding=(1, kernel[1] // 2)) if call.name == "implicit_gemm_kernel"
    )
    assert forward.arguments["WORD"] == word


@pytest.mark.parametrize(("width", "mask"), [(32, torch.int32), (24, torch.int8)])
def test_groups_pack_their_masks_if_they_are_whole_words(width, mask):
    launches = check(*layer(1, 16, 2 * width, (4, 4), (3, 3), 2, torch.float16), activation="relu", groups=2)
    assert mask in {x.dtype for launch in launches for x in launch.tensors}


@pytest.mark.core(transposed=False)
@pytest.mark.parametrize("transposed", [False, True])
def test_direct_with_several_tiles_in_each_dimension(transposed, small_card):
    operands = layer(2, 36, 72, (4, 3), (2, 2), 36, transposed=transposed, layout=channels_last)
    launched = names(check(*operands, None, "relu", None, transposed, stride=(2, 1), groups=36))
    assert launched.count("tapwise") == 2


@pytest.mark.core(budget=4000, layout=torch.clone)
@pytest.mark.parametrize("layout", [torch.clone, channels_last])
@pytest.mark.parametrize("budget", [700, 4000])
def test_im2col_works_in_boxes(budget, layout):
    operands = layer(2, 3, 20, (5, 9), (3, 3), layout=layout)
    with pinned("im2col", bytes=budget):
        launches = check(*operands, randn(2, 20, 3, 9), "relu", "im2col", stride=(2, 1), padding=1)
    unfolded = [launch.arguments["columns"].ptr.nbytes for launch in launches if launch.name == "unfold_kernel"]
    assert len(unfolded) >= 4 and max(unfolded) <= budget


@pytest.mark.parametrize(
    ("channels", "kernel", "options", "layout", "expected"),
    [
        (24, 1, {}, channels_last, ["pointer_matmul"]),
        (24, 1, {}, torch.clone, ["implicit_gemm"]),
        (24, 1, {"stride": 2}, channels_last, ["implicit_gemm"]),
        (24, 3, {}, channels_last, ["implicit_gemm"]),
        (24, 3, {}, torch.clone, ["copy", "copy", "implicit_gemm"]),
        (3, 3, {}, channels_last, ["copy", "copy", "implicit_gemm"]),
        (3, 2, {"stride": 2}, torch.clone, ["unfold", "pointer_matmul"]),
    ],
)
def test_the_shapes_choose_the_algorithm(channels, kernel, options, layout, expected):
    operands = layer(2, channels, 40, (4, 6), (kernel, kernel), dtype=torch.bfloat16, layout=layout)
    assert names(check(*operands, activation="relu", **options))[: len(expected)] == expected


def test_a_transposed_convolution_to_few_channels_is_a_product_and_col2im():
    operands = layer(2, 24, 3, (4, 4), (4, 4), transposed=True, layout=channels_last)
    assert names(check(*operands, None, "tanh", None, True, stride=2, padding=1))[:2] == ["pointer_matmul", "tapwise"]


@needs_interpreter
def test_a_strided_input_gradient_multiplies_no_inserted_zeros():
    operands = layer(2, 64, 64, (16, 16), (3, 3), dtype=torch.bfloat16, layout=channels_last)
    launches = check(*operands, stride=2, padding=1)
    forward, backward = (launch.work.multiplies for launch in launches if launch.name == "implicit_gemm_kernel")
    assert forward == backward == 2 * 8 * 8 * 64 * 64 * 9


@pytest.mark.core(layout=channels_last)
@pytest.mark.parametrize("layout", [torch.clone, channels_last])
def test_tf32_follows_the_flag_and_rounds_its_operands(layout):
    """With one tap and one channel, each result is one product, and 1 + 2^-10 is the next number after 1."""
    x = layout(torch.zeros(1, 4, 2, 2, device=DEVICE))
    w = x.clone()
    x[0, 0, 0, 0] = w[0, 0, 0, 0] = almost = 1 + 2**-10 - 2**-13
    leaves = x.requires_grad_(), w.requires_grad_()
    for allowed, value in ((True, 1 + 2**-10), (False, almost)):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=allowed), only_kernels():
            y = F.conv2d(x, w, algorithm="implicit")
            grads = torch.autograd.grad(y, leaves, torch.full_like(y, almost))
        assert [float(t.detach().max()) for t in (y, *grads)] == [pytest.approx(value**2, rel=2e-7)] * 3


@pytest.mark.parametrize(
    ("algorithm", "groups", "layout"),
    [("implicit", 1, channels_last), ("im2col", 1, torch.clone), (None, 4, torch.clone), (None, 4, channels_last)],
)
def test_an_infinite_pixel_reaches_only_the_sums_that_hold_it(algorithm, groups, layout):
    x, w, b = layer(1, 4, 4, (3, 5), (3, 3), groups, layout=layout)
    x[0, 0, 0, 0], x[0, 1, 2, 4], x[0, 2, 1, 2] = torch.inf, -torch.inf, torch.nan
    with pinned("implicit", precision="bf16x6", block_k=16):
        check(x, w, b, algorithm=algorithm, padding=1, groups=groups)


BORDERS = [
    pytest.param("implicit", 1, channels_last, torch.bfloat16, id="implicit"),
    pytest.param("implicit", 2, torch.clone, torch.float32, id="implicit-float32"),
    pytest.param("im2col", 1, torch.clone, torch.float32, id="im2col"),
    pytest.param("direct", 1, torch.clone, torch.float32, id="tapwise"),
    pytest.param("direct", 2, channels_last, torch.float32, id="sliding-pairs"),
    pytest.param("direct", 4, torch.clone, torch.float32, id="sliding-planes"),
    pytest.param("direct", 4, channels_last, torch.float16, id="sliding"),
]


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("algorithm", "groups", "layout", "dtype"), BORDERS)
@pytest.mark.parametrize("infinite", ["x", "w", "dy"])
def test_inf_reaches_only_the_sums_that_hold_it(infinite, algorithm, groups, layout, dtype, transposed, stride):
    """PyTorch's backends differ in whether zero padding makes terms. Nothing else beyond an edge does."""
    x, w, _ = layer(2, 4, 4, (4, 6), (3, 3), groups, dtype, transposed, layout)
    name, geometry = function_name(w, transposed), {"stride": stride, "padding": 1, "groups": groups}
    theirs = partial(getattr(torch.nn.functional, name), **geometry)
    tensors = {"x": x, "w": w, "dy": layout(randn(*theirs(x, w).shape, dtype=dtype))}
    tensors[infinite][0, 0, 0, 0], tensors[infinite][-1, -1, -1, -1] = torch.inf, -torch.inf

    def results(function, x, w, dy):
        leaves = x.detach().requires_grad_(), w.detach().requires_grad_()
        y = function(*leaves)
        return y.detach(), *torch.autograd.grad(y, leaves, dy)

    with only_kernels():
        found = results(partial(getattr(F, name), **geometry, algorithm=algorithm), **tensors)
    wide = {key: tensor.double().cpu().contiguous() for key, tensor in tensors.items()}
    answers = zip(
        found, results(theirs, **wide), results(partial(by_taps, transposed, **geometry), **wide), strict=True
    )
    for ours, padded, unpadded in answers:
        close = [ours.double().cpu().isclose(t, rtol=0.01, atol=0.01, equal_nan=True) for t in (padded, unpadded)]
        assert (close[0] | close[1]).all()


def test_an_infinite_weight_meets_no_zeros_beyond_a_box():
    x, w, _ = layer(1, 16, 16, (15,), (2,), dtype=torch.float16, transposed=True)
    w[0, 0, 0] = torch.inf  # the last pixel of the result is not reached by that tap
    with only_kernels() as launches, pinned("implicit", boxes=True, block_m=16, block_k=16):
        y = F.conv_transpose1d(x, w, algorithm="implicit")
    assert boxes_of(launches) == [(1, 16)] or not target_of(x).has_tma
    expected = torch.nn.functional.conv_transpose1d(x.double().cpu(), w.double().cpu())
    assert expected[0, 0, -1].isfinite()
    torch.testing.assert_close(y.double().cpu(), expected, atol=2e-3, rtol=2e-3)


def by_taps(transposed, x, w, stride, padding, groups):
    """A 2d convolution that has no terms for its padding."""
    function = getattr(torch.nn.functional, function_name(w, transposed))
    y = torch.zeros_like(function(x, w, stride=stride, padding=padding, groups=groups))
    small, large = (x, y) if transposed else (y, x)
    for i, j, ky, kx in itertools.product(*map(range, small.shape[2:] + w.shape[2:])):
        row, column = i * stride - padding + ky, j * stride - padding + kx
        if 0 <= row < large.shape[2] and 0 <= column < large.shape[3]:
            source, target = ((i, j), (row, column)) if transposed else ((row, column), (i, j))
            term = function(x[(..., *source, None, None)], w[..., ky, kx, None, None], groups=groups)
            y[(..., *target)] += term[..., 0, 0]
    return y


@pytest.mark.parametrize(("layout", "channels"), [(torch.clone, 6), (channels_last, 36)])
def test_an_infinite_depthwise_weight_under_an_activation(layout, channels):
    x, w, _ = layer(3, channels, channels, (5, 9), (3, 3), channels, layout=layout)
    w[1, 0, 0, 2], dy, saved = torch.inf, torch.randn_like(x), torch.randn_like(x)
    expected = torch.nn.functional.conv_transpose2d(
        torch.ops.aten.silu_backward(dy, saved).double(), w.double(), padding=1, groups=channels
    )
    options = {"padding": 1, "groups": channels, "activation": "silu", "saved": saved}
    with only_kernels(), pinned("sliding", chunk_steps=3):
        found = tilewise.kernels.conv_backward(dy, x, w, **options)
    torch.testing.assert_close(found.input, expected.float())


def test_the_gradient_of_a_sum():
    for groups in (1, 4):
        x, w, b = layer(2, 4, 4, (3, 4), (3, 3), groups, layout=channels_last)
        check(x, w, b, activation="relu", grad_output=x.new_ones(()).expand_as(x), padding=1, groups=groups)


@needs_interpreter
@pytest.mark.parametrize(("algorithm", "groups"), [("implicit", 1), ("im2col", 1), ("direct", 4), ("direct", 8)])
def test_offsets_beyond_32_bits(algorithm, groups):
    """The buffers are never touched between the images, so they take no memory."""

    def spread(x):
        return torch.empty(2**31 + 64, dtype=x.dtype).as_strided(x.shape, (2**30, *x.stride()[1:])).copy_(x)

    x, w, b = layer(3, 8, 8, (2, 2), (1, 2), groups, torch.bfloat16, layout=channels_last)
    check(spread(x), w, b, None, None, algorithm, False, spread(channels_last(x[..., :1])), groups=groups)


@needs_interpreter
def test_planes_whose_stride_is_beyond_32_bits(runs_kernels):
    x, w, b = layer(2, 2, 2, (2, 2), (1, 2), 2, torch.bfloat16)
    spread = torch.empty(2**31 + 64, dtype=x.dtype).as_strided(x.shape, (2**31 + 2, *x.stride()[1:])).copy_(x)
    expected = F.conv2d(x, w, b, groups=2)
    assert torch.equal(F.conv2d(spread, w, b, groups=2), expected) and expected.any()


def test_a_weight_gradient_alone_with_every_tensor_in_another_layout():
    x, w, _ = layer(1, 20, 20, (3, 4), (3, 3), 20)
    dy, w = torch.randn_like(x), channels_last(w).requires_grad_()
    with only_kernels():
        found = torch.autograd.grad(F.conv2d(x, w, padding=1, groups=20, activation="relu"), w, dy)
    expected = torch.autograd.grad(torch.nn.functional.conv2d(x, w, padding=1, groups=20).relu(), w, dy)
    torch.testing.assert_close(found, expected)
