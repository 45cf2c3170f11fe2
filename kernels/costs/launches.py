"""What a launch of ours costs, read from its arguments.

It moves each tensor that it is given once. It is a matrix product if it has BLOCK_M, BLOCK_N and BLOCK_K, and either
the sizes M, N and K, or one tile a program and the `steps` of each. The exceptions are in `_moved`.
"""

import math
from typing import Any, NamedTuple

from tilewise.kernels.blocks.addressing import Hinted, cdiv
from tilewise.kernels.costs.cost import Cost, bytes_of
from tilewise.kernels.runtime import Launch, Target


class Tiling(NamedTuple):
    """A product as work items: each is one tile of the result, over one slice of the reduction."""

    items: int
    multiplies: int  # with the tiles' padding, and each of the 16-bit products that make a float32 one

    def busy(self, target: Target) -> float:
        """The share of SMs that have an item, averaged over the waves."""
        return self.items / (cdiv(self.items, target.sm_count) * target.sm_count)


def tiling_of(call: Launch, kept: float = 1.0) -> Tiling | None:
    """None unless it is a product. `kept` is the share of rows left, if it skips a gradient's zero rows."""
    given = call.arguments
    if call.name == "repair_kernel" or not given.keys() >= {"BLOCK_M", "BLOCK_N", "BLOCK_K"}:
        return None
    block_m, block_n, block_k = (given[f"BLOCK_{side}"] for side in "MNK")
    if given.keys() >= {"M", "N", "K"}:
        M, N, K = (_size(given[side]) for side in "MNK")
        if given.get("kept") is not None:
            M, K = (M, round(kept * K)) if given["kept"].ALONG_K.value else (round(kept * M), K)
        splits = given.get("splits", 1)
        items, steps = cdiv(M, block_m) * cdiv(N, block_n) * splits, cdiv(cdiv(K, block_k), splits)
    elif "steps" in given:
        items, steps = math.prod(call.grid), given["steps"]
    else:
        return None
    parts = 3 if given.get("a_low_desc") is not None else 6 if given.get("PRECISION") == "bf16x6" else 1
    return Tiling(items, items * max(steps, 1) * block_m * block_n * block_k * parts) if items else None


def launch_cost(call: Launch, kept: float = 1.0) -> Cost:
    tiling = tiling_of(call, kept)
    return Cost(1, round(_moved(call, kept)), tiling.multiplies if tiling else 0)


def rows_left(call: Launch, nonzero: float) -> float | None:
    """If it lists the rows that the next products use: their share, given that of the rows which are not zero."""
    if call.name == "compact_kernel":
        return nonzero if nonzero * call.arguments["M"] <= call.arguments["most"] else 1.0
    return nonzero if call.name == "order_rows_kernel" else None


def _moved(call: Launch, kept: float) -> float:
    given, dropped = call.arguments, 1 - kept
    everything = bytes_of(call.tensors)
    match call.name.removesuffix("_kernel"):
        case "repair":  # idle, unless values span an extreme range
            return 0
        case "scan":  # with nothing to compute, it leaves a row at its first nonzero
            is_idle = all(given[name] is None for name in ("dz", "dresidual", "sums_ptr"))
            return everything - kept * bytes_of(given["x"], given["dy"] if is_idle else None)
        case "compact":
            sources = [source for source, _ in given["copies"]]
            return 2 * kept * bytes_of(sources) + bytes_of(given["weight"]) if dropped else 0
        case "fill":
            return dropped * everything
        case "move_rows":
            return everything - dropped * bytes_of(given["source"])
        case "measure":
            measured = [x for x in (given["a"], given["b"]) if x.partials_ptr is not None]
            return sum(_share(x, kept) * bytes_of(x.source) + bytes_of(x.partials_ptr) for x in measured)
        case "split":
            return sum(_share(x, kept) * bytes_of(x) for x in (given["a"], given["b"]))
        case "moments":
            return everything - bytes_of(given["norm"]) + bytes_of(given["norm"].x)
        case "cross_entropy" | "cross_entropy_backward" if given["targets"].order_ptr is not None:
            return everything - dropped * bytes_of(given["x"], given["dx"] if given.get("CLEARED") else None)
    if given.get("kept") is None or "epilogue" not in given:
        return everything
    a, b, result = _operand(given, "a"), _operand(given, "b"), bytes_of(given["epilogue"])
    return kept * (a + b) + result if given["kept"].ALONG_K.value else kept * (a + result) + b


def _size(n: int | Hinted) -> int:
    """As `unhint` reads it in the kernel."""
    if isinstance(n, int):
        return n
    return n[0] >> 1 if len(n) == 1 else math.prod(map(int, n))


def _share(halves: Any, kept: float) -> float:
    return 1.0 if halves.kept is None else kept


def _operand(given: dict[str, Any], side: str) -> int:
    """A product reads either the operand or the copy of its kept rows."""
    return bytes_of([value for name, value in given.items() if name.split("_")[0] == side and "kept" not in name])
