"""The example whose backward sums by atomics."""

from pathlib import Path

import pytest
import torch

from helpers import compare, names, randn
from tilewise.benchmarks import suites


@pytest.fixture(scope="module")
def example():
    return suites.import_file(str(Path(__file__).parents[2] / "examples" / "modulated_norm.py"))


def test_it_keeps_the_promises(example):
    example.main()


def test_a_diffusion_transformer_s_tensors(example):
    """The tokens are a transposed image, and scale and shift are parts of one projection. One band keeps the bits."""
    norm = example.ModulatedNorm()
    x = randn(2, 40, example.BAND, dtype=torch.bfloat16).transpose(1, 2)
    scale, shift = randn(2, 1, 80, dtype=torch.bfloat16).chunk(2, -1)
    launches = compare(norm, norm.reference, x, scale, shift)
    assert names(launches) == ["modulated_norm", "modulated_norm_backward"]
    assert norm(x.float(), scale, shift).dtype == torch.float32
    assert not norm.serves(x, scale[:1], shift[:1]) and not norm.serves(x[0], scale[0], shift[0])
