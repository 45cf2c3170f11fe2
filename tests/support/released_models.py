"""Models whose checkpoints and pickles, as version 0.1.0 wrote them, are in tests/nn/released.pt.

To write that file, put version 0.1.0 on the path and call `write`.
"""

import inspect
import pickle
from collections import namedtuple
from functools import partial
from importlib import import_module

import torch
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

from tilewise import activations, nn
from tilewise.nn import functional as F

Pair = namedtuple("Pair", "layer scale")


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x) + 1


class Lists(nn.Module):
    def __init__(self):
        super().__init__()
        self.later = []
        self.layers = [nn.Linear(4, 4, activation="tanh")]
        self.parts = {"pair": Pair(nn.Linear(4, 4), 3), "log": []}

    def forward(self, x):
        pair = self.parts["pair"]
        return pair.layer(self.layers[0](x)) * pair.scale


@nn.sequential
class InOrder(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 4)
        self.again = [self.first, torch.sin]
        self.layers = [nn.Linear(4, 4), torch.cos]
        self.net = nn.Sequential(*self.layers)


class Scales(nn.Module):
    def __init__(self, kind=dict):
        super().__init__()
        self.scales = kind(z=torch.nn.Parameter(torch.randn(4)), a=torch.nn.Parameter(torch.randn(4)))

    def forward(self, x):
        return x * self.scales["z"] + self.scales["a"]


def negate(module, inputs, output):
    return -output


def layers():
    return nn.Sequential(
        nn.Conv1d(2, 2, 1, activation="relu", algorithm="implicit"),
        nn.BatchNorm1d(2, activation="silu"),
        nn.Residual(nn.ConvTranspose1d(2, 2, 1, activation="tanh"), nn.Linear(4, 4)),
        nn.LayerNorm(4, activation="elu"),
        nn.Linear(4, 8, activation="gelu"),
        nn.GLU(activation="silu"),
        nn.GLU(),
    )


def lazy():
    return nn.Sequential(nn.LazyConv1d(2, 1, activation="tanh"), nn.LazyLinear(3, activation="relu"))


def functions():
    return nn.Sequential(F.gelu, partial(F.dropout, training=False), partial(F.softmax, dim=-1))


BUILDERS = {"layers": layers, "lists": Lists, "in order": InOrder, "lazy": lazy}
PACKAGES = ["", ".nn", ".nn.functional", ".kernels", ".kernels.runtime", ".benchmarks"]


def pickled_names():
    """Every public function and class, by reference."""
    packages = [import_module(f"tilewise{name}") for name in PACKAGES]
    public = {f"{package.__name__}:{name}": getattr(package, name) for package in packages for name in package.__all__}
    return {name: pickle.dumps(x) for name, x in public.items() if inspect.isclass(x) or inspect.isroutine(x)}


def optimiser_states(model, x):
    """After a step that leaves the parameters as they are: by position, and by name."""
    optimiser = torch.optim.Adam(model.parameters(), lr=0)
    model(x).square().sum().backward()
    optimiser.step()
    optimiser.zero_grad()
    return optimiser.state_dict(), get_optimizer_state_dict(model, optimiser)


def write(path):
    torch.manual_seed(0)
    x = torch.randn(3, 2, 4)
    models = {name: build() for name, build in BUILDERS.items()}
    models["subclass"] = Doubled(4, 4, activation="relu")
    models["hooked"] = nn.Linear(4, 4, activation="relu")
    models["hooked"].register_forward_hook(negate)
    models["functions"], models["scales"] = functions(), Scales()
    models["added to"] = nn.Linear(4, 4, activation="relu")
    models["added to"].loss = F.cross_entropy
    models["added to"].squash = activations.leaky_relu.with_(negative_slope=0.5)
    models["added to"].register_buffer("steps", torch.ones(1))
    for model in models.values():
        model(x)
    outputs = {name: model.eval()(x).detach() for name, model in models.items()}
    checkpoints = {name: model.state_dict() for name, model in models.items()}
    optimisers = {name: optimiser_states(models[name], x) for name in ("layers", "scales")}
    stored = {"x": x, "models": models, "checkpoints": checkpoints, "outputs": outputs, "optimisers": optimisers}
    torch.save({**stored, "unused": lazy(), "names": pickled_names()}, path)


class Gated(torch.nn.Module):
    """Format 2 pickled a converted block under a class of its own making."""

    def __init__(self):
        super().__init__()
        self.norm = torch.nn.RMSNorm(4)
        self.gate, self.up, self.down = (torch.nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        y = self.norm(x)
        return x + self.down(torch.nn.functional.silu(self.gate(y)) * self.up(y))
