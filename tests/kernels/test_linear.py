"""Linear against PyTorch, on every kernel."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewise
from helpers import (
    DEVICE,
    FLOATS,
    LAYOUTS,
    assert_accurate,
    compare,
    linear_reference,
    names,
    needs_interpreter,
    randn,
    sliced,
)
from tilewise import kernels
from tilewise.kernels.blocks.epilogue import Epilogue
from tilewise.kernels.linear import product
from tilewise.kernels.linear.launcher import multiply_all
from tilewise.kernels.linear.operands import is_aligned
from tilewise.kernels.linear.product import Product
from tilewise.kernels.linear.realign import realign
from tilewise.kernels.linear.tiles import Problem, choose
from tilewise.kernels.runtime import H100, pinned, recording, target_of, use_target
from tilewise.nn import functional as F

needs_tma = pytest.mark.skipif(not target_of(randn(0)).has_tma, reason="needs TMA")
WIDEST = {"algorithm": "persistent", "block_m": 128, "block_n": 256, "warps": 8, "resident": 1, "splits": 1}
KERNELS = [
    pytest.param("pointer", torch.float32, "pointer_matmul"),
    pytest.param("pointer", torch.float64, "pointer_matmul"),
    pytest.param("pointer", torch.bfloat16, "pointer_matmul"),
    pytest.param("persistent", torch.bfloat16, "persistent_matmul", marks=needs_tma),
    pytest.param("persistent", torch.float16, "persistent_matmul", marks=needs_tma),
    pytest.param("halves", torch.float32, "halves_matmul", marks=needs_tma),
]


def check(x, w, b=None, r=None, activation=None, **options):
    def reference(activation):
        return lambda x, w, b, r: linear_reference(x, w, b, r, activation)

    def ours(x, w, b, r):
        return F.linear(x, w, b, activation=activation, residual=r)

    theirs = reference(tilewise.registered_activations().get(activation))
    return names(compare(ours, theirs, x, w, b, r, terms=reference(None), **options))


def layer(M, N, K, dtype=torch.float32):
    return randn(M, K, dtype=dtype), (randn(N, K) / max(K, 1) ** 0.5).to(dtype), randn(N, dtype=dtype)


@pytest.mark.core(algorithm="pointer", dtype=torch.bfloat16, splits=2)
@pytest.mark.core(algorithm="persistent", dtype=torch.bfloat16, splits=1)
@pytest.mark.core(algorithm="halves", splits=1)
@pytest.mark.parametrize("splits", [1, 2])
@pytest.mark.parametrize(("algorithm", "dtype", "kernel"), KERNELS)
def test_several_tiles_in_each_dimension(algorithm, dtype, kernel, splits, small_card):
    with pinned("matmul", algorithm=algorithm, splits=splits):
        launched = check(*layer(150, 267, 136, dtype), randn(150, 267, dtype=dtype), "gelu")
    assert launched.count(kernel) == 3
    assert launched.count("copy") + launched.count("realign") <= 1 + 2 * (
        dtype.itemsize == 2
    )  # one for dy, and the repacking


@needs_tma
@pytest.mark.core(width=160, splits=1)
@pytest.mark.parametrize(("width", "splits"), [(96, 1), (160, 1), (192, 2)])
def test_tiles_of_two_parts(width, splits, small_card):
    with pinned("matmul", algorithm="persistent", block_n=width, splits=splits):
        launched = check(*layer(140, 344, 344, torch.bfloat16), activation=None if width == 160 else "relu")
    assert launched.count("persistent_matmul") == 3


@needs_tma
@pytest.mark.parametrize(("height", "width"), [(256, 192), (256, 160), (128, 320), (128, 288)])
def test_the_largest_tiles(height, width, small_card):
    with pinned("matmul", algorithm="persistent", block_m=height, block_n=width, splits=1):
        launched = check(*layer(270, 344, 136, torch.bfloat16), randn(270, 344, dtype=torch.bfloat16))
    assert launched.count("persistent_matmul") == 3


@needs_tma
def test_a_dependent_launch():
    with pinned("matmul", algorithm="persistent", dependent=True), recording() as launches:
        check(*layer(140, 72, 136, torch.bfloat16))
    assert {launch.options["launch_pdl"] for launch in launches if "matmul" in launch.name} == {True}


def test_a_weight_gradient_s_slices_are_rounded_only_where_pytorch_s_flag_allows(runs_kernels):
    x, w, _ = layer(256, 16, 16, torch.bfloat16)
    dy = torch.ones_like(x)
    x[:128], x[128:], x[0] = 2, -2, 3  # the first slice sums to 257, which bfloat16 rounds to 256
    for is_allowed, total in [(False, 1), (True, 0)]:  # the default comes last
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = is_allowed
        with pinned("matmul", splits=2):
            for _ in range(4):
                assert (kernels.linear_backward(dy, x, w).weight == total).all()


@needs_tma
@pytest.mark.core(activation="gelu")
@pytest.mark.parametrize(("activation", "N"), [("gelu", 520), ("tanh", 264)])
def test_a_long_epilogue_runs_during_the_next_tile(activation, N, runs_kernels):
    x, w, b = layer(140, N, 520, torch.bfloat16)
    with use_target(H100._replace(sm_count=2)), pinned("matmul", **WIDEST), recording() as launches:
        y = F.linear(x, w, b, activation=activation)
    assert launches[0].arguments["OVERLAP"]
    function = tilewise.registered_activations().get(activation)
    exact = linear_reference(x.double(), w.double(), b.double(), None, function)
    assert_accurate(y, linear_reference(x, w, b, None, function), exact)


@needs_tma
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_overlapped_epilogue_has_a_gate_and_a_residual(dtype, runs_kernels):
    x, w, b = layer(136, 264, 520, dtype)
    out, saved, r, factor = (randn(136, 264, dtype=dtype) for _ in range(4))
    gate = Epilogue(out, b, r, tilewise.activations.silu, saved, factor=factor)
    with use_target(H100._replace(sm_count=1)), pinned("matmul", **WIDEST), recording() as launches:
        multiply_all([Product(x, w.T, gate)], False, kernels.Workspace())
    assert launches[0].arguments["OVERLAP"]
    z, exact = x @ w.T + b + r, x.double() @ w.double().T + b.double() + r.double()
    assert_accurate(saved, z, exact)
    assert_accurate(out, torch.nn.functional.silu(z) * factor, torch.nn.functional.silu(exact) * factor.double())


@needs_tma
@pytest.mark.core(algorithm="persistent", splits=2)
@pytest.mark.parametrize("splits", [1, 2])
@pytest.mark.parametrize(("algorithm", "dtype"), [("persistent", torch.bfloat16), ("halves", torch.float32)])
def test_the_weight_gradient_s_product_sums_the_bias_gradient(algorithm, dtype, splits):
    x, w, b = layer(150, 136, 24, dtype)
    dy = randn(150, 136, dtype=dtype)
    dy[3, 5], dy[140, 130] = torch.inf, torch.nan
    with pinned("matmul", algorithm=algorithm, splits=splits):
        assert "copy" not in check(x, w, b, grad_output=dy)
        db = sliced(b)
        kernels.linear_backward(dy, x, w, out=(None, torch.zeros_like(w), db), accumulate=True)
    torch.testing.assert_close(db, (b.double() + dy.double().sum(0)).to(dtype), equal_nan=True)


@pytest.mark.parametrize(("N", "parts"), [(41, 10), (46, 6), (44, 4)])
def test_a_long_product_of_an_odd_width_stores_aligned_parts(N, parts, monkeypatch, runs_kernels):
    monkeypatch.setattr(product, "worth_parts", lambda M, N, K: N > 16)
    x, w, b = layer(27, N, 8, torch.bfloat16)
    with recording() as launches:
        y = kernels.linear(x, w, b)
    outs = [launch.arguments["epilogue"].out.ptr for launch in launches]
    assert len(outs) == parts and all(map(is_aligned, outs[:-2]))
    assert_accurate(y, linear_reference(x, w, b, None, None), x.double() @ w.double().T + b.double())


@needs_tma
def test_a_weight_gradient_of_an_odd_width_still_sums_the_bias_gradient(monkeypatch, runs_kernels):
    monkeypatch.setattr(product, "worth_parts", lambda M, N, K: N > 16)
    x, dy = (randn(width, 24, dtype=torch.bfloat16).T for width in (41, 16))
    dw, db = x.new_empty(16, 41), x.new_full((16,), torch.nan)
    with pinned("matmul", algorithm="persistent"):
        kernels.linear_backward(dy, x, dw.clone(), out=(None, dw, db))
    torch.testing.assert_close((dw, db), (dy.T @ x, dy.sum(0)))


@pytest.mark.core(dtype=torch.bfloat16, width=777)
@pytest.mark.parametrize("width", [264, 777])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_unaligned_rows_are_copied_exactly(dtype, width):
    x = randn(19, width + 1, dtype=dtype)[:, 1:] if width % 2 == 0 else randn(19, width, dtype=dtype)
    with recording() as launches:
        workspace = kernels.Workspace()
        workspace.begin(x.device)
        copy = realign(x, None, workspace)
    assert names(launches) == ["realign"]
    assert torch.equal(copy[:, :width], x) and not copy[:, width:].any()


@pytest.mark.parametrize("activation", ["relu", "tanh"])
@pytest.mark.parametrize(("algorithm", "dtype", "kernel"), KERNELS[2:])
def test_masks_and_outputs_on_every_kernel(algorithm, dtype, kernel, activation, small_card):
    with pinned("matmul", algorithm=algorithm, splits=1):
        assert kernel in check(*layer(70, 296, 40, dtype), activation=activation)


@pytest.mark.parametrize("activation", tilewise.registered_activations())
def test_every_activation_fuses(activation):
    launched = check(*layer(20, 40, 24), randn(20, 40), activation)
    assert launched == ["pointer_matmul", "copy", "pointer_matmul", "pointer_matmul"]


@settings(max_examples=40)
@given(st.data())
def test_any_shape_layout_and_dtype(data):
    size = st.sampled_from([0, 1, 3, 8, 17, 33, 70])
    rows = data.draw(st.lists(st.integers(1, 3), max_size=2)) + data.draw(st.lists(size, max_size=1))
    N, K, dtype = data.draw(size), data.draw(size), data.draw(st.sampled_from(FLOATS))

    def tensor(*shape, optional=False):
        if optional and data.draw(st.booleans()):
            return None
        return data.draw(st.sampled_from(LAYOUTS))(randn(*shape, dtype=dtype))

    operands = tensor(*rows, K), tensor(N, K), tensor(N, optional=True), tensor(*rows, N, optional=True)
    check(*operands, data.draw(st.sampled_from([None, "relu", "silu", "tanh"])), grad_output=tensor(*rows, N))


@needs_tma
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("algorithm", "dtype"), [("persistent", torch.bfloat16), ("halves", torch.float32)])
def test_tma_kernels_take_any_layout(algorithm, dtype, layout):
    with pinned("matmul", algorithm=algorithm):
        check(*map(layout, layer(40, 24, 56, dtype)), grad_output=layout(randn(40, 24, dtype=dtype)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [1, 4, 5, 16, 17, 1025])
def test_few_and_many_rows(rows, dtype):
    check(*layer(rows, 70, 130, dtype), activation="relu")


@pytest.mark.skipif(not target_of(randn(0)).has_fast_tensor_cores, reason="needs a data-centre card")
@pytest.mark.core
def test_a_row_streams_a_large_float32_weight_through_the_tensor_cores():
    tile = choose(Problem(1, 4096, 4096, torch.float32), H100)
    assert (tile.algorithm, tile.precision) == ("few_rows", "bf16x6")
    x, w, b = layer(1, 130, 70)
    with pinned("matmul", **tile._replace(splits=2)._asdict()):
        check(x, w, b)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_expanded_operands(dtype):
    x, w, b = layer(40, 24, 56, dtype)
    check(x[:1].expand(40, 56), w[:, :1].expand(24, 56), b, grad_output=x.new_ones(()).expand(40, 24))


def test_a_deep_product_splits_and_repeats_its_bits():
    x, w, b = layer(17, 8, 6000, torch.bfloat16)
    assert check(x, w, b, activation="relu")[:2] == ["pointer_matmul", "reduce_partials"]
    assert torch.equal(F.linear(x, w, b), F.linear(x, w, b))


def test_the_slices_of_many_products_share_launches(runs_kernels):
    x, workspace = randn(20, 70), kernels.Workspace()
    weights, outs = [randn(70, 9) for _ in range(5)], [randn(20, 9) for _ in range(5)]
    functions = [None, None, None, None, tilewise.activations.relu]
    products = [Product(x, w, Epilogue(out, activation=f)) for w, out, f in zip(weights, outs, functions, strict=True)]
    workspace.begin(x.device)
    with pinned("matmul", block_k=16, splits=2), recording() as launches:
        multiply_all(products, False, workspace)
    assert names(launches)[5:] == ["add_slices", "reduce_partials", "reduce_partials"]
    torch.testing.assert_close(outs, [*(x @ w for w in weights[:4]), (x @ weights[4]).relu()])


def test_the_bias_gradient_of_many_rows(small_card):
    assert "reduce_partials" in check(*layer(1300, 130, 8), activation="leaky_relu")


def test_a_float64_residual_widens_the_result(runs_kernels):
    x, w, b = layer(5, 6, 7)
    r = randn(5, 6, dtype=torch.float64, grad=True)
    ours, theirs = (
        F.linear(x, w, b, activation="leaky_relu", residual=r),
        torch.nn.functional.leaky_relu(x @ w.T + b + r),
    )
    torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=0)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), r) for y in (ours, theirs)))


def test_broadcast_extras_and_a_vector_weight():
    x, w, b = layer(5, 6, 7)
    check(x, w, b, randn(5, 1), "silu")
    check(x, w, randn(5, 6), activation="relu")
    check(x, w[0], allow=["select_backward"])
    check(sliced(x)[None], w, b[:1])


@needs_interpreter
def test_offsets_beyond_32_bits():
    """The buffers are never touched between the rows, so they take no memory."""

    def spread(x):
        return torch.empty(2**31 + 64, dtype=x.dtype, device=DEVICE).as_strided(x.shape, (2**30, 1)).copy_(x)

    x, w, b = layer(3, 3, 8, torch.bfloat16)
    check(spread(x), spread(w), b, spread(randn(3, 3, dtype=x.dtype)), "gelu", grad_output=spread(x[:, :3]))
