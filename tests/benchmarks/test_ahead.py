"""Finding a model's launches without running it, and sharing out their compilation."""

import copy
import os
from contextlib import nullcontext

import pytest
import torch
import torchvision
import triton
import triton.language as tl

from helpers import DEVICE, names, randn
from tilewise import convert, nn
from tilewise.benchmarks import precompile
from tilewise.benchmarks.run import ahead
from tilewise.kernels.runtime import H100, INTERPRETING, recording, target_of


def model_and_input():
    layers = nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(32, 5)
    return nn.Sequential(*layers).to(DEVICE), randn(2, 4, 6, 6)


def outline(launches):
    return [(call.name, call.grid, [(x.dtype, x.shape, x.stride()) for x in call.tensors]) for call in launches]


@pytest.mark.parametrize("mode", [nullcontext, torch.no_grad, lambda: torch.autocast(DEVICE, torch.bfloat16)])
def test_the_launches_found_are_those_of_the_step(mode):
    model, x = model_and_input()
    before = copy.deepcopy(model.state_dict())
    with mode():
        found = ahead.launches_of_step(model, [x], {}, x, target_of(x))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    with recording() as launches:
        with mode():
            y = model(x)
        if y.requires_grad:
            y.backward(torch.ones_like(y))
    assert launches and outline(found) == outline(launches)


def specialisation(value):
    """What Triton compiles in."""
    if isinstance(value, tuple):
        return tuple(map(specialisation, value))
    if isinstance(value, torch.Tensor):
        return value.dtype
    return (value == 1, value % 16 == 0) if type(value) is int else repr(value)


def more_kernels(network, layout, usual, *last):
    """The names of the kernels that each of the `last` batch sizes compiles, after the usual one."""
    with torch.device("meta"):
        model = convert(network().to(torch.bfloat16, memory_format=layout))

    def variants(batch):
        x = torch.empty(batch, 3, 224, 224, dtype=torch.bfloat16, device="meta", memory_format=layout)
        for call in ahead.launches_of_step(model, [x], {}, torch.empty(0), H100):
            unspecialised = getattr(call.kernel, "kwargs", vars(call.kernel))["do_not_specialize"] or ()
            kept = {name: value for name, value in call.arguments.items() if name not in unspecialised}
            constants = [name for name, kind in call.kernel.fn.__annotations__.items() if kind is tl.constexpr]
            values = (value if name in constants else specialisation(value) for name, value in kept.items())
            yield call.name, *values, *call.options.values()

    compiled = set(variants(usual))
    return [[name for name, *_ in set(variants(batch)) - compiled] for batch in last]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_short_last_batch_needs_other_kernels_only_for_its_products(layout):
    (more,) = more_kernels(torchvision.models.resnet50, layout, 32, 17)
    assert len(more) <= 5 and all("matmul" in name for name in more)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_last_batch_that_splits_its_reductions_keeps_the_convolutions_kernels(layout):
    usual, tiny = more_kernels(torchvision.models.resnet34, layout, 48, 21, 8)
    assert len(usual) <= 5 and "reduce_partials_kernel" in usual
    assert {"implicit_gemm_kernel", "moments_kernel"}.isdisjoint(usual + tiny)
    assert not any("normalize" in name for name in usual + tiny)


def test_a_step_that_needs_values_gives_its_first_launches():
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 4)

        def forward(self, x):
            return x if self.layer(x).sum() > 0 else -x

    x = randn(2, 4)
    with pytest.warns(UserWarning, match="Later kernels compile at their first launch"):
        assert names(ahead.launches_of_step(Branching().to(DEVICE), [x], {}, x, H100)) == ["pointer_matmul"]


def test_a_rank_compiles_each_variant_once_from_a_place_of_its_own(tmp_path, monkeypatch):
    def prepare(call, target):
        with (tmp_path / "log").open("a") as log:
            log.write(call)
        if call == "b":
            os._exit(1)

    monkeypatch.setattr(ahead.offline, "variant", lambda call, target: call)
    monkeypatch.setattr(ahead.ahead, "prepare", prepare)
    monkeypatch.setattr(ahead, "CORES", 2)
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert ahead.compile_all("abacda", H100) == 3
    assert (tmp_path / "log").read_text() == "cdab"


def test_without_a_gpu_nothing_is_compiled():
    assert precompile(nn.Linear(4, 4), torch.ones(2, 4)) == 0
    with pytest.raises(TypeError, match="precompile"):
        precompile(lambda: None)


@pytest.mark.skipif(INTERPRETING, reason="needs a GPU")
def test_a_precompiled_step_compiles_nothing(monkeypatch):
    model, x, hits = nn.Linear(24, 40, activation="gelu").cuda(), randn(7, 24), []
    assert precompile(model, x) > 1
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda cache_hit, **_: hits.append(cache_hit))
    model(x).backward(randn(7, 40))
    assert hits and all(hits)
