"""The kernel of docs/plain-linear.md."""

from pathlib import Path

import pytest
import torch

import tilewise
from helpers import names, randn
from tilewise import kernels
from tilewise.benchmarks import suites
from tilewise.kernels.runtime import H100, compiling_for, recording


@pytest.fixture(scope="module")
def example():
    return suites.import_file(str(Path(__file__).parents[2] / "examples" / "plain_linear.py"))


def test_it_keeps_the_promises(example):
    example.main()


@pytest.mark.parametrize(("M", "N", "K"), [(1, 5, 130), (3, 4, 0)])
def test_other_sizes_in_float16(example, M, N, K):
    inputs = [randn(*shape, dtype=torch.float16) for shape in ((M, K), (N, K), (N,))]
    with recording() as launches:
        tilewise.testing.check(example.PlainLinear(), *inputs, skip=["any strides", "torch.compile(fullgraph=True)"])
    assert set(names(launches)) == {"plain_linear"}


def test_the_page_names_the_launches_of_both_kernels(example):
    layer = example.PlainLinear()
    inputs = [torch.empty(s, dtype=torch.bfloat16, device="meta") for s in layer.input_shapes(**layer.cases[1])]
    with compiling_for(H100) as launches:
        layer.run(*inputs)
        kernels.linear(*inputs, activation="gelu")
    plain, tuned = launches
    assert plain.grid[0] * plain.grid[1] == 1536
    assert (tuned.name, tuned.grid[0]) == ("persistent_matmul_kernel", 132)
    assert [tuned.arguments[name] for name in ("BLOCK_M", "BLOCK_N", "OVERLAP")] == [128, 256, True]
