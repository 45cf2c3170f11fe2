"""What an Op's `serves`, `outputs` and `@triton.autotune` declare, and PReLU under autocast."""

import itertools

import pytest
import torch
import torch.nn.functional as TF
import triton
import triton.language as tl
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import tilewise
from helpers import DEVICE, randn, run_python
from tilewise.kernels.runtime import recording
from tilewise.nn import functional as F
from wave_op import op_with


class Short:
    def serves(self, x):
        return len(x) < 5


@pytest.mark.parametrize("is_mixed_in", [False, True])
def test_serves_only_narrows(is_mixed_in):
    cls = op_with(dtypes=(torch.float32,), serves=None if is_mixed_in else Short.serves)
    op, x = (type("Mixed", (Short, cls), {}) if is_mixed_in else cls)(), randn(3)
    for input, is_served in ((x, True), (randn(5), False), (x.double(), False), (x.to("meta"), False)):
        with recording() as launches:
            assert_close(op(input), 2 * input)
        assert op.serves(input) == bool(launches) == is_served


def test_an_input_may_have_dtypes_of_its_own():
    op = op_with(reference=lambda self, x, index: x[index], input_dtypes={"index": (torch.int64,)})()
    x, index = randn(3), torch.zeros(3, dtype=torch.int64, device=DEVICE)
    assert op.serves(x, index) and not op.serves(x, x) and not op.serves(index, index)
    with pytest.raises(TypeError, match="input_dtypes names 'index', which is no input"):
        op_with(input_dtypes={"index": ()})


def by_split(self, x, w, sizes):
    return torch.cat([part @ w[i] for i, part in enumerate(x.split(sizes.tolist()))])


def by_branches(self, x, w, sizes):
    ends = itertools.pairwise([0, *itertools.accumulate(int(size) for size in sizes)])
    return torch.cat([x[start:end] @ w[i] for i, (start, end) in enumerate(ends) if end > start])


def grouped(reference, seen):
    def forward(self, x, w, sizes, out):
        seen.append(x.dtype)
        out.copy_(reference(self, x, w, sizes))

    def backward(self, dy, x, w, sizes, *grads):
        for grad in grads[:2]:
            grad.zero_()

    def outputs(self, x, w, sizes):
        return tilewise.Spec((len(x), w.shape[2]), x.dtype)

    methods = {"reference": reference, "forward": forward, "backward": backward, "outputs": outputs}
    op = op_with(**methods, input_dtypes={"sizes": (torch.int64,)})()
    return op, (randn(5, 4, grad=True), randn(3, 4, 6, grad=True), torch.tensor([2, 0, 3], device=DEVICE))


@pytest.mark.parametrize("reference", [by_split, by_branches])
def test_a_reference_that_reads_values_under_autocast(reference):
    op, inputs = grouped(reference, seen := [])
    compiled = torch.compile(lambda *x: op(*x), fullgraph=True, backend="aot_eager")
    with torch.autocast(DEVICE, torch.bfloat16):
        for call in (compiled, op) if reference is by_split else (op, compiled):
            assert_close(call(*inputs), op.reference(*inputs))
    assert seen == [torch.bfloat16] * 2


def test_a_reference_that_reads_values_is_counted():
    def flops(function):
        with FlopCounterMode(display=False) as counter:
            function(*inputs).sum().backward()
        return counter.get_total_flops()

    op, inputs = grouped(by_branches, seen := [])
    assert flops(op) == flops(op.reference) == 3 * 2 * 5 * 4 * 6
    assert seen


FUSED = {
    "layer_norm": lambda F, x, **extras: F.layer_norm(x, (4,), **extras),
    "rms_norm": lambda F, x, **extras: F.rms_norm(x, (4,), **extras),
    "group_norm": lambda F, x, **extras: F.group_norm(x, 2, **extras),
    "batch_norm": lambda F, x, **extras: F.batch_norm(x, x.new_zeros(4), x.new_ones(4), training=True, **extras),
    "linear": lambda F, x, **extras: F.linear(x, x[0].detach(), **extras),
    "conv1d": lambda F, x, **extras: F.conv1d(x, x[0, ..., None].detach(), **extras),
    "alone": lambda F, x, activation=None, residual=None: (
        activation(x if residual is None else x + residual) if activation else x
    ),
}


@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("layer", FUSED.values(), ids=FUSED)
def test_autocast_lowers_a_fused_prelu(layer, adds, runs_kernels):
    x, slope, residual = randn(2, 4, 4, grad=True), randn(1, grad=True), randn(2, 4, 4) if adds else None
    extras = {"activation": tilewise.activations.leaky_relu.with_(negative_slope=slope), "residual": residual}
    with torch.autocast(DEVICE, torch.bfloat16):
        y, expected = layer(F, x, **extras), TF.prelu(layer(TF, x) + (residual if adds else 0), slope)
        with tilewise.disabled():
            assert layer(F, x, **extras).dtype == y.dtype == torch.bfloat16
    dy = torch.randn_like(y)
    found, expected = ((z, torch.autograd.grad(z, (x, slope), dy)) for z in (y, expected))
    assert_close(found, expected, rtol=0.04, atol=0.1)


@triton.jit
def total_kernel(x_ptr, out_ptr, unused_ptr, n, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK != 2)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(out_ptr, tl.sum(tl.load(x_ptr + at, at < n, other=0)))


def configs(*blocks, **named):
    return [triton.Config({"BLOCK": block}, **named) for block in blocks]


def clear(arguments, reset_only=False):
    arguments["out_ptr"].zero_()


ZERO = {"reset_to_zero": ["out_ptr", "unused_ptr"]}
AUTOTUNE = {
    "reset_to_zero": (ZERO | {"configs": configs(4, 8)}, 4),
    "one config": (ZERO | {"configs": configs(4)}, 4),
    "pre_hook": ({"configs": configs(4, 8), "pre_hook": clear}, 4),
    "the config's pre_hook": ({"configs": configs(4, 8, pre_hook=clear)}, 4),
    "restore_value": (ZERO | {"configs": configs(4, 8), "restore_value": ["out_ptr"]}, 4),
    "static_assert": (ZERO | {"configs": configs(2, 8, 4)}, 8),
    "early_config_prune": (
        ZERO | {"configs": configs(4, 8), "prune_configs_by": {"early_config_prune": lambda c, args, **_: c[1:]}},
        8,
    ),
    "perf_model": (
        ZERO
        | {"configs": configs(4, 8, 16), "prune_configs_by": {"perf_model": lambda BLOCK, **_: -BLOCK, "top_k": 2}},
        16,
    ),
}


@pytest.mark.parametrize(("arguments", "block"), AUTOTUNE.values(), ids=AUTOTUNE)
def test_autotunes_arguments_in_calls_and_replays(arguments, block):
    kernel = triton.autotune(key=["n"], **arguments)(total_kernel)

    def forward(self, x, out):
        kernel[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, out, None, len(x))

    op = op_with(reference=lambda self, x: x.sum(), forward=forward, replays=True)()
    for _ in range(4):
        x = randn(20)
        assert_close(op.run(x, out=torch.full((), torch.nan, device=DEVICE)), x.sum())
    assert kernel.best_config.kwargs == {"BLOCK": block} and op.why_not_replayed() is None


TOO_LARGE = """
import torch, triton, triton.language as tl, tilewise
from tilewise.benchmarks import tune
from tilewise.kernels.runtime import H100, compiling_for, recording

@triton.autotune([triton.Config({"TYPE": tl.float32}, num_stages=stages) for stages in (40, 2)], key=[])
@triton.jit
def gram_kernel(x_ptr, out_ptr, steps, TYPE: tl.constexpr):
    at, total = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64), tl.zeros((64, 64), TYPE)
    for step in range(tl.maximum(steps, 1)):
        total = tl.dot(tl.load(x_ptr + step * 8192 + at), tl.load(x_ptr + step * 8192 + 4096 + at), total)
    tl.store(out_ptr + at, total)

class Gram(tilewise.Op):
    def reference(self, x):
        return (x[:, 0] @ x[:, 1]).sum(0)

    def forward(self, x, out):
        gram_kernel[(1,)](x, out, len(x))

if __name__ == "__main__":
    x = torch.ones(3, 2, 64, 64, dtype=torch.float16, device="cuda" if torch.cuda.is_available() else "cpu")
    with recording() if x.is_cuda else compiling_for(H100) as launches:
        Gram()(x)
    assert [launch.options["num_stages"] for launch in launches] == [2]
    (search,) = tune(lambda: Gram()(x), jobs=1).searches
    assert [candidate.status == "pruned" for candidate in search.candidates] == [True, False]
    print("passed over")
"""


def test_a_config_that_does_not_fit_the_card_is_passed_over(tmp_path):
    (tmp_path / "gram.py").write_text(TOO_LARGE)
    assert "passed over" in run_python(tmp_path / "gram.py", interpret=False)
