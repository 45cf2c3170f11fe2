"""Converted models under export, ONNX, the profiler and the FLOP counter."""

import copy

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from torchvision.models.resnet import BasicBlock

import tilewise
from helpers import DEVICE, randn
from tilewise.nn import functional as F

ANY_BATCH = ({0: torch.export.Dim.DYNAMIC},)


@pytest.fixture
def twins():
    layers = torch.nn
    head = layers.Flatten(), layers.LayerNorm(32), layers.Linear(32, 16), layers.GELU(), layers.Linear(16, 5)
    theirs = layers.Sequential(BasicBlock(8, 8), layers.MaxPool2d(2), *head).to(DEVICE).eval()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield tilewise.convert(copy.deepcopy(theirs)), theirs


def test_an_exported_program_takes_any_batch_and_needs_no_tilewise(twins, tmp_path):
    (ours, theirs), x = twins, randn(5, 8, 4, 4)
    torch.export.save(torch.export.export(ours, (randn(3, 8, 4, 4),), dynamic_shapes=ANY_BATCH), tmp_path / "a.pt2")
    program = torch.export.load(tmp_path / "a.pt2")
    assert {node.target.namespace for node in program.graph.nodes if node.op == "call_function"} == {"aten"}
    torch.testing.assert_close(program.module()(x), theirs(x))


def test_onnx(twins):
    from onnx.reference import ReferenceEvaluator

    (ours, theirs), x = twins, randn(5, 8, 4, 4)
    model = torch.onnx.export(ours, (randn(3, 8, 4, 4),), input_names=["x"], dynamic_shapes=ANY_BATCH).model_proto
    (y,) = ReferenceEvaluator(model).run(None, {"x": x.cpu().numpy()})
    assert {node.domain for node in model.graph.node} == {""}
    torch.testing.assert_close(torch.from_numpy(y), theirs(x).cpu())


@pytest.mark.parametrize("training", [True, False])
def test_a_step_has_the_flops_of_pytorchs(twins, training, runs_kernels):
    def flops(model, loss):
        with FlopCounterMode(display=False) as counter:
            loss(model.train(training)(randn(3, 8, 4, 4)), torch.arange(3, device=DEVICE)).backward()
        return counter.get_total_flops()

    assert flops(twins[0], F.cross_entropy) == flops(twins[1], torch.nn.functional.cross_entropy) > 0


def test_the_profiler_names_every_op_also_in_a_replay(runs_kernels):
    model = tilewise.nn.Sequential(tilewise.nn.LayerNorm(8), tilewise.nn.Linear(8, 8)).to(DEVICE)
    for _ in range(4):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            model(randn(4, 8)).sum().backward()
        ranges = [event.name.removeprefix("tilewise::") for event in profile.events() if "tilewise::" in event.name]
        for is_backward in (False, True):
            named = [name.removesuffix("_backward") for name in ranges if name.endswith("_backward") == is_backward]
            assert {"layer_norm", "linear"} <= set("+".join(named).split("+"))
