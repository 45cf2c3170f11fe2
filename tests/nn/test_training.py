"""Converted models with the rest of PyTorch: mixed precision, checkpointing, the compiler, CUDA graphs and LoRA."""

import copy
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tilewise
from helpers import DEVICE, names, needs_gpu, randn
from tilewise.kernels.runtime import recording
from tilewise.nn import functional as F


def twins(dropout=0.0, momentum=0.1):
    """A small convolutional network in torch.nn, and its converted copy."""
    layers = torch.nn
    theirs = layers.Sequential(
        layers.Conv2d(3, 8, 3, padding=1, bias=False),
        layers.BatchNorm2d(8, momentum=momentum),
        layers.GELU(),
        layers.AvgPool2d(2),
        layers.Flatten(),
        layers.Dropout(dropout),
        layers.Linear(32, 16),
        layers.LayerNorm(16),
        layers.SiLU(),
        layers.Linear(16, 5),
    ).to(DEVICE)
    return tilewise.convert(copy.deepcopy(theirs)), theirs


def batch(size=6):
    return randn(size, 3, 4, 4), torch.randint(5, (size,), device=DEVICE)


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}


@pytest.fixture(autouse=True)
def _exact_convolutions():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_with_a_grad_scaler(dtype):
    ours, theirs = twins()
    x, target = batch()
    torch.nn.functional.cross_entropy(theirs(x), target).backward()
    optimizer, scaler = torch.optim.SGD(ours.parameters(), lr=0.1), torch.amp.GradScaler(DEVICE, init_scale=256.0)
    with torch.autocast(DEVICE, dtype), recording() as launches:
        logits = ours(x)
        loss = F.cross_entropy(logits, target)
    assert (logits.dtype, loss.dtype, launches[0].tensors[0].dtype) == (dtype, torch.float32, dtype)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    for name, exact in gradients(theirs).items():
        assert (gradients(ours)[name] - exact).norm() < 4 * torch.finfo(dtype).eps * exact.norm(), name
    assert not torch.equal(ours[0].weight, theirs[0].weight)


def test_an_overflow_reaches_the_grad_scaler():
    (ours, theirs), (x, target) = twins(), batch()
    optimizer, scaler = torch.optim.SGD(ours.parameters(), lr=0.1), torch.amp.GradScaler(DEVICE, init_scale=2.0**30)
    with torch.autocast(DEVICE, torch.float16):
        loss = F.cross_entropy(ours(x), target)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2.0**29
    torch.testing.assert_close(list(ours.parameters()), list(theirs.parameters()), rtol=0, atol=0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_dropout_mask(reentrant):
    (plain, theirs), (x, target) = twins(dropout=0.5), batch()
    checkpointed = copy.deepcopy(plain)
    wrapped = partial(checkpoint, use_reentrant=reentrant)
    for function in (plain, partial(wrapped, checkpointed), partial(wrapped, theirs)):
        torch.manual_seed(1)
        F.cross_entropy(function(x.requires_grad_()), target).backward()
    torch.testing.assert_close(gradients(checkpointed), gradients(plain), rtol=0, atol=0)
    # As in PyTorch, the second forward pass moves the running statistics again.
    torch.testing.assert_close(checkpointed[1].state_dict(), theirs[1].state_dict())


def test_a_model_compiles_as_one_graph():
    ours, theirs = twins(momentum=None)
    torch.compiler.reset()
    compiled = torch.compile(lambda x, target: F.cross_entropy(ours(x), target), fullgraph=True)
    for _ in range(2):
        x, target = batch()
        with recording() as launches:
            compiled(x, target).backward()
        torch.nn.functional.cross_entropy(theirs(x), target).backward()
    assert {"normalize", "row_gradients", "column_gradients", "pool_backward", "cross_entropy"} <= set(names(launches))
    torch.testing.assert_close(gradients(ours), gradients(theirs))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_compiled_dropouts_differ_and_survive_checkpointing():
    def plain(x):
        return F.dropout(x), F.dropout(x), checkpoint(F.dropout, x, use_reentrant=False)

    torch.compiler.reset()
    x, compiled = randn(200, grad=True), torch.compile(plain, fullgraph=True, backend="aot_eager")
    results = [*compiled(x), *compiled(x)]
    assert len({tuple(y.tolist()) for y in results}) == 6
    sum(results).sum().backward()
    torch.testing.assert_close(x.grad * x, sum(results))


@needs_gpu
def test_a_training_step_in_a_cuda_graph():
    (eager, _), (x, target) = twins(momentum=None), batch()
    graphed = copy.deepcopy(eager)

    def step(model, optimizer):
        optimizer.zero_grad()
        F.cross_entropy(model(x), target).backward()
        optimizer.step()

    steps = [partial(step, model, torch.optim.SGD(model.parameters(), lr=0.1)) for model in (eager, graphed)]
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for warm_up in steps * 3:
            warm_up()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        steps[1]()
    for _ in range(3):
        x.normal_()
        graph.replay()
        steps[0]()
    torch.testing.assert_close(graphed.state_dict(), eager.state_dict(), rtol=0, atol=0)


@needs_gpu
def test_each_replay_draws_a_new_dropout_mask():
    x = randn(1000)
    F.dropout(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = F.dropout(x)
    graph.replay()
    first = y.clone()
    graph.replay()
    assert not torch.equal(first, y)


@pytest.mark.parametrize("convert_first", [True, False])
def test_lora(convert_first):
    peft = pytest.importorskip("peft")
    (ours, theirs), (x, target) = twins(), batch()

    def adapted(model):
        torch.manual_seed(1)
        return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["6", "9"], init_lora_weights=False))

    ours = adapted(ours) if convert_first else tilewise.convert(adapted(copy.deepcopy(theirs)))
    theirs = adapted(theirs)
    with recording() as launches:
        F.cross_entropy(ours(x), target).backward()
    torch.nn.functional.cross_entropy(theirs(x), target).backward()
    assert len(gradients(ours)) == 4
    assert any("matmul" in name for name in names(launches))
    torch.testing.assert_close(gradients(ours), gradients(theirs))
    torch.testing.assert_close(ours.merge_and_unload()(x), theirs(x))
