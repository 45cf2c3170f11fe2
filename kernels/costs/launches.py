"""What a launch of ours costs, read from its arguments.

It moves each tensor that it is given once. It is a matrix product if it has BLOCK_M, BLOCK_N and BLOCK_K, and either
the sizes M, N and K, or one tile a program and the `steps` of each. The exceptions are in `_moved`.

Some launches skip a gradient's zero rows. Meta tensors have no values, so the caller gives the `share` that are left.
"""

import itertools
import math
from statistics import fmean
from typing import Any, NamedTuple

from torch import Tensor

from tilewise.kernels.blocks.addressing import Hinted, cdiv, round_up
from tilewise.kernels.blocks.elementwise import Walk
from tilewise.kernels.costs.cost import Cost, bytes_of
from tilewise.kernels.linear.persistent.gather import LEAST_STEPS, gathered_tile
from tilewise.kernels.linear.zero_rows.kernels import FIRST_LOOK
from tilewise.kernels.runtime import Launch, Target


class Tiling(NamedTuple):
    """A product as work items: each is one tile of the result, over one slice of the reduction."""

    items: int
    multiplies: int  # with the tiles' padding, and each of the 16-bit products that make a float32 one

    def busy(self, target: Target) -> float:
        """The share of SMs that have an item, averaged over the waves."""
        return self.items / (cdiv(self.items, target.sm_count) * target.sm_count)


def tiling_of(call: Launch, share: float = 1.0) -> Tiling | None:
    """None unless it is a product."""
    given = call.arguments
    if not given.keys() >= {"BLOCK_M", "BLOCK_N", "BLOCK_K"}:
        return None
    steps: float
    block_m, block_n, block_k = (given[f"BLOCK_{side}"] for side in "MNK")
    if given.keys() >= {"M", "N", "K"}:
        M, N, K = (_size(given[side]) for side in "MNK")
        if share < 1 and given.get("a_desc") is not None and given["a"] is not None:
            block_m, block_n = gathered_tile(block_m, block_n)
        if given.get("kept") is not None:
            M, K = (M, round(share * K)) if given["kept"].ALONG_K.value else (round(share * M), K)
        tiles, splits = cdiv(M, block_m) * cdiv(N, block_n), given.get("splits", 1)
        if given.get("cut_sums_ptr") is not None and 0 < share < 1:  # the device cuts the reduction
            splits = max(min(call.grid[0] // max(tiles, 1), K // (LEAST_STEPS.value * block_k)), 1)
        items, steps = tiles * splits, cdiv(cdiv(K, block_k), splits)
        block_n += 16 if given.get("row_sums_ptr") is not None else 0
    elif "steps" in given:
        items, steps = math.prod(call.grid), _mean_steps(call)
    else:
        return None
    parts = 3 if given.get("a_low_desc") is not None else 6 if given.get("PRECISION") == "bf16x6" else 1
    return Tiling(items, round(items * max(steps, 1)) * block_m * block_n * block_k * parts) if items else None


def launch_cost(call: Launch, share: float = 1.0) -> Cost:
    tiling = tiling_of(call, share)
    return Cost(1, round(_moved(call, share)), tiling.multiplies if tiling else 0)


def rows_left(call: Launch, nonzero: float) -> float | None:
    """The `share` for later launches, if this one lists their rows. `nonzero` is the share that is not zero."""
    if _our_name(call) == "compact":
        return nonzero if nonzero * call.arguments["M"] <= call.arguments["most"] else 1.0
    return nonzero if _our_name(call) == "order_rows" else None


def _our_name(call: Launch) -> str:
    """Empty for a user's kernel, which may be called `matmul_kernel` too."""
    return call.name.removesuffix("_kernel") if call.kernel.fn.__module__.startswith("tilewise.") else ""


def _mean_steps(call: Launch) -> float:
    """Each phase of a strided, transposed convolution has only some of the filter's taps."""
    given = call.arguments
    if _our_name(call) != "implicit_gemm" or given["filter"].PHASES.value == 1:
        return given["steps"]
    counts = []
    for axis in given["axes"]:
        phases = [tap * axis.DILATION.value % axis.STRIDE.value for tap in range(axis.KERNEL.value)]
        counts.append([phases.count(phase) for phase in range(axis.STRIDE.value)])
    depths = [math.prod(taps) * given["filter"].DEPTH.value for taps in itertools.product(*counts)]
    return fmean(max(cdiv(cdiv(K, given["BLOCK_K"]), given["splits"]), 1) for K in depths)


def _moved(call: Launch, share: float) -> float:
    """The bytes that the launch reads and writes."""
    given, dropped = call.arguments, 1 - share
    everything = bytes_of(call.tensors)
    if isinstance(walk := given.get("walk"), Walk):  # a job's ragged end has a launch of its own
        visited = _size(walk.end) - (walk.first_block or 0) * given["BLOCK"]
        return everything * visited / max(x.numel() for x in call.tensors)
    match name := _our_name(call):
        case "scan":  # the first columns settle a row that is not zero
            return everything - share * bytes_of(given["dz"].ptr[:, FIRST_LOOK.value :])
        case "compact":
            rows = bytes_of(given["unscanned"], given["x"], given["epilogue"])
            return dropped * rows + bytes_of(given["weight"]) if dropped else 0
        case "realign":
            return everything if given["kept"] is None else share * everything
        case "add_slices":
            return _moved_by_add_slices(given, share)
        case "move_rows" if given["order_ptr"] is not None:
            return everything - dropped * bytes_of(given["source"])
        case "measure":
            measured = [x for x in (given["a"], given["b"]) if x.partials_ptr is not None]
            return sum(_share_of(x, share) * bytes_of(x.source) + bytes_of(x.partials_ptr) for x in measured)
        case "split":
            return sum(_share_of(x, share) * bytes_of(x) for x in (given["a"], given["b"]))
        case "implicit_gemm" | "implicit_weight_gradient":  # it stores either its result or partial sums
            result = given.get("epilogue", given.get("dw"))
            return everything - bytes_of(given["partials"] if result and given["splits"] == 1 else result)
        case "moments":
            return everything - bytes_of(given["norm"]) + bytes_of(given["norm"].x)
        case "cross_entropy" | "cross_entropy_backward" if given["targets"].order_ptr is not None:
            return everything - dropped * bytes_of(given["x"], given["dx"] if given.get("CLEARED") else None)
    return _moved_by_product(call, share) if name.endswith("matmul") else everything


def _moved_by_product(call: Launch, share: float) -> float:
    """A product that has TMA descriptors reads either through those or through its pointers, never both."""
    given, (a, b) = call.arguments, (_operand_bytes(call.arguments, side) for side in "ab")
    result = bytes_of(given["epilogue"], given.get("row_sums_ptr"), given.get("bias"))
    if given["kept"] is None:
        return a + b + result
    if given["kept"].ALONG_K.value:
        return share * (a + b) + result
    if sliced := _spare_bytes(given.get("cut_sums_ptr"), given["M"], share):
        return share * a + b + sliced
    return share * (a + result) + b


def _moved_by_add_slices(given: dict[str, Any], share: float) -> float:
    others = bytes_of(*(given[name] for name in ("second", "third", "second_epilogue", "third_epilogue")))
    if given["slices_ptr"] is None:
        return others + (1.0 if given["kept"] is None else share) * bytes_of(given["first"], given["epilogue"])
    sliced = _spare_bytes(given["first"].ptr, _size(given["kept"].size), share)
    return others + (sliced + share * bytes_of(given["epilogue"]) if sliced else 0)


def _spare_bytes(spare: Tensor | None, M: int, share: float) -> float:
    """The partial sums of a product that splits its reduction on the device, into as many as `spare` has room for."""
    if spare is None or not 0 < share < 1:
        return 0
    slices = spare.shape[1] // round_up(max(round(share * M), 1), 128)
    return bytes_of(spare) * slices * share * M / spare.shape[1] if slices > 1 else 0


def _size(n: int | Hinted) -> int:
    """The number that `unhint` makes of it in the kernel."""
    if isinstance(n, int):
        return n
    return (int(n.value) >> int(n.shift)) * int(n.factor)


def _share_of(halves: Any, share: float) -> float:
    return 1.0 if halves.kept is None else share


def _operand_bytes(given: dict[str, Any], side: str) -> int:
    names = (f"{side}_high_desc", f"{side}_low_desc", f"{side}_stats_ptr", f"{side}_desc")
    return bytes_of([given.get(name) for name in names]) or bytes_of(given[side])
