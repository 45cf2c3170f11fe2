"""Choosing a product's kernel and tile: a pure function of the problem and the card.

`choose` works in three steps. `_choose_algorithm` picks the kernel by thresholds, `_candidates` lists that kernel's
tiles, and `_cycles` estimates the time of each, with its reduction whole or split. The least wins.

Every threshold and rate here is unmeasured: it comes from the H100's data sheet or from reading machine code. To add
one, name it below with its unit, compare it in one of those three functions, and add a shape on each side of it to
tests/kernels/test_tiles.py. `choose` first rounds a batch of more than 64 rows up to a multiple of 64.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from typing import Any, Literal, NamedTuple

import torch

from tilewise.kernels.blocks.addressing import cdiv, even_chunks, power_of_two, round_up
from tilewise.kernels.blocks.bits import MASK_BITS
from tilewise.kernels.blocks.dot import PRECISIONS, choose_precision, pipeline_bytes
from tilewise.kernels.linear.persistent import overlap, sums
from tilewise.kernels.runtime import Target, pinnable
from tilewise.kernels.runtime.general.sizes import choice
from tilewise.kernels.runtime.tuning import Family

# Which kernel runs. Unmeasured.
FEW_ROWS = 16  # rows, up to which only the time to read the weight counts
TMA_LEAST_SIDE = 64  # elements along each of M, N and K, and
TMA_LEAST_MULTIPLIES = 2**28  # multiplies in all, to win back the microseconds that descriptors and split operands take
HALVES_LEAST_REUSE = 100  # multiplies for each element moved, since splitting moves up to 12 bytes an element
TF32_HALVES_LEAST_REUSE = 192  # multiplies for each element of the operands
REPACK_LEAST_SIDE = 128  # elements along M and N, and
REPACK_LEAST_MULTIPLIES = 2**26  # multiplies in all, for an aligned copy to be read often enough to pay
STREAMED_LEAST_SIDE = 256  # elements along each side of a float32 weight, and
STREAMED_LEAST_ELEMENTS = 2**21  # elements in all, for a few rows to need tensor cores to keep up with it

# How a product is cut up. Unmeasured.
MOST_SLICE_BYTES = 2**27  # of scratch for the slices of a split reduction
FILLING_LEAST_MULTIPLIES = 2**30  # of a 16-bit product: see `_is_short`
PARTS_LEAST_ROWS, PARTS_LEAST_COLUMNS, PARTS_LEAST_ELEMENTS = 1024, 8192, 2**27  # of the result: see `worth_parts`
PARTS_MOST_TERMS = 4096  # of the reduction
CUT_MOST_WAVES = 5  # work items for each program that the card holds at once: see `cuts_on_device`
CUT_LEAST_TERMS = 1024  # of the reduction

# The estimate's rates, for an H100. Unmeasured.
MULTIPLIES_PER_CYCLE = {"16-bit": 2048, "tf32": 1024, "fp16x3": 2048 / 3, "bf16x6": 2048 / 8, "FMA": 64}  # of an SM
L2_BYTES_PER_CYCLE = 40  # to each SM, while all of them load
LONE_L2_BYTES_PER_CYCLE = 50  # to one SM, at most
DRAM_BYTES_PER_CYCLE = 1800  # of the card
SLICE_BYTES_PER_CYCLE = 2800  # of the card, for slices, which mostly stay in L2
EXTRA_PASS_CYCLES = 6000  # to start and end a pass that adds up slices or rows
BARRIER_CYCLES = 100  # a step of the reduction
REFILL_CYCLES = 1000  # for a load pipeline to drain and fill again between two tiles
BUSY_SHARE = 0.85  # of the SMs, below which a tile is penalised for leaving the card idle
IDLE_PENALTY, IDLE_WAVE_PENALTY = 1.12, 1.25  # factors on the time. The second is for a single wave, without a split
HOST_SPLIT_PENALTY = 1.3  # a factor on the time of a split, where rows may be skipped

Algorithm = Literal["pointer", "few_rows", "persistent", "halves"]
_WITH_TMA: tuple[Algorithm, ...] = ("persistent", "halves")
_TWO_PART_WIDTHS = (96, 160, 192, 288, 320)  # see persistent/sums.py


class Problem(NamedTuple):
    """[M, K] @ [K, N]."""

    M: int
    N: int
    K: int
    dtype: torch.dtype
    tf32: bool = False
    aligned: bool = True  # both operands can be read 16 bytes at a time as they lie
    sparse: bool = False  # many of the M rows may turn out to be skipped
    ragged: bool = False  # the epilogue has several operands, and must address them an element at a time
    form: str = ""  # which operands are transposed, and the epilogue's parts, as in "nt+gelu+saved"
    long_epilogue: bool = False  # see `overlaps`
    wide_epilogue: bool = False  # it needs more registers than `form` shows
    row_sums: bool = False  # the product also sums a's rows

    @property
    def sizes(self) -> tuple[int, int, int]:
        return self.M, self.N, self.K


class Tile(NamedTuple):
    algorithm: Algorithm
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    precision: str = "native"  # see blocks/dot.py
    splits: int = 1  # slices of the reduction
    pieces: int = 1  # runs of columns that the epilogue finishes one after the other, to spare registers
    resident: int = 1  # programs that share an SM
    repack: bool = False  # copy unaligned operands to padded rows first
    dependent: bool = False  # programmatic dependent launch: it starts up while the kernel before it ends

    @property
    def rest_n(self) -> int:
        return sums.rest_of(self.block_n)

    def work_items(self, M: int, N: int) -> int:
        """Each is one tile of the result, over one slice of the reduction."""
        return cdiv(M, self.block_m) * cdiv(N, self.block_n) * self.splits


@choice
def choose(problem: Problem, target: Target, pins: Mapping[str, Any] = {}) -> Tile:
    """The candidate with the least estimated time. `pins` overrides any of its fields."""
    # Batches of text seldom repeat their length. Rounded, they share a choice.
    if _batch_field(problem) == "K":
        problem = problem._replace(K=round_up(problem.K, 64)) if problem.K > 64 else problem
    elif problem.M > 64:
        problem = problem._replace(M=round_up(problem.M, 64))
    return _choose(problem, target, tuple(pins.items()))


@lru_cache(4096)
def _choose(problem: Problem, target: Target, pinned: tuple[tuple[str, Any], ...]) -> Tile:
    pins = dict(pinned)
    algorithm = pins.get("algorithm") or _choose_algorithm(problem, target)
    if refusal := _refusal(algorithm, problem, target):
        raise ValueError(f"the {algorithm!r} product {refusal}")
    # A pinned side gets the warps and stages of a candidate that has it, if there is one.
    candidates = list(_candidates(algorithm, problem, target))
    for side in ("block_n", "block_m"):
        candidates = [tile for tile in candidates if getattr(tile, side) == pins.get(side)] or candidates
    if _is_short(problem):
        candidates = [tile for tile in candidates if not tile.rest_n] or candidates
    tiles = [_fitted(_pinned(tile, pins), problem, target) for tile in candidates]
    options = [tile._replace(splits=n) for tile in tiles for n in _split_counts(tile, problem, target, pins)]
    cycles = {tile: _cycles(tile, problem, target) for tile in options}
    best = min(cycles, key=cycles.__getitem__)
    if not problem.sparse:
        return best
    if algorithm == "persistent":  # if the host leaves the reduction whole, the device can cut it to suit the rows
        return min(options, key=lambda tile: cycles[tile] * (1 if tile.splits == 1 else HOST_SPLIT_PENALTY))
    # Skipping rows gains nothing once the tiles no longer fill the card, so prefer small work items if they are free.
    thinned = problem._replace(M=cdiv(problem.M, 4))
    as_good = [tile for tile in options if cycles[tile] <= 1.02 * cycles[best]]
    return min(as_good, key=lambda tile: _cycles(tile, thinned, target))


def _choose_algorithm(problem: Problem, target: Target) -> Algorithm:
    M, N, K = problem.sizes
    if M <= FEW_ROWS:
        return "few_rows"
    if min(M, N, K) < TMA_LEAST_SIDE or M * N * K < TMA_LEAST_MULTIPLIES:
        return "pointer"
    if not _refusal("persistent", problem, target):
        return "persistent" if problem.aligned or _worth_repacking(problem) else "pointer"
    is_memory_bound = M * N * K < HALVES_LEAST_REUSE * (M * K + K * N + M * N)
    is_memory_bound |= problem.tf32 and M * N < TF32_HALVES_LEAST_REUSE * (M + N)
    return "pointer" if is_memory_bound or _refusal("halves", problem, target) else "halves"


def _refusal(algorithm: Algorithm, problem: Problem, target: Target) -> str | None:
    """Why the algorithm cannot take the problem, if it cannot."""
    if algorithm not in _WITH_TMA:
        return None
    if not target.has_tma:
        return f"needs TMA, which {target.name} lacks"
    if problem.dtype.itemsize != (2 if algorithm == "persistent" else 4):
        return f"does not serve {problem.dtype}"
    if not 0 < min(problem.sizes) <= max(problem.sizes) < 2**30:
        return "needs sizes between 1 and 2^30"
    return None


def _is_short(problem: Problem) -> bool:
    """Whether filling the card, by a split or a width such as 96, gains too little to compile one more kernel for."""
    M, N, K = problem.sizes
    return problem.dtype.itemsize == 2 and M * N * K < FILLING_LEAST_MULTIPLIES


def _worth_repacking(problem: Problem) -> bool:
    """Unaligned tiles load an element at a time and without a pipeline."""
    M, N, K = problem.sizes
    return min(M, N) >= REPACK_LEAST_SIDE and M * N * K >= REPACK_LEAST_MULTIPLIES


def _streams_through_tensor_cores(problem: Problem, target: Target) -> bool:
    """Multiply-adds read their operands from shared memory too slowly to keep up with a large float32 weight."""
    is_large = min(problem.N, problem.K) >= STREAMED_LEAST_SIDE and problem.N * problem.K >= STREAMED_LEAST_ELEMENTS
    return problem.dtype == torch.float32 and target.has_fast_tensor_cores and is_large


def _candidates(algorithm: Algorithm, problem: Problem, target: Target) -> Iterator[Tile]:
    """The tiles to compare. Of two with the same estimate, the first wins."""
    (M, N, K), size = problem.sizes, problem.dtype.itemsize
    if algorithm == "persistent":
        yield from _persistent_candidates(problem)
    elif algorithm == "halves" and problem.tf32:
        yield Tile(algorithm, 128, 128, 64, warps=8, stages=5, precision="tf32", pieces=2)
    elif algorithm == "halves":
        yield Tile(algorithm, 128, 128, 64, warps=8, stages=3, precision="fp16x3", pieces=4 if problem.ragged else 2)
    elif algorithm == "few_rows":
        # Only bandwidth counts: long rows of the weight, deeply pipelined, and no more FMA work than the rows need.
        block_m = 16 if size == 2 or M > 4 else 4
        yield Tile(algorithm, block_m, 32, power_of_two(K, 16, 256 // size), warps=4, stages=4, resident=4)
        if _streams_through_tensor_cores(problem, target):
            yield Tile(algorithm, 16, 128, 16, warps=2, stages=4, precision="bf16x6", resident=4)
    else:
        # With 16 terms or fewer, a product only waits for its stores.
        precision = choose_precision(problem.dtype, problem.tf32, M * N * K, target) if K > 16 else "native"
        if size == 2:
            shapes = [(128, 128, 64, 8), (64, 128, 64, 4), (64, 64, 64, 4), (32, 32, 64, 4)]
        elif precision == "native":
            shapes = [(64, 64, 16, 8), (32, 32, 32, 4)]
        else:
            shapes = [(128, 64, 32, 8), (64, 64, 32, 4)]
        repack = not problem.aligned and _worth_repacking(problem)
        for block_m, block_n, block_k, warps in shapes:
            block_k = 16 if K <= 16 else block_k
            yield Tile(algorithm, block_m, block_n, block_k, warps, 3, precision, resident=2, repack=repack)


def _persistent_candidates(problem: Problem) -> Iterator[Tile]:
    tile = partial(Tile, "persistent", block_k=64, repack=True)
    if problem.ragged:  # half the sums for each thread, to leave registers for the addresses
        yield tile(128, 128, warps=8, stages=5, pieces=4)
        return
    yield tile(128, 256, warps=8, stages=4, pieces=8 if problem.N % 4 else 4)  # narrow stores take more addresses
    yield tile(128, 192, warps=8, stages=4, pieces=2)
    yield tile(128, 160, warps=8, stages=5, pieces=2)
    if not problem.form.endswith("gate+backward"):  # whose epilogue moves five tensors, and would spill
        yield tile(128, 128, warps=4, stages=3, pieces=4, resident=2)
        yield tile(128, 96, warps=4, stages=3, pieces=2, resident=2)
    yield tile(64, 128, warps=4, stages=4, pieces=2, resident=2)
    # The largest tiles read the least from L2, but leave registers for only a bias and a residual.
    if problem.form.partition("+")[2] in ("", "residual") and problem.N % 8 == 0 and not problem.wide_epilogue:
        for block_m, block_n in ((256, 192), (256, 160), (128, 320), (128, 288)):
            yield tile(block_m, block_n, warps=8, stages=3, pieces=4)


def _pinned(tile: Tile, pins: Mapping[str, Any]) -> Tile:
    tile = tile._replace(**pins)
    for name in ("block_m", "block_n", "block_k", "pieces"):
        size, has_two_parts = getattr(tile, name), name == "block_n" and tile.algorithm == "persistent"
        if size != power_of_two(size) and not (has_two_parts and size in _TWO_PART_WIDTHS):
            allowed = f"a power of 2, or one of {_TWO_PART_WIDTHS}" if has_two_parts else "a power of 2"
            raise ValueError(f"{name} of the {tile.algorithm!r} product must be {allowed}, but got {size}")
    most = max((tile.block_n - tile.rest_n) // MASK_BITS, 1)  # a piece is whole words of an activation's mask
    return tile if "pieces" in pins else tile._replace(pieces=min(tile.pieces, most))


def _fitted(tile: Tile, problem: Problem, target: Target) -> Tile:
    while tile.stages > 1 and shared_memory(tile, problem.dtype) > target.shared_memory:
        tile = tile._replace(stages=tile.stages - 1)
    return tile


def shared_memory(tile: Tile, dtype: torch.dtype) -> int:
    """An upper estimate: the pipeline's buffers, and the epilogue's change of layout where both live at once."""
    blocks = tile.block_m, tile.block_n, tile.block_k, tile.stages
    if tile.algorithm not in _WITH_TMA:
        return pipeline_bytes(*blocks, dtype.itemsize, tile.precision)
    planes = 2 if tile.precision == "fp16x3" else 1  # of 16 bits, which are multiplied as they arrive
    return pipeline_bytes(*blocks, 2 * planes, "native") + tile.block_m * tile.block_n // tile.pieces * 4


def _split_counts(tile: Tile, problem: Problem, target: Target, pins: Mapping[str, Any]) -> set[int]:
    """No split, those that just fill a few waves, and for few large tiles 2 to 7. No slice is empty."""
    steps = max(cdiv(problem.K, tile.block_k), 1)
    if "splits" in pins:
        return {even_chunks(steps, pins["splits"])}
    tiles, slots = max(tile.work_items(problem.M, problem.N), 1), target.sm_count * tile.resident
    counts = {1, target.sm_count // tiles, *(waves * slots // tiles for waves in (1, 2, 3, 4))}
    if tile.algorithm in _WITH_TMA and tiles < 3 * slots:
        counts |= {count for count in range(2, 8) if 4 * count * problem.M * problem.N <= MOST_SLICE_BYTES}
    return {even_chunks(steps, count) for count in counts}


def _batch_field(problem: Problem) -> str:
    """A weight gradient, whose first operand is transposed, sums over the batch."""
    return "K" if problem.form.startswith("t") else "M"


# The estimate.


def _cycles(tile: Tile, problem: Problem, target: Target) -> float:
    """A rough time, good only for comparing tiles of one algorithm."""
    M, N, K = problem.sizes
    work, steps = tile.work_items(M, N), cdiv(cdiv(K, tile.block_k), tile.splits)
    waves = max(cdiv(work, target.sm_count), 1)
    estimate = _persistent_cycles if tile.algorithm == "persistent" else _stepwise_cycles
    cycles = estimate(tile, problem, waves, steps, target)
    if tile.algorithm in _WITH_TMA and not _is_short(problem) and work < BUSY_SHARE * waves * target.sm_count:
        # L2's rate is a guess, but idle SMs are certain. Filling them by yet more slices would cost traffic.
        is_one_wave = tile.algorithm == "persistent" and tile.splits == waves == 1
        cycles *= IDLE_WAVE_PENALTY if is_one_wave else IDLE_PENALTY
    if tile.splits > 1:  # another launch, and the slices out and back
        itemsize = 2 if problem.dtype == torch.bfloat16 and _batch_field(problem) == "K" else 4
        cycles += EXTRA_PASS_CYCLES + tile.splits * M * N * 2 * itemsize / SLICE_BYTES_PER_CYCLE
    return cycles


def _stepwise_cycles(tile: Tile, problem: Problem, waves: int, steps: int, target: Target) -> float:
    """Each step takes the longer of its multiplies and its loads."""
    area, size = tile.block_m * tile.block_n, problem.dtype.itemsize
    arithmetic = tile.precision if tile.precision != "native" else "16-bit" if size == 2 else "FMA"
    loading = (tile.block_m + tile.block_n) * tile.block_k * size / L2_BYTES_PER_CYCLE
    if tile.algorithm == "few_rows" and tile.precision == "native" and _streams_through_tensor_cores(problem, target):
        loading *= 4
    sharing = min(waves, tile.resident)  # programs on one SM hide each other's barriers and epilogues
    step = max(area * tile.block_k / MULTIPLIES_PER_CYCLE[arithmetic], loading) + BARRIER_CYCLES / sharing
    # 8 instructions an element, and as many for each further part of the epilogue, at 128 a cycle.
    epilogue = area * (1 + problem.form.count("+")) / 16
    return waves * (steps * step + epilogue / sharing)


def _persistent_cycles(tile: Tile, problem: Problem, waves: int, steps: int, target: Target) -> float:
    """The longer of the busiest SM's time, and of L2's for all of them. TMA loads while the tensor cores work."""
    area = tile.block_m * tile.block_n
    # A product under 64 wide waits for its left operand to arrive from shared memory, so it counts as wider.
    columns = tile.block_n + 16 * (tile.rest_n == 32) + 40 * problem.row_sums
    step = tile.block_m * columns * tile.block_k / MULTIPLIES_PER_CYCLE["16-bit"]
    between_tiles = area * (1 + 2 * problem.form.count("+")) / 28  # the epilogue
    if problem.long_epilogue and overlaps(tile, problem.K):  # only the last is waited for
        between_tiles = area / 32 + between_tiles / waves
    if tile.rest_n or problem.row_sums:
        between_tiles += REFILL_CYCLES * (waves - 1) / waves
    busiest = waves * (steps * step + between_tiles / min(waves, tile.resident))
    loaded = steps * (tile.block_m + tile.block_n) * tile.block_k * 2  # bytes, by one work item
    loading = tile.work_items(problem.M, problem.N) * loaded / (L2_BYTES_PER_CYCLE * target.sm_count)
    return max(busiest, loading, waves * loaded / LONE_L2_BYTES_PER_CYCLE)


# The launcher's other choices.


@choice
def sums_rows(tile: Tile, without: Tile, problem: Problem, target: Target) -> bool:
    """Whether `tile` gives the sums of a's rows in less time than a pass over a and the tile `without` them take."""
    if tile.algorithm != "persistent":
        return tile.algorithm == "halves"  # its split measures them anyway
    has_room = shared_memory(tile, problem.dtype) + tile.block_k * 16 * 2 <= target.shared_memory
    a_pass = EXTRA_PASS_CYCLES + 2 * problem.M * problem.K / DRAM_BYTES_PER_CYCLE
    apart = a_pass + _cycles(without, problem, target)
    return has_room and _cycles(tile, problem._replace(row_sums=True), target) <= apart


def overlaps(tile: Tile, K: int) -> bool:
    """Whether a long epilogue runs during the next tile's steps. The narrower tiles have a second program for that."""
    is_widest = tile.algorithm == "persistent" and tile.block_n == 256
    return is_widest and tile.splits == 1 and K > overlap.PIECES.value * tile.block_k


def worth_parts(M: int, N: int, K: int) -> bool:
    """Whether to cut a product into ten whose stores are aligned: see `aligned_parts` in product.py."""
    is_large = M >= PARTS_LEAST_ROWS and N >= PARTS_LEAST_COLUMNS and M * N >= PARTS_LEAST_ELEMENTS
    return is_large and K <= PARTS_MOST_TERMS


def cuts_on_device(tile: Tile, work: int, K: int, target: Target) -> bool:
    """Whether a tenth of the rows would leave half the card idle, for long enough to repay adding up slices."""
    return tile.splits == 1 and work <= CUT_MOST_WAVES * target.sm_count * tile.resident and K >= CUT_LEAST_TERMS


# What `tilewise tune` measures.

_TRIED, _TRIED_OF_OTHERS = 12, 3  # tiles of the algorithm that the rules choose, and of each other one


def menu(problem: Problem, target: Target) -> list[Tile]:
    """All the tiles that a table of tuned winners may name, each at the precision that the rules give its algorithm."""
    (M, N, K), dtype = problem.sizes, problem.dtype
    algorithms: list[Algorithm] = ["few_rows"] if M <= FEW_ROWS * (4 if dtype.itemsize == 2 else 1) else []
    if M > 4:
        algorithms.append("pointer")
    algorithms += [name for name in _WITH_TMA if min(M, N, K) >= 32 and not _refusal(name, problem, target)]
    candidates = [tile for algorithm in algorithms for tile in _candidates(algorithm, problem, target)]
    tiles = dict.fromkeys(_fitted(new, problem, target) for tile in candidates for new in _neighbours(tile, problem))
    return [
        tile._replace(splits=n, dependent=dependent)
        for tile in tiles
        for n in _split_counts(tile, problem, target, {})
        for dependent in ([False, True] if tile.algorithm == "persistent" else [False])
        if shared_memory(tile, dtype) <= target.shared_memory and (n == 1 or 4 * n * M * N <= MOST_SLICE_BYTES)
    ]


def alternatives(problem: Problem, target: Target) -> list[Tile]:
    """What the tuner tries of the menu, the likeliest first."""
    by_algorithm, usual = defaultdict(list), choose(problem, target)
    for tile in menu(problem, target):
        if not tile.dependent or tile == usual._replace(dependent=True):
            by_algorithm[tile.algorithm].append((_cycles(tile, problem, target), tile))
    # The estimate ranks tiles within an algorithm only, so the algorithms take turns.
    ranked: list[tuple[int, Tile]] = []
    for algorithm, estimates in by_algorithm.items():
        close = [tile for cycles, tile in sorted(estimates) if cycles <= 2 * min(estimates)[0]]
        ranked += enumerate(close[: _TRIED if algorithm == _choose_algorithm(problem, target) else _TRIED_OF_OTHERS])
    return [tile for _, tile in sorted(ranked)]


def _neighbours(tile: Tile, problem: Problem) -> Iterator[Tile]:
    """`tile`, and others that differ where the rules are only a guess."""
    yield tile
    if tile.stages > 3:
        yield tile._replace(stages=tile.stages - 1)
    elif tile.algorithm == "pointer":  # the others have no room for a fourth
        yield tile._replace(stages=4)
    if tile.algorithm == "few_rows":
        yield from (tile._replace(block_n=64), tile._replace(block_n=128, resident=2))
    elif tile.algorithm == "pointer":
        yield tile._replace(block_k=tile.block_k * 2) if problem.K > tile.block_k else tile
        yield tile._replace(repack=not tile.repack and not problem.aligned)
    elif tile.algorithm == "halves":
        yield tile._replace(block_m=64, warps=4, stages=4)
        yield tile._replace(block_n=64, warps=4, stages=4, pieces=2)
    elif tile.block_n == 256:
        yield tile._replace(pieces=4)
        yield tile._replace(block_n=128, stages=6, pieces=2)
        yield tile._replace(block_n=128, block_k=128, stages=3, pieces=4)
    elif tile.block_m == 64:
        yield tile._replace(block_n=256, stages=5, pieces=4, resident=1)
        yield tile._replace(block_m=128, block_n=64)


FAMILY = Family("matmul", alternatives, _batch_field, races_pytorch=True, menu=menu)
pinnable("matmul", **{name: kind for name, kind in Tile.__annotations__.items() if name != "algorithm"})
pinnable("matmul", precision=(*PRECISIONS, "fp16x3"))
