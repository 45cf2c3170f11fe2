"""Flash attention (Dao, 2023) as an Op: forward and backward, causal or not, with grouped heads.

python examples/attention.py          check it
tilewise bench examples/attention.py  measure it beside scaled_dot_product_attention; `inspect` and `tune` take it too

Attention is softmax(q @ k.T / sqrt(width)) @ v. The scores q @ k.T are far larger than q, k and v, so no kernel here
stores them. Forward makes them a tile at a time, and saves one number for each query: `lse`, the logarithm of its
softmax's denominator. With that, backward can make any tile of probabilities again. See docs/attention.md.
"""

import math
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

if __name__ == "__main__" and not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

import tilewise
from tilewise import Spec

LOG2_E = tl.constexpr(math.log2(math.e))  # a GPU's exponential is exp2, so the kernels work in base 2


# Reading and writing tiles.


class Heads(NamedTuple):
    """A tensor [batch, heads, length, width] with any strides, as one kernel argument."""

    ptr: Tensor
    strides: tuple[int, ...]
    length: int
    WIDTH: tl.constexpr


def as_heads(x: Tensor | None) -> Heads | None:
    return None if x is None else Heads(x, x.stride(), x.shape[2], tl.constexpr(x.shape[3]))


@triton.jit
def locate(x: Heads, head: tl.tensor, first: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr) -> tl.tuple:
    """The addresses of a head's rows from `first` on, in this program's batch entry, and which of them exist."""
    corner = x.ptr + tl.program_id(2).to(tl.int64) * x.strides[0]
    corner += head.to(tl.int64) * x.strides[1] + tl.cast(first, tl.int64) * x.strides[2]
    rows, cols = tl.arange(0, ROWS)[:, None], tl.arange(0, COLS)[None, :]
    offsets = rows.to(tl.int64) * x.strides[2] + cols.to(tl.int64) * x.strides[3]
    return corner + offsets, (rows < x.length - first) & (cols < x.WIDTH)


@triton.jit
def load(x: Heads, head: tl.tensor, first: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr) -> tl.tensor:
    ptrs, mask = locate(x, head, first, ROWS, COLS)
    return tl.load(ptrs, mask, other=0)


@triton.jit
def store(x: Heads, head: tl.tensor, first: tl.tensor, tile: tl.tensor) -> None:
    ptrs, mask = locate(x, head, first, tile.shape[0], tile.shape[1])
    tl.store(ptrs, tile, mask)


@triton.jit
def index_of(queries: tl.tensor, head: tl.tensor, heads: tl.tensor, length: tl.tensor) -> tl.tensor:
    """Into a contiguous tensor [batch, heads, length], which holds one number for each query."""
    return (tl.program_id(2).to(tl.int64) * heads + head) * length + queries


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor = None) -> tl.tensor:
    """acc + a @ b, with `a` rounded to b's dtype. float32 takes three TF32 products, since one keeps only 11 bits."""
    return tl.dot(a.to(b.dtype), b, acc, input_precision="tf32x3")


# Which keys a query sees.


@triton.jit
def keys_seen(query: tl.tensor, length: tl.tensor, CAUSAL: tl.constexpr) -> tl.tensor:
    """How many of the `length` keys, counted from the first."""
    return tl.minimum(query + 1, length) if CAUSAL else length


@triton.jit
def hide(
    scores: tl.tensor, first_query: tl.tensor, first_key: tl.tensor, length: tl.tensor, CAUSAL: tl.constexpr
) -> tl.tensor:
    """A tile of scores, with -inf where the query does not see the key. Most tiles skip the comparisons."""
    if first_key + scores.shape[1] > keys_seen(first_query, length, CAUSAL):
        seen = keys_seen(first_query + tl.arange(0, scores.shape[0])[:, None], length, CAUSAL)
        scores = tl.where(tl.arange(0, scores.shape[1])[None, :] < seen - first_key, scores, -float("inf"))
    return scores


# Tile sizes.

Tile = tuple[int, int, int, int]  # queries, keys, warps, pipeline stages


def tiles(narrow: list[Tile], wide: list[Tile], narrow_float32: Tile, wide_float32: Tile) -> Callable[..., Any]:
    """For heads up to 64 wide, and up to 128. The first that fits the card runs, until `tilewise tune` has measured."""

    def config(tile: Tile) -> triton.Config:
        queries, keys, warps, stages = tile
        return triton.Config({"QUERIES": queries, "KEYS": keys}, num_warps=warps, num_stages=stages)

    def suitable(configs: list[triton.Config], arguments: dict[str, Any], COLS: int, **_: Any) -> list[triton.Config]:
        if arguments["q"].ptr.dtype == torch.float32:
            return [config(narrow_float32 if COLS <= 64 else wide_float32)]
        return [config(tile) for tile in (narrow if COLS <= 64 else wide)]

    configs = [config(tile) for tile in dict.fromkeys([*narrow, *wide, narrow_float32, wide_float32])]
    return triton.autotune(configs, key=["COLS", "CAUSAL"], prune_configs_by={"early_config_prune": suitable})


# The kernels. Each has a grid of (tiles, heads, batch), and GROUP heads of q share one head of k and v.


@tiles(
    narrow=[(128, 64, 4, 3), (128, 64, 8, 3), (64, 64, 4, 3)],
    wide=[(128, 32, 4, 3), (128, 128, 8, 3), (128, 64, 8, 3), (64, 64, 4, 2)],
    narrow_float32=(64, 32, 4, 2),
    wide_float32=(16, 32, 4, 2),
)
@triton.jit
def flash_kernel(
    q: Heads,
    k: Heads,
    v: Heads,
    out: Heads,
    lse_ptr: tl.tensor,
    scale: float,
    GROUP: tl.constexpr,
    CAUSAL: tl.constexpr,
    COLS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A program holds a tile of queries, and walks along the keys that they see."""
    first = (tl.num_programs(0) - 1 - tl.program_id(0)) * QUERIES  # the last queries see most, so they start first
    head, queries = tl.program_id(1), first + tl.arange(0, QUERIES)
    q_tile = load(q, head, first, QUERIES, COLS)

    # The softmax so far: each query's largest score, and relative to that its sums of weights and of weighted values.
    largest = tl.full((QUERIES,), -float("inf"), tl.float32)
    total = tl.zeros((QUERIES,), tl.float32)
    acc = tl.zeros((QUERIES, COLS), tl.float32)
    for start in range(0, keys_seen(first + QUERIES - 1, k.length, CAUSAL), KEYS):
        k_tile = load(k, head // GROUP, start, KEYS, COLS)
        v_tile = load(v, head // GROUP, start, KEYS, COLS)
        scores = hide(dot(q_tile, k_tile.T), first, start, k.length, CAUSAL)
        new_largest = tl.maximum(largest, tl.max(scores, 1) * (scale * LOG2_E))
        weights = tl.exp2(scores * (scale * LOG2_E) - new_largest[:, None])
        shrink = tl.exp2(largest - new_largest)  # the earlier sums were relative to a smaller score
        total = total * shrink + tl.sum(weights, 1)
        acc = dot(weights, v_tile, acc * shrink[:, None])
        largest = new_largest

    store(out, head, first, acc / total[:, None])
    if lse_ptr is not None:
        at = index_of(queries, head, tl.num_programs(1), q.length)
        tl.store(lse_ptr + at, largest + tl.log2(total), queries < q.length)


@triton.jit
def flash_delta_kernel(
    dout: Heads, out: Heads, delta_ptr: tl.tensor, COLS: tl.constexpr, QUERIES: tl.constexpr
) -> None:
    """Softmax's gradient is p * (dp - delta), where delta is sum(p * dp) over all keys. That equals sum(dout * out)."""
    first = tl.program_id(0) * QUERIES
    head, queries = tl.program_id(1), first + tl.arange(0, QUERIES)
    products = load(dout, head, first, QUERIES, COLS).to(tl.float32) * load(out, head, first, QUERIES, COLS)
    at = index_of(queries, head, tl.num_programs(1), out.length)
    tl.store(delta_ptr + at, tl.sum(products, 1), queries < out.length)


@tiles(
    narrow=[(64, 64, 4, 3), (128, 32, 4, 3), (128, 64, 8, 3)],
    wide=[(128, 64, 8, 3), (64, 64, 4, 2), (64, 32, 4, 3)],
    narrow_float32=(64, 16, 4, 2),
    wide_float32=(16, 32, 4, 2),
)
@triton.jit
def flash_dq_kernel(
    q: Heads,
    k: Heads,
    v: Heads,
    dout: Heads,
    lse_ptr: tl.tensor,
    delta_ptr: tl.tensor,
    dq: Heads,
    scale: float,
    GROUP: tl.constexpr,
    CAUSAL: tl.constexpr,
    COLS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """The same walk as forward's."""
    first = (tl.num_programs(0) - 1 - tl.program_id(0)) * QUERIES
    head, queries = tl.program_id(1), first + tl.arange(0, QUERIES)
    q_tile = load(q, head, first, QUERIES, COLS)
    dout_tile = load(dout, head, first, QUERIES, COLS)
    at = index_of(queries, head, tl.num_programs(1), q.length)
    lse = tl.load(lse_ptr + at, queries < q.length, other=0)
    delta = tl.load(delta_ptr + at, queries < q.length, other=0)

    acc = tl.zeros((QUERIES, COLS), tl.float32)
    for start in range(0, keys_seen(first + QUERIES - 1, k.length, CAUSAL), KEYS):
        k_tile = load(k, head // GROUP, start, KEYS, COLS)
        v_tile = load(v, head // GROUP, start, KEYS, COLS)
        scores = hide(dot(q_tile, k_tile.T), first, start, k.length, CAUSAL)
        p = tl.exp2(scores * (scale * LOG2_E) - lse[:, None])
        dscores = p * (dot(dout_tile, v_tile.T) - delta[:, None])
        acc = dot(dscores, k_tile, acc)
    store(dq, head, first, acc * scale)


@tiles(
    narrow=[(64, 64, 4, 3), (32, 64, 4, 3), (64, 128, 8, 3)],
    wide=[(32, 64, 4, 3), (16, 64, 4, 3)],
    narrow_float32=(16, 64, 4, 2),
    wide_float32=(16, 16, 8, 2),
)
@triton.jit
def flash_dkdv_kernel(
    q: Heads,
    k: Heads,
    v: Heads,
    dout: Heads,
    lse_ptr: tl.tensor,
    delta_ptr: tl.tensor,
    dk: Heads,
    dv: Heads,
    scale: float,
    GROUP: tl.constexpr,
    CAUSAL: tl.constexpr,
    COLS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A program holds a tile of keys, and walks along the queries of its whole group. So no other adds to its sums.

    Its scores are transposed: a row is a key. Queries past the end load as zeros, and so add nothing.
    """
    first = tl.program_id(0) * KEYS
    kv_head, keys = tl.program_id(1), first + tl.arange(0, KEYS)
    k_tile = load(k, kv_head, first, KEYS, COLS)
    v_tile = load(v, kv_head, first, KEYS, COLS)

    dk_acc = tl.zeros((KEYS, COLS), tl.float32)
    dv_acc = tl.zeros((KEYS, COLS), tl.float32)
    first_query = first if CAUSAL else 0
    for step in range(tl.cdiv(q.length - first_query, QUERIES) * GROUP):
        head = kv_head * GROUP + step % GROUP
        start = first_query + step // GROUP * QUERIES
        queries = start + tl.arange(0, QUERIES)
        q_tile = load(q, head, start, QUERIES, COLS)
        dout_tile = load(dout, head, start, QUERIES, COLS)
        at = index_of(queries, head, tl.num_programs(1) * GROUP, q.length)
        lse = tl.load(lse_ptr + at, queries < q.length, other=0)
        delta = tl.load(delta_ptr + at, queries < q.length, other=0)

        scores = dot(k_tile, q_tile.T)
        if CAUSAL and start < first + KEYS:
            scores = tl.where(keys[:, None] <= queries[None, :], scores, -float("inf"))
        p = tl.exp2(scores * (scale * LOG2_E) - lse[None, :])
        dv_acc = dot(p, dout_tile, dv_acc)
        dscores = p * (dot(v_tile, dout_tile.T) - delta[None, :])
        dk_acc = dot(dscores, q_tile, dk_acc)
    if dk is not None:
        store(dk, kv_head, first, dk_acc * scale)
    if dv is not None:
        store(dv, kv_head, first, dv_acc)


def grid(x: Tensor, rows: str) -> Callable[[dict[str, Any]], tuple[int, ...]]:
    batch, heads, length, _ = x.shape
    return lambda meta: (triton.cdiv(length, meta[rows]), heads, batch)


# The Op.


class Flash(tilewise.Op):
    """For q [batch, heads, queries, width], and k and v [batch, a divisor of heads, keys, width]."""

    causal: bool = False

    replays = True
    strided = True  # models pass transposed views of their projections
    dtypes = (torch.bfloat16, torch.float16, torch.float32)
    saves = 1  # lse
    cases = (
        {"seq": 70, "batch": 1, "heads": 4, "group": 2, "width": 24, "causal": True},
        {"seq": 1024, "batch": 8, "heads": 12, "causal": True},  # GPT-2
        {"seq": 4096, "batch": 2, "heads": 32, "group": 4, "width": 128, "causal": True},  # Llama 3 8B
        {"seq": 197, "batch": 32, "heads": 12},  # ViT-B
    )

    def input_shapes(self, seq: int, batch: int, heads: int, group: int = 1, width: int = 64) -> list[tuple[int, ...]]:
        shared = (batch, heads // group, seq, width)
        return [(batch, heads, seq, width), shared, shared]

    def reference(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, is_causal=self.causal, enable_gqa=True)

    def serves(self, q: Tensor, k: Tensor, v: Tensor) -> bool:
        if q.dim() != 4 or k.dim() != 4 or k.shape != v.shape or k.numel() == 0:
            return False
        batch, heads, _, width = q.shape
        fit_together = k.shape[0] == batch and heads % k.shape[1] == 0 and k.shape[3] == width
        return fit_together and width <= 128 and batch < 2**16  # the limits of the tiles and of a grid

    def outputs(self, q: Tensor, k: Tensor, v: Tensor) -> list[Spec]:
        if not q.dtype == k.dtype == v.dtype:
            raise RuntimeError(f"flash(): q, k and v must have one dtype, but got {q.dtype}, {k.dtype} and {v.dtype}")
        return [Spec.like(q), Spec(q.shape[:3], torch.float32)]  # out, lse

    def forward(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor | None) -> None:
        flash_kernel[grid(q, "QUERIES")](*map(as_heads, (q, k, v, out)), lse, **self.constants(q, k))

    def keep(self, wanted: Sequence[bool], q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor) -> list[Tensor]:
        return [q, k, v, out, lse]

    def backward(
        self,
        dout: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        dq: Tensor | None,
        dk: Tensor | None,
        dv: Tensor | None,
    ) -> None:
        delta, constants = torch.empty_like(lse), self.constants(q, k)
        flash_delta_kernel[grid(q, "QUERIES")](as_heads(dout), as_heads(out), delta, constants["COLS"], QUERIES=64)
        given = *map(as_heads, (q, k, v, dout)), lse, delta
        if dq is not None:
            flash_dq_kernel[grid(q, "QUERIES")](*given, as_heads(dq), **constants)
        if dk is not None or dv is not None:
            flash_dkdv_kernel[grid(k, "KEYS")](*given, as_heads(dk), as_heads(dv), **constants)

    def constants(self, q: Tensor, k: Tensor) -> dict[str, Any]:
        _, heads, _, width = q.shape
        cols = max(16, triton.next_power_of_2(width))  # the width of a tile that tl.dot takes
        return {"scale": width**-0.5, "GROUP": heads // k.shape[1], "CAUSAL": self.causal, "COLS": cols}


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    flash = Flash(causal=True)
    shapes = flash.input_shapes(seq=70, batch=1, heads=4, group=2, width=24)
    tilewise.testing.check(flash, *(torch.randn(shape, device=device, dtype=torch.bfloat16) for shape in shapes))
    print("Flash keeps the promises.")


if __name__ == "__main__":
    main()
