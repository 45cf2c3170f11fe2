"""Tile choice is a pure function, so it is tested on full-size problems without running them."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import FLOATS, run_python
from tilewise.kernels.blocks.addressing import cdiv
from tilewise.kernels.costs import Tiling
from tilewise.kernels.linear.tiles import Problem, choose, menu, shared_memory
from tilewise.kernels.runtime import H100, TARGETS, compiling_for
from tilewise.nn import functional as F

sizes = st.one_of(st.integers(0, 300), st.integers(1, 200_000))


@settings(max_examples=400)
@given(
    st.builds(Problem, sizes, sizes, sizes, st.sampled_from(FLOATS), st.booleans(), st.booleans(), st.booleans()),
    st.sampled_from(list(TARGETS.values())),
)
def test_every_choice_fits_the_card(problem, target):
    tile = choose(problem, target)
    assert shared_memory(tile, problem.dtype) <= target.shared_memory
    assert target.has_tma or tile.algorithm in ("pointer", "few_rows")
    assert 1 <= tile.splits <= max(cdiv(problem.K, tile.block_k), 1)
    assert tile.splits == 1 or tile.splits * problem.M * problem.N * 4 <= 2**27  # scratch stays small
    assert tile.precision != "tf32" or problem.tf32
    assert tile.algorithm in {other.algorithm for other in menu(problem, target)}  # the tuner can vary it


def test_the_model_of_shared_memory_bounds_what_the_compiler_allocates():
    program = """
import torch
from tilewise import kernels
from tilewise.kernels.conv.implicit import tiles as implicit
from tilewise.kernels.linear import tiles
from tilewise.kernels.runtime import H100, TARGETS, compiling_for, offline, pinned


def show(family, tile, modelled, target, call, *shapes):
    with compiling_for(target) as launches, pinned(family, **tile._asdict()):
        call(*(torch.empty(shape, dtype=dtype, device="meta") for shape in shapes))
    (product,) = (launch for launch in launches if "matmul" in launch.name or "gemm" in launch.name)
    print(modelled, offline.build(product, target).metadata.shared)


for rows, dtype, target in [
    (4096, torch.bfloat16, H100),
    (4096, torch.float32, H100),
    (16, torch.bfloat16, H100),
    (48, torch.float32, H100),
    (4096, torch.bfloat16, TARGETS["sm_86"]),
]:
    tile = tiles.choose(tiles.Problem(rows, 4096, 4096, dtype), target)
    show("matmul", tile, tiles.shared_memory(tile, dtype), target, kernels.linear, (rows, 4096), (4096, 4096))
for dtype in (torch.bfloat16, torch.float32):
    tile = implicit.choose(implicit.Problem(8192, 128, 1152, 1, dtype, True), H100)
    show("implicit", tile, implicit.shared_memory(tile, dtype), H100, kernels.conv, (8, 128, 34, 34), (128, 128, 3, 3))
"""
    found = [tuple(map(int, line.split())) for line in run_python("-c", program, interpret=False).splitlines()]
    assert len(found) == 7
    assert all(allocated <= modelled <= 2.5 * allocated for modelled, allocated in found), found


@pytest.mark.parametrize(
    ("problem", "algorithm", "is_split"),
    [
        (Problem(8192, 4096, 4096, torch.bfloat16), "persistent", False),
        (Problem(8192, 768, 50257, torch.bfloat16, aligned=False), "persistent", False),
        (Problem(384, 96, 100352, torch.bfloat16), "persistent", True),
        (Problem(4096, 3072, 768, torch.float32), "halves", False),
        (Problem(100352, 384, 96, torch.float32), "pointer", False),
        (Problem(16, 11008, 4096, torch.bfloat16), "few_rows", False),
        (Problem(64, 64, 64, torch.float32), "pointer", False),
    ],
)
def test_known_shapes_on_an_h100(problem, algorithm, is_split):
    tile = choose(problem, H100)
    assert (tile.algorithm, tile.splits > 1) == (algorithm, is_split)


@pytest.mark.parametrize("sizes", [(4096, 768, 768), (4096, 3072, 768), (4096, 768, 3072), (8192, 576, 576)])
def test_a_transformer_s_products_fill_an_h100(sizes):
    rows, out, features = sizes
    for M, N, K in (sizes, (rows, features, out), (out, features, rows)):
        tile = choose(Problem(M, N, K, torch.bfloat16), H100)
        items = cdiv(M, tile.block_m) * cdiv(N, tile.block_n) * tile.splits
        assert Tiling(items, 0).busy(H100) >= 0.9


@pytest.mark.parametrize(("dtype", "linear", "mlp"), [(torch.bfloat16, 6, 11), (torch.float32, 11, 22)])
@pytest.mark.parametrize(("rows", "width"), [(4096, 768), (6272, 384)])
def test_launches_forward_and_backward(rows, width, dtype, linear, mlp):
    shapes = [(rows, width), (4 * width, width), (4 * width,), (width, 4 * width), (width,)]
    x, w1, b1, w2, b2 = (torch.empty(shape, dtype=dtype, device="meta", requires_grad=True) for shape in shapes)
    for call, most in (
        (lambda: F.linear(x, w1, b1), linear),
        (lambda: F.mlp(x, [(w1, b1, "gelu"), (w2, b2, None)]), mlp),
    ):
        with compiling_for(H100) as launches:
            y = call()
            y.backward(torch.empty_like(y))
        assert 3 < len(launches) <= most


def test_batch_sizes_share_few_kernels():
    program = """
import torch
from tilewise import kernels
from tilewise.kernels.runtime import H100, compiling_for, offline

for dtype in (torch.bfloat16, torch.float32):
    weight = torch.empty(3072, 768, dtype=dtype, device="meta")
    with compiling_for(H100) as launches:
        for rows in [*range(1, 70), *range(70, 4097, 19)]:
            kernels.linear(weight.new_empty(rows, 768), weight, activation="gelu")
    print(len({offline.variant(launch, H100) for launch in launches}))
"""
    assert max(map(int, run_python("-c", program, interpret=False).split())) <= 12


def test_an_odd_width_is_finished_in_smaller_pieces():
    """With four, BERT's head spills registers."""
    tiles = [choose(Problem(4096, N, 768, torch.bfloat16, form="nt"), H100, {"block_n": 256}) for N in (30522, 30528)]
    assert [tile.pieces for tile in tiles] == [8, 4]


def test_a_pinned_algorithm_says_why_it_cannot_serve():
    with pytest.raises(ValueError, match="needs TMA, which sm_80 lacks"):
        choose(Problem(64, 64, 64, torch.bfloat16), TARGETS["sm_80"], {"algorithm": "persistent"})


def test_a_pinned_width_brings_its_own_warps():
    tile = choose(Problem(4096, 3072, 768, torch.bfloat16, form="nt+silu+saved+gate"), H100, {"block_n": 256})
    assert (tile.warps, tile.resident) == (8, 1)


@pytest.mark.parametrize(
    ("pins", "message"),
    [
        (
            {"algorithm": "pointer", "block_n": 96},
            "block_n of the 'pointer' product must be a power of 2, but got 96",
        ),
        ({"block_n": 224}, "or one of \\(96, 160, 192, 288, 320\\), but got 224"),
        ({"block_m": 96}, "block_m"),
        ({"block_k": 0}, "block_k"),
        ({"pieces": 3}, "pieces"),
    ],
)
def test_a_pinned_tile_that_cannot_be_built(pins, message):
    with pytest.raises(ValueError, match=message):
        choose(Problem(4096, 768, 768, torch.bfloat16), H100, pins)
