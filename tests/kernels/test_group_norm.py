"""GroupNorm against PyTorch, in both layouts and with its fused residual and activation."""

import pytest
import torch
import torch.nn.functional as TF
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import tilewise
from helpers import DEVICE, FLOATS, LAYOUTS, channels_last, compare, finish, names, only_kernels, randn
from tilewise import kernels, nn
from tilewise.kernels.runtime import recording
from tilewise.nn import functional as F


def check(x, groups, affine=True, residual=False, activation=None):
    w, b = (randn(x.shape[1], dtype=x.dtype) if affine else None for _ in range(2))
    r = torch.randn_like(x) if residual else None

    def theirs(x, w, b, r):
        return finish(TF.group_norm(x.contiguous(), groups, w, b), r, tilewise.registered_activations().get(activation))

    def terms(x, w, b, r):
        along = (-1, *[1] * (x.dim() - 2))
        return finish(1 + x * 2 if w is None else (1 + x) * w.view(along) + b.view(along), r, None)

    def ours(x, w, b, r):
        return F.group_norm(x, groups, w, b, activation=activation, residual=r)

    return names(compare(ours, theirs, x, w, b, r, terms=terms))


@pytest.mark.core(dtype=torch.bfloat16)
@pytest.mark.parametrize("layout", [torch.clone, channels_last])
@pytest.mark.parametrize("dtype", FLOATS)
def test_dtypes_and_layouts(dtype, layout):
    launches = check(layout(randn(2, 12, 5, 7, dtype=dtype)), 3, residual=True, activation="silu")
    assert {"group_statistics", "group_sums", "group_gradient"} <= set(launches)


@given(st.data())
def test_any_shape(data):
    groups, width = data.draw(st.integers(1, 4)), data.draw(st.integers(1, 5))
    positions = data.draw(st.lists(st.integers(3, 9), min_size=width < 4, max_size=3))
    x = data.draw(st.sampled_from([*LAYOUTS, channels_last]))(randn(2, groups * width, *positions))
    check(x, groups, data.draw(st.booleans()), data.draw(st.booleans()), data.draw(st.sampled_from([None, "gelu"])))


@pytest.mark.parametrize("layout", [torch.clone, channels_last])
def test_a_long_group_is_split_and_a_large_mean_loses_nothing(layout, small_card):
    check(layout(randn(1, 4, 70, 131)), 2)
    x = layout(1000 + randn(1, 4, 70, 131))
    assert_close(F.group_norm(x, 2), TF.group_norm(x.double(), 2).float(), rtol=0, atol=2e-4)


def test_it_keeps_channels_last():
    x = channels_last(randn(2, 8, 3, 3)).requires_grad_()
    y = F.group_norm(x, 2)
    assert y.stride() == torch.autograd.grad(y, x, torch.ones_like(y))[0].stride() == x.stride()


def test_level_1_accumulates():
    x, w, b, dy = randn(2, 6, 5, grad=True), randn(6, grad=True), randn(6, grad=True), randn(2, 6, 5)
    saved, grads = torch.empty(4, 12, device=DEVICE), [torch.ones_like(t) for t in (x, w, b)]
    with only_kernels():
        y = kernels.group_norm(x, 2, w, b, activation="silu", saved=saved)
        kernels.group_norm_backward(dy, x, 2, w, b, saved=saved, activation="silu", out=(*grads, None), accumulate=True)
    expected = TF.silu(TF.group_norm(x, 2, w, b))
    assert_close([y, *grads], [expected, *(1 + grad for grad in torch.autograd.grad(expected, (x, w, b), dy))])


def test_the_layer_fuses_in_a_block():
    ours = nn.Residual(nn.GroupNorm(2, 6), nn.SiLU(), nn.GroupNorm(3, 6, affine=False)).to(DEVICE)
    x = randn(2, 6, 4, 4)
    with recording() as launches:
        assert_close(ours(x), x + TF.group_norm(TF.silu(TF.group_norm(x, 2)), 3))
    assert names(launches).count("group_statistics") == 2 and not {"activate", "add"} & set(names(launches))
    assert ours[0].state_dict().keys() == torch.nn.GroupNorm(2, 6).state_dict().keys()


@pytest.mark.parametrize(
    "arguments",
    [((2, 5, 3), 2, None), ((4,), 2, None), ((2, 4, 3), 2, (3,)), ((1, 2, 1), 2, None), ((2, 4), 2.0, None)],
)
def test_errors_are_of_pytorch_s_type(arguments):
    shape, groups, weight = arguments
    arguments = randn(*shape), groups, weight and randn(*weight)
    with pytest.raises(Exception) as theirs:
        TF.group_norm(*arguments)
    with pytest.raises(theirs.type), recording() as launches:
        F.group_norm(*arguments)
    assert not launches
