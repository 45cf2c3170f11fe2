"""Non-reentrant checkpointing, when something watches its forward or its recomputation alone."""

import copy
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tilewise
from helpers import DEVICE, randn
from tilewise import nn
from tilewise.kernels.runtime import pinned, recording

checkpointed = partial(checkpoint, use_reentrant=False)


def square_mlp():
    """All that it saves has one shape, so PyTorch cannot notice a mix-up."""
    return nn.Sequential(nn.Linear(8, 8, bias=False), nn.GELU(), nn.Linear(8, 8, bias=False)), (8, 8)


def residual_mlp():
    branch = nn.LayerNorm(8), nn.Linear(8, 16, activation="silu"), nn.Identity(), nn.Linear(16, 8), nn.Dropout(0.3)
    return nn.Sequential(nn.Residual(*branch), nn.ReLU(inplace=True)), (4, 8)


def convolution():
    return nn.Sequential(nn.Conv2d(4, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU()), (2, 4, 5, 5)


class Gated(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (torch.nn.Linear(8, 8, bias=False) for _ in range(3))
        self.act = torch.nn.SiLU()

    def forward(self, x):
        return x + self.down(self.act(self.gate(x)) * self.up(x))


def converted():
    return tilewise.convert(Gated()), (8, 8)


@contextmanager
def hooks(model):
    with ExitStack() as stack:
        for layer in model.modules():
            stack.enter_context(layer.register_forward_hook(lambda *_: None))
        yield


WATCHERS = {
    "hooks": hooks,
    "FLOP counter": lambda _: FlopCounterMode(display=False),
    "disabled": lambda _: tilewise.disabled(),
    "pins": lambda _: pinned("convolution", algorithm="im2col"),
}


def gradients(model, x, call, round_forward=nullcontext, round_backward=nullcontext):
    torch.manual_seed(1)
    model.zero_grad()
    x = x.detach().requires_grad_()
    with round_forward():
        loss = call(model, x * 1).sin().sum()
    with round_backward():
        loss.backward()
    return [x.grad, *[parameter.grad for parameter in model.parameters()]]


def plainly(model, x):
    return model(x)


@pytest.mark.parametrize("when", ["round_forward", "round_backward"])
@pytest.mark.parametrize("watcher", WATCHERS)
@pytest.mark.parametrize("build", [square_mlp, residual_mlp, convolution, converted])
def test_a_watcher_of_one_pass(build, watcher, when, runs_kernels):
    with torch.device(DEVICE):
        model, shape = build()
    x, watching = randn(*shape), {when: partial(WATCHERS[watcher], model)}
    expected = gradients(model, x, plainly, **watching)
    for _ in range(2):  # these leave recordings, which the next forward replays
        gradients(model, x, plainly)
    torch.testing.assert_close(gradients(model, x, checkpointed, **watching), expected)


def test_a_checkpointed_block_fuses_both_times():
    model, shape = square_mlp()
    model, x = model.to(DEVICE), randn(*shape, grad=True)
    with recording() as plain:
        model(x)
    with recording() as forward:
        y = checkpointed(model, x)
    with recording() as backward, hooks(model):
        y.sum().backward()
    names = [[launch.name for launch in launches[:2]] for launches in (plain, forward, backward)]
    assert len(forward) == 2 and names[0] == names[1] == names[2]


def test_nested_checkpoints_recomputed_twice(runs_kernels):
    model, shape = residual_mlp()
    model, x = model.to(DEVICE), randn(*shape, grad=True)
    torch.manual_seed(1)
    expected = torch.autograd.grad(model(model(model(x))).sum(), x)
    torch.manual_seed(1)
    with hooks(model):
        y = checkpointed(lambda x: model(checkpointed(model, model(x))), x)
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x, retain_graph=True), expected)


@pytest.mark.parametrize("build", [square_mlp, converted])
@pytest.mark.parametrize("watcher", ["hooks", "FLOP counter", "disabled"])
def test_a_watcher_inside_the_checkpointed_function(build, watcher, runs_kernels):
    def thrice(model, x):
        x = model(x)
        with WATCHERS[watcher](model):
            x = model(x)
        return model(x)

    with torch.device(DEVICE):
        model, shape = build()
    x = randn(*shape)
    torch.testing.assert_close(gradients(model, x, partial(checkpointed, thrice)), gradients(model, x, thrice))


def test_a_lazy_layer_that_forward_initialises(runs_kernels):
    model, x = nn.Sequential(nn.LazyLinear(8, bias=False), nn.GELU(), nn.Linear(8, 8)).to(DEVICE), randn(8, 8)
    torch.testing.assert_close(gradients(model, x, checkpointed), gradients(model, x, plainly))


@pytest.mark.parametrize("family", ["Bert", "Llama"])
def test_transformers_adds_its_hooks_between_forward_and_backward(family, runs_kernels):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = getattr(transformers, f"{family}Config")(vocab_size=16, **sizes)
    config.hidden_dropout_prob = config.attention_probs_dropout_prob = 0.0
    theirs = getattr(transformers, f"{family}Model")(config).to(DEVICE).train()
    ours, ids = tilewise.convert(copy.deepcopy(theirs)), torch.randint(16, (2, 8), device=DEVICE)
    for model in (ours, theirs):
        model.gradient_checkpointing_enable({"use_reentrant": False})
        first, second = model(ids), model(ids, output_hidden_states=True)
        (first.last_hidden_state.sin().sum() + second.hidden_states[-1].cos().sum()).backward()
    found, expected = ([parameter.grad for parameter in model.parameters()] for model in (ours, theirs))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
