"""`F.mlp` against PyTorch's separate layers."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewise
from helpers import DEVICE, FLOATS, LAYOUTS, compare, linear_reference, names, only_kernels, randn, saved_tensors
from tilewise.kernels.runtime import H100, pinned, recording, target_of, use_target
from tilewise.nn import functional as F


def parameters(*widths, dtype=torch.float32):
    pairs = zip(widths, widths[1:], strict=False)  # noqa: RUF007
    found = [x for k, n in pairs for x in (randn(n, k) / max(k, 1) ** 0.5, randn(n))]
    return [x.to(dtype).requires_grad_() for x in found]


def ours(*activations):
    return lambda x, r, *p: F.mlp(x, list(zip(p[::2], p[1::2], activations, strict=True)), residual=r)


def theirs(*activations):
    def function(x, r, *p):
        for i, name in enumerate(activations):
            added = r if i == len(activations) - 1 else None
            x = linear_reference(x, p[2 * i], p[2 * i + 1], added, tilewise.registered_activations().get(name))
        return x

    return function


def check(activations, *tensors, **options):
    terms = theirs(*[None] * len(activations))
    return compare(ours(*activations), theirs(*activations), *tensors, terms=terms, **options)


@pytest.mark.parametrize("activation", ["gelu", "silu", "relu", "leaky_relu", "tanh"])
def test_the_derivative_is_in_the_backward_product(activation):
    launches = check([activation, None], randn(20, 24), None, *parameters(24, 40, 8))
    assert names(launches).count("pointer_matmul") == 6
    applying = [launch for launch in launches[2:] if launch.arguments.get("DERIVATIVE") is not None]
    assert names(applying) == ["pointer_matmul"]


@pytest.mark.skipif(not target_of(randn(0)).has_tma, reason="needs TMA")
@pytest.mark.parametrize(
    ("algorithm", "dtype", "splits"),
    [("persistent", torch.bfloat16, 1), ("persistent", torch.bfloat16, 2), ("halves", torch.float32, 1)],
)
def test_on_the_tensor_core_kernels(algorithm, dtype, splits, small_card):
    x = randn(70, 72, dtype=dtype)
    with pinned("matmul", algorithm=algorithm, splits=splits):
        launches = check(["gelu", None], x, x.clone(), *parameters(72, 136, 72, dtype=dtype))
    assert names(launches).count(f"{algorithm}_matmul") == 6


@pytest.mark.skipif(not target_of(randn(0)).has_tma, reason="needs TMA")
@pytest.mark.parametrize(("activation", "every"), [("gelu", 1), ("gelu", 3), ("tanh", 1)])
def test_epilogues_that_overlap_the_next_tile(activation, every):
    x, dy = (randn(136, 520, dtype=torch.bfloat16) for _ in range(2))
    dy *= (torch.arange(136, device=DEVICE) % every == 0)[:, None]
    tile = {"algorithm": "persistent", "block_m": 128, "block_n": 256, "warps": 8, "resident": 1, "splits": 1}
    with use_target(H100._replace(sm_count=1)), pinned("matmul", **tile), pinned("zero_rows", scan=True):
        launches = check([activation, None], x, None, *parameters(520, 72, 520, dtype=x.dtype), grad_output=dy)
    assert sum(launch.arguments.get("OVERLAP", False) for launch in launches) == 2


@pytest.mark.parametrize("activation", ["gelu", "relu"])
def test_zero_rows_are_skipped_in_both_layers(activation):
    dy = randn(40, 8) * (torch.arange(40, device=DEVICE) % 3 == 0)[:, None]
    with pinned("zero_rows", scan=True):
        launches = check([activation, None], randn(40, 16), None, *parameters(16, 32, 8), grad_output=dy)
    totals = [int(launch.arguments["count_ptr"].max()) for launch in launches if launch.name == "compact_kernel"]
    assert len(totals) >= 2 and set(totals) == {14}
    assert names(launches).count("scan") == 1


@pytest.mark.parametrize("special", [torch.inf, torch.nan])
@pytest.mark.parametrize("where", range(5))
def test_inf_and_nan_reach_through_zero_rows(where, special):
    dy = randn(40, 8) * (torch.arange(40, device=DEVICE) % 3 == 0)[:, None]
    x, *p = tensors = [t.detach() for t in (randn(40, 16), *parameters(16, 32, 8))]
    tensors[where].view(-1)[-20 if where != 4 else 0] = special
    with pinned("zero_rows", scan=True):
        check(["silu", None], x, None, *p, grad_output=dy)


@settings(max_examples=12)
@given(st.data())
def test_any_depth_shape_layout_and_dtype(data):
    size, dtype = st.sampled_from([0, 1, 3, 17, 40]), data.draw(st.sampled_from(FLOATS))
    rows, widths = data.draw(st.lists(size, max_size=1)), data.draw(st.lists(size, min_size=3, max_size=4))
    inner = [data.draw(st.sampled_from(["silu", "tanh", "relu"])) for _ in widths[2:]]
    outer = data.draw(st.sampled_from([None, "silu", "tanh", "relu"]))
    tensors = [randn(2, *rows, widths[0]), randn(2, *rows, widths[-1]), *parameters(*widths)]
    tensors = [data.draw(st.sampled_from(LAYOUTS))(x.detach().to(dtype)) for x in tensors]
    for optional in range(1, len(tensors), 2):
        tensors[optional] = data.draw(st.sampled_from([tensors[optional], None]))
    check([*inner, outer], *tensors)


@pytest.mark.parametrize("activation", ["gelu", "relu", "tanh"])
def test_one_tensor_is_saved_for_each_hidden_layer(activation):
    x, p = randn(5, 8, grad=True), parameters(8, 32, 64, 8)
    with saved_tensors() as saved:
        ours(activation, activation, None)(x, x, *p)
    assert [t.shape[1] for t in saved if t.shape[0] == 5 and t.is_floating_point()] == [8, 32, 64]


@pytest.mark.parametrize("outer", [None, "relu"])
def test_a_broadcast_residual(outer):
    check(["silu", outer], randn(5, 8), randn(5, 1), *parameters(8, 16, 8))


def test_a_lazy_zero_gradient_launches_nothing():
    x = randn(5, 8, grad=True)
    y = ours("gelu", None)(x, tilewise.ones_like(x), *parameters(8, 16, 8))
    with recording() as launches:
        (dx,) = torch.autograd.grad(y, x, tilewise.zeros_like(y))
    assert tilewise.is_zero(dx) and not launches


def test_frozen_weights_keep_no_input(runs_kernels):
    x, p = randn(5, 8, grad=True), [t.detach() for t in parameters(8, 32, 8)]
    with saved_tensors() as saved:
        y = ours("gelu", None)(x, None, *p)
    assert [t.shape[1] for t in saved if t.shape[0] == 5] == [32]
    torch.testing.assert_close(*(torch.autograd.grad(z.sum(), x) for z in (y, theirs("gelu", None)(x, None, *p))))


@pytest.mark.parametrize("outer", [None, "tanh"])
def test_second_derivatives(outer, runs_kernels):
    x, p = randn(4, 6, dtype=torch.float64, grad=True), parameters(6, 9, 6, dtype=torch.float64)

    def penalised(function):
        y = function(x, x, *p)
        (dx,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), [x, *p])

    torch.testing.assert_close(penalised(ours("gelu", outer)), penalised(theirs("gelu", outer)))


def test_autocast_with_a_float32_residual():
    x, p = randn(9, 16, grad=True), parameters(16, 32, 16)

    def under_autocast(function):
        return lambda *tensors: torch.autocast(DEVICE, torch.bfloat16)(function)(*tensors)

    functions = [under_autocast(kind("gelu", None)) for kind in (ours, theirs)]
    launches = compare(*functions, x, x.clone(), *p)
    assert any(launch.arguments["epilogue"].recomputed for launch in launches if "matmul" in launch.name)


def test_repeated_backward_passes_give_the_same_bits():
    x, p = randn(5, 8, grad=True), parameters(8, 32, 8)
    y, dy = ours("gelu", None)(x, None, *p), randn(5, 8)
    with only_kernels():
        first = torch.autograd.grad(y, [x, *p], dy, retain_graph=True)
    assert all(grad.any() for grad in first)
    for _ in range(2):  # recorded, then replayed
        torch.testing.assert_close(torch.autograd.grad(y, [x, *p], dy, retain_graph=True), first, rtol=0, atol=0)


def test_bad_layers():
    x, (w1, b1, w2, b2) = randn(5, 8), parameters(8, 32, 8)
    for layers in ([], [(w1, b1)], [w1, b1, "relu"]):
        with pytest.raises(TypeError, match="weight, bias, activation"):
            F.mlp(x, layers)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        F.mlp(x, [(w1, b1, "relu"), (w1, b1, None)])
    with pytest.raises(ValueError, match="did you mean 'relu'"):
        F.mlp(x, [(w1, b1, "rellu"), (w2, b2, None)])
