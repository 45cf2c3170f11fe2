"""Choosing the implicit GEMM's tile: a pure function of the product's sizes and the target."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from tilewise.kernels.blocks.addressing import cdiv, even_chunks, round_up
from tilewise.kernels.blocks.dot import PRECISIONS, choose_precision, pipeline_bytes
from tilewise.kernels.runtime import Target, pinnable
from tilewise.kernels.runtime.general.sizes import choice
from tilewise.kernels.runtime.tuning import Family

# These come from the H100's data sheet and from reading machine code. None has been measured.
NARROW_COLUMNS = 64  # up to this width, a tile may load by TMA, and in TF32 has the registers for a box's offsets
_LOADING_COLUMNS = 64  # loading a tile's rows takes as long as multiplying so many more columns
_STEP_BYTES = 128  # of a row of each operand in one step
_SHORT_TERMS = 256  # a shorter 16-bit reduction takes half steps, if that leaves less padding
_BOX_MULTIPLIES = 2**28  # a smaller product does not repay a box's extra kernel variant and TMA descriptors
_UNSPLIT_STEPS = 9  # a reduction of so many steps does not repay the launch that would add its slices
_MOST_PARTIAL_BYTES = 2**27  # of partial sums, in the tiles that the tuner tries
# The cost model, which only chooses the number of slices.
_MULTIPLIES_A_CYCLE = {"16-bit": 2048, "tf32": 1024, "bf16x6": 256, "native": 64}  # of one SM
_SM_BYTES_A_CYCLE = 40  # into one SM
_MEMORY_BYTES_A_CYCLE = 2000  # of the whole card
_LATENCY_CYCLES = 1600  # of a step, shared among the warps of an SM
_LAUNCH_CYCLES = 8000
_SPLIT_PENALTY = 1.2  # a factor on a split's cycles: it must win clearly, since these weights are guesses


class Problem(NamedTuple):
    """Products [M, K] @ [K, N]: one for each group and phase."""

    M: int
    N: int
    K: int
    products: int
    dtype: torch.dtype
    tf32: bool
    form: str = ""  # from `Operation.form`, for tuning tables only


class Tile(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    precision: str  # see blocks/dot.py
    splits: int = 1  # slices of the reduction
    registers: int = 255  # a thread
    boxes: bool = False  # take the pixels in boxes, if the images and the operands allow it: see boxes.py

    @property
    def arguments(self) -> dict[str, int | str]:
        blocks = {"BLOCK_M": self.block_m, "BLOCK_N": self.block_n, "BLOCK_K": self.block_k}
        options = {"num_warps": self.warps, "num_stages": self.stages, "registers": self.registers}
        return {**blocks, "PRECISION": self.precision, **options}


@choice
def choose(problem: Problem, target: Target, pins: Mapping[str, Any] = {}) -> Tile:
    """`pins` overrides any field."""
    M, N, K, products, dtype = problem.M, problem.N, problem.K, problem.products, problem.dtype
    precision = pins.get("precision") or choose_precision(dtype, problem.tf32, M * N * K * products, target)
    on_tensor_cores = dtype.itemsize == 2 or precision == "tf32"
    # "bf16x6" holds three parts of each operand, and FMA tiles hold whole rows of them.
    widest = 128 if on_tensor_cores else 64
    widths = [n for n in (128, 64, 32) if n <= widest]  # 32 columns are one word of a packed mask
    block_n = 16 if N <= 16 else min(widths, key=lambda n: cdiv(N, n) * (n + _LOADING_COLUMNS))
    block_k = 16 if precision == "native" and dtype.itemsize > 2 else _STEP_BYTES // dtype.itemsize
    if dtype.itemsize == 2 and K < _SHORT_TERMS and round_up(K, 32) < round_up(K, 64):
        block_k = 32  # which also leaves a thread fewer pixels to find addresses for
    block_m = 128 if on_tensor_cores and M > 64 else 64
    # Two programs share an SM, so that one's epilogue overlaps the other's products.
    sums_for_four_warps = 8192 if dtype.itemsize == 2 else 4096 if on_tensor_cores else 2048
    warps = 8 if block_m * block_n > sums_for_four_warps else 4
    has_registers = dtype.itemsize == 2 or (precision == "tf32" and block_n <= NARROW_COLUMNS)
    boxes = has_registers and M * N * K * products >= _BOX_MULTIPLIES
    tile = Tile(block_m, block_n, block_k, warps, 3, precision, boxes=boxes)._replace(**pins)
    if on_tensor_cores and tile.warps == 8 and tile.block_m * tile.block_n <= 128 * 128 and target.capability == 90:
        tile = tile._replace(registers=pins.get("registers", 128))  # what two such programs leave a thread
    while tile.stages > 1 and shared_memory(tile, dtype) > target.shared_memory:
        tile = tile._replace(stages=tile.stages - 1)

    steps, tiles = cdiv(K, tile.block_k), _tile_count(tile, problem)
    counts = [pins["splits"]] if "splits" in pins else [1, target.sm_count // tiles, 2 * target.sm_count // tiles]
    options = [tile._replace(splits=even_chunks(steps, count)) for count in counts]
    return min(options, key=lambda option: _cycles(option, problem, target))


def may_split(tile: Tile, K: int, phases: int) -> bool:
    """Whether the reduction is split, or is likely to be for a smaller batch. Phases already give more programs."""
    return tile.splits > 1 or (K > _UNSPLIT_STEPS * tile.block_k and phases == 1)


def _tile_count(tile: Tile, problem: Problem) -> int:
    return cdiv(problem.M, tile.block_m) * cdiv(problem.N, tile.block_n) * problem.products


def _cycles(tile: Tile, problem: Problem, target: Target) -> float:
    """The busiest SM's time."""
    M, N, K, products, dtype = problem.M, problem.N, problem.K, problem.products, problem.dtype
    waves = cdiv(_tile_count(tile, problem) * tile.splits, target.sm_count)
    rate = _MULTIPLIES_A_CYCLE["16-bit" if tile.precision == "native" and dtype.itemsize == 2 else tile.precision]
    loading = (tile.block_m + tile.block_n) * tile.block_k * dtype.itemsize / _SM_BYTES_A_CYCLE
    step = max(tile.block_m * tile.block_n * tile.block_k / rate, loading)
    step += _LATENCY_CYCLES / (tile.warps * min(waves, 2))
    cycles = waves * cdiv(cdiv(K, tile.block_k), tile.splits) * step
    if tile.splits == 1:
        return cycles
    partial_bytes = tile.splits * M * N * products * 8  # float32 sums, written and read back
    return _SPLIT_PENALTY * (cycles + _LAUNCH_CYCLES + partial_bytes / _MEMORY_BYTES_A_CYCLE)


def alternatives(problem: Problem, target: Target) -> list[Tile]:
    """What the tuner tries: the rules' tile with one thing changed."""
    usual = choose(problem, target)
    return _that_fit([choose(problem, target, change) for change in _changes(usual, problem)], problem, target)


def menu(problem: Problem, target: Target) -> list[Tile]:
    """What else a stored tuning table may name: those without boxes or half steps, split for two programs an SM."""

    def filling(change: dict[str, int]) -> Tile:
        whole_steps = {"block_k": 64} if problem.dtype.itemsize == 2 else {}
        tile = choose(problem, target, {"boxes": False, **whole_steps, **change})
        steps = cdiv(problem.K, tile.block_k)
        splits = min(2 * target.sm_count // _tile_count(tile, problem), steps // 8) if steps >= 32 else 1
        return tile if "splits" in change else tile._replace(splits=even_chunks(steps, splits))

    return _that_fit([filling(change) for change in _changes(filling({}), problem)], problem, target)


def _changes(usual: Tile, problem: Problem) -> list[dict[str, int]]:
    """Pins for the tiles near `usual`, itself first. Each keeps the precision, and whole words of a packed mask."""
    m, n, k = usual.block_m, usual.block_n, usual.block_k
    changes: list[dict[str, int]] = [{}, {"stages": 4}, {"splits": 2 * usual.splits}, {"splits": cdiv(usual.splits, 2)}]
    if m > 64:
        changes.append({"block_m": 64, "warps": 4})
    if n > 32:
        changes.append({"block_n": n // 2, "warps": 4})
    if k > 16:
        changes.append({"block_k": k // 2, "stages": 4})
    changes += [{"registers": 255}, {"boxes": False}]
    if problem.dtype.itemsize == 2 and problem.M > 128:
        changes.append({"block_m": 256, "warps": 8})
    if problem.dtype.itemsize == 2 and problem.N > n:
        changes.append({"block_n": 2 * n, "warps": 8})
    return changes


def _that_fit(tiles: list[Tile], problem: Problem, target: Target) -> list[Tile]:
    most_splits = max(tiles[0].splits, _MOST_PARTIAL_BYTES // (4 * problem.M * problem.N * problem.products))
    fitting = (tile for tile in tiles if shared_memory(tile, problem.dtype) <= target.shared_memory)
    return list(dict.fromkeys(tile for tile in fitting if tile.splits <= most_splits))


FAMILY = Family("implicit", alternatives, lambda problem: "K" if problem.form.startswith("dw") else "M", menu=menu)
pinnable("implicit", **Tile.__annotations__ | {"precision": PRECISIONS})


def shared_memory(tile: Tile, dtype: torch.dtype) -> int:
    return pipeline_bytes(tile.block_m, tile.block_n, tile.block_k, tile.stages, dtype.itemsize, tile.precision)
