"""Small modules with a given `forward`, and the comparison of a converted one with its twin."""

import copy

import torch

from helpers import DEVICE
from tilewise import convert, explain


class Parts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (torch.nn.Linear(4, 4) for _ in range(3))
        self.act, self.relu_, self.same = torch.nn.Tanh(), torch.nn.ReLU(inplace=True), torch.nn.Identity()
        self.stack = torch.nn.ModuleList([torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)])
        self.norm = torch.nn.LayerNorm(4)
        self.scale, self.calls, self.extra = 2.0, 0, None

    def helper(self, x):
        return self.act(self.a(x))


def block(forward, **attributes):
    """It has these attributes, or without any those of `Parts`."""
    module = type("Block", (torch.nn.Module if attributes else Parts,), {"forward": forward})()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module.to(DEVICE)


def pair(forward, **attributes):
    """A converted block, and its twin in PyTorch."""
    theirs = block(forward, **attributes)
    return convert(copy.deepcopy(theirs)), theirs


def fusions(model, *inputs, **named):
    """Of the last call, or of one with these inputs."""
    return [entry.kind for entry in explain(model, *inputs, **named).fused]


def assert_same(ours, theirs, *inputs):
    """In the result and its strides, the gradients, the buffers, and what becomes of the inputs."""
    outcomes = []
    for model in (ours, theirs):
        leaves = [x.detach().requires_grad_() for x in inputs]
        given = [x.clone() for x in leaves]
        y = model(*given)
        learned = [parameter for parameter in model.parameters() if parameter.requires_grad]
        gradients = torch.autograd.grad(y.sin().sum(), [*leaves, *learned], allow_unused=True)
        outcomes.append((y, y.stride(), given, gradients, list(model.buffers())))
    torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-5)
