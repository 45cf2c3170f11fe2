"""A chain of layers as one autograd node. Every test compares it with the same chain, run call by call."""

import copy
import functools
import gc
import weakref

import pytest
import torch
import torchvision
from torch.utils.checkpoint import checkpoint

import tilewise
from helpers import DEVICE, only_kernels, randn, same_bits
from tilewise import nn
from tilewise.kernels.cast.op import Cast
from tilewise.kernels.protocol.launchers import Launchers
from tilewise.kernels.runtime import recording
from tilewise.kernels.runtime.settings import invalidate
from tilewise.nn import functional as F

WARM = 4  # calls until the replay: as written, watched, as a node, recorded


@pytest.fixture(autouse=True)
def nothing_learnt():
    invalidate()


def mlp():
    inner = nn.Residual(nn.LayerNorm(8), nn.Linear(8, 16), nn.GELU(), nn.Dropout(0.25), nn.Linear(16, 8))
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), inner).to(DEVICE), randn(6, 8, grad=True)


def resnet_block():
    shortcut = torch.nn.Sequential(torch.nn.Conv2d(4, 8, 1, bias=False), torch.nn.BatchNorm2d(8))
    block = torchvision.models.resnet.BasicBlock(4, 8, downsample=shortcut)
    return tilewise.convert(block.to(DEVICE)), randn(2, 4, 3, 3, grad=True)


def mixed():
    """With PyTorch's own calls between ours, a frozen layer, a shared one and an activation in place."""
    shared, frozen = nn.Linear(8, 8), nn.Conv1d(2, 2, 3, padding=1, padding_mode="reflect").requires_grad_(False)
    layers = frozen, torch.nn.Flatten(), shared, nn.LayerNorm(8), nn.Dropout(0.5), nn.ReLU(True), shared, torch.sin
    return nn.Sequential(*layers).to(DEVICE), randn(3, 2, 4)


def nodes(y):
    """The names of the graph's nodes, apart from the leaves'."""
    found, ahead = {}, [y.grad_fn]
    while ahead:
        if (node := ahead.pop()) is not None and node not in found:
            found[node] = node.name()
            ahead += [parent for parent, _ in node.next_functions]
    return [name for name in found.values() if "AccumulateGrad" not in name]


def step(model, x, call=None):
    torch.manual_seed(1)
    y = (call or model)(x)
    leaves = [p for p in (x, *model.parameters()) if p.requires_grad]
    grads = torch.autograd.grad(y, leaves, torch.randn_like(y)) if y.requires_grad else ()
    return y, *grads, *[buffer.clone() for buffer in model.buffers()]


def as_written(model, x, call=None):
    with recording():  # whoever watches the launches sees every call
        return step(model, x, call)


def assert_same(ours, theirs):
    assert len(ours) == len(theirs)
    assert all(same_bits(a, b) for a, b in zip(ours, theirs, strict=True))


def warmed(build):
    model, x = build()
    for _ in range(WARM):
        step(model, x)
    return model, x


@pytest.mark.parametrize("build", [mlp, resnet_block, mixed])
@pytest.mark.parametrize("mode", ["training", "evaluation", "inference", "autocast"])
def test_every_call_gives_the_same_bits(build, mode):
    model, x = build()
    twin = copy.deepcopy(model.train(mode != "evaluation"))
    with torch.inference_mode(mode == "inference"), torch.autocast(DEVICE, torch.bfloat16, enabled=mode == "autocast"):
        for _ in range(WARM + 1):
            torch.clear_autocast_cache()
            assert_same(ours := step(model, x), as_written(twin, x))
    if mode != "inference":
        assert "BlockBackward" in nodes(ours[0])


def test_a_block_is_one_node():
    model, x = warmed(mlp)
    assert nodes(model(x)) == ["BlockBackward"]


def test_a_hook_in_one_block_leaves_the_others_of_its_class_alone():
    hooked, x = resnet_block()
    hooked.conv1.register_forward_hook(doubled)
    hooked(x)
    model, x = warmed(resnet_block)
    assert nodes(model(x)) == ["BlockBackward"]


def test_a_subclass_that_only_builds_is_one_node_too():
    class Net(nn.Sequential):
        def __init__(self):
            super().__init__(nn.LayerNorm(4), nn.Linear(4, 4))

    model, x = warmed(lambda: (Net().to(DEVICE), randn(2, 4)))
    assert nodes(model(x)) == ["BlockBackward"]


def test_a_long_chain_is_cut_so_that_gradients_arrive_as_backward_goes():
    model = nn.Sequential(*[nn.Residual(nn.LayerNorm(4), nn.Linear(4, 4)) for _ in range(9)]).to(DEVICE)
    x = randn(2, 4)
    assert [nodes(model(x)) for _ in range(3)][-1] == ["BlockBackward"] * 3


def test_under_autocast_a_layer_and_its_casts_are_one_node():
    layer, x = nn.Linear(8, 4).to(DEVICE), randn(3, 8, grad=True)
    call = torch.autocast(DEVICE, torch.bfloat16)(layer)
    for _ in range(WARM + 1):
        assert_same(ours := step(layer, x, call), as_written(layer, x, call))
    assert nodes(ours[0]) == ["BlockBackward"]


@pytest.mark.core(source=torch.float32, target=torch.bfloat16)
@pytest.mark.parametrize("target", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("source", [torch.bfloat16, torch.float32, torch.float64])
def test_a_nodes_cast_has_pytorchs_bits(source, target):
    x = randn(5, 3, 7, dtype=source).mul(10).exp().transpose(0, 2)[1:]
    x[0, 0, :4] = torch.tensor([torch.inf, -0.0, 1e-40, 1 + 2**-8])
    with only_kernels():
        y = Cast(target).run(x)
    assert same_bits(y, x.to(target, copy=True))


def test_torchvisions_convnext_block_is_replayed():
    block = torchvision.models.convnext.CNBlock(4, 0.5, 0.5)
    model, x = warmed(lambda: (tilewise.convert(block.to(DEVICE)), randn(2, 4, 1, 2, grad=True)))
    assert_same(ours := step(model, x), as_written(model, x))
    assert "BlockBackward" in nodes(ours[0])


def doubled(module, args, output):
    return 2 * output


CHANGES = {
    "hook": lambda m: m[2][1].register_forward_hook(doubled),
    "pre-hook": lambda m: m[2].register_forward_pre_hook(lambda _, args: 2 * args[0]),
    "backward hook": lambda m: m[2][4].register_full_backward_hook(lambda _, grads, __: (2 * grads[0],)),
    "wrapper": lambda m: setattr(m[1], "forward", torch.cos),
    "child": lambda m: m.__setitem__(1, nn.Sigmoid()),
    "appended child": lambda m: m.append(nn.ReLU()),
    "evaluation": lambda m: m[2][3].eval(),
    "rate": lambda m: setattr(m[2][3], "p", 0.5),
    "epsilon": lambda m: setattr(m[2][0], "eps", 1.0),
    "activation": lambda m: setattr(m[2][2], "approximate", "tanh"),
    "new weight": lambda m: setattr(m[0], "weight", torch.nn.Parameter(randn(8, 8))),
    "new data": lambda m: setattr(m[0].weight, "data", randn(8, 8).T),
    "no bias": lambda m: setattr(m[0], "bias", None),
    "frozen": lambda m: m[2][1].requires_grad_(False),
    "tied": lambda m: setattr(m[2][4], "bias", m[0].bias),
    "parametrised": lambda m: torch.nn.utils.parametrizations.weight_norm(m[0]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_effect_at_the_next_call(change):
    model, x = warmed(mlp)
    CHANGES[change](model)
    assert_same(step(model, x), as_written(model, x))


def test_a_global_hook_takes_effect_at_the_next_call():
    model, x = warmed(mlp)
    with torch.nn.modules.module.register_module_forward_hook(doubled):
        assert_same(step(model, x), as_written(model, x))


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.function, self.scale = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4), torch.sin, 2

    def forward(self, x):
        return self.second(self.function(self.first(x))) * self.scale


@pytest.mark.parametrize(("name", "value"), [("scale", 3), ("function", torch.cos)])
def test_what_a_traced_block_reads_is_read_again(name, value):
    model, x = warmed(lambda: (tilewise.convert(Scaled().to(DEVICE)), randn(2, 4)))
    assert "BlockBackward" in nodes(model(x))
    setattr(model, name, value)
    torch.testing.assert_close(model(x), Scaled.forward(model, x))


class Selecting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
        self.register_buffer("keep", torch.tensor([True, False, False]))

    def forward(self, x):
        return self.second(self.first(x).relu()[self.keep])


def test_a_shape_that_follows_from_values():
    model, x = warmed(lambda: (tilewise.convert(Selecting().to(DEVICE)), randn(3, 4, grad=True)))
    model.keep.fill_(True)
    assert_same(step(model, x), as_written(model, x))


def test_code_of_the_users_runs_at_every_call():
    calls = []

    class Counted(nn.Linear):
        def fused(self, *arguments):
            calls.append("layer")
            return super().fused(*arguments)

    @functools.wraps(torch.tanh)
    def function(x):
        calls.append("function")
        return x

    for layer in (Counted(4, 4), function):
        model = nn.Sequential(nn.LayerNorm(4), layer).to(DEVICE)
        for _ in range(WARM + 1):
            calls.clear()
            model(randn(2, 4))
            assert len(calls) == 1


def test_the_blocks_beside_code_of_the_users_are_still_replayed():
    blocks = [nn.Residual(nn.LayerNorm(4), nn.Linear(4, 4)) for _ in range(2)]
    fusing = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4)), nn.Sequential(nn.Tanh())
    model, x = warmed(lambda: (nn.Sequential(*blocks, lambda x: -x, *fusing).to(DEVICE), randn(2, 4)))
    assert nodes(model(x)) == ["BlockBackward", "NegBackward0", "BlockBackward"]
    assert_same(step(model, x), as_written(model, x))


class Branches(torch.nn.Module):
    """One branch starts with a PyTorch call that saves its input, while the other's Ops wait for their node."""

    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)

    def forward(self, x):
        return self.first(x.sin()) + self.second(x.cos())


def branches():
    return tilewise.convert(Branches().to(DEVICE)), randn(4, 4, grad=True)


@pytest.mark.parametrize(("build", "reentrant"), [(mlp, False), (mlp, True), (branches, False)])
def test_checkpointing_may_recompute_by_another_way(build, reentrant):
    model, x = build()
    with recording():
        torch.manual_seed(1)
        expected = torch.autograd.grad(model(x).sum(), x)
    losses = []
    for _ in range(3):
        torch.manual_seed(1)
        losses.append(checkpoint(model, x, use_reentrant=reentrant).sum())
    for loss in losses:
        x.grad = None
        loss.backward()
        assert_same([x.grad], expected)


@pytest.mark.parametrize("build", [mlp, resnet_block])
def test_second_derivatives_flow_through_a_node(build):
    model, x = warmed(build)

    def penalty(x):
        (grad,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return grad.square().sum() + model(x).sum()

    twin = copy.deepcopy(model.state_dict())
    ours = step(model, x, penalty)
    model.load_state_dict(twin)
    assert "BlockBackward" in nodes(ours[0])
    torch.testing.assert_close(ours, as_written(model, x, penalty), rtol=1e-4, atol=1e-4)


def test_backward_twice_and_a_write_to_a_saved_tensor():
    model, x = warmed(mlp)
    y = model(x)
    assert_same(*[torch.autograd.grad(y, x, y.detach(), retain_graph=True) for _ in range(2)])
    with torch.no_grad():
        model[0].weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_skip_connection_outlives_the_backward_of_its_branch():
    seen = []
    model = nn.Residual(nn.Linear(4, 4), lambda y: seen.append(y) or y.detach()).to(DEVICE)
    for _ in range(WARM):
        x = randn(3, 4, dtype=torch.bfloat16, grad=True)
        with torch.autocast(DEVICE, torch.bfloat16):
            y = model(x)
        seen[-1].sum().backward()
        assert torch.equal(*torch.autograd.grad(y.sum(), x), torch.ones_like(x))


def test_recording_a_node_holds_no_more_than_running_it(monkeypatch):
    results, most, fill = [], [], Launchers._fill

    def counting(self, inputs, outputs, *rest):
        gc.collect(0)  # the interpreter leaves cycles
        results.append(weakref.ref(outputs[0].untyped_storage()))
        most.append(sum(result() is not None for result in results))
        fill(self, inputs, outputs, *rest)

    monkeypatch.setattr(Launchers, "_fill", counting)
    model, x = nn.Sequential(*[nn.Softmax(-1) for _ in range(5)]), randn(2, 4)
    gc.disable()  # so that the cycles stay young
    try:
        for _ in range(WARM):
            model(x)
    finally:
        gc.enable()
    assert max(most) == 2


def test_lazy_gradients():
    model, x = warmed(mlp)
    for fill in (tilewise.zeros_like, tilewise.ones_like):
        torch.manual_seed(1)
        y = model(x)
        ours, dense = (torch.autograd.grad(y, x, dy, retain_graph=True)[0] for dy in (fill(y), fill(y) + 0 * y.data))
        torch.testing.assert_close(ours + 0 * x.data, dense)


def test_a_replayed_model_is_freed_without_the_collector():
    model, x = warmed(resnet_block)
    gc.disable()
    try:
        references = [weakref.ref(thing) for thing in (model, model.conv1, model.conv1.weight, model(x))]
        del model
        assert [reference() for reference in references] == [None] * 4
    finally:
        gc.enable()


def test_a_bad_input_still_gets_the_layers_error():
    model, _ = warmed(mlp)
    for _ in range(3):
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            model(randn(6, 7))
    assert F.linear(randn(2, 8), model[0].weight).shape == (2, 8)
