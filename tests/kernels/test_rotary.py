"""The rotary embedding."""

import pytest
import torch

from helpers import compare, only_kernels, randn
from tilewise.autograd.ops import Rotary

LAYOUTS = {
    "contiguous": lambda dtype: randn(2, 3, 5, 16, dtype=dtype),
    "heads inside": lambda dtype: randn(2, 5, 3, 6, dtype=dtype).transpose(1, 2),
    "part of a packed projection": lambda dtype: randn(2, 5, 9, 64, dtype=dtype)[:, :, 3:6].transpose(1, 2),
}


@pytest.mark.core
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_turns_pairs_as_complex_numbers_do(layout, dtype):
    x = LAYOUTS[layout](dtype)
    angles = randn(1, 1, 5, x.shape[-1] // 2)
    cos, sin = (table.repeat(1, 1, 1, 2).to(dtype) for table in (angles.cos(), angles.sin()))
    compare(lambda x: Rotary()(x, cos, sin), lambda x: Rotary().reference(x, cos.to(x.dtype), sin.to(x.dtype)), x)
    turned = torch.complex(*x.float().chunk(2, -1)) * torch.exp(1j * angles)
    expected = torch.cat([turned.real, turned.imag], -1)
    torch.testing.assert_close(Rotary()(x, cos, sin).float(), expected, rtol=0, atol=8 * torch.finfo(dtype).eps)


@pytest.mark.parametrize(("widens", "dtype"), [(True, torch.float32), (False, torch.bfloat16)])
def test_tables_may_be_wider(widens, dtype):
    x, cos, sin = randn(3, 8, dtype=torch.bfloat16).requires_grad_(), randn(3, 8), randn(3, 8)
    with only_kernels():
        y = Rotary(widens)(x, cos, sin)
    assert y.dtype == dtype and torch.autograd.grad(y.sum(), x)[0].dtype == x.dtype
    torch.testing.assert_close(y, Rotary(widens).reference(x, cos, sin))


def test_tables_that_learn_get_their_gradients():
    inputs = [randn(2, 4, dtype=torch.float64).requires_grad_() for _ in range(3)]
    assert torch.autograd.gradcheck(Rotary(), inputs)


def test_bad_shapes_raise():
    with pytest.raises(RuntimeError, match="even"):
        Rotary()(randn(2, 3), randn(2, 3), randn(2, 3))
    with pytest.raises(RuntimeError, match="sin"):
        Rotary()(randn(2, 4), randn(2, 4), randn(3, 4))
